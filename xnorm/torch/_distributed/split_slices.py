"""Slices that span ranks. Only their moments and projections are exchanged, and never x."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from xnorm._core import roles
from xnorm._core.call import Call
from xnorm._core.functions import BACKWARD_OF
from xnorm._distributed.stages import Arrays, Stages
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.library import DEVICES


def serves(call: Call, named: Mapping[str, Tensor]) -> bool:
    """A scale or a rotation needs whole rows, and the stages have only a norm's gradient."""
    if call.recipe.by_rows or routes.transforming() or 0 in call.shape:
        return False
    if call.recipe.given:  # Then there is nothing to exchange.
        return not roles.by_slice(call.outputs)
    by_one_call = call.function in BACKWARD_OF and "weights" not in named
    differentiable = by_one_call and not call.request.return_stats
    has_kernels = named["x"].device.type in DEVICES
    return has_kernels and (differentiable or not routes.wants_gradient([*named.values()]))


def outputs(
    stages: Stages, own: Arrays, mesh: DeviceMesh, spans: list[bool], kept: dict[str, Tensor]
) -> Arrays:
    """This rank's. `kept` takes the moments from a forward call to its backward call."""

    def among_ranks(local: Tensor, how: Placement) -> Tensor:
        placements = [how if spanned else Replicate() for spanned in spans]
        return DTensor.from_local(local, mesh, placements).full_tensor()

    measured = {}
    if not kept:
        measured = stages.measure(own)
        kept["moments"] = stages.merge(*among_ranks(measured["moments"][None], Shard(0)))
    if stages.recipe.backward:
        projection = among_ranks(stages.project(own, kept["moments"]), Partial())
        return stages.apply(own, kept["moments"], projection)
    x = measured.get("total", own["x"])
    return measured | stages.apply({**own, "x": x}, kept["moments"])
