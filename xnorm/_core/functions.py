"""The public functions, as the rest of the package knows them."""

import functools
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from xnorm._core.roles import ROLES, Span
from xnorm._math.formulas import Norm

Slices: TypeAlias = Literal["axes", "groups", "instances", "channels"]
"""What one slice is: given axes, a sample's group or channel, or a channel of the whole batch."""

T = TypeVar("T")


class Stats(NamedTuple, Generic[T]):
    """Each slice's statistics. `mean` is None for RMSNorm, whose `var` is the mean of x².

    Attributes
    ----------
    mean, var : array
        The variance divides by the count.
    rstd : array
        1 / sqrt(var + eps).
    """

    mean: T | None
    var: T
    rstd: T


class Gradients(NamedTuple, Generic[T]):
    """The result of a backward function. A parameter that was not given has no gradient.

    Attributes
    ----------
    dx : array
    dweight, dbias : array or None
        Each has its parameter's shape and dtype.
    """

    dx: T
    dweight: T | None
    dbias: T | None


@dataclass(frozen=True, eq=False)
class Function:
    """A public function."""

    name: str
    norm: Norm
    slices: Slices
    standing_slots: tuple[str, ...]
    """The names of its usual arrays, x first. Exported programs hold tensors in this order."""
    scalars: tuple[str, ...]
    """The names of its numbers, likewise."""
    summarizes: bool = False
    """Whether its result is a `Summary`, which has the count too, and the widest floats."""
    definition: str | None = None
    """The function's name in `_graph/definitions.py`, if it is no more than a graph."""
    reduces_to: float | None = None
    """If its y has one value for each slice, that of an empty slice."""

    @property
    def backward(self) -> bool:
        return "dy" in self.standing_slots

    @property
    def adds(self) -> bool:
        return "total" in self.standing_slots

    @property
    def normalizes(self) -> bool:
        """Whether it gives more than statistics."""
        return "out" in self.standing_slots

    @property
    def is_elementwise(self) -> bool:
        return self.norm is Norm.NONE and not self.definition

    @property
    def has_parameters(self) -> bool:
        return "weight" in self.standing_slots

    @property
    def statistics(self) -> tuple[str, ...]:
        """The outputs that `return_stats` adds to a forward call."""
        if self.norm is Norm.NONE:
            return ()
        if self.norm is Norm.L2:
            return ("norm_out",)
        if not self.normalizes:
            return ("count_out",) * self.summarizes + ("mean_out", "var_out")
        return (
            ("mean_out", "var_out", "rstd_out") if self.norm.centered else ("var_out", "rstd_out")
        )

    @property
    def saved(self) -> tuple[str, ...]:
        """The statistics that autograd keeps for the backward pass."""
        if self.normalizes or not self.norm.centered:
            return tuple([name for name in self.statistics if name != "var_out"])
        return "count_out", "rstd_out"

    def span(self, name: str) -> Span:
        """Return what the array of this name has a value for."""
        is_reduced = self.reduces_to is not None and name == ("dy" if self.backward else "out")
        return Span.SLICES if is_reduced else ROLES[name].span

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans are cached by its identity, which must survive the journey to a Dask worker."""
        return named if FUNCTIONS.get(self.name) is self else fused, (self.name,)


_FORWARD = ("x", "weight", "bias", "mean", "var", "out")
_ADD = ("x", "residual", "weight", "bias", "out", "total")
_SAVED = ("saved_mean", "saved_var", "saved_rstd")
_BACKWARD = ("x", "dy", "weight", "bias", "mean", "var", "dresidual", "out", *_SAVED)

_SCALARS = ("eps", "weight_offset")

FUNCTIONS: dict[str, Function] = {}
BACKWARD_OF: dict[Function, Function] = {}


@functools.lru_cache(maxsize=1024)
def fused(name: str) -> Function:
    """Return what the kernels and the errors of a user's function are named after."""
    return Function(name, Norm.NONE, "axes", ("x",), ())


def named(name: str) -> Function:
    return FUNCTIONS[name]


def _function(
    name: str,
    norm: Norm,
    slices: Slices,
    slots: tuple[str, ...],
    *own: str,
    summarizes: bool = False,
) -> Function:
    FUNCTIONS[name] = Function(name, norm, slices, slots, _SCALARS + own, summarizes)
    return FUNCTIONS[name]


def _with_backward(name: str, norm: Norm, slices: Slices, *own: str) -> tuple[Function, Function]:
    """Both take the same numbers, so that autograd passes them on as they are."""
    bare = norm in (Norm.L2, Norm.NONE)
    forward = _function(name, norm, slices, ("x", "out") if bare else _FORWARD, *own)
    slots = ("x", "dy", "out") if bare else _BACKWARD
    BACKWARD_OF[forward] = _function(f"{name}_backward", norm, slices, slots, *own)
    return forward, BACKWARD_OF[forward]


def defined(name: str, *numbers: str, reduces_to: float | None = None) -> tuple[Function, Function]:
    """Declare a function of `_graph/definitions.py`, and its backward function."""
    forward, backward = (
        Function(own, Norm.NONE, "axes", slots, numbers, definition=name, reduces_to=reduces_to)
        for own, slots in [(name, ("x", "out")), (f"{name}_backward", ("x", "dy", "out"))]
    )
    FUNCTIONS.update({forward.name: forward, backward.name: backward})
    BACKWARD_OF[forward] = backward
    return forward, backward


LAYER_NORM, LAYER_NORM_BACKWARD = _with_backward("layer_norm", Norm.STANDARD, "axes")
RMS_NORM, RMS_NORM_BACKWARD = _with_backward("rms_norm", Norm.RMS, "axes")
GROUP_NORM, GROUP_NORM_BACKWARD = _with_backward("group_norm", Norm.STANDARD, "groups")
INSTANCE_NORM, INSTANCE_NORM_BACKWARD = _with_backward("instance_norm", Norm.STANDARD, "instances")
BATCH_NORM, BATCH_NORM_BACKWARD = _with_backward(
    "batch_norm", Norm.STANDARD, "channels", "momentum"
)
L2_NORMALIZE, L2_NORMALIZE_BACKWARD = _with_backward("l2_normalize", Norm.L2, "axes")
ELEMENTWISE, ELEMENTWISE_BACKWARD = _with_backward("elementwise", Norm.NONE, "axes")
ADD_LAYER_NORM = _function("add_layer_norm", Norm.STANDARD, "axes", _ADD)
ADD_RMS_NORM = _function("add_rms_norm", Norm.RMS, "axes", _ADD)
MOMENTS = _function("moments", Norm.STANDARD, "axes", ("x",), "correction")
L2_NORM = _function("l2_norm", Norm.L2, "axes", ("x",))
STANDARDIZE = _function("standardize", Norm.STANDARD, "axes", ("x", "out"), "correction")
SUMMARIZE = _function("summarize", Norm.STANDARD, "axes", ("x",), summarizes=True)
# Only autograd calls this one, and never with weights.
STANDARDIZE_BACKWARD = _function(
    "standardize_backward", Norm.STANDARD, "axes", ("x", "dy", "out"), "correction"
)
BACKWARD_OF[STANDARDIZE] = STANDARDIZE_BACKWARD
FORWARD_OF = {backward: forward for forward, backward in BACKWARD_OF.items()}
# A backward call takes the total as its x.
BACKWARD_OF |= {ADD_LAYER_NORM: LAYER_NORM_BACKWARD, ADD_RMS_NORM: RMS_NORM_BACKWARD}
