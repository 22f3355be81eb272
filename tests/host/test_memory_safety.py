"""The host kernels touch nothing outside their arrays and scratch.

Everything lies against a protected page, so a stray access ends the process. Scratch and results
start out as NaNs, so a read before the first write spoils the values.
"""

import collections
import contextlib
import ctypes
import math
import mmap
import os
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.float8 import check_scaled
from tests.support.formats import FORMATS, tiled, varied
from tests.support.groups import each_group, uneven_labels
from tests.support.host_checks import check_dropout, check_rotation, check_spaced, check_transposed
from tests.support.samples import GEOMETRIES, Case, each, normal
from xnorm._api.groups.partition import Partition
from xnorm._core import plan
from xnorm._host import launcher
from xnorm._host.llvm import compiler, objects
from xnorm._libraries import numpy

pytestmark = pytest.mark.thorough

if os.name != "posix":
    pytest.skip("needs mprotect", allow_module_level=True)

libc = ctypes.CDLL(None)
libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
FENCE = 256 * mmap.PAGESIZE

# The lengths leave a tail after the vectors of every width.
FAMILIES = {
    "rows": lambda n: Case("layer_norm", (5, 16 + n)),
    "columns": lambda n: Case("layer_norm", (2, 35, 8 + n), {"axis": 1}),
    "groups_first": lambda n: Case("group_norm", (2, 6, 16 + n), {"num_groups": 3}),
    "groups_last": lambda n: Case(
        "group_norm", (2, 35, 3 * (2 + n)), {"num_groups": 3, "channel_axis": -1}
    ),
    "small_images": lambda n: Case("batch_norm", (13, 5, 2 + n)),
}
TAILS = (0, 1, 7, 15, 16, 27, 47)
LARGE = {
    "full_row_tiles": Case("layer_norm", (8193, 17)),
    "pieces_of_rows": Case("layer_norm", (35, 16385)),
    "pieces_of_few_rows": Case("layer_norm", (2, 140_001)),
    "short_rows": Case("layer_norm", (50_001, 3)),
    "full_column_tiles": Case("layer_norm", (2, 33, 2049), {"axis": 1}),
    "pieces_of_columns": Case("layer_norm", (1, 1025, 513), {"axis": 1}),
    "pieces_of_groups_first": Case("group_norm", (1, 6, 33_001), {"num_groups": 2}),
    "full_group_tiles": Case("group_norm", (3, 99, 1022), {"num_groups": 146, "channel_axis": -1}),
    "full_tiles_of_images": Case("batch_norm", (600, 257, 4)),
    "widest_groups": Case("group_norm", (1, 1025, 768), {"num_groups": 3, "channel_axis": -1}),
}


def fenced(like, side):
    """An array of this layout, full of NaNs, whose first or last byte borders a protected page."""
    low, high = byte_bounds(like)
    inside = math.ceil((high - low) / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * FENCE), np.uint8)
    memory[FENCE:-FENCE] = 0xFF
    for fence in (memory[:FENCE], memory[-FENCE:]):
        assert libc.mprotect(fence.ctypes.data, FENCE, 0) == 0
    start = FENCE + (0 if side == "start" else inside - (high - low))
    return np.ndarray(like.shape, like.dtype, memory, start + like.ctypes.data - low, like.strides)


class Fenced(backends.Host):
    """The host backend on fenced copies, with fenced results and scratch."""

    def __init__(self, side):
        self.side = side
        self.blocks = collections.deque(maxlen=2)

    def from_numpy(self, array, writable=False):
        copy = fenced(array, self.side)
        copy[...] = array
        return super().from_numpy(copy, writable)

    def allocator(self, layout):
        like = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
        return lambda: fenced(like, self.side)

    def memory(self, size):
        """In place of the launcher's own, of which it needs two blocks at a time."""
        # The scratch has a spare cache line in which to align itself. One byte less makes it
        # start just past a line, and so end at the fence. The other block ends in padding.
        self.blocks.append(fenced(np.empty(size - (self.side == "end"), np.uint8), self.side))
        return self.blocks[-1].ctypes.data


