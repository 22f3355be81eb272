"""`pre` on the functions that add a residual: total = pre(x) + residual."""

import numpy as np
import pytest

from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.libraries import backend_for, every_way_and_jax
from tests.support.samples import laid_out, normal

pytestmark = pytest.mark.thorough


@every_way_and_jax
def test_a_gated_residual(way, rng):
    x, residual = normal(rng, (2, 4, 5, 40))
    gate, scale, shift = normal(rng, (3, 4, 1, 40))
    steps = {"pre": [("multiply", gate)], "post": [("modulate", scale, shift)]}
    check(backend_for(way, 3), "add_layer_norm", x, residual, return_stats=True, **steps)


@backends.on_kernels
@pytest.mark.parametrize("width", [24, 70_001])
def test_in_place_on_a_wider_stream(backend, width, rng):
    """A second pass over a long row must not apply the steps to the total."""
    x, stream = normal(rng, (3, width), "bfloat16"), normal(rng, (3, width))
    options = {"pre": [("tanh",), ("multiply", 3.0)], "out": x, "residual_out": stream}
    check(backend, "add_rms_norm", x, stream, **options)


@backends.on("host", "generic")
def test_y_is_the_norm_of_the_stored_total(backend, dtype, rng):
    x, residual = normal(rng, (2, 6, 33), dtype, mean=50)
    check(backend, "add_layer_norm", x, residual, pre=[("multiply", 0.3)])


@backends.on("host")
def test_columns_with_the_total_over_x(backend, rng):
    x, residual = normal(rng, (2, 3, 12, 40))
    options = {"axis": 1, "pre": [("gate", normal(rng, (12, 1)))], "residual_out": x}
    check(backend, "add_layer_norm", x, laid_out(residual, (2, 0, 1)), **options)


@backends.on("host")
def test_before_a_dynamic_scale(backend, rng):
    x, residual = normal(rng, (2, 3, 64))
    options = {"dtype": "int8", "dynamic_scale": 32}
    y, total, scale = backend.call("add_rms_norm", x, residual, pre=[("multiply", 2)], **options)
    np.testing.assert_array_equal(total, 2 * x + residual)
    assert_same_bits((y, scale), backend.call("rms_norm", total, **options))
