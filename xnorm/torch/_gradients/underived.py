"""A graph's results where no `autograd.Function` holds its derivatives.

A recorded program keeps only the plain operations, and `torch.func.functionalize` takes nothing
else. Their derivatives are wrong, as at a constant slice. So an operator refuses to give any.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import DispatchKeySet, Tensor

from xnorm._core.graph_function import GraphFunction
from xnorm.torch import _internals
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.routes import functionalizing

SCHEMA = "(Tensor y, str name) -> Tensor"


def marked(function: GraphFunction, outputs: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return the outputs of a graph's plain operations, with the refusal if they need one."""
    if not (routes.is_recorded() or functionalizing()):
        return tuple(outputs)
    return tuple([torch.ops.xnorm.underived(y, function.function.name) for y in outputs])


def kernel(y: Tensor, name: str) -> Tensor:
    return y.clone()


def batched(_: Any, dims: tuple[int, None], y: Tensor, name: str) -> tuple[Tensor, int]:
    return torch.ops.xnorm.underived(y, name), dims[0]


def with_autograd(keys: DispatchKeySet, y: Tensor, name: str) -> Tensor:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(
            f"{name}: this call has no derivative in a recorded program, or under "
            "torch.func.functionalize. Differentiate the function itself."
        )

    if routes.any_tangent([y]):
        refuse()
    with _internals.below_autograd():
        below = _internals.keys_after_autograd(keys)
        found: Tensor = torch.ops.xnorm.underived.default.redispatch(below, y, name)
    if routes.wants_gradient([y]):
        # This is `found`, so that a further recording keeps the operator, but leads back to y.
        found = torch.where(y.new_ones((), dtype=torch.bool), found, y)
        found.register_hook(refuse)  # type: ignore[no-untyped-call]
    return found
