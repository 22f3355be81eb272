"""One call of a module's `forward` on stand-ins, and the forms that its lines compute."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnorm._graph import expressions, shapes
from xnorm._graph.steps import ACTIVATIONS
from xnorm._graph.tracing import StandIn
from xnorm.torch._conversion import algebra, symbols
from xnorm.torch._conversion.algebra import Formula, Labels, constant
from xnorm.torch._conversion.form import BY_AXES, Form, Shape
from xnorm.torch._conversion.memory_order import Order, order_of
from xnorm.torch._conversion.sandbox import Enclosure
from xnorm.torch._conversion.symbols import Refusal, Symbol, SymbolicTrace, Unfit
from xnorm.torch._tracing.dialect import tensor_dialect, widened_by_autocast

_GATES = list(itertools.product(("pre", "post"), ("silu", "sigmoid", "gelu", "gelu_tanh")))
_AFFINE: list[tuple[str, ...]] = [(), ("weight",), ("bias",), ("weight", "bias")]


class Case(NamedTuple):
    """A call to try."""

    rank: int
    gate: torch.dtype | None
    channels_first: bool
    sizes: Shape | None
    """The sizes of x along which the module's tensors lie. None is one axis of any size."""
    x: torch.dtype = torch.float32
    tensors: torch.dtype = torch.float32
    autocast: str | None = None
    training: bool = False
    eps: str | None = None
    """The attribute whose value is left open."""


