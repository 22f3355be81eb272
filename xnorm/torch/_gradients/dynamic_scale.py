"""The y and scales of a call with `dynamic_scale`, which have no derivative and must say so."""

from typing import NoReturn

import torch
from torch import Tensor

from xnorm._core import dtypes
from xnorm._core.functions import Function
from xnorm.torch._internals import is_fake
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.schema import Tensors

SCHEMA = "(Tensor[] gradients, str name) -> Tensor"


def refuse(function: Function, *gradients: Tensor | None) -> Tensor | None:
    """Raise if a gradient has arrived. While it is only traced, give a zero that will raise.

    torch.compile traces the backward pass of every result, whether one will run or not. The zero
    keeps the check in the graph.
    """
    arrived = [gradient for gradient in gradients if gradient is not None]
    if not arrived:
        return None
    if not is_fake(arrived[0]):
        _fail(function.name)
    zero: Tensor = torch.ops.xnorm.refuse_gradients(arrived, function.name)
    return zero


def refuse_nonzero(gradients: list[Tensor], name: str) -> Tensor:
    """Raise unless all are zeros, which a compiled backward pass gets for unused results."""
    # Small floats go by their bits: e8m0 has no zero, and float4 no conversion.
    if any((g.view(torch.uint8) if g.itemsize == 1 else g).any() for g in gradients):
        _fail(name)
    return zero_beside(gradients, name)


def zero_beside(gradients: list[Tensor], name: str) -> Tensor:
    return gradients[0].new_zeros((), dtype=torch.float32)


def _fail(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name}: y and its scales have no derivative with dynamic_scale. Detach them, or "
        "quantize the result of a call without dynamic_scale."
    )


def guarded(function: Function, result: Tensor, inputs: Tensors) -> Tensor:
    """Tie a result of the generic path to the inputs, so that its gradient reaches a refusal.

    Forward mode asks for a tangent whether it is used or not, so that one is NaN. An
    `autograd.Function` would say all this more plainly, but cannot run in an operator under vmap.
    """
    if not result.is_floating_point() or dtypes.name_of(result.dtype) == dtypes.PAIRS:
        return result
    corners = [t[(slice(1),) * t.ndim].float().sum() for t in inputs if t is not None]
    tie = torch.stack(corners).sum()
    zero = torch.where(tie > torch.inf, tie, 0.0).sqrt()
    tied = (result.detach().float() - zero).to(result.dtype)

    def on_gradient(gradient: Tensor) -> Tensor | None:
        check = refuse(function, gradient)
        return None if check is None else check.to(gradient.dtype).expand_as(gradient)

    for level in routes.levels(tied):
        if level.requires_grad:
            level.register_hook(on_gradient)  # type: ignore[no-untyped-call]
    return tied
