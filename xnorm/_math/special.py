"""The functions behind `operations`, in what every backend has. A slope is also given the value y.

Libraries such as JAX differentiate these formulas. So no branch overflows at ordinary values, even
where it is not selected, and |v| is written as a choice, whose slope at zero is not zero.
"""

import math
from collections.abc import Sequence

from xnorm._math.values import QUICK_EXP_LIMIT, Math, Value

_UNDERFLOW = 800.0
"""exp(-_UNDERFLOW) is zero in both dtypes. Clipping here keeps inf * 0 out of a product."""

_NORMAL_LIMIT = math.sqrt(2 * _UNDERFLOW)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)

# P(t), where the normal distribution's tail beyond a is t P(t) exp(-a² / 2) at t = 1 / (1 + a / 4).
# Minimax fits (Lawson's iteration, on 50-digit values) of max(1, a) times the tail, which is what
# gelu needs. They err by 2.7e-9 on 0 <= a <= 7, and by 2.3e-18 on 0 <= a <= 10.
_NORMAL_TAIL = {
    32: (
        0.0999043334670231, 0.10433902509954977, 0.04830740715948943, 0.2439351706375004,
        -0.23402480001098236, 0.32612501884823564, -0.08858615794447873,
    ),
    64: (
        0.09974097299539793, 0.09963365854561165, 0.09434861980698606, 0.07710460317923405,
        0.07354861099683375, 0.037288031307701607, -0.03466264564310743, 0.26861755987109653,
        -0.6284020526009019, 0.994254488164615, -1.12896056879243, 0.8790247653758565,
        -0.4570926150261217, 0.15292208335298074, -0.030009033990134704, 0.0026435224563818873,
    ),
}  # fmt: skip

# erf(v) / v as a polynomial in v², for |v| <= 1/2, fitted in the same way to 2e-9 and 4e-18.
_ERF = {
    32: (
        1.12837916562768, -0.3761260933836573, 0.11282838040682043, -0.02675815567426542,
        0.004719928099801229,
    ),
    64: (
        1.1283791670955126, -0.37612638903183476, 0.11283791670925558, -0.02686617063295393,
        0.005223977374061437, -0.0008548297842451956, 0.00012053339320023956,
        -1.4845952513476101e-05, 1.4726898020267459e-06,
    ),
}  # fmt: skip

# gelu_tanh(v) = v sigmoid(_GELU_LINEAR v + _GELU_CUBIC v³), as 1 + tanh(u) = 2 sigmoid(2u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR

_MISH_LIMIT = 21.0
"""From here mish has a slope of 1 in both dtypes, and up to here exp(4v) is finite."""


