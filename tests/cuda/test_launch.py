"""What a CUDA call launches, where, and how many bytes it moves."""

import dataclasses
import math

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import backends, bounds
from tests.support.cuda_tools import cupy, dry_run, empty, emulated, with_settings, without_clusters  # noqa: F401
from tests.support.emulator import EmulatorError, launch, to_device, to_host, traffic
from tests.support.formats import FORMATS
from tests.support.samples import Case, each, normal
from xnorm._cuda import launches, runtime, settings

# ruff: noqa: F811

FAMILIES = {
    "rows": Case("layer_norm", (70, 1024)),
    "columns": Case("layer_norm", (4, 96, 160), {"axis": 1}),
    "long_rows": Case("rms_norm", (3, 40000)),
    "groups_first": Case("group_norm", (2, 8, 96, 96), {"num_groups": 2}),
    "groups_last": Case("group_norm", (2, 32, 32, 24), {"num_groups": 2, "channel_axis": -1}),
    # On a GPU without clusters
    "split_rows": Case("rms_norm", (3, 40000)),
    "split_groups": Case("group_norm", (2, 8, 96, 96), {"num_groups": 2}),
}
SPLIT = "split_{0}_measure split_{0}_apply"
SPLIT_BACKWARD = "split_{0}_measure split_{0}_project split_{0}_apply merge_gradients"
STRATEGIES = {
    "rows": ("rows", "rows merge_gradients"),
    "columns": ("columns", "columns merge_gradients"),
    "long_rows": ("cluster_rows", "cluster_rows"),
    "groups_first": ("cluster_rows", "cluster_rows merge_gradients"),
    "groups_last": (SPLIT.format("columns"), SPLIT_BACKWARD.format("columns")),
    "split_rows": (
        SPLIT.format("rows"),
        "split_rows_measure split_rows_project merge_project split_columns_apply",
    ),
    "split_groups": (SPLIT.format("rows"), SPLIT_BACKWARD.format("rows")),
}
each_family = pytest.mark.parametrize("family", FAMILIES, indirect=True)


@pytest.fixture
def family(request, emulated):
    if request.param.startswith("split"):
        request.getfixturevalue("without_clusters")
    return request.param


def on_device(case, rng, device=0):
    """x, dy, and the options."""
    options = {
        name: to_device(value, device) if isinstance(value, np.ndarray) else value
        for name, value in case.options(rng).items()
    }
    return (*(to_device(normal(rng, case.shape), device) for _ in range(2)), options)


def both_ways(case, x, dy, options):
    return getattr(xnorm, case.function)(x, **options), getattr(xnorm, case.backward)(
        dy, x, **options
    )


@each_family
def test_names_say_operation_strategy_and_dtype(dry_run, family):
    case = FAMILIES[family]
    x, weight = empty(case.shape, "float32"), empty(case.parameter_shape)
    both_ways(case, x, x, case.slicing | {"weight": weight})
    assert [each.name for each in dry_run.launches] == [
        f"{function}_{strategy}_{x.dtype}"
        for function, strategies in zip(
            (case.function, case.backward), STRATEGIES[family], strict=True
        )
        for strategy in strategies.split()
    ]


def test_given_statistics_take_one_pass(dry_run):
    xnorm.rms_norm(empty((1, 4)), var=empty((1, 1)))
    assert [each.name for each in dry_run.launches] == ["rms_norm_given_rows_apply_float32"]


def test_launches_lie_in_a_range_named_for_the_function(dry_run, monkeypatch):
    around = []
    monkeypatch.setattr(launch, "run", lambda *_, **__: around.append(tuple(dry_run.open_ranges)))
    x = empty((2, 400000))
    xnorm.l2_normalize(x)
    xnorm.rms_norm(x[:1, :2], var=x[:1, :1])
    assert around == [("l2_normalize",)] * 2 + [("rms_norm",)]
    assert list(dry_run.ranges) == ["l2_normalize", "rms_norm"]
    assert not dry_run.open_ranges


