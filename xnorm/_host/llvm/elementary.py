"""exp, log, atan and their relatives as branch-free vector arithmetic.

LLVM would lower its own intrinsics to one libm call for each element. Results at ±0, infinities and
NaN are IEEE 754's, except that exp and pow give zero below 1.5 times the smallest normal number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Protocol

from xnorm._math.special import at_least, at_most, polynomial
from xnorm._math.values import Math, Value


class BitMath(Math, Protocol):
    """`Math` with access to the representation, as signed integers of the same width."""

    def to_bits(self, v: Value) -> Value: ...

    def from_bits(self, bits: Value) -> Value: ...


@dataclass(frozen=True)
class _Format:
    """A binary floating-point format, and the polynomials that reach its precision."""

    fraction_bits: int
    bias: int
    exp: tuple[float, ...]
    """(exp(r) - 1 - r) / r² for |r| <= ln(2) / 2, for the least relative error in exp."""
    expm1: tuple[float, ...]
    """The same, for the least relative error in expm1."""
    log: tuple[float, ...]
    """(2 atanh(s) / s - 2) / s² as a polynomial in s², for |s| <= 3 - 2√2."""
    atan: tuple[float, ...]
    """atan(t) / t as a polynomial in t², for |t| <= 1."""

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to a whole one, and leaves that in the sum's lowest bits."""
        return math.ldexp(1.5, self.fraction_bits)

    def bits_of(self, number: float) -> int:
        """The representation of a positive normal number, rounded down."""
        fraction, exponent = math.frexp(number)
        biased = (exponent - 1 + self.bias) << self.fraction_bits
        return biased + int(math.ldexp(2 * fraction - 1, self.fraction_bits))


# Minimax fits, by Lawson's iteration on 50-digit values. The relative errors that they leave in
# exp, expm1 and log are 1e-7, 1.3e-8 and 8e-10 for float32, and 4e-18, 2e-17 and 2e-16 for float64.
# In atan they are 1.1e-7 and 2e-16.
_FORMATS = {
    32: _Format(
        fraction_bits=23,
        bias=127,
        exp=(0.4999923172544547, 0.1666711443456993, 0.04189012009362406, 0.008312529661040095),
        expm1=(
            0.49999998154925257, 0.1666654366683846, 0.04166719972929703, 0.008366514257769223,
            0.0013882517053377566,
        ),
        log=(0.6666677638550065, 0.3997754119977687, 0.2987173625374011),
        atan=(
            1.0, -0.3333239148668271, 0.19974211364211758, -0.1404130853466774,
            0.09968415004202064, -0.06020226902255878, 0.024733442797311076,
            -0.004822360061784079,
        ),
    ),
    64: _Format(
        fraction_bits=52,
        bias=1023,
        exp=(
            0.5000000000000011, 0.16666666666666413, 0.041666666666530267, 0.008333333333494633,
            0.0013888888943600925, 0.00019841269506391948, 2.480149313219835e-05,
            2.755758644658354e-06, 2.76302350691303e-07, 2.50000522992201e-08,
        ),
        expm1=(
            0.5000000000000006, 0.1666666666666659, 0.04166666666657679, 0.008333333333388652,
            0.001388888893154869, 0.00019841269721220087, 2.4801505297628492e-05,
            2.755740543656363e-06, 2.762602687955446e-07, 2.505446105687999e-08,
        ),
        log=(
            0.666666666665872, 0.40000000052276535, 0.28571417129370646, 0.22223371711154,
            0.18123641717364988, 0.1681983162632919,
        ),
        atan=(
            1.0, -0.33333333333325166, 0.19999999998773157, -0.14285714220671775,
            0.11111109346493972, -0.09090880203819361, 0.07691994307538486, -0.06664274120945166,
            0.058689567697858346, -0.05206483641056392, 0.045766115468285046,
            -0.03871103576058067, 0.03019120366763535, -0.020622035469532445,
            0.011665384113597467, -0.005137090007298468, 0.0016278909434727328,
            -0.00032713848156380683, 3.1119895697344776e-05,
        ),
    ),
}  # fmt: skip

_LN2 = math.log(2)
_WIDE = Context(prec=40)


def _head_and_tail(number: Decimal) -> tuple[float, float]:
    """The head has 15 bits, so its product with an exponent is exact even if fma rounds twice."""
    head = round(float(number) * 2**15) / 2**15
    return head, float(_WIDE.subtract(number, Decimal(head)))


_LN2_HEAD, _LN2_TAIL = _head_and_tail(_WIDE.ln(2))
_LOG10_2_HEAD, _LOG10_2_TAIL = _head_and_tail(_WIDE.log10(2))


def _reduced(m: BitMath, v: Value, may_overflow: bool = True) -> tuple[Value, Value]:
    """2ⁿ⁻¹ and r, where v = n ln(2) + r.

    Half of 2ⁿ is finite for every finite exp(v). At the lower clip its exponent field is zero,
    which makes it 0, and at the upper clip exp overflows as it should.
    """
    form = _FORMATS[m.bits]
    v = at_least(m, v, (1 - form.bias) * _LN2)
    if may_overflow:
        v = at_most(m, v, (form.bias + 1.25) * _LN2)
    offset = form.rounder + form.bias - 1
    biased = m.fma(v, 1 / _LN2, offset)
    n = biased - offset
    r = m.fma(n, -_LN2_TAIL, m.fma(n, -_LN2_HEAD, v))
    return m.from_bits(m.to_bits(biased) << form.fraction_bits), r


