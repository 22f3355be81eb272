"""What each argument of the public functions is, and the check of its value.

One that is named here is a number, a tuple of arrays, or an option that needs a check. Any other is
a flag of `Request`, or else an array, whose role has its name.
"""

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xnorm import _plugins, post
from xnorm._api import ahead
from xnorm._core import dtypes
from xnorm._core.call import Array, complaint
from xnorm._core.functions import L2_NORM, MOMENTS, STANDARDIZE, SUMMARIZE, Function, Stats
from xnorm._core.request import WHOLE_SLICE, Options
from xnorm._core.summary import Summary
from xnorm._graph import user_functions
from xnorm._graph.expressions import MAX_OPERATIONS, OUTSIDE, parameters
from xnorm._graph.steps import (
    ACTIVATIONS,
    MAX_ARGUMENTS,
    MAX_STEPS,
    Chain,
    Drawn,
    Step,
    argument_name,
)

Axis: TypeAlias = int | str | tuple[int | str, ...]
Post: TypeAlias = Callable[[Any], Any] | str | Sequence[Callable[[Any], Any] | str] | None

KNOWN_AS = {
    "channel_axis": "axis",
    "return_norm": "return_stats",
    "residual_out": "total",
    "fixed_mean": "mean",
    "fixed_var": "var",
}
"""The arguments whose option or role has another name."""


class Number(NamedTuple):
    """A number that reaches the kernels as an argument."""

    need: str = "be a finite number"
    least: float = -sys.float_info.max
    most: float = sys.float_info.max


_NOT_NEGATIVE = Number("be a finite number, zero or more", least=0.0)

NUMBERS = {
    "eps": _NOT_NEGATIVE,
    "weight_offset": Number(),
    "momentum": Number(least=0.0, most=1.0),
    "correction": _NOT_NEGATIVE,
}


def is_array(name: str, value: Any) -> bool:
    """Whether a number was passed as an array, whose value may then stay on its device."""
    return name == "momentum" and hasattr(value, "shape") and not isinstance(value, np.generic)


def number(function: Function, name: str, value: Any) -> float:
    need, least, most = NUMBERS[name]
    if type(value) is not float:
        real = isinstance(value, numbers.Real) or (
            isinstance(value, np.generic) and dtypes.is_real(value.dtype.name)
        )
        if not real or isinstance(value, (bool, np.bool)):
            raise TypeError(complaint(function, name, need, repr(value)))
        if isinstance(value, int) and not dtypes.is_finite(value):
            raise ValueError(complaint(function, name, need, "an integer beyond float64"))
    if not least <= (found := float(value)) <= most:
        need = f"lie in [{least:g}, {most:g}]" if most < sys.float_info.max else need
        raise ValueError(complaint(function, name, need, value))
    return found


TUPLES = {
    "stats": (
        ("saved_mean", "saved_var", "saved_rstd"),
        "be the Stats(mean, var, rstd) of the forward call",
    ),
    "stats_out": (
        ("mean_out", "var_out", "rstd_out"),
        "be Stats(mean, var, rstd) of arrays or None",
    ),
    "grads_out": (("dweight", "dbias"), "be a pair (dweight, dbias) of arrays or None"),
    "using": (("count", "mean", "var"), "be a Summary(count, mean, var) of arrays"),
    "running": (("running_mean", "running_var"), "be a pair (mean, var) of arrays"),
}
"""The arguments that are tuples of arrays, each with its roles and its error's wording."""
_CONFUSABLE = {"using": Stats, "stats": Summary}


def entries(function: Function, name: str, value: Any) -> list[tuple[str, Array]]:
    """Return the arrays of a tuple, each with its role."""
    roles, need = TUPLES[name]
    # Stats and a Summary are both three arrays.
    if not isinstance(value, (tuple, list)) or isinstance(value, _CONFUSABLE.get(name, ())):
        raise TypeError(complaint(function, name, need, type(value).__name__))
    if len(value) != len(roles):
        raise TypeError(complaint(function, name, need, f"{len(value)} entries"))
    found = []
    for role, array in zip(roles, value):  # noqa: B905
        if array is not None:
            found.append((role, array))
    if name in ("running", "using") and len(found) < len(roles):
        raise TypeError(complaint(function, name, need, "None among them"))
    if name == "stats" and value[-1] is None:
        raise ValueError(complaint(function, roles[-1], "be an array", None))
    return found


