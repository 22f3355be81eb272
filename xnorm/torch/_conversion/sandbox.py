"""Running a module's code where all that it can reach is a stand-in or a constant.

Each function gets new globals, which hold only what is admitted here. So it can change nothing,
and whatever it reads is either noted or refused.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
from abc import ABCMeta
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from xnorm import post
from xnorm._graph.steps import ACTIVATIONS
from xnorm._graph.tracing import StandIn
from xnorm.torch._conversion.symbols import Count, Refusal, Symbol, Unfit
from xnorm.torch._internals import traceable_assert
from xnorm.torch._modules.patches import Bindings, unpatched
from xnorm.torch._tracing.dialect import TensorDialect

PLAIN = (Tensor, nn.Parameter)
_SCALARS = frozenset([type(None), bool, int, float, str, torch.dtype])
_ACCESSORS = ("__getattr__", "__getattribute__")

_PURE = (
    abs, all, any, bool, enumerate, list, max, min, range, reversed, str, sum, tuple, zip,
    math.exp, math.log, math.prod, math.sqrt,
    AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError,
)  # fmt: skip


def _traced(function: Any) -> Callable[..., Any]:
    """Return what records a function of PyTorch's, whose own code must not run."""
    names = function.__code__.co_varnames[1:] if type(function) is FunctionType else ()

    def traced(input: Any, *args: Any, **kwargs: Any) -> Any:
        if type(input) is not StandIn:
            raise TypeError(f"{function.__name__} was given no tensor")
        if own := getattr(input.trace, "own", {}).get(function.__name__):
            return own(input, *args, **kwargs)
        if args and names[len(args) - 1 : len(args)] == ("inplace",):
            args, kwargs = args[:-1], kwargs | {"inplace": args[-1]}
        return input.__torch_function__(function, (), (input, *args), kwargs)

    return traced


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    step = post.dropout(p)
    if not (training and p):
        return input
    return input.overwritten(step(input)) if inplace else step(input)


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


_OF_PYTORCH: dict[Any, Callable[..., Any]] = {
    **{
        function: _traced(function)
        for holder in (torch, torch.linalg, nn.functional)
        for function in list(vars(holder).values())
        if type(function) in (FunctionType, type(len)) and function.__name__ in TensorDialect.torch
    },
    nn.functional.dropout: _dropout,
    torch.jit.is_scripting: lambda: False,  # type: ignore[attr-defined]
    torch.finfo: torch.finfo,
    torch.promote_types: torch.promote_types,
}
_ADMITTED: dict[int, Any] = {
    **{id(function): function for function in _PURE},
    **{id(theirs): ours for theirs, ours in _OF_PYTORCH.items() if unpatched(theirs) is theirs},
    id(int): lambda number: number if type(number) is Symbol else int(number),
    id(float): lambda number: number if type(number) is Count else float(number),
    **({id(traceable_assert): _assert} if traceable_assert else {}),
    id(len): lambda sized: sized.__len__() if type(sized) is StandIn else len(sized),
}

_FORBIDDEN = {
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "changes the attribute {}"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "changes the global {}"),
    "PUSH_EXC_INFO": "has a try or a with statement",
}
_SINGLETONS = ("None", "True", "False", "float16", "bfloat16", "float32", "float64")

# transformers' table makes a module of one of these classes at each look-up.
_TABLE = "transformers.activations.ClassInstantier"
_IN_TABLE = {
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}
_FIXED_AT_IMPORT = "diffusers.utils.import_utils.is_torch_npu_available"


def is_constant(value: Any) -> bool:
    """Say whether a value cannot change but by being replaced."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return type(value) in _SCALARS


def summary(value: Any) -> Any:
    """Return all of an attribute or an argument that a trace can depend on."""
    if (kind := type(value)) in _SCALARS:
        return kind, value
    if kind in PLAIN:
        return value.shape, value.dtype, value.device
    if issubclass(kind, Tensor):
        return kind, Tensor.size(value)
    if issubclass(kind, nn.Module):
        return kind, is_watched(value), not (value._modules or value._parameters or value._buffers)
    return kind, value if is_constant(value) else callable(value) and id(value)


def is_watched(child: Any) -> bool:
    """Whether calling a module does more than run its class's `forward`."""
    state = child.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def look_up(module: nn.Module, name: str) -> Any:
    """Return an attribute as it is stored, so that no property runs, or `...` for none."""
    child, _, inner = name.partition(".")
    if inner and (owner := module._modules.get(child)) is not None:
        return look_up(owner, inner)
    held = {**module._modules, **module._buffers, **module._parameters}
    return inspect.getattr_static(module, name, held.get(name, ...))