def test_a_failed_launch_closes_its_range(dry_run, monkeypatch):
    def fail(*_):
        raise EmulatorError("no luck")

    monkeypatch.setattr(launch, "run", fail)
    with pytest.raises(EmulatorError, match="no luck"):
        xnorm.rms_norm(empty((2, 8)))
    assert list(dry_run.ranges) == ["rms_norm"]
    assert not dry_run.open_ranges


def test_all_happens_on_the_device_of_x(emulated, rng):
    case = FAMILIES["rows"]
    x, dy, options = on_device(case, rng, device=1)
    y, gradients = both_ways(case, x, dy, options | {"bias": [0.5] * x.shape[1]})
    assert {array.device.id for array in (y, *gradients)} == {1}
    assert {each.device for each in emulated.launches} == {1}
    assert cupy.empty(1).device.id == 0


def test_overlap_of_arrays_that_were_imported_one_by_one(emulated, rng):
    def imported(view):
        memory = cupy.cuda.UnownedMemory(view.data.ptr, view.nbytes, view, 0)
        return cupy.ndarray(view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, 0))

    rows = normal(rng, (41, 64))
    memory = to_device(rows)
    y = xnorm.rms_norm(imported(memory[:-1]), out=imported(memory[1:]))
    bounds.judge(to_host(y), "rms_norm", rows[:-1])
    assert emulated.copies


@pytest.mark.parametrize("batches", [(2, 7, 3, 5), (2000, 70000, 300, 50)], ids=["few", "many"])
def test_new_shapes_share_a_kernel(dry_run, batches):
    """Blocks that each have a multiprocessor take another, which loads the weight sooner."""
    for rows, width in zip(batches, (8, 768, 1000, 4096), strict=True):
        xnorm.layer_norm(empty((rows, width)), empty(width))
    assert len({each.source for each in dry_run.launches}) == 1


HUGE = {
    "many_rows": Case("layer_norm", (2**31 + 5, 3)),
    "wide_rows": Case("layer_norm", (2**21 + 1, 4096)),
    "one_row": Case("rms_norm", (1, 2**33 + 1)),
    "columns": Case("layer_norm", (3, 2**31 + 1), {"axis": 0}),
    "tall_columns": Case("layer_norm", (2**31 + 1, 4), {"axis": 0}),
    "groups_first": Case("group_norm", (70000, 64, 32, 32), {"num_groups": 2}),
    "groups_last": Case("group_norm", (70000, 32, 32, 64), {"num_groups": 8, "channel_axis": -1}),
}


@each(HUGE)
def test_grids_cover_more_than_2_to_the_32_elements(dry_run, case, monkeypatch):
    planned, launch_of = [], launches.Kernel.launch

    def noted(kernel, size, grid, scratch):
        planned.append((kernel.walk.extent(size), grid, launch_of(kernel, size, grid, scratch)))
        return planned[-1][-1]

    monkeypatch.setattr(launches.Kernel, "launch", noted)
    x = empty(case.shape, "float16")
    both_ways(case, x, x, case.slicing | {"weight": empty(case.parameter_shape)})
    assert x.size > 2**32
    assert len(planned) == len(dry_run.launches)
    for extent, grid, (kernel, (blocks,), block, *_) in planned:
        assert 0 < blocks < 2**31
        assert math.prod(block) <= 1024
        assert max(extent) < 2**31 or "#define WIDE_INDEX 1" in kernel.code
        if "merge" not in kernel.name:
            assert math.prod(extent) == x.size
            assert grid.steps <= settings.SETTINGS.most_steps
            per_thread = grid.steps * (64 if "split" not in kernel.name else 8)
            assert blocks * math.prod(block) * per_thread >= x.size


@each(FAMILIES, "rows", "long_rows")
def test_offsets_beyond_32_bits(without_clusters, case, rng, monkeypatch):
    """The rows lie gigabytes apart, in memory that is touched nowhere else."""
    monkeypatch.setattr("tests.support.emulator.memory.POISON_LIMIT", 0)
    values = normal(rng, (3, case.shape[1]))
    memory = empty((3, 2**29 + 2**20))
    x = memory[:, : values.shape[1]]
    runtime.copy_into(x, to_device(values))
    getattr(xnorm, case.function)(x, out=x)
    y = np.array([to_host(row) for row in x])
    bounds.judge(y, case.function, values)