class Trial:
    """The stand-ins of one case, and what `forward` did with them."""

    def __init__(self, case: Case) -> None:
        self.case, sizes = case, case.sizes or (symbols.WIDTH,)
        dialect = tensor_dialect(torch.float32, widened_by_autocast(case.autocast))
        dtypes = {torch.float32, torch.float64, case.x, case.gate, case.tensors}
        self.trace = trace = SymbolicTrace(dialect, dtypes)
        start = 1 if case.channels_first else case.rank - len(sizes)
        self.spanned = slice(start, start + len(sizes))
        shape = symbols.LENGTHS[: case.rank]
        shape[self.spanned] = sizes
        self._inputs = [trace.argument("x", tuple(shape), case.x)]
        self._inputs += [trace.argument("gate", tuple(shape), case.gate)] if case.gate else []
        self.tensors: dict[str, StandIn] = {}
        self.settings: dict[str, Any] = {}

    def run(self, enclosure: Enclosure) -> "Trial":
        self.y = enclosure.forward(self._inputs, self._attribute)
        self.described = found = self.trace.described()
        self.axes = found["x"].axes
        if type(self.y) is not StandIn or found[self.y.name].axes != self.axes:
            raise Unfit("its forward does not return one tensor of its input's shape")
        self.dtype: torch.dtype = found[self.y.name].dtype
        self._width = self.axes[self.spanned][-1]
        if not self.trace.divisors <= {1, *[label.size for label in self._width]}:
            raise Unfit("its forward depends on a width that no attribute gives")
        return self

    def _attribute(self, name: str, value: Any) -> Any:
        if name == "training":
            return self.case.training
        if name == self.case.eps:
            return Symbol(self.trace, symbols.EPS)
        if not issubclass(type(value), Tensor):
            self.settings[name] = value
            return value
        if name not in self.tensors:
            # Sharding may have cut or emptied a vector, so its length is checked only in each call.
            shape, spanned = tuple(Tensor.size(value)), self.trace.inputs["x"][0][self.spanned]
            sizes = without_ones(shape)
            if shape and (sizes != spanned if len(shape) > 1 else len(sizes) != len(spanned)):
                raise Unfit(f"its {name}, of shape {shape}, fits no norm of xnorm's")
            shape = shape if len(shape) != 1 else spanned
            word = f"held{len(self.tensors)}"
            self.tensors[name] = self.trace.argument(word, shape, self.case.tensors)
        return self.tensors[name]

    def key(self) -> tuple[Any, ...]:
        """Return all that decides the formula. Most mixtures of dtypes repeat it."""
        trace, sizes = self.trace, tuple([shape for shape, _ in self.trace.inputs.values()])
        return trace.lines, sizes, *trace.numbers.items(), *self.tensors, self.y.name

    def operations(self) -> set[str]:
        return {shapes.parsed(line).operation for line in self.trace.lines}

    def narrow_operations(self) -> set[str]:
        """Return the operations and PyTorch's norms that gave 16 bits, which autocast may widen."""
        found = set[str]()
        for i, (operation, literals, _) in enumerate(map(shapes.parsed, self.trace.lines)):
            if getattr(self.described[f"t{i}"].dtype, "itemsize", 0) == 2:
                found.update(literals if operation == "like" else [operation])
        return found | {"reciprocal"} if "divide" in found else found

    def forms(self) -> Iterator[Form]:
        """Yield the forms that have the slices, the tensors and the constants that it has used."""
        gates = _GATES if self.case.gate else [None]
        epsilons = dict.fromkeys([float(n) for n in self.trace.numbers.values() if 0 < n <= 1])
        # A norm over the batch too would be the same form at one rank alone.
        slicings = [form for form in self._slicings if len(form.axes) < self.case.rank]
        for form, gate, eps in itertools.product(slicings, gates, [*epsilons, 0.0]):
            fixed = ("mean", "var") * (form.function == "batch_norm")
            for roles in _AFFINE[: 1 if form.function == "l2_normalize" else None]:
                if len(roles + fixed) == len(self.tensors):
                    for names in itertools.permutations(self.tensors):
                        tensors = tuple(zip(roles + fixed, names, strict=True))
                        for offset in (0.0, 1.0)[: 1 + ("weight" in roles)]:
                            yield form._replace(
                                tensors=tensors, weight_offset=offset, eps=eps, gate=gate
                            )

    @functools.cached_property
    def _slicings(self) -> dict[Form, Labels]:
        """The functions and axes that x's axes allow, each with the labels of a slice."""
        axes, (*groups, within) = self.axes, self._width
        rest = sum(axes[2:], ())
        if len(groups) > 1:
            return {}
        if groups:
            is_counted = not symbols.is_unknown(count := groups[0].size)
            split = (count, -1) if is_counted else (-1, within.size)
            if not self.case.channels_first:
                return {Form(name, (-1,), split=split): frozenset([within]) for name in BY_AXES}
            return (
                {Form("group_norm", (1,), count): frozenset([within, *rest])} if is_counted else {}
            )
        if not self.case.channels_first:
            lasts = [tuple(range(-count, 0)) for count in range(1, len(axes) + 1)]
            return {Form(n, a): frozenset(sum(axes[a[0] :], ())) for a in lasts for n in BY_AXES}
        return {
            **{Form(name, (1,)): frozenset([within]) for name in (*BY_AXES, "batch_norm")},
            **({Form("instance_norm", (1,)): frozenset(rest)} if rest else {}),
            Form("group_norm", (1,), 1): frozenset([within, *rest]),
        }

    @functools.cached_property
    def _formulas(self) -> dict[str, Formula]:
        trace, found = self.trace, self.described
        inputs = {word: algebra.symbol(word, found[word].labels) for word in trace.inputs}
        try:
            inputs |= {word: constant(number) for word, number in trace.numbers.items()}
            return algebra.formulas(trace.lines, inputs, found)
        except OverflowError:
            raise Refusal("its formula is too long for a norm, or has too large a number") from None

    def computes(self, form: Form) -> bool:
        held, found, formulas = dict(form.tensors), self.described, self._formulas
        labels = self._slicings.get(form._replace(tensors=(), weight_offset=0, eps=0, gate=None))
        if labels is None or {*held.values()} != self.tensors.keys():
            return False
        # Equal formulas are equal results only if each tensor lies along the form's axes.
        spanned = sum(self.axes[self.spanned], ())
        if any(found[tensor.name].labels != spanned for tensor in self.tensors.values()):
            return False
        named = {role: formulas[self.tensors[name].name] for role, name in held.items()}
        if form.gate and self.case.gate:
            if found["gate"].axes != self.axes:
                return False
            named[form.gate[0]] = _activated(form.gate[1], formulas["gate"])
        x = formulas["x"] * named["pre"] if "pre" in named else formulas["x"]
        eps = constant(symbols.EPS if isinstance(form.eps, str) else form.eps)
        if form.function == "batch_norm":
            y = (x - named["mean"]) * (named["var"] + eps) ** -0.5
        else:
            y = _normalized(form.function, x, labels, eps)
        y = y * (named["weight"] + constant(form.weight_offset)) if "weight" in named else y
        y = y + named["bias"] if "bias" in named else y
        return (y * named["post"] if "post" in named else y) == formulas[self.y.name]

    def order(self) -> Order:
        return order_of(self.trace, self.y.name, ["x", "gate"])


@functools.lru_cache(256)
def _normalized(function: str, x: Formula, labels: Labels, eps: Formula) -> Formula:
    if function == "l2_normalize":
        return x / algebra.applied("clamp_min", (x**2).sum(labels) ** 0.5, eps)
    x = x if function == "rms_norm" else x.centered(labels)
    return x * ((x**2).mean(labels) + eps) ** -0.5


@functools.lru_cache(256)
def _activated(activation: str, v: Formula) -> Formula:
    step = ACTIVATIONS[activation]
    names, lines, result = expressions.parts(step.expression)
    inputs = {"v": v, **dict(zip(names, map(constant, step.arguments), strict=True))}
    return algebra.formulas(map(" ".join, lines), inputs, {})[result]


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
