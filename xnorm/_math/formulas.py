"""The mathematics of one slice, written once for every backend.

A backend measures a slice, or each piece of a long one, like this:

1. Sum d and d², where d = `deviation(x, scale, pivot)`, with a scale of 1 and a pivot of 0.
2. If `scale_for` the mean of d² is not 1, take that scale and sum again.
3. While `pivot_is_far`, move the pivot to the mean and sum again, `PIVOT_MOVES` times at most.

`Measuring.next_try` chooses among them, and most data needs step 1 alone. The pieces' `Moments`
are merged, and become the `Normalizer` that turns x into xhat. The backward pass then sums g and
g * xhat, where g = dy * weight, and turns them into the `Projection` that dx needs.
"""

import math
from enum import Enum
from typing import NamedTuple

from xnorm._math.special import constant
from xnorm._math.values import Math, Value

PIVOT_MOVES = 2
"""The first move lands within the sums' rounding error of the mean, the second on it."""

# (Mean square below 2**a, scale 2**b) for float32; float64 has eight times the exponents. In each
# band, neither the scaled squares' sum overflows nor the square of a one-ulp deviation underflows.
_SCALE_BANDS = ((-110, 100), (-40, 42), (60, 0), (112, -48))
_SCALE_BEYOND = -84

_FORMATS = {"float16": (11, 16), "bfloat16": (8, 128), "float32": (24, 128), "float64": (53, 1024)}
"""A float's significant bits, and the power of two at which it overflows."""


class Norm(Enum):
    """What a slice is divided by."""

    STANDARD = "standard"
    RMS = "rms"
    L2 = "l2"
    NONE = "none"
    """Nothing: there are no statistics, and xhat is x."""

    @property
    def centered(self) -> bool:
        return self is Norm.STANDARD


class Moments(NamedTuple):
    """A summary of `count` values of x * scale.

    Their mean is pivot + offset, which one float could not hold exactly enough. m2 sums their
    squared distances from it. A norm that is not centered has a pivot and an offset of 0.
    """

    count: Value
    scale: Value
    pivot: Value
    offset: Value
    m2: Value


class Normalizer(NamedTuple):
    """xhat = (x * scale - pivot) * gain + shift.

    The factor from x to xhat, `rstd`, is held as slope * boost: it may leave the dtype's range
    where dx does not. `share` is what each element adds to the mean square.
    """

    scale: Value
    pivot: Value
    gain: Value
    shift: Value
    slope: Value
    boost: Value
    share: Value

    @property
    def rstd(self) -> Value:
        return self.slope * self.boost


class Projection(NamedTuple):
    """The parts of g that lie along a constant and along xhat, which dx is free of."""

    mean_g: Value
    mean_g_xhat: Value


def _power_of_two(m: Math, float32_exponent: int) -> float:
    return 2.0 ** (float32_exponent * (8 if m.bits == 64 else 1))


def _reciprocal_or_zero(m: Math, v: Value) -> Value:
    return m.where(v == 0.0, 0.0, 1.0 / v)


def deviation(m: Math, norm: Norm, x: Value, scale: Value, pivot: Value) -> Value:
    return m.fma(x, scale, -pivot) if norm.centered else x * scale


def scale_for(m: Math, mean_square: Value) -> Value:
    """The power of two under which a slice's squares neither overflow nor underflow."""
    scale: Value = _power_of_two(m, _SCALE_BEYOND)
    for limit, exponent in reversed(_SCALE_BANDS):
        scale = m.where(mean_square < _power_of_two(m, limit), _power_of_two(m, exponent), scale)
    return scale


def scale_for_weights(m: Math, scale: Value, count: Value) -> Value:
    """The scale, moved so that the squares stay in range under weights that sum to this count."""
    heavy = (count > _power_of_two(m, 25)) & (scale != 1.0)
    light = (count < _power_of_two(m, -12)) & (scale < 1.0)
    return scale * m.where(heavy, _power_of_two(m, -8), m.where(light, _power_of_two(m, 16), 1.0))


def may_need_scale(m: Math, count: Value, sum_dd: Value) -> Value:
    """A quick test, which is false only where `scale_for` gives 1."""
    (low, _), (high, _) = _SCALE_BANDS[1:3]
    return ~(
        (sum_dd > count * _power_of_two(m, low + 1)) & (sum_dd < count * _power_of_two(m, high - 1))
    )


def moments(
    m: Math, norm: Norm, count: Value, scale: Value, pivot: Value, sum_d: Value, sum_dd: Value
) -> Moments:
    """The moments, from the sums of d and d². `sum_d` matters only to a centered norm."""
    if not norm.centered:
        zero = constant(m, 0.0, sum_dd)
        return Moments(count, scale, zero, zero, sum_dd)
    offset = sum_d / count
    m2 = m.fma(sum_d, -offset, sum_dd)
    return Moments(count, scale, pivot, offset, m.where(m2 < 0.0, 0.0, m2))


def pivot_is_far(slice_: Moments) -> Value:
    """Whether the mean is over one standard deviation away, so that m2 has lost digits."""
    return slice_.offset * slice_.offset * slice_.count > slice_.m2


