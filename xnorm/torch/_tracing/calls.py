"""What a fused function's call must know of PyTorch's state."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xnorm.torch._internals import is_forward_grad_enabled, may_autocast
from xnorm.torch._tensors.routes import functionalizing, is_recorded, watched
from xnorm.torch._tracing.dialect import TensorDialect, tensor_dialect, widened_by_autocast


def current_dialect(like: Tensor) -> TensorDialect:
    device = like.device.type if may_autocast() else None
    is_on = device and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return tensor_dialect(torch.get_default_dtype(), widened_by_autocast(device if is_on else None))


def modes() -> object:
    """Return what a function must leave alone. An `autograd.Function` turns both modes off."""
    return torch.is_grad_enabled(), is_forward_grad_enabled(), may_autocast()


def may_share(a: Tensor, b: Tensor) -> bool:
    try:
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # A wrapper or a sparse tensor has no storage.
        return a is b


def needs_plain_function() -> object:
    """Whether a graph would lose its written derivatives. Those of f's own operations stay."""
    return watched() and (is_recorded() or functionalizing())


def values_of(tensor: Tensor) -> Any:
    """Return a NumPy array, or None if it has no values, or a recorded program would keep them."""
    if is_recorded():
        return None
    tensor = tensor.double() if tensor.is_floating_point() else tensor
    with contextlib.suppress(RuntimeError, TypeError):
        return tensor.numpy(force=True)
    with contextlib.suppress(RuntimeError, TypeError):  # Under torch.func, only this can read it.
        return np.array(tensor.tolist())
    return None


def is_exporting() -> bool:
    """Whether it is for export that Dynamo traces."""
    from xnorm.torch._tensors import compile_time

    return compile_time.is_exporting()  # type: ignore[no-any-return]


def eagerly(call: Callable[..., Any], *arguments: Any) -> Any:
    """Make a call that torch.compile is not to follow. Its graph breaks here."""
    return torch.compiler.disable(call)(*arguments)  # type: ignore[no-untyped-call]
