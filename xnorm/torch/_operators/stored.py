"""The operators `call` and `kernel`, which programs of stored formats 1 and 2 hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xnorm._core.functions import FUNCTIONS
from xnorm._core.request import Request
from xnorm._graph.steps import Chain
from xnorm.post import _BUILT_IN
from xnorm.torch._tensors.schema import Tensors, spelled

SCHEMA = (
    "(Tensor?[] tensors, str function, int[] axis, int? num_groups, str? dtype, bool extras,"
    ' str steps, float[] scalars, str pre="", str further="", str? operand_grads=None,'
    ' int? scale_block=None, str flags="") -> Tensor[]'
)


def call(
    tensors: Tensors,
    name: str,
    axes: Sequence[int],
    num_groups: int | None,
    dtype: str | None,
    extras: bool,
    post: str,
    scalars: Sequence[float],
    pre: str = "",
    further: str = "",
    operand_grads: str | None = None,
    scale_block: int | None = None,
    flags: str = "",
) -> list[Tensor]:
    function = FUNCTIONS[name]
    request = Request(
        function,
        axis=None if "every_axis" in flags else axes[0] if len(axes) == 1 else tuple(axes),
        num_groups=num_groups,
        dtype=dtype,
        pre=_chain(pre),
        post=_chain(post),
        dynamic_scale=scale_block,
        return_stats=extras and function.normalizes and not function.backward,
        param_grads=extras and function.backward,
        return_operand_grads=operand_grads is not None,
        accumulate="accumulate" in flags,
        skip_nan="skip_nan" in flags,
        keepdims="squeezes" not in flags,
        further=tuple(further.split()),
        strict=False,
    )
    operands = request.operands()
    if operand_grads is not None:
        unwanted = tuple(name for name in operands if name not in operand_grads.split())
        request = request._replace(constants=unwanted)

    # The steps' arrays and numbers came before those that few calls have.
    slots = function.standing_slots + operands + request.further
    named = dict(zip(slots, tensors, strict=True))
    own, of_steps = function.scalars[2:], request.scalars()[len(function.scalars) :]
    numbers = dict(zip((*function.scalars[:2], *of_steps, *own), scalars, strict=False))
    outputs: list[Tensor] = torch.ops.xnorm.norm(
        [named[slot] for slot in request.slots()],
        spelled(request),
        [numbers.get(n, 0.0) if n == "momentum" else numbers[n] for n in request.scalars()],
    )
    return outputs


def _chain(spelled: str) -> Chain:
    """Parse steps such as `add:10`, where 1 stands for an array and 0 for a number."""
    steps = (step.split(":") for step in spelled.split())
    return tuple((_BUILT_IN[name], tuple(kind == "1" for kind in kinds)) for name, kinds in steps)
