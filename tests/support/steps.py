"""Inputs that cover a step's domain, chains of all steps, and a way to run steps alone."""

import numpy as np

from tests.support.samples import for_backward

inf, nan = np.inf, np.nan

SHAPE = (3, 5, 37)


def sweep(dtype):
    """Every magnitude of normal numbers, densely where the activations bend."""
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.concatenate(
        [
            [0, 100, 1e30, limits.tiny, limits.max, inf, nan],
            np.arange(0, 10, 0.25),
            1 + np.geomspace(limits.eps, 0.1, 50),
            rng.uniform(0, 8, 4000),
            rng.uniform(8, 110, 1000),
            rng.uniform(110, 760, 500),
            2 ** rng.uniform(limits.minexp, limits.maxexp, 2000),
        ]
    )
    return np.concatenate([sizes, -sizes]).astype(dtype)


def value_and_derivative(backend, steps, v):
    """With a variance of 1, the first step receives exactly v."""
    options = {"var": 1, "eps": 0, "post": steps}
    gradients = backend.call("rms_norm_backward", np.ones_like(v), v, **for_backward(options))
    return backend.call("rms_norm", v, **options), gradients.dx


def operand(shape, choices):
    return np.random.default_rng(len(choices)).choice(np.array(choices, np.float32), shape)


# In these orders every step leaves its mark on the result.
CHAINS = {
    "smooth": [
        ("gelu",), ("linear", -2, 1), ("silu", 1.5), ("subtract", operand(37, [0, 1, 2])),
        ("mish",), ("multiply", operand(SHAPE, [-3, 2, 4])), ("gelu_tanh",),
        ("add", operand((5, 1), [1, 2]), 0.25), ("elu", 1.5), ("softplus", 2), ("log",), ("tanh",),
        ("exp",), ("pow", 1.5), ("sqrt",), ("divide", operand((3, 1, 1), [-1, 1, 2])),
        ("sigmoid",), ("square",), ("gate", operand(SHAPE, [-1, 2, 3])),
        ("modulate", operand(37, [-0.5, 1]), operand((3, 1, 1), [0, 1])),
    ],
    "kinked": [
        ("hardswish",), ("relu", 2), ("maximum", operand(37, [-1, -0.5])), ("abs",),
        ("minimum", 1.5), ("hardsigmoid", 1, -0.125), ("clip", 0.0625, 0.875),
        ("where", operand(SHAPE, [0, 1, 1, 1]) > 0, operand(37, [-1, 7])),
    ],
    "logical": [
        ("round",), ("greater", operand(SHAPE, [-1, 0])), ("less", operand(37, [0, 1, 1, 1, 1])),
        ("equal", operand((5, 1), [0, 1])), ("greater_equal", operand(37, [0, 1, 1, 1])),
        ("not_equal", operand(SHAPE, [0, 1, 1])), ("less_equal", operand(37, [0, 0, 0, 0, 0, 1])),
    ],
}  # fmt: skip