def launcher_with(allocate):
    """The real launcher, but for where its memory comes from."""

    @contextlib.contextmanager
    def memory(size):
        address = size.code.integer(ctypes.cast(allocate, ctypes.c_void_p).value)
        yield size.code.call_address("ptr", address.cast("inttoptr", "ptr"), size)

    target = compiler.host()
    with mock.patch.object(objects, "memory", memory):
        compiled = compiler.compiled(launcher.generate(target), target)
    return objects.builtin("fenced", compiler.link(compiled, target))


@pytest.fixture(params=["start", "end"])
def host(request, monkeypatch):
    host = Fenced(request.param)
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(host.memory)
    launch = launcher_with(allocate)
    monkeypatch.setattr(numpy, "allocator", host.allocator)
    monkeypatch.setattr(launcher, "compiled", lambda: launch)
    plan.forget_all()
    yield host
    plan.forget_all()
    assert host.blocks, "the kernels' scratch was not fenced"


@pytest.mark.parametrize(("side", "outside"), [("start", -1), ("end", 12)])
def test_the_fence_stops_one_stray_byte(side, outside):
    """The operating system reports the fault, where a kernel would crash."""
    array = fenced(np.empty(3, np.float32), side)
    pipe = os.pipe()
    written = [
        libc.write(pipe[1], ctypes.c_void_p(array.ctypes.data + offset), ctypes.c_size_t(1))
        for offset in (0, 11, outside)
    ]
    for end in pipe:
        os.close(end)
    assert written == [1, 1, -1]


@each(FAMILIES)
def test_forward_and_backward(host, case, dtype, rng):
    for one in map(case, TAILS):
        one.check(host, rng, normal(rng, one.shape, dtype))


@each(FAMILIES)
def test_statistics_returned_saved_and_given(host, case, rng):
    for one in map(case, TAILS):
        x, dy, options = normal(rng, one.shape), normal(rng, one.shape), one.options(rng)
        _, stats = check(host, one.function, x, return_stats=True, **options)
        check(host, one.backward, dy, x, stats=stats, dresidual=x, out=dy, **options)
        one.check(host, rng, x, mean=stats.mean, var=stats.var)


def test_statistics_of_short_slices(host, rng):
    for rows in (2, 7, 8, 9, 521):
        x, dy = normal(rng, (2, rows, 3))
        _, stats = check(host, "layer_norm", x, return_stats=True)
        check(host, "layer_norm_backward", dy, x, stats=stats)


@each(FAMILIES, "rows", "columns")
def test_totals_and_norms(host, case, rng):
    for one in map(case, TAILS):
        x, residual = normal(rng, one.shape, "bfloat16"), normal(rng, one.shape)
        check(host, "add_rms_norm", x, residual, out=x, **one.slicing)
        check(host, "l2_normalize", x, return_norm=True, **one.slicing)


@each(FAMILIES)
def test_bytes_and_operands(host, case, rng):
    for one in map(case, TAILS):
        x = rng.integers(0, 256, one.shape, np.uint8)
        post = [("multiply", normal(rng, one.shape[-1], "float16", std=40))]
        check(host, one.function, x, dtype="int8", post=post, **one.slicing)


@each(FAMILIES, "rows", "columns", "groups_last")
def test_reversed_strides(host, case, rng):
    for one in map(case, TAILS):
        x = np.flip(normal(rng, one.shape))
        one.check(host, rng, x, dy=x, out=np.flip(np.empty_like(x)))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64"])
def test_transposed_and_spaced_arrays(host, dtype, rng):
    check_transposed(host, rng, dtype)
    check_spaced(host, rng, dtype)


@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (67, 16385)),
        Case("layer_norm", (1, 515, 301), {"axis": 1}),
        Case("group_norm", (1, 515, 303), {"num_groups": 101, "channel_axis": -1}),
    ],
    ids=["rows", "columns", "groups"],
)
def test_full_buffers_of_transposed_pieces(host, case, rng):
    x, dy = normal(rng, (2, *case.shape))
    dy, out = np.asfortranarray(dy), np.empty(x.shape, x.dtype, order="F")
    check(host, case.backward, dy, x, out=out, **case.options(rng))


