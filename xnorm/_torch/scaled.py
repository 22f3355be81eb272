"""The y and scales of a call with `dynamic_scale`, which have no derivative and must say so."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from xnorm._core.functions import Function
from xnorm._torch.request import Tensors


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
    """A compiled backward pass gets zeros for the results that the loss did not reach."""
    if any(gradient.float().any() for gradient in gradients):
        _fail(name)
    return zero_beside(gradients, name)


def zero_beside(gradients: list[Tensor], name: str) -> Tensor:
    return gradients[0].new_zeros((), dtype=torch.float32)


def _fail(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name}: y and its scales have no derivative with dynamic_scale. Detach them, or "
        "quantize the result of a call without dynamic_scale."
    )


def guarded(
    function: Function, y: Tensor, scales: Tensor, inputs: Tensors
) -> tuple[Tensor, Tensor]:
    """The results of the generic path, tied to the inputs by a derivative that raises."""
    given = [tensor for tensor in inputs if tensor is not None]
    tied: tuple[Tensor, Tensor] = _Guard.apply(function, y.detach(), scales.detach(), *given)  # type: ignore[no-untyped-call]
    return tied


class _Guard(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Function, y: Tensor, scales: Tensor, *given: Tensor) -> Any:
        return y.clone(), scales.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function, ctx.shapes = inputs[0], [tensor.shape for tensor in inputs[3:]]
        ctx.results, ctx.device = [(t.shape, t.dtype) for t in output], output[0].device
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        zero = refuse(ctx.function, *incoming)
        return None, None, None, *(None if zero is None else zero.expand(s) for s in ctx.shapes)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """A tangent is asked for whether it is used or not, and the total's must still be had."""
        return tuple(
            torch.full(shape, torch.nan, dtype=dtype, device=ctx.device)
            if dtype.is_floating_point
            else None
            for shape, dtype in ctx.results
        )
