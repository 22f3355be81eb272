"""A graph in PyTorch's own operations, with derivatives of any order, also under torch.func."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xnorm import _plugins
from xnorm._core.call import Scalars
from xnorm._core.graph_function import GraphFunction
from xnorm._generic import nodes


def computed(
    function: GraphFunction, tensors: Mapping[str, Tensor], numbers: Scalars
) -> tuple[Tensor, ...]:
    job = _Job(function, (*tensors,), numbers)
    apply = _Graph.forward if _plugins.underived.functionalizing() else _Graph.apply
    return tuple(apply(job, *tensors.values()))


@dataclass(frozen=True)
class _Job:
    function: GraphFunction
    names: tuple[str, ...]
    numbers: Scalars


class _Graph(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        device = tensors[0].device.type
        has_autocast = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
            named = dict(zip(job.names, tensors, strict=True))
            found = nodes.computed(job.function, named, job.numbers)
        # A view could not be changed in place.
        return tuple(v.clone() for v in _plugins.underived.marked(job.function, found))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.job, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        job = ctx.job
        arriving = _present(job.function.outputs, gradients)
        wanted = [n for n, needs in zip(job.names, ctx.needs_input_grad[1:], strict=True) if needs]
        found = _derived(ctx, job.function.backward([*arriving], wanted), arriving, wanted)
        return None, *map(found.get, job.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        function, moving = ctx.job.function, _present(ctx.job.names, tangents)
        found = _derived(ctx, function.tangent([*moving]), moving, function.float_outputs)
        return tuple(map(found.get, function.outputs))


def _present(names: Iterable[str], tensors: Iterable[Tensor | None]) -> dict[str, Tensor]:
    return {name: t for name, t in zip(names, tensors, strict=True) if t is not None}


def _derived(
    ctx: Any, derived: GraphFunction, last: Mapping[str, Tensor], names: Iterable[str]
) -> dict[str, Tensor]:
    """Return a derivative's outputs under these names, given its last inputs."""
    if not last:
        return {}
    given = [*ctx.job.names, *[*derived.inputs][-len(last) :]]
    named = dict(zip(given, [*ctx.saved_tensors, *last.values()], strict=True))
    return dict(zip(names, computed(derived, named, ctx.job.numbers), strict=True))
