"""The part that each array plays in a call. A name stands for its role everywhere."""

import re
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from xnorm._math.formulas import Moments


class Span(Enum):
    """What an array has a value for."""

    ELEMENTS = "It has x's shape."
    SLICES = "It has the shape of the statistics."
    PARAMETER = "It lies along the slice's axes or the channels, or in other ranks broadcasts."
    OPERAND = "It broadcasts to x."
    BLOCKS = "It has a value for each block of the last axis."


class Role(NamedTuple):
    name: str
    label: str
    """What the caller knows it as."""
    span: Span
    is_output: bool = False
    gradient_of: str | None = None
    """The input whose shape it has."""
    updates: str | None = None
    """The input whose memory it is."""
    broadcasts: bool = False
    """For an input that spans slices: whether it may have fewer values than there are slices."""


# What the stages exchange, in float64: a piece's part leaves one, and the whole enters the next.
_EXCHANGED = (*Moments._fields, "mean_g_xhat", "mean_g")
PIECE = tuple(f"piece_{field}" for field in _EXCHANGED)
WHOLE = tuple(f"whole_{field}" for field in _EXCHANGED)

_FIXED = (
    Role("x", "x", Span.ELEMENTS),
    Role("residual", "residual", Span.ELEMENTS),
    Role("dy", "dy", Span.ELEMENTS),
    Role("dresidual", "dresidual", Span.ELEMENTS),
    Role("weight", "weight", Span.PARAMETER),
    Role("bias", "bias", Span.PARAMETER),
    Role("where", "where", Span.OPERAND),
    Role("weights", "weights", Span.PARAMETER),
    # See `Recipe.arrays`.
    Role("index", "index", Span.ELEMENTS),
    Role("first_index", "first_index", Span.OPERAND),
    # Given statistics, which are constants, and saved ones, which only spare work.
    Role("count", "count", Span.SLICES, broadcasts=True),
    Role("mean", "mean", Span.SLICES, broadcasts=True),
    Role("var", "var", Span.SLICES, broadcasts=True),
    Role("saved_mean", "stats.mean", Span.SLICES),
    Role("saved_var", "stats.var", Span.SLICES),
    Role("saved_rstd", "stats.rstd", Span.SLICES),
    Role("running_mean", "running[0]", Span.SLICES),
    Role("running_var", "running[1]", Span.SLICES),
    Role("momentum_array", "momentum", Span.SLICES, broadcasts=True),
    # Outputs, in the order of a result. `out` is y or dx.
    Role("out", "out", Span.ELEMENTS, True),
    Role("total", "residual_out", Span.ELEMENTS, True),
    Role("count_out", "count", Span.SLICES, True),
    Role("mean_out", "stats_out.mean", Span.SLICES, True),
    Role("var_out", "stats_out.var", Span.SLICES, True),
    Role("rstd_out", "stats_out.rstd", Span.SLICES, True),
    Role("norm_out", "norm", Span.SLICES, True),
    Role("scale_out", "scale_out", Span.BLOCKS, True),
    Role("new_running_mean", "running[0]", Span.SLICES, True, updates="running_mean"),
    Role("new_running_var", "running[1]", Span.SLICES, True, updates="running_var"),
    Role("dweight", "grads_out[0]", Span.PARAMETER, True, gradient_of="weight"),
    Role("dbias", "grads_out[1]", Span.PARAMETER, True, gradient_of="bias"),
    *(Role(name, name, Span.SLICES, True) for name in PIECE),
    *(Role(name, name, Span.SLICES, broadcasts=True) for name in WHOLE),
)


_OF_GRAPHS = {
    role.name: role
    for role in (
        Role("operand", "", Span.OPERAND),
        Role("given", "", Span.SLICES, broadcasts=True),
        Role("whole", "", Span.SLICES, broadcasts=True),
        Role("result", "", Span.ELEMENTS, True),
        Role("summed", "", Span.OPERAND, True),
        Role("statistic", "", Span.SLICES, True),
        Role("piece", "", Span.SLICES, True),
    )
}
"""The arrays of a `GraphRecipe` beside x and `out`. A number follows each of these names."""


class _Roles(dict[str, Role]):
    """A numbered array of a graph or of a step joins the table when it is first asked for."""

    def __missing__(self, name: str) -> Role:
        if (kind := _OF_GRAPHS.get(name.rstrip("0123456789_"))) and name[-1].isdigit():
            return self.setdefault(name, kind._replace(name=name, label=name))
        if not (found := re.fullmatch(r"(d?)((pre|post)(\d+)_(\w+))", name)):
            raise KeyError(name)
        is_gradient, argument, side, position, parameter = found.groups()
        label, gradient_of = f"{side}[{position}]'s {parameter}", argument if is_gradient else None
        return self.setdefault(
            name, Role(name, label, Span.OPERAND, bool(is_gradient), gradient_of)
        )


ROLES = _Roles((role.name, role) for role in _FIXED)


def outputs(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if ROLES[name].is_output)


def inputs(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if not ROLES[name].is_output)


def by_slice(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if ROLES[name].span is Span.SLICES)


def by_element(names: Iterable[str]) -> tuple[str, ...]:
    """Those that a kernel meets as it walks the elements, whether they broadcast or not."""
    return tuple(name for name in names if ROLES[name].span is not Span.SLICES)


def written(names: Iterable[str]) -> tuple[str, ...]:
    """Of the arrays that a caller passes, those that the call changes."""
    return tuple([name for name in names if name in _WRITTEN])


_WRITTEN = frozenset(role.updates or role.name for role in _FIXED if role.is_output)
_HOLDERS = {role.name: role.updates for role in _FIXED if role.updates}


def holder_of(output: str) -> str:
    """The name under which a caller would pass the memory for this output."""
    return _HOLDERS.get(output, output)


RUNNING = tuple(_HOLDERS.values())
"""The inputs that a call updates."""
