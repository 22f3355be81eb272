"""What a public function does when x is a tensor."""

from typing import Any

from torch import is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from xnorm._core.call import Scalars
from xnorm._core.functions import Function, Options
from xnorm._core.interfaces import Arrays
from xnorm._core.plan import find
from xnorm._torch import arguments, autograd, indirect
from xnorm._torch.request import Request
from xnorm._torch.routes import TENSORS, describe, watched


def run(function: Function, options: tuple[Any, ...], values: Arrays, scalars: Scalars) -> Any:
    """The function's result. `values` follows `Function.slots`."""
    if is_dynamo_compiling() or watched():
        return indirect.run(Request(function, Options(*options), scalars), values)
    described = describe(values)
    if described.needs and is_grad_enabled():
        wiring = autograd.direct_wiring(function, options, described.needs)
        plan = wiring and find(TENSORS, function, wiring.saving, described)
        if wiring and plan:
            if plan.written:
                _claim(function, plan.blueprint.given, plan.written, values)
            return wiring.result(autograd.apply_directly(wiring, plan.outputs, scalars, *values))
    elif plan := find(TENSORS, function, options, described):
        if plan.written:
            _claim(function, plan.blueprint.given, plan.written, values)
        return plan.result(plan.run(values, scalars))
    return indirect.run(Request(function, Options(*options), scalars), values)


def _claim(
    function: Function, slots: dict[str, int], written: tuple[str, ...], tensors: Arrays
) -> None:
    """Tell autograd that these tensors change, as an in-place operation would."""
    for name in written:
        arguments.check_writable(function, name, tensors[slots[name]])
    increment_version([tensors[slots[name]] for name in written])
