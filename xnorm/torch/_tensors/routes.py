"""The three ways to compute a call: a plan, an operator that hides the plan, the generic path."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import DispatchKey, Tensor
from torch.overrides import has_torch_function_unary

from xnorm import _generic
from xnorm._core.call import Scalars
from xnorm._core.interfaces import Library
from xnorm._core.request import Request
from xnorm._libraries import checked
from xnorm.torch import _internals
from xnorm.torch._internals import (
    count_dispatch_modes,
    dual_level,
    jit_tracing_state,
    transforms_are_active,
)
from xnorm.torch._tensors import library
from xnorm.torch._tensors.schema import Tensors, spelled

Route: TypeAlias = Callable[[Request, Tensors, Scalars], Sequence[Tensor]]
"""A function that gives a call's outputs as new tensors, and writes to none of the caller's."""

TENSORS, describe = cast(Library, library), library.describe

REGISTRATIONS: list[torch.library.Library] = []
"""The libraries that keep the operators defined. They outlive an interrupted `definitions`."""

_TRACEABLE = library.ORDINARY | _internals.TRACED_TYPES


def watched() -> object:
    """Whether something of PyTorch's is looking on, and must be shown operators."""
    return (
        transforms_are_active()
        or dual_level() >= 0
        or count_dispatch_modes()
        or jit_tracing_state()
        # A recorder that comes before dispatch shows only as a mode of torch functions.
        or (has_torch_function_unary(None) and has_proxies())
    )


def has_proxies() -> bool:
    """Whether `make_fx`, which export also uses, is at work."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def is_recorded() -> object:
    """Whether export, `make_fx` or `jit.trace` is recording a program."""
    return watched() and (jit_tracing_state() or has_proxies())


def functionalizing() -> bool:
    """Whether `torch.func.functionalize` is at work, which takes no `autograd.Function`."""
    return any(one.key().name == "Functionalize" for one in _internals.active_transforms() or ())


def transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, and must see every step."""
    return transforms_are_active() or dual_level() >= 0


def wants_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def levels(tensor: Tensor) -> list[Tensor]:
    """Return the tensor as each transform of torch.func sees it, from the innermost to none."""
    found = [tensor]
    while (inner := torch.func.debug_unwrap(found[-1], recurse=False)) is not found[-1]:
        found.append(inner)
    return found


def any_tangent(tensors: Tensors) -> bool:
    """Whether a tensor has a tangent. A compiled graph enters a dual level unknown to Python."""
    # PyTorch forbids the question below autograd, as where a tracer decomposes an operator.
    is_below = _internals.is_key_excluded(DispatchKey.AutogradFunctionality)
    if is_below or not _internals.is_forward_grad_enabled():
        return False
    for t in tensors:
        can_have_one = t is not None and type(t) in _TRACEABLE and not t.is_inference()
        if can_have_one and _internals.unpack_dual(t, 0)[1] is not None:
            return True
    return False


def takes_operator(tensor: Any) -> bool:
    """Whether the tensor's type passes an operator on to the kernel."""
    return type(tensor) in _TRACEABLE or type(tensor).__name__ == _internals.COLLECTIVE_RESULT


def is_dtensor(tensor: Any) -> bool:
    return type(tensor).__module__ == "torch.distributed.tensor"


def indirect(tensors: Tensors) -> Route:
    given = [tensor for tensor in tensors if tensor is not None]
    has_kernels = given[0].device.type in library.DEVICES
    # The gradients of `is_grads_batched` are batched without torch.func, and have no storage.
    unusual = not all(takes_operator(t) and library.has_storage(t) for t in given)
    return generic if unusual or transforming() or not has_kernels else opaque


def on_piece(request: Request, named: Mapping[str, Tensor], scalars: Scalars) -> dict[str, Tensor]:
    """Run a stage on this rank. An empty x must still give statistics, which no kernel does."""
    tensors = request.by_slot(named)
    route = indirect(tensors) if named["x"].numel() else generic
    return dict(zip(request.outputs(named), route(request, tensors, scalars), strict=True))


def generic(
    request: Request, tensors: Tensors, scalars: Scalars, followed: bool = False
) -> list[Tensor]:
    """Compute a call in PyTorch's own operations, which have every derivative and device."""
    named = request.by_name(tensors)
    call, followed = checked(request, named), followed or is_followed(named.values())
    with without_autocast(named["x"]):
        return list(_generic.evaluate(call, named, scalars, followed).values())


def is_followed(tensors: Iterable[Tensor]) -> bool:
    """Whether a derivative may be taken. A subclass may hide that what it wraps requires grad."""
    return transforming() or (
        torch.is_grad_enabled()
        and any(t.requires_grad or type(t) not in _TRACEABLE for t in tensors)
    )


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_known = torch.amp.is_autocast_available(device := x.device.type)
    return torch.autocast(device, enabled=False) if is_known else contextlib.nullcontext()


def opaque(request: Request, tensors: Tensors, scalars: Scalars) -> list[Tensor]:
    """Compute a call as one operator, which tracers and dispatch modes can record."""
    arguments = list(tensors), spelled(request), list(scalars)
    with _internals.below_autograd():  # The caller has seen to the derivatives.
        outputs: list[Tensor] = torch.ops.xnorm.norm_kernel.default(*arguments)
    return outputs