class Enclosure:
    """Calls a module's `forward`, and notes what that reads."""

    def __init__(self, module: nn.Module, original: Any = None) -> None:
        """`original` is the class whose `forward` is called, if the module was converted."""
        self.module, kind, self._prefix = module, original or type(module), ""
        if type(kind) not in (type, ABCMeta):
            raise Refusal("its class has a metaclass, which a subclass would run")
        if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _ACCESSORS):
            raise Refusal("its class has a way of its own to find attributes")
        self.function = inspect.getattr_static(kind, "forward")
        if type(self.function) is not FunctionType:
            raise Refusal("its forward is no plain method")
        self.seen: dict[str, Any] = {}
        """The attributes that any call has read. A child's have its name in front."""
        self.methods: set[str] = set()
        self.bindings = Bindings()
        """The names by which any call could reach code or a constant."""
        self.bindings.note(kind, "forward")
        self.names: set[str] = set()
        """All names in the code that any call has come near."""

    def of_child(self, name: str, child: nn.Module) -> "Enclosure":
        """Return the enclosure of a child, which notes what it reads in this one."""
        if child._modules or child._parameters or child._buffers:
            raise Refusal(f"its child {name} is no activation, dropout or identity")
        if is_watched(child) or type(child).__call__ is not nn.Module.__call__:
            raise Refusal(f"its child {name} has a hook")
        inner = Enclosure(child)
        inner._prefix, inner.seen, inner.bindings = f"{name}.", self.seen, self.bindings
        self.bindings.note(type(child), "forward")
        return inner

    def forward(
        self,
        inputs: list[Any],
        attribute: Callable[[str, Any], Any],
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        """Call `forward`. `attribute` gives the stand-in for a named tensor, constant or child."""

        def read(name: str) -> Any:
            if (path := self._prefix + name) not in self.seen:
                self.seen[path] = look_up(self.module, name)
            value = self.seen[path]
            is_child = value is self.module._modules.get(name)
            if is_child or issubclass(type(value), Tensor) or is_constant(value):
                return attribute(path, value)
            if name in vars(self.module) and callable(value) and id(value) in _ADMITTED:
                return _ADMITTED[id(attribute(path, value))]
            if name in vars(self.module) or name in self.module._modules:
                raise Refusal(f"its forward reads {name}, a {type(value).__name__} that may change")
            member = self._member(name, value, me)
            self.methods.add(name)
            self.bindings.note(type(self.module), name)
            return member

        me = _Attributes(read)
        try:
            return self._enclosed(self.function)(me, *inputs, **keywords or {})
        except Refusal:
            raise
        except NameError as error:
            raise Refusal(f"its forward uses {error.name}, from outside the module") from None
        except Exception as error:
            if type(error) is AttributeError and type(error.obj) is StandIn:
                error.obj.trace.refuse(f"Tensor.{error.name}")
            raise Unfit(f"its forward fails on stand-in tensors with {error!r}") from None

    def _member(self, name: str, value: Any, me: Any) -> Any:
        """Return what a class holds, as its instance gets it."""
        if type(value) is FunctionType:
            return functools.partial(self._enclosed(value), me)
        if type(value) is staticmethod:
            return self._admitted(name, value.__func__)
        if type(value) is property:
            return self._member(name, value.fget, me)()
        raise Refusal(f"its forward uses {name}, which is no tensor, constant or plain method")

    def _admitted(self, name: str, value: Any, owner: str = "") -> Any:
        """Return the stand-in for a global. Code is admitted, but not data, which may change."""
        kind, of_pytorch = type(value), owner.partition(".")[0] in ("torch", "math")
        is_function = id(value) in _ADMITTED or (kind is FunctionType and not of_pytorch)
        # Under another name than its own, a function is a choice that may be made again.
        if is_function and name.rpartition(".")[2] == value.__name__.removeprefix("linalg_"):
            if _full_name(value) == _FIXED_AT_IMPORT:
                return value
            return _ADMITTED.get(id(value)) or self._enclosed(value)
        if of_pytorch and kind in (torch.dtype, float):
            return value
        if issubclass(kind, ModuleType):
            held, owner = vars(value), value.__name__
            return _Attributes(lambda n: self._found(value, n, held.get(n), f"{owner}.", owner))
        if issubclass(kind, type) and issubclass(value, nn.Module):
            static = functools.partial(inspect.getattr_static, value)
            return _Attributes(lambda n: self._found(value, n, static(n), f"{name}."), value)
        if _full_name(kind) == _TABLE:
            return _Table(functools.partial(self._activation, value))
        raise NameError(name=name)

    def _found(self, holder: Any, name: str, value: Any, path: str = "", owner: str = "") -> Any:
        """Return the stand-in for what a holder has under a name, and note where that was."""
        stand_in = self._admitted(path + name, value, owner)
        self.bindings.note(holder, name)
        return stand_in

    def _activation(self, table: dict[str, Any], key: str) -> Any:
        entry = dict.__getitem__(table, key)
        stand_in = ACTIVATIONS[_IN_TABLE[_full_name(entry)]]
        self.bindings.note(table, key)
        self.bindings.note(entry, "forward")
        return stand_in

    def _enclosed(self, function: Any) -> Callable[..., Any]:
        code = function.__code__
        self.names.update(code.co_names)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def call(*args: Any, **kwargs: Any) -> Any:
            def parent(kind: Any = None, me: Any = None) -> Any:
                order = type(self.module).__mro__
                kind = cells["__class__"].cell_contents if kind is None else _original(kind)

                def inherited(name: str) -> Any:
                    for base in order[order.index(kind) + 1 :]:
                        self.bindings.note(base, name)
                        if name in vars(base):
                            break
                    return self._member(name, vars(base).get(name), me or args[0])

                return _Attributes(inherited)

            def admitted(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
                """Yield the stand-ins. Any other name raises a NameError if it is reached."""
                for name, value in values.items():
                    try:
                        stand_in = parent if value is super else self._admitted(name, value)
                    except NameError:
                        continue
                    if name not in cells:
                        self.bindings.note(outer, name)
                    elif name != "__class__":
                        self.bindings.note(cells[name], "cell_contents")
                    yield name, stand_in

            names, outer = _global_names(code), function.__globals__
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if not all(map(is_constant, defaults)):
                raise Refusal("its forward has a default argument that may change")
            # Tools that reload a file, as notebooks have, give a function new code in place.
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, part):
                    self.bindings.note(function, part)
            scope = dict(admitted({n: outer.get(n, vars(builtins).get(n)) for n in names}))
            free = dict(admitted({name: cell.cell_contents for name, cell in cells.items()}))
            closure = tuple(CellType(free[n]) if n in free else CellType() for n in cells)
            copy = FunctionType(code, scope | {"__builtins__": {}}, None, None, closure)
            copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            return copy(*args, **kwargs)

        return call


class _Attributes:
    """An object whose every attribute is a function's answer."""

    def __init__(self, read: Callable[[str], Any], original: Any = None) -> None:
        self.read, self.original = read, original

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)