def _integer(function: Function, name: str, value: Any, need: str = "be an int") -> int:
    if type(value) is not int and (
        isinstance(value, (bool, np.bool)) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(complaint(function, name, need, repr(value)))
    return operator.index(value)


_OF_DATA = MOMENTS, L2_NORM, STANDARDIZE, SUMMARIZE


def _axis(function: Function, name: str, value: Any) -> Axis | None:
    if type(value) is int:
        return operator.index(value)
    if value is None and (function.definition or function in _OF_DATA):
        return None
    need = "be an int or a tuple of ints"
    if isinstance(value, (tuple, list)):
        return tuple([_one_axis(function, name, one, need) for one in value])
    return _one_axis(function, name, value, need)


def _one_axis(function: Function, name: str, value: Any, need: str = "be an int") -> int | str:
    """Check one axis. A name is left for x's labels to resolve."""
    return str(value) if isinstance(value, str) else _integer(function, name, value, need)


def _dtype(function: Function, name: str, value: Any) -> str:
    # torch.compile cannot follow NumPy's refusal of a PyTorch dtype.
    of_torch = type(value).__module__ == "torch"
    return str(value).removeprefix("torch.") if of_torch else dtypes.name_of(value)


def _block(function: Function, name: str, value: Any) -> int | None:
    if value is None or isinstance(value, (bool, np.bool)):
        return WHOLE_SLICE if value else None
    need = "be True, or a power of two from 16"
    block = _integer(function, name, value, need)
    if not 16 <= block < 2**62 or block & (block - 1):
        raise ValueError(complaint(function, name, need, block))
    return block


def _layout(function: Function, name: str, value: Any) -> str:
    if not isinstance(value, str) or value != "128x4":
        raise ValueError(complaint(function, name, 'be None or "128x4"', repr(value)))
    return "128x4"


OPTIONS: dict[str, Callable[[Function, str, Any], Any]] = {
    "axis": _axis,
    "channel_axis": _one_axis,
    "num_groups": _integer,
    "dtype": _dtype,
    "dynamic_scale": _block,
    "scale_dtype": _dtype,
    "scale_layout": _layout,
}


def chains(
    function: Function, keywords: dict[str, Any], arrays: list[Array], scalars: list[float]
) -> Options:
    """Return the options `pre` and `post`, and append their steps' arrays and numbers in order."""
    options: Options = ()
    before = operations = 0
    own = len(arrays) + len(scalars)
    outside: tuple[str, ...] = ()
    for side in ("pre", "post"):
        if (steps := keywords.get(side)) is None:
            continue
        if isinstance(steps, (Step, str)) or not isinstance(steps, Sequence):
            steps = (steps,)
        if before + len(steps) > MAX_STEPS:
            need = f"have at most {MAX_STEPS} steps" + (", with pre's" if before else "")
            raise ValueError(complaint(function, side, need, before + len(steps)))
        chain: Chain = ()
        for item in steps:
            step = item if isinstance(item, Step) else _step(function, side, item)
            if step.name == "function":
                step = step if step.renewed is None else step.renewed()
                step = ahead.computed(step, arrays[0]) if ahead.is_needed(step, arrays[0]) else step
            kinds: tuple[bool, ...] = ()
            for argument in step.arguments:
                kinds += (type(argument) is not float,)
                if type(argument) is Drawn:
                    argument = _drawn_seed(function, side, arrays[0])
                elif argument is None:
                    raise ValueError(f"a stored step is damaged: post.{step.name} lacks an operand")
                (arrays if kinds[-1] else scalars).append(argument)
            chain += ((step.expression, kinds),)
            operations += step.expression.count(";") + 1
            if OUTSIDE in step.expression and function.backward:
                outside += _read_from_outside(side, len(chain) - 1, step)
        options, before = (*options, (side, chain)), len(chain)
    if operations > MAX_OPERATIONS:
        need = f"have at most {MAX_OPERATIONS} operations" + ", with pre's" * (len(options) > 1)
        raise ValueError(complaint(function, "post", need, operations))
    if (count := len(arrays) + len(scalars) - own) > MAX_ARGUMENTS:
        need = f"have at most {MAX_ARGUMENTS} numbers and operands"
        raise ValueError(complaint(function, "post", need, count))
    return (*options, ("constants", outside)) if outside else options


def _drawn_seed(function: Function, side: str, x: Array) -> Array:
    if function.backward or not hasattr(type(x), "untyped_storage"):
        need = "give dropout a seed, which only a forward call on tensors can draw"
        raise TypeError(complaint(function, side, need, None))
    return _plugins.tensors.drawn_seed(x)


def _read_from_outside(side: Any, position: int, step: Step) -> tuple[str, ...]:
    names = [name for name in parameters(step.expression) if name.startswith(OUTSIDE)]
    return tuple([argument_name(side, position, name) for name in names])


def _step(function: Function, side: str, item: object) -> Step:
    if not isinstance(item, str):
        try:
            if callable(item):
                return user_functions.step_of(item, (), post._operand, is_kept=False)
        except TypeError:
            if getattr(item, "__module__", None) != post.__name__:  # else it lacks its parentheses
                raise
        need = (
            "hold steps made by calling the functions of xnorm.post, or names of activations, "
            "or functions of v"
        )
        raise TypeError(complaint(function, side, need, type(item).__name__))
    if item not in ACTIVATIONS:
        need = f"name an activation that needs no argument ({', '.join(ACTIVATIONS)})"
        raise ValueError(complaint(function, side, need, repr(item)))
    return ACTIVATIONS[item]
