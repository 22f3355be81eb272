"""The kinds of reduction. A backend knows only `Reduction`, so a new kind needs no new kernel.

A backend takes a piece of a slice through these steps:

1. It combines the elements' `terms` into *totals*, by sums and maxima, under some `trial` values.
2. It makes the piece's `summary` of the totals.
3. While `next_try` asks for it, and `tries` times at most, it starts again with other trial values.

The summaries of a slice's pieces are then `merged`, be they in one kernel or on many machines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from xnorm._math import formulas
from xnorm._math.formulas import Moments
from xnorm._math.measuring import Measuring, Term, plus, product
from xnorm._math.special import indicator
from xnorm._math.values import Math, Value

Combining: TypeAlias = Literal["sum", "max"]
Values: TypeAlias = Sequence[Value]

START: dict[Combining, float] = {"sum": 0.0, "max": -math.inf}
"""The total of no terms."""


def combined(m: Math, how: Combining, total: Value, term: Term) -> Value:
    """Return a total with one more term. A NaN reaches a maximum."""
    return plus(m.fma, total, term) if how == "sum" else m.maximum(total, product(term))


class Reduction:
    """By default, a summary is the totals themselves, and one try finds them."""

    trial: tuple[float, ...] = ()
    """The values of the first try. A reduction without any keeps the default `summary`."""

    @property
    def totals(self) -> tuple[Combining, ...]:
        """How each of the terms is combined."""
        raise NotImplementedError

    @property
    def empty(self) -> tuple[float, ...]:
        """The summary of no elements."""
        return tuple(START[how] for how in self.totals)

    @property
    def usual(self) -> tuple[float | None, ...]:
        """What nearly every summary holds, or None. A backend may fold these into its code."""
        return (None,) * len(self.empty)

    @property
    def tries(self) -> int:
        return 1

    @property
    def ignores_zeros(self) -> bool:
        """Whether an element of zeros adds nothing, so that a backend need not leave it out."""
        return False

    def guess(self, m: Math, summary: Values) -> Values:
        """Return values for a first try, from the summary of a few of the piece's elements."""
        return self.trial

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        """Return what an element, given by its values, adds to each total."""
        raise NotImplementedError

    def summary(self, m: Math, totals: Values, length: Value, trial: Values) -> Values:
        """Return the summary of a piece with so many elements."""
        return totals

    def is_doubtful(self, m: Math, summary: Values, totals: Values) -> Value:
        """Return a quick test, which is false only where `next_try` asks for none."""
        return self.next_try(m, summary, totals, totals[0] == totals[0])[0]

    def next_try(
        self, m: Math, summary: Values, totals: Values, is_first: Value
    ) -> tuple[Value, Values]:
        """Return whether to try again, and the trial values. If not, they are the last try's."""
        raise NotImplementedError

    def merged(self, m: Math, a: Values, b: Values, may_be_empty: bool = True) -> Values:
        """Return the summary of two pieces together."""
        return [combined(m, how, p, (q,)) for how, p, q in zip(self.totals, a, b, strict=True)]

    def of_length(self, summary: Values, length: Value) -> Values:
        """Return the same summary, but with the known length wherever it has counted to that."""
        return summary


@dataclass(frozen=True)
class Total(Reduction):
    """The sum or the maximum of a value, or the sum of the products of two."""

    how: Combining = "sum"

    @property
    def totals(self) -> tuple[Combining, ...]:
        return (self.how,)

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        return [(element[0], element[1]) if element[1:] else (element[0],)]


@dataclass(frozen=True)
class Average(Reduction):
    """A sum, and beside it the same sum at a scale where it cannot overflow."""

    @property
    def totals(self) -> tuple[Combining, ...]:
        return "sum", "sum"

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        return [(element[0],), (element[0], 2.0**-64)]

    @staticmethod
    def mean(m: Math, summary: Values, length: Value) -> Value:
        plain, scaled = summary
        fits = m.abs(plain) < math.inf
        return m.where(fits, plain, scaled) / length * m.where(fits, 1.0, 2.0**64)


@dataclass(frozen=True)
class Spread(Reduction):
    """A slice's `Moments`, at any mean and magnitude. `formulas` describes its tries.

    An element is x, then the condition that it counts if there is a mask, and then any weight.
    """

    how: Measuring
    trial = (1.0, 0.0)  # the scale and the pivot

    @property
    def totals(self) -> tuple[Combining, ...]:
        one: tuple[Combining] = ("sum",)
        return one * (1 + self.how.norm.centered + self.how.masked)

    @property
    def empty(self) -> tuple[float, ...]:
        return Moments(0.0, 1.0, 0.0, 0.0, 0.0)

    @property
    def usual(self) -> tuple[float | None, ...]:
        return Moments(None, 1.0, None, None, None)

    @property
    def tries(self) -> int:
        return 2 + formulas.PIVOT_MOVES * self.how.norm.centered

    @property
    def ignores_zeros(self) -> bool:
        return not (self.how.norm.centered or self.how.masked)

    def guess(self, m: Math, summary: Values) -> Values:
        return (1.0, formulas.mean(Moments(*summary))) if self.how.norm.centered else self.trial

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        how, (x, counted, weight, *_) = self.how, (*element, None, None)
        if not how.weighted:
            weight = indicator(m, counted) if how.masked else 1.0
        return how.terms(how.deviation(m, x, counted, *trial), weight)

    def summary(self, m: Math, totals: Values, length: Value, trial: Values) -> Values:
        count, sum_d, sum_dd = self.how.of_sums(totals, length)
        return self.how.moments(m, count, trial[0], trial[1], sum_d, sum_dd)

    def is_doubtful(self, m: Math, summary: Values, totals: Values) -> Value:
        found = Moments(*summary)
        doubtful = formulas.may_need_scale(m, found.count, totals[0])
        return doubtful | formulas.pivot_is_far(found) if self.how.norm.centered else doubtful

    def next_try(
        self, m: Math, summary: Values, totals: Values, is_first: Value
    ) -> tuple[Value, Values]:
        again, *trial = self.how.next_try(m, Moments(*summary), totals[0], is_first)
        return again, trial

    def merged(self, m: Math, a: Values, b: Values, may_be_empty: bool = True) -> Values:
        return self.how.merge(m, Moments(*a), Moments(*b), may_be_empty)

    def of_length(self, summary: Values, length: Value) -> Values:
        return summary if self.how.masked else (length, *summary[1:])


