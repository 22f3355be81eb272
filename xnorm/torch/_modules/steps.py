"""A module's `post`, whose tensors are the module's own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from xnorm._graph import expressions
from xnorm._graph.steps import ACTIVATIONS, Drawn, Step
from xnorm.torch._modules import dropout
from xnorm.torch._modules.compatibility import is_torch_module

Item: TypeAlias = Callable[[Any], Any] | str
Post: TypeAlias = Item | Sequence[Item] | None


class _Steps(nn.Module):
    """A child that holds the tensors and modules of some steps, so that they move and are saved."""

    def __init__(self, owner: str, post: Post) -> None:
        super().__init__()
        several = isinstance(post, Sequence) and not isinstance(post, str)
        items: tuple[Any, ...] = tuple(post) if several else (post,)  # type: ignore[arg-type]
        self.items = tuple(
            self._register_parts(_checked(owner, one), i) for i, one in enumerate(items)
        )
        """Each step, with the names of the attributes that hold its parts."""
        self._add_dropouts()
        self.ties = [_Tie(owner, name) for item in items for name in _tied_modules(item)]
        holds_parts = any(names for _, names in self.items)
        self.is_constant = not (self.dropouts or self.ties or holds_parts)
        self.constant = (items if several else post) if self.is_constant else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "dropouts" not in state:  # as in format 3
            self._add_dropouts()

    def _add_dropouts(self) -> None:
        """Give an `nn.Dropout` to each step that may drop, such as any function of v.

        That of `post.dropout` holds its p. Any other is a switch, which a p of 0 turns off.
        """
        self.dropouts: dict[int, str] = {}
        for i, (item, names) in enumerate(self.items):
            step = getattr(self, names[0]) if item is None else item
            if type(step) is nn.Dropout:
                self.dropouts[i] = names[0]
            elif dropout.drops(step) if isinstance(step, Step) else not _is_plain(step):
                name, p = f"step{i}_switch", 1.0
                if isinstance(step, Step) and step.name == "dropout":
                    name, p = f"step{i}_dropout", round(1 - 1 / step.arguments[1], 12)
                self.add_module(name, nn.Dropout(p).train(self.training))
                self.dropouts[i] = name

    def _register_parts(self, item: Any, position: int) -> tuple[Any, tuple[str, ...]]:
        if isinstance(item, nn.Module):
            self.add_module(f"step{position}", item)
            return None, (f"step{position}",)
        if not isinstance(item, Step):
            return item, ()
        names = []
        for name, value in zip(
            expressions.parameters(item.expression), item.arguments, strict=True
        ):
            if _is_array(value):
                names.append(f"step{position}_{name}")
                tensor = value if isinstance(value, Tensor) else torch.tensor(value)
                is_learned = isinstance(tensor, nn.Parameter)
                (self.register_parameter if is_learned else self.register_buffer)(names[-1], tensor)  # type: ignore[arg-type]
        numbers = tuple(None if _is_array(value) else value for value in item.arguments)
        return Step(item.name, item.expression, numbers), tuple(names)

    def current(self) -> list[Item]:
        """Return the steps, with the tensors that this holds now, and such dropout as is on."""
        found = []
        for i, (item, names) in enumerate(self.items):
            parts = [getattr(self, name) for name in names]
            if item is None:
                item = parts[0]
            elif parts:
                values = [parts.pop(0) if value is None else value for value in item.arguments]
                item = Step(item.name, item.expression, tuple(values))
            if i in self.dropouts:
                item = dropout.as_set_by_child(item, self._modules[self.dropouts[i]])
            if item is not None:
                found.append(item)
        return found

    def extra_repr(self) -> str:
        if self.is_constant:
            return ""
        return ", ".join(
            f"post.{item.name}({', '.join(names)})" if item and names else repr(item or names[0])
            for item, names in self.items
        )


_Steps.__module__ = "xnorm.torch"


class _Tie:
    """A guard against a deep copy, which would share a function and the module that it reads."""

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = owner, name

    def __deepcopy__(self, memo: object) -> None:
        raise TypeError(
            f"{self.owner}: a function in post reads the module {self.name}, and in a copy would "
            "still read the original. Use a method, a module, or post.function with operands"
        )


_Tie.__module__ = "xnorm.torch"


def _tied_modules(item: Any) -> list[str]:
    """Return the names of the modules that a function holds from where it was made."""
    if not inspect.isfunction(item):
        return []
    held = [name for name, one in _captured(item).items() if isinstance(one, nn.Module)]
    return [name for name in held if name in item.__code__.co_freevars + item.__code__.co_varnames]


def _is_array(argument: Any) -> bool:
    return type(argument) is not float and type(argument) is not Drawn


def _is_plain(item: Any) -> bool:
    """Whether a step is a name or PyTorch's module, whose dropout follows the mode by itself."""
    return isinstance(item, str) or is_torch_module(item)


