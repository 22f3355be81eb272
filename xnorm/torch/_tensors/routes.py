"""The three ways to compute a call: a plan, an operator that hides the plan, the generic path."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, _unpack_dual
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _functorch,
    _is_fwd_grad_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C import _dispatch_tls_is_dispatch_key_excluded as _is_excluded
from torch._C._functorch import is_legacy_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from xnorm import _generic
from xnorm._core.call import Scalars
from xnorm._core.interfaces import Library
from xnorm._core.request import Request
from xnorm._libraries import checked
from xnorm.torch._tensors import library
from xnorm.torch._tensors.schema import Tensors, spelled

Route: TypeAlias = Callable[[Request, Tensors, Scalars], Sequence[Tensor]]
"""Gives a call's outputs as new tensors, and writes to none of the caller's."""

TENSORS, describe = cast(Library, library), library.describe

REGISTRATIONS: list[torch.library.Library] = []
"""What keeps the operators defined. It outlives an interrupted import of `operators`."""

_TRACEABLE = library.ORDINARY | {FakeTensor, FunctionalTensor}


def watched() -> bool:
    """Whether something of PyTorch's is looking on, and must be shown operators."""
    return (
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, and must see every step."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def wants_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def levels(tensor: Tensor) -> list[Tensor]:
    """The tensor as each transform of torch.func sees it, from the innermost to none."""
    found = [tensor]
    while _functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(_functorch.get_unwrapped(found[-1]))
    return found


def any_tangent(tensors: Tensors) -> bool:
    """A compiled graph enters a dual level without telling Python, so only its tensors know."""
    # PyTorch forbids the question below autograd, as where a tracer decomposes an operator.
    if not _is_fwd_grad_enabled() or _is_excluded(DispatchKey.AutogradFunctionality):
        return False
    for t in tensors:
        if type(t) in _TRACEABLE and not t.is_inference() and _unpack_dual(t, 0)[1] is not None:  # type: ignore[union-attr, arg-type]
            return True
    return False


def takes_operator(tensor: Any) -> bool:
    """Whether its type passes an operator on to the kernel. A collective's result waits first."""
    return type(tensor) in _TRACEABLE or type(tensor).__name__ == "AsyncCollectiveTensor"


def is_dtensor(tensor: Any) -> bool:
    return type(tensor).__module__ == "torch.distributed.tensor"


def indirect(tensors: Tensors) -> Route:
    given = [tensor for tensor in tensors if tensor is not None]
    has_kernels = given[0].device.type in library.DEVICES
    # The gradients of `is_grads_batched` are batched without torch.func.
    unusual = any(not takes_operator(t) or is_legacy_batchedtensor(t) for t in given)
    return generic if unusual or transforming() or not has_kernels else opaque


def on_piece(request: Request, named: Mapping[str, Tensor], scalars: Scalars) -> dict[str, Tensor]:
    """A stage on this rank. No kernel runs on an empty x, whose rank must still give statistics."""
    tensors = request.by_slot(named)
    route = indirect(tensors) if named["x"].numel() else generic
    return dict(zip(request.outputs(named), route(request, tensors, scalars), strict=True))


def generic(
    request: Request, tensors: Tensors, scalars: Scalars, followed: bool = False
) -> list[Tensor]:
    """In PyTorch's own operations, which have every derivative and run on every device."""
    named = request.by_name(tensors)
    call, device = checked(request, named), named["x"].device.type
    # A subclass may hide that what it wraps requires grad.
    followed = (
        followed
        or transforming()
        or (
            torch.is_grad_enabled()
            and any(t.requires_grad or type(t) not in _TRACEABLE for t in named.values())
        )
    )
    has_autocast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
        return list(_generic.evaluate(call, named, scalars, followed).values())


def opaque(request: Request, tensors: Tensors, scalars: Scalars) -> list[Tensor]:
    """As one operator, which tracers and dispatch modes can record."""
    arguments = list(tensors), spelled(request), list(scalars)
    with torch._C._AutoDispatchBelowAutograd():  # The caller has seen to the derivatives.
        outputs: list[Tensor] = torch.ops.xnorm.norm_kernel.default(*arguments)
    return outputs
