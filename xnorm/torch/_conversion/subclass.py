"""The subclass that a detected module becomes.

It keeps the class's name, so that initializers and device maps which go by names or by `isinstance`
still find it. Each call that its finding does not cover goes to the inherited `forward`.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import Parameter

from xnorm.torch._conversion.classes import MARK, Conversion, runs_own_forward, set_class
from xnorm.torch._conversion.detection import Known, judge
from xnorm.torch._conversion.form import Finding, Fusion, Signature, by_xnorm
from xnorm.torch._conversion.fused_forward import fused_forward
from xnorm.torch._conversion.memory_order import arranger
from xnorm.torch._internals import may_autocast
from xnorm.torch._modules import compatibility
from xnorm.torch._modules.compatibility import suits_kernels
from xnorm.torch._modules.steps import WithSteps

_NUMBERS = (float, int)


class _Converted(nn.Module):
    """The first base of each generated subclass."""

    def __init_subclass__(cls, **options: Any) -> None:
        # The original class may keep a registry of subclasses, in which a conversion has no place.
        if MARK not in vars(cls):
            super().__init_subclass__(**options)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """Pickle the module by its original class, whose code may differ when it is opened."""
        if MARK not in vars(type(self)):
            return object.__reduce_ex__(self, protocol)
        return _reopen, (getattr(self, MARK).original, _VERDICTS), self.__getstate__()


@functools.cache
def subclass(original: Any, finding: Finding | Fusion | None) -> type[nn.Module]:
    namespace: dict[str, Any] = {
        MARK: Conversion(original, finding),
        "__module__": "xnorm.torch",
        "__doc__": original.__doc__,
    }
    if finding is None:
        namespace["__setstate__"] = _detect_again
    else:
        make: Any = _forward if isinstance(finding, Finding) else fused_forward
        namespace["forward"] = make(original, finding)
        namespace["__deepcopy__"] = getattr(original, "__deepcopy__", _deepcopy)
    if isinstance(finding, Fusion):
        namespace["__prepare_scriptable__"] = WithSteps.__prepare_scriptable__
    return type(original.__name__, (_Converted, original), namespace)


def _forward(original: Any, finding: Finding) -> Callable[..., Any]:
    """Return the subclass's `forward`. It is one function, as a small call would feel more."""
    form, sizes, shapes, _, _, orders, settings, methods, bindings, code = finding
    bound = tuple(bindings.found.values())
    inputs, compute = _binder(code, gated=form.gate is not None), by_xnorm(form)
    results, under_autocast = dict(finding.results), dict(finding.under_autocast)
    arrangers = {rank: arranger(order) for rank, order in orders if order != "input"}
    axis, several = 1 if form.axes == (1,) else -1, len(sizes or ()) > 1
    least = 2 if axis == 1 else len(sizes or [1])
    tensors = [(*names, shape) for names, shape in zip(form.tensors, shapes, strict=True)]
    eps_of, has_statistics = form.eps, form.function == "batch_norm"

    @functools.wraps(code)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x, gate = (args[0], None) if len(args) == 1 and not kwargs else inputs(args, kwargs)
        if not suits_kernels(x) or len(shape := x.shape) < least:
            compatibility.unquantized(self, x)
            return original.forward(self, *args, **kwargs)
        # `getattr` reaches a parameter or a buffer only by way of an exception, which is slow.
        state, named = self.__dict__, {}
        parameters, buffers = state["_parameters"], state["_buffers"]
        for name, kind, value in settings:
            held = state if name in state else parameters if name in parameters else buffers
            now = held[name] if name in held else getattr(self, name, ...)
            if type(now) is not kind or now != value:
                return original.forward(self, *args, **kwargs)
        for name in methods:
            if name in state:
                return original.forward(self, *args, **kwargs)
        for holder, name, value in bound:
            now = getattr(holder, name, None)
            # To torch.compile, a tuple or a float is never the same object twice.
            if now is not value and (type(value) not in (tuple, float) or now != value):
                return original.forward(self, *args, **kwargs)

        spanned = shape[-least:] if several else (shape[axis],)
        signature: Signature = (len(shape), x.dtype, None)
        if gate is not None:
            if not suits_kernels(gate) or gate.shape != shape:
                return original.forward(self, *args, **kwargs)
            named["gate"], signature = gate, (*signature[:2], gate.dtype)
        for role, name, stored in tensors:
            held = parameters if name in parameters else buffers
            tensor = held[name] if name in held else getattr(self, name)
            is_plain = type(tensor) is Parameter or suits_kernels(tensor)
            if not is_plain or tensor.shape != (stored or spanned):
                return original.forward(self, *args, **kwargs)
            named[role] = tensor.squeeze() if stored and stored != sizes else tensor
            signature += (tensor.dtype,)

        dtype = results.get(signature)
        if under_autocast and may_autocast() and torch.is_autocast_enabled(x.device.type):
            dtype = under_autocast.get((x.device.type, *signature), dtype)
        eps = eps_of
        if type(eps_of) is str:
            eps = state[eps_of] if eps_of in state else getattr(self, eps_of)
        if dtype is None or type(eps) not in _NUMBERS or (sizes and spanned != sizes):
            return original.forward(self, *args, **kwargs)
        # xnorm takes given statistics for constants.
        if has_statistics and (named["mean"].requires_grad or named["var"].requires_grad):
            return original.forward(self, *args, **kwargs)
        # x's dtype is the default, which is quicker left unsaid.
        named["eps"], named["dtype"] = eps, None if dtype == signature[1] else dtype
        y = compute(x, **named)
        return arrangers[len(shape)](y) if len(shape) in arrangers else y

    return forward


