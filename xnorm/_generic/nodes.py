"""A graph's nodes, with whole arrays as their values. Nothing here is to be differentiated."""

from collections.abc import Iterable, Mapping, Sequence

import array_api_compat as compat
import numpy as np

from xnorm._core.call import Array, Shape
from xnorm._core.graph_function import Axes, GraphFunction
from xnorm._generic.labels import along_axes, along_labels
from xnorm._generic.math import ArrayMath
from xnorm._generic.rounding import rounded
from xnorm._generic.rounds import segments_of, summary_of
from xnorm._graph.nodes import NODE_OPERATIONS, Labels, Node, needed
from xnorm._graph.statistics import STATISTICS
from xnorm._math.reductions import Values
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


class _Evaluation:
    """A value has an axis for each of the function's labels, or else no axes."""

    def __init__(
        self, m: ArrayMath, function: GraphFunction, arrays: Mapping[str, Array], numbers: Values
    ) -> None:
        self._m, self._function, self._arrays = m, function, arrays
        self._numbers = dict(zip(function.numbers, numbers, strict=True))
        self._sizes = dict(sorted(function.sizes.items()))
        self._values: dict[Node, Value] = {}
        self._summaries: dict[object, Values] = {}
        self._by = function.graph.grouped
        self._segments = self._by and segments_of(m, self._by, self._sizes, arrays)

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
            return m.count(self._shape(node.note), tuple(range(len(self._sizes))))
        if name == "same":
            return self._at(node.labels, arguments[0])
        if node.over is not None:
            return self._statistic(node)
        if name == "uniform_by_array":
            values = [self._values[arguments[0]]]
        else:
            count = NODE_OPERATIONS[name].conditions
            values = [self._condition(node.labels, one) for one in arguments[:count]]
            values += [self._number(node.labels, one) for one in arguments[count:]]
        place = [{"index": self._index(node.note)}] if name.startswith("uniform") else []
        return NODE_OPERATIONS[name].value(m, *place, *values)

    def _statistic(self, node: Node) -> Value:
        m, (reduction, value, count), over = self._m, STATISTICS[node.operation], node.over or ()
        (v, *masks), further = node.arguments[:count], node.arguments[count:]
        if (key := (reduction, over, *[one.number for one in (v, *masks)])) not in self._summaries:
            own = v.labels.union(over, *[mask.labels for mask in masks])
            element = self._number(own, v), *[self._condition(own, one) for one in masks[:1]]
            element += tuple(self._number(own, one) for one in masks[1:])
            axes = tuple(axis for axis, label in enumerate(self._sizes) if label in over)
            groups = self._segments if self._by and self._by.element in over else None
            self._summaries[key] = summary_of(m, reduction, element, self._shape(own), axes, groups)
        return value(m, self._summaries[key], *[self._number(node.labels, one) for one in further])

    def _at(self, labels: Labels, node: Node) -> Value:
        """Return a node's value, for use along these labels."""
        if self._segments and self._by and self._by.element in labels:
            return self._segments.spread(self._values[node])
        return self._values[node]

    def _number(self, labels: Labels, node: Node) -> Value:
        return self._m.value(self._at(labels, node))

    def _condition(self, labels: Labels, node: Node) -> Value:
        v = self._at(labels, node)
        return v if v.dtype == self._m.xp.bool else v != 0.0

    def _index(self, labels: Sequence[int]) -> Value:
        steps = self._function.steps(labels)
        strides = [steps.get(label, 0) for label in self._sizes]
        return self._m.words.index(self._function.function, self._shape(labels), strides)

    def _loaded(self, name: str) -> Value:
        axes = self._function.inputs[name].axes
        return along_labels(self._m.xp, self._arrays[name], axes, self._sizes)

    def _stored(self, node: Node, axes: Axes, dtype: str) -> Array:
        v = self._m.spread(self._number(node.labels, node), self._shape(sum(axes, ())))
        return along_axes(self._m.xp, rounded(self._m, v, dtype, dtype), axes, self._sizes)

    def _shape(self, labels: Iterable[int]) -> Shape:
        own = self._by.spanned(frozenset(labels)) if self._by else {*labels}
        return tuple(size if label in own else 1 for label, size in self._sizes.items())
