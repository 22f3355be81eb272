"""Changing a module's class, and changing it back."""

import inspect
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from xnorm.torch._conversion.form import Finding, Fusion
from xnorm.torch._modules import batch_norm, norms

OWN: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: norms.LayerNorm,
    nn.RMSNorm: norms.RMSNorm,
    nn.GroupNorm: norms.GroupNorm,
    nn.BatchNorm1d: batch_norm.BatchNorm1d,
    nn.BatchNorm2d: batch_norm.BatchNorm2d,
    nn.BatchNorm3d: batch_norm.BatchNorm3d,
    nn.SyncBatchNorm: batch_norm._ConvertedSyncBatchNorm,
}

MARK = "_xnorm_conversion"
"""The attribute of a generated subclass that holds its `Conversion`."""


class Conversion(NamedTuple):
    original: type[nn.Module]
    finding: Finding | Fusion | None
    """What the module computes, or None while it is being unpickled."""


def runs_own_forward(module: nn.Module) -> bool:
    """Whether a call would reach the `forward` of a new class.

    Libraries such as accelerate wrap `forward`, and keep the bound method in another attribute.
    """
    if "forward" not in vars(module):
        return True
    innermost = inspect.unwrap(module.forward, stop=inspect.ismethod)
    return any(innermost is vars(module)[name] for name in _bound_forwards(module))


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    held = _bound_forwards(module)
    wrapper: Any = vars(module).get("forward")
    rewrap = "forward" not in held and hasattr(wrapper, "__wrapped__") and runs_own_forward(module)
    object.__setattr__(module, "__class__", kind)
    method = MethodType(kind.forward, module)
    vars(module).update(dict.fromkeys(held, method))
    if rewrap:
        wrapper.__wrapped__ = method


def _bound_forwards(module: nn.Module) -> list[str]:
    """Return the module's attributes that hold its class's `forward` as a bound method."""
    own = (inspect.getattr_static(type(module), "forward"), module)
    methods = {name: v for name, v in vars(module).items() if isinstance(v, MethodType)}
    return [name for name, v in methods.items() if (v.__func__, v.__self__) == own]


def unconverted(kind: type[nn.Module]) -> type[nn.Module]:
    """Return the class that a module of this class would have if it had not been converted."""
    if MARK in vars(kind):
        original: type[nn.Module] = vars(kind)[MARK].original
        return original
    for theirs, ours in OWN.items():
        if kind is ours:
            return theirs
    # FSDP and parametrizations put a class of their own over the one that they find.
    if {"__init__", "forward"}.isdisjoint(vars(kind)):
        bases = tuple(map(unconverted, kind.__bases__))
        if bases != kind.__bases__:
            return type(kind.__name__, bases, dict(vars(kind)))
    return kind
