"""The values of a user's function that no kernel can find exactly, found before the call.

These are sums, products and comparisons of integer operands, which their own library computes, and
what comes of NumPy's float64 operands beside JAX, which may have no float64.
"""

from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import process
from xnorm._core.call import Array
from xnorm._graph import expressions
from xnorm._graph.expressions import OUTSIDE
from xnorm._graph.promotion import ON_INTEGERS
from xnorm._graph.steps import Step


def is_needed(step: Step, x: Array) -> bool:
    if expressions.has(step.expression, "whole"):
        return True
    return expressions.has(step.expression, "wide") and _is_jax(x)


def computed(step: Step, x: Array) -> Step:
    """Return the step with those values as further arguments. The gradients keep the formulas."""
    names, lines, result = expressions.parts(step.expression)
    given = {name: step.arguments[i] for i, name in enumerate(names)}
    integers = {name: int(v) if _is_whole(v) else v for name, v in given.items()}
    found, texts = {}, []
    for i, line in enumerate(lines):
        value = None
        if line[0] == "whole":
            value = _integer(line[1], lines, integers)
        elif line[0] == "wide" and _is_jax(x):
            value = _double(step.expression, line[1], given)
        if value is not None:
            found[name := f"{OUTSIDE}{len(names) + i}"] = value
        texts.append(" ".join(line) if value is None else f"exactly {line[1]} {name}")
    arguments = [float(one) if type(one) is int else one for one in step.arguments]
    expression = expressions.spelled([*names, *found], texts, result)
    return Step(step.name, expression, (*arguments, *found.values()))


def _is_jax(x: Array) -> bool:
    return not hasattr(x, "requires_grad") and bool(compat.is_jax_array(x))


def _is_whole(argument: Any) -> bool:
    return type(argument) is float and argument % 1 == 0


def _integer(word: str, lines: list[list[str]], known: dict[str, Any]) -> Any:
    if word not in known:
        operation, *words = lines[int(word[1:])]
        values = [_integer(one, lines, known) for one in words]
        known[word] = ON_INTEGERS[operation](*values) if operation in ON_INTEGERS else values[0]
    return known[word]


@np.errstate(all="ignore")
def _double(expression: str, word: str, given: dict[str, Any]) -> Array | None:
    """Compute a value in float64. Return None if it reads a JAX array, which would narrow it."""
    part = expressions.graph(expressions.only(expression, word))
    if any(compat.is_jax_array(given[name]) for name in part.parameters):
        return None
    m = process.imported("xnorm._generic.math").ArrayMath(np, "float64", "cpu")
    at = {name: np.asarray(given[name], np.float64) for name in part.parameters}
    return np.asarray(part.value(m, at, None))
