"""The public functions, and the options of a call apart from its arrays and numbers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from xnorm._math.formulas import Norm
from xnorm._math.recipe import Side, argument_names, gradient_name
from xnorm._math.steps import Rule

Chain: TypeAlias = tuple[tuple[Rule, tuple[bool, ...]], ...]
"""Steps without their values: each rule, and which of its arguments are arrays."""

Slices: TypeAlias = Literal["axes", "groups", "instances", "channels"]
"""What one slice is: given axes, a sample's group or channel, or a channel of the whole batch."""

WHOLE_SLICE = 0
LAST_AXIS = -1
"""For the chunks of a call whose last axis is already cut in two."""

T = TypeVar("T")


class Stats(NamedTuple, Generic[T]):
    """Each slice's statistics. `mean` is None for RMSNorm, whose `var` is the mean of x²."""

    mean: T | None
    var: T
    rstd: T


class Gradients(NamedTuple, Generic[T]):
    """The result of a backward function. A parameter that was not given has no gradient."""

    dx: T
    dweight: T | None
    dbias: T | None


class Options(NamedTuple):
    """The arguments that are neither arrays nor run-time numbers.

    A plain tuple of the first fields stands for it wherever it is only passed on, or is a key.
    """

    axis: int | tuple[int, ...] | None
    """`channel_axis`, for the functions that have one. None is every axis."""
    num_groups: int | None
    dtype: str | None
    by_products: bool
    """`return_stats`, `return_norm` or `param_grads`."""
    post: Chain = ()
    pre: Chain = ()
    further: tuple[str, ...] = ()
    """The names of the arrays that few calls have, and that so have no standing slot."""
    operand_grads: tuple[str, ...] | None = None
    """The operands whose gradients are asked for, if the result has a place for them."""
    scale_block: int | None = None
    """How many neighbours share a dynamic scale, or `WHOLE_SLICE`, or `LAST_AXIS`."""
    accumulate: bool = False
    corrected: bool = False
    """Whether a `correction` is among the numbers."""
    skip_nan: bool = False
    squeezes: bool = False
    """Whether the statistics lack the axes that a slice spans."""
    strict: bool = True
    """False in programs exported in stored formats 1 and 2. There any integer `out` is written, and
    a parameter lies along the axes only if it has exactly their sizes.
    """
    saves: bool = False
    """Whether to give the statistics that a backward call reads, which autograd asks for."""

    # No property: the torch.compile of PyTorch 2.7 cannot trace a named tuple's.
    def operands(self) -> tuple[str, ...]:
        """The names of the steps' arrays, in the order in which they run."""
        return _names("pre", self.pre, arrays=True) + _names("post", self.post, arrays=True)

    def differentiable_operands(self) -> tuple[str, ...]:
        chains: dict[Side, Chain] = {"pre": self.pre, "post": self.post}
        return tuple(
            [
                name
                for side, chain in chains.items()
                for position, (rule, kinds) in enumerate(chain)
                for i, name in enumerate(argument_names(side, position, rule))
                if kinds[i] and rule.parameters[i] in rule.by_operand
            ]
        )

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of a call's numbers, in order."""
        of_steps = _names("pre", self.pre, arrays=False) + _names("post", self.post, arrays=False)
        momentum = ("momentum",) if "running_mean" in self.further else ()
        return (
            "eps",
            "weight_offset",
            *of_steps,
            *momentum,
            *(("correction",) if self.corrected else ()),
        )


def _names(side: Side, chain: Chain, *, arrays: bool) -> tuple[str, ...]:
    """The names of a chain's arrays, or else of its numbers."""
    return tuple(
        [
            name
            for position, (rule, kinds) in enumerate(chain)
            for name, is_array in zip(argument_names(side, position, rule), kinds, strict=True)
            if is_array == arrays
        ]
    )


