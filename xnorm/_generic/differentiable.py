"""The formulas' functions, on arrays whose library may differentiate what is done to them.

Such a library multiplies a gradient of 0 by a slope that is NaN or infinite, and gets NaN. So an
expression's operations are *screened*: where they add nothing to a derivative, they are constants.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping

from xnorm._generic.derivatives import constant
from xnorm._generic.math import ArrayMath
from xnorm._graph.expressions import Graph, Screen, either_of
from xnorm._math import special
from xnorm._math.values import Value

_Values = Mapping[str, Value]


class FollowedMath(ArrayMath):
    def screened(self, condition: Value, v: Value) -> Value:
        """v, through which a derivative passes only under the condition."""
        return v if isinstance(v, float) else self.where(condition, v, constant(self, v))

    def screens(
        self, graph: Graph, arrays: list[str], values: _Values, inputs: _Values
    ) -> dict[str, Screen]:
        """The screen of each operation that needs one. `inputs` has each one's arguments."""
        taken = self._taken(graph, values, inputs)
        screens = self._against_infinity(graph, arrays, values, inputs)
        for node in graph.nodes:
            if node.name in taken:
                count = node.operation.conditions
                old, result = screens.get(node.name, Screen([None] * len(node.arguments)))
                new = [_both(taken[node.name], where) for where in old[count:]]
                screens[node.name] = Screen([None] * count + new, result)
        return screens

    def _taken(self, graph: Graph, values: _Values, inputs: _Values) -> dict[str, Value]:
        """For each operation that a gradient reaches only under a condition, that condition."""
        used: dict[str, Value] = {graph.result: None}
        for node in reversed(graph.nodes):
            if node.name not in used or node.operation.gives_condition:
                continue
            if node.operation.reads:  # An element's partner may be used where it is not.
                used[node.name] = None
            count = node.operation.conditions
            for name, slope in [*zip(node.arguments, node.operation.slopes, strict=True)][count:]:
                if name not in inputs or name in graph.conditions:
                    continue
                where = used[node.name]
                if slope is None:
                    where = values[name] < values[name]  # nowhere
                elif node.chooses:
                    taken = slope(self, values[node.name], *inputs[node.name]).condition
                    where = _both(where, taken)
                used[name] = either_of(used[name], where) if name in used else where
        return {name: where for name, where in used.items() if where is not None}

    def _against_infinity(
        self, graph: Graph, arrays: list[str], values: _Values, inputs: _Values
    ) -> dict[str, Screen]:
        """An infinite slope adds nothing where xnorm's own gradients of the arrays are finite."""
        steep = [node for node in graph.nodes if node.is_steep]
        if not steep or len(graph.nodes) == 1 or graph.result in graph.conditions:
            return {}
        one = special.constant(self, 1.0, values[graph.result])
        shows = ~self._are_finite(graph.carried_back(self, values, inputs, one, arrays).values())
        leading, screens = graph.computed_from(arrays), {}
        for node in steep:
            value, finite = values[node.name], {}
            for i, slope in enumerate(node.operation.slopes):
                if slope and node.arguments[i] in leading:
                    by = self.value(slope(self, value, *inputs[node.name]))
                    finite[i] = self._are_finite([by])
            if finite:
                places = range(len(node.arguments))
                passes = [shows | finite[i] if i in finite else None for i in places]
                some = functools.reduce(operator.or_, finite.values()) & self._are_finite([value])
                every = functools.reduce(operator.and_, finite.values())
                screens[node.name] = Screen(passes, shows | some | every)
        return screens

    def _are_finite(self, values: Iterable[Value]) -> Value:
        return functools.reduce(operator.and_, [self.xp.abs(v) < math.inf for v in values])


def _both(p: Value, q: Value) -> Value:
    return q if p is None else p if q is None else p & q
