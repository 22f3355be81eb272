"""A call apart from its tensors, and how it is spelled in an operator's arguments.

Exported programs hold that spelling, so it may only grow, by what has a default.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from xnorm._core import checks, roles
from xnorm._core.call import Call, Scalars, complaint
from xnorm._core.functions import FUNCTIONS, Chain, Function, Options
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._libraries import specs_of
from xnorm._math.steps import RULES

Tensors: TypeAlias = Sequence[Tensor | None]
"""A call's arrays, by slot."""

SCHEMA = (
    "(Tensor?[] tensors, str function, int[] axis, int? num_groups, str? dtype, bool extras,"
    ' str steps, float[] scalars, str pre="", str further="", str? operand_grads=None,'
    ' int? scale_block=None, str flags="") -> Tensor[]'
)

_FLAGS = ("accumulate", "corrected", "skip_nan", "squeezes", "strict")
"""The fields of `Options` that follow `scale_block`."""


class Request(NamedTuple):
    function: Function
    options: Options
    scalars: Scalars

    def slots(self) -> tuple[str, ...]:
        return self.function.slots(self.options)

    def by_name(self, tensors: Tensors) -> dict[str, Tensor]:
        return {name: t for name, t in zip(self.slots(), tensors, strict=True) if t is not None}

    def by_slot(self, named: Mapping[str, Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple([named.get(name) for name in self.slots()])

    def written(self, tensors: Tensors) -> dict[str, Tensor]:
        """The tensors that the call is to change."""
        named = self.by_name(tensors)
        return {name: named[name] for name in roles.written(named)}

    def checked(self, named: Mapping[str, Tensor]) -> Call:
        return checks.check(self.function, self.options, specs_of(named))

    def output_names(self, tensors: Tensors) -> tuple[str, ...]:
        return self.function.outputs(self.options, self.by_name(tensors))

    def arguments(self) -> tuple[Any, ...]:
        """What follows the tensors in `SCHEMA`."""
        options = self.options
        axes = list(options.axis) if isinstance(options.axis, tuple) else [options.axis]
        flags = [name for name in _FLAGS if getattr(options, name)]
        if options.axis is None:
            axes, flags = [], [*flags, "every_axis"]
        return (
            self.function.name,
            axes,
            options.num_groups,
            options.dtype,
            options.by_products,
            _spelled(options.post),
            list(self.scalars),
            _spelled(options.pre),
            " ".join(options.further),
            None if options.operand_grads is None else " ".join(options.operand_grads),
            options.scale_block,
            " ".join(flags),
        )

    @classmethod
    def from_arguments(
        cls,
        name: str,
        axes: Sequence[int],
        num_groups: int | None,
        dtype: str | None,
        by_products: bool,
        post: str,
        scalars: Sequence[float],
        pre: str = "",
        further: str = "",
        operand_grads: str | None = None,
        scale_block: int | None = None,
        flags: str = "",
    ) -> "Request":
        rare = pre, further, operand_grads, scale_block, flags
        options, names = _options(tuple(axes), num_groups, dtype, by_products, post, *rare)
        if len(scalars) != len(names):
            need = f"hold {', '.join(names)}"
            raise ValueError(complaint(FUNCTIONS[name], "scalars", need, list(scalars)))
        return cls(FUNCTIONS[name], options, tuple(scalars))


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _options(
    axes: tuple[int, ...],
    num_groups: int | None,
    dtype: str | None,
    by_products: bool,
    post: str,
    pre: str,
    further: str,
    operand_grads: str | None,
    scale_block: int | None,
    flags: str,
) -> tuple[Options, tuple[str, ...]]:
    """The options, and the names of their numbers. A compiled graph asks at every call."""
    options = Options(
        None if "every_axis" in flags.split() else axes[0] if len(axes) == 1 else axes,
        num_groups,
        dtype,
        by_products,
        _chain(post),
        _chain(pre),
        tuple(further.split()),
        None if operand_grads is None else tuple(operand_grads.split()),
        scale_block,
        *(flag in flags.split() for flag in _FLAGS),
    )
    return options, options.scalars


def _spelled(chain: Chain) -> str:
    """A step is like `add:10`, with 1 for an array and 0 for a number."""
    return " ".join([rule.name + ":" + "".join(["01"[k] for k in kinds]) for rule, kinds in chain])


def _chain(spelled: str) -> Chain:
    steps = (step.split(":") for step in spelled.split())
    return tuple((RULES[name], tuple(kind == "1" for kind in kinds)) for name, kinds in steps)
