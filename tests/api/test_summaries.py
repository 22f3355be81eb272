"""`summarize`, `Summary.merge`, `standardize(using=)` and frequency weights, by every way in."""

import functools
import pickle

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.libraries import Chunked, backend_for, every_way, every_way_and_jax
from tests.support.samples import laid_out, normal
from xnorm import Summary

thorough = pytest.mark.thorough


@np.errstate(all="ignore")
def exact(x, axis, weights=1.0):
    """The summary in long doubles, with 0 for a slice of no weight."""
    x, w = np.broadcast_arrays(x.astype(np.longdouble), np.longdouble(weights))
    x, count = np.where(w == 0, 0, x), w.sum(axis, keepdims=True)
    mean = np.nan_to_num((w * x).sum(axis, keepdims=True) / count)
    var = np.nan_to_num((w * (x - mean) ** 2).sum(axis, keepdims=True) / count)
    return Summary(*(field.squeeze(axis).astype(float) for field in (count, mean, var)))


def assert_summary(found, expected, tolerance=1e-13):
    np.testing.assert_allclose(found[0], expected.count, rtol=tolerance)
    np.testing.assert_allclose(found[1], expected.mean, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(found[2], expected.var, rtol=10 * tolerance)


def tolerance_of(way):
    return 2e-6 if way == "jax" else 1e-13


@every_way_and_jax
def test_a_summary_of_float32_has_the_widest_floats(way, rng):
    x = normal(rng, (70, 9), mean=1000)
    x[::3, 1], x[:, 2] = np.nan, np.nan
    found = backend_for(way, 2).call("summarize", x, axis=0, skip_nan=True)
    assert {field.dtype.name for field in found} == {"float32" if way == "jax" else "float64"}
    assert_summary(found, exact(x, 0, x == x), tolerance_of(way))
    assert [field[2] for field in found] == [0, 0, 0]


@thorough
@every_way_and_jax
@pytest.mark.parametrize(("axis", "shape"), [(0, (6,)), (2, (40,)), ((0, 2), (6, 1, 40))], ids=str)
def test_weights_lie_as_a_weight_does(way, axis, shape, rng):
    x, weights = normal(rng, (6, 6, 40), mean=30), rng.integers(0, 4, shape).astype(np.float32)
    along = weights[:, None, None] if axis == 0 else weights
    x = np.where(along == 0, np.float32(np.nan), x)
    backend, expected = backend_for(way, 3), exact(x, axis, along)
    found = backend.call("summarize", x, axis=axis, weights=weights)
    assert_summary(found, expected, tolerance_of(way))

    count, mean, var = (np.expand_dims(field, axis) for field in expected)
    options = {"axis": axis, "weights": weights, "correction": 1}
    found = backend.call("moments", x, keepdims=True, **options)
    assert found[0].dtype == np.float32
    np.testing.assert_allclose(found, (mean, var := var * count / (count - 1)), rtol=2e-5)
    z = backend.call("standardize", x, **options)
    np.testing.assert_allclose(z, (x - mean) / np.sqrt(var), atol=2e-5)


def test_whole_weights_are_repeats(backend, rng):
    x, weights = normal(rng, (20, 3), "float64"), rng.integers(0, 5, 20)
    found = backend.call("moments", x, axis=0, weights=weights, correction=1)
    repeated = x.repeat(weights, 0)
    np.testing.assert_allclose(found, (repeated.mean(0), repeated.var(0, ddof=1)), rtol=1e-12)


@thorough
def test_a_zero_a_negative_and_an_extreme_weight(backend):
    x = np.tile(np.float32([1, 3, 100]), (5, 1))
    weights = np.array([[1, 1, 0], [1, 1, -0.5], [0, 0, 0], [1e-60, 1e-60, 0], [1e60, 1e60, 0]])
    found = backend.call("summarize", x, weights=weights)
    expected = [2, np.nan, 0, 2e-60, 2e60], [2, np.nan, 0, 2, 2], [1, np.nan, 0, 1, 1]
    np.testing.assert_allclose(found, expected, rtol=1e-14)
    z = backend.call("standardize", x[:3], weights=weights[:3])
    np.testing.assert_allclose(z, [[-1, 1, 98], [np.nan] * 3, [np.nan] * 3])


@thorough
@backends.on_kernels
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_long_weighted_slices_with_a_mask(backend, order, rng):
    x, weights = normal(rng, (40_000, 9), mean=1e4), rng.uniform(0, 2, 40_000)
    where = rng.random(x.shape) < 0.7
    where[:20_000, 0] = False
    found = backend.call("summarize", laid_out(x, order), axis=0, weights=weights, where=where)
    assert_summary(found, exact(x, 0, where * weights[:, None]), 1e-12)


UNEVEN = [
    # Two values, and the weight of each.
    (1e20, 1.0, 1e-60, 1.0),
    (1e285, 1.0, 1e-60, 1e19),
    (1.0, 1e130, 1e-100, 1e100),
    (1e-133, 2e-133, 1e100, 1e100),
    (-1e307, 1e307, 1e100, 1e100),
]


@every_way
@pytest.mark.parametrize("length", [8, pytest.param(100_000, marks=thorough)])
def test_uneven_and_extreme_weights_in_either_order(way, length):
    first, second, *weights = np.array(UNEVEN, np.longdouble).T
    shares = weights / sum(weights)
    mean = shares[0] * first + shares[1] * second
    with np.errstate(over="ignore"):
        var = (shares[0] * shares[1] * (second - first) ** 2).astype(float)
    z = np.sign(second - first) * np.sqrt(shares[::-1] / shares) * [[-1], [1]]

    backend = Chunked((-1, length // 2)) if way == "dask_split" else backend_for(way, 2)
    for order in (slice(None), slice(None, None, -1)):
        x, w, scores = (
            np.array(pair, float).T.repeat(length, 1)[:, order].copy()
            for pair in ((first, second), weights, z)
        )
        found = backend.call("summarize", x, weights=w)
        size = shares[0] * abs(first) + shares[1] * abs(second)
        assert (abs(found.mean - mean) <= 1e-13 * size).all()
        np.testing.assert_allclose(found.var, var, rtol=1e-12)
        errors = abs(backend.call("standardize", x, weights=w) - scores)
        assert (errors.max(1) <= 1e-12 * abs(scores).max(1)).all()


def test_light_weights_on_large_values_in_float32():
    x, weights = np.float32([[1e17, 1.0001e17]]), np.float32([1e-15, 1e-15])
    found = backend_for("jax", 2).call("summarize", x, weights=weights)
    assert_summary(found, exact(x, 1, weights), tolerance_of("jax"))


every_library = pytest.mark.parametrize(
    "library", ["numpy", "array_api_strict", "torch", "dask.array"]
)


@every_library
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((1e3, 0, 1e306), (1e3, 0, 1e306), (2e3, 0, 1e306)),
        ((1e-97, 0, 1e-240), (1e-97, 0, 1e-240), (2e-97, 0, 1e-240)),
        ((1e100, -1e150, 0), (1e100, 1e150, 0), (2e100, 0, 1e300)),
        ((1e-55, 1e20, 0), (1e5, 1, 0), (1e5, 1, 1e-20)),
        ((1, -1e308, 0), (1, 1e308, 0), (2, 0, np.inf)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:overflow")  # Dask's own tasks warn of the infinite variance.
def test_summaries_merge_at_any_magnitude(library, a, b, expected):
    xp = pytest.importorskip(library)
    a, b = (Summary(*(xp.asarray(np.array([field], float)) for field in s)) for s in (a, b))
    for merged in (a.merge(b), b.merge(a)):
        np.testing.assert_allclose(np.concatenate([*map(np.asarray, merged)]), expected, 1e-14)


def test_many_merges_keep_their_bound(rng):
    x = 1e9 + 1e-3 * rng.standard_normal((300, 4, 50))
    merged = functools.reduce(Summary.merge, (xnorm.summarize(part, axis=0) for part in x))
    var = exact(x - 1e9, (0, 1)).var
    errors = abs(merged.var / var - 1)
    assert (errors < 2.0**-52 * 1e9 / var**0.5).all()
    assert errors.mean() < 2e-5


@every_library
def test_merging_loses_nothing_at_a_large_mean(library, rng):
    xp, x = pytest.importorskip(library), normal(rng, (500, 3), "float64", mean=1e6)
    parts = (xnorm.summarize(xp.asarray(part), axis=0) for part in np.split(x, [0, 1, 9, 9, 300]))
    merged = functools.reduce(Summary.merge, parts)
    assert type(merged.var) is type(xp.asarray(x))
    count, mean, var = map(np.asarray, merged)
    assert (count == 500).all()
    np.testing.assert_allclose(mean, exact(x, 0).mean, rtol=1e-15)
    # Each part's mean is itself rounded, by 1e-10.
    np.testing.assert_allclose(var, exact(x, 0).var, rtol=1e-10)


def test_an_empty_summary_merges_as_nothing_and_pickles():
    nothing, some = xnorm.summarize(np.empty((0, 2)), axis=0), xnorm.summarize([[1, 5], [2, 2]])
    np.testing.assert_array_equal(nothing.merge(nothing), np.zeros((3, 2)))
    for merged in (nothing.merge(some), some.merge(nothing)):
        copy = pickle.loads(pickle.dumps(merged))
        assert type(copy) is xnorm.Summary
        np.testing.assert_array_equal(copy, [[2, 2], [3, 2], [4, 0]])
    assert b"xnorm._" not in pickle.dumps(some)


def test_summaries_that_do_not_match_are_refused():
    two = xnorm.summarize(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"one shape, got \(1,\) and \(2,\)"):
        two.merge(xnorm.summarize(np.ones((1, 3))))
    with pytest.raises(TypeError, match="must be a Summary, got tuple"):
        two.merge(tuple(two))


@every_way_and_jax
def test_using_a_summary_of_other_data(way, rng):
    x = normal(rng, (5, 4), mean=3)
    using = Summary(*np.array([[10, 10, 1, 1], [3, 2, 1, 0], [4, 0, 0, 2]], np.float32))
    z = backend_for(way, 2).call("standardize", x, axis=0, using=using, correction=1)
    np.testing.assert_allclose(z, (x - using.mean) / [(40 / 9) ** 0.5, 1, 1, np.nan], atol=1e-6)


UNDEFINED = np.float32([[0, 1, 9, 9], [0, 0, 0, 1], [0, 2, np.inf, 8 / 9 * 4]])
"""A summary of no values, one of too few, one whose variance overflowed, and a sound one."""


@every_way_and_jax
def test_a_summary_without_statistics_gives_nan(way):
    x, using = np.full((5, 4), 501, np.float32), Summary(*UNDEFINED)
    z = backend_for(way, 2).call("standardize", x, axis=0, using=using, correction=1)
    np.testing.assert_allclose(z, np.tile([np.nan, np.nan, np.nan, 250], (5, 1)), 1e-6)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_an_undefined_score_passes_no_gradient(library):
    peer = pytest.importorskip(library)
    xp, grad = (peer, peer.func.grad) if library == "torch" else (peer.numpy, peer.grad)

    def total(x, *using):
        return xnorm.standardize(x, axis=0, using=using, correction=1).sum()

    inputs = xp.ones((1, 4)), *map(xp.asarray, UNDEFINED)
    np.testing.assert_allclose(grad(total)(*inputs), [[0, 0, 0, 0.5]], 1e-6)
    np.testing.assert_allclose(grad(total, 2)(*inputs), [0, 0, 0, -0.5], 1e-6)


@thorough
@backends.on_kernels
def test_using_its_own_summary_at_a_large_mean_and_any_batch(backend, rng):
    for shape, axis in [((7, 7, 7), 0), ((7, 7, 7), (0, 2)), ((3, 50), 1), ((5, 50), 1)]:
        x = normal(rng, shape, mean=1e6)
        z = backend.call("standardize", x, axis=axis, using=exact(x, axis))
        wide = x.astype(float) - x.astype(float).mean(axis, keepdims=True)
        np.testing.assert_allclose(z, wide / wide.std(axis, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"using": Summary(*np.ones((3, 4)))}, ValueError, r"using.count must have shape \(4, 4\)"),
        ({"using": Summary(*np.ones((3, 4, 3)))}, ValueError, "using.count must"),
        ({"using": xnorm.Stats(*np.ones((3, 4, 4)))}, TypeError, "using must be a Summary"),
        ({"using": Summary(None, 0, 1)}, TypeError, "using must be a Summary"),
        ({"using": Summary(1, 0, 1), "weights": np.ones(4)}, ValueError, "weights must be None"),
        ({"weights": np.ones(3)}, ValueError, r"weights must have shape \(4,\)"),
    ],
)
def test_errors(options, error, words):
    x = np.full((4, 4, 4), 77.0)
    with pytest.raises(error, match=words):
        xnorm.standardize(x, axis=0, out=x, **options)
    assert (x == 77).all()


def test_moments_in_another_dtype(backend, rng):
    x = normal(rng, (3, 50), mean=1e4)
    found = backend.call("moments", x, dtype="float64")
    np.testing.assert_allclose(found, exact(x, 1)[1:], rtol=1e-12)
    assert backend.call("moments", x.astype(float), dtype="float32")[1].dtype == np.float32
    with pytest.raises(TypeError, match="dtype must be one of"):
        backend.call("moments", x, dtype="int8")


def test_momentum_as_an_array_and_an_empty_batch(backend):
    x, running = np.array([[1.0, 30], [3, 10]]), (np.zeros(2), np.ones(2))
    for batch in (x, x[:0]):
        backend.call("batch_norm", batch, running=running, momentum=np.array(0.5))
        np.testing.assert_array_equal(running, [[1, 10], [1.5, 100.5]])
