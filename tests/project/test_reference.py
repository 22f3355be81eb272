"""The judges are judged: the reference by known values and finite differences, the bounds by
results that miss them."""

import numpy as np
import pytest

import xnorm
from tests.support import bounds, reference
from tests.support.samples import OPERATIONS, Case, each, normal

needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).maxexp == 1024, reason="long double is float64, as on Windows"
)
CASES = OPERATIONS | {
    "two_axes": Case("layer_norm", (3, 4, 5), {"axis": (2, 0), "weight_offset": 1.0}),
    "per_sample": Case("rms_norm", (3, 4, 5), {"weight": np.arange(15.0).reshape(3, 1, 5) / 9}),
    "below_eps": Case("l2_normalize", (8, 4), {"eps": 2.0}),
    "given": Case("group_norm", (2, 6, 3), {"num_groups": 2, "mean": [1, 2], "var": [[3], [4]]}),
    "post": Case("layer_norm", (3, 8), {"post": [("silu",), ("multiply", np.arange(8.0))]}),
}


@each(CASES)
def test_gradients_match_finite_differences(case, rng):
    dy, x = normal(rng, (2, *case.shape), "float64")
    at = {"x": x} | case.options(rng, "float64") | case.slicing
    exact = reference.Backward(reference.Forward(case.function, **at), dy)
    for name in sorted({"x", "weight", "bias"} & at.keys()):
        step = normal(rng, at[name].shape, "float64", std=1e-6)
        above, below = (
            reference.Forward(case.function, **at | {name: at[name] + h}).y for h in (step, -step)
        )
        predicted = np.vdot(getattr(exact, f"d{name}"), step)
        assert predicted == pytest.approx(np.vdot(dy, above - below) / 2, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("function", "x", "options", "y"),
    [
        ("layer_norm", [1, 3], {"eps": 3, "weight": [2, 4], "bias": [0, 1]}, [-1, 3]),
        ("layer_norm", [1, 3], {"eps": 0, "weight": [2, 4], "weight_offset": 1}, [-3, 5]),
        ("layer_norm", [1, 3], {"eps": 0, "weight_offset": 1}, [-1, 1]),
        ("layer_norm", [[1, 9], [3, 5]], {"eps": 0, "axis": 0}, [[-1, 1], [1, -1]]),
        ("layer_norm", [1, 3], {"eps": 0, "mean": 3, "var": 4}, [-1, 0]),
        pytest.param("layer_norm", [1e300, -1e300], {}, [1, -1], marks=needs_long_double),
        ("rms_norm", [1, 7], {"eps": 0}, [0.2, 1.4]),
        ("l2_normalize", [3, 4], {}, [0.6, 0.8]),
        ("l2_normalize", [3, 4], {"eps": 10}, [0.3, 0.4]),
        ("group_norm", [[1, 3, 9, 5]], {"eps": 0, "num_groups": 2}, [[-1, 1, 1, -1]]),
        ("instance_norm", [[[1, 3], [9, 5]]], {"eps": 0}, [[[-1, 1], [1, -1]]]),
    ],
)
def test_known_values(function, x, options, y):
    np.testing.assert_allclose(reference.Forward(function, x, **options).y, y, rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "miss"),
    [("float16", 2e-3), ("bfloat16", 2e-2), ("float32", 2e-5), ("float64", 5e-13)],
)
def test_bounds_refuse_a_result_that_misses_them(dtype, miss, rng):
    dy, x = normal(rng, (2, 1, 8), dtype)
    weight, bias = np.ones(8, dtype), np.zeros(8, dtype)
    forward = reference.Forward("layer_norm", x, weight=weight, bias=bias)
    exact = reference.Backward(forward, dy)
    values = {"y": forward.y, "dx": exact.dx, "dweight": exact.dweight[0], "dbias": exact.dbias[0]}

    def judge(**factors):
        y, *gradients = (
            (value * factors.get(name, 1)).astype(float).astype(dtype)
            for name, value in values.items()
        )
        bounds.judge(y, "layer_norm", x, weight, bias)
        bounds.judge(xnorm.Gradients(*gradients), "layer_norm_backward", dy, x, weight, bias)

    judge()
    for name in values:
        for factor in (1 + miss, np.nan):
            with pytest.raises(AssertionError, match=f"^{name}: "):
                judge(**{name: factor})