@each(FAMILIES, "rows", "groups_last")
def test_64_bit_indices(emulated, case, rng, monkeypatch):
    monkeypatch.setattr(launches, "_MOST_32_BIT", 0)
    case.check(backends.get("cuda"), rng, normal(rng, case.shape))
    assert all("#define WIDE_INDEX 1" in each.source for each in emulated.launches)


def test_more_than_65535_blocks(emulated, rng, monkeypatch):
    one_warp = dataclasses.replace(settings.SETTINGS.rows[0], blocks=(settings.Block(32),), packs=1)
    with_settings(monkeypatch, rows=(one_warp,))
    x = np.broadcast_to(normal(rng, 68), (2**16 + 3, 68))
    y = backends.get("cuda").call("rms_norm", x)
    assert emulated.launches[0].grid[0] > 65535
    bounds.judge(y[-1], "rms_norm", x[-1])
    assert (y == y[-1]).all()


@pytest.mark.parametrize(
    ("case", "weight_shape"),
    [
        (Case("layer_norm", (900, 40)), (40,)),
        (Case("layer_norm", (3, 200, 40)), (3, 1, 40)),
        (Case("rms_norm", (30, 37, 40)), (37, 40)),
        (Case("layer_norm", (40, 12, 40), {"axis": 1}), (12,)),
        (Case("instance_norm", (30, 3, 3, 40), {"channel_axis": -1}), (40,)),
    ],
    ids=["shared", "per_sample", "per_head", "columns", "instances"],
)
def test_persistent_blocks_take_many_steps(emulated, case, weight_shape, rng, monkeypatch):
    monkeypatch.setattr(emulated, "multiprocessors", 1)
    with_settings(monkeypatch, most_steps=5)
    weight = normal(rng, weight_shape)
    case.check(backends.get("cuda"), rng, normal(rng, case.shape), weight=weight, bias=weight)
    assert "merge_gradients" in emulated.launches[-1].name


# How often x is read forward, and x and dy backward with saved statistics. The columns of a split
# slice read the start of each piece again, from the cache, for a pivot: a small image's quarter.
READS = {
    "rows": (1, 1),
    "columns": (1, 1),
    "long_rows": (1, 1),
    "groups_first": (1, 1),
    "split_rows": (2, 2),
    "split_groups": (2, 2),
    "groups_last": (2.25, 2),
}


@each_family
def test_bytes_moved(emulated, family, rng):
    case = FAMILIES[family]
    x, dy, options = on_device(case, rng)

    def in_sizes_of_x(counts, *arrays):
        return tuple(counts[array.data.mem.ptr] / x.nbytes for array in arrays)

    def of_temporaries(counts, *others):
        arrays = [a for a in (*others, *options.values()) if isinstance(a, cupy.ndarray)]
        return counts.total() / x.nbytes - sum(in_sizes_of_x(counts, *arrays))

    def show(direction, streamed, *results):  # for docs/performance.md
        moved = sum(in_sizes_of_x(loaded + stored, *streamed)) / len(streamed)
        written = of_temporaries(stored, streamed[-1], *results)
        print(f"\n{family} {direction}: {moved:.2f} of the minimum, temporaries {written:.1%} of x")

    forward_reads, backward_reads = READS[family]
    with traffic.counting() as (loaded, stored):
        y, stats = getattr(xnorm, case.function)(x, **options, return_stats=True)
    show("forward", (x, y), *stats)
    assert in_sizes_of_x(loaded, x, y) == (forward_reads, 0)
    assert in_sizes_of_x(stored, x, y) == (0, 1)
    assert of_temporaries(stored, y, *stats) < 0.05

    with traffic.counting() as (loaded, stored):
        dx, *others = getattr(xnorm, case.backward)(dy, x, **options, stats=stats)
    show("backward", (x, dy, dx), *others)
    assert in_sizes_of_x(loaded, x, dy, dx) == (backward_reads, backward_reads, 0)
    assert in_sizes_of_x(stored, x, dy, dx) == (0, 0, 1)
    assert of_temporaries(stored, dx, *others) < 0.15