class _Table:
    """A mapping whose every entry is a function's answer."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def __getitem__(self, key: str) -> Any:
        return self._read(key)


def _original(stand_in: _Attributes) -> Any:
    return object.__getattribute__(stand_in, "original")


def _full_name(named: Any) -> str:
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"


@functools.lru_cache(256)
def _global_names(code: CodeType, free: tuple[str, ...] | None = None) -> set[str]:
    """Return the globals that code and its inner functions load, unless it may store anything."""
    names, free = set(), code.co_freevars if free is None else free
    for last, instruction in itertools.pairwise(dis.get_instructions(code)):
        operation, name = instruction.opname, instruction.argval
        if operation in _FORBIDDEN:
            raise Refusal(f"its forward {_FORBIDDEN[operation].format(name)}")
        if operation in ("STORE_DEREF", "DELETE_DEREF") and name in free:
            raise Refusal(f"its forward changes the variable {name}")
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name.startswith("__"):
            raise Refusal(f"its forward uses {name}")
        # A stand-in cannot answer `is`, so that must not be asked of a tensor or a size.
        if operation == "IS_OP" and last.argrepr not in _SINGLETONS:
            raise Refusal("its forward compares objects by identity")
        if operation == "LOAD_GLOBAL":
            names.add(name)
        if isinstance(name, CodeType):
            names |= _global_names(name, free)
    return names
