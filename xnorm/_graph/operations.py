"""What an expression is made of: each operation's value, and its slope by each argument.

Stored steps name these operations, so a name keeps its meaning for good.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from xnorm._math import rotation, special, standard, threefry
from xnorm._math.values import Value

Formula: TypeAlias = Callable[..., Value]
Reading: TypeAlias = Literal["value", "table", "width", "seed", "quarter"]
"""How an argument is read: as an element's float, a rotation's table or its constant width, an
array of one integer, or one of `threefry.quarters`.
"""


class Only(NamedTuple):
    """A slope that holds under a condition. Elsewhere nothing passes, not even a NaN."""

    condition: Value
    slope: Value = 1.0


class Through(NamedTuple):
    """In place of a slope, where a gradient passes from one element to another."""

    carried: Callable[[Value], Value]


class Operation(NamedTuple):
    value: Formula
    """Takes (math, *arguments)."""
    slopes: tuple[Formula | None, ...]
    """Each takes (math, the value, *arguments). None where no gradient passes."""
    conditions: int = 0
    """How many of the first arguments are conditions, and not numbers."""
    gives_condition: bool = False
    reads: tuple[Reading, ...] = ()
    """Only if it needs the element's place. It then gets the element's `at` ahead of these."""


def _function(value: Formula, *slopes: Formula | None) -> Operation:
    return Operation(value, slopes)


def _comparison(value: Formula, arguments: int = 2) -> Operation:
    return Operation(value, (None,) * arguments, gives_condition=True)


def _logical(value: Formula, arguments: int) -> Operation:
    return Operation(value, (None,) * arguments, conditions=arguments, gives_condition=True)


def _choice(value: Formula, loses: Formula) -> Operation:
    """One of two values. At a tie they share the gradient, as in PyTorch."""
    return _function(
        value,
        lambda m, y, a, b: Only(~loses(a, b), m.where(a == b, 0.5, 1.0)),
        lambda m, y, a, b: Only(~loses(b, a), m.where(a == b, 0.5, 1.0)),
    )


def _one(*_: Value) -> float:
    return 1.0


def _minus_one(*_: Value) -> float:
    return -1.0


def _half_power(exponent: float) -> Operation:
    return _function(
        lambda m, v: standard.half_power(m, v, exponent),
        lambda m, y, v: standard.half_power_slope(m, y, v, exponent),
    )


HALF_POWERS = {n / 2: "sqrt" if n == 1 else f"pow{n / 2:+}" for n in range(-11, 12, 2)}
"""The operation that `**` is for each of these exponents. NumPy too takes 0.5 for a root."""

_ROTATE = Operation(
    rotation.rotated,
    (
        lambda m, y, at, v, cos, sin, _: Through(
            lambda g: rotation.rotated_back(m, at, g, cos, sin)
        ),
        lambda m, y, at, v, *_: v,
        lambda m, y, at, v, *_: rotation.turned(m, at, v),
        None,
    ),
    reads=("value", "table", "table", "width"),
)

OPERATIONS: dict[str, Operation] = {
    "add": _function(lambda m, a, b: a + b, _one, _one),
    "subtract": _function(lambda m, a, b: a - b, _one, _minus_one),
    "multiply": _function(lambda m, a, b: a * b, lambda m, y, a, b: b, lambda m, y, a, b: a),
    "divide": _function(
        lambda m, a, b: a / b, lambda m, y, a, b: 1.0 / b, lambda m, y, a, b: -y / b
    ),
    "remainder": _function(
        standard.remainder, _one, lambda m, y, a, b: -standard.floor_divide(m, a, b)
    ),
    "floor_divide": _function(standard.floor_divide, None, None),
    "fma": _function(
        lambda m, a, b, c: m.fma(a, b, c), lambda m, y, a, b, c: b, lambda m, y, a, b, c: a, _one
    ),
    "negative": _function(lambda m, v: -v, _minus_one),
    "equal": _comparison(lambda m, a, b: a == b),
    "not_equal": _comparison(lambda m, a, b: a != b),
    "less": _comparison(lambda m, a, b: a < b),
    "less_equal": _comparison(lambda m, a, b: a <= b),
    "greater": _comparison(lambda m, a, b: a > b),
    "greater_equal": _comparison(lambda m, a, b: a >= b),
    "isnan": _comparison(lambda m, v: v != v, 1),
    "isfinite": _comparison(lambda m, v: m.abs(v) < math.inf, 1),
    "logical_and": _logical(lambda m, p, q: p & q, 2),
    "logical_or": _logical(lambda m, p, q: p | q, 2),
    "logical_not": _logical(lambda m, p: ~p, 1),
    "where": Operation(
        lambda m, p, yes, no: m.where(p, yes, no),
        (None, lambda m, y, p, yes, no: Only(p), lambda m, y, p, yes, no: Only(~p)),
        conditions=1,
    ),
    "maximum": _choice(lambda m, a, b: m.maximum(a, b), lambda a, b: a < b),
    "minimum": _choice(lambda m, a, b: m.minimum(a, b), lambda a, b: a > b),
    "clip": _function(
        special.clip,
        lambda m, y, v, low, high: Only((v >= low) & (v <= high)),
        lambda m, y, v, low, high: Only((v < low) & (low <= high)),
        lambda m, y, v, low, high: Only((v > high) | (low > high)),
    ),
    "abs": _function(lambda m, v: m.abs(v), lambda m, y, v: special.sign(m, v)),
    "sign": _function(standard.sign, None),
    "round": _function(lambda m, v: m.round(v), None),
    "floor": _function(standard.floor, None),
    "ceil": _function(standard.ceil, None),
    "trunc": _function(standard.trunc, None),
    "reciprocal": _function(lambda m, v: 1.0 / v, lambda m, y, v: -y * y),
    "square": _function(lambda m, v: v * v, lambda m, y, v: 2.0 * v),
    "sqrt": _function(lambda m, v: m.sqrt(v), lambda m, y, v: 0.5 / y),
    "rsqrt": _function(lambda m, v: 1.0 / m.sqrt(v), lambda m, y, v: -0.5 * y * y * y),
    "pow": _function(lambda m, v, p: m.pow(v, p), special.pow_slope, special.pow_slope_by_exponent),
    **{name: _half_power(p) for p, name in HALF_POWERS.items() if name != "sqrt"},
    "exp": _function(lambda m, v: m.exp(v), lambda m, y, v: y),
    "expm1": _function(lambda m, v: m.expm1(v), lambda m, y, v: m.exp(v)),
    "log": _function(lambda m, v: m.log(v), lambda m, y, v: 1.0 / v),
    "log1p": _function(lambda m, v: m.log1p(v), lambda m, y, v: 1.0 / (1.0 + v)),
    "log2": _function(lambda m, v: m.log2(v), lambda m, y, v: math.log2(math.e) / v),
    "log10": _function(lambda m, v: m.log10(v), lambda m, y, v: math.log10(math.e) / v),
    "logaddexp": _function(
        standard.logaddexp,
        standard.logaddexp_slope,
        lambda m, y, a, b: standard.logaddexp_slope(m, y, b, a),
    ),
    "sin": _function(lambda m, v: m.sin(v), lambda m, y, v: m.cos(v)),
    "cos": _function(lambda m, v: m.cos(v), lambda m, y, v: -m.sin(v)),
    "atan": _function(lambda m, v: m.atan(v), lambda m, y, v: 1.0 / m.fma(v, v, 1.0)),
    "sinh": _function(standard.sinh, lambda m, y, v: standard.cosh(m, v)),
    "cosh": _function(standard.cosh, lambda m, y, v: standard.sinh(m, v)),
    "asinh": _function(standard.asinh, lambda m, y, v: 1.0 / m.sqrt(m.fma(v, v, 1.0))),
    "erf": _function(special.erf, special.erf_slope),
    "tanh": _function(special.tanh, special.tanh_slope),
    "sigmoid": _function(special.sigmoid, special.sigmoid_slope),
    "rotate": _ROTATE,
    "rotate_interleaved": _ROTATE,
    "uniform": Operation(threefry.uniform, (None,) * 4, reads=("quarter",) * 4),
    "uniform_by_array": Operation(threefry.uniform, (None,), reads=("seed",)),
    # Marks of what a user's function computes from its operands alone: see `promotion.py`. A call
    # with `wide` computes in float64, and one with `whole` finds that value before its kernel runs.
    "wide": _function(lambda m, v: v, _one),
    "whole": _function(lambda m, v: v, _one),
    "exactly": _function(lambda m, v, known: known, _one, None),
    # Derived from their parts, these would miss a kink, a limit at infinity or the accuracy bound.
    "relu": _function(special.relu, lambda m, y, v, slope: m.where(v <= 0.0, slope, 1.0), None),
    "silu": _function(special.silu, special.silu_slope, None),
    "gelu": _function(special.gelu, special.gelu_slope),
    "gelu_tanh": _function(special.gelu_tanh, special.gelu_tanh_slope),
    "mish": _function(special.mish, special.mish_slope),
    "softplus": _function(special.softplus, special.softplus_slope, None),
    "hardsigmoid": _function(special.hardsigmoid, special.hardsigmoid_slope, None, None),
    "hardswish": _function(special.hardswish, special.hardswish_slope, None, None),
}

UNBOUNDED = frozenset(
    "divide reciprocal square sqrt rsqrt pow exp expm1 log log1p log2 log10 sinh cosh".split()  # noqa: SIM905
).union(HALF_POWERS.values())
"""The operations whose value or slope can be infinite at ordinary arguments."""

COSTLY = UNBOUNDED - {"square"} | frozenset(
    """remainder floor_divide logaddexp sin cos atan asinh erf tanh sigmoid silu gelu gelu_tanh mish
    softplus""".split()  # noqa: SIM905
)
"""The operations that take many instructions."""
