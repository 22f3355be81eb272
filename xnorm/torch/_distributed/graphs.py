"""A graph on DTensors. Each dimension of the mesh cuts one label, and only summaries travel."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from xnorm._core.call import Scalars, Shape
from xnorm._core.graph_function import Axes, GraphFunction
from xnorm._distributed.graph_stages import PieceKernel, split_kernels
from xnorm._distributed.stages import Arrays, on_rank
from xnorm._generic.labels import along_axes, along_labels
from xnorm.torch._distributed import local_tensors
from xnorm.torch._distributed.local_tensors import Parts, Placements
from xnorm.torch._distributed.split_slices import among_ranks, merged_on
from xnorm.torch._gradients import graphs
from xnorm.torch._tensors import routes


def compute(
    function: GraphFunction,
    tensors: Sequence[Tensor],
    numbers: Scalars,
    given: Sequence[Placements] = (),
) -> tuple[Tensor, ...]:
    """Return the outputs, with their derivatives. A gradient gets its input's placements."""
    if routes.transforming():
        what = "torch.func's transforms or forward-mode derivatives"
        raise RuntimeError(f"{function.function.name}: on DTensors, it does not support {what}")
    named = dict(zip(function.inputs, tensors, strict=True))
    inputs = local_tensors.on_one_mesh(function.function, named).values()
    return tuple(_Graph.apply(function, numbers, given, *inputs))  # type: ignore[no-untyped-call]


class _Graph(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: GraphFunction, numbers: Scalars, given: Any, *inputs: Any
    ) -> Any:
        trained, constants = graphs.roles_of(function, tuple(ctx.needs_input_grad[3:]))
        ctx.job = function, numbers, trained
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        named = {name: t.detach() for name, t in zip(function.inputs, inputs, strict=True)}
        with routes.without_autocast(inputs[0]):
            outputs = _outputs(function, named, numbers, given)
        ctx.mark_non_differentiable(*[outputs[i] for i in constants])
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        (function, numbers, trained), inputs = ctx.job, ctx.saved_tensors
        arrives = tuple([gradient is not None for gradient in incoming])
        backward, reached = graphs.backward_of(function, arrives, trained)
        found: Sequence[Tensor] = ()
        if backward:
            placements = {n: t.placements for n, t in zip(function.inputs, inputs, strict=True)}
            tensors = *inputs, *itertools.compress(incoming, arrives)
            found = compute(backward, tensors, numbers, [placements[name] for name in reached])
        return None, None, None, *map(dict(zip(reached, found, strict=True)).get, function.inputs)


def _outputs(
    function: GraphFunction,
    inputs: Mapping[str, DTensor],
    numbers: Scalars,
    given: Sequence[Placements],
) -> tuple[Tensor, ...]:
    mesh, cuts = next(iter(inputs.values())).device_mesh, _cuts(function, inputs)
    starts, sizes = [], {}
    for label, size in sorted(function.sizes.items()):
        start, sizes[label] = local_tensors.own_range(mesh, [cut == label for cut in cuts], size)
        starts.append(start)

    def parts(axes: Axes) -> Parts:
        along = {labels[0]: Shard(axis) for axis, labels in enumerate(axes) if labels}
        placements = tuple(
            Replicate() if cut is None else along.get(cut, Replicate()) for cut in cuts
        )
        return Parts(mesh, function.shape(axes), placements, placements)

    values = {}
    for name, (_, axes, _) in function.inputs.items():
        like = local_tensors.local(inputs[name], parts(axes))
        values[name] = along_labels(xp, like, axes, sizes)
    cut, on_piece = frozenset(n for n in cuts if n is not None), functools.partial(_on_piece, like)
    for kernel in split_kernels(function, cut, numbers, on_piece):
        own = {n: values[one.array] for n, one in kernel.operands.items() if one.array in values}
        if kernel.index_strides is not None:
            first = sum(map(operator.mul, starts, kernel.index_strides))
            own["first_index"] = torch.full((), first, device=like.device)
        merged = functools.partial(merged_on, mesh, [label in kernel.over for label in cuts])
        for name, v in on_rank(kernel.stages, own, (*sizes.values(),), merged, []).items():
            array, labels, dtype = kernel.operands[name]
            if name in kernel.summed:
                spans = [label in kernel.domain - labels for label in cuts]
                v = among_ranks(v, mesh, spans, Partial()).to(getattr(torch, dtype))
            values[array] = v

    outputs = []
    for (name, port), wanted in itertools.zip_longest(function.outputs.items(), given):
        found, v = parts(port.axes), along_axes(xp, values[name], port.axes, sizes)
        placements = local_tensors.moved_back(wanted, found.values) if wanted else found.values
        outputs.append(local_tensors.whole(v.contiguous(), found, None, placements))
    return tuple(outputs)


def _cuts(function: GraphFunction, inputs: Mapping[str, DTensor]) -> list[int | None]:
    """Return the label that each dimension of the mesh cuts: that of the largest input it shards.

    A shard is one range of an axis. So where an axis has several labels, only the first can be cut,
    and only evenly. An input that is sharded in another way is gathered.
    """
    every = [
        axis
        for port in (*function.inputs.values(), *function.outputs.values())
        for axis in port.axes
    ]
    mesh, cuts = next(iter(inputs.values())).device_mesh, list[int | None]()

    def can_cut(label: int) -> bool:
        ranks = math.prod(
            n for n, cut in zip(mesh.shape, [*cuts, label], strict=False) if cut == label
        )
        is_even = function.sizes[label] % ranks == 0
        return all(axis[0] == label and is_even for axis in every if label in axis and axis[1:])

    largest_first = sorted(inputs, key=lambda name: -inputs[name].numel())
    for dimension in range(mesh.ndim):
        placed = [(function.inputs[n].axes, inputs[n].placements[dimension]) for n in largest_first]
        labels = [label for axes, p in placed if type(p) is Shard for label in axes[p.dim][:1]]
        cuts.append(next(filter(can_cut, labels), None))
    return cuts


def _on_piece(
    like: Tensor, kernel: PieceKernel, arrays: Arrays, shape: Shape, numbers: Scalars
) -> Sequence[Tensor]:
    # A collective's result has no memory until it is waited for.
    arrays = {n: t.wait() if hasattr(t, "wait") else t for n, t in arrays.items()}
    library = None if routes.watched() else routes.TENSORS
    return kernel.outputs_of(library, like, arrays, shape, numbers)
