"""The three ways to compute a call: the kernels, an operator that hides them, the generic path."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from xnorm import _generic, _geometry
from xnorm._torch import buffers
from xnorm._torch.request import SCHEMA, TARGETS, Request, Tensors

Route: TypeAlias = Callable[[Request, Tensors], list[Tensor]]
"""Gives a call's outputs. Only `direct` writes to `out`; the others just take its dtype."""

_ORDINARY = frozenset({type(None), Tensor, torch.nn.Parameter})
_TRACEABLE = _ORDINARY | {FakeTensor, FunctionalTensor}

direct: Route = buffers.launch


def choose(tensors: Tensors) -> Route:
    x, kinds = tensors[0], set(map(type, tensors))
    assert x is not None
    has_kernels = x.is_cpu or (x.is_cuda and torch.version.hip is None)
    if not has_kernels or not kinds <= _TRACEABLE or transforming():
        return generic
    if torch._C._len_torch_dispatch_stack() or not kinds <= _ORDINARY:
        return opaque
    # These are the gradients of `is_grads_batched`.
    if any(map(is_legacy_batchedtensor, [t for t in tensors if t is not None])):
        return generic
    return direct


def transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, and must see every step."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def generic(request: Request, tensors: Tensors) -> list[Tensor]:
    """In PyTorch's own operations, which have every derivative and run on every device."""
    named = request.by_name(tensors)
    call = request.checked(named)
    inputs = {name: tensor for name, tensor in named.items() if name not in TARGETS}
    device = named["x"].device.type
    if not torch.amp.is_autocast_available(device):
        return list(_generic.run(call, request.options, inputs, request.scalars).values())
    with torch.autocast(device, enabled=False):
        return list(_generic.run(call, request.options, inputs, request.scalars).values())


def opaque(request: Request, tensors: Tensors) -> list[Tensor]:
    """As one operator, which tracers and dispatch modes can record."""
    outputs: list[Tensor] = torch.ops.xnorm.kernel(list(tensors), *request.arguments())
    return outputs


def _kernel(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    request = Request.from_arguments(*arguments)
    named = request.by_name(tensors)
    for name, target in request.targets(tensors).items():
        named[name] = _empty_in_order_of(named["x"], target.dtype)
    return direct(request, request.by_slot(named))


def _fake_kernel(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    request = Request.from_arguments(*arguments)
    named = request.by_name(tensors)
    x = named["x"]
    return [
        _empty_in_order_of(x, getattr(torch, dtype))
        if name in TARGETS
        else x.new_empty(shape, dtype=getattr(torch, dtype))
        for name, (shape, dtype) in request.checked(named).outputs.items()
    ]


def _empty_in_order_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    order = _geometry.memory_order(x.shape, x.stride())
    return x.new_empty_strided(x.shape, _geometry.dense_strides(x.shape, 1, order), dtype=dtype)


torch.library.define("xnorm::kernel", SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl("xnorm::kernel", ("cpu", "cuda"), _kernel)
torch.library.register_fake("xnorm::kernel", _fake_kernel)
