"""float8, and dynamic scales."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.backends import FLOAT8
from tests.support.bounds import check
from tests.support.float8 import LARGEST, assert_same_numbers, check_scaled, float8, roundings
from tests.support.libraries import Tensors
from tests.support.samples import GEOMETRIES, each, laid_out, normal


class CudaWithOut(backends.Cuda):
    """CuPy allocates no float8 array, but holds one in memory that it is given."""

    def call(self, function, x, *args, **options):
        if options.get("dtype") in FLOAT8:
            options["out"] = np.full(x.shape, np.nan, options.pop("dtype"))
        return super().call(function, x, *args, **options)


@pytest.fixture(
    params=["host", "cuda", "generic", pytest.param("cuda_tensors", marks=pytest.mark.thorough)]
)
def backend(request):
    if request.param == "host":
        return backends.get("host")
    if request.param == "cuda":
        return CudaWithOut()
    if request.param == "generic":
        return Tensors("cpu", subclass=True)
    if backends.has_gpu():
        return Tensors("cuda")
    request.getfixturevalue("tensors_as_cuda")
    return Tensors("cpu")


def converted(backend, x, dtype):
    """With a variance of 1, a kernel only converts."""
    return backend.call("rms_norm", x, var=np.ones((), np.float32), eps=0, dtype=dtype)


@float8
def test_the_expected_roundings_are_those_of_ml_dtypes(narrow):
    values, nearest = roundings(narrow, "float32")
    within = ~(abs(values) > float(ml_dtypes.finfo(narrow).max))
    assert within.sum() > 950
    assert_same_numbers(values[within].astype(narrow), nearest[within])


@float8
def test_every_value_is_read_exactly(backend, narrow):
    every = np.arange(256, dtype=np.uint8).view(narrow)
    assert_same_numbers(converted(backend, every, None), every)
    assert converted(backend, every, None).dtype == np.float32


@float8
@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_rounding(backend, narrow, wide):
    values, nearest = roundings(narrow, wide)
    assert_same_numbers(converted(backend, values, narrow), nearest)


@each(GEOMETRIES)
def test_float8_in_and_out(backend, case, rng):
    x = normal(rng, case.shape, "float8_e4m3fn", std=9)
    options = case.options(rng, "float8_e5m2")
    check(backend, case.function, x, dtype="float8_e5m2", **options)
    check(backend, case.backward, x[::-1].copy(), x, **options)


def test_cupy_is_told_that_it_has_no_float8():
    cuda = backends.get("cuda")
    with contextlib.suppress(ValueError):
        cuda.cupy.empty(0, "float8_e5m2")
        pytest.fail("this CuPy holds float8: test it, and say so in docs/inference.md")
    with pytest.raises(TypeError, match="this CuPy has no arrays of dtype float8_e5m2"):
        cuda.call("rms_norm", np.ones(4, np.float32), dtype="float8_e5m2")


@pytest.mark.parametrize("dtype", LARGEST)
@pytest.mark.parametrize("block", [True, 32], ids=["rows", "blocks"])
def test_dynamic_scale(backend, dtype, block, rng):
    x, weight = (
        normal(rng, (3, 5, 96)),
        normal(rng, 96) * np.float32(10) ** np.repeat([0, 1, -1], 32),
    )
    x[1, 2] = 0
    y, _ = check_scaled(
        backend, "rms_norm", x, weight=weight.astype(np.float32), dtype=dtype, block=block
    )
    assert abs(y[0].astype(float)).max(-1).tolist() == [LARGEST[dtype]] * 5


@pytest.mark.parametrize(
    ("width", "block"),
    [
        (1, True),
        (7, True),
        (1000, True),
        (128, 128),
        (1280, 128),
        (4096, 2048),
        (70_001, True),
        (69_632, 64),
        (2**17, 2**16),
    ],
)
def test_add_at_every_kind_of_width(backend, width, block, rng):
    x, residual = normal(rng, (2, 3, width), "bfloat16")
    weight = normal(rng, width, "bfloat16")
    *_, stats, _ = check_scaled(
        backend, "add_rms_norm", x, residual, weight=weight, block=block, return_stats=True
    )
    assert stats.rstd.shape == (3, 1)


@pytest.mark.parametrize("block", [True, 32], ids=["rows", "blocks"])
def test_dynamic_scale_beside_other_options(backend, block, rng):
    x, z = (laid_out(normal(rng, (20, 64)), (1, 0)) for _ in range(2))
    check_scaled(backend, "layer_norm", x, bias=z[0], post=[("gate", z)], block=block)
    check_scaled(backend, "rms_norm", x.copy(), var=z[:, :1] ** 2, where=z > 0, block=block)
    check_scaled(backend, "l2_normalize", x.astype(np.float64, "C"), dtype="int8", block=block)


def test_a_nan_spoils_only_its_own_scale(backend):
    x = np.ones((2, 64), np.float32)
    x[0, 40] = np.nan
    y, scale = backend.call("rms_norm", x, var=x[1, :1], eps=0, dtype="int8", dynamic_scale=32)
    np.testing.assert_array_equal(scale * 127, [[1, np.nan], [1, 1]])
    np.testing.assert_array_equal(y.ravel(), np.repeat([127, 0, 127, 127], 32))


def test_dynamic_scale_in_place_and_empty(backend, rng):
    x = rng.integers(-99, 99, (4, 40_000), np.int8)
    expected, _ = backend.call("layer_norm", x, dtype="int8", dynamic_scale=True)
    assert backend.call("layer_norm", x, out=x, dynamic_scale=True)[0] is x
    np.testing.assert_array_equal(x, expected)
    _, scale = backend.call(
        "rms_norm", np.ones((2, 0), np.float32), dtype="int8", dynamic_scale=True
    )
    assert scale.tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "uint8"}, TypeError, "dtype must be one of int8, float8"),
        ({"dtype": None}, TypeError, "dtype must be one of int8, float8"),
        ({"axis": 0}, ValueError, "axis must be the last alone"),
        ({"axis": (0, 1)}, ValueError, "axis must be the last alone"),
        *(({"dynamic_scale": n}, ValueError, "a power of two from 16") for n in (0, 1, 8, 48, -1)),
        ({"dynamic_scale": 32.0}, TypeError, "a power of two from 16"),
    ],
)
def test_a_wrong_dynamic_scale(options, error, message):
    with pytest.raises(error, match=message):
        xnorm.rms_norm(np.ones((2, 96)), **{"dtype": "int8", "dynamic_scale": True} | options)
