"""The calls that cannot go straight to a plan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core import memory, process, roles
from xnorm._core.call import complaint
from xnorm._core.interfaces import Arrays
from xnorm._torch import arguments, autograd, routes
from xnorm._torch.request import Request, Tensors


def run(request: Request, values: Arrays) -> Any:
    """Compute the outputs apart, and copy those that the caller has passed tensors for."""
    function, compiling = request.function, torch.compiler.is_compiling()
    if function.backward and values[1] is None:
        raise TypeError(complaint(function, "dy", "be an array", None))
    tensors = arguments.ready(request, values)
    if written := request.written(tensors):
        arguments.check_no_derivative(function, written, tensors)
        memory.check_distinct(function, written)
        if not compiling:
            arguments.check_memory(function, written)

    if compiling or torch._C._is_tracing():
        results = torch.ops.xnorm.call(list(tensors), *request.arguments())
    else:
        results = compute(request, tensors)
    outputs = dict(zip(request.output_names(tensors), results, strict=True))
    for name in outputs if written else ():
        if (holder := roles.holder_of(name)) in written:
            # A recorded call may be replayed under autograd, so a result stays attached.
            value = outputs[name].detach() if holder in roles.RUNNING else outputs[name]
            outputs[name] = written[holder].copy_(value)
    return function.result(request.options, outputs)


def compute(request: Request, tensors: Tensors) -> Sequence[Tensor]:
    """A call's outputs, as new tensors with their derivatives."""
    if any(map(routes.is_dtensor, tensors)):
        sharded = process.imported("xnorm._torch.sharded")  # importing DTensor takes a second
        outputs: Sequence[Tensor] = sharded.compute(request, tensors, compute)
        return outputs
    return autograd.compute(request, tensors, routes.indirect(tensors))
