"""The reductions that a graph may hold: how a kernel finds each, and what its derivative is.

Kernels and stored programs name the entries of `STATISTICS`. A new one needs an entry there, and a
method of `Slices` with its derivative.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xnorm._graph.nodes import Labels, Node, NodeGraph
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.measuring import Measuring
from xnorm._math.reductions import Average, Exponentials, Reduction, Spread, Total, Values
from xnorm._math.values import Math, Value


class Statistic(NamedTuple):
    reduction: Reduction
    value: Callable[..., Value]
    """Takes (math, a whole slice's summary, *the further arguments)."""
    elements: int = 1
    """How many of the first arguments are an element's values. Any second is a condition."""


def _of_moments(norm: Norm, masked: bool, suffix: str) -> dict[str, Statistic]:
    how = Measuring(norm, masked)

    def field(name: str, m: Math, summary: Values, eps: Value) -> Value:
        return getattr(how.normalizer(m, Moments(*summary), eps, None), name)

    def root(m: Math, summary: Values) -> Value:
        found = Moments(*summary)
        return formulas.length(m, found._replace(m2=found.m2 / m.maximum(found.count, 1.0)))

    values: dict[str, Callable[..., Value]] = {
        **{name: functools.partial(field, name) for name in Normalizer._fields},
        "mean": lambda m, summary, *_: how.mean(m, Moments(*summary)),
        "var": lambda m, summary: how.variance(m, Moments(*summary), None),
        "std": root,
        "length": lambda m, summary: formulas.length(m, Moments(*summary)),
    }
    return {
        f"{norm.value}{suffix}_{name}": Statistic(Spread(how), value, 1 + masked)
        for name, value in values.items()
    }


STATISTICS: dict[str, Statistic] = {
    "sum": Statistic(Total("sum"), lambda m, summary: summary[0]),
    "max": Statistic(Total("max"), lambda m, summary: summary[0]),
    "mean": Statistic(Average(), Average.mean),
    "exponentials": Statistic(Exponentials(), lambda m, summary: summary[1]),
    "exponentials_max": Statistic(Exponentials(), lambda m, summary: summary[0]),
}
for _norm in (Norm.STANDARD, Norm.RMS, Norm.L2):
    STATISTICS |= _of_moments(_norm, False, "") | _of_moments(_norm, True, "_masked")

FOUND_ANYWAY = {"mean": "standard_mean", "max": "exponentials_max"}
"""For some statistics, another that has the same value, and whose reduction may be there anyway."""


@dataclass(frozen=True, eq=False)
class Slices:
    """The reductions over some labels. Under a mask, only the elements that are `counted` count."""

    graph: NodeGraph
    over: Labels
    counted: Node | None = None

    def kept(self, v: Value, otherwise: float = 0.0) -> Node:
        """Return v where an element counts."""
        m = self.graph
        return m.node(v) if self.counted is None else m.where(self.counted, v, otherwise)

    def count(self) -> Node:
        m = self.graph
        return m.number(self.over) if self.counted is None else m.sum(self.kept(1.0), self.over)

    def sum(self, v: Value) -> Node:
        return self.graph.sum(self.kept(v), self.over)

    def mean(self, v: Node) -> Node:
        m, count = self.graph, self.count()
        v = self.kept(v)
        if not self.over:
            return m.as_number(v)
        return m.reduced("mean", self.over, v, count, rule=lambda g: [(v, self._spread(g / count))])

    def max(self, v: Node) -> Node:
        """Return the maximum. Tied elements share its gradient equally."""
        m, v = self.graph, self.kept(v, float("-inf"))
        if not self.over:
            return m.as_number(v)

        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            ties = self._spread(v == top)
            yield v, m.where(ties, g / m.maximum(m.sum(ties, self.over), 1.0), 0.0)

        top = m.reduced("max", self.over, v, rule=rule)
        return top

    def min(self, v: Node) -> Node:
        return -self.max(-v)

    def var(self, v: Node, correction: Value = None) -> Node:
        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            yield v, self.normalized(v, 0.0) * (2.0 * g * self.std(v) / self.count())

        found = self._of_moments(Norm.STANDARD, "var", v, rule=rule)
        return found if correction is None else found * self.corrected(correction)

    def std(self, v: Node, correction: Value = None) -> Node:
        """Return the standard deviation. That of a constant slice has a gradient of 0."""

        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            yield v, self.normalized(v, 0.0) * (g / self.count())

        found = self._of_moments(Norm.STANDARD, "std", v, rule=rule)
        return found if correction is None else found * self.graph.sqrt(self.corrected(correction))

    def norm(self, v: Node) -> Node:
        """Return the 2-norm. That of a zero slice has a gradient of 0."""
        return self._of_moments(
            Norm.L2, "length", v, rule=lambda g: [(v, self.normalized(v, 0.0, Norm.L2) * g)]
        )

    def corrected(self, correction: Value) -> Node:
        """Return the factor from the variance to that which divides by count − correction."""
        count = self.count()
        return self.graph.node(count / self.graph.maximum(count - correction, 0.0))

    def normalized(self, v: Node, eps: Value, norm: Norm = Norm.STANDARD) -> Node:
        """Return xhat. It is one operation with a written derivative, for accuracy's sake."""
        m = self.graph
        by = Normalizer(*[self._of_moments(norm, name, v, eps) for name in Normalizer._fields])
        name = f"{norm.value} {by.slope.number}"

        def of_xhat(g: Node) -> Iterator[tuple[Node, Node]]:
            along = Projection(self.sum(g) * by.share, self.sum(g * xhat) * by.share)
            yield v, self.kept(formulas.input_gradient(m, norm, g, xhat, along, live))

        def of_slope(g: Node) -> Iterator[tuple[Node, Node]]:
            yield v, xhat * (-g * live.slope * live.rstd * by.share)

        live = by._replace(slope=m.written(by.slope, name, of_slope))
        xhat = m.written(self.kept(formulas.normalized(m, norm, v, by)), name, of_xhat)
        return xhat

    def _spread(self, v: Node) -> Node:
        return self.graph.broadcast(v, self.over)

    def _of_moments(
        self, norm: Norm, name: str, v: Node, *more: Value, rule: Callable[..., Value] | None = None
    ) -> Node:
        mask = () if self.counted is None else (self.counted,)
        operation = f"{norm.value}{'_masked' * len(mask)}_{name}"
        return self.graph.reduced(operation, self.over, v, *mask, *more, rule=rule)
