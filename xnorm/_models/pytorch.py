"""What a module must know of PyTorch: when to leave a call to it, and how its results look."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat as compat
import torch
from torch import Tensor
from torch._C import _get_tracing_state
from torch.nn import functional

from xnorm import post
from xnorm._api.elementwise import elementwise
from xnorm._generic.followed import FollowedMath
from xnorm._math.expressions import Expression, graph
from xnorm._math.steps import Drawn, Step
from xnorm._torch.routes import is_dtensor, takes_operator

_PLAIN = (torch.nn.Parameter, type(None), Tensor)


def suits_kernels(x: Any, weight: Any = None, bias: Any = None) -> bool:
    """Whether xnorm should take these tensors.

    PyTorch's operations serve the rest better than the generic path would, and are what
    `torch.fx`, `torch.jit.trace` and ONNX can record.
    """
    if type(x) is not Tensor and not _is_known_subclass(x):
        return False
    if type(weight) not in _PLAIN and not _is_known_subclass(weight):
        return False
    if type(bias) not in _PLAIN and not _is_known_subclass(bias):
        return False
    has_kernels = x.is_cpu or (x.is_cuda and torch.version.hip is None)
    return has_kernels and x.is_floating_point() and not (x.is_nested or _get_tracing_state())


def weight_and_bias(module: torch.nn.Module) -> tuple[Any, Any]:
    """Without the exception that Python raises on the way to `Module.__getattr__`."""
    try:
        parameters = module._parameters
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return module.weight, module.bias


def _is_known_subclass(x: Any) -> bool:
    """The default ONNX exporter traces with subclasses, so plain tensors need not ask about it."""
    return (takes_operator(x) or is_dtensor(x)) and not torch.onnx.is_in_onnx_export()


@functools.cache
def widens(operation: str, device: str | None) -> bool:
    """Whether autocast runs this operation in float32, which differs between PyTorch's versions."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return device is not None and has_kernel(f"aten::{operation}", f"Autocast{device.upper()}")


_AUTOCAST_TO_FLOAT32 = frozenset(
    (operation, device)
    for operation in ("layer_norm", "rms_norm", "group_norm")
    for device in ("cpu", "cuda")
    if widens(operation, device)
)

is_autocast_enabled = torch._C._is_any_autocast_enabled


def autocast_dtype(operation: str, x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives to the result of PyTorch's operation, if it is not x's."""
    if x.dtype != torch.float16 and x.dtype != torch.bfloat16:
        return None
    device = x.device.type
    widened = (operation, device) in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled(device)
    return torch.float32 if widened else None


def in_standard_order(y: Tensor) -> Tensor:
    """Contiguous or channels last, as PyTorch's results are. Models count on it to call `view`."""
    if y.is_contiguous() or (y.ndim in (4, 5) and y.movedim(1, -1).is_contiguous()):
        return y
    return y.contiguous()


def _channels_last(y: Tensor) -> Tensor:
    if y.ndim == 4:
        return y.contiguous(memory_format=torch.channels_last)
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


ORDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "input": lambda y: y,
    "contiguous": lambda y: y.contiguous(),
    "standard": in_standard_order,
    "channels last": _channels_last,
}
"""From a result in its input's memory order, to one in each order that modules give."""


def _hardsigmoid(v: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * v + beta).clamp(0, 1)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in ("elu", "gelu", "mish", "softplus")},
    **{
        name: getattr(torch, name)
        for name in ("abs", "clip", "exp", "log", "pow", "round", "sigmoid", "sqrt", "square")
    },
    "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v, alpha, beta: v * _hardsigmoid(v, alpha, beta),
    "linear": lambda v, alpha, beta: alpha * v + beta,
    "relu": lambda v, slope: functional.leaky_relu(v, slope) if slope else functional.relu(v),
    "silu": lambda v, beta: functional.silu(v) if beta == 1 else v * torch.sigmoid(beta * v),
    "tanh": torch.tanh,
}
"""PyTorch's own operator for each activation of `xnorm.post`, which is quicker than its formula,
takes nested tensors, and has a name in ONNX.
"""


def after(steps: Sequence[Any], v: Tensor) -> Tensor:
    """The result of a module's steps."""
    for item in steps:
        step = post.ACTIVATIONS[item] if isinstance(item, str) else item
        if isinstance(step, torch.nn.Module):
            v = step(v).type_as(v)
        else:
            v = _applied(step if isinstance(step, Step) else post.function(step), v)
    return v


def _applied(step: Step, v: Tensor) -> Tensor:
    if step.name in ACTIVATIONS:
        return ACTIVATIONS[step.name](v, *step.arguments)
    if step.name == "dropout" and type(step.arguments[-1]) is Drawn:
        return functional.dropout(v, 1 - 1 / step.arguments[1])
    y: Tensor = _evaluated(v, step.expression, step.arguments)
    return y


@torch.fx.wrap
def _evaluated(v: Tensor, expression: Expression, arguments: tuple[Any, ...]) -> Any:
    function = graph(expression)
    if function.is_random or function.rotations:  # These need each element's place.
        return elementwise(v, Step("function", expression, arguments))
    arithmetic = "float64" if v.dtype == torch.float64 else "float32"
    m = FollowedMath(compat.array_namespace(v), arithmetic, v.device)
    at = dict(zip(function.parameters, map(m.value, arguments), strict=True))
    return function.value(m, at, m.value(v)).to(v.dtype)