def bytes_of(counts, array):
    return counts[array.data.mem.ptr] / array.nbytes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case("rms_norm", (2, 2**18)), "bfloat16"),
        (Case("layer_norm", (2, 2**18)), "bfloat16"),
        (Case("group_norm", (1, 20, 96, 96), {"num_groups": 2}), "float32"),
    ],
    ids=["rms_rows", "rows", "groups"],
)
def test_the_longest_slices_of_a_cluster_are_read_once(emulated, case, dtype, rng):
    values, dy, options = *normal(rng, (2, *case.shape), dtype), case.options(rng, dtype)
    x, on_gpu = (
        to_device(values),
        {n: to_device(v) if np.ndim(v) else v for n, v in options.items()},
    )
    with traffic.counting() as (loaded, _):
        y, stats = getattr(xnorm, case.function)(x, **on_gpu, return_stats=True)
        assert bytes_of(loaded, x) == 1
        gradients = getattr(xnorm, case.backward)(to_device(dy), x, **on_gpu, stats=stats)
        assert bytes_of(loaded, x) == 2
    bounds.judge(to_host(y), case.function, values, **options)
    bounds.judge(backends.get("cuda").results(gradients), case.backward, dy, values, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("width", [4095, 4096, 20001, 20002, 40000, 50257])
def test_16_bit_rows_with_dresidual_are_right_at_ragged_widths_too(emulated, width, rng):
    cuda, (x, dy, dresidual) = backends.get("cuda"), normal(rng, (3, 9, width), "bfloat16")
    weight = normal(rng, width, "bfloat16")
    bounds.check(cuda, "rms_norm", x, weight=weight)
    bounds.check(cuda, "rms_norm_backward", dy, x, weight=weight, dresidual=dresidual)
    assert not any("split" in each.name for each in emulated.launches)


@pytest.mark.parametrize("side", ["pre", "post"])
@pytest.mark.parametrize(
    "family",
    ["rows", *(pytest.param(name, marks=pytest.mark.thorough) for name in list(FAMILIES)[1:])],
    indirect=True,
)
def test_a_gate_and_its_gradient_move_no_more_than_x(emulated, family, side, rng):
    case = FAMILIES[family]
    x, dy, options = on_device(case, rng)
    z = to_device(normal(rng, case.shape))
    options[side] = xnorm.post.gate(z)
    forward_reads, backward_reads = READS[family]

    with traffic.counting() as (loaded, stored):
        y, stats = getattr(xnorm, case.function)(x, **options, return_stats=True)
    assert bytes_of(loaded, x) == forward_reads
    assert bytes_of(loaded, z) == (forward_reads if side == "pre" else 1)
    assert (bytes_of(loaded, y), bytes_of(stored, y)) == (0, 1)
    assert stored.total() < 1.05 * x.nbytes

    with traffic.counting() as (loaded, stored):
        (dx, *_), (dz,) = getattr(xnorm, case.backward)(
            dy, x, **options, stats=stats, return_operand_grads=True
        )
    assert [bytes_of(loaded, a) for a in (dy, z, dx, dz)] == [backward_reads] * 2 + [0, 0]
    # A rounded mean will not do for `post`, so a split slice is measured again.
    measures = side == "post" and case.centered
    assert bytes_of(loaded, x) == backward_reads + (forward_reads - 1) * measures
    assert [bytes_of(stored, a) for a in (dx, dz)] == [1, 1]


@pytest.mark.parametrize(
    ("width", "block"), [(64, 32), (4096, True), (4096, 128), (2**16, True), (2**18, 256)]
)
def test_dynamic_scales_take_the_one_pass_of_a_plain_add(emulated, width, block, rng):
    x, residual = (to_device(normal(rng, (2, width), "bfloat16")) for _ in range(2))
    with traffic.counting() as (loaded, stored):
        y, total, _ = xnorm.add_rms_norm(x, residual, dtype="int8", dynamic_scale=block)
    assert len(emulated.launches) == 1
    assert [bytes_of(loaded, a) for a in (x, residual, total, y)] == [1, 1, 0, 0]
    assert [bytes_of(stored, a) for a in (total, y)] == [1, 1]


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_in_place_reads_and_writes_its_heads_once(emulated, interleaved, rng):
    qkv, weight = (to_device(normal(rng, shape, "bfloat16")) for shape in [(9, 8, 128), 128])
    tables = (to_device(normal(rng, (9, 1, 64), "bfloat16")) for _ in range(2))
    q, step = qkv[:, :4], xnorm.post.rotate(*tables, interleaved=interleaved)
    with traffic.counting() as (loaded, stored):
        xnorm.rms_norm(q, weight, post=step, out=q)
    assert len(emulated.launches) == 1
    assert (bytes_of(loaded, q), bytes_of(stored, q), stored.total()) == (1, 1, q.nbytes)


@pytest.mark.parametrize(("name", "per_byte"), [("MXFP8", 1), ("NVFP4", 2)])
def test_a_block_format_takes_the_one_pass_of_a_plain_add(emulated, name, per_byte, rng):
    form, (x, residual) = (
        FORMATS[name],
        (to_device(normal(rng, (2, 4096), "bfloat16")) for _ in "xr"),
    )
    out, scale_out = (empty((2, 4096 // n), "uint8") for n in (per_byte, form.block))
    with traffic.counting() as (loaded, stored):
        results = xnorm.add_rms_norm(x, residual, out=out, scale_out=scale_out, **form.keywords)
    assert len(emulated.launches) == 1
    assert [bytes_of(loaded, a) for a in (x, residual, *results)] == [1, 1, 0, 0, 0]
    assert [bytes_of(stored, a) for a in results] == [1, 1, 1]


@pytest.mark.parametrize("width", [768, 1152], ids=["dropout", "gate"])
def test_steps_before_an_add_take_no_further_pass(emulated, width, rng):
    x, residual = (to_device(normal(rng, (2, 3, width), "bfloat16")) for _ in range(2))
    gate, scale, shift = (to_device(normal(rng, (2, 1, width), "bfloat16")) for _ in range(3))
    steps = {"pre": xnorm.post.multiply(gate), "post": xnorm.post.modulate(scale, shift)}
    if width == 768:
        steps = {"pre": xnorm.post.dropout(0.1, 5)}
    with traffic.counting() as (loaded, stored):
        y, total = xnorm.add_layer_norm(x, residual, **steps)
    assert len(emulated.launches) == 1
    assert [bytes_of(loaded, a) for a in (x, residual, total, y)] == [1, 1, 0, 0]
    assert stored.total() == y.nbytes + total.nbytes


@pytest.mark.parametrize("function", ["moments", "l2_norm"])
@pytest.mark.parametrize("shape", [(70, 1024), (2, 300_000)], ids=["resident", "split"])
def test_statistics_alone_read_x_once_and_write_little(emulated, function, shape, rng):
    x = to_device(normal(rng, shape))
    with traffic.counting() as (loaded, stored):
        getattr(xnorm, function)(x)
    assert bytes_of(loaded, x) == 1
    assert stored.total() < 0.01 * x.nbytes


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_a_split_group_norm_takes_few_launches(dry_run, without_clusters, channel_axis):
    shape = (2, 320, 128, 128) if channel_axis == 1 else (2, 128, 128, 320)
    x, weight = empty(shape, "bfloat16"), empty(320, "bfloat16")
    options = {"channel_axis": channel_axis}
    _, stats = xnorm.group_norm(x, 32, weight, weight, return_stats=True, **options)
    assert len(dry_run.launches) == 2
    xnorm.group_norm_backward(x, x, 32, weight, weight, stats=stats, **options)
    assert len(dry_run.launches) == 2 + 3


# The second group lies in two tiles of 64 channels.
STRADDLING = Case("group_norm", (2, 600, 120), {"num_groups": 3, "channel_axis": -1})


@each({"rows": FAMILIES["split_rows"], "first": FAMILIES["split_groups"], "last": STRADDLING})
def test_a_split_slice_that_cannot_be_restored_is_measured(emulated, without_clusters, case, rng):
    cuda, options = backends.get("cuda"), case.options(rng)
    x, dy = normal(rng, case.shape, mean=3), normal(rng, case.shape)
    x[(0, ..., slice(40, 80)) if case is STRADDLING else 0] *= 1e12
    _, stats = cuda.call(case.function, x, return_stats=True, **options)
    emulated.reset()
    bounds.check(cuda, case.backward, dy, x, stats=stats, **options)
    assert not any("measure" in each.name for each in emulated.launches)


@each({"first": FAMILIES["split_groups"], "last": STRADDLING})
def test_a_merge_gives_the_same_bits_in_a_launch_of_its_own(
    emulated, without_clusters, case, rng, monkeypatch
):
    x = normal(rng, case.shape, mean=100)
    within = case.check(backends.get("cuda"), np.random.default_rng(1), x)
    with_settings(monkeypatch, block_summaries=0)
    bounds.assert_same_bits(case.check(backends.get("cuda"), np.random.default_rng(1), x), within)
    assert any("merge_project" in each.name for each in emulated.launches)


def test_saved_statistics_reach_a_pass_that_does_not_merge(emulated, rng, monkeypatch):
    with_settings(monkeypatch, block_summaries=0)
    cuda, options = backends.get("cuda"), STRADDLING.options(rng)
    x, dy = normal(rng, (2, *STRADDLING.shape))
    _, stats = cuda.call("group_norm", x, return_stats=True, **options)
    bounds.check(cuda, "group_norm_backward", dy, x, stats=stats, **options)


def test_many_summaries_are_merged_in_float64(emulated, rng, monkeypatch):
    with_settings(monkeypatch, warp_summaries=4)
    STRADDLING.check(backends.get("cuda"), rng, normal(rng, STRADDLING.shape, mean=1000))
    assert any("#define MERGES_WIDE 1" in each.source for each in emulated.launches)


def test_persistent_blocks_fill_the_device_at_hand(dry_run, monkeypatch):
    x, blocks = empty((8192, 4096)), []
    for multiprocessors in (100, 128):
        monkeypatch.setattr(dry_run, "multiprocessors", multiprocessors)
        with_settings(monkeypatch)
        xnorm.rms_norm_backward(x, x, x[0])
        blocks.append(dry_run.launches[-2].grid[0])
    assert blocks == [200, 256]


def test_persistent_blocks_follow_the_compiled_kernel(dry_run, monkeypatch):
    """Its launch bounds promise one block on a multiprocessor, and its registers may allow two."""
    x, blocks = empty((8192, 8192), "bfloat16"), []
    for at_once in (128, 256):
        monkeypatch.setattr(runtime, "occupancy", lambda *_, found=at_once: found)
        with_settings(monkeypatch)
        xnorm.rms_norm_backward(x, x, x[0])
        blocks.append(dry_run.launches[-2].grid[0])
    assert blocks == [128, 256]


@pytest.mark.parametrize(
    ("largest", "forward", "backward"),
    [(4, "cluster", "split"), (1, "split", "split")],
)
def test_a_cluster_that_does_not_fit_is_split(
    emulated, largest, forward, backward, rng, monkeypatch
):
    monkeypatch.setattr(emulated, "largest_cluster", largest)
    case = FAMILIES["long_rows"]
    x, dy, options = *normal(rng, (2, *case.shape)), case.options(rng)
    for function, arrays, strategy in [
        (case.function, (x,), forward),
        (case.backward, (dy, x), backward),
    ]:
        emulated.reset()
        bounds.check(backends.get("cuda"), function, *arrays, **options)
        assert emulated.launches[0].name.startswith(f"{function}_{strategy}_rows")


@pytest.mark.parametrize(
    ("pixels", "channels", "least_blocks"), [(16, 1280, 40), (32, 640, 80), (64, 320, 160)]
)
def test_two_channels_last_images_spread_over_the_device(
    dry_run, pixels, channels, least_blocks, monkeypatch
):
    monkeypatch.setattr(dry_run, "multiprocessors", 132)
    x, weight = empty((2, pixels, pixels, channels), "bfloat16"), empty(channels, "bfloat16")
    options = {"num_groups": 32, "weight": weight, "channel_axis": -1, "post": "silu"}
    both_ways(Case("group_norm", x.shape), x, x, options)
    for one in dry_run.launches:
        if "merge" not in one.name:
            assert one.grid[0] >= (max(least_blocks, 80) if "apply" in one.name else least_blocks)


def test_shorter_pieces_of_the_last_pass_change_no_bit(emulated, rng, monkeypatch):
    case, found, blocks = Case("group_norm", STRADDLING.shape), [], []
    x, dy, options = on_device(STRADDLING, rng)
    for multiprocessors in (1, 132):
        monkeypatch.setattr(emulated, "multiprocessors", multiprocessors)
        with_settings(monkeypatch)
        y, gradients = both_ways(case, x, dy, options)
        found.append((y, gradients[:1]))
        blocks.append(emulated.launches[-2].grid[0])
    assert blocks[0] < blocks[1]
    assert_same_results(*found)


@pytest.mark.thorough
def test_many_sums_fit_a_small_shared_memory(emulated, rng, monkeypatch):
    monkeypatch.setattr(emulated, "compute_capability", (8, 6))
    monkeypatch.setattr(emulated, "shared_bytes", 99 << 10)
    (x, dy), (w, b, *operands) = normal(rng, (2, 8, 49, 64), "float16"), normal(rng, (4, 64))
    options = {"channel_axis": -1, "post": [("modulate", *operands)], "where": x[..., :1] < 9}
    _, (_, dshift) = backends.get("cuda").call(
        "instance_norm_backward", dy, x, w, b, **options, return_operand_grads=True
    )
    np.testing.assert_allclose(dshift, dy.sum((0, 1), float), atol=1e-3)


@pytest.mark.thorough
def test_gradients_that_join_in_a_batch_of_one_change_no_bit(emulated, rng, monkeypatch):
    monkeypatch.setattr(emulated, "compute_capability", (7, 5))
    monkeypatch.setattr(emulated, "shared_bytes", 64 << 10)
    (x, dy), w = normal(rng, (2, 2, 32, 3072), "float16"), normal(rng, 3072, "float16")
    scale, shift = normal(rng, (2, 2, 1, 3072), "float16")

    def first_dx(n):
        options = {"post": [("modulate", scale[:n], shift[:n])], "return_operand_grads": True}
        gradients, _ = backends.get("cuda").call(
            "layer_norm_backward", dy[:n], x[:n], w, w, **options
        )
        return gradients.dx[0]

    bounds.assert_same_bits(first_dx(1), first_dx(2))


def assert_same_results(got, expected):
    (y, gradients), (expected_y, expected_gradients) = got, expected
    for one, other in zip((y, *gradients), (expected_y, *expected_gradients), strict=True):
        bounds.assert_same_bits(to_host(one), to_host(other))


@pytest.mark.gpu
@each(FAMILIES)
def test_work_is_ordered_on_the_current_stream(case, rng):
    x, dy, options = on_device(case, rng)
    expected = both_ways(case, x, dy, options)
    late, busy = cupy.zeros_like(x), cupy.zeros(2**26)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        # A kernel on any other stream would run ahead of this, and find zeros.
        for _ in range(50):
            busy += 1
        late[...] = x
        got = both_ways(case, late, dy, options)
    assert_same_results(got, expected)


@pytest.mark.gpu
@each(FAMILIES)
def test_graph_capture(case, rng):
    x, dy, options = on_device(case, rng)
    expected = both_ways(case, x, dy, options)
    late, pool = cupy.zeros_like(x), cupy.cuda.MemoryPool()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        got = both_ways(case, late, dy, options)
        graph = stream.end_capture()
        late[...] = x
        graph.launch(stream)
    assert_same_results(got, expected)


@pytest.mark.gpu
@each(FAMILIES)
def test_second_device(case):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs a second GPU")
    first, second = (
        both_ways(case, *on_device(case, np.random.default_rng(0), device)) for device in (0, 1)
    )
    assert second[0].device.id == 1
    assert cupy.cuda.Device().id == 0
    assert_same_results(second, first)
