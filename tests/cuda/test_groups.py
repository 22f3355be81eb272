"""The CUDA kernels for groups, at each size where another launch takes over."""

import dataclasses
import re
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import backends, nvrtc, ptx
from tests.support.bounds import assert_same_bits
from tests.support.cuda_tools import dry_run, empty, emulated, with_settings  # noqa: F401
from tests.support.emulator import to_device, to_host
from tests.support.grouped_checks import check_defined, check_empty_groups, check_layer_norm
from tests.support.libraries import Chunked
from tests.support.samples import laid_out, normal
from xnorm._cuda import runtime, settings

# ruff: noqa: F811

pytestmark = pytest.mark.thorough

LAYOUTS = {
    "vector": ((), 0, (0,), [1, 31, 32, 33, 127, 128, 255, 256, 129, 4400]),
    "columns": ((61,), 0, (0, 1), [1, 3, 4, 5, 15, 16, 31, 32, 17, 290]),
    "with_columns": ((12,), (0, 1), (0, 1), [1, 10, 11, 42, 43, 86, 300]),
    "elements_innermost": ((2, 3), (0, 2), (1, 2, 0), [1, 10, 11, 42, 43, 86, 300]),
}
"""The shape of an element, the reduced axes, their order in memory, and the groups' sizes."""
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_order = pytest.mark.parametrize("gathers", [False, True], ids=["in_order", "gathered"])


@pytest.fixture
def small_pieces(emulated, monkeypatch):
    """With these, the first two layouts' longest groups take two levels of merges."""
    groups = dataclasses.replace(settings.SETTINGS.groups, steps=4)
    with_settings(monkeypatch, groups=groups, group_merges=1)
    return emulated


def drawn(rng, layout, gathers):
    element, axis, order, sizes = LAYOUTS[layout]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    x = normal(rng, (len(labels), *element), mean=100)
    return laid_out(x, order), rng.permutation(labels) if gathers else labels, axis


@each_layout
@each_order
def test_groups_of_each_size(small_pieces, rng, layout, gathers):
    check_layer_norm(backends.Cuda(), *drawn(rng, layout, gathers), backward=layout == "vector")
    launched = [re.search(r"groups_(\w+)_float", one.name)[1] for one in small_pieces.launches]
    way = "columns" if layout == "columns" else "rows"
    assert launched[:5] == [way, way, f"{way}_round1", "merge_round1", mock.ANY]
    assert (launched[4] == "merge_round1") == (layout in ("vector", "columns"))


@pytest.mark.parametrize("layout", ["vector", "columns"])
def test_a_group_s_bits_depend_on_no_other(small_pieces, rng, layout):
    x, labels, _ = drawn(rng, layout, gathers=True)
    x[labels == 1] *= 1e30  # whose further tries its neighbours must sit through

    def call(own):
        options = {"axis": 0, "by": labels[own], "return_stats": True}
        return backends.Cuda().call("layer_norm", x[own], **options)[0]

    together = call(labels >= 0)
    for label in np.unique(labels):
        assert_same_bits(call(labels == label), together[labels == label])