def exp(m: BitMath, v: Value, may_overflow: bool = True) -> Value:
    half_scale, r = _reduced(m, v, may_overflow)
    doubled = [2 * coefficient for coefficient in (1.0, 1.0, *_FORMATS[m.bits].exp)]
    return half_scale * polynomial(m, r, doubled)


def expm1(m: BitMath, v: Value) -> Value:
    half_scale, r = _reduced(m, v)
    expm1_r = m.fma(r * r, polynomial(m, r, _FORMATS[m.bits].expm1), r)
    return m.where(v == 0.0, v, 2.0 * m.fma(half_scale, expm1_r, half_scale - 0.5))


def _exponent(m: BitMath, normal: Value) -> Value:
    """Return the integer n, where a positive normal number is 2ⁿ f and √½ <= f < √2."""
    form = _FORMATS[m.bits]
    return (m.to_bits(normal) - form.bits_of(math.sqrt(0.5))) >> form.fraction_bits


def _as_float(m: BitMath, n: Value, less: Value = 0.0) -> Value:
    """Return n − less, by way of the rounder's low bits. AVX2 cannot convert 64-bit integers."""
    form = _FORMATS[m.bits]
    return m.from_bits(n + form.bits_of(form.rounder)) - (form.rounder + less)


def _near_one(m: BitMath, d: Value) -> Value:
    """Return log(1 + d) = 2 atanh(s), whose first term 2s is d - s d, with the exact d first."""
    s = d / (d + 2.0)
    square = s * s
    return m.fma(s, m.fma(square, polynomial(m, square, _FORMATS[m.bits].log), -d), d)


def _where_defined(m: BitMath, v: Value, logarithm: Value) -> Value:
    positive = m.where(v < math.inf, logarithm, v)
    return m.where(v > 0.0, positive, m.where(v == 0.0, -math.inf, math.nan))


def _logarithm(m: BitMath, v: Value, joined: Callable[[Value, Value], Value]) -> Value:
    """`joined(n, ln f)`, where v = 2ⁿ f."""
    places = _FORMATS[m.bits].fraction_bits
    subnormal = v < 2.0 ** (1 - _FORMATS[m.bits].bias)
    normal = m.where(subnormal, v * 2.0**places, v)
    n = _exponent(m, normal)
    f = m.from_bits(m.to_bits(normal) - (n << places))
    exponent = _as_float(m, n, m.where(subnormal, float(places), 0.0))
    return _where_defined(m, v, joined(exponent, _near_one(m, f - 1.0)))


def log(m: BitMath, v: Value) -> Value:
    return _logarithm(m, v, lambda n, log_f: m.fma(n, _LN2, log_f))


def log2(m: BitMath, v: Value) -> Value:
    """Exact at the powers of two."""
    return _logarithm(m, v, lambda n, log_f: m.fma(log_f, 1 / _LN2, n))


def log10(m: BitMath, v: Value) -> Value:
    """Exact at the powers of ten."""

    def joined(n: Value, log_f: Value) -> Value:
        return m.fma(n, _LOG10_2_HEAD, m.fma(log_f, math.log10(math.e), n * _LOG10_2_TAIL))

    return _logarithm(m, v, joined)


def log1p(m: BitMath, v: Value) -> Value:
    """With 1 + v = 2ⁿ (1 + d), d comes from v itself, and not from the rounded sum."""
    form, u = _FORMATS[m.bits], 1.0 + v
    n = _exponent(m, u)
    # Four times 2⁻ⁿ is a normal number for every n.
    step = m.from_bits(form.bits_of(4.0) - (n << form.fraction_bits))
    d = m.fma(0.25 * v, step, m.fma(step, 0.25, -1.0))
    return m.where(u == 1.0, v, _where_defined(m, u, m.fma(_as_float(m, n), _LN2, _near_one(m, d))))


def pow(m: BitMath, v: Value, exponent: Value) -> Value:
    """Its relative error grows with |log(result)|, as that product is rounded."""
    size = m.abs(v)
    is_one = (exponent == 0.0) | (size == 1.0)
    power = exp(m, m.where(is_one, 0.0, exponent * log(m, size)))
    # A square, and its derivative, are expected to be exact.
    power = m.where(exponent == 2.0, v * v, m.where(exponent == 1.0, size, power))
    whole = m.round(exponent) == exponent
    odd = whole & (2.0 * m.round(0.5 * exponent) != exponent)
    signed = m.where(odd & (m.to_bits(v) < 0), -power, power)
    return m.where(~whole & (v < 0.0) & (size < math.inf), math.nan, signed)


def atan(m: BitMath, v: Value) -> Value:
    steep = m.abs(v) > 1.0
    t = m.where(steep, -1.0 / v, v)
    angle = t * polynomial(m, t * t, _FORMATS[m.bits].atan)
    return m.where(steep, angle + m.where(v < 0.0, -math.pi / 2, math.pi / 2), angle)
