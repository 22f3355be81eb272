"""Post-operations."""

from typing import Any

from xnorm._steps import Rule, Step

_RELU = Rule(
    "relu",
    ("slope",),
    lambda m, v, slope: m.where(v > 0.0, v, v * slope),
    lambda m, v, slope: m.where(v > 0.0, 1.0, slope),
)
_MULTIPLY = Rule("multiply", ("operand",), lambda m, v, c: v * c, lambda m, v, c: c)


def relu(slope: float = 0) -> Step:
    return Step(_RELU, (float(slope),))


def multiply(operand: Any) -> Step:
    return Step(_MULTIPLY, (operand,))


ACTIVATIONS = {"relu": relu()}
