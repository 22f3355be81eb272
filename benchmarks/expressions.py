"""Each case in plain array operations: the float64 reference, and the JAX and CuPy peers.

Arrays come and go in their stored shape, with any batch size.
"""

import math

from .cases import GROUPS


def _view(case):
    """The shape to compute in, its reduced axes, and the parameters' shape in it."""
    channels, pixels = case.shape[1], math.prod(case.shape[2:])
    size = channels // GROUPS
    if case.grouped and case.channels_last:
        return (-1, pixels, GROUPS, size), (1, 3), (1, 1, GROUPS, size)
    if case.grouped:
        return (-1, GROUPS, size, pixels), (2, 3), (1, GROUPS, size, 1)
    if pixels > 1:
        return (-1, channels, pixels), (1,), (1, channels, 1)
    return (-1, channels), (1,), (1, channels)


def _widen(case, array, dtype):
    shape, _, parameter_shape = _view(case)
    wide = array.astype(dtype, copy=False)
    return wide.reshape(shape if array.ndim > 1 else parameter_shape)


def statistics(xp, case, x, dtype):
    """Each slice's mean (None if the case does not centre), and the factor that normalizes it."""
    x, axes = _widen(case, x, dtype), _view(case)[1]
    if case.function == "l2_normalize":
        return None, 1 / xp.maximum(xp.sqrt((x * x).sum(axes, keepdims=True)), case.eps)
    mean = x.mean(axes, keepdims=True) if case.centred else None
    if case.centred:
        x = x - mean
    return mean, 1 / xp.sqrt((x * x).mean(axes, keepdims=True) + case.eps)


def _normalized(case, x, stats, dtype):
    x, (mean, factor) = _widen(case, x, dtype), stats
    return (x - mean if case.centred else x) * factor


def _affine(case, xhat, weight, bias, dtype):
    y = xhat if weight is None else xhat * _widen(case, weight, dtype)
    return y if bias is None else y + _widen(case, bias, dtype)


def forward(xp, case, dtype, x, weight=None, bias=None, residual=None):
    if case.adds:
        x = x + residual
    xhat = _normalized(case, x, statistics(xp, case, x, dtype), dtype)
    y = _affine(case, xhat, weight, bias, dtype)
    if case.silu:
        y = y / (1 + xp.exp(-y))
    y = y.astype(x.dtype, copy=False).reshape(x.shape)
    return (y, x) if case.adds else (y,)


def backward(xp, case, dtype, stats, dy, x, weight=None, bias=None):
    _, axes, parameter_shape = _view(case)
    xhat, dy = _normalized(case, x, stats, dtype), _widen(case, dy, dtype)
    if case.silu:
        y = _affine(case, xhat, weight, bias, dtype)
        sigmoid = 1 / (1 + xp.exp(-y))
        dy = dy * sigmoid * (1 + y * (1 - sigmoid))
    g = dy if weight is None else dy * _widen(case, weight, dtype)
    along_xhat = (g * xhat).sum if case.function == "l2_normalize" else (g * xhat).mean
    dx = g - xhat * along_xhat(axes, keepdims=True)
    if case.centred:
        dx = dx - g.mean(axes, keepdims=True)
    results = [(dx * stats[1]).reshape(x.shape)]
    summed = tuple(axis for axis, size in enumerate(parameter_shape) if size == 1)
    if weight is not None:
        results.append((dy * xhat).sum(summed).reshape(-1))
    if bias is not None:
        results.append(dy.sum(summed).reshape(-1))
    return tuple(result.astype(x.dtype, copy=False) for result in results)