def polynomial(m: Math, v: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, for two or more coefficients with the constant first."""
    total: Value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = m.fma(v, total, coefficient)
    return total


def at_least(m: Math, v: Value, low: Value) -> Value:
    """max(v, low). Like `at_most` and `clip`, it keeps a NaN in v."""
    return m.where(v < low, low, v)


def at_most(m: Math, v: Value, high: Value) -> Value:
    return m.where(v > high, high, v)


def clip(m: Math, v: Value, low: Value, high: Value) -> Value:
    return at_most(m, at_least(m, v, low), high)


def indicator(m: Math, condition: Value) -> Value:
    return m.where(condition, 1.0, 0.0)


def constant(m: Math, number: float, like: Value) -> Value:
    return m.where(like == 0.0, number, number)


def sign(m: Math, v: Value) -> Value:
    return m.where(v < 0.0, -1.0, indicator(m, v > 0.0))


def relu(m: Math, v: Value, slope: Value) -> Value:
    # With no slope, -inf must give 0. The floor is the same for every element.
    floor = m.where(slope == 0.0, 0.0, -math.inf)
    return m.where(v > 0.0, v, slope * at_least(m, v, floor))


def _minus_abs(m: Math, v: Value) -> Value:
    return m.where(v < 0.0, v, -v)


def _damped(m: Math, v: Value, z: Value) -> Value:
    """v / (1 + exp(z)), which is v sigmoid(-z). It vanishes for large z even if v is infinite."""
    return m.where(z > QUICK_EXP_LIMIT[m.bits], 0.0, m.quick_divide(v, 1.0 + m.quick_exp(z)))


def sigmoid(m: Math, v: Value) -> Value:
    return _damped(m, 1.0, -v)


def sigmoid_slope(m: Math, y: Value, v: Value) -> Value:
    """y (1 - y), with the value's own exponential in place of a difference that would cancel."""
    return m.where(-v > QUICK_EXP_LIMIT[m.bits], 0.0, m.quick_exp(-v) * y * y)


def _sigmoid_and_slope(m: Math, v: Value) -> tuple[Value, Value]:
    """sigmoid(v) and sigmoid(v) sigmoid(-v), with no cancellation on either side."""
    e = m.quick_exp(_minus_abs(m, v))
    larger = m.quick_divide(1.0, 1.0 + e)
    smaller = e * larger
    return m.where(v < 0.0, smaller, larger), smaller * larger


def silu(m: Math, v: Value, beta: Value) -> Value:
    return _damped(m, v, -beta * v)


def silu_slope(m: Math, y: Value, v: Value, beta: Value) -> Value:
    v = clip(m, beta * v, -_UNDERFLOW, _UNDERFLOW)
    gate, slope = _sigmoid_and_slope(m, v)
    return m.fma(v, slope, gate)


def tanh(m: Math, v: Value) -> Value:
    e = m.expm1(2.0 * _minus_abs(m, v))
    negative = m.quick_divide(e, 2.0 + e)
    return m.where(v < 0.0, negative, -negative)


def tanh_slope(m: Math, y: Value, v: Value) -> Value:
    """1 - y² would cancel in the tails, and y costs more than this where only the slope is used."""
    return 4.0 * _sigmoid_and_slope(m, 2.0 * v)[1]


def softplus(m: Math, v: Value, beta: Value) -> Value:
    z = beta * v
    return m.where(z < 0.0, 0.0, v) + m.log1p(m.exp(_minus_abs(m, z))) / beta


def softplus_slope(m: Math, y: Value, v: Value, beta: Value) -> Value:
    return sigmoid(m, beta * v)


def _mish_gate(m: Math, v: Value) -> tuple[Value, Value]:
    """tanh(softplus(v)) and its derivative, which are both rational in exp(v)."""
    e = m.quick_exp(at_most(m, v, _MISH_LIMIT))
    n = e * (e + 2.0)
    d = n + 2.0
    return n / d, m.quick_divide(4.0 * (n - e), d * d)  # n / d must reach exactly 1


def mish(m: Math, v: Value) -> Value:
    return at_least(m, v, -_UNDERFLOW) * _mish_gate(m, v)[0]


def mish_slope(m: Math, y: Value, v: Value) -> Value:
    gate, slope = _mish_gate(m, v)
    return m.fma(clip(m, v, -_UNDERFLOW, _MISH_LIMIT), slope, gate)


def _normal_tail(m: Math, v: Value) -> tuple[Value, Value, Value]:
    """a = |v|, and the two factors of the normal tail beyond it: exp(-a² / 2) and the rest."""
    a = at_most(m, -_minus_abs(m, v), _NORMAL_LIMIT)
    t = m.quick_divide(4.0, 4.0 + a)
    return a, m.quick_exp(-0.5 * a * a), t * polynomial(m, t, _NORMAL_TAIL[m.bits])


def erf(m: Math, v: Value) -> Value:
    _, bell, rest = _normal_tail(m, math.sqrt(2) * v)
    far = m.fma(-2.0 * rest, bell, 1.0)
    # Near 0 that difference would keep no digits.
    near = clip(m, v, -0.5, 0.5)
    series = near * polynomial(m, near * near, _ERF[m.bits])
    return m.where(near == v, series, m.where(v < 0.0, -far, far))


def erf_slope(m: Math, y: Value, v: Value) -> Value:
    return 2 / math.sqrt(math.pi) * m.quick_exp(-v * v)


def gelu(m: Math, v: Value) -> Value:
    a, bell, rest = _normal_tail(m, v)
    return m.fma(-a * rest, bell, at_least(m, v, 0.0))


def gelu_slope(m: Math, y: Value, v: Value) -> Value:
    a, bell, rest = _normal_tail(m, v)
    on_the_left = bell * m.fma(a, -_NORMAL_PEAK, rest)
    return m.where(v < 0.0, on_the_left, 1.0 - on_the_left)


def gelu_tanh(m: Math, v: Value) -> Value:
    return _damped(m, v, v * m.fma(v * v, -_GELU_CUBIC, -_GELU_LINEAR))


def gelu_tanh_slope(m: Math, y: Value, v: Value) -> Value:
    v = clip(m, v, -_UNDERFLOW, _UNDERFLOW)
    square = v * v
    gate, slope = _sigmoid_and_slope(m, v * m.fma(square, _GELU_CUBIC, _GELU_LINEAR))
    return m.fma(v * m.fma(square, 3 * _GELU_CUBIC, _GELU_LINEAR), slope, gate)


def pow_slope(m: Math, y: Value, v: Value, exponent: Value) -> Value:
    # Outside these limits, subtracting 1 could round the exponent, and so change its parity.
    size = m.abs(v)
    divides = ((exponent < 0.5) | (exponent > 2.0**23)) & (size > 0.0) & (size < math.inf)
    power = m.pow(v, m.where(divides, exponent, exponent - 1.0))
    return m.where(exponent == 0.0, 0.0, exponent * power / m.where(divides, v, 1.0))


def pow_slope_by_exponent(m: Math, y: Value, v: Value, exponent: Value) -> Value:
    return m.where((v == 0.0) & (exponent >= 0.0), 0.0, y * m.log(v))


def hardsigmoid(m: Math, v: Value, alpha: Value, beta: Value) -> Value:
    return clip(m, alpha * v + beta, 0.0, 1.0)


def hardswish(m: Math, v: Value, alpha: Value, beta: Value) -> Value:
    gate = hardsigmoid(m, v, alpha, beta)
    return m.where(gate == 0.0, 0.0, v) * gate


def hardsigmoid_slope(m: Math, y: Value, v: Value, alpha: Value, beta: Value) -> Value:
    return _on_ramp(m, alpha * v, beta, 0.0, alpha, 0.0)


def hardswish_slope(m: Math, y: Value, v: Value, alpha: Value, beta: Value) -> Value:
    return _on_ramp(m, alpha * v, beta, 0.0, 2.0 * alpha * v + beta, 1.0)


def _on_ramp(m: Math, rise: Value, beta: Value, below: Value, within: Value, above: Value) -> Value:
    """A choice by where rise + beta lies against 0 and 1, which themselves count as outside.

    The sum is not formed, as its rounding would move the kinks.
    """
    return m.where(rise <= -beta, below, m.where(rise < 1.0 - beta, within, above))