def _binder(forward: Callable[..., Any], gated: bool) -> Callable[..., tuple[Any, Any]]:
    """Return a function that finds x and the gate among a call's arguments.

    It gives None for both if the call has any other argument, unless that is a default of None.
    """
    declared = list(inspect.signature(forward).parameters.values())[1:]
    positional = [p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD]
    x_name, gate_name = [*positional[: 1 + gated], None, None][:2]
    optional = {p.name for p in declared if p.default is None}

    def inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        named: dict[Any, Any] = {**dict(zip(positional, args, strict=False)), **kwargs}
        if len(named) != len(args) + len(kwargs):
            return None, None
        for name, value in named.items():
            if name not in (optional if value is None else (x_name, gate_name)):
                return None, None
        return named.get(x_name), named.get(gate_name)

    return inputs


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Copy a module with its generated subclass, since the copy runs the same code."""
    twin = memo[id(module)] = object.__new__(type(module))
    state = getattr(module, MARK).original.__getstate__(module)
    twin.__setstate__(copy.deepcopy(state, memo))  # type: ignore[no-untyped-call]
    return twin


class _Verdicts:
    """A marker that unpickles as one dict, in which a pickle's modules share their verdicts."""

    def __reduce__(self) -> Any:
        return dict, ()


_VERDICTS = _Verdicts()


def _reopen(original: Any, known: Known | _Verdicts) -> nn.Module:
    module = object.__new__(subclass(original, None))
    vars(module)[MARK] = known if isinstance(known, dict) else {}
    return module


def _blank(original: Any, *_: object) -> nn.Module:
    """Open a converted module of stored format 2, whose finding is of no use now."""
    return _reopen(original, {})


def _detect_again(module: nn.Module, state: Any) -> None:
    known, original = vars(module).pop(MARK), getattr(module, MARK).original
    object.__setattr__(module, "__class__", original)
    original.__setstate__(module, state)
    if runs_own_forward(module) and (finding := judge(module, known).finding):
        set_class(module, subclass(original, finding))


_reopen.__module__ = "xnorm.torch"
