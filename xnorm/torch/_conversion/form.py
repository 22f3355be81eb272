"""What a module was found to compute, and that computation by xnorm."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from xnorm import post
from xnorm._api import forward
from xnorm.torch._conversion.memory_order import Order
from xnorm.torch._modules.patches import Bindings

Shape: TypeAlias = tuple[int, ...]

Signature: TypeAlias = tuple[Any, ...]
"""x's rank, and the dtypes of x, the gate and the tensors."""

BY_AXES = ("layer_norm", "rms_norm", "l2_normalize")


class Form(NamedTuple):
    """One of xnorm's functions, with the module's attributes that are its arguments."""

    function: str
    axes: tuple[int, ...]
    """The last few, or (1,) for the channels."""
    groups: int | None = None
    """The number of groups, for `group_norm`."""
    split: tuple[int, int] | None = None
    """The shape to which the last axis is unflattened first, if its groups are the slices."""
    tensors: tuple[tuple[str, str], ...] = ()
    """Each of the function's arguments, such as weight, with the attribute that holds it."""
    weight_offset: float = 0.0
    eps: str | float = 0.0
    """The attribute that holds it, or else the constant in the module's code."""
    gate: tuple[str, str] | None = None
    """Whether `forward`'s second argument gates "pre" or "post", and through which activation."""

    def describe(self) -> str:
        where = " over axis 1" * (self.axes == (1,) and self.function in BY_AXES)
        parts = [self.function + where + " in groups" * bool(self.split)]
        parts += ["1 + weight"] * bool(self.weight_offset)
        parts += ["fixed statistics"] * ("mean" in dict(self.tensors))
        if self.gate:
            parts.append(f"{self.gate[1]} gate {'before' if self.gate[0] == 'pre' else 'after'}")
        return ", ".join(parts)


class Finding(NamedTuple):
    """A form, and the calls in which a module computes it. It keeps all others for itself."""

    form: Form
    sizes: Shape | None
    """The sizes of x along the tensors, or None if any width that the tensors have will do."""
    shapes: tuple[Shape | None, ...]
    """Each tensor's shape, or None for a vector."""
    results: tuple[tuple[Signature, torch.dtype | None], ...]
    """Each kind of call, with its result's dtype, or None if it computes something else."""
    under_autocast: tuple[tuple[Signature, torch.dtype | None], ...]
    """The same where autocast makes a difference, after the device."""
    orders: tuple[tuple[int, Order], ...]
    """Each rank, with the result's memory order."""
    settings: tuple[tuple[str, type, Any], ...]
    """The name, type and value of each other attribute that `forward` reads."""
    methods: tuple[str, ...]
    """The methods and properties that it uses, which an attribute of the module could hide."""
    bindings: Bindings
    forward: Callable[..., Any]

    def describe(self) -> str:
        return self.form.describe()


class Fusion(NamedTuple):
    """A module that has no form, but normalizes in a way that `fuse` can trace."""

    description: str
    children: tuple[tuple[str, type], ...]
    """The name and class of each child."""
    bindings: Bindings
    forward: Callable[..., Any]

    def describe(self) -> str:
        return self.description


def by_xnorm(form: Form) -> Callable[..., Tensor]:
    """Return a function of x, and by keyword of the form's tensors, eps, dtype and perhaps a gate.

    The usual form gets the public function itself, with no Python in between.
    """
    options: dict[str, Any] = {"weight_offset": form.weight_offset} if form.weight_offset else {}
    if form.groups:
        options["num_groups"] = form.groups
    elif form.function in BY_AXES and form.axes != (-1,):
        options["axis"] = form.axes[0] if len(form.axes) == 1 else form.axes
    function: Callable[..., Tensor] = getattr(forward, form.function)
    function = partial(function, **options) if options else function
    function = partial(_gated, function, *form.gate) if form.gate else function
    return partial(_in_groups, function, form.split) if form.split else function


def _gated(
    function: Callable[..., Tensor], side: str, activation: str, x: Tensor, **named: Any
) -> Tensor:
    if "gate" in named:
        named[side] = post.gate(named.pop("gate"), activation)
    return function(x, **named)


def _in_groups(function: Callable[..., Tensor], split: Shape, x: Tensor, **named: Any) -> Tensor:
    for name in ("weight", "bias", "gate"):
        if name in named:
            named[name] = torch.unflatten(named[name], -1, split)
    return function(torch.unflatten(x, -1, split), **named).flatten(-2)
