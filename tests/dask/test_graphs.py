"""Fused and defined functions on Dask arrays."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xnorm
from tests.support.defined import REFERENCES, check_defined
from tests.support.libraries import Chunked
from tests.support.plain_functions import SHAPE, SHAPES, bias_norm, entropy, regrouped
from tests.support.processes import run
from tests.support.samples import normal
from xnorm import _libraries, post
from xnorm._core import plan

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

pytestmark = pytest.mark.thorough


@pytest.fixture
def without_kernels(monkeypatch):
    """The tasks then run the kernels' formulas in NumPy, and nothing is compiled."""
    monkeypatch.setattr(_libraries, "has_kernels", lambda _: False)


@pytest.fixture
def shapes_run(monkeypatch):
    """The shape of the first array of each kernel call."""
    shapes, run = [], plan.Plan.run

    def recorded(plan, arrays, scalars):
        shapes.append(arrays[0].shape)
        return run(plan, arrays, scalars)

    monkeypatch.setattr(plan.Plan, "run", recorded)
    return shapes


def check_fused(f, chunks, rng):
    """Compare with the plain function, and the gradients with its differences in one direction."""
    x, *others = arrays = [rng.standard_normal(shape) for shape in SHAPES[f]]
    fused, lazy = xnorm.fuse(f), da.from_array(x, chunks)
    y = fused(lazy, *others).compute()
    assert_allclose(y, f(*arrays), atol=1e-12)
    dy = rng.standard_normal(y.shape)
    gradients = fused.backward(dy, lazy, *others)
    assert gradients[0].chunks == lazy.chunks
    for i, gradient in enumerate(dask.compute(*gradients)):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        a, b = (f(*arrays[:i], np.asarray(arrays[i] + s), *arrays[i + 1 :]) for s in (step, -step))
        assert_allclose(np.sum(gradient * step), np.sum(dy * (a - b)) / 2, rtol=1e-6)


@pytest.mark.parametrize("f", SHAPES)
@pytest.mark.parametrize("chunks", [(1, 5, 6), (3, 2, 3), (4, (1, 0, 4), 4), (4, 5, 2)], ids=str)
def test_any_chunks(f, chunks, without_kernels, rng):
    check_fused(f, chunks, rng)


@pytest.mark.parametrize("f", [bias_norm, entropy])
def test_split_slices_run_on_the_kernels_and_are_not_gathered(f, shapes_run, rng):
    check_fused(f, (2, 5, 3), rng)
    assert max(map(np.prod, shapes_run)) == 2 * 5 * 3


@pytest.mark.parametrize("name", REFERENCES)
def test_defined_functions_at_any_magnitude(name, without_kernels, rng):
    sizes = np.float32([[1e-20], [1], [100], [1e20], [3e38]])
    x, where = sizes * rng.uniform(-1, 1, (5, 40)).astype("f"), rng.random((5, 40)) < 0.7
    where[1, :26] = where[2] = False
    check_defined(Chunked((3, 13)), name, x, where=where)


@pytest.mark.parametrize(("chunks", "readings"), [((2, 40), 1), ((6, 10), 2)], ids=str)
def test_softmax_reads_a_chunk_once_or_twice(chunks, readings, shapes_run, rng):
    x = normal(rng, (6, 40), mean=1000, std=5)
    lazy = da.from_array(x, chunks)
    y = xnorm.softmax(lazy)
    assert (y.chunks, shapes_run) == (lazy.chunks, [])
    y.compute()
    assert shapes_run == [chunks] * lazy.npartitions * readings
    check_defined(Chunked(chunks), "softmax", x)


def test_a_reduced_result_reads_each_chunk_once(shapes_run, rng):
    x = normal(rng, (6, 40), mean=1e4)
    var = xnorm.fuse(lambda x: x.var(axis=1))(da.from_array(x, (6, 10))).compute()
    assert shapes_run.count((6, 10)) == 4
    assert_allclose(var, x.astype(float).var(axis=1), rtol=1e-6)


def test_a_sum_across_chunks_is_rounded_once():
    """float16 holds 6148 and rounds 2049 to 2048, so narrow partial sums would give 6144."""
    x, f = da.ones((6147, 2), chunks=(2049, 2), dtype="float16"), xnorm.fuse(lambda x, b: x + b)
    _, dbias = f.backward(x, x, np.ones(2, "float16"))
    assert (dbias.dtype, dbias.compute().tolist()) == ("float16", [6148, 6148])


@pytest.mark.parametrize("has_kernels", [True, False])
def test_dropout_is_that_of_the_whole_array(has_kernels, monkeypatch, rng):
    x, steps = normal(rng, SHAPE, "float64"), {"pre": post.dropout(0.4, np.array(7))}
    expected = xnorm.softmax(x, **steps)
    monkeypatch.setattr(_libraries, "has_kernels", lambda name: has_kernels and name == "numpy")
    assert_allclose(xnorm.softmax(da.from_array(x, (2, 5, 3)), **steps).compute(), expected, 1e-12)


@pytest.mark.parametrize("shape", [(0, 5, 6), (4, 0, 6)])
def test_empty(shape):
    arrays = np.ones(shape), np.ones(6), np.ones(())
    lazy, fused = da.from_array(arrays[0], 2), xnorm.fuse(bias_norm)
    assert fused(lazy, *arrays[1:]).compute().shape == shape
    assert dask.compute(*fused.backward(lazy, lazy, *arrays[1:]))[1].tolist() == [0] * 6


def test_names_tell_calls_apart_and_are_the_same_in_every_process():
    script = """
        import dask.array as da, numpy as np, xnorm
        f = xnorm.fuse(lambda x, w, eps, axis: w * x / (x.std(axis, keepdims=True) + eps))
        x, w = da.ones((4, 4), chunks=2), np.ones(4)
        for a in (w, 1.0, 0), (w, 2.0, 0), (w, 1.0, 1), (2 * w, 1.0, 0), (w[:, None], 1.0, 0):
            print(f(x, *a).name)
    """
    first, second = (run(script, PYTHONHASHSEED=seed).split() for seed in "12")
    assert first == second
    assert len({*first}) == 5


def test_tasks_can_be_pickled_after_they_have_run(without_kernels, rng):
    x, weight = (rng.standard_normal(shape) for shape in SHAPES[regrouped])
    y = xnorm.fuse(regrouped)(da.from_array(x, 2), weight)
    expected = y.compute()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(y)).compute(), expected)