@pytest.mark.parametrize("threads", [1, 5])
@each(LARGE)
def test_tiles_pieces_and_tasks(host, case, threads, set_threads, rng):
    set_threads(threads)
    case.check(host, rng, normal(rng, case.shape))


@each(GEOMETRIES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.usefixtures("always_bypassing")
def test_stores_past_the_caches(host, case, dtype, rng):
    case.check(host, rng, normal(rng, case.shape, dtype))
    uneven = case._replace(shape=(*case.shape[:-1], 3 * 15))
    uneven.check(host, rng, normal(rng, uneven.shape, dtype))


@each(FAMILIES, "rows", "groups_first")
def test_dy_kept_between_the_passes(host, case, rng):
    pieces = Case("group_norm", (1, 24, 20_001), {"num_groups": 8})
    for one in (*map(case, TAILS), pieces):
        one.check(host, rng, normal(rng, one.shape), post=[("silu",)])


@each(FAMILIES)
def test_masks(host, case, rng):
    for one in map(case, TAILS):
        one.check(host, rng, normal(rng, one.shape), where=rng.random(one.shape) < 0.7)


@pytest.mark.parametrize("block", [True, 32])
def test_dynamic_scales(host, block, rng):
    for width in [*(16 + n for n in TAILS), 16384, 16385] if block is True else [32, 96]:
        check_scaled(host, "rms_norm", normal(rng, (5, width), "float8_e5m2"), block=block)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("order", "CF")
def test_block_formats(host, form, order, rng):
    for width in (2, 30, 8 * 32, 9 * 32 + 10, 16384 + 66):
        x = np.asarray(varied(rng, (11, width)), order=order)
        assert_same_bits(form.call(host, "elementwise", x, None), form.quantize(x))


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_tiled_scales(host, form, rng):
    for shape in [(1, 2), (128, 4 * 32), (131, 9 * 32 + 10)]:
        y, scales = form.quantize(x := varied(rng, shape))
        found = form.call(host, "elementwise", x, None, scale_layout="128x4")
        assert_same_bits(found, (y, tiled(scales)))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("beyond", [0, 11])
def test_rotations(host, interleaved, beyond, rng):
    for pairs in (1, 5, 16, 23, 64):
        x, dy = normal(rng, (2, 5, 2 * pairs + beyond), "float16")
        keywords = {"interleaved": interleaved} | ({"width": 2 * pairs} if beyond else {})
        check_rotation(host, x, dy, [("rotate", *normal(rng, (2, 5, pairs)), keywords)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_dropout(host, dtype, rng):
    for tail in TAILS:
        check_dropout(host, *normal(rng, (2, 5, 64 + tail), dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("width", [17, 136, 1301])
def test_where_out_starts_and_how_it_is_stored_change_no_bit(dtype, width, request, rng):
    x = normal(rng, (5, width), dtype)
    expected = xnorm.layer_norm(x)
    memory = fenced(np.empty(x.nbytes + 64, np.uint8), "end")
    for bypassing in (False, True):
        if bypassing:
            request.getfixturevalue("always_bypassing")
        for start in (0, 1, 8, 16, 32, 64):
            memory[:] = 0xFF
            out = np.ndarray(x.shape, x.dtype, memory, start)
            assert_same_bits(xnorm.layer_norm(x, out=out), expected)
            assert (np.delete(memory, slice(start, start + x.nbytes)) == 0xFF).all()


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 65])
def test_short_rows_side_by_side(host, rows, rng):
    for width in (8, 16, 24, 128):
        x, dy = normal(rng, (2, rows, width))
        x[-1] += 1000
        y = check(host, "layer_norm", x)
        assert_same_bits(y, np.concatenate([host.call("layer_norm", row[None]) for row in x]))
        dx = check(host, "layer_norm_backward", dy, x, x[0]).dx
        assert_same_bits(host.call("layer_norm_backward", dy[-1:], x[-1:], x[0]).dx, dx[-1:])


def spread(shape, dtype, value):
    """A buffer with a gap after each element, and its axes reversed in order and direction."""
    whole = np.full([2 * size for size in shape[::-1]], value, dtype)
    return whole.T[(slice(None, None, -2),) * len(shape)]


BUFFERED = {name: case(27) for name, case in FAMILIES.items()} | {
    "blocks_of_rows": Case("layer_norm", (1100, 67)),
    "pieces_of_two_axes": Case("layer_norm", (3, 5, 16385), {"axis": (1, 2)}),
    "pieces_of_columns": LARGE["pieces_of_columns"],
    "pieces_of_groups": LARGE["pieces_of_groups_first"],
    "batch_first": Case("batch_norm", (40, 3, 601)),
    "batch_last": Case("batch_norm", (2100, 35), {"channel_axis": -1}),
}


@each(BUFFERED)
def test_strided_buffers(host, case, rng):
    x, dy, options = normal(rng, case.shape), normal(rng, case.shape), case.options(rng)
    _, stats = check(host, case.function, x, return_stats=True, **options)
    buffers = [spread(one.shape, np.float64, np.nan) for one in stats]
    host.call(case.function, x, stats_out=tuple(buffers), **options)
    np.testing.assert_allclose(buffers, stats, rtol=1e-6)

    _, *gradients = check(host, case.backward, dy, x, **options)
    buffers = [spread(one.shape, np.float64, 3) for one in gradients]
    host.call(case.backward, dy, x, grads_out=tuple(buffers), accumulate=True, **options)
    np.testing.assert_allclose(np.subtract(buffers, 3), gradients, rtol=1e-5, atol=1e-3)


@each(BUFFERED, "batch_first", "batch_last")
def test_strided_running_statistics(host, case, rng):
    x, running = normal(rng, case.shape), [spread(case.parameter_shape, "f4", 0) for _ in "mv"]
    host.call("batch_norm", x, running=tuple(running), momentum=1.0, **case.slicing)
    others = (0, 2)[: x.ndim - 1]
    expected = x.mean(others, float), x.var(others, float, ddof=1)
    np.testing.assert_allclose(running, expected, rtol=1e-5, atol=1e-6)


@each(BUFFERED, *FAMILIES, "blocks_of_rows", "pieces_of_groups")
def test_operand_gradients(host, case, rng):
    """Of operands that are added after the norm, each is a sum of dy."""
    x, dy = normal(rng, case.shape), normal(rng, case.shape)
    shapes = [case.shape, case.shape[-1:], (*case.shape[:-1], 1)]
    post = [("add", spread(shape, np.float32, 1)) for shape in shapes]
    _, found = host.call(case.backward, dy, x, post=post, return_operand_grads=True, **case.slicing)
    leading = tuple(range(x.ndim - 1))
    expected = dy, dy.sum(leading, float), dy.sum(-1, float, keepdims=True)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("kind", ["unsorted", "sorted", "missing"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((47,), 0), ((70_001,), 0), ((35, 27), 0), ((4099, 27), 0), ((35, 27), (0, 1))],
)
def test_groups(host, shape, axis, kind, rng, monkeypatch):
    arrays = Partition.arrays
    monkeypatch.setattr(Partition, "arrays", lambda *a: tuple(map(host.from_numpy, arrays(*a))))
    labels = np.where(
        rng.random(shape[0]) < 0.9, 5, uneven_labels(rng, shape[0], 3, kind == "missing")
    )
    labels[-1] = np.nan if kind == "missing" else 99
    x, weight = normal(rng, shape), normal(rng, (1, *shape[1:]))
    for group in each_group(host, x, np.sort(labels) if kind == "sorted" else labels, 0)[-2:]:
        check(group, "layer_norm", group.x, weight, axis=axis, return_stats=True)
        check(group, "layer_norm_backward", normal(rng, group.x.shape), group.x, weight, axis=axis)
