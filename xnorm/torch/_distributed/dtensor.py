"""DTensors. Every rank computes on its own shard.

Slices that span ranks go through `split_slices`, or else are first brought onto one rank each.
The generic path is no way for them: DTensor would communicate at each of its many steps.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from xnorm._core.call import Call, Scalars, Shape
from xnorm._core.call_graph import function_of
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._core.slicing import Slicing
from xnorm._distributed.norm_stages import NormStages, check_scale_layout, for_pieces
from xnorm._distributed.stages import on_rank
from xnorm._libraries import checked
from xnorm.torch._distributed import graphs, local_tensors, split_slices
from xnorm.torch._gradients import autograd
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.schema import Tensors

_WHOLE, _SUMMED = Replicate(), Partial()


def compute(
    request: Request, tensors: Tensors, scalars: Scalars, kept: list[Tensor] | None = None
) -> Sequence[Tensor]:
    """The outputs of a call that has a DTensor among its arguments. `kept` is `on_rank`'s."""
    named = local_tensors.on_one_mesh(request.function, request.by_name(tensors))
    call = checked(request, named)
    check_scale_layout(call, "a DTensor")
    sharding = _Sharding(call, named["x"], may_span=split_slices.serves(call, named))
    is_local = not (any(sharding.spans) or "index" in call.recipe.arrays)
    if call.is_graph and not (is_local and call.function.reduces_to is None):
        function = function_of(call)
        return graphs.compute(function, [named[name] for name in function.inputs], scalars)
    in_stages = any(sharding.spans) and call.recipe.measures
    if in_stages and routes.wants_gradient(tensors):
        route = functools.partial(compute, kept=[])
        return autograd.compute(request, request.by_slot(named), scalars, route, both=True)
    if groups := request.num_groups:
        groups //= sharding.ranks_along(*sharding.slicing.parameter_axes)
        request = request._replace(num_groups=groups)
    own = {name: sharding.shard(name, tensor) for name, tensor in named.items()}
    if (request := for_pieces(call, request)).within:
        own["first_index"] = torch.full((), sharding.first_index(), device=own["x"].device)
    for name in call.recipe.accumulated:
        if not sharding.is_first_to_share(name, tuple(named[name].shape)):
            own[name] = torch.zeros_like(own[name])  # or each rank would add the buffer
    if in_stages:
        stages = NormStages(call, request, scalars, routes.on_piece).split()
        merged = functools.partial(split_slices.merged_on, sharding.mesh, sharding.spans)
        outputs = on_rank(stages, own, (), merged, [] if kept is None else kept)
    else:
        tensors = request.by_slot(own)
        found = autograd.compute(request, tensors, scalars, routes.indirect(tensors))
        outputs = dict(zip(call.outputs, found, strict=True))
    return [sharding.joined(call, name, outputs[name], named) for name in call.outputs]


