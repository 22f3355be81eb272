"""The norms of `torch.nn.functional`, written out for stand-ins."""

from typing import Any

import torch

from xnorm._graph.array_spellings import reshape


def _standardized(x: Any, dims: Any, eps: Any) -> Any:
    return (x - x.mean(dims, True)) * (x.var(dims, False, True) + eps).rsqrt()


def _last_axes(x: Any, shape: Any) -> range:
    if x.shape[-len(shape) :] != tuple(shape):
        raise ValueError("normalized_shape must be the last sizes of the input")
    return range(-len(shape), 0)


def _result(operator: str, x: Any, y: Any, weight: Any, bias: Any) -> Any:
    """Return y · weight + bias, in the dtype that the operator gives whatever theirs are."""
    y = y if weight is None else y * weight
    return x.trace.apply(f"like[{operator}]", (y if bias is None else y + bias, x))


def _along_channels(x: Any, *tensors: Any) -> list[Any]:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [one if one is None else reshape(x.trace, one, shape) for one in tensors]


def layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    y = _standardized(x, _last_axes(x, normalized_shape), eps)
    return _result("layer_norm", x, y, weight, bias)


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    y = x * ((x * x).mean(_last_axes(x, normalized_shape), True) + eps).rsqrt()
    return _result("rms_norm", x, y, weight, None)


def group_norm(
    x: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    groups = x.unflatten(1, (num_groups, x.shape[1] // num_groups))
    y = _standardized(groups, range(2, x.ndim + 1), eps).reshape(x.shape)
    return _result("group_norm", x, y, *_along_channels(x, weight, bias))


def instance_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    if running_mean is not None or running_var is not None or not use_input_stats:
        x.trace.refuse("running statistics")
    y = _standardized(x, range(2, x.ndim), eps)
    return _result("instance_norm", x, y, *_along_channels(x, weight, bias))


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    if training and (running_mean is not None or running_var is not None):
        x.trace.refuse("running statistics")
    mean, var, weight, bias = _along_channels(x, running_mean, running_var, weight, bias)
    dims = (0, *range(2, x.ndim))
    y = _standardized(x, dims, eps) if training else (x - mean) * (var + eps).rsqrt()
    return _result("batch_norm", x, y, weight, bias)


def normalize(x: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return x / x.norm(p, dim, True).clamp_min(eps)


def _shifted(x: Any, dim: Any, dtype: Any) -> Any:
    if dim is None:
        raise TypeError("dim must be given")
    x = x if dtype is None else x.to(dtype)
    return x - x.amax(dim, True).detach()


def softmax(x: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    powers = (shifted := _shifted(x, dim, dtype)).exp()
    return _result("softmax", shifted, powers / powers.sum(dim, True), None, None)


def log_softmax(x: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    shifted = _shifted(x, dim, dtype)
    y = shifted - shifted.exp().sum(dim, True).log()
    return _result("log_softmax", shifted, y, None, None)


def logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    top = x.amax(dim, True).detach()
    top = top.where(top.isfinite(), 0)
    y = _result("logsumexp", top, (x - top).exp().sum(dim, True).log() + top, None, None)
    return y if keepdim else y.squeeze(dim).clone()


NORMS = (layer_norm, rms_norm, group_norm, instance_norm, batch_norm, normalize)
NORMS += (softmax, log_softmax, logsumexp)  # type: ignore[assignment]
