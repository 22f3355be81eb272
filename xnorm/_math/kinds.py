"""The values of a user's function that its library would not hold as floats.

A step computes everything in the arithmetic dtype. Where that would give another result, the
function is refused.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from xnorm._math.operations import OPERATIONS

Kind: TypeAlias = Literal["condition", "integer"] | None
"""An integer has 32 bits or more. A narrower one is exact as a float."""

_EXACT = 2**24
"""float32 holds the whole numbers up to here, and rounds no larger one below it."""


def of_argument(value: Any) -> Kind:
    if (dtype := getattr(value, "dtype", None)) is None:
        return "condition" if type(value) is bool else None
    if getattr(dtype, "kind", None) == "f":  # NumPy takes microseconds to name a dtype.
        return None
    name = str(dtype)
    return "condition" if "bool" in name else "integer" if name[-5:] in ("int32", "int64") else None


def of_result(
    operation: str, names: list[str], kinds: Mapping[str, Kind], numbers: Mapping[str, Any]
) -> Kind:
    """`numbers` has the arguments that are known to be numbers."""
    found = [kinds.get(name) for name in names if name not in numbers]
    if found == ["condition", "condition"]:
        if operation == "add":
            raise TypeError(
                "a sum of two conditions is their `or` in NumPy and PyTorch, but their count in "
                "Python: write p | q, or 1.0 * p + q"
            )
        if operation in ("multiply", "maximum", "minimum"):
            return "condition"
    whole = "integer" in found and None not in found
    compares = OPERATIONS[operation].gives_condition
    if whole and compares:
        large = [name for name in names if name in numbers and abs(numbers[name]) >= _EXACT]
        if large or found == ["integer", "integer"]:
            _refuse_rounding()
    if whole and operation in ("remainder", "floor_divide"):
        _refuse_rounding()
    return "condition" if compares else "integer" if whole and operation in _OF_INTEGERS else None


_OF_INTEGERS = ("add", "subtract", "multiply", "negative", "abs", "square", "maximum", "minimum")


def _refuse_rounding() -> None:
    raise TypeError(
        "a step rounds integer operands to floats, which % and // and this comparison may not "
        "survive: compute it before the call and pass the result, or pass the operand as floats"
    )
