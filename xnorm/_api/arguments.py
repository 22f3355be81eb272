"""Checks of the arguments that are not arrays."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from xnorm._core import dtypes
from xnorm._core.call import Array, complaint
from xnorm._core.functions import (
    L2_NORM,
    MOMENTS,
    STANDARDIZE,
    WHOLE_SLICE,
    Chain,
    Function,
    Options,
)
from xnorm._math.steps import ACTIVATIONS, MAX_STEPS, Step

Post: TypeAlias = Step | str | Sequence[Step | str] | None


def finite(function: Function, name: str, value: Any, least: float = -math.inf) -> float:
    need = "be a finite number" + (", zero or more" if least == 0 else "")
    real = isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and dtypes.is_real(value.dtype.name)
    )
    if not real or isinstance(value, (bool, np.bool)):
        raise TypeError(complaint(function, name, need, repr(value)))
    if isinstance(value, int) and not dtypes.is_finite(value):
        raise ValueError(complaint(function, name, need, "an integer beyond float64"))
    number = float(value)
    if not (dtypes.is_finite(number) and number >= least):
        raise ValueError(complaint(function, name, need, value))
    return number


def _fraction(function: Function, name: str, value: Any) -> float:
    number = value if type(value) is float else finite(function, name, value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(complaint(function, name, "lie in [0, 1]", value))
    return number


def integer(function: Function, name: str, value: Any, need: str = "be an int") -> int:
    if isinstance(value, (bool, np.bool)) or not isinstance(value, numbers.Integral):
        raise TypeError(complaint(function, name, need, repr(value)))
    return operator.index(value)


def axis_option(function: Function, axis: Any) -> int | tuple[int, ...] | None:
    if axis is None and function in (MOMENTS, L2_NORM, STANDARDIZE):
        return None
    if function.slices != "axes":
        return integer(function, "channel_axis", axis)
    need = "be an int or a tuple of ints"
    if isinstance(axis, (tuple, list)):
        return tuple(integer(function, "axis", one, need) for one in axis)
    return integer(function, "axis", axis, need)


def saved_statistics(
    function: Function, stats: Any, refused: dict[str, object]
) -> tuple[Array, Array, Array]:
    """The mean, var and rstd of `stats`. `refused` has the keywords that the function lacks."""
    if refused:
        _refuse_keyword(function, next(iter(refused)))
    if stats is None:
        return None, None, None
    need = "be the Stats(mean, var, rstd) of the forward call"
    mean, var, rstd = _entries(function, "stats", stats, 3, need)
    if rstd is None:
        raise ValueError(complaint(function, "saved_rstd", "be an array", None))
    return mean, var, rstd


def _refuse_keyword(function: Function, name: str) -> NoReturn:
    message = f"{function.name}() got an unexpected keyword argument {name!r}"
    if name in ("mean", "var"):
        fixed = "fixed_mean= and fixed_var=" if function.norm.centered else "fixed_var="
        message += (
            ": pass statistics that the forward call returned as stats=,"
            f" and those that it was given as {fixed}"
        )
    raise TypeError(message)


def _entries(function: Function, name: str, value: Any, count: int, need: str) -> Sequence[Array]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(complaint(function, name, need, type(value).__name__))
    if len(value) != count:
        raise TypeError(complaint(function, name, need, f"{len(value)} entries"))
    return value


_BUFFERS = {
    "stats_out": (
        ("mean_out", "var_out", "rstd_out"),
        "be Stats(mean, var, rstd) of arrays or None",
    ),
    "grads_out": (("dweight", "dbias"), "be a pair (dweight, dbias) of arrays or None"),
    "running": (("running_mean", "running_var"), "be a pair (mean, var) of arrays"),
}


def _buffers(function: Function, name: str, value: Any) -> dict[str, Array]:
    """The arrays of `stats_out`, `grads_out` or `running`, by role."""
    if value is None:
        return {}
    roles, need = _BUFFERS[name]
    entries = _entries(function, name, value, len(roles), need)
    found = {role: entry for role, entry in zip(roles, entries, strict=True) if entry is not None}
    if name == "running" and len(found) < len(roles):
        raise TypeError(complaint(function, name, need, "None among them"))
    return found


def with_rare(
    function: Function,
    options: Options,
    arrays: list[Array],
    numbers: list[float],
    *,
    where: Array = None,
    stats_out: Any = None,
    grads_out: Any = None,
    accumulate: Any = False,
    operand_grads: Any = False,
    running: Any = None,
    momentum: Any = None,
    dynamic_scale: Any = False,
    correction: Any = None,
    skip_nan: Any = False,
    squeezes: bool = False,
) -> Options:
    """The options with those that few calls use, whose arrays and numbers are appended."""
    further = _buffers(function, "stats_out", stats_out)
    further.update(_buffers(function, "grads_out", grads_out))
    if accumulate and not further:
        raise ValueError(complaint(function, "accumulate", "come with grads_out", "no buffer"))
    if running is not None:
        further.update(_buffers(function, "running", running))
        numbers.append(_fraction(function, "momentum", momentum))
    corrected = function in (MOMENTS, STANDARDIZE)
    if corrected:
        numbers.append(finite(function, "correction", correction, least=0))
    if where is not None:
        further["where"] = where
    arrays += further.values()
    return Options(
        options.axis,
        options.num_groups,
        options.dtype,
        options.by_products,
        options.post,
        options.pre,
        further=tuple(further),
        operand_grads=options.differentiable_operands() if operand_grads else None,
        scale_block=_scale_block(function, dynamic_scale),
        accumulate=bool(accumulate),
        corrected=corrected,
        skip_nan=bool(skip_nan),
        squeezes=squeezes,
    )


def _scale_block(function: Function, value: Any) -> int | None:
    if value is None or isinstance(value, (bool, np.bool)):
        return WHOLE_SLICE if value else None
    need = "be True, or a power of two from 32"
    block = integer(function, "dynamic_scale", value, need)
    if block < 32 or block & (block - 1):
        raise ValueError(complaint(function, "dynamic_scale", need, block))
    return block


def chain(
    function: Function, side: str, steps: Post, arrays: list[Array], numbers: list[float], room: int
) -> Chain:
    """The chain of `pre` or `post`. Its steps' arrays and numbers are appended, in order."""
    if steps is None:
        return ()
    items = [steps] if isinstance(steps, (Step, str)) or not isinstance(steps, Sequence) else steps
    if len(items) > room:
        need = f"have at most {MAX_STEPS} steps" + (", with pre's" if room < MAX_STEPS else "")
        raise ValueError(complaint(function, side, need, len(items) + MAX_STEPS - room))
    links = []
    for item in items:
        step = item if isinstance(item, Step) else _activation(function, side, item)
        kinds = []
        for argument in step.arguments:
            kinds.append(type(argument) is not float)
            (arrays if kinds[-1] else numbers).append(argument)
        links.append((step.rule, tuple(kinds)))
    return tuple(links)


def _activation(function: Function, side: str, item: object) -> Step:
    if not isinstance(item, str):
        need = "hold steps made by calling the functions of xnorm.post, or names of activations"
        raise TypeError(complaint(function, side, need, type(item).__name__))
    if item not in ACTIVATIONS:
        need = f"name an activation that needs no argument ({', '.join(ACTIVATIONS)})"
        raise ValueError(complaint(function, side, need, repr(item)))
    return ACTIVATIONS[item]