def _checked(owner: str, item: Any) -> Any:
    """Check a step. A function is not called yet, as it may read what its model has to make."""
    if isinstance(item, str) and item not in ACTIVATIONS:
        need = f"be an activation of xnorm.post ({', '.join(ACTIVATIONS)})"
        raise ValueError(f"{owner}: a name in post must {need}, got {item!r}")
    is_maker = isinstance(item, type) or getattr(item, "__module__", None) == "xnorm.post"
    if not isinstance(item, Step | str) and (is_maker or not callable(item)):
        got = f"{item.__name__} without its parentheses" if is_maker else type(item).__name__
        need = "hold steps, names of activations or functions of v"
        raise TypeError(f"{owner}: post must {need}, got {got}")
    if isinstance(item, Step) and item.renewed is not None:
        with torch.enable_grad():  # so that an operand shows what it was computed from
            item = item.renewed()
    operands = item.arguments if isinstance(item, Step) else ()
    if any(getattr(one, "grad_fn", None) is not None for one in operands):
        raise ValueError(
            f"{owner}: an operand in post was computed from a parameter, and would keep its value "
            "while that trains. Pass the parameter itself, as in "
            "post.function(lambda v, w: v * (1 + w), w)"
        )
    if names := [name for name, one in _captured(item).items() if isinstance(one, nn.Parameter)]:
        raise ValueError(
            f"{owner}: a function in post holds the parameter {names[0]}, which would not be "
            f"trained, moved or saved with the module. Use post.function(f, {names[0]})"
        )
    return item


def _captured(function: Any) -> dict[str, Any]:
    """Return the values that a function holds, by name."""
    if not (inspect.isfunction(function) or isinstance(function, functools.partial)):
        return {}
    found = {}
    with contextlib.suppress(ValueError):  # A built-in has no signature.
        found = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # A variable may have no value yet.
            outside = inspect.getclosurevars(function)
            found |= {**outside.globals, **outside.nonlocals}
    return found


class WithSteps(nn.Module):
    """The first base of each of xnorm's modules, which keeps its `post`."""

    post: Any = None
    """The steps as given, or the child `steps` if they have tensors, modules, ties or dropout."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "post" and not isinstance(value, _Steps):
            super().__setattr__(name, value)
            return
        is_ready = value is None or isinstance(value, _Steps)
        steps = value if is_ready else _Steps(type(self).__name__, value).train(self.training)
        self._modules.pop("steps", None)
        if steps is not None and not steps.is_constant:
            self._modules["steps"] = steps
        vars(self)["post"] = steps.constant if steps is not None and steps.is_constant else steps

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # In format 3, a function that may drop was not in a child.
        if self.post is not None and not isinstance(self.post, _Steps):
            self.post = self.post

    def __prepare_scriptable__(self) -> None:
        raise TypeError(
            f"{type(self).__name__}: torch.jit.script cannot compile xnorm's modules. Call "
            "xnorm.torch.restore_norms(model) first, or use torch.jit.trace"
        )

    def _steps(self, before: Step | None = None, after: Step | None = None) -> list[Item]:
        """Return the steps of one call, between `before` and `after`."""
        post = self.post
        if isinstance(post, _Steps):
            steps = post.current()
        else:
            steps = [] if post is None else [*post] if type(post) is tuple else [post]
        if before is not None:
            steps.insert(0, before)
        if after is not None:
            steps.append(after)
        return steps

    def _as_fx_node(self, *inputs: Any) -> Any:
        """Record this call as one node of `torch.fx`, which follows the mode. Else return None."""
        x = inputs[0]
        if not isinstance(x, torch.fx.Proxy):
            return None
        if not (path := x.tracer.path_of_module(self)):  # type: ignore[attr-defined]
            raise TypeError(
                f"{type(self).__name__}: torch.fx would fix a bare module's mode, and require its "
                "optional inputs. Put it in a Sequential"
            )
        return x.tracer.create_proxy("call_module", path, inputs, {})

    def _repr_of_options(self, **options: object) -> str:
        """Return the options as `extra_repr` shows them. A child shows itself."""
        options = {"post": None if isinstance(self.post, _Steps) else self.post, **options}
        return "".join(f", {name}={v!r}" for name, v in options.items() if v is not None)
