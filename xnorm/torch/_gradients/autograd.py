"""The forward functions as a node of PyTorch's graph, with the backward kernels behind it."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core.call import Scalars
from xnorm._core.plan import find
from xnorm._core.request import Request
from xnorm.torch._gradients import derived, dynamic_scale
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
    wiring = wiring_of(request, needs, False)
    if not wiring or (route is routes.generic and not wiring.backward):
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


def _run(wiring: Wiring, request: Any, tensors: Any, scalars: Scalars) -> Sequence[Tensor]:
    """The outputs of a call in the backward pass."""
    if torch.is_grad_enabled():  # Saved statistics have no derivatives, so it measures again.
        named = request.by_name(tensors)
        tensors = request.by_slot({n: t for n, t in named.items() if not n.startswith("saved_")})
    elif not (wiring.route or routes.watched()) and (
        plan := find(TENSORS, request, describe(tensors))
    ):
        return plan.outputs(tensors, scalars)
    if wiring.route:
        return wiring.route(request, tensors, scalars)
    return compute(request, tensors, scalars, routes.indirect(tensors))


def _up_to_total(wiring: Wiring, saved: Any, incoming: Any, scalars: Scalars) -> Tensors:
    """The gradients by slot. If there are steps before an add, x's is that of their result."""
    named = dict(zip(wiring.saved, saved, strict=True))
    arriving = {n: g for n, g in zip(wiring.outputs, incoming, strict=True) if g is not None}
    total = arriving.pop("total", None)
    known: Tensors
    if wiring.backward and arriving.pop("out", None) is not None:
        tensors = wiring.pick_backward((*saved, *incoming, None))
        known = wiring.pick_gradients((*_run(wiring, wiring.backward, tensors, scalars), None))
    else:
        known = [total if name in ("x", "residual") else None for name in wiring.slots]
    if wiring.scaled:
        refused = arriving.pop("out", None), arriving.pop("scale_out", None)
        if (zero := dynamic_scale.refuse(wiring.function, *refused)) is not None:
            zeros = {name: zero.expand_as(tensor) for name, tensor in named.items()}
            known = _added(wiring, known, zeros)
    return _added(wiring, known, _derived(wiring, named, scalars, arriving)) if arriving else known


def _added(wiring: Wiring, known: Tensors, more: Mapping[str, Tensor | None]) -> Tensors:
    """Add gradients by name to those by slot. A total was saved as x."""
    parts = [more.get("x" if name == "residual" else name) for name in wiring.slots]
    return [
        b if a is None else a if b is None else a + b for a, b in zip(known, parts, strict=True)
    ]


def _derived(
    wiring: Wiring, named: dict[str, Tensor], scalars: Scalars, arriving: dict[str, Tensor]
) -> Mapping[str, Tensor | None]:
    """Return the graph's gradients, for no more of the call than the arriving outputs need."""
    request, function = wiring.request, wiring.function
    if function.normalizes and not function.backward:
        has_statistics = not arriving.keys().isdisjoint(function.statistics)
        request = request._replace(dtype=None, return_stats=has_statistics)
        if "out" not in arriving:
            numbers = dict(zip(request.scalars(), scalars, strict=True))
            request = request._replace(
                post=(), dynamic_scale=None, scale_dtype=None, scale_layout=None
            )
            scalars = tuple([numbers[name] for name in request.scalars()])
            named = {n: named[n] for n in named.keys() & {*request.slots()} - {"weight", "bias"}}
    needed = dict.fromkeys(["x" if name == "residual" else name for name in wiring.needed])
    wanted = [name for name in needed if name in named]
    return derived.gradients(request, named, scalars, arriving, wanted) if wanted else {}
