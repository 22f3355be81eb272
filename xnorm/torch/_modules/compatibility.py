"""How a module acts as PyTorch's would: when it defers, how results lie, and unfused steps."""

from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat as compat
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn import functional

from xnorm import post
from xnorm._api.elementwise import elementwise
from xnorm._generic.differentiable import FollowedMath
from xnorm._graph.expressions import Expression, graph, has
from xnorm._graph.steps import Drawn, Step
from xnorm.torch._internals import jit_tracing_state
from xnorm.torch._modules import dropout
from xnorm.torch._tensors.routes import is_dtensor, takes_operator
from xnorm.torch._tracing.dialect import widened_by_autocast

_PLAIN = (torch.nn.Parameter, type(None), Tensor)


def suits_kernels(x: Any, weight: Any = None, bias: Any = None) -> bool:
    """Whether xnorm should take these tensors.

    PyTorch's operations serve the rest better than the generic path would, and are what
    `torch.fx`, `torch.jit.trace`, ONNX and the tools that rewrite an exported graph know.
    """
    if type(x) is not Tensor and not _is_known_subclass(x):
        return False
    if type(weight) not in _PLAIN and not _is_known_subclass(weight):
        return False
    if type(bias) not in _PLAIN and not _is_known_subclass(bias):
        return False
    if is_exporting():
        from xnorm.torch._tensors import compile_time

        if compile_time.is_exporting():
            return False
    has_kernels = x.is_cpu or (x.is_cuda and torch.version.hip is None)
    return has_kernels and x.is_floating_point() and not (x.is_nested or jit_tracing_state())


def unquantized(module: torch.nn.Module, x: Any) -> Any:
    """Return x, unless it comes from a quantized model, whose norms should have been too."""
    if isinstance(x, Tensor) and x.is_quantized:
        raise TypeError(
            f"{type(module).__name__}: got a quantized tensor. torch.ao.quantization knows only "
            "PyTorch's own norms: call xnorm.torch.restore_norms(model) before `prepare`"
        )
    return x


def weight_and_bias(module: torch.nn.Module) -> tuple[Any, Any]:
    """Return both, sooner than by `Module.__getattr__`, which follows an exception."""
    try:
        parameters = module._parameters
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return module.weight, module.bias


def _is_known_subclass(x: Any) -> bool:
    return takes_operator(x) or is_dtensor(x)


_AUTOCAST_TO_FLOAT32 = frozenset(
    (operation, device) for device in ("cpu", "cuda") for operation in widened_by_autocast(device)
)


def autocast_dtype(operation: str, x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast gives PyTorch's operation, or None if that is x's."""
    if x.dtype != torch.float16 and x.dtype != torch.bfloat16:
        return None
    device = x.device.type
    widened = (operation, device) in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled(device)
    return torch.float32 if widened else None


def in_standard_order(y: Tensor) -> Tensor:
    """Return y contiguous or channels last, as PyTorch does. Models count on it for `view`."""
    if y.is_contiguous() or (y.ndim in (4, 5) and y.movedim(1, -1).is_contiguous()):
        return y
    return y.contiguous()


def as_group_norm(y: Tensor) -> Tensor:
    """Return y in the order of PyTorch's GroupNorm, which keeps channels last only on the CPU."""
    return in_standard_order(y) if y.is_cpu else y.contiguous()


ORDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "input": lambda y: y,
    "contiguous": lambda y: y.contiguous(),
    "standard": in_standard_order,
    "group norm": as_group_norm,
    "channels last": lambda y: y.contiguous(memory_format=torch.channels_last),
}
"""The memory orders that modules give, each with the function that puts a result in it."""


def _hardsigmoid(v: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * v + beta).clamp(0, 1)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name, None) or getattr(functional, name)
        for name in (*post.ACTIVATIONS, "clip", "pow")
        if name != "gelu_tanh"
    },
    # PyTorch lacks these, or gives them other arguments.
    "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v, alpha, beta: v * _hardsigmoid(v, alpha, beta),
    "linear": lambda v, alpha, beta: alpha * v + beta,
    "relu": lambda v, slope: functional.leaky_relu(v, slope) if slope else functional.relu(v),
    "silu": lambda v, beta: functional.silu(v) if beta == 1 else v * torch.sigmoid(beta * v),
}
"""PyTorch's own operator for each activation of `xnorm.post`, which is quicker than its formula,
takes nested tensors, and has a name in ONNX.
"""


def is_torch_module(step: Any) -> bool:
    """Whether a step is a module of `torch.nn`, and holds only such."""
    if not isinstance(step, torch.nn.Module):
        return False
    return all(type(one).__module__.startswith("torch.nn.") for one in step.modules())


def apply_steps(steps: Sequence[Any], v: Tensor) -> Tensor:
    """Apply a module's steps to v, in PyTorch's own operations."""
    for item in steps:
        step = post.ACTIVATIONS[item] if isinstance(item, str) else item
        v = step(v).type_as(v) if is_torch_module(step) else _applied(dropout.as_step(step), v)
    return v


def _applied(step: Step, v: Tensor) -> Tensor:
    if step.name in ACTIVATIONS:
        return ACTIVATIONS[step.name](v, *step.arguments)
    if step.name == "dropout" and type(step.arguments[-1]) is Drawn:
        return functional.dropout(v, 1 - 1 / step.arguments[1])

    def mask(p: float, seed: Any) -> Any:
        return functional.dropout(torch.ones_like(v), p) if type(seed) is Drawn else None

    step = dropout.with_factors(step, mask)
    y: Tensor = _evaluated(v, step.expression, step.arguments)
    return y


@torch.fx.wrap
def _evaluated(v: Tensor, expression: Expression, arguments: tuple[Any, ...]) -> Any:
    # torch.compile cannot follow `graph`, and integer or float64 operands must not be rounded.
    needs_call = is_dynamo_compiling() or has(expression, "whole") or has(expression, "wide")
    # Dropout and a rotation need each element's place.
    if needs_call or (function := graph(expression)).is_random or function.rotations:
        return elementwise(v, Step("function", expression, arguments))
    arithmetic = "float64" if v.dtype == torch.float64 else "float32"
    m = FollowedMath(compat.array_namespace(v), arithmetic, v.device)
    at = dict(zip(function.parameters, map(m.value, arguments), strict=True))
    return function.value(m, at, m.value(v)).to(v.dtype)