def recentered(m: Math, slice_: Moments) -> Moments:
    """The same moments, with the pivot as near to the mean as the arithmetic dtype allows."""
    count, scale, old, offset, m2 = slice_
    pivot = m.narrow(old + offset)
    return Moments(count, scale, pivot, old - pivot + offset, m2)


def _rescaled(piece: Moments, scale: Value) -> Moments:
    ratio = scale / piece.scale
    return Moments(
        piece.count, scale, piece.pivot * ratio, piece.offset * ratio, piece.m2 * ratio * ratio
    )


def merge(m: Math, norm: Norm, a: Moments, b: Moments) -> Moments:
    """The moments of two pieces together, by Chan's formula. Neither may be empty."""
    scale = m.where(a.scale < b.scale, a.scale, b.scale)
    a, b = _rescaled(a, scale), _rescaled(b, scale)
    count = a.count + b.count
    if not norm.centered:
        return a._replace(count=count, m2=a.m2 + b.m2)
    gap = (b.pivot - a.pivot) + (b.offset - a.offset)
    step = gap * (b.count / count)
    m2 = a.m2 + b.m2 + gap * step * a.count
    return recentered(m, Moments(count, scale, a.pivot, a.offset + step, m2))


def weighted_merge(m: Math, a: Moments, b: Moments) -> Moments:
    """`merge`, for counts that may differ by any factor.

    The mean moves from the heavier piece's. From the other's, the step could cancel all its digits.
    """
    swaps, scale = a.count < b.count, m.where(a.scale < b.scale, a.scale, b.scale)
    pairs = list(zip(_rescaled(a, scale), _rescaled(b, scale), strict=True))
    heavy = Moments(*(m.where(swaps, q, p) for p, q in pairs))
    light = Moments(*(m.where(swaps, p, q) for p, q in pairs))
    count = heavy.count + light.count
    gap = (light.pivot - heavy.pivot) + (light.offset - heavy.offset)
    # The lighter piece's share of the count is not formed, as it could underflow.
    pull = gap * light.count
    m2 = heavy.m2 + light.m2 + pull * gap * (heavy.count / count)
    return recentered(m, Moments(count, scale, heavy.pivot, heavy.offset + pull / count, m2))


def with_variance_in_range(m: Math, slice_: Moments) -> Moments:
    """The same moments, scaled up if m2 / count could underflow, as it may under uneven weights."""
    small = (slice_.m2 > 0.0) & (slice_.m2 / slice_.count < _power_of_two(m, -110))
    return _rescaled(slice_, slice_.scale * m.where(small, _power_of_two(m, 25), 1.0))


def _slope_and_boost(m: Math, root: Value, unit: Value) -> tuple[Value, Value]:
    """root * unit as two factors, of which the second is 1 unless the product is extreme."""
    product, far, step = root * unit, _power_of_two(m, 100), _power_of_two(m, 50)
    boost = m.where(product > far, step, m.where(product < 1 / far, 1 / step, 1.0))
    undo = m.where(product > far, 1 / step, m.where(product < 1 / far, step, 1.0))
    return root * undo * unit, boost


def normalizer(m: Math, norm: Norm, slice_: Moments, eps: Value) -> Normalizer:
    """The normalizer of a whole slice."""
    count, scale, pivot, offset, m2 = slice_
    if norm is Norm.L2:
        clamped = length(m, slice_) < eps
        scale = m.where(clamped, 1.0, scale)
        gain = _reciprocal_or_zero(m, m.where(clamped, eps, m.sqrt(m2)))
        share = m.where(clamped, 0.0, 1.0)
        return Normalizer(scale, pivot, gain, offset, *_slope_and_boost(m, gain, scale), share)
    # var + eps is formed in the scaled units, unless eps would overflow or vanish in them.
    flat = m2 == 0.0
    unit = m.where(flat | ((scale > 1.0) & (eps > 0.0)), 1.0, scale)
    ratio = unit / scale
    share = 1.0 / count
    root = _reciprocal_or_zero(m, m.sqrt(m2 * share * ratio * ratio + eps * unit * unit))
    gain = m.where(flat, 0.0, root * ratio)
    return Normalizer(scale, pivot, gain, -offset * gain, *_slope_and_boost(m, root, unit), share)


def given_normalizer(m: Math, mean: Value | None, var: Value, eps: Value) -> Normalizer:
    """The normalizer for statistics that the caller gives, which no element has a share in."""
    rstd = _reciprocal_or_zero(m, m.sqrt(var + eps))
    zero, largest = constant(m, 0.0, rstd), _power_of_two(m, 126)
    # A float64 var may put rstd outside float32. Then x takes the boost, if the mean can too.
    slope, boost = _slope_and_boost(m, rstd, 1.0)
    fits = m.abs(zero if mean is None else mean) * boost < largest
    scale, gain = m.where(fits, boost, 1.0), m.where(fits, slope, rstd)
    # A finite gain still takes the mean itself to 0.
    gain = m.where(gain > largest, largest, gain)
    if mean is None:
        return Normalizer(scale, zero, gain, zero, slope, boost, zero)
    # Halved, so that x - mean cannot overflow.
    scale, gain = scale * 0.5, gain * 2.0
    pivot = m.narrow(mean * scale)
    return Normalizer(scale, pivot, gain, (pivot - mean * scale) * gain, slope, boost, zero)