@dataclass(frozen=True)
class Exponentials(Reduction):
    """The maximum of v and the sum of exp(v − maximum), in one reading.

    The first try sums exp(v) itself. Only if the maximum is far from 0 does a second subtract it.
    The sum is 0 where the maximum is −∞, and 1 for each piece in which it is +∞.
    """

    trial = (0.0,)
    _NEAR = 32.0

    @property
    def totals(self) -> tuple[Combining, ...]:
        return "max", "sum"

    @property
    def empty(self) -> tuple[float, ...]:
        return -math.inf, 0.0, 0.0  # The last is the trial value.

    @property
    def tries(self) -> int:
        return 2

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        return [(element[0],), (m.exp(element[0] - trial[0]),)]

    def summary(self, m: Math, totals: Values, length: Value, trial: Values) -> Values:
        top, total = totals
        relative = m.where(top == -math.inf, 0.0, total * m.exp(trial[0] - top))
        return top, m.where(top == math.inf, 1.0, relative), trial[0]

    def next_try(
        self, m: Math, summary: Values, totals: Values, is_first: Value
    ) -> tuple[Value, Values]:
        top, _, shift = summary
        distance = m.abs(top - shift)
        again = (distance > self._NEAR) & (distance < math.inf)
        return again, [m.where(again, top, shift)]

    def merged(self, m: Math, a: Values, b: Values, may_be_empty: bool = True) -> Values:
        top = m.maximum(a[0], b[0])
        p, q = (m.where(own == top, total, total * m.exp(own - top)) for own, total, _ in (a, b))
        return top, p + q, a[2]


@dataclass(frozen=True)
class Together(Reduction):
    """Several reductions in one reading. An element is a sequence of each one's values."""

    parts: tuple[Reduction, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "trial", sum((part.trial for part in self.parts), ()))

    @property
    def totals(self) -> tuple[Combining, ...]:
        return sum((part.totals for part in self.parts), ())

    @property
    def empty(self) -> tuple[float, ...]:
        return sum((tuple(part.empty) for part in self.parts), ())

    @property
    def usual(self) -> tuple[float | None, ...]:
        return sum((tuple(part.usual) for part in self.parts), ())

    @property
    def tries(self) -> int:
        return max([part.tries for part in self.parts], default=1)

    def guess(self, m: Math, summary: Values) -> Values:
        own = zip(self.parts, self.each(summary), strict=True)
        return [v for part, found in own for v in part.guess(m, found)]

    def each(self, values: Values, like: str = "empty") -> list[Values]:
        """Cut a summary into each part's, or else the values that are `like` totals or a trial."""
        rest = iter(values)
        return [[next(rest) for _ in getattr(part, like)] for part in self.parts]

    def terms(self, m: Math, element: Values, trial: Values) -> list[Term]:
        own = zip(self.parts, element, self.each(trial, "trial"), strict=True)
        return [term for part, values, tried in own for term in part.terms(m, values, tried)]

    def summary(self, m: Math, totals: Values, length: Value, trial: Values) -> Values:
        own = zip(self.parts, self.each(totals, "totals"), self.each(trial, "trial"), strict=True)
        return [v for part, sums, tried in own for v in part.summary(m, sums, length, tried)]

    def is_doubtful(self, m: Math, summary: Values, totals: Values) -> Value:
        first, *others = (part.is_doubtful(m, *own) for part, own in self._tried(summary, totals))
        for other in others:
            first = first | other
        return first

    def next_try(
        self, m: Math, summary: Values, totals: Values, is_first: Value
    ) -> tuple[Value, Values]:
        again, trial = None, list[Value]()
        for part, (found, sums) in self._tried(summary, totals):
            asks, values = part.next_try(m, found, sums, is_first)
            again, trial = asks if again is None else again | asks, [*trial, *values]
        return again, trial

    def merged(self, m: Math, a: Values, b: Values, may_be_empty: bool = True) -> Values:
        own = zip(self.parts, self.each(a), self.each(b), strict=True)
        return [v for part, p, q in own for v in part.merged(m, p, q, may_be_empty)]

    def of_length(self, summary: Values, length: Value) -> Values:
        own = zip(self.parts, self.each(summary), strict=True)
        return [v for part, found in own for v in part.of_length(found, length)]

    def _tried(
        self, summary: Values, totals: Values
    ) -> list[tuple[Reduction, tuple[Values, Values]]]:
        own = zip(self.parts, self.each(summary), self.each(totals, "totals"), strict=True)
        return [(part, (found, sums)) for part, found, sums in own if part.trial]
