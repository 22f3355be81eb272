"""The dtype that each value of a user's function would have on arrays, as far as that matters.

A kernel computes in the arithmetic dtype. That suits what depends on v. The rest is computed as the
function itself would: numbers by Python, integers by their library, and float64 in float64.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from xnorm._graph.operations import HALF_POWERS, OPERATIONS


class Kind(NamedTuple):
    dtype: Literal["bool", "integer", "float", "double"]
    """`float` is no wider than float32."""
    source: Literal["number", "array", "operands", "v"]
    """A number, an array that its library holds or can compute, or what only the kernel computes:
    from the operands alone, or from v too.
    """
    rounds: bool = False
    """Whether it is an integer that float32 may not hold."""


FLOAT = Kind("float", "v")
_DOUBLE = Kind("double", "number")

_EXACT = 2**24
"""float32 holds the whole numbers up to here."""


def _chosen(condition: Any, a: Any, b: Any) -> Any:
    if hasattr(condition, "__array_namespace__"):  # The standard has no product with a boolean.
        return condition.__array_namespace__().where(condition, a, b)
    return a * condition + b * (condition ^ True)


ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "abs": abs,
    "square": lambda a: a * a,
    "maximum": lambda a, b: _chosen(a >= b, a, b),
    "minimum": lambda a, b: _chosen(a <= b, a, b),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
"""The operations that keep integers exact, in the operators that every library has."""

_IN_MATH = "sqrt exp expm1 log log1p log2 log10 sin cos atan sinh cosh asinh tanh erf isnan"

ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **ON_INTEGERS,
    "maximum": lambda a, b: a if a >= b or a != a else b,
    "minimum": lambda a, b: a if a <= b or a != a else b,
    **{name: lambda a, p=p: a**p for p, name in HALF_POWERS.items()},
    **{name: getattr(math, name) for name in _IN_MATH.split()},
    "divide": operator.truediv,
    "pow": operator.pow,
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / math.sqrt(a),
    "where": lambda p, a, b: a if p else b,
}

_CHOICES = ("abs", "sign", "floor", "ceil", "trunc", "round", "where", "clip", "maximum", "minimum")
"""The operations that give booleans for booleans, and integers for integers."""
_COMMUTE_WITH_ROUNDING = ("negative", "abs", "isnan")


def of_array(value: Any) -> Kind:
    if not hasattr(value, "dtype"):
        return _of_plain(value)
    dtype = value.dtype
    # NumPy takes microseconds to name a dtype.
    name = f"{dtype.kind}{getattr(dtype, 'itemsize', 8)}" if hasattr(dtype, "kind") else str(dtype)
    if name[0] == "b" or "bool" in name:
        return Kind("bool", "array")
    if name[0] in "iu" or "int" in name:
        return Kind("integer", "array", name[1:] in ("4", "8") or name[-2:] in ("32", "64"))
    return Kind("double" if name in ("f8", "f16") or "64" in name else "float", "array")


def of_number(value: Any) -> Kind:
    if type(value) is float:
        return _DOUBLE
    if isinstance(value, bool) or getattr(value, "dtype", None) == "bool":
        return Kind("bool", "number")
    if hasattr(value, "__index__"):
        return Kind("integer", "number", not -_EXACT < value < _EXACT)
    return _DOUBLE


def _of_plain(value: Any) -> Kind:
    """Return the kind of a list, which has no arithmetic, or of a table, which has no one dtype."""
    for _ in range(64):  # NumPy's most dimensions, which a list that holds itself would pass
        value = value[0] if isinstance(value, (list, tuple)) and value else value
    return Kind("bool" if isinstance(value, bool) else "double", "array")


def of_result(operation: str, arguments: Sequence[Kind]) -> tuple[Kind, str | None]:
    """Return the kind of an operation's result, and its mark: `whole`, `wide` or none."""
    found = OPERATIONS[operation]
    values = arguments[found.conditions : 1 if operation == "clip" else None]
    dtypes, sources = {kind.dtype for kind in values}, {kind.source for kind in arguments}
    if operation == "add" and dtypes == {"bool"}:
        raise TypeError(
            "a sum of two conditions is their `or` in NumPy and PyTorch, but their count in "
            "Python: write p | q, or 1.0 * p + q"
        )
    is_whole = dtypes <= {"bool", "integer"} and (operation in ON_INTEGERS or operation in _CHOICES)
    rounded = [kind for kind in values if kind.rounds] if is_whole else []
    dtype: Any = "integer" if is_whole else "float"
    if found.gives_condition or (dtypes == {"bool"} and operation in (*_CHOICES, "multiply")):
        dtype = "bool"

    arrays = {kind.dtype for kind in values if kind.source != "number"}
    rounds = dtype == "integer" and bool(rounded)
    is_known = operation in ON_INTEGERS and sources <= {"number", "array"}
    if is_whole and is_known and "integer" in arrays:
        return Kind(dtype, "array", rounds), "whole"
    tells_apart = len(rounded) > 1 and (found.gives_condition or operation == "subtract")
    if tells_apart or (rounded and operation in ("remainder", "floor_divide")):
        raise TypeError(
            "a step rounds these large integers to floats, which this %, //, difference or "
            "comparison may not survive: compute it from the operands alone, or pass them as floats"
        )
    if "v" in sources or found.reads:
        return Kind(dtype, "v", rounds), None
    if "float" in arrays and arrays <= {"float", "bool"}:
        return Kind(dtype, "operands"), None
    is_exact = operation in _COMMUTE_WITH_ROUNDING or arrays == {"bool"} or not values
    kind = Kind("double" if dtype == "float" else dtype, "operands", rounds)
    return kind, None if is_exact or (found.conditions and not arrays) else "wide"
