"""A graph function on tensors. Its backward pass is another one, so any order runs on kernels."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from xnorm import _plugins
from xnorm._core import memory
from xnorm._core.call import Scalars
from xnorm._core.graph_function import GraphFunction
from xnorm._core.graph_plan import find
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._generic import graphs
from xnorm._graph.nodes import OFFSETS, ORDER, needed
from xnorm.torch._gradients import underived
from xnorm.torch._tensors import arguments, routes
from xnorm.torch._tensors.routes import TENSORS, describe, watched
from xnorm.torch._tensors.schema import Tensors


def run(
    function: GraphFunction, tensors: Sequence[Tensor], numbers: Scalars, buffers: Tensors
) -> tuple[Tensor, ...]:
    """Compute a fused function. `buffers` has the caller's tensor, or None, for each output."""
    for buffer in buffers:
        if buffer is not None:
            return _write(function, (*tensors, *buffers), numbers)
    return compute(function, tuple(tensors), numbers)


def check_for_groups(function: GraphFunction, tensors: Tensors) -> None:
    if any(map(routes.is_dtensor, tensors)):
        need = "by does not take a DTensor: pass its to_local() or its full_tensor()"
        raise TypeError(f"{function.function.name}: {need}")


def compute(
    function: GraphFunction, tensors: tuple[Tensor, ...], numbers: Scalars
) -> tuple[Tensor, ...]:
    """Return the outputs, as new tensors with their derivatives."""
    given = tensors + (None,) * len(function.outputs)
    if watched() or not (plan := find(TENSORS, function, described := describe(given))):
        return _in_pytorch(function, tensors, numbers)
    if described.needs and is_grad_enabled():
        trained = [tensor for tensor in tensors if tensor.requires_grad]
        return _apply((function, described.needs, plan, given, numbers), *trained)
    return plan.outputs(given, numbers + function.schedule.counts)


def gradients(
    function: GraphFunction,
    tensors: Sequence[Tensor],
    numbers: Scalars,
    incoming: Tensors,
    wanted: tuple[str, ...],
) -> dict[str, Tensor]:
    """From each output's gradient or None, return those of the wanted inputs that they reach."""
    arrives = tuple([gradient is not None for gradient in incoming])
    backward, reached = backward_of(function, arrives, wanted)
    arriving = [gradient for gradient in incoming if gradient is not None]
    found = compute(backward, (*tensors, *arriving), numbers) if backward else ()
    return dict(zip(reached, found, strict=True))


def kept_tensors(
    arrays: Sequence[Any], like: Tensor, kept: dict[Any, tuple[Tensor, ...]]
) -> tuple[Tensor, ...]:
    """Return NumPy's arrays on a tensor's device. `kept` has them from earlier calls."""
    if watched():  # What is made now may belong to a mode or a transform.
        return tuple([torch.tensor(array, device=like.device) for array in arrays])
    if like.device not in kept:
        with torch.inference_mode(False):  # A later call may save them for its backward pass.
            kept[like.device] = tuple([torch.from_numpy(one).to(like.device) for one in arrays])
    return kept[like.device]


class _Graph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *_trained: Tensor) -> Any:
        function, needs, plan, given, numbers = job
        outputs = plan.outputs(given, numbers + function.schedule.counts)
        trained, constants = roles_of(function, needs)
        # Kernels trust the groups' indices, so no hook on saved tensors may change those.
        indices = {
            i: given[i] for i, name in enumerate(function.inputs) if name in (OFFSETS, ORDER)
        }
        ctx.job = function, trained, numbers, indices
        ctx.save_for_backward(
            *[None if i in indices else given[i] for i in range(len(function.inputs))]
        )
        ctx.set_materialize_grads(False)
        if constants:
            ctx.mark_non_differentiable(*[outputs[i] for i in constants])
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        function, trained, numbers, indices = ctx.job
        tensors = [indices.get(i, saved) for i, saved in enumerate(ctx.saved_tensors)]
        found = gradients(function, tensors, numbers, incoming, trained)
        return None, *map(found.get, trained)


_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _Graph).apply


def _sources(function: GraphFunction, output: str) -> set[str]:
    """Return the inputs that an output's gradient can reach."""
    nodes = needed([function.outputs[output].node], lambda node: node.note == "held")
    return {node.note for node in nodes if node.operation == "input"}


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def roles_of(
    function: GraphFunction, needs: tuple[bool | None, ...]
) -> tuple[tuple[str, ...], list[int]]:
    """Return the inputs that require grad, and the places of the outputs that depend on none."""
    trained = tuple(itertools.compress(function.inputs, needs))
    sources = [_sources(function, name) for name in function.outputs]
    return trained, [place for place, own in enumerate(sources) if own.isdisjoint(trained)]


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def backward_of(
    function: GraphFunction, arrives: tuple[bool, ...], wanted: tuple[str, ...]
) -> tuple[GraphFunction | None, list[str]]:
    """Return the derivative, and the wanted inputs whose gradients it gives."""
    arriving = [*itertools.compress(function.outputs, arrives)]
    sources = set[str]().union(*[_sources(function, name) for name in arriving])
    reached = [name for name in wanted if name in sources]
    return function.backward(arriving, reached) if reached else None, reached


def _in_pytorch(
    function: GraphFunction, tensors: Sequence[Tensor], numbers: Scalars
) -> tuple[Tensor, ...]:
    """Compute the outputs in PyTorch's own operations, which have every derivative and device."""
    arguments.check_dense(function.function, dict(zip(function.inputs, tensors, strict=True)))
    if any(map(routes.is_dtensor, tensors)):
        return tuple(_plugins.dtensor_graphs.compute(function, tensors, numbers))
    followed = routes.is_followed(tensors)
    with routes.without_autocast(tensors[0]):
        found = graphs.evaluate(function, tensors, numbers, followed)
    return found if followed else underived.marked(function, found)


def _write(function: GraphFunction, given: tuple[Any, ...], numbers: Scalars) -> tuple[Tensor, ...]:
    tensors, buffers = given[: len(function.inputs)], given[len(function.inputs) :]
    written = {n: t for n, t in zip(function.outputs, buffers, strict=True) if t is not None}
    arguments.check_no_derivative(function.function, written, given)
    if not watched() and (plan := find(TENSORS, function, describe(given))):
        arguments.mark_written(function.function, plan.blueprint.given, plan.written, given)
        return plan.outputs(given, numbers + function.schedule.counts)
    named = dict(zip(function.inputs, tensors, strict=True))
    arguments.check_dense(function.function, named | written)
    memory.check_distinct(function.function, written)
    arguments.check_memory(function.function, written)
    # An output of the generic path may be a view of an input, which an earlier buffer may be.
    outputs = [output.clone() for output in compute(function, tensors, numbers)]
    return tuple([y if t is None else t.copy_(y) for y, t in zip(outputs, buffers, strict=True)])