def has_scores(count: Value, var: Value, correction: Value) -> Value:
    """Whether a summary defines z-scores. It must have values, and a variance that fits a float."""
    return ((count > correction) | ((count > 0.0) & (var == 0.0))) & (var < math.inf)


def summarized_variance(m: Math, count: Value, var: Value, correction: Value) -> Value:
    """What a summary's z-scores divide by the root of. Without a spread, they are only centred."""
    divisor = count - correction
    return m.where(var == 0.0, 1.0, var * (count / m.where(divisor > 0.0, divisor, 1.0)))


def can_restore(m: Math, rstd: Value) -> Value:
    """Whether a slice with this saved rstd needs no scale. Any other is measured again."""
    return (rstd > _power_of_two(m, -30)) & (rstd < _power_of_two(m, 50))


def restored_normalizer(m: Math, mean: Value | None, rstd: Value, count: Value) -> Normalizer:
    """The normalizer from saved statistics. A mean was rounded, and needs `corrected`."""
    zero, one = constant(m, 0.0, rstd), constant(m, 1.0, rstd)
    return Normalizer(one, zero if mean is None else mean, rstd, zero, rstd, one, 1.0 / count)


def saved_eps(m: Math, eps: Value, rstd: Value, dtype: str) -> Value:
    """eps, or 0 if a saved rstd has overflowed its dtype, which this eps would have prevented."""
    largest = _largest(dtype)
    return m.where((rstd > largest) & (eps > largest**-2), 0.0, eps)


def with_saved_rstd(
    m: Math, by: Normalizer, slice_: Moments, rstd: Value, dtype: str
) -> Normalizer:
    """The normalizer of a slice that was measured again, perhaps with another eps than the first.

    The saved rstd decides. But where it is only the measured one in `dtype`, that has more digits.
    """
    bits, exponent = _FORMATS[dtype]
    tiny = 2.0 ** (2 - exponent)
    rounded = m.abs(rstd - by.rstd) <= rstd * 2.0 ** (1 - bits)
    same = rounded | (rstd > _largest(dtype)) | ((rstd < tiny) & (by.rstd < tiny))
    gain = m.where(same | (slice_.m2 == 0.0), by.gain, rstd / by.scale)
    slope, boost = m.where(same, by.slope, rstd), m.where(same, by.boost, 1.0)
    return by._replace(gain=gain, shift=-slice_.offset * gain, slope=slope, boost=boost)


def _largest(dtype: str) -> float:
    bits, exponent = _FORMATS[dtype]
    return math.ldexp(1.0 - 2.0**-bits, exponent)


def mean(slice_: Moments) -> Value:
    return (slice_.pivot + slice_.offset) / slice_.scale


def variance(slice_: Moments) -> Value:
    # Not two divisions, which XLA would merge into one by an overflowed square.
    unscale = 1.0 / slice_.scale
    return slice_.m2 / slice_.count * unscale * unscale


def moving_average(so_far: Value, latest: Value, momentum: Value) -> Value:
    return (1.0 - momentum) * so_far + momentum * latest


def length(m: Math, slice_: Moments) -> Value:
    return m.sqrt(slice_.m2) / slice_.scale


def normalized(m: Math, norm: Norm, x: Value, by: Normalizer) -> Value:
    """xhat."""
    if norm is Norm.NONE:
        return x
    d = deviation(m, norm, x, by.scale, by.pivot)
    return m.fma(d, by.gain, by.shift) if norm.centered else d * by.gain


def corrected(by: Normalizer, along: Projection, sum_xhat: Value) -> tuple[Normalizer, Projection]:
    """Remove what the rounding of a saved mean left in xhat, whose true mean is 0."""
    error = sum_xhat * by.share
    return (
        by._replace(shift=by.shift - error),
        along._replace(mean_g_xhat=along.mean_g_xhat - error * along.mean_g),
    )


def input_gradient(
    m: Math, norm: Norm, g: Value, xhat: Value, along: Projection | None, by: Normalizer
) -> Value:
    """dx = (g - mean(g) - xhat * mean(g * xhat)) * rstd. Given statistics have no `along`."""
    if norm is Norm.NONE:
        return g
    if along is None:
        return g * by.slope * by.boost
    if norm.centered:
        g = g - along.mean_g
    return m.fma(xhat, -along.mean_g_xhat, g) * by.slope * by.boost


def upper_bits(m: Math, v: Value, bits: int) -> Value:
    """A float64 rounded to so many significant bits, by Veltkamp's splitting."""
    spread = v * (2.0 ** (53 - bits) + 1.0)
    return m.where(m.abs(spread) < math.inf, spread - (spread - v), v)