@pytest.mark.parametrize(
    ("element", "sizes"), [((), [511, 512, 2047, 2048, 4095]), ((61,), [63, 64, 255, 256, 511])]
)
def test_the_longest_sums_of_a_lane_keep_the_bounds(emulated, rng, element, sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    x = normal(rng, (len(labels), *element), mean=1e5)
    check_layer_norm(backends.Cuda(), x, labels, backward=False)
    check_defined(backends.Cuda(), "l1_normalize", x, labels)


def test_indices_of_64_bits(small_pieces, rng, monkeypatch):
    monkeypatch.setattr("xnorm._cuda.launches._MOST_32_BIT", 0)
    monkeypatch.setattr("xnorm._api.groups.partition.index_dtype", lambda most: np.int64)
    check_layer_norm(backends.Cuda(), *drawn(rng, "with_columns", gathers=True), backward=False)
    assert all("#define WIDE_INDEX 1" in one.source for one in small_pieces.launches)


def test_chunks_leave_summaries_and_take_those_of_whole_groups(small_pieces, rng, monkeypatch):
    dask, tasks = map(pytest.importorskip, ("dask", "xnorm._distributed.dask.tasks"))
    kernel = tasks.graph_kernel

    def on_device(like, piece, arrays, *others):
        moved = {name: to_device(np.asarray(array)) for name, array in arrays.items()}
        return [*map(to_host, kernel(like, piece, moved, *others))]

    monkeypatch.setattr(tasks, "graph_kernel", on_device)
    x, labels, _ = drawn(rng, "vector", gathers=True)
    with dask.config.set(scheduler="synchronous"):
        check_layer_norm(Chunked((3000,)), x, labels, backward=False)
    assert any("groups_rows_apply" in one.name for one in small_pieces.launches)


@pytest.mark.parametrize("architecture", [80, 100])
@pytest.mark.parametrize("layout", ["vector", "columns"])
@each_order
def test_the_ptx_is_right(small_pieces, rng, layout, gathers, architecture):
    x, labels, _ = drawn(rng, layout, gathers)
    with ptx.interpreting(architecture):
        check_layer_norm(backends.Cuda(), x, labels, backward=False)


@pytest.mark.parametrize("architecture", [80, 100])
def test_the_ptx_of_a_maximum_a_gradient_and_empty_groups(small_pieces, rng, architecture):
    x, labels, _ = drawn(rng, "with_columns", gathers=True)
    with ptx.interpreting(architecture):
        check_defined(backends.Cuda(), "softmax", x[:, 0].copy(), labels)
        check_empty_groups(backends.Cuda(), rng)


def test_no_block_has_more_than_a_piece_of_a_huge_group(dry_run):
    size, tiny = 2**33, 10**6
    by = xnorm.Groups.from_offsets([*range(tiny), size])
    with mock.patch.object(runtime, "upload", lambda array: empty(array.shape, array.dtype)):
        xnorm.standardize(empty(size), by=by)
    sweeps = [one for one in dry_run.launches if re.search("rows_(round|apply)", one.name)]
    assert [one.grid[0] for one in sweeps] == [size // 2048] * 2
    assert all("#define WIDE_INDEX 1" in one.source for one in sweeps)


@pytest.mark.parametrize(("shape", "architecture"), [((9000,), 80), ((9000, 64), 90)])
def test_the_kernels_spill_nothing_and_have_no_atomics(dry_run, shape, architecture):
    x, by = empty(shape), xnorm.Groups.from_offsets([0, 9000])
    with mock.patch.object(runtime, "upload", lambda array: empty(array.shape, array.dtype)):
        xnorm.layer_norm_backward(x, x, axis=0, by=by)
    kernels = {one.name: one.source for one in dry_run.launches}
    assert len(kernels) == 6
    for name, code in kernels.items():
        compiled = nvrtc.compile_kernels(code, architecture)[name]
        assert compiled.spill_bytes == compiled.stack_bytes == 0, name
        assert not re.search(r"\s(ATOM[GS]?|REDG?)\.", compiled.sass), name
        if "columns" in name:
            assert compiled.sass.count("LDG.E.128") >= 4, name


def test_an_empty_batch_waits_for_nothing(emulated):
    x, weight, by = empty((0, 8)), empty((1, 8)), xnorm.Groups.from_offsets([0])
    with mock.patch.object(runtime, "download") as download:
        assert xnorm.layer_norm(x, weight, axis=0, by=by).shape == x.shape
    assert not (download.called or emulated.copies or emulated.launches)


def test_a_second_call_neither_copies_nor_waits(emulated, rng):
    x, by = to_device(normal(rng, (50, 8))), xnorm.Groups(rng.integers(0, 5, 50))
    with (
        mock.patch.object(runtime, "upload", wraps=runtime.upload) as upload,
        mock.patch.object(runtime, "download", wraps=runtime.download) as download,
    ):
        xnorm.standardize(x, axis=0, by=by)
        assert upload.called
        upload.reset_mock()
        emulated.reset()
        xnorm.standardize(x, axis=0, by=by)
    assert not (upload.called or download.called or emulated.copies)
    assert [one.name for one in emulated.launches] == ["standardize_groups_columns_float32"]
