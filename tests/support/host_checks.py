"""Checks that run both against protected pages and as other CPUs would."""

import numpy as np

from tests.support import reference
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within, check
from tests.support.reference_post import dropped
from tests.support.samples import normal


def check_rotation(backend, x, dy, steps):
    """A result has the errors of two values, each times its table's entry."""
    ((_, cos, sin, keywords),) = steps
    tolerance = 2 * TOLERANCE["float32"] * abs(np.array([cos, sin])).max()
    forward = reference.Forward("rms_norm", x, post=steps)
    size = np.maximum(1, abs(forward.xhat).max(-1, keepdims=True))
    y = backend.call("rms_norm", x, post=steps)
    assert_within("y", y, forward.y, tolerance * size, x.dtype.name)
    dx = backend.call("rms_norm_backward", dy, x, post=steps).dx
    size = size * forward.rstd * abs(dy.astype(float)).max(-1, keepdims=True)
    turned_back = reference.Elementwise(dy, [("rotate", cos, -sin, keywords)]).y
    exact = reference.Backward(reference.Forward("rms_norm", x), turned_back).dx
    assert_within("dx", dx, exact, tolerance * size, x.dtype.name)


def check_dropout(backend, x, other):
    """The seed is an array, which a kernel reads as an integer."""
    y = backend.call("elementwise", x, steps=[("dropout", 0.3, np.array(7))])
    np.testing.assert_array_equal(y == 0, dropped(x.shape, 0.3, 7, 0))
    steps = [("dropout", 0.3, 7)]
    check(backend, "add_layer_norm", x, other, pre=steps)
    check(backend, "layer_norm_backward", other, x, x[0], post=steps)


def check_transposed(backend, rng, dtype):
    """Copy to and from Fortran's order, with each size of block, and an overlapping last one."""
    for shape in [(3, 9), (5, 8), (8, 7), (13, 17), (67, 41), (99, 16), (3, 11, 19)]:
        x = normal(rng, shape, mean=60, std=10).astype(dtype)
        zeros, flipped = np.zeros(shape, dtype), np.asfortranarray(x)
        y = backend.call("elementwise", zeros, steps=[("add", flipped)], out=np.zeros_like(flipped))
        assert_same_bits(y, x)


def check_spaced(backend, rng, dtype):
    """Read every second, third and fourth element, up to the very last."""
    for spacing in (2, 3, 4):
        for length in (7, 8, 32, 33, 77):
            x = normal(rng, spacing * (length - 1) + 1, mean=60, std=10).astype(dtype)[::spacing]
            assert_same_bits(backend.call("elementwise", x, steps=None, dtype=dtype), x)
