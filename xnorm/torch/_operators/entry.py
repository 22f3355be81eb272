"""What a public function does when x is a tensor."""

from typing import Any

from torch import is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from xnorm._core.call import Scalars
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import find
from xnorm._core.request import Options, known_request, request_with
from xnorm.torch._gradients import autograd
from xnorm.torch._gradients.wiring import wiring_of
from xnorm.torch._operators import slow_path
from xnorm.torch._tensors import arguments
from xnorm.torch._tensors.routes import TENSORS, describe, watched


def run(function: Function, options: Options, values: Arrays, scalars: Scalars) -> Any:
    """Compute a public function on tensors. `values` follows `Request.slots`."""
    if is_dynamo_compiling() or watched():
        return slow_path.run(request_with(function, options), values, scalars)
    request, described = known_request(function, options), describe(values)
    if described.needs and is_grad_enabled():
        wiring = wiring_of(request, described.needs, True)
        plan = wiring and find(TENSORS, wiring.saving, described)
        if wiring and plan:
            if plan.written:
                _mark_written(function, plan.blueprint.given, plan.written, values)
            job = wiring, plan.run, plan.blueprint.outputs, values, scalars
            return wiring.result(autograd.apply_directly(job, *wiring.pick_trained(values)))
    elif plan := find(TENSORS, request, described):
        if plan.written:
            _mark_written(function, plan.blueprint.given, plan.written, values)
        return plan.result(plan.run(values, scalars))
    return slow_path.run(request, values, scalars)


def _mark_written(
    function: Function, slots: dict[str, int], written: tuple[str, ...], tensors: Arrays
) -> None:
    """Tell autograd that these tensors change, as an in-place operation would."""
    for name in written:
        arguments.check_writable(function, name, tensors[slots[name]])
    increment_version([tensors[slots[name]] for name in written])
