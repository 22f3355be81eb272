"""A call on plain tensors, whose slices continue on the other ranks of a process group.

No rank knows the others' sizes. A forward call gathers the moments, which hold the counts, and a
backward call sums the projections.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core import roles
from xnorm._core.call import Scalars
from xnorm._core.request import Request
from xnorm._distributed.norm_stages import NormStages
from xnorm._distributed.stages import Merging, on_rank
from xnorm._libraries import checked
from xnorm._math.formulas import Moments
from xnorm.torch._gradients import autograd
from xnorm.torch._internals import collective
from xnorm.torch._tensors import arguments, routes
from xnorm.torch._tensors.schema import Tensors, parsed, spelled


def run(request: Request, values: Tensors, scalars: Scalars, group: Any) -> dict[str, Tensor]:
    """The call's outputs by name, as new tensors. A parameter gets this rank's share of its sum."""
    tensors = arguments.ready(request, tuple(values))
    outputs = torch.ops.xnorm.synchronized_norm(
        list(tensors), spelled(request), list(scalars), group.group_name, group.size()
    )
    return dict(zip(request.outputs(request.by_name(tensors)), outputs, strict=True))


def _call(tensors: Tensors, text: str, numbers: Scalars, group: str, ranks: int) -> list[Tensor]:
    request, scalars = parsed(text, numbers)
    if routes.transforming() or routes.any_tangent(tensors):
        _refuse(request, "torch.func's transforms or forward-mode derivatives")
    route = functools.partial(_in_stages, group, ranks, [])
    return list(autograd.compute(request, tensors, scalars, route, both=True))


def _in_stages(
    group: str,
    ranks: int,
    kept: list[Tensor],
    request: Request,
    tensors: Tensors,
    scalars: Scalars,
) -> Sequence[Tensor]:
    """`kept` takes the moments from a forward call to its backward call."""
    own, wait = request.by_name(tensors), collective("wait_tensor")
    # As the call of a stage, since one rank alone may have too few values.
    call = checked(request._replace(stage="apply"), own)
    if call.recipe.backward and routes.wants_gradient(tensors):
        _refuse(request, "second derivatives (create_graph=True)")

    def merged(merging: Merging, summary: Tensor) -> Any:
        if merging.is_sum:
            return wait(collective("all_reduce")(summary, "sum", group))
        return merging(*wait(collective("all_gather_into_tensor")(summary[None], ranks, group)))

    stages = NormStages(call, request, scalars, routes.on_piece).split()
    outputs = on_rank(stages, own, (), merged, kept)
    if call.recipe.backward:
        return [*outputs.values()]
    # Too few values cannot be refused here without waiting for the device, so they move nothing.
    enough = Moments(*kept[0]).count > 1
    return [
        torch.where(enough, output, own[old]) if (old := roles.ROLES[name].updates) else output
        for name, output in outputs.items()
    ]


def _refuse(request: Request, what: str) -> None:
    raise RuntimeError(f"{request.function.name}: statistics across ranks do not support {what}")


# torch.compile records this operator whole, and later its parts: the stages and the collectives.
_OPERATORS: Any = torch.library.Library("xnorm", "FRAGMENT")  # type: ignore[no-untyped-call]
_OPERATORS.define(
    "synchronized_norm(Tensor?[] tensors, str request, float[] scalars, str group, int ranks)"
    " -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_OPERATORS.impl("synchronized_norm", _call, "CompositeImplicitAutograd")
_OPERATORS.impl("synchronized_norm", _call, "FuncTorchBatched")  # for the refusal
