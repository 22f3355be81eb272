"""An axis of one element makes no loop, so a call may be left with any number of them, or none."""

import itertools

import numpy as np
import pytest

from tests.support.bounds import check
from tests.support.float8 import check_scaled
from tests.support.libraries import WAYS, backend_for, every_way
from tests.support.samples import Case, normal
from tests.support.statistics import check_statistics
from tests.support.training import assert_finite_differences


def shapes(*sizes):
    """Every way, with 1 for some of these sizes. Each costs kernels, so most of them are slow."""
    every = [s for s in itertools.product(*((1, size) for size in sizes)) if 1 in s]
    marked = [
        pytest.param(way, shape, marks=pytest.mark.slow if max(shape) > 1 else pytest.mark.thorough)
        for way, shape in itertools.product(WAYS, every)
    ]
    return pytest.mark.parametrize(("way", "shape"), marked, ids=str)


@every_way
def test_a_dynamic_scale_of_one_element(way):
    x = np.ones((1, 1), np.float32)
    y, _ = check_scaled(backend_for(way, 2), "rms_norm", x, dtype="int8")
    assert y.tolist() == [[127]]


@shapes(4, 64)
def test_dynamic_scales(way, shape, rng):
    backend, (x, residual) = backend_for(way, 2), normal(rng, (2, *shape))
    for block in [True] if shape[-1] == 1 else [True, 32, 64]:
        options = {"dtype": "int8", "block": block}
        check_scaled(backend, "l2_normalize", x, where=x != x[0, 0] + 1, **options)
        check_scaled(backend, "add_rms_norm", x, residual, return_stats=True, **options)
        check_scaled(backend, "rms_norm", x, var=np.ones((), np.float32), **options)


@shapes(4, 4, 5)
@pytest.mark.parametrize("function", ["layer_norm", "group_norm", "batch_norm"])
def test_options(way, shape, function, rng):
    slicing = {"layer_norm": {"axis": 1}, "group_norm": {"num_groups": max(shape[1] // 2, 1)}}
    backend, case = backend_for(way, 3), Case(function, shape, slicing.get(function, {}))
    (x, dy, z), options = normal(rng, (3, *shape), "float64"), case.options(rng, "float64")
    _, stats = check(backend, function, x, return_stats=True, **options)
    check(backend, case.backward, dy, x, stats=stats, dresidual=z, **options)
    case.check(backend, rng, x, mean=stats.mean, var=stats.var + 1, where=z > -1)
    masked = case._replace(slicing=case.slicing | {"where": z > -1, "eps": 0.1})
    assert_finite_differences(backend, masked, rng, [("gate", z)], [("add", dy[:1, :, :1].copy())])


@shapes(4, 5)
@pytest.mark.parametrize("axis", [0, None])
def test_statistics(way, shape, axis, rng):
    check_statistics(backend_for(way, 2), normal(rng, shape), axis, skip_nan=True)
