"""The gradients that no backward function gives, from the derivative of the call's graph.

They are those of statistics, of weights, and of the backward functions themselves.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xnorm._core import call_graph
from xnorm._core.call import Scalars
from xnorm._core.call_blueprint import checked as checked_layouts
from xnorm._core.graph_function import GraphFunction
from xnorm._core.plan import MOST_BLUEPRINTS
from xnorm._core.request import Request
from xnorm._libraries import checked
from xnorm.torch._gradients import graphs
from xnorm.torch._tensors import library, routes
from xnorm.torch._tensors.schema import Tensors, parsed, spelled

SCHEMA = "(Tensor?[] tensors, str request, float[] scalars, str arriving, str wanted) -> Tensor[]"
"""A call's tensors are followed by the gradients of its `arriving` outputs."""


def gradients(
    request: Request,
    named: Mapping[str, Tensor],
    scalars: Scalars,
    arriving: Mapping[str, Tensor],
    wanted: Sequence[str],
) -> Mapping[str, Tensor | None]:
    """Return what the gradients of these outputs pass on to the wanted inputs."""
    tensors = request.by_slot(named)
    if not routes.watched() and (function := _function(request, library.describe(tensors))):
        inputs, incoming = [named[n] for n in function.inputs], map(arriving.get, function.outputs)
        return graphs.gradients(function, inputs, scalars, [*incoming], tuple(wanted))
    every = [*tensors, *arriving.values()]
    takes_operator = not torch.is_grad_enabled() and routes.indirect(every) is routes.opaque
    if takes_operator and not call_graph.obstacle(checked(request, named)):
        arguments = spelled(request), list(scalars), " ".join(arriving), " ".join(wanted)
        return dict(zip(wanted, torch.ops.xnorm.norm_gradients(every, *arguments), strict=True))
    return _by_autograd(request, named, scalars, arriving, wanted)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _function(request: Request, description: library.Description) -> GraphFunction | None:
    """Return the call's graph, if it has one and the kernels can take its tensors."""
    call = (layouts := library.layouts_of(description)) and checked_layouts(request, layouts)
    if not call or 0 in call.shape or call_graph.obstacle(call):
        return None
    return call_graph.function_of(call)


def kernel(
    tensors: Tensors, text: str, numbers: Sequence[float], arriving: str, wanted: str
) -> list[Tensor]:
    """Compute the operator `norm_gradients`. Its results lie as `fake_kernel` says."""
    request, scalars = parsed(text, numbers)
    count, names = len(request.slots()), wanted.split()
    named, found = request.by_name(tensors[:count]), {}
    if named["x"].numel():
        function = call_graph.function_of(checked(request, named))
        incoming = dict(zip(arriving.split(), tensors[count:], strict=True))
        given = [named[n] for n in function.inputs], scalars, [*map(incoming.get, function.outputs)]
        found = graphs.gradients(function, *given, tuple(names))
    return [_lying_as(named[name], found.get(name)) for name in names]


def fake_kernel(
    tensors: Tensors, text: str, numbers: Sequence[float], arriving: str, wanted: str
) -> list[Tensor]:
    slots = parsed(text, numbers)[0].slots()
    return [torch.empty_like(tensors[slots.index(name)]) for name in wanted.split()]  # type: ignore[arg-type]


def _lying_as(tensor: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros_like(tensor)
    like = torch.empty_like(tensor, device="meta")
    if (gradient.stride(), gradient.dtype) == (like.stride(), like.dtype):
        return gradient
    return gradient.new_empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(gradient)


def _by_autograd(
    request: Request,
    named: Mapping[str, Tensor],
    scalars: Scalars,
    arriving: Mapping[str, Tensor],
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """Find the same by going through the generic path, which takes any call and any tensor."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each, since one tensor may fill several slots.
        inputs = {name: named[name].view_as(named[name]) for name in wanted}
        results = routes.generic(request, request.by_slot({**named, **inputs}), scalars)
    pairs = zip(request.outputs(named), results, strict=True)
    if not (outputs := {name: t for name, t in pairs if name in arriving and t.requires_grad}):
        return {}
    ends = [*outputs.values()], [*inputs.values()], [arriving[name] for name in outputs]
    found = torch.autograd.grad(*ends, create_graph=create_graph, allow_unused=True)
    return dict(zip(wanted, found, strict=True))
