"""The operators that tracers record. Exported programs hold `norm`, or its part `norm_kernel`."""

from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from xnorm._core import geometry, roles
from xnorm._core.call import Call
from xnorm._core.plan import find
from xnorm._libraries import checked
from xnorm.torch import _internals
from xnorm.torch._gradients import autograd, derived, dynamic_scale, underived
from xnorm.torch._operators import slow_path, stored
from xnorm.torch._tensors import library, routes
from xnorm.torch._tensors.routes import TENSORS, describe
from xnorm.torch._tensors.schema import SCHEMA, Tensors, parsed

_DEVICE_KEYS = (DispatchKey.CPU, DispatchKey.CUDA)
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
"""The first key of torch.func. Past it, a graph could not apply its autograd function."""


def _call(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    request, scalars = parsed(*arguments)
    if not routes.transforming() and routes.any_tangent(tensors):
        return list(autograd.in_pytorch(request, tensors, scalars))
    return list(slow_path.compute(request, tensors, scalars))


def _with_autograd(name: str, kernel: Any, whole: Any) -> Any:
    """Return an operator's kernel, with derivatives if its graph is replayed above autograd."""

    def run(keys: DispatchKeySet, tensors: Tensors, *arguments: Any) -> Any:
        if routes.wants_gradient(tensors) or routes.transforming() or routes.any_tangent(tensors):
            return whole(tensors, *arguments)
        below = _internals.keys_after_autograd(keys)
        if below.highestPriorityTypeId() in _DEVICE_KEYS:
            return kernel(tensors, *arguments)  # Compiled code is spared a second dispatch.
        with _internals.below_autograd():
            return getattr(torch.ops.xnorm, name).default.redispatch(below, tensors, *arguments)

    return run


def _kernel(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    request, scalars = parsed(*arguments)
    plan = find(TENSORS, request, describe(tuple(tensors)))
    if plan and not plan.written:
        return list(plan.outputs(tuple(tensors), scalars))
    # PyTorch can negate a tensor with a flag, and autograd's zeros may have no memory at all.
    named = {
        name: t.clone() if t.is_neg() or (not t.data_ptr() and t.untyped_storage().nbytes()) else t
        for name, t in request.by_name(tensors).items()
    }
    if written := roles.written(named):
        call = checked(request, named)
        for name in call.outputs:
            if (holder := roles.holder_of(name)) in written:
                new = _new_output(call, name, named["x"])
                is_read = holder != name or name in call.recipe.accumulated
                named[holder] = new.copy_(named[holder]) if is_read else new
    tensors = request.by_slot(named)
    plan = find(TENSORS, request, describe(tensors))
    if plan is None:
        for name, tensor in named.items():
            library.check_storage(request.function, name, tensor)
    assert plan is not None
    return list(plan.outputs(tensors, scalars))


def _fake_kernel(tensors: Tensors, *arguments: Any) -> list[Tensor]:
    request, _ = parsed(*arguments)
    named = request.by_name(tensors)
    call = checked(request, named)
    return [_new_output(call, name, named["x"]) for name in call.outputs]


def _new_output(call: Call, name: str, x: Tensor) -> Tensor:
    """Allocate an output as a plan would. A contiguous x has no symbolic size compared."""
    shape, dtype = call.outputs[name].shape, library.dtype_named(call.outputs[name].dtype)
    if not call.lies_as_x(name) or x.is_contiguous():
        return x.new_empty(shape, dtype=dtype)
    order = geometry.memory_order(x.shape, x.stride())
    return x.new_empty_strided(shape, geometry.dense_strides(shape, 1, order), dtype=dtype)


def _define() -> None:
    # An import that was interrupted is run again, and must first undo what it had defined.
    while routes.REGISTRATIONS:
        _internals.destroy_library(routes.REGISTRATIONS[-1])
        routes.REGISTRATIONS.pop()
    operators: Any = torch.library.Library("xnorm", "FRAGMENT")  # type: ignore[no-untyped-call]
    routes.REGISTRATIONS.append(operators)

    def define_opaque(name: str, schema: str, run: Any, fake: Any) -> None:
        operators.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        for key in _DEVICE_KEYS:
            operators.impl(name, run, key.name)
        torch.library.register_fake(f"xnorm::{name}", fake, lib=operators)

    define_opaque(
        "refuse_gradients",
        dynamic_scale.SCHEMA,
        dynamic_scale.refuse_nonzero,
        dynamic_scale.zero_beside,
    )
    operators.define("underived" + underived.SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    operators.impl("underived", underived.kernel, "CompositeExplicitAutograd")
    operators.impl("underived", underived.with_autograd, "Autograd", with_keyset=True)
    torch.library.register_vmap("xnorm::underived", underived.batched, lib=operators)
    for name, schema, kernel, fake, whole in [
        ("norm_kernel", SCHEMA, _kernel, _fake_kernel, _call),
        ("norm_gradients", derived.SCHEMA, derived.kernel, derived.fake_kernel, derived.kernel),
    ]:
        define_opaque(name, schema, kernel, fake)
        operators.impl(name, _with_autograd(name, kernel, whole), "Autograd", with_keyset=True)
        operators.impl(name, whole, _TRANSFORMS)
    for name, schema, whole in [
        ("norm", SCHEMA, _call),
        ("call", stored.SCHEMA, stored.call),
        ("kernel", stored.SCHEMA, stored.call),
    ]:
        operators.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        operators.impl(name, whole, "CompositeImplicitAutograd")
        operators.impl(name, whole, _TRANSFORMS)


_define()
