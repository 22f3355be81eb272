"""One call of a module's `forward` on the stand-ins of `fuse`, with its children and buffers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xnorm._api.fusion.tracing import FusedTrace
from xnorm._core import functions
from xnorm._graph import shapes
from xnorm._graph.array_tracing import ArrayTrace
from xnorm._graph.expressions import Expression
from xnorm._graph.shapes import REDUCTIONS, VIEWS
from xnorm._graph.steps import Drawn
from xnorm._graph.tracing import StandIn
from xnorm.torch._conversion.sandbox import Enclosure
from xnorm.torch._conversion.symbols import REASONS, Count, Refusal
from xnorm.torch._tracing import norms
from xnorm.torch._tracing.dialect import TensorDialect

_FUNCTION = functions.fused("converted")


class Classic(NamedTuple):
    """A call of PyTorch's BatchNorm or GroupNorm, which has a tuned kernel."""

    function: str
    x: StandIn
    tensors: dict[str, StandIn]
    options: dict[str, Any]
    """The other arguments. With a `momentum`, the call moves the given statistics."""


class Example(NamedTuple):
    """A tensor among a call's arguments."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class ModuleTrace(FusedTrace):
    """The trace of one call. It knows the tensors by their shapes and dtypes alone."""

    def __init__(self, enclosure: Enclosure, dialect: TensorDialect, mode: bool | None) -> None:
        """A `mode` makes this an example, with that `training` and with tensors of float32."""
        ArrayTrace.__init__(self, dialect)
        self.function, self.library, self.arrays = _FUNCTION, "torch", {}
        self.enclosure, self._mode = enclosure, mode
        self.own = {"batch_norm": self._batch_norm, "group_norm": self._group_norm}
        """The functions that the sandbox leaves to this trace."""
        self.held: dict[str, tuple[str, StandIn]] = {}
        """The word and the stand-in of each tensor of the module's, by its attribute."""
        self.counts: dict[str, Count] = {}
        self.seeds: list[str] = []
        self.classics: list[Classic] = []
        self.normalized: StandIn | None = None
        """What a classic norm returns, in a trace of the steps that follow it."""
        self._overwritten: set[str] = set()

    def forward(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Call `forward`. Each tensor among the arguments is given as its shape and dtype."""
        self.given: dict[int, str] = {}
        """The words of those tensors, by their places."""
        values = [*args, *keywords.values()]
        for place, value in enumerate(values):
            if type(value) is Example:
                self.given[place] = f"array{place}"
                values[place] = self.argument(self.given[place], *value)
        named = dict(zip(keywords, values[len(args) :], strict=True))
        y = self.enclosure.forward(values[: len(args)], self._attribute, named)
        if type(y) is StandIn and y.trace is self and y.name in self._overwritten:
            self.refuse("writing")
        return y

    def updates(self) -> dict[str, str]:
        """Return the word of the new value of each buffer that was written to."""
        return {name: now.name for name, (word, now) in self.held.items() if now.name != word}

    def normalizes(self, result: str) -> bool:
        """Whether the result is divided by a statistic of an input, or by a stored one's root."""
        known = {word: {"input"} for word in self.given.values()}
        known |= {word: {"stored"} for word, _ in self.held.values()}
        for i, (operation, _, words) in enumerate(map(shapes.parsed, self.lines)):
            each = [known.get(word, set()) for word in words]
            own = set[str]().union(*each)
            is_root = operation in ("sqrt", "rsqrt", "pow") and own == {"stored"}
            own |= {"spread"} if is_root or (operation in REDUCTIONS and "input" in own) else set()
            is_inverse = operation == "pow" and self.numbers.get(words[1], 0) < 0
            divisor = own if is_inverse or operation in ("rsqrt", "reciprocal") else set()
            if "spread" in (each[1] if operation == "divide" else divisor):
                own.add("normalized")
            # A softmax divides by a sum too, which is no measure of its input's size.
            known[f"t{i}"] = own - {"input", "spread"} if operation == "exp" else own
        return "normalized" in known.get(result, ())

    def line(self, operation: str, words: list[str]) -> str:
        if not self._overwritten.isdisjoint(words):
            self.refuse("writing")
        return super().line(operation, words)

    def inline(self, expression: Expression, v: Any, arguments: Any) -> StandIn:
        """Record a step. Dropout's seed becomes an argument, which each call draws."""
        arguments = [self._seed() if type(one) is Drawn else one for one in arguments]
        return super().inline(expression, v, arguments)

    def refuse(self, action: str) -> Any:
        other = f"uses {action}, which xnorm cannot fuse"
        raise Refusal(f"its forward {REASONS.get(action, other)}")

    def shown(self, name: str) -> Any:
        self.refuse("reading")

    def example(self) -> Any:
        self.refuse("Tensor.device")

    def _seed(self) -> StandIn:
        self.seeds.append(word := f"seed{len(self.seeds)}")
        return self.argument(word, (), torch.int64)

    def _attribute(self, name: str, value: Any) -> Any:
        if self._mode is not None and name.rpartition(".")[2] == "training":
            return self._mode
        if isinstance(value, nn.Module):
            child = self.enclosure.of_child(name, value)
            return lambda x: self._child(name, child, x)
        if not issubclass(type(value), Tensor):
            return value
        shape, dtype = tuple(Tensor.size(value)), Tensor.dtype.__get__(value)  # type: ignore[attr-defined]
        is_buffer = name in self.enclosure.module._buffers
        if is_buffer and (shape, dtype) == ((), torch.int64):
            return self.counts.setdefault(name, Count())
        if name not in self.held:
            dtype = torch.float32 if self._mode is not None and dtype.is_floating_point else dtype
            stand_in = self.argument(word := f"held{len(self.held)}", shape, dtype)
            stand_in.holds = None if is_buffer else "array"
            self.held[name] = word, stand_in
        return self.held[name][1]

    def _child(self, name: str, child: Enclosure, x: Any) -> Any:
        """Call a child, which may work in place on a view of what `forward` has computed."""
        is_shared, count = type(x) is StandIn and x.holds and x.trace is self, len(self._lines)
        own = self.value(x) if is_shared else x
        y = child.forward([own], self._attribute)
        if any(shapes.parsed(line).operation in REDUCTIONS for line in self.lines[count:]):
            raise Refusal(f"its child {name} is no activation, dropout or identity")
        if is_shared and own.name != x.name:
            self._overwrite(x.name)
            x.name = own.name
        return x if y is own else y

    def _overwrite(self, word: str) -> None:
        """Refuse any later use of the values that share this one's memory."""
        bases = {name: name for name in self.inputs}
        for i, (operation, _, words) in enumerate(map(shapes.parsed, self.lines)):
            is_view = operation in (*VIEWS, "slice", "detach")
            bases[f"t{i}"] = bases[words[0]] if is_view else f"t{i}"
        shared = {name for name, base in bases.items() if base == bases[word]}
        operations = {shapes.parsed(self.lines[int(n[1:])])[0] for n in shared - {*self.inputs}}
        if bases[word] in self.inputs or "broadcast" in operations:
            self.refuse("writing")
        self._overwritten |= shared

    def _batch_norm(
        self,
        x: StandIn,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
    ) -> Any:
        tensors = {"weight": weight, "bias": bias, "mean": running_mean, "var": running_var}
        options, shape = {"eps": eps}, self.shape(x)
        if any(one is not None and self.shape(one) != shape[1:2] for one in tensors.values()):
            raise ValueError("each tensor must have one value for each channel")
        if training:
            if math.prod(shape) == shape[1]:
                raise ValueError("a channel must have more than one value")
            if running_mean is not None or running_var is not None:
                options["momentum"] = momentum
            running_mean = running_var = None
        given = x, running_mean, running_var, weight, bias, training, 0.0, eps
        return self._classic(norms.batch_norm, given, tensors, options)

    def _group_norm(
        self, x: StandIn, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Any:
        tensors, options = {"weight": weight, "bias": bias}, {"num_groups": num_groups, "eps": eps}
        return self._classic(norms.group_norm, (x, num_groups, weight, bias, eps), tensors, options)

    def _classic(
        self, written_out: Callable[..., Any], given: Any, tensors: Any, options: Any
    ) -> Any:
        tensors = {role: self.value(one) for role, one in tensors.items() if one is not None}
        self.classics.append(Classic(written_out.__name__, self.value(given[0]), tensors, options))
        return written_out(*given) if self.normalized is None else self.normalized
