"""The functions of PyTorch that a norm may call, as they act on stand-ins."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from xnorm.torch._conversion import algebra
from xnorm.torch._conversion.symbols import Refusal, Unfit, Value
from xnorm.torch._modules.patches import unpatched


def standardized(x: Any, dims: Any, eps: Any, *, center: bool = True) -> Any:
    x = x - x.mean(dims, True) if center else x
    return x * ((x * x).mean(dims, True) + eps).rsqrt()


def layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    y = standardized(input, _last(input, normalized_shape), eps)
    return _result("layer_norm", input, y, weight, bias).contiguous()


def rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    y = standardized(input, _last(input, normalized_shape), eps, center=False)
    return replace(_result("rms_norm", input, y, weight, None), order="standard")


def group_norm(
    input: Value, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    y = standardized(input.reshape(input.shape[0], num_groups, -1), -1, eps).reshape_as(input)
    y = _result("group_norm", input, y, *_along_channels(input, weight, bias))
    return replace(y, order="group norm")


def instance_norm(
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    if running_mean is not None or running_var is not None or not use_input_stats:
        raise Refusal("its forward keeps running statistics")
    y = standardized(input, range(2, input.ndim), eps)
    return _result("instance_norm", input, y, *_along_channels(input, weight, bias)).contiguous()


def batch_norm(
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    if training:
        raise Refusal("its forward takes statistics over the batch")
    mean, var, weight, bias = _along_channels(input, running_mean, running_var, weight, bias)
    return _result("batch_norm", input, (input - mean) * (var + eps).rsqrt(), weight, bias)


def normalize(input: Value, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return input / input.norm(p, dim, True).clamp_min(eps)


def silu(input: Value, inplace: bool = False) -> Any:
    return input.mul_(input.sigmoid()) if inplace else input * input.sigmoid()


def gelu(input: Value, approximate: str = "none") -> Value:
    name = {"none": "gelu", "tanh": "gelu_tanh"}[approximate]
    return input._new("gelu", algebra.applied(name, input.formula))


def _last(x: Value, shape: Any) -> range:
    if x.shape[-len(shape) :] != tuple(shape):
        raise Unfit("its forward normalizes a shape that its parameters do not have")
    return range(-len(shape), 0)


def _along_channels(x: Value, *tensors: Any) -> list[Any]:
    return [t if t is None else t.reshape(-1, *[1] * (x.ndim - 2)) for t in tensors]


def _result(operation: str, x: Value, y: Any, weight: Any, bias: Any) -> Value:
    """With the dtype that the one operation gives, whatever its parameters have."""
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    if y.axes != x.axes:
        raise Unfit("its forward broadcasts unlike axes against each other")
    return x._new(operation, y.formula)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": silu,
    "sigmoid": Value.sigmoid,
    "gelu": gelu,
    "gelu_tanh": lambda v: gelu(v, "tanh"),
}
"""Those of a gate, by their names in `xnorm.post`."""

_METHODS = (
    "add", "addcmul", "clamp", "clamp_min", "div", "flatten", "mean", "movedim", "mul", "norm",
    "permute", "pow", "reciprocal", "reshape", "rsqrt", "sigmoid", "sqrt", "square", "squeeze",
    "sub", "sum", "transpose", "unflatten", "unsqueeze", "var",
)  # fmt: skip
_FUNCTIONS = (layer_norm, rms_norm, group_norm, instance_norm, batch_norm, normalize, silu, gelu)

_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): getattr(Value, name) for name in _METHODS},
    **{getattr(functional, function.__name__): function for function in _FUNCTIONS},
    torch.layer_norm: layer_norm,
    torch.rms_norm: rms_norm,
    torch.group_norm: group_norm,
    functional.sigmoid: Value.sigmoid,
    torch.jit.is_scripting: lambda: False,  # type: ignore[attr-defined]
    torch.finfo: torch.finfo,
    torch.promote_types: torch.promote_types,
}
STAND_INS = {theirs: ours for theirs, ours in _STAND_INS.items() if unpatched(theirs) is theirs}
