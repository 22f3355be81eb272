"""Summaries by groups: they merge by label, pickle, and apply to new data."""

import copy
import datetime
import pickle
import tracemalloc

import numpy as np
import pytest

import xnorm
from tests.support import backends
from xnorm import Groups, Summary


def exact(x, by, labels):
    """Return the count, mean and variance of each label's rows."""
    parts = [x[np.asarray(by) == label].astype(np.float64) for label in labels]
    return [np.stack([f(p, 0) for p in parts]) for f in (np.count_nonzero, np.mean, np.var)]


def test_a_summary_applies_at_a_large_mean(backend, rng):
    x, by = (1e6 + rng.normal(size=(90, 3))).astype(np.float32), rng.integers(0, 4, 90)
    seen = xnorm.summarize(backend.from_numpy(x), axis=0, by=by)
    z = xnorm.standardize(backend.from_numpy(x), axis=0, by=by, using=seen)
    _, center, var = exact(x, by, range(4))
    expected = (x - center[by]) / np.sqrt(var[by])
    np.testing.assert_allclose(backend.to_numpy(z), expected, 2e-6, 2e-6)


@backends.on("host", "generic")  # A merge is CuPy's own arithmetic, which needs a GPU.
@pytest.mark.parametrize("mean", [0, 1e6])
def test_summaries_merge_by_label_and_apply(backend, rng, mean):
    x = (mean + rng.normal(size=(90, 3))).astype(np.float32)
    by = np.concatenate([rng.choice([9, -2, 4], 40), rng.choice([4, 5, -7], 50)])
    there = backend.from_numpy
    first = xnorm.summarize(there(x[:40]), axis=0, by=by[:40])
    seen = first.merge(xnorm.summarize(there(x[40:]), axis=0, by=by[40:]))
    assert (seen.labels.tolist(), seen.group_axis) == ([-7, -2, 4, 5, 9], 0)
    _, center, var = expected = exact(x, by, seen.labels)
    for field, value in zip(seen, expected, strict=True):
        np.testing.assert_allclose(backend.to_numpy(field), value, 1e-6, 1e-6)
    z = xnorm.standardize(there(x[40:]), axis=0, by=by[40:], using=seen)
    at = np.searchsorted(seen.labels, by[40:])
    z = backend.to_numpy(z)
    assert z.dtype == np.float32
    np.testing.assert_allclose(z, (x[40:] - center[at]) / np.sqrt(var[at]), 2e-6, 2e-6)


def test_it_is_a_named_tuple_that_keeps_its_groups():
    seen = xnorm.summarize([[1, 10, 3, 30]], by=list("baba"))
    count, mean, var = seen
    assert (count.tolist(), mean.tolist(), var.tolist()) == ([[2, 2]], [[20, 2]], [[100, 1]])
    rebuilt = [type(seen)(*seen), seen._replace(var=var), Summary(*seen).with_groups(["a", "b"], 1)]
    for same in (pickle.loads(pickle.dumps(seen)), copy.deepcopy(seen), *rebuilt):
        assert isinstance(same, Summary)
        z = xnorm.standardize([[4, 0, 5]], by=["b", "a", None], using=same)
        np.testing.assert_array_equal(z, [[2, -2, np.nan]])
    assert b"xnorm._" not in pickle.dumps(seen)
    assert Summary(*seen).labels is None


def test_equal_labels_match_in_any_dtype():
    days = [datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)]
    for old, new in [
        (np.uint8([2, 1]), [1.0]),
        (np.array([2**63 + 1, 2**63], np.uint64), [2**63]),
        (["long", "a"], np.array(["a"], object)),
        (days, np.array(days[1:], "M8[ns]")),
        (np.array(days, "M8[D]"), np.array(days[1:], "M8[s]")),
    ]:
        seen = xnorm.summarize([5, 7], by=old)
        assert xnorm.standardize([10], by=new, using=seen).tolist() == [3]
        assert seen.merge(xnorm.summarize([9], by=new)).mean.tolist() == [8, 5]


