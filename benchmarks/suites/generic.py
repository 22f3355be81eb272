"""The generic path under jax.jit, against the plain formula."""

from functools import partial

import jax
import numpy as np

import xnorm


def plain(x, weight, bias):
    deviation = x - x.mean(-1, keepdims=True)
    var = (deviation * deviation).mean(-1, keepdims=True)
    return deviation * jax.lax.rsqrt(var + 1e-5) * weight + bias


def forward(function, dy, *inputs):
    return [function(*inputs)]


def gradient(function, dy, *inputs):
    return jax.vjp(function, *inputs)[1](dy)


def jitted(way, function, inputs):
    compiled = jax.jit(partial(way, function))
    return lambda: jax.block_until_ready(compiled(*inputs))


def check(expected, found):
    for theirs, ours in zip(expected, found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


def run(bench):
    rng, rows = np.random.default_rng(0), 300 if bench.small else 4096
    shapes = [(rows, 1024)] * 2 + [1024] * 2
    inputs = [jax.numpy.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
    for way in (forward, gradient):
        ours, theirs = (jitted(way, function, inputs) for function in (xnorm.layer_norm, plain))
        case = f"LayerNorm {way.__name__} float32 {rows}×1024"
        yield from bench.compare(case, ours, {"Plain formula": theirs}, check)
