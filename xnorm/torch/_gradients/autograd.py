"""The forward functions as a node of PyTorch's graph, with the backward kernels behind it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core.call import Scalars
from xnorm._core.plan import find
from xnorm._core.request import Request
from xnorm.torch._gradients import dynamic_scale, statistics
from xnorm.torch._gradients.wiring import Wiring, wiring_of
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.routes import TENSORS, describe
from xnorm.torch._tensors.schema import Tensors


def compute(
    request: Request, tensors: Tensors, scalars: Scalars, route: routes.Route, both: bool = False
) -> Sequence[Tensor]:
    """A call's outputs, attached to the graph. If `both`, the backward call takes the route too."""
    if routes.transforming():
        return in_pytorch(request, tensors, scalars)
    if not routes.wants_gradient(tensors):
        return route(request, tensors, scalars)
    needs = tuple(None if tensor is None else tensor.requires_grad for tensor in tensors)
    if not (wiring := wiring_of(request, needs, False)):
        return in_pytorch(request, tensors, scalars)
    if both:
        wiring = copy.copy(wiring)
        wiring.route = route
    tensors = tuple(tensors)
    job = wiring, functools.partial(route, wiring.saving), tuple, tensors, scalars
    outputs: Sequence[Tensor] = _Normalization.apply(job, *wiring.pick_trained(tensors))  # type: ignore[no-untyped-call]
    return outputs


