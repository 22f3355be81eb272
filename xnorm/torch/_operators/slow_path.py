"""The calls that cannot go straight to a plan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core import memory, process, roles
from xnorm._core.call import Scalars, complaint
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Request
from xnorm.torch._gradients import autograd
from xnorm.torch._internals import jit_tracing_state
from xnorm.torch._tensors import arguments, routes
from xnorm.torch._tensors.schema import Tensors, spelled


def run(request: Request, values: Arrays, scalars: Scalars) -> Any:
    """Compute the outputs apart, and copy those that the caller has passed tensors for."""
    function, compiling = request.function, torch.compiler.is_compiling()
    if function.backward and values[1] is None:
        raise TypeError(complaint(function, "dy", "be an array", None))
    tensors = arguments.ready(request, values)
    named = request.by_name(tensors)
    if written := {name: named[name] for name in roles.written(named)}:
        arguments.check_no_derivative(function, written, tensors)
        memory.check_distinct(function, written)
        if not compiling:
            arguments.check_memory(function, written)

    if compiling or jit_tracing_state():
        results = torch.ops.xnorm.norm(list(tensors), spelled(request), list(scalars))
    else:
        results = compute(request, tensors, scalars)
    outputs = dict(zip(request.outputs(named), results, strict=True))
    for name in outputs if written else ():
        if (holder := roles.holder_of(name)) in written:
            # A recorded call may be replayed under autograd, so a result stays attached.
            value = outputs[name].detach() if holder in roles.RUNNING else outputs[name]
            outputs[name] = written[holder].copy_(value)
    return request.result(outputs)


def compute(request: Request, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
    """Return a call's outputs, as new tensors with their derivatives."""
    if any(map(routes.is_dtensor, tensors)):
        dtensor = process.imported(
            "xnorm.torch._distributed.dtensor"
        )  # importing DTensor takes a second
        outputs: Sequence[Tensor] = dtensor.compute(request, tensors, scalars)
        return outputs
    return autograd.compute(request, tensors, scalars, routes.indirect(tensors))
