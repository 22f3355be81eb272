"""A backward call with `stats` takes its rstd from them, whatever its own eps, on every path."""

import numpy as np
import pytest

import xnorm
from tests.support import reference
from tests.support.bounds import judge
from tests.support.libraries import backend_for, every_way
from tests.support.samples import OPERATIONS, Case, each, normal

CASES = OPERATIONS | {
    "long_rows": Case("layer_norm", (2, 70_000)),
    "long_columns": Case("layer_norm", (2, 2100, 12), {"axis": 1}),
}


def check_with_stats(backend, case, rng, x, eps, backward_eps, **options):
    """The gradients must be those of the forward call's eps."""
    dy, options = normal(rng, case.shape, x.dtype), case.options(rng) | options
    _, stats = backend.call(case.function, x, eps=eps, return_stats=True, **options)
    found = backend.call(case.backward, dy, x, stats=stats, eps=backward_eps, **options)
    judge(found, case.backward, dy, x, eps=eps, **options)


def with_feature(feature, case, rng):
    where = rng.random(case.shape) < 0.7
    where[0] = False
    return {"plain": {}, "mask": {"where": where}, "step": {"post": [("silu",)]}}[feature]


@every_way
@pytest.mark.parametrize("feature", ["plain", "mask", "step"])
def test_another_eps(way, feature, rng):
    case = CASES["rows"]
    x, options = normal(rng, case.shape, mean=5, std=0.02), with_feature(feature, case, rng)
    for eps, backward_eps in [(1e-3, 1e-5), (0, 0.5)]:
        check_with_stats(backend_for(way, 2), case, rng, x, eps, backward_eps, **options)


@pytest.mark.parametrize("way", ["host", "cuda"])
@each(CASES, "columns", "groups_first", "groups_last", "rms_rows", "long_rows", "long_columns")
@pytest.mark.thorough
def test_another_eps_in_every_geometry(way, case, rng):
    x, options = normal(rng, case.shape, std=0.02), with_feature("mask", case, rng)
    check_with_stats(backend_for(way, x.ndim), case, rng, x, 1e-3, 1e-5, **options)


@every_way
@pytest.mark.parametrize("feature", ["plain", "mask"])
@pytest.mark.parametrize(
    ("std", "eps", "backward_eps"),
    [(1e10, 1e20, 1e-5), (1e-20, 0, 1e-5), (1e-30, 1e-3, 0), (1e37, 1e-3, 1e-5), (0, 0, 1e-5)],
)
def test_extreme_slices(way, feature, std, eps, backward_eps, rng):
    case = CASES["rows"]
    x, options = normal(rng, case.shape, std=std), with_feature(feature, case, rng)
    check_with_stats(backend_for(way, 2), case, rng, x, eps, backward_eps, **options)


@pytest.mark.parametrize("way", ["host", "cuda"])
@pytest.mark.thorough
def test_extreme_long_slices(way, rng):
    x = normal(rng, CASES["long_rows"].shape, std=[[1e-20], [1e-2]])
    check_with_stats(backend_for(way, 2), CASES["long_rows"], rng, x, 0, 1e-3)


@every_way
def test_an_rstd_that_overflowed(way):
    """The slice's spread is below 2**-128, which leaves no room for an eps."""
    x = np.float32([[1, 2, 4, 9]]) * np.float32(2**-132) + np.float32(2**-120)
    dy, backend = np.float32([[1, -2, 3, 5]]) * np.float32(1e-14), backend_for(way, 2)
    _, stats = backend.call("layer_norm", x, eps=0, return_stats=True)
    assert np.isinf(stats.rstd).all()
    found = backend.call("layer_norm_backward", dy, x, stats=stats)
    judge(found, "layer_norm_backward", dy, x, eps=0)


@every_way
def test_narrow_statistics(way, rng):
    """They cost no accuracy with the forward call's eps, and only their own rounding without."""
    backend, (dy, x) = backend_for(way, 2), normal(rng, (2, 6, 40), "float64", std=0.02)
    _, stats = backend.call("layer_norm", x, eps=1e-3, return_stats=True)
    exact = reference.Backward(reference.Forward("layer_norm", x, eps=1e-3), dy).dx.astype(float)
    for dtype in ["float32"] if way == "generic" else ["float16", "float32"]:
        narrow = xnorm.Stats(*(field.astype(dtype) for field in stats))
        found = backend.call("layer_norm_backward", dy, x, stats=narrow, eps=1e-3)
        judge(found, "layer_norm_backward", dy, x, eps=1e-3)
        dx = backend.call("layer_norm_backward", dy, x, stats=narrow).dx
        assert abs(dx - exact).max() <= 2 * np.finfo(dtype).eps * abs(exact).max()


@every_way
def test_pre(way, rng):
    backend, (dy, x) = backend_for(way, 2), normal(rng, (2, 6, 40), std=0.02)
    pre = [("multiply", -1.0)]
    _, stats = backend.call("rms_norm", x, eps=1e-3, pre=pre, return_stats=True)
    found = backend.call("rms_norm_backward", dy, x, stats=stats, pre=pre)
    judge(found, "rms_norm_backward", -dy, x, eps=1e-3)
