"""A graph's nodes, with whole arrays as their values. Nothing here is to be differentiated."""

import math
from collections.abc import Iterable, Mapping, Sequence

import array_api_compat as compat
import numpy as np

from xnorm._core import process
from xnorm._core.call import Array, Shape
from xnorm._core.graph_function import Axes, GraphFunction
from xnorm._generic.math import ArrayMath
from xnorm._generic.rounding import rounded
from xnorm._graph.nodes import NODE_OPERATIONS, Node, needed
from xnorm._graph.statistics import STATISTICS
from xnorm._math.measuring import product
from xnorm._math.reductions import Reduction, Values
from xnorm._math.values import Value


def computed(
    function: GraphFunction, arrays: Mapping[str, Array], numbers: Values
) -> tuple[Array, ...]:
    """Return the outputs, as new arrays. An input that is not among the arrays is all ones."""
    first = next(iter(arrays.values()))
    m = ArrayMath(compat.array_namespace(first), function.graph.arithmetic, compat.device(first))
    # Libraries built on NumPy would warn of what the formulas expect and select away.
    with np.errstate(all="ignore"):
        return _Evaluation(m, function, arrays, numbers).outputs()


def summary_of(m: ArrayMath, reduction: Reduction, element: Values, axes: Shape) -> Values:
    """Return the summary of each slice. Arrays cannot branch by slice, so all try together."""
    xp, length = m.xp, m.count(element[0], axes)

    def totals_at(trial: Values) -> list[Value]:
        terms = map(product, reduction.terms(m, element, trial))
        combine = {"sum": m.sum, "max": m.max}
        return [combine[how](v, axes) for how, v in zip(reduction.totals, terms, strict=True)]

    def next_try(totals: Values, trial: Values, is_first: Value) -> tuple[Value, Values]:
        summary = reduction.summary(m, totals, length, trial)
        return reduction.next_try(m, summary, totals, is_first)

    trial: Values = [m.value(v) for v in reduction.trial]
    totals = totals_at(trial)
    if trial and compat.is_jax_namespace(xp):
        jax = process.imported("xnorm._generic.jax")
        totals, trial = jax.tried(reduction.tries, totals_at, next_try, totals, trial)
    else:
        for number in range(1, reduction.tries):
            again, trial = next_try(totals, trial, xp.asarray(number == 1, device=m.device))
            if not (compat.is_torch_namespace(xp) or compat.is_lazy_array(again) or xp.any(again)):
                break
            totals = totals_at(trial)
    return reduction.summary(m, totals, length, trial)


class _Evaluation:
    """A value has an axis for each of the function's labels, or else no axes."""

    def __init__(
        self, m: ArrayMath, function: GraphFunction, arrays: Mapping[str, Array], numbers: Values
    ) -> None:
        self._m, self._function, self._arrays = m, function, arrays
        self._numbers = dict(zip(function.numbers, numbers, strict=True))
        self._labels = sorted(function.sizes)
        self._values: dict[Node, Value] = {}
        self._summaries: dict[object, Values] = {}

    def outputs(self) -> tuple[Array, ...]:
        ports = self._function.outputs.values()
        nodes = needed([port.node for port in ports])
        last_user = {one: node for node in nodes for one in node.arguments}
        for port in ports:
            last_user.pop(port.node, None)
        for node in nodes:
            self._values[node] = self._value(node)
            for one in {*node.arguments}:
                if last_user.get(one) is node:
                    del self._values[one]
        return tuple(self._stored(*port) for port in ports)

    def _value(self, node: Node) -> Value:
        m, name, arguments = self._m, node.operation, node.arguments
        if name == "input":
            return self._loaded(node.note) if node.note in self._arrays else m.value(1.0)
        if name == "constant":
            return m.value(node.note)
        if name == "number":
            if type(node.note) is str:
                return m.value(self._numbers[node.note])
            size = math.prod(self._shape(node.note))
            return m.xp.full((), size, dtype=m.dtype, device=m.device)
        if name == "same":
            return self._values[arguments[0]]
        if node.over is not None:
            return self._statistic(node)
        if name == "uniform_by_array":
            values = [self._values[arguments[0]]]
        else:
            count = NODE_OPERATIONS[name].conditions
            values = [*map(self._condition, arguments[:count])]
            values += map(self._number, arguments[count:])
        place = [{"index": self._index(node.note)}] if name.startswith("uniform") else []
        return NODE_OPERATIONS[name].value(m, *place, *values)

    def _statistic(self, node: Node) -> Value:
        m, (reduction, value, count), over = self._m, STATISTICS[node.operation], node.over or ()
        (v, *masks), further = node.arguments[:count], node.arguments[count:]
        if (key := (reduction, over, *[one.number for one in (v, *masks)])) not in self._summaries:
            shape = self._shape(v.labels.union(over, *[mask.labels for mask in masks]))
            element = [self._number(v), *map(self._condition, masks)]
            element = [self._spread(one, shape) for one in element]
            axes = tuple(axis for axis, label in enumerate(self._labels) if label in over)
            self._summaries[key] = summary_of(m, reduction, element, axes)
        return value(m, self._summaries[key], *map(self._number, further))

    def _number(self, node: Node) -> Value:
        return self._m.value(self._values[node])

    def _condition(self, node: Node) -> Value:
        v = self._values[node]
        return v if v.dtype == self._m.xp.bool else v != 0.0

    def _index(self, labels: Sequence[int]) -> Value:
        strides, step = dict.fromkeys(self._labels, 0), 1
        for label in reversed(labels):
            strides[label], step = step, step * self._function.sizes[label]
        return self._m.words.index(self._function.function, self._shape(labels), strides.values())

    def _loaded(self, name: str) -> Value:
        xp, axes = self._m.xp, self._function.inputs[name].axes
        own = [label for axis in axes for label in axis]
        v = xp.reshape(self._arrays[name], tuple(self._function.sizes[label] for label in own))
        if own != sorted(own):
            v = xp.permute_dims(v, tuple(own.index(label) for label in sorted(own)))
        return xp.reshape(v, self._shape(own))

    def _stored(self, node: Node, axes: Axes, dtype: str) -> Array:
        xp, own = self._m.xp, [label for axis in axes for label in axis]
        v = self._spread(self._number(node), self._shape(own))
        v = xp.reshape(v, tuple(self._function.sizes[label] for label in sorted(own)))
        if own != sorted(own):
            v = xp.permute_dims(v, tuple(sorted(own).index(label) for label in own))
        return xp.reshape(rounded(self._m, v, dtype, dtype), self._function.shape(axes))

    def _spread(self, v: Value, shape: Shape) -> Value:
        return v if v.shape == shape else self._m.xp.broadcast_to(v, shape)

    def _shape(self, labels: Iterable[int]) -> Shape:
        own = {*labels}
        return tuple(self._function.sizes[one] if one in own else 1 for one in self._labels)
