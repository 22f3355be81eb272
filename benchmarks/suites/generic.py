"""The generic path on JAX, against the plain formula used in the same way."""

import itertools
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


WAYS = {"outside jit": (), "jit": ("jit",), "vmap": ("vmap",), "jit of vmap": ("jit", "vmap")}


def runner(passes, way, function, inputs):
    run = partial(passes, jax.vmap(function, (0, None, None)) if "vmap" in way else function)
    run = jax.jit(run) if "jit" in way else run
    return lambda: jax.block_until_ready(run(*inputs))


def check(expected, found):
    for theirs, ours in zip(expected, found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


def run(bench):
    rng = np.random.default_rng(0)
    for rows, width in [(300, 1024)] if bench.small else [(4096, 1024), (512, 768), (8, 768)]:
        shapes = [(rows, width)] * 2 + [width] * 2
        inputs = [jax.numpy.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        for passes, (name, way) in itertools.product((forward, gradient), WAYS.items()):
            ours, theirs = (runner(passes, way, f, inputs) for f in (xnorm.layer_norm, plain))
            case = f"LayerNorm {passes.__name__} float32 {rows}×{width}, {name}"
            yield from bench.compare(case, ours, {"Plain formula": theirs}, check)
