"""What a public function does when x is a tensor."""

from typing import Any

from torch import is_grad_enabled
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
                arguments.mark_written(function, plan.blueprint.given, plan.written, values)
            job = wiring, plan.run, plan.blueprint.outputs, values, scalars
            return wiring.result(autograd.apply_directly(job, *wiring.pick_trained(values)))
    elif plan := find(TENSORS, request, described):
        if plan.written:
            arguments.mark_written(function, plan.blueprint.given, plan.written, values)
        return plan.result(plan.run(values, scalars))
    return slow_path.run(request, values, scalars)
