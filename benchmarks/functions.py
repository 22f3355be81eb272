"""Ten normalizations, each written once in the array API, for `xnorm.fuse` and for its peers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace


def softmax(x):
    xp = array_namespace(x)
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def l1(x):
    xp = array_namespace(x)
    return x / xp.sum(xp.abs(x), axis=-1, keepdims=True)


def min_max(x):
    xp = array_namespace(x)
    low, high = xp.min(x, axis=0, keepdims=True), xp.max(x, axis=0, keepdims=True)
    return (x - low) / (high - low)


def log_counts(x):
    xp = array_namespace(x)
    return xp.log1p(x * 1e4 / xp.sum(x, axis=-1, keepdims=True))


def bias_norm(x, bias, log_scale):
    xp = array_namespace(x)
    return x * xp.exp(log_scale) / xp.sqrt(xp.mean((x - bias) ** 2, axis=-1, keepdims=True))


def rms(xp, v):
    return v / xp.sqrt(xp.mean(v**2, axis=-1, keepdims=True) + 1e-6)


def poly_norm(x, a, b, c):
    xp = array_namespace(x)
    return a * rms(xp, x**3) + b * rms(xp, x**2) + c * rms(xp, x)


def sandwich(x, stream, inner, outer):
    xp = array_namespace(x)
    total = stream + rms(xp, x) * inner
    return rms(xp, total) * outer, total


def guidance(x, text):
    xp = array_namespace(x)
    of_text, own = (xp.std(v, axis=(1, 2, 3), keepdims=True) for v in (text, x))
    return 0.7 * x * of_text / own + 0.3 * x


def evo_norm(x, weight, v):
    xp = array_namespace(x)
    groups = (x.shape[0], 8, x.shape[1] // 8, *x.shape[2:])
    var = xp.var(xp.reshape(x, groups), axis=(2, 3, 4), keepdims=True)
    gated = weight * x / (1 + xp.exp(-v * x))
    return xp.reshape(xp.reshape(gated, groups) / xp.sqrt(var + 1e-5), x.shape)


def grn(x, weight, bias):
    xp = array_namespace(x)
    length = xp.linalg.vector_norm(x, axis=(1, 2), keepdims=True)
    return x + weight * x * length / (xp.mean(length, axis=-1, keepdims=True) + 1e-6) + bias


def layer_norm(x, weight, bias):
    xp = array_namespace(x)
    mean, var = xp.mean(x, axis=-1, keepdims=True), xp.var(x, axis=-1, keepdims=True)
    return (x - mean) / xp.sqrt(var + 1e-5) * weight + bias


class Function(NamedTuple):
    name: str
    f: Callable
    sample: tuple[int, ...]
    """x's shape, but for the batch."""
    others: tuple[tuple[int, ...] | None, ...] = ()
    """The shapes of the other arguments. None is x's."""
    counts: bool = False
    """Whether x is positive."""

    def arguments(self, rng, batch=None):
        """Return float32 arguments. By default, x has about 16 MiB."""
        shape = (batch or (4 << 20) // math.prod(self.sample), *self.sample)
        x = rng.standard_normal(shape, np.float32)
        others = (
            rng.standard_normal(shape, np.float32) if one is None else rng.uniform(0.5, 1.5, one)
            for one in self.others
        )
        return abs(x) if self.counts else x, *(np.asarray(one, np.float32) for one in others)


FUNCTIONS = [
    Function("softmax", softmax, (1024,)),
    Function("L1", l1, (768,)),
    Function("min-max", min_max, (200,)),
    Function("log counts", log_counts, (2000,), counts=True),
    Function("BiasNorm", bias_norm, (512,), ((512,), ())),
    Function("PolyNorm", poly_norm, (2048,), ((), (), ())),
    Function("sandwich", sandwich, (2304,), (None, (2304,), (2304,))),
    Function("guidance", guidance, (4, 48, 48), (None,)),
    Function("EvoNorm-S0", evo_norm, (64, 14, 14), ((64, 1, 1), (64, 1, 1))),
    Function("GRN", grn, (14, 14, 96), ((96,), (96,))),
]
LAYER_NORM = Function("LayerNorm", layer_norm, (1024,), ((1024,), (1024,)))
