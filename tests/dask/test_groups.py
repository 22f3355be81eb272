"""Groups on Dask arrays, whose chunks may cut them, lack them, or hold only unlabelled elements."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xnorm
from tests.support.grouped_checks import (
    check_defined,
    check_empty_groups,
    check_layer_norm,
    members,
)
from tests.support.groups import uneven_labels
from tests.support.libraries import Chunked
from tests.support.samples import normal
from xnorm import _libraries, post

cloudpickle = pytest.importorskip("cloudpickle")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
merging = pytest.importorskip("xnorm._distributed.dask.merging")
tasks = pytest.importorskip("xnorm._distributed.dask.tasks")

pytestmark = pytest.mark.thorough


@pytest.fixture
def kernels(monkeypatch):
    """A spy on the calls of kernels on chunks."""
    monkeypatch.setattr(tasks, "graph_kernel", spy := mock.Mock(wraps=tasks.graph_kernel))
    return spy


def hard(rng, columns=4):
    """The first five elements have no label."""
    labels, x = uneven_labels(rng, 60, missing=True), normal(rng, (60, columns))
    labels[:5] = np.nan
    x[members(labels)[0]] += 1e6
    x[members(labels)[1]] *= 1e15
    x[labels != labels] = np.inf
    return x, labels


@pytest.mark.parametrize("axis", [0, (0, 1)])
@pytest.mark.parametrize("chunks", [(5, 2), (-1, 2)])
def test_layer_norm(chunks, axis, rng):
    x, labels = hard(rng)
    check_layer_norm(Chunked(chunks), x, labels, axis)


def test_without_kernels(monkeypatch, rng):
    monkeypatch.setattr(_libraries, "has_kernels", lambda _: False)
    check_layer_norm(Chunked((5, 4)), *hard(rng))


def test_summaries_that_a_kernel_merges(monkeypatch, rng):
    monkeypatch.setattr(merging, "FEWEST_SLICES", 1)
    x, labels = hard(rng)
    check_layer_norm(Chunked((5, 4)), x, labels)
    check_defined(Chunked((5, 4)), "logsumexp", normal(rng, x.shape, std=100), labels)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "minmax_scale"])
def test_more_groups_than_a_chunk_has_elements(name, rng):
    labels = rng.integers(0, 17, 60)
    check_defined(Chunked((6, -1)), name, normal(rng, (60, 3), std=30), labels)


def test_a_summary_of_many_groups_is_applied_to_some(rng):
    labels, new = np.arange(90) % 15, rng.integers(4, 13, 20)
    x, later = normal(rng, (90, 2), "d", mean=50), normal(rng, (20, 2), "d", mean=50)
    seen = xnorm.summarize(da.from_array(x, (4, 1)), axis=0, by=labels)
    by_label = x.reshape(6, 15, 2)
    wanted = (later - by_label.mean(0)[new]) / by_label.std(0)[new]
    for using in seen, *dask.compute(seen):
        found = xnorm.standardize(da.from_array(later, (6, 2)), axis=0, by=new, using=using)
        assert_allclose(found, wanted, atol=1e-12)


def test_empty_groups(rng):
    check_empty_groups(Chunked((2, -1)), rng)
    check_empty_groups(Chunked((3, 1)), rng)


def test_parameters_masks_and_dropout(rng):
    labels, (x, dy) = uneven_labels(rng, 30, missing=True), normal(rng, (2, 3, 30, 4), "d")
    weight, where = normal(rng, (30, 1), "d"), rng.random(x.shape) < 0.8
    by, steps = xnorm.Groups(labels, axis=1), post.dropout(0.3, seed=5)
    options = {"axis": (1, 2), "where": where, "post": steps, "by": by}
    lazy = [da.from_array(array, (2, 7, 3)) for array in (dy, x)]
    y, found = (
        xnorm.layer_norm(lazy[1], weight, **options),
        xnorm.layer_norm_backward(*lazy, weight, **options),
    )
    assert y.chunks == lazy[1].chunks
    assert_allclose(y, xnorm.layer_norm(x, weight, **options), atol=1e-12)
    for ours, wanted in zip(
        found[:2], xnorm.layer_norm_backward(dy, x, weight, **options), strict=False
    ):
        assert_allclose(ours, wanted, atol=1e-12)


def test_a_fused_function_with_other_reductions(rng):
    def mixed(x):
        d = x - x.mean(0)
        return d / (1 + (d * d).sum(1)[:, None]), d.max(0).sum()

    labels, x = uneven_labels(rng, 40, 9, missing=True), normal(rng, (40, 4), "d")
    y, tops = dask.compute(*xnorm.fuse(mixed)(da.from_array(x, (3, 2)), by=xnorm.Groups(labels, 0)))
    for i, own in enumerate(members(labels)):
        for ours, wanted in zip((y[own], tops[i]), mixed(x[own]), strict=True):
            assert_allclose(ours, wanted, atol=1e-12)


def test_nothing_is_computed_and_labels_name_the_result(rng):
    def never(block):
        raise AssertionError("a chunk was computed")

    x = da.ones((12, 2), chunks=(4, 2)).map_blocks(never, meta=np.empty((0, 0)))
    names = [xnorm.softmax(x, axis=0, by=np.arange(12) % n).name for n in (2, 2, 3)]
    assert names[0] == names[1] != names[2]
    with pytest.raises(TypeError, match="in memory"):
        xnorm.softmax(x, axis=0, by=x[:, 0])


def test_chunks_that_cut_no_group_take_one_pass(kernels, rng):
    labels = np.arange(40) // 10 * 3 + rng.integers(0, 3, 40) * 1.0
    labels[::7] = np.nan
    check_layer_norm(Chunked((10, -1)), normal(rng, (40, 2)), labels, backward=False)
    kernels.reset_mock()
    xnorm.standardize(da.ones((40, 2), chunks=(10, 2)), axis=0, by=labels).compute()
    assert kernels.call_count == 4


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_task_has_only_its_own_groups(shuffled, rng):
    def largest(length):
        labels = (rng.permutation(length) if shuffled else np.arange(length)) // 3
        y = xnorm.standardize(da.arange(length, chunks=1000, dtype="f"), axis=0, by=labels)
        results = []
        with dask.callbacks.Callback(posttask=lambda key, result, *_: results.append(result)):
            y.persist()
        carried = [*results, *dict(y.dask).values()]
        return max(len(cloudpickle.dumps(one)) for one in carried)

    assert largest(18_000) < 1.5 * largest(3000)


def test_with_sorted_labels_a_chunk_waits_only_for_its_neighbours():
    read, labels = set(), np.where(np.arange(400) % 9, np.arange(400) // 15, np.nan)

    def noted(block, block_id=None):
        read.add(block_id[0])
        return block

    x = da.arange(400.0, chunks=20).map_blocks(noted, meta=np.empty(0))
    found = xnorm.standardize(x, by=labels).blocks[10].compute()
    assert_allclose(found, xnorm.standardize(np.arange(400.0), by=labels)[200:220], atol=1e-12)
    assert read <= {*range(8, 13)}
