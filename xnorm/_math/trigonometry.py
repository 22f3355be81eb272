"""sin and cos for the kernels. The two share all but their polynomials."""

import functools
import math
from typing import Protocol

from xnorm._math.special import polynomial
from xnorm._math.values import Math, Value

LARGEST_ANGLE = {32: 2.0**17, 64: 2.0**30}
"""Up to here, the products of `_reduced` are exact even where fma rounds twice."""

_PART_BITS = {32: 8, 64: 24}
_ROUNDER = {32: 1.5 * 2**23, 64: 1.5 * 2**52}
"""Adding this rounds a number to a whole one, and leaves that in the sum's lowest bits."""

# sin(r) / r and cos(r) as polynomials in r², for |r| a little beyond π / 2. Minimax fits, by
# Lawson's iteration on 50-digit values. They leave a relative error of 6e-9 and 3e-19 in sin,
# and an absolute one of 6e-8 and 4e-18 in cos. The last of sin's are then lowered, by half an ulp
# of its peak, so that no rounding takes it past 1.
_SIN = {
    32: (
        1.0, -0.16666659200824852, 0.008333056547916731, -0.00019808847458302725,
        2.60328666e-06,
    ),
    64: (
        1.0, -0.16666666666666666, 0.008333333333333193, -0.0001984126984120865,
        2.755731921103691e-06, -2.505210686337482e-08, 1.605893922070776e-10,
        -7.642978584397471e-13, 2.72098073e-15,
    ),
}  # fmt: skip
_COS = {
    32: (
        1.0, -0.49999929096334983, 0.04166389548565948, -0.0013855164234535674,
        2.31760805814541e-05,
    ),
    64: (
        1.0, -0.49999999999999983, 0.04166666666666435, -0.001388888888878472,
        2.4801587278980714e-05, -2.75573165090843e-07, 2.0876566894854946e-09,
        -1.146301649596025e-11, 4.610044805014399e-14,
    ),
}  # fmt: skip


class AngleMath(Math, Protocol):
    def small_angle(self, v: Value, largest: float) -> Value:
        """v. Where it is finite and |v| exceeds `largest`, the same angle within [-π, π]."""

    def negated_if_odd(self, v: Value, by: Value) -> Value:
        """-v where the lowest bit of the float `by` is set, else v."""


@functools.cache
def scaled_pi(bits: int) -> int:
    """π 2**bits to within 1, from the series 2 (1 + 1/3 (1 + 2/5 (1 + 3/7 (...))))."""
    total = 0
    for k in range(bits + 8, 0, -1):
        total = (2 << bits + 8) + total * k // (2 * k + 1)
    return total >> 8


def _parts_of_pi(bits: int) -> tuple[float, float, float]:
    """Two with so many bits, and the rest. All are positive, so that -0 stays -0."""
    rest, parts = scaled_pi(128), []
    for _ in range(2):
        dropped = rest.bit_length() - bits
        parts.append(rest >> dropped << dropped)
        rest -= parts[-1]
    return parts[0] / 2**128, parts[1] / 2**128, rest / 2**128


def _reduced(m: AngleMath, v: Value) -> tuple[Value, Value]:
    """r and a float whose lowest bit is n's, where v = n π + r."""
    r = m.small_angle(v, LARGEST_ANGLE[m.bits])
    shifted = m.fma(r, 1 / math.pi, _ROUNDER[m.bits])
    n = shifted - _ROUNDER[m.bits]
    for part in _parts_of_pi(_PART_BITS[m.bits]):
        r = m.fma(n, -part, r)
    return r, shifted


def sin(m: AngleMath, v: Value) -> Value:
    r, n = _reduced(m, v)
    return m.negated_if_odd(r, n) * polynomial(m, r * r, _SIN[m.bits])


def cos(m: AngleMath, v: Value) -> Value:
    r, n = _reduced(m, v)
    return m.negated_if_odd(polynomial(m, r * r, _COS[m.bits]), n)
