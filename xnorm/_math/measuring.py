"""The formulas of a slice, for the way in which a call counts its elements.

Where every element counts, these are `formulas`' own. Under a mask a count is data, which may be 0
for a piece or a whole slice, and is summed beside d and d². Weights are a mask that is not 0 or 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.values import Math, Value

Term: TypeAlias = tuple[Value] | tuple[Value, Value]
"""What an element gives to a sum: a value, or the product of two, which the sum can fuse."""


def product(term: Term) -> Value:
    return term[0] if len(term) == 1 else term[0] * term[1]


def plus(fma: Callable[..., Value], total: Value, term: Term) -> Value:
    return total + term[0] if len(term) == 1 else fma(term[0], term[1], total)


def merge(m: Math, how: "Measuring", a: Moments, b: Moments) -> Moments:
    """The moments of two pieces together, of which either may be empty."""
    both = formulas.weighted_merge(m, a, b) if how.weighted else formulas.merge(m, how.norm, a, b)
    fields = zip(a, b, both, strict=True)
    return Moments(
        *(m.where(b.count == 0.0, p, m.where(a.count == 0.0, q, r)) for p, q, r in fields)
    )


@dataclass(frozen=True)
class Measuring:
    norm: Norm
    masked: bool = False
    corrected: bool = False
    """Whether the variance divides by count - correction. What is undefined is then NaN, not 0."""
    weighted: bool = False
    backward: bool = False
    """What is undefined depends on no element, and so has a gradient of 0."""

    def deviation(self, m: Math, x: Value, counted: Value, scale: Value, pivot: Value) -> Value:
        """d, which is 0 for an element that does not count."""
        d = formulas.deviation(m, self.norm, x, scale, pivot)
        return m.where(counted, d, 0.0) if self.masked else d

    def terms(self, d: Value, weight: Value) -> list[Term]:
        """What an element adds to a piece's sums. Its weight is 0 if it does not count."""
        weighted = weight * d if self.weighted else d
        terms: list[Term] = [(weighted, d), (weighted,)] if self.norm.centered else [(weighted, d)]
        return [*terms, (weight,)] if self.masked else terms

    def of_sums(self, sums: Sequence[Value], length: Value) -> tuple[Value, Value, Value]:
        """The count, and the sums of d and d², from the sums of the terms of so many elements."""
        sum_dd, sum_d = sums[0], sums[self.norm.centered]
        return sums[1 + self.norm.centered] if self.masked else length, sum_d, sum_dd

    def scale_for(self, m: Math, count: Value, sum_dd: Value, pivot: Value = None) -> Value:
        mean_square = sum_dd * (1.0 / count)
        scale = formulas.scale_for(
            m, mean_square if pivot is None else m.fma(pivot, pivot, mean_square)
        )
        scale = formulas.scale_for_weights(m, scale, count) if self.weighted else scale
        return m.where(count == 0.0, 1.0, scale) if self.masked else scale

    def next_try(
        self, m: Math, slice_: Moments, sum_dd: Value, is_first: Value
    ) -> tuple[Value, Value, Value]:
        """Whether a try's sums call for another, and the scale and the pivot that it takes."""
        pivot = slice_.pivot
        wanted = self.scale_for(m, slice_.count, sum_dd, pivot)
        rescales = is_first & (wanted != 1.0)
        scale = m.where(rescales, wanted, slice_.scale)
        if not self.norm.centered:
            return rescales, scale, pivot
        far = formulas.pivot_is_far(slice_)
        moved = m.where(far, formulas.recentered(m, slice_).pivot, pivot)
        return rescales | far, scale, m.where(rescales, 0.0, moved)

    def moments(
        self, m: Math, count: Value, scale: Value, pivot: Value, sum_d: Value, sum_dd: Value
    ) -> Moments:
        divisor = or_one(m, count) if self.masked else count
        found = formulas.moments(m, self.norm, divisor, scale, pivot, sum_d, sum_dd)
        return found._replace(count=count)

    def merge(self, m: Math, a: Moments, b: Moments, may_be_empty: bool = True) -> Moments:
        if self.masked or may_be_empty:
            return merge(m, self, a, b)
        return formulas.merge(m, self.norm, a, b)

    def normalizer(self, m: Math, slice_: Moments, eps: Value, correction: Value) -> Normalizer:
        """`correction` is read only if `corrected`."""
        if not (self.masked or self.corrected):
            return formulas.normalizer(m, self.norm, slice_, eps)
        enough, divided = self._divided(m, slice_, correction)
        by = formulas.normalizer(m, self.norm, divided, eps)
        gain, slope = (m.where(enough, v, self._undefined) for v in (by.gain, by.slope))
        return by._replace(gain=gain, slope=slope)

    def projection(self, by: Normalizer, count: Value, sum_g: Value, sum_gx: Value) -> Projection:
        """From the sums of g and g * xhat. Under a mask, the share stands for the count."""
        mean_g = None
        if self.norm.centered:
            mean_g = sum_g * by.share if self.masked and not self.corrected else sum_g / count
        return Projection(mean_g, sum_gx * by.share)

    def mean(self, m: Math, slice_: Moments) -> Value:
        mean = formulas.mean(slice_)
        return m.where(slice_.count == 0.0, self._undefined, mean) if self.masked else mean

    def variance(self, m: Math, slice_: Moments, correction: Value) -> Value:
        if not (self.masked or self.corrected):
            return formulas.variance(slice_)
        enough, divided = self._divided(m, slice_, correction)
        return m.where(enough, formulas.variance(divided), self._undefined)

    def running_mean(self, m: Math, slice_: Moments, so_far: Value, momentum: Value) -> Value:
        moved = formulas.moving_average(so_far, formulas.mean(slice_), momentum)
        return m.where(slice_.count > 0.0, moved, so_far) if self.masked else moved

    def running_variance(self, m: Math, slice_: Moments, so_far: Value, momentum: Value) -> Value:
        """A mask may leave too few values for the unbiased variance, and then nothing moves."""
        unbiased = formulas.variance(slice_._replace(count=slice_.count - 1.0))
        moved = formulas.moving_average(so_far, unbiased, momentum)
        return m.where(slice_.count > 1.0, moved, so_far) if self.masked else moved

    @property
    def _undefined(self) -> float:
        return math.nan if self.corrected and not self.backward else 0.0

    def _divided(self, m: Math, slice_: Moments, correction: Value) -> tuple[Value, Moments]:
        """Whether the slice has a variance, and its moments with that divisor as the count."""
        count, *others = formulas.with_variance_in_range(m, slice_) if self.weighted else slice_
        divisor = count - correction if self.corrected else count
        # The NaN of a negative weight is passed on.
        enough = ~(divisor <= 0.0) if self.weighted else divisor > 0.0
        return enough, Moments(or_one(m, divisor), *others)


def or_one(m: Math, count: Value) -> Value:
    return m.where(count > 0.0, count, 1.0)
