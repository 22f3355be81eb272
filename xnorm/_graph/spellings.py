"""The functions that a step may call, under the names that the array libraries give them.

Each takes the trace, and then the library's own arguments. One that it does not name is refused.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from xnorm._graph.operations import HALF_POWERS, OPERATIONS

Spelling: TypeAlias = Callable[..., Any]
Table: TypeAlias = dict[str, Spelling]

LARGEST_WHOLE_EXPONENT = 6
"""Up to here, a power by products keeps the accuracy bound."""

NO_MIN, NO_MAX = float("-inf"), float("inf")
"""The bounds of a `clip` that was given none. Unlike a user's infinity, they decide no dtype."""


def _of_one(operation: str) -> Spelling:
    return lambda trace, x, /: trace.apply(operation, (x,))


def _of_two(operation: str) -> Spelling:
    return lambda trace, a, b, /: trace.apply(operation, (a, b))


def _add(trace: Any, a: Any, b: Any, /, *, alpha: Any = None) -> Any:
    return trace.value(a) + (b if alpha is None else trace.value(b) * alpha)


def _subtract(trace: Any, a: Any, b: Any, /, *, alpha: Any = None) -> Any:
    return trace.value(a) - (b if alpha is None else trace.value(b) * alpha)


def _divide(trace: Any, a: Any, b: Any, /, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return trace.apply("floor_divide", (a, b))
    if rounding_mode not in (None, "trunc"):
        raise TypeError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    quotient = trace.apply("divide", (a, b))
    return trace.apply("trunc", (quotient,)) if rounding_mode else quotient


def _pow(trace: Any, x: Any, /, exponent: Any) -> Any:
    number = trace.number(exponent)
    if number in HALF_POWERS and trace.dialect.module is None:
        return trace.apply(HALF_POWERS[number], (x,))
    if number is None or not 1 <= abs(number) <= LARGEST_WHOLE_EXPONENT or number != int(number):
        return trace.apply("pow", (x, exponent))
    if trace.dialect.module is not None and (type(number) is float or number < 2):
        return trace.apply("pow", (x, exponent))  # Products of an array could have another dtype.
    base = trace.value(x) if number > 0 else trace.apply("reciprocal", (x,))
    return _whole_power(base, operator.index(abs(int(number))))


def _whole_power(x: Any, n: int) -> Any:
    if n == 1:
        return x
    square = x.trace.apply("square", (_whole_power(x, n // 2),))
    return square * x if n % 2 else square


def _clip(trace: Any, x: Any, /, min: Any = None, max: Any = None) -> Any:
    low, high = NO_MIN if min is None else min, NO_MAX if max is None else max
    x = trace.apply("clip", (x, low, high))
    for bound in (low, high):  # The operation is spared this, as most bounds are plain numbers.
        if (number := trace.number(bound)) is None or number != number:
            x = trace.apply("where", (trace.apply("isnan", (bound,)), bound, x))
    return x


def _round(trace: Any, x: Any, /, decimals: int = 0) -> Any:
    if _fixed(trace, "decimals", decimals) == 0:
        return trace.apply("round", (x,))
    x, scale = trace.value(x), 10.0 ** abs(decimals)
    if decimals > 0:
        return trace.apply("round", (x * scale,)) / scale
    return trace.apply("round", (x / scale,)) * scale


def _bitwise(operation: str) -> Spelling:
    def spelling(trace: Any, *conditions: Any) -> Any:
        for condition in conditions:
            if not trace.is_condition(condition):
                raise TypeError("&, |, ^ and ~ take conditions: write (v > 0) & (mask != 0)")
        return FUNCTIONS[operation](trace, *conditions)

    return spelling


def _logical_xor(trace: Any, p: Any, q: Any, /) -> Any:
    return trace.apply("logical_not", (p,)) != trace.apply("logical_not", (q,))


def _filled(number: float) -> Spelling:
    return lambda trace, x, /: trace.value(bool(number) if trace.is_condition(x) else number)


def _astype(trace: Any, x: Any, dtype: Any = float, /, *, copy: bool = True) -> Any:
    if dtype is bool or str(dtype) in ("?", "bool", "torch.bool", "<class 'numpy.bool'>"):
        return trace.value(x) != 0.0
    if not trace.is_condition(x):
        raise TypeError("a step computes in the call's arithmetic dtype: leave the cast out")
    return trace.value(x) * 1.0


def _extreme(operation: str) -> Spelling:
    """Return PyTorch's max or min, which reduces unless it is given two tensors."""

    def spelling(trace: Any, x: Any, other: Any = 0, /, **options: Any) -> Any:
        if options or trace.number(other) is not None:
            advice = trace.dialect.advice(operation[:3])
            raise TypeError(f"{advice}. For one of two values, use {operation}")
        return trace.apply(operation, (x, other))

    return spelling


def _fixed(trace: Any, name: str, value: Any) -> Any:
    """Check that an argument which gets no gradient is a number, and no operand."""
    if trace.number(value) is None:
        raise TypeError(f"{name} must be a number: to learn it, write out the function's formula")
    return value


# The activations of torch.nn.functional


def _gelu(trace: Any, x: Any, /, *, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise TypeError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return trace.apply("gelu" if approximate == "none" else "gelu_tanh", (x,))


def elu(trace: Any, x: Any, /, alpha: Any = 1.0) -> Any:
    positive = x > 0.0
    below = trace.apply("expm1", (trace.apply("where", (positive, 0.0, x)),))
    return trace.apply("where", (positive, x, trace.apply("multiply", (alpha, below))))


def _leaky_relu(trace: Any, x: Any, /, negative_slope: float = 0.01) -> Any:
    return trace.apply("relu", (x, _fixed(trace, "negative_slope", negative_slope)))


def _softplus(trace: Any, x: Any, /, beta: float = 1.0, threshold: float = 20.0) -> Any:
    soft = trace.apply("softplus", (x, _fixed(trace, "beta", beta)))
    return trace.apply("where", (x * beta > threshold, x, soft))


def _hardtanh(trace: Any, x: Any, /, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    """Clip x, but with a slope of 0 at the bounds."""
    capped = trace.apply("where", (x >= max_val, max_val, x))
    return trace.apply("where", (x <= min_val, min_val, capped))


def _activation(operation: str, *numbers: float) -> Spelling:
    return lambda trace, x, /: trace.apply(operation, (x, *numbers))


_OF_ONE = """abs negative sign sqrt rsqrt square reciprocal exp expm1 log log1p log2 log10 sin cos
atan tanh sinh cosh asinh erf sigmoid floor ceil trunc isnan isfinite logical_not""".split()  # noqa: SIM905
_OF_TWO = """multiply floor_divide remainder logaddexp maximum minimum equal not_equal less
less_equal greater greater_equal logical_and logical_or""".split()  # noqa: SIM905

FUNCTIONS: dict[str, Spelling] = {
    **{name: _of_one(name) for name in _OF_ONE},
    **{name: _of_two(name) for name in _OF_TWO},
    "add": _add,
    "subtract": _subtract,
    "divide": _divide,
    "pow": _pow,
    "positive": lambda trace, x, /: trace.value(x),
    "round": _round,
    "clip": _clip,
    "where": lambda trace, condition, yes, no, /: trace.apply("where", (condition, yes, no)),
    "logical_xor": _logical_xor,
    "bitwise_and": _bitwise("logical_and"),
    "bitwise_or": _bitwise("logical_or"),
    "bitwise_xor": _bitwise("logical_xor"),
    "bitwise_invert": _bitwise("logical_not"),
    "zeros_like": _filled(0.0),
    "ones_like": _filled(1.0),
}
"""The namespace of stand-ins, by the array API's names."""


def _aliases(**names: str) -> dict[str, Spelling]:
    return {alias: FUNCTIONS[name] for alias, name in names.items()}


NUMPY: dict[str, Spelling] = {
    **FUNCTIONS,
    **_aliases(absolute="abs", fabs="abs", arctan="atan", arcsinh="asinh", expit="sigmoid"),
    **_aliases(power="pow", true_divide="divide", invert="bitwise_invert"),
    **_aliases(rint="round", around="round"),
    "clip": lambda trace, x, /, a_min=None, a_max=None, *, min=None, max=None: _clip(
        trace, x, min if a_min is None else a_min, max if a_max is None else a_max
    ),
}
"""The names in NumPy and SciPy, and so in CuPy."""

TORCH: dict[str, Spelling] = {
    **FUNCTIONS,
    **_aliases(absolute="abs", arctan="atan", arcsinh="asinh", expit="sigmoid", neg="negative"),
    **_aliases(sub="subtract", mul="multiply", div="divide", true_divide="divide", clamp="clip"),
    **_aliases(eq="equal", ne="not_equal", lt="less", le="less_equal"),
    **_aliases(gt="greater", ge="greater_equal", bitwise_not="bitwise_invert"),
    "__rdiv__": lambda trace, b, a, /: _divide(trace, a, b),
    "clamp_min": lambda trace, x, /, min: _clip(trace, x, min, None),
    "clamp_max": lambda trace, x, /, max: _clip(trace, x, None, max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "relu": _activation("relu", 0.0),
    "leaky_relu": _leaky_relu,
    "relu6": lambda trace, x, /: _hardtanh(trace, x, 0.0, 6.0),
    "hardtanh": _hardtanh,
    "elu": elu,
    "gelu": _gelu,
    "silu": _activation("silu", 1.0),
    "mish": _of_one("mish"),
    "softplus": _softplus,
    "hardsigmoid": _activation("hardsigmoid", 1 / 6, 0.5),
    "hardswish": _activation("hardswish", 1 / 6, 0.5),
}
"""The names in `torch` and `torch.nn.functional`."""
del TORCH["equal"]  # It compares whole tensors.

METHODS: dict[str, Spelling] = {
    **TORCH,
    "where": lambda trace, x, /, condition, other: trace.apply("where", (condition, x, other)),
    "astype": _astype,
    "float": _astype,
    "__getitem__": lambda trace, *_: trace.refuse("indexing"),
    "__len__": lambda trace, *_: trace.refuse("len"),
}
"""The methods of arrays and tensors."""

_REDUCTIONS = """sum mean var std prod max min amax amin argmax argmin any all cumsum norm median
softmax log_softmax logsumexp dot matmul reduce accumulate equal""".split()  # noqa: SIM905

REFUSALS = {
    "branching": "a step's function runs once for all elements, so it cannot branch on a value: "
    "write xp.where(v > 0, a, b) for `if`, & | ~ for `and`, `or` and `not`, and xp.maximum for "
    "max, with xp = v.__array_namespace__()",
    "reading": "a step's function gets stand-ins, which hold no number: in place of float(v) or "
    "math.exp(v), write v or xp.exp(v), with xp = v.__array_namespace__()",
    "indexing": "a step sees one element at a time, so it cannot index: index the array before "
    "the call and pass the result as an operand, or write xp.where(mask, a, v) for v[mask] = a",
    "writing": "a step may not write to its operands or to `out=`: write a = a + v",
}


class Dialect:
    """The names that a traced function may use, and what they mean. This dialect is a step's."""

    functions, numpy, torch, methods = FUNCTIONS, NUMPY, TORCH, METHODS
    attributes, constants = Table(), Table()
    """The attributes of a stand-in, such as `shape`, and of the namespace, such as `float32`."""
    module: Any = None
    """The library whose whole arrays the stand-ins imitate, if they do."""
    returns_self_for_plus = False

    def advice(self, action: str) -> str:
        """Say what to write in place of a function that is not traced, or a key of `REFUSALS`."""
        if action in _REDUCTIONS:
            return (
                f"{action} looks at other elements, and a step sees one at a time: compute it "
                "before the call, and pass the result as an operand"
            )
        known = ", ".join(sorted(name for name in FUNCTIONS if name in OPERATIONS))
        return REFUSALS.get(action, f"a step has no {action}: write it with operators and {known}")
