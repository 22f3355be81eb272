"""The calls that cannot go straight to a plan, and the operator that stands for a whole call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xnorm._core import memory, process, roles
from xnorm._core.call import complaint
from xnorm._core.interfaces import Arrays
from xnorm._torch import arguments, autograd, routes
from xnorm._torch.request import SCHEMA, Request, Tensors


def run(request: Request, values: Arrays) -> Any:
    """Compute the outputs apart, and copy those that the caller has passed tensors for."""
    function, compiling = request.function, torch.compiler.is_compiling()
    if function.backward and values[1] is None:
        raise TypeError(complaint(function, "dy", "be an array", None))
    tensors = arguments.ready(request, values)
    if written := request.written(tensors):
        arguments.check_no_gradient(function, written, autograd.wants_gradient(tensors))
        memory.check_distinct(function, written)
        if not compiling:
            arguments.check_memory(function, written)

    if compiling or torch._C._is_tracing():
        results = torch.ops.xnorm.call(list(tensors), *request.arguments())
    else:
        results = _compute(request, tensors)
    outputs = dict(zip(request.output_names(tensors), results, strict=True))
    for name in outputs if written else ():
        if (holder := roles.holder_of(name)) in written:
            outputs[name] = written[holder].copy_(outputs[name].detach())
    return function.result(request.options, outputs)


def _compute(request: Request, tensors: Tensors) -> Sequence[Tensor]:
    if routes.is_dtensor(tensors[0]):
        sharded = process.imported("xnorm._torch.sharded")  # importing DTensor takes a second
        outputs: Sequence[Tensor] | None = sharded.compute(request, tensors, _compute)
        if outputs:
            return outputs
    return autograd.compute(request, tensors, routes.indirect(tensors))


def _call(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    return list(_compute(Request.from_arguments(*arguments), tensors))


torch.library.define("xnorm::call", SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl("xnorm::call", "CompositeImplicitAutograd", _call)
torch.library.impl("xnorm::call", "FuncTorchBatchedDecomposition", _call)