class _Sharding:
    """The placements of x while the kernels run, and those that follow for each other array."""

    def __init__(self, call: Call, x: DTensor, may_span: bool) -> None:
        self.x, self.mesh, request = x, x.device_mesh, call.request
        self.slicing = Slicing(request, tuple(x.shape), call.recipe.rotation is not None)
        self.given = [p.dim % x.ndim if type(p) is Shard else None for p in x.placements]
        """For each dimension of the mesh, the axis that it cuts in the caller's x."""
        self.cuts = list(self.given)
        """The same, while the kernels run."""
        free = self._axes_between_slices(request.num_groups)
        self.spanned = self._axes_within_slices() if may_span else []
        # An exchange for another axis leaves each rank its share of x, where a gather would not.
        spare = [axis for axis in free if axis not in self.given]
        for dimension, cut in enumerate(self.given):
            if cut is not None and cut not in free + self.spanned:
                long = [axis for axis in spare if x.shape[axis] >= self.mesh.size(dimension)]
                self.cuts[dimension] = other = max(long, key=x.size, default=None)
                spare = [axis for axis in spare if axis != other]
        self.spans = [cut in self.spanned for cut in self.cuts]
        """For each dimension of the mesh, whether its ranks hold pieces of the same slices."""

    def ranks_along(self, axis: int) -> int:
        return math.prod(
            n for n, cut in zip(self.mesh.shape, self.cuts, strict=True) if cut == axis
        )

    def first_index(self) -> int:
        """Return the index of this rank's first element in x, in C order."""
        index = 0
        for axis, length in enumerate(map(int, self.x.shape)):
            start, _ = local_tensors.own_range(
                self.mesh, [cut == axis for cut in self.cuts], length
            )
            index = index * length + start
        return index

    def _axes_within_slices(self) -> list[int]:
        if self.slicing.function.slices == "axes":
            return list(self.slicing.reduced)
        return [axis for axis in range(self.x.ndim) if axis not in self.slicing.stats_axes]

    def _axes_between_slices(self, num_groups: int | None) -> list[int]:
        slicing = self.slicing
        if slicing.function.slices == "axes":
            return [axis for axis in range(self.x.ndim) if axis not in slicing.reduced]
        (channels,) = slicing.parameter_axes
        if num_groups and (channels not in self.given or num_groups % self.ranks_along(channels)):
            return [0]
        return list(slicing.stats_axes)

    def is_first_to_share(self, name: str, shape: Shape) -> bool:
        placements = self._parts(self._axes(name, shape), shape).gradients
        return not any(
            p.is_partial() and self.mesh.get_local_rank(i) for i, p in enumerate(placements)
        )

    def shard(self, name: str, tensor: DTensor) -> Tensor:
        """What x's shard needs of an input. If ranks share it, its gradient is a partial sum."""
        shape = tuple(tensor.shape)
        local = local_tensors.local(tensor, self._parts(self._axes(name, shape), shape))
        if ROLES[name].span is Span.PARAMETER and not self.slicing.lies_along_axes(shape):
            # With all its axes, it cannot pass for one that lies along the slice.
            return local[(None,) * (self.x.ndim - local.ndim)]
        return local

    def joined(self, call: Call, name: str, local: Tensor, inputs: dict[str, DTensor]) -> Tensor:
        shape = call.outputs[name].shape
        along = self._axes(name, shape)
        parts = self._parts(along, shape)
        if not (any(self.spans) and ROLES[name].span is Span.SLICES):
            parts = parts.of_gradient()
        as_given = parts.values
        if self.cuts != self.given:
            as_given = tuple(
                now if cut == given else Shard(along[given]) if given in along else _WHOLE
                for now, cut, given in zip(parts.values, self.cuts, self.given, strict=True)
            )
        if any(self.spans) and (source := ROLES[name].gradient_of):
            as_given = local_tensors.moved_back(inputs[source].placements, as_given)
        if local.ndim > len(shape):
            local = local[(0,) * (local.ndim - len(shape))]
        return local_tensors.whole(local, parts, self.x if call.lies_as_x(name) else None, as_given)

    def _parts(self, along: dict[int, int], shape: Shape) -> local_tensors.Parts:
        """An input's. An output that ranks share is a partial sum, as an input's gradient is."""
        values = tuple([Shard(along[cut]) if cut in along else _WHOLE for cut in self.cuts])
        gradients = tuple(
            [
                placement if cut is None or cut in along else _SUMMED
                for cut, placement in zip(self.cuts, values, strict=True)
            ]
        )
        return local_tensors.Parts(self.mesh, shape, values, gradients)

    def _axes(self, name: str, shape: Shape) -> dict[int, int]:
        """From each axis of x that the array spans, to the array's own."""
        slicing, span = self.slicing, ROLES[name].span
        axes, full = tuple(range(self.x.ndim)), slicing.x_shape
        if span is Span.SLICES:
            axes, full = slicing.stats_axes, slicing.stats_shape
        elif span is Span.PARAMETER and slicing.lies_along_axes(shape):
            axes, full = slicing.parameter_axes, slicing.parameter_shape
        skipped = len(full) - len(shape)
        along = {axes[skipped + i]: i for i, size in enumerate(shape) if size == full[skipped + i]}
        shared = self.spanned if span is Span.SLICES else []
        return {axis: own for axis, own in along.items() if axis not in shared}