def test_empty_groups():
    seen = xnorm.summarize([1, 3], by=Groups.from_offsets([0, 0, 2]))
    assert [field.tolist() for field in seen] == [[0, 2], [0, 2], [0, 1]]
    z = xnorm.standardize([1, 4], by=Groups.from_offsets([0, 1, 2, 2]), using=seen)
    np.testing.assert_array_equal(z, [np.nan, 2])
    nothing = xnorm.summarize([], by=[])
    assert nothing.merge(seen).mean.tolist() == seen.merge(nothing).mean.tolist() == [0, 2]


def test_no_statistic_is_gathered_to_the_size_of_x(rng):
    x, by = rng.normal(size=(200_000, 16)).astype(np.float32), Groups(rng.integers(0, 9, 200_000))
    seen = xnorm.summarize(x, axis=0, by=by)
    out = xnorm.standardize(x, axis=0, by=by, using=seen)
    tracemalloc.start()
    xnorm.standardize(x, axis=0, by=by, using=seen, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2  # One gathered field would take twice x's bytes.


@pytest.mark.thorough
def test_gradients_pass_through_a_merge_and_a_look_up(rng):
    torch = pytest.importorskip("torch")

    def scores(a, b, x):
        seen = xnorm.summarize(a, axis=0, by=list("ppqqq"))
        seen = seen.merge(xnorm.summarize(b, axis=0, by=list("rqrar")))
        return xnorm.standardize(x, axis=0, by=list("rpqpr"), using=seen)

    arrays = [torch.tensor(rng.normal(size=(5, 2)), requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(scores, arrays)
    assert torch.equal(torch.compile(scores, backend="eager")(*arrays), scores(*arrays))


@pytest.mark.thorough
def test_dask_computes_a_summary_with_its_groups(rng):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    x, by = rng.normal(size=(30, 2)), np.arange(30) // 4
    lazy = da.from_array(x, (7, 1))
    seen = xnorm.summarize(lazy[:18], axis=0, by=by[:18])
    seen = seen.merge(xnorm.summarize(lazy[18:], axis=0, by=by[18:]))
    for using in (seen, *dask.compute(seen)):
        z = xnorm.standardize(lazy[9:], axis=0, by=by[9:], using=using)
        np.testing.assert_allclose(z.compute(), xnorm.standardize(x, axis=0, by=by)[9:], 1e-9)


@pytest.mark.thorough
@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_jax_keeps_the_groups_and_needs_no_float64(rng):
    jax = pytest.importorskip("jax")
    x, by = rng.normal(size=(6, 2)).astype(np.float32), [3, 1, 3, 1, 1, 3]
    with jax.enable_x64(False):
        seen = jax.jit(lambda x: xnorm.summarize(x, axis=0, by=by))(x)
        z = xnorm.standardize(jax.numpy.asarray(x), axis=0, by=by, using=seen.merge(seen))
    np.testing.assert_allclose(z, xnorm.standardize(x, axis=0, by=by), 1e-5, 1e-5)


def test_refusals():
    x, by = np.ones((2, 2)), ["a", "b"]
    seen, whole = xnorm.summarize(x, by=by), xnorm.summarize(x)
    for call, message in [
        (lambda: xnorm.standardize(x, by=["a", "z"], using=seen), "none for 'z'"),
        (lambda: xnorm.standardize(x, by=[0, 1], using=seen), "none for 0, 1"),
        (lambda: xnorm.standardize(x, using=seen), "by must say which group"),
        (lambda: xnorm.standardize(x, by=by, using=whole), "using must be a summary by groups"),
        (lambda: xnorm.standardize(x, by=by, using=Summary(*seen)), "must be a summary by groups"),
        (lambda: xnorm.standardize(x, axis=0, by=by, using=seen), "its groups along axis 0"),
        (lambda: seen.merge(whole), "both summaries or neither"),
        (lambda: whole.merge(seen), "both summaries or neither"),
        (lambda: seen.merge(xnorm.summarize(x, axis=0, by=by)), "along the same axis"),
        (lambda: whole.with_groups(["a", "a"]), "name each group once"),
        (lambda: whole.with_groups(["a", "b", "c"]), "have 3 groups along its axis 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="labels must have an order"):
        seen.merge(xnorm.summarize(x, by=[0, 1]))