@dataclass(frozen=True, eq=False)
class Function:
    """A public function."""

    name: str
    norm: Norm
    slices: Slices
    standing_slots: tuple[str, ...]
    """The names of its usual arrays, x first. Exported programs hold tensors in this order."""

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
    def statistics(self) -> tuple[str, ...]:
        """The outputs that `by_products` adds to a forward call."""
        if self.norm is Norm.L2:
            return ("norm_out",)
        if not self.normalizes:
            return "mean_out", "var_out"
        return (
            ("mean_out", "var_out", "rstd_out") if self.norm.centered else ("var_out", "rstd_out")
        )

    def slots(self, options: Options) -> tuple[str, ...]:
        """The names of a call's arrays, in order. An absent one is passed as None."""
        return self.standing_slots + options.operands() + options.further

    def outputs(self, options: Options, given: Collection[str]) -> tuple[str, ...]:
        """The names of the outputs of a call that is given arrays of these names."""
        names: list[str] = [name for name in ("out", "total") if name in self.standing_slots]
        if self.backward:
            parameters = [n for n in ("weight", "bias") if n in given and options.by_products]
            names += [gradient_name(n) for n in (*parameters, *(options.operand_grads or ()))]
        else:
            names += [
                n
                for n in self.statistics
                if options.by_products or n in given or (options.saves and n != "var_out")
            ]
            names += ["new_running_mean", "new_running_var"] if "running_mean" in given else []
            names += [] if options.scale_block is None else ["scale_out"]
        return tuple(names)

    def result(self, options: Options, outputs: Mapping[str, Any]) -> Any:
        """What the function returns, given its outputs by name."""
        get, out = outputs.get, outputs.get("out")
        if self.backward:
            usual = out if self.norm is Norm.L2 else Gradients(out, get("dweight"), get("dbias"))
            if options.operand_grads is None:
                return usual
            return usual, tuple([get(gradient_name(name)) for name in options.operands()])
        parts = [outputs[name] for name in ("out", "total", "norm_out") if name in outputs]
        if not self.normalizes and self.norm is not Norm.L2:
            parts += outputs["mean_out"], outputs["var_out"]
        elif options.by_products and self.norm is not Norm.L2:
            parts.append(Stats(get("mean_out"), outputs["var_out"], outputs["rstd_out"]))
        parts += [] if options.scale_block is None else [outputs["scale_out"]]
        return tuple(parts) if len(parts) > 1 else parts[0]


_FORWARD = ("x", "weight", "bias", "mean", "var", "out")
_ADD = ("x", "residual", "weight", "bias", "out", "total")
_SAVED = ("saved_mean", "saved_var", "saved_rstd")
_BACKWARD = ("x", "dy", "weight", "bias", "mean", "var", "dresidual", "out", *_SAVED)

FUNCTIONS: dict[str, Function] = {}
BACKWARD_OF: dict[Function, Function] = {}


def _function(name: str, norm: Norm, slices: Slices, slots: tuple[str, ...]) -> Function:
    FUNCTIONS[name] = Function(name, norm, slices, slots)
    return FUNCTIONS[name]


def _with_backward(
    name: str,
    norm: Norm,
    slices: Slices,
    slots: tuple[str, ...] = _FORWARD,
    backward_slots: tuple[str, ...] = _BACKWARD,
) -> tuple[Function, Function]:
    forward = _function(name, norm, slices, slots)
    BACKWARD_OF[forward] = _function(f"{name}_backward", norm, slices, backward_slots)
    return forward, BACKWARD_OF[forward]


LAYER_NORM, LAYER_NORM_BACKWARD = _with_backward("layer_norm", Norm.STANDARD, "axes")
RMS_NORM, RMS_NORM_BACKWARD = _with_backward("rms_norm", Norm.RMS, "axes")
GROUP_NORM, GROUP_NORM_BACKWARD = _with_backward("group_norm", Norm.STANDARD, "groups")
INSTANCE_NORM, INSTANCE_NORM_BACKWARD = _with_backward("instance_norm", Norm.STANDARD, "instances")
BATCH_NORM, BATCH_NORM_BACKWARD = _with_backward("batch_norm", Norm.STANDARD, "channels")
L2_NORMALIZE, L2_NORMALIZE_BACKWARD = _with_backward(
    "l2_normalize", Norm.L2, "axes", ("x", "out"), ("x", "dy", "out")
)
ADD_LAYER_NORM = _function("add_layer_norm", Norm.STANDARD, "axes", _ADD)
ADD_RMS_NORM = _function("add_rms_norm", Norm.RMS, "axes", _ADD)
MOMENTS = _function("moments", Norm.STANDARD, "axes", ("x",))
L2_NORM = _function("l2_norm", Norm.L2, "axes", ("x",))
STANDARDIZE = _function("standardize", Norm.STANDARD, "axes", ("x", "out"))
BACKWARD_OF |= {ADD_LAYER_NORM: LAYER_NORM_BACKWARD, ADD_RMS_NORM: RMS_NORM_BACKWARD}
