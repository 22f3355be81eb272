"""From a DTensor to this rank's shard and back, with derivatives of any order.

DTensor's own `to_local` and `from_local` can lose terms of a second derivative, and in PyTorch 2.7
all of it. Here each direction is the other's backward pass.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Size, Tensor, autograd, dtype, uint8
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from xnorm._core import geometry
from xnorm._core.call import complaint, label
from xnorm._core.functions import Function

Placements: TypeAlias = tuple[Placement, ...]


class Parts(NamedTuple):
    """How the ranks' tensors make up a whole one, and how their gradients make up its gradient."""

    mesh: DeviceMesh
    shape: tuple[int, ...]
    values: Placements
    gradients: Placements

    def of_gradient(self) -> "Parts":
        return Parts(self.mesh, self.shape, self.gradients, self.values)


def on_one_mesh(function: Function, named: dict[str, Tensor]) -> dict[str, DTensor]:
    """Return the arguments as DTensors. Of plain tensors, only a single number is surely whole."""
    first, mesh = next((n, t.device_mesh) for n, t in named.items() if isinstance(t, DTensor))
    found = {}
    for name, tensor in named.items():
        if tensor.ndim == 0 and not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        if not isinstance(tensor, DTensor):
            need = f"be a DTensor, as {label(function, first)} is"
            raise TypeError(complaint(function, name, need, "a plain tensor or a list"))
        if tensor.device_mesh != mesh:
            need = f"be on {label(function, first)}'s mesh {mesh}"
            raise ValueError(complaint(function, name, need, tensor.device_mesh))
        found[name] = tensor
    return found


def own_range(mesh: DeviceMesh, cuts: Sequence[bool], length: int) -> tuple[int, int]:
    """Return the start and the size of this rank's shard of an axis. Shards are `torch.chunk`'s."""
    start = 0
    for dimension in itertools.compress(range(mesh.ndim), cuts):
        most = -(-length // mesh.size(dimension))
        before = min(most * mesh.get_local_rank(dimension), length)
        start, length = start + before, min(most, length - before)
    return start, length


def local(tensor: DTensor, parts: Parts) -> Tensor:
    if not tensor.requires_grad:
        return _placed(tensor, parts.values).to_local()
    shard: Tensor = _Local.apply(tensor, parts)  # type: ignore[no-untyped-call]
    return shard


def whole(shard: Tensor, parts: Parts, like: Tensor | None, placements: Placements) -> Tensor:
    """Join the ranks' shards into a DTensor, in the memory order of `like`, or else in C's."""
    order = list(range(len(parts.shape)))
    if like is not None and not like.is_contiguous():
        order = geometry.memory_order(parts.shape, like.stride())
    strides = geometry.dense_strides(parts.shape, 1, order)
    if not shard.requires_grad:
        return _joined(shard, parts, strides, placements)
    tensor: Tensor = _Whole.apply(shard, parts, strides, placements)  # type: ignore[no-untyped-call]
    return tensor


def moved_back(given: Placements, found: Placements) -> Placements:
    """Return a gradient's placements: those `given`, but a replica's may stay a partial sum."""
    return tuple(
        Replicate() if own.is_partial() else now if own.is_replicate() and now.is_partial() else own
        for own, now in zip(given, found, strict=True)
    )


def _placed(tensor: DTensor, placements: Placements) -> DTensor:
    if placements == tensor.placements:
        return tensor
    is_summed = any(placement.is_partial() for placement in tensor.placements)
    if tensor.itemsize > 1 or is_summed or not tensor.is_floating_point():
        return tensor.redistribute(placements=placements)
    # Not every backend's collectives know the small floats.
    return _viewed(_viewed(tensor, uint8).redistribute(placements=placements), tensor.dtype)


def _viewed(tensor: DTensor, as_dtype: dtype) -> DTensor:
    shard, mesh = tensor.to_local().view(as_dtype), tensor.device_mesh
    shape, strides = tensor.shape, tensor.stride()
    return DTensor.from_local(shard, mesh, tensor.placements, shape=shape, stride=strides)


def _joined(shard: Tensor, parts: Parts, strides: Any, placements: Placements) -> DTensor:
    mesh, shape, values, _ = parts
    tensor = DTensor.from_local(shard, mesh, values, shape=Size(shape), stride=strides)
    return _placed(tensor, placements)


class _Local(autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, parts: Parts) -> Tensor:
        ctx.parts, ctx.placements = parts, tensor.placements
        ctx.set_materialize_grads(False)
        shard = _placed(tensor, parts.values).to_local()
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return None, None
        parts = ctx.parts.of_gradient()
        return whole(gradient, parts, gradient, moved_back(ctx.placements, parts.values)), None


class _Whole(autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, parts: Parts, strides: Any, placements: Placements) -> Any:
        ctx.parts = parts
        ctx.set_materialize_grads(False)
        return _joined(shard.detach(), parts, strides, placements)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        shard = None if gradient is None else local(gradient, ctx.parts.of_gradient())
        return shard, None, None, None
