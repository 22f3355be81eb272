"""`moments`, `l2_norm` and `standardize`, against NumPy's functions in long double."""

import numpy as np
import pytest

import xnorm
from tests.support.backends import on_kernels
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within
from tests.support.samples import normal
from tests.support.statistics import check_statistics, check_steps_on_data

SLICINGS = {
    "rows": ((6, 40), -1),
    "columns": ((50, 24), 0),
    "two_axes": ((5, 6, 20), (0, 2)),
    "everything": ((7, 30), None),
    "long_rows": ((2, 70_000), 1),
    "long_columns": ((2100, 12), 0),
}
slicings = pytest.mark.parametrize(("shape", "axis"), SLICINGS.values(), ids=SLICINGS)


@slicings
def test_plain(backend, shape, axis, rng):
    check_statistics(backend, normal(rng, shape, mean=1000), axis, correction=1)


@slicings
def test_nans_are_skipped_and_kept(backend, shape, axis, rng):
    x = normal(rng, shape, mean=1000)
    x[rng.random(shape) < 0.2] = np.nan
    longest = np.moveaxis(x, np.argmax(shape), 0)
    longest[: len(longest) // 2] = np.nan
    check_statistics(backend, x, axis, skip_nan=True)


@pytest.mark.parametrize("name", ["rows", "long_columns"])
def test_a_mask_beside_nans_in_float64(backend, name, rng):
    shape, axis = SLICINGS[name]
    x, where = normal(rng, shape, "float64", mean=1e12), rng.random(shape) < 0.7
    x[rng.random(shape) < 0.2] = np.nan
    check_statistics(backend, x, axis, 0.5, where, skip_nan=True)


@on_kernels
def test_narrow_and_integer_input(backend, rng):
    for x in (normal(rng, (6, 40), "bfloat16"), rng.integers(-99, 99, (6, 40), np.int32)):
        check_statistics(backend, x)


def test_too_few_values_give_nan_and_constant_ones_zero(backend):
    nan = np.nan
    x = np.float32([[nan, nan, nan], [5, nan, nan], [0.1, 0.1, nan], [1, nan, 3], [1, np.inf, 3]])
    mean, var = backend.call("moments", x, correction=1, skip_nan=True)
    np.testing.assert_array_equal(mean[:4], np.float32([nan, 5, 0.1, 2]))
    np.testing.assert_array_equal(var, [nan, nan, 0, 2, nan])
    check_statistics(backend, x[:4], correction=1, skip_nan=True)
    check_statistics(backend, x[2:4, :1], correction=1)
    check_statistics(backend, x[:4], where=np.array([True, False, False]))


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_empty(backend, shape):
    x = np.empty(shape, np.float32)
    np.testing.assert_array_equal(backend.call("moments", x), np.full((2, shape[0]), np.nan))
    np.testing.assert_array_equal(backend.call("l2_norm", x), np.zeros(shape[0]))
    assert backend.call("standardize", x).shape == shape


@slicings
@pytest.mark.parametrize("size", [1, 1e30, 1e-30])
def test_l2_norm(backend, shape, axis, size, rng):
    x, where = normal(rng, shape, std=size), rng.random(shape[-1]) < 0.5
    for options in ({}, {"where": where, "keepdims": True}):
        exact = np.asarray(np.sqrt(np.sum(x.astype(float) ** 2, axis, **options)))
        actual = backend.call("l2_norm", x, axis=axis, **options)
        assert_within("norm", actual, exact, TOLERANCE["float32"] * exact, "float32")


@on_kernels
def test_skipping_nans_repeats_at_any_thread_count(backend, set_threads, rng):
    x = normal(rng, (3000, 100), mean=9)
    x[:1100], x[rng.random(x.shape) < 0.1] = np.nan, np.nan
    results = []
    for threads in (1, 4):
        set_threads(threads)
        results.append(backend.call("moments", x, axis=0, skip_nan=True))
    assert_same_bits(*results)


def test_standardize_in_place(backend):
    x = np.float32([[1, np.nan, 3]])
    assert backend.call("standardize", x, skip_nan=True, out=x) is x
    np.testing.assert_array_equal(x, [[-1, np.nan, 1]])


@pytest.mark.parametrize(
    ("correction", "error"), [(-1, ValueError), (None, TypeError), (False, TypeError)]
)
@pytest.mark.parametrize("function", [xnorm.moments, xnorm.standardize])
def test_a_wrong_correction(function, correction, error):
    with pytest.raises(error, match="correction must be a finite number, zero or more"):
        function([1, 2], correction=correction)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["rows", "long_columns"])
def test_steps(backend, name, rng):
    check_steps_on_data(backend, *SLICINGS[name], rng)
