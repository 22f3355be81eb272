"""The functions that are only a definition, in long double and with their error bounds.

Each takes x, the axes and the mask. It gives y and the size that y's error is relative to, and a
function from dy to the same two for dx.
"""

import numpy as np

from tests.support.bounds import TOLERANCE, assert_within, default_dtype
from tests.support.reference import arithmetic


def _sum(v, axis, where):
    return np.sum(v, axis, keepdims=True, where=where)


def _max(v, axis, where):
    return np.max(v, axis, keepdims=True, where=where, initial=-np.inf)


def _logs(x, axis, where):
    """Return log Σ exp(x), x less that, and how far the rounding of x − max can move its exp."""
    top = _max(x, axis, where)
    shifted = np.where(where, x - np.where(top == -np.inf, 0, top), -np.inf)
    log = np.log(_sum(np.exp(shifted), axis, where))
    spread = 1 + np.nan_to_num(abs(shifted), posinf=0) / 32
    return top + log, np.where(log == -np.inf, -np.inf, shifted - log), spread


def softmax(x, axis, where):
    _, logs, spread = _logs(x, axis, where)
    y = np.exp(logs)

    def backward(dy):
        size = y * spread * _max(abs(dy), axis, where)
        return y * (dy - _sum(dy * y, axis, where)), size

    return y, y * spread, backward


def log_softmax(x, axis, where):
    total, y, spread = _logs(x, axis, where)

    def backward(dy):
        dx = np.where(total == -np.inf, 0, dy - np.exp(y) * _sum(dy, axis, where))
        return dx, abs(dy) + np.exp(y) * spread * _sum(abs(dy), axis, where)

    return y, np.maximum(1, abs(y)), backward


def logsumexp(x, axis, where):
    y, logs, spread = _logs(x, axis, where)
    return y, np.maximum(1, abs(y)), lambda dy: (dy * np.exp(logs), abs(dy) * np.exp(logs) * spread)


def l1_normalize(x, axis, where, eps=1e-12):
    total = _sum(abs(x), axis, where)
    gain = np.where(np.maximum(total, eps) == 0, 0, 1 / np.maximum(total, eps))
    y = np.where(where, x * gain, 0)

    def backward(dy):
        along = np.where(total < eps, 0, _sum(dy * y, axis, where))
        return (dy - np.sign(x) * along) * gain, _max(abs(dy), axis, where) * gain

    return y, abs(y), backward


def minmax_scale(x, axis, where, skip_nan=False):
    counted = where & ~np.isnan(x) if skip_nan else where
    low, high = -_max(-x, axis, counted), _max(x, axis, counted)
    gain = np.where(high == low, 0, 1 / (high - low))
    y = np.where(where, (x - low) * gain, 0)

    def backward(dy):
        dx, size = dy, abs(dy)
        for ties, part in ((x == high, y), (x == low, 1 - y)):
            share = np.where(ties, 1 / _sum(ties, axis, counted), 0)
            dx = dx - share * _sum(dy * part, axis, counted)
            size = size + share * _sum(abs(dy), axis, counted)
        return np.where(counted, dx * gain, 0), np.where(counted, size * gain, 0)

    return y, 1, backward


REFERENCES = {f.__name__: f for f in (softmax, log_softmax, logsumexp, l1_normalize, minmax_scale)}


@np.errstate(all="ignore")
def exact(name, x, dy=None, *, axis=-1, where=True, keepdims=False, **options):
    """Return y, or dx if there is a dy, and the size that its error is relative to."""
    x = np.asarray(x).astype(np.longdouble)
    where = np.broadcast_to(where, x.shape)
    y, size, backward = REFERENCES[name](x, axis, where, **options)
    if dy is not None:
        found = backward(dy.astype(np.longdouble).reshape(y.shape))
        return tuple(np.where(where, v, 0) for v in found)
    if name == "logsumexp" and not keepdims:
        return y.squeeze(axis), size.squeeze(axis)
    return y, size


def check_defined(backend, name, x, **options):
    """Hold a function and its backward function to their bounds, and return y and dx."""
    dtype, tolerance = default_dtype(x), TOLERANCE[arithmetic(x.dtype)]
    y = backend.call(name, x, **options)
    wanted, size = exact(name, x, **options)
    assert_within("y", y, wanted, tolerance * size, dtype)
    dy = np.asarray(np.random.default_rng(1).standard_normal(y.shape), dtype)
    dx = backend.call(f"{name}_backward", dy, x, **options)
    wanted, size = exact(name, x, dy, **options)
    # A product with a number below the normal range has only absolute accuracy.
    assert_within("dx", dx, wanted, tolerance * size + np.finfo(arithmetic(x.dtype)).tiny, dtype)
    return y, dx