def in_pytorch(request: Request, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
    """A call's outputs from the generic path, whose every step PyTorch differentiates."""
    outputs = routes.generic(request, tensors, scalars, followed=True)
    if request.dynamic_scale is not None:
        for place in (0, -1):
            outputs[place] = dynamic_scale.guarded(request.function, outputs[place], tensors)
    return outputs


class _Normalization(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *_trained: Tensor) -> Any:
        wiring, run, pick_computed, tensors, scalars = job
        computed = pick_computed(run(tensors, scalars))
        ctx.save_for_backward(*wiring.pick_saved(tensors + computed))
        ctx.set_materialize_grads(False)
        ctx.wiring, ctx.scalars = wiring, scalars
        if wiring.before_add:
            ctx.x_dtype = tensors[0].dtype
        outputs = wiring.pick_outputs(computed)
        if wiring.constants:
            ctx.mark_non_differentiable(*(outputs[i] for i in wiring.constants))
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        wiring: Wiring = ctx.wiring
        saved, scalars = ctx.saved_tensors, ctx.scalars
        if wiring.is_plain and incoming[0] is not None:
            tensors = wiring.pick_backward((*saved, *incoming, None))
            return wiring.pick_returned((*_run(wiring, wiring.backward, tensors, scalars), None))
        saved, for_steps = saved[: len(wiring.saved)], saved[len(wiring.saved) :]
        gradients = [*_up_to_total(wiring, saved, incoming, wiring.pick_scalars(scalars))]
        if (steps := wiring.before_add) and (dtotal := gradients[0]) is not None:
            found = _run(wiring, *steps.call(for_steps, dtotal, scalars, ctx.x_dtype))
            for slot, place in steps.places.items():
                gradients[slot] = None if place is None else found[place]
        return None, *wiring.pick_trained(gradients)


apply_directly: Callable[..., Any] = super(torch.autograd.Function, _Normalization).apply
"""`apply` without its Python wrapper, which only looks for torch.func's tensors."""


def _run(wiring: Wiring, request: Request, tensors: Any, scalars: Scalars) -> Sequence[Tensor]:
    """The outputs of a call in the backward pass."""
    if wiring.route:
        return wiring.route(request, tensors, scalars)
    if not (torch.is_grad_enabled() or routes.watched()) and (
        plan := find(TENSORS, request, describe(tensors))
    ):
        return plan.outputs(tensors, scalars)
    return compute(request, tensors, scalars, routes.indirect(tensors))


def _up_to_total(wiring: Wiring, saved: Any, incoming: Any, scalars: Scalars) -> Tensors:
    """The gradients by slot. If there are steps before an add, x's is that of their result."""
    named = dict(zip(wiring.saved, saved, strict=True))
    arriving = {n: g for n, g in zip(wiring.outputs, incoming, strict=True) if g is not None}
    if wiring.function.normalizes:
        if "out" in arriving and not wiring.scaled:
            tensors = wiring.pick_backward((*saved, *incoming, None))
            found = _run(wiring, wiring.backward, tensors, scalars)
            gradients = wiring.pick_gradients((*found, None))
        else:
            gradients = _without_dy(wiring, named, incoming)
        if wiring.statistics or wiring.given_statistics:
            return _with_statistics(wiring, named, arriving, scalars, gradients)
        return gradients  # type: ignore[no-any-return]
    arriving.pop("count_out", None)
    nothing = (None,) * len(wiring.slots)
    if torch.is_grad_enabled() or not arriving:  # The saved statistics have no derivatives.
        return _with_statistics(wiring, named, arriving, scalars, nothing)
    call = statistics.call_for_dx(wiring.request, named, scalars, arriving)
    return *_run(wiring, *call), *nothing[1:]


def _without_dy(wiring: Wiring, named: dict[str, Any], incoming: Tensors) -> Tensors:
    """Only a total can pass anything on, and only to its two terms."""
    total = incoming[1] if wiring.function.adds else None
    found = {name: total for name in wiring.needed if name in ("x", "residual")}
    if (
        wiring.scaled
        and (zero := dynamic_scale.refuse(wiring.function, incoming[0], incoming[-1])) is not None
    ):
        for name in wiring.needed:
            like, known = named.get(name, named["x"]), found.get(name)
            found[name] = zero.expand_as(like) if known is None else known + zero
    return tuple(map(found.get, wiring.slots))


def _with_statistics(
    wiring: Wiring,
    named: dict[str, Any],
    arriving: dict[str, Tensor],
    scalars: Scalars,
    so_far: Tensors,
) -> Tensors:
    """Add what flows into given statistics, and out of returned ones."""
    request = wiring.request._replace(dynamic_scale=None, scale_dtype=None, scale_layout=None)
    if wiring.scaled:
        request = request._replace(dtype=None)
        arriving.pop("out", None)
    gradients = dict(zip(wiring.slots, so_far, strict=True))
    gradients |= _by_autograd(request, named, scalars, arriving, wiring.given_statistics)

    # A total was saved as x.
    measured = {
        n: "x" if n == "residual" else n for n in wiring.needed if n not in wiring.given_statistics
    }
    of_statistics = {name: g for name, g in arriving.items() if name in wiring.statistics}
    found = _by_autograd(
        request, named, scalars, of_statistics, list(dict.fromkeys(measured.values()))
    )
    for name, source in measured.items():
        if (more := found.get(source)) is not None:
            gradients[name] = more if (known := gradients[name]) is None else known + more
    return tuple(gradients.values())


def _by_autograd(
    request: Request,
    saved: dict[str, Any],
    scalars: Scalars,
    incoming: dict[str, Tensor],
    names: list[str],
) -> dict[str, Tensor]:
    """What these outputs pass on to these inputs, found by going through the generic path."""
    if not incoming or not names:
        return {}
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each, since one tensor may fill several slots.
        inputs = {name: saved[name].view_as(saved[name]) for name in names}
        tensors = request.by_slot(saved | inputs)
        results = zip(
            request.outputs(request.by_name(tensors)),
            routes.generic(request, tensors, scalars),
            strict=True,
        )
        outputs = {name: t for name, t in results if name in incoming and t.requires_grad}
    if not outputs:
        return {}
    found = torch.autograd.grad(
        list(outputs.values()),
        list(inputs.values()),
        [incoming[name] for name in outputs],
        create_graph=create_graph,
        allow_unused=True,
    )
    return {name: g for name, g in zip(names, found, strict=True) if g is not None}
