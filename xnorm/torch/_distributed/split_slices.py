"""Slices that span ranks. Only their summaries are exchanged, and never x."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from xnorm._core import roles
from xnorm._core.call import Call
from xnorm._core.functions import BACKWARD_OF
from xnorm._distributed.stages import Merging
from xnorm.torch._tensors import routes
from xnorm.torch._tensors.library import DEVICES


def serves(call: Call, named: Mapping[str, Tensor]) -> bool:
    """A scale or a rotation needs whole rows, and the stages have only a norm's gradient."""
    if call.recipe.by_rows or routes.transforming() or 0 in call.shape:
        return False
    if call.is_graph:
        return True
    if call.recipe.given:  # Then there is nothing to exchange.
        return not roles.by_slice(call.outputs)
    by_one_call = call.function in BACKWARD_OF and "weights" not in named
    differentiable = by_one_call and not call.request.return_stats
    has_kernels = named["x"].device.type in DEVICES
    return has_kernels and (differentiable or not routes.wants_gradient([*named.values()]))


def among_ranks(local: Tensor, mesh: DeviceMesh, spans: Sequence[bool], how: Placement) -> Tensor:
    """Return the sum or the concatenation along those of the mesh's dimensions that `spans` has."""
    placements = [how if spanned else Replicate() for spanned in spans]
    return DTensor.from_local(local, mesh, placements).full_tensor()


def merged_on(mesh: DeviceMesh, spans: Sequence[bool], merging: Merging, own: Tensor) -> Tensor:
    if merging.is_sum:
        return among_ranks(own, mesh, spans, Partial())
    whole: Tensor = merging(*among_ranks(own[None], mesh, spans, Shard(0)))
    return whole
