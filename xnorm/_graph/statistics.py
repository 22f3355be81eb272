"""The reductions that a graph may hold: how a kernel finds each, and what its derivative is.

Kernels and stored programs name the entries of `STATISTICS`. A new one needs an entry there, and a
method of `Slices` with its derivative.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xnorm._graph.nodes import Labels, Node, NodeGraph
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.measuring import Measuring, or_one
from xnorm._math.reductions import Average, Exponentials, Reduction, Spread, Total, Values
from xnorm._math.values import Math, Value


class Statistic(NamedTuple):
    reduction: Reduction
    value: Callable[..., Value]
    """Takes (math, a whole slice's summary, *the further arguments)."""
    elements: int = 1
    """How many of the first arguments are an element's values: v, a condition, a weight."""


_COUNTING = ("", "_masked", "_weighted")


def _of_moments(norm: Norm, elements: int) -> dict[str, Statistic]:
    how = Measuring(norm, masked=elements > 1, weighted=elements > 2, backward=True)

    def field(name: str, m: Math, summary: Values, eps: Value, correction: Value = None) -> Value:
        own = replace(how, corrected=correction is not None)
        return getattr(own.normalizer(m, Moments(*summary), eps, correction), name)

    def root(m: Math, summary: Values) -> Value:
        found = Moments(*summary)
        return formulas.length(m, found._replace(m2=found.m2 / or_one(m, found.count)))

    values: dict[str, Callable[..., Value]] = {
        **{name: functools.partial(field, name) for name in Normalizer._fields},
        "mean": lambda m, summary, *_: how.mean(m, Moments(*summary)),
        "var": lambda m, summary: how.variance(m, Moments(*summary), None),
        "std": root,
        "length": lambda m, summary: formulas.length(m, Moments(*summary)),
    }
    return {
        f"{norm.value}{_COUNTING[elements - 1]}_{name}": Statistic(Spread(how), value, elements)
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
    STATISTICS |= _of_moments(_norm, 1) | _of_moments(_norm, 2)
STATISTICS |= _of_moments(Norm.STANDARD, 3)

FOUND_ANYWAY = {"mean": "standard_mean", "max": "exponentials_max"}
"""For some statistics, another that has the same value, and whose reduction may be there anyway."""


@dataclass(frozen=True, eq=False)
class Slices:
    """The reductions over some labels. Under a mask, only the elements that are `counted` count."""

    graph: NodeGraph
    over: Labels
    counted: Node | None = None
    weights: Node | None = None
    """How many times each element counts in `count`, `center`, `var` and `normalized`."""

    def kept(self, v: Value, otherwise: float = 0.0) -> Node:
        """Return v where an element counts."""
        m = self.graph
        return m.node(v) if self.counted is None else m.where(self.counted, v, otherwise)

    def count(self) -> Node:
        if self.counted is None and self.weights is None:
            return self.graph.number(self.over)
        return self.sum(1.0 if self.weights is None else self.weights)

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

    def center(self, v: Node) -> Node:
        """Return the mean that the moments have. That of no elements is 0."""

        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            each = self._spread(g / self._divisor())
            yield v, self.kept(self._weighted(each))
            if self.weights is not None:
                yield self.weights, self.kept(self._deviation(v) * each)

        return self._of_moments(Norm.STANDARD, "mean", v, rule=rule)

    def var(self, v: Node, correction: Value = None, norm: Norm = Norm.STANDARD) -> Node:
        """Return the variance, or for `Norm.RMS` the mean square."""

        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            d, each = self._deviation(v) if norm.centered else self.kept(v), g / self._divisor()
            yield v, self._weighted(d * (2.0 * each))
            if self.weights is not None:
                yield self.weights, self.kept((d * d - found) * each)

        found = self._of_moments(norm, "var", v, rule=rule)
        return found if correction is None else found * self.corrected(correction)

    def std(self, v: Node, correction: Value = None, norm: Norm = Norm.STANDARD) -> Node:
        """Return the standard deviation. That of a constant slice has a gradient of 0."""

        def rule(g: Node) -> Iterator[tuple[Node, Node]]:
            z, each = self.normalized(v, 0.0, norm), g / self._divisor()
            yield v, self._weighted(z * each)
            if self.weights is not None:
                yield self.weights, self.kept((z * z - 1.0) * (0.5 * found * each))

        found = self._of_moments(norm, "std", v, rule=rule)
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
        """Return xhat."""
        return self.xhat_and_rstd(v, eps, norm)[0]

    def xhat_and_rstd(
        self, v: Node, eps: Value, norm: Norm, correction: Value = None
    ) -> tuple[Node, Node]:
        """Each is one operation with a written derivative, for accuracy's sake.

        Both are 0 where no more than `correction` elements count. Weights need an eps of 0.
        """
        m, weights = self.graph, self.weights
        numbers = (eps,) if correction is None else (eps, correction)
        by = Normalizer(*[self._of_moments(norm, name, v, *numbers) for name in Normalizer._fields])
        name, share = f"{norm.value} {by.slope.number}", by.share
        if weights is not None:
            count = self.count()  # A rule can pass a gradient only to an earlier node.
            share = m.written(share, name, lambda g: [(count, -g * share * share)])

        def of_xhat(g: Node) -> Iterator[tuple[Node, Node]]:
            each = share if correction is None else 1.0 / self._divisor()
            # An element without weight may be NaN, and still leaves the others their gradients.
            g_xhat = g * xhat if weights is None else _product(g, xhat)
            along = Projection(self.sum(g) * each, self.sum(g_xhat) * share)
            if weights is None:
                yield v, self.kept(formulas.input_gradient(m, norm, g, xhat, along, live))
                return
            lost = self._weighted(m.fma(xhat, along.mean_g_xhat, along.mean_g))
            yield v, self.kept(formulas.input_gradient(m, norm, g - lost, xhat, None, live))
            of_spread = 0.5 * along.mean_g_xhat * (xhat * xhat - 1.0)
            yield weights, self.kept(-m.fma(xhat, along.mean_g, of_spread))

        def of_slope(g: Node) -> Iterator[tuple[Node, Node]]:
            each = -g * live.slope * share
            yield v, self._weighted(xhat * (each * live.rstd))
            if weights is not None:
                yield weights, self.kept((xhat * xhat - 1.0) * (0.5 * each))

        live = by._replace(slope=m.written(by.slope, name, of_slope))
        xhat = m.written(self.kept(formulas.normalized(m, norm, v, by)), name, of_xhat)
        return xhat, live.rstd

    def _deviation(self, v: Node) -> Node:
        """Return v less its mean, with the digits that a rounded mean would lose."""
        m, mean, std = self.graph, self.center(v), self.std(v)
        d = self.normalized(v, 0.0) * std
        if self.weights is not None:  # An element without weight may differ from all the others.
            d = m.where(std == 0.0, self.kept(v - mean), d)
        return m.written(d, "deviation", lambda g: [(v, self.kept(g)), (mean, -self.sum(g))])

    def _divisor(self) -> Node:
        """Return the count, or 1 for a slice in which nothing counts."""
        count = self.count()
        return count if count.operation == "number" else self.graph.node(or_one(self.graph, count))

    def _weighted(self, v: Node) -> Node:
        return v if self.weights is None else _product(self.weights, v)

    def _spread(self, v: Node) -> Node:
        return self.graph.broadcast(v, self.over)

    def _of_moments(
        self, norm: Norm, name: str, v: Node, *more: Value, rule: Callable[..., Value] | None = None
    ) -> Node:
        own: list[Node] = [] if self.counted is None else [self.counted]
        if self.weights is not None:
            weights = self.kept(self.weights)
            own = [weights != 0.0, weights]
        operation = f"{norm.value}{_COUNTING[len(own)]}_{name}"
        return self.graph.reduced(operation, self.over, v, *own, *more, rule=rule)


def _product(factor: Node, v: Node) -> Node:
    """Return the product, which is 0 where the factor is, whatever v holds."""
    product = factor * v
    return v.graph.where((product == product) | (factor != 0.0), product, 0.0)
