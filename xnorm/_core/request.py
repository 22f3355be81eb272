"""A function with its options: all of a call but its arrays and numbers."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from xnorm._core.functions import Function, Gradients, Stats
from xnorm._core.roles import PIECE
from xnorm._core.summary import Summary
from xnorm._graph.expressions import differentiable
from xnorm._graph.recipe import gradient_name
from xnorm._graph.steps import Chain, argument_names, joined
from xnorm._math.formulas import Moments, Norm

WHOLE_SLICE = 0

Options: TypeAlias = tuple[tuple[str, Any], ...]
"""Some fields of a request, each with its name."""


class Request(NamedTuple):
    """Each field is an option, and decides code. A keyword of its name sets it.

    Exported programs hold the fields that differ from these defaults, by name. There is no
    property here, since torch.compile cannot trace a named tuple's in PyTorch 2.7.
    """

    function: Function
    axis: int | tuple[int, ...] | None = -1
    """`channel_axis`, for the functions that have one. None is every axis."""
    num_groups: int | None = None
    dtype: str | None = None
    pre: Chain = ()
    post: Chain = ()
    dynamic_scale: int | None = None
    """How many neighbours share a scale, or `WHOLE_SLICE`."""
    scale_dtype: str | None = None
    scale_layout: str | None = None
    return_stats: bool = False
    param_grads: bool = False
    return_operand_grads: bool = False
    accumulate: bool = False
    skip_nan: bool = False
    keepdims: bool = True

    further: tuple[str, ...] = ()
    """The names of the arrays that few calls have, and that so have no standing slot."""
    constants: tuple[str, ...] = ()
    """The operands whose gradients are not wanted."""
    saves: bool = False
    """Whether to give the statistics that a backward call reads, which autograd asks for."""
    strict: bool = True
    """False in programs exported in stored formats 1 and 2. There any integer `out` is written, and
    a parameter lies along the axes only if it has exactly their sizes.
    """
    stage: Literal["measure", "project", "apply"] | None = None
    """The one to run, if x holds only a piece of each slice."""
    within: tuple[int, ...] | None = None
    """If x is a chunk or a shard, and its elements' indices matter, the whole array's `Call.shape`.

    The array `first_index` then has the index of x's first element there.
    """

    def slots(self) -> tuple[str, ...]:
        """The names of the arrays, in order. An absent one is passed as None."""
        return self.function.standing_slots + self.further + self.operands()

    def by_name(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return {name: a for name, a in zip(self.slots(), arrays, strict=True) if a is not None}

    def by_slot(self, named: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple([named.get(name) for name in self.slots()])

    def scalars(self) -> tuple[str, ...]:
        """The names of the numbers, in order."""
        return self.function.scalars + self._of_steps(arrays=False)

    def operands(self) -> tuple[str, ...]:
        """The names of the steps' arrays, in the order in which they run."""
        return self._of_steps(arrays=True)

    def differentiated(self) -> list[str]:
        """The operands that a backward call gives the gradients of."""
        if not self.return_operand_grads:
            return []
        chains = joined("pre", self.pre), joined("post", self.post)
        reached = [name for chain in chains if chain for name in differentiable(chain)]
        return [n for n in self.operands() if n in reached and n not in self.constants]

    def outputs(self, given: Collection[str]) -> tuple[str, ...]:
        """The names of the outputs of a call that is given arrays of these names."""
        function, moments = self.function, len(Moments._fields)
        if self.stage == "measure":
            return ("total",) * function.adds + PIECE[:moments]
        if self.stage == "project":
            return PIECE[moments : moments + 1 + function.norm.centered]
        names = ["out"] * function.normalizes + ["total"] * (function.adds and not self.stage)
        if function.backward:
            parameters = [n for n in ("weight", "bias") if n in given and self.param_grads]
            names += [gradient_name(n) for n in parameters + self.differentiated()]
        else:
            every = self.return_stats or not function.normalizes
            saved = function.saved if self.saves else ()
            names += [n for n in function.statistics if every or n in given or n in saved]
            names += [n for n in saved if n not in names]
            names += ["new_running_mean", "new_running_var"] if "running_mean" in given else []
            names += [] if self.dynamic_scale is None else ["scale_out"]
        return tuple(names)

    def result(self, outputs: Mapping[str, Any]) -> Any:
        """What the function returns, given its outputs by name."""
        function, get, out = self.function, outputs.get, outputs.get("out")
        if self.stage:
            return tuple(outputs.values())
        if function.backward:
            usual = Gradients(out, get("dweight"), get("dbias")) if function.has_parameters else out
            if not self.return_operand_grads:
                return usual
            listed = [name for name in self.operands() if name not in self.constants]
            return usual, tuple([get(gradient_name(name)) for name in listed])
        if function.summarizes:
            return Summary(outputs["count_out"], outputs["mean_out"], outputs["var_out"])
        parts = [outputs[name] for name in ("out", "total") if name in outputs]
        if self.return_stats and function.norm is not Norm.L2:
            parts.append(Stats(get("mean_out"), outputs["var_out"], outputs["rstd_out"]))
        elif self.return_stats or not function.normalizes:
            parts += [outputs[name] for name in function.statistics]
        parts += [] if self.dynamic_scale is None else [outputs["scale_out"]]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _of_steps(self, *, arrays: bool) -> tuple[str, ...]:
        before = argument_names("pre", self.pre, arrays=arrays)
        return before + argument_names("post", self.post, arrays=arrays)


def request_with(function: Function, options: Options) -> Request:
    return Request(function, **dict(options))


known_request = functools.lru_cache(maxsize=1024)(request_with)
"""The same, in a fifth of the time. torch.compile would warn of the cache."""
