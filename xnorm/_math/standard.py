"""The array API's functions that follow from `Math`, with that standard's special cases.

Like those of `special`, these formulas have the right slopes when a library differentiates them.
"""

import math

from xnorm._math import special
from xnorm._math.values import Math, Value

_LARGE = 2.0**60
"""1 is nothing beside this, and its square is finite, in both dtypes."""


def sign(m: Math, v: Value) -> Value:
    return m.where(v != v, math.nan, special.sign(m, v))


def half_power(m: Math, v: Value, exponent: float) -> Value:
    """Return v to a power that ends in .5."""
    base = _base(m, v)
    if hasattr(m, "xp"):  # A library would find 0 times infinity for the slope of these products.
        return m.pow(base, exponent)
    # With the factor of 4, the divisor of any finite result is a normal number.
    power = m.sqrt(base) if exponent > 0 else 4.0 * m.sqrt(base)
    for _ in range(int(abs(exponent))):
        power = power * base
    return power if exponent > 0 else 4.0 / power


def half_power_slope(m: Math, y: Value, v: Value, exponent: float) -> Value:
    if exponent > 0:
        return exponent * half_power(m, v, exponent - 1)
    return exponent * y / _base(m, v)


def _base(m: Math, v: Value) -> Value:
    """Return v, but 0 for -0 and inf for -inf, as `pow` takes them."""
    return m.where(v == -math.inf, math.inf, v + 0.0)


def floor(m: Math, v: Value) -> Value:
    nearest = m.round(v)
    return m.where(nearest > v, nearest - 1.0, nearest)


def ceil(m: Math, v: Value) -> Value:
    return -floor(m, -v)


def trunc(m: Math, v: Value) -> Value:
    return _with_sign_of(m, v, floor(m, _size(m, v)))


def remainder(m: Math, a: Value, b: Value) -> Value:
    """Python's a % b, which has the sign of b."""
    divisor = _size(m, b)
    left = m.remainder(_size(m, a) + 0.0, divisor)  # the sum turns -0 into 0
    opposed = (a < 0.0) & (b > 0.0) | (a >= 0.0) & (b < 0.0)
    complement = m.where(left > 0.0, divisor, 0.0) - left
    return _with_sign_of(m, b, m.where(opposed, complement, left))


def floor_divide(m: Math, a: Value, b: Value) -> Value:
    """Python's a // b. The floor of a / b is too high where that rounds up to a whole number."""
    whole = m.round((a - remainder(m, a, b)) / b)
    return m.where((whole != 0.0) & (m.abs(whole) < math.inf), whole, floor(m, a / b))


def maximum(m: Math, a: Value, b: Value) -> Value:
    return m.where((a < b) | (b != b), b, a)


def minimum(m: Math, a: Value, b: Value) -> Value:
    return m.where((a > b) | (b != b), b, a)


def logaddexp(m: Math, a: Value, b: Value) -> Value:
    gap = _gap(m, a, b)
    return m.where(gap < 0.0, b, a) + m.log1p(m.exp(-_size(m, gap)))


def logaddexp_slope(m: Math, y: Value, a: Value, b: Value) -> Value:
    """By a."""
    return special.sigmoid(m, _gap(m, a, b))


def _gap(m: Math, a: Value, b: Value) -> Value:
    """a - b, which is 0 between equal infinities too."""
    gap = a - b
    return m.where((a == b) & (gap != gap), 0.0, gap)


def sinh(m: Math, v: Value) -> Value:
    half = _half_expm1(m, _size(m, v))
    finite = special.at_most(m, half, _LARGE)
    return _with_sign_of(m, v, half + finite / m.fma(finite, 2.0, 1.0))


def cosh(m: Math, v: Value) -> Value:
    half = _half_expm1(m, _size(m, v)) + 0.5
    return half + 0.25 / half


def _half_expm1(m: Math, v: Value) -> Value:
    """(exp(v) - 1) / 2, which is finite a little further than exp(v) is."""
    root = m.expm1(0.5 * v)
    return root * m.fma(root, 0.5, 1.0)


def asinh(m: Math, v: Value) -> Value:
    """log(a + √(1 + a²)) at a = |v|, with no cancellation near 0 and no overflow."""
    size = _size(m, v)
    large = size > _LARGE
    a = m.where(large, 0.0, size)
    log = m.log1p(size * (1.0 + a / (1.0 + m.sqrt(m.fma(a, a, 1.0)))))
    return _with_sign_of(m, v, m.where(large, log + math.log(2), log))


def _size(m: Math, v: Value) -> Value:
    """|v|, except that a zero keeps its sign and a slope of 1."""
    return _with_sign_of(m, v, v)


def _with_sign_of(m: Math, v: Value, size: Value) -> Value:
    return m.where(v < 0.0, -size, size)
