"""Inputs on which other normalization kernels are known to fail, each with its whole kind."""

import ml_dtypes
import numpy as np
import pytest

import xnorm
from tests.support import reference
from tests.support.backends import on, on_kernels
from tests.support.bounds import assert_same_bits, check, judge
from tests.support.samples import GEOMETRIES, OPERATIONS, Case, each, laid_out, normal, pairs

pytestmark = pytest.mark.thorough

# Slices this long are split among threads or blocks, and merged.
SPLIT = {
    "long_row": Case("layer_norm", (2, 70000)),
    "long_columns": Case("layer_norm", (20000, 8), {"axis": 0}),
    "long_groups_first": Case("group_norm", (1, 4, 40000), {"num_groups": 2}),
    "long_groups_last": Case("group_norm", (1, 20000, 8), {"num_groups": 2, "channel_axis": -1}),
}
CENTERED = {name: case for name, case in OPERATIONS.items() if case.centered}


def by_slice(case, values):
    """An array of the case's shape that repeats these values, one to a slice."""
    f = reference.Forward(case.function, np.zeros(case.shape, "float32"), **case.slicing)
    spread = f.from_stats(np.resize(values, f.as_stats(f.var).shape))
    return np.broadcast_to(spread, case.shape).astype(np.float64)


def at_place(case, choose):
    """Marks the first (`np.min`) or last (`np.max`) element of each slice."""
    index = np.arange(np.prod(case.shape), dtype="float32").reshape(case.shape)
    return index == reference.Forward(case.function, index, **case.slicing).over_slice(
        choose, index
    )


def dx_of(gradients):
    return gradients if isinstance(gradients, np.ndarray) else gradients.dx


@pytest.mark.parametrize(
    ("function", "x", "dtype", "options", "expected"),
    [
        ("layer_norm", 40000 + np.arange(4), "float32", {}, np.arange(-3, 4, 2) * 0.4472118),
        ("layer_norm", [1234.567] * 256, "float32", {"bias": 0}, [0] * 256),
        ("layer_norm", [1e30, -1e30], "float32", {}, [1, -1]),
        ("rms_norm", [600, 800], "float16", {}, [0.8486, 1.1318]),
        ("l2_normalize", [60000, 60000], "float16", {}, [0.7070, 0.7070]),
        ("l2_normalize", [3e-30, 4e-30], "float32", {"eps": 0}, [0.6, 0.8]),
        ("l2_normalize", [0, 0], "float16", {}, [0, 0]),
        ("l2_normalize_backward", [0.3, 0.4], "float32", {"dy": [1, 0], "eps": 1}, [1, 0]),
    ],
)
def test_known_values(backend, function, x, dtype, options, expected):
    out = np.full(len(x), np.nan, dtype)
    check(backend, function, x=np.array(x, dtype), **options, out=out)
    np.testing.assert_allclose(out, np.array(expected, dtype), rtol=1e-6)


@each(CENTERED)
def test_large_mean(backend, case, dtype, rng):
    """Up to where the values of a slice differ in their last bit alone."""
    largest = min(1 / float(ml_dtypes.finfo(dtype).eps), 3e4 if dtype == "float16" else np.inf)
    mean = by_slice(case, [1000, -largest, largest / 30, 0, 10, largest, 100])
    case.check(backend, rng, normal(rng, case.shape, dtype, mean))


def test_large_mean_channels_last(backend, rng):
    x = laid_out(normal(rng, (2, 8, 64, 64), mean=1000), (0, 2, 3, 1))
    Case("group_norm", x.shape, {"num_groups": 2}).check(backend, rng, x)


def check_outliers(backend, case, rng):
    for place in at_place(case, np.min), at_place(case, np.max):
        x = normal(rng, case.shape, mean=by_slice(case, [0, 1e4]))
        x[place] = by_slice(case, [1e4, 0])[place]
        case.check(backend, rng, x)


@each(GEOMETRIES | {"wide_rows": Case("layer_norm", (3, 4096))})
def test_outlier(backend, case, rng):
    check_outliers(backend, case, rng)


@on_kernels
@each(SPLIT)
def test_outlier_in_long_slices(backend, case, rng):
    check_outliers(backend, case, rng)


def check_constant(backend, case, dtype, rng):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = by_slice(case, [1234.567, -largest, 0.1, 0, largest / 3, 1 / largest**0.5]).astype(dtype)
    options = case.options(rng, dtype)
    bias = reference.Forward(case.function, x, **options).bias
    for eps in (1e-5, 0):
        y, gradients = case.check(backend, rng, x, **options, eps=eps)
        assert (y.astype(np.float64) == bias).all()
        assert not gradients.dweight.any()
    assert not gradients.dx.any()


@each(CENTERED)
def test_constant_slices(backend, case, dtype, rng):
    check_constant(backend, case, dtype, rng)


@each(SPLIT)
def test_long_constant_slices(backend, case, rng):
    check_constant(backend, case, "float32", rng)


def check_magnitudes(backend, case, dtype, end, rng):
    """Slices whose squares, or even sums and differences, leave the dtype's range."""
    limits = ml_dtypes.finfo(dtype)
    size = float(limits.max) if end == "huge" else float(limits.tiny) / float(limits.eps)
    sizes = by_slice(case, [size, 1, size**0.75, size**0.5])
    x = (rng.choice([-1, 1, 1], case.shape) * rng.uniform(0.5, 1, case.shape) * sizes).astype(dtype)
    case.check(backend, rng, x)
    case.check(backend, rng, x, eps=0)


@pytest.mark.parametrize("end", ["huge", "tiny"])
@each(OPERATIONS)
def test_overflow_and_underflow(backend, case, dtype, end, rng):
    check_magnitudes(backend, case, dtype, end, rng)


@on_kernels
@pytest.mark.parametrize("end", ["huge", "tiny"])
@each(SPLIT)
def test_overflow_and_underflow_in_long_slices(backend, case, end, rng):
    check_magnitudes(backend, case, "float32", end, rng)


@each(GEOMETRIES | SPLIT)
def test_one_huge_value_in_place(backend, case, rng):
    """The overflow shows only at the end of the slice, and nothing may be stored before."""
    dy, x = normal(rng, (2, *case.shape))
    x[at_place(case, np.max)] = 1e30
    check(backend, case.backward, dy, x, **case.options(rng), out=dy)
    check(backend, case.function, x, **case.options(rng), out=x)


@each(GEOMETRIES)
def test_saved_statistics_that_overflowed(backend, case, rng):
    x = normal(rng, case.shape, std=by_slice(case, [1e30, 1e-30, 1, 5e37]))
    options = case.options(rng) | {"eps": 0}
    _, stats = backend.call(case.function, x, **options, return_stats=True)
    dy = normal(rng, case.shape, std=by_slice(case, [1e10, 1e-10, 1, 1e10]))
    check(backend, case.backward, dy, x, **options, stats=stats)


@each(OPERATIONS)
def test_dx_is_in_range_where_rstd_is_not(backend, case, rng):
    limits = np.finfo(np.float32)
    signs = rng.choice([-1, 1], case.shape)
    close = limits.tiny * (2 + rng.integers(0, 1000, case.shape) * 2.0**-20)
    for x, size in (signs * limits.max, 1e14), (close, 1e-14):
        dy = normal(rng, case.shape, std=size)
        check(backend, case.backward, dy, x.astype("float32"), **case.options(rng), eps=0)


@pytest.mark.parametrize("size", [1e-14, 1e14])
@each(OPERATIONS)
def test_extreme_dy_and_weight(backend, case, size, rng):
    x = normal(rng, case.shape, std=by_slice(case, [1, size, size**2]))
    options = case.options(rng)
    if "weight" in options:
        options["weight"] *= size
    case.check(backend, rng, x, dy=normal(rng, case.shape, std=size), **options, eps=0)


@each(OPERATIONS)
def test_zero_slices(backend, case, dtype, rng):
    nonzero = by_slice(case, [0, 1])
    x = normal(rng, case.shape, dtype, std=nonzero)
    case.check(backend, rng, x, eps=1e-3)
    _, gradients = case.check(backend, rng, x, eps=0)
    assert not dx_of(gradients)[nonzero == 0].any()


@each(OPERATIONS, "l2_rows", "l2_columns")
def test_below_eps_l2_is_a_plain_division(backend, case, dtype, rng):
    below = by_slice(case, [1, 0]) == 1
    x, dy = (
        normal(rng, case.shape, dtype, std=np.where(below, 0.1, 9)),
        normal(rng, case.shape, dtype),
    )
    _, dx = case.check(backend, rng, x, dy=dy, eps=2)
    np.testing.assert_allclose(dx[below].astype(float), dy[below].astype(float) / 2, 1e-6, 1e-7)


@on_kernels
def test_long_column_sums(backend, rng):
    case = Case("layer_norm", (10**6 if backend.name == "host" else 10**5, 4), {"axis": 0})
    case.check(backend, rng, normal(rng, case.shape, mean=100))


@on("host")
def test_one_slice_of_forty_million(backend, rng):
    """x repeats a short pattern, and so must y and dx."""
    dy, x = normal(rng, (2, 10007), mean=100)
    long_dy, long_x = np.tile(dy, 4000), np.tile(x, 4000)
    backend.call("layer_norm_backward", long_dy, long_x, out=long_dy)
    backend.call("layer_norm", long_x, out=long_x)
    for extreme in (np.min, np.max):
        y, dx = (extreme(array.reshape(4000, -1), axis=0) for array in (long_x, long_dy))
        judge(y, "layer_norm", x)
        judge(xnorm.Gradients(dx, None, None), "layer_norm_backward", dy, x)


MANY_SLICES = {
    "rows": Case("layer_norm", (4096, 8)),
    "columns": Case("layer_norm", (8, 4096), {"axis": 0}),
    "groups_first": Case("group_norm", (64, 8, 64), {"num_groups": 2}),
    "groups_last": Case("group_norm", (64, 64, 8), {"num_groups": 2, "channel_axis": -1}),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each(MANY_SLICES)
def test_parameter_sums_are_not_kept_in_a_narrow_dtype(backend, case, dtype, rng):
    x, dy = normal(rng, case.shape, dtype), np.ones(case.shape, dtype)
    _, gradients = case.check(backend, rng, x, dy=dy)
    assert (gradients.dbias == 4096).all()


@on_kernels
@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (70001, 8)),
        Case("layer_norm", (4, 70001), {"axis": 0}),
        Case("layer_norm", (70001, 2, 2), {"axis": 1}),
        Case("group_norm", (70001, 2, 2), {"num_groups": 1}),
        Case("group_norm", (70001, 2, 4), {"num_groups": 2, "channel_axis": -1}),
    ],
    ids=["rows", "columns", "stacked_columns", "groups_first", "groups_last"],
)
def test_more_slices_than_a_grid_dimension(backend, case, rng):
    """Like terms also make a plain float32 sum of dbias drift."""
    case.check(backend, rng, normal(rng, case.shape), dy=np.full(case.shape, 0.1, "float32"))


@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (50, 1)),
        Case("layer_norm", (1,)),
        Case("layer_norm", (3, 1, 40), {"axis": 1}),
        Case("group_norm", (5, 8), {"num_groups": 8}),
        Case("instance_norm", (5, 1, 1, 8), {"channel_axis": -1}),
    ],
    ids=lambda case: f"{case.function}{case.shape}",
)
def test_slices_of_one(backend, case, rng):
    x, options = normal(rng, case.shape, std=1000), case.options(rng)
    y, gradients = case.check(backend, rng, x, **options)
    assert (y == reference.Forward(case.function, x, **options).bias).all()
    assert not gradients.dx.any()
    assert not gradients.dweight.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
@each(OPERATIONS | SPLIT)
def test_nan_and_infinity_stay_in_their_slice(backend, case, poison, rng):
    options = case.options(rng)
    struck = by_slice(case, np.arange(1000) == 1) == 1

    def results(dy, x):
        y = backend.call(case.function, x, **options)
        return y, dx_of(backend.call(case.backward, dy, x, **options))

    inputs = normal(rng, (2, *case.shape))
    clean = results(*inputs)
    for which, place in [(0, np.min), (1, np.min), (1, np.max)]:
        poisoned = inputs.copy()
        poisoned[which][struck & at_place(case, place)] = poison
        dirty = results(*poisoned)
        assert not np.isfinite(dirty[1 - which][struck]).all()
        for actual, expected in zip(dirty, clean, strict=True):
            assert_same_bits(actual[~struck], expected[~struck])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@each(OPERATIONS | {"wide_rows": Case("layer_norm", (4, 768))})
def test_empty(backend, case, dtype, rng):
    for axis in range(len(case.shape)):
        empty = case._replace(shape=(*case.shape[:axis], 0, *case.shape[axis + 1 :]))
        x, options = np.empty(empty.shape, dtype), empty.options(rng, dtype)
        y = backend.call(case.function, x, **options)
        gradients = backend.call(case.backward, x, x, **options)
        for result in (y, dx_of(gradients)):
            assert (result.shape, result.dtype) == (x.shape, x.dtype)
        if "weight" in options:
            assert_same_bits(gradients[1:], (np.zeros(empty.parameter_shape, dtype),) * 2)


@pytest.mark.parametrize(("shape", "stats_shape"), [((0, 768), (0, 1)), ((4, 0), (4, 1))])
def test_empty_with_every_output(backend, shape, stats_shape):
    x = np.empty(shape, "float32")
    y, total, stats = backend.call("add_layer_norm", x, x, post="silu", return_stats=True)
    assert y.shape == total.shape == shape
    assert [(field.shape, field.dtype) for field in stats] == [(stats_shape, x.dtype)] * 3
    assert backend.call("layer_norm_backward", x, x, stats=stats).dx.shape == shape


def misaligned(array, offset):
    """A copy that starts this many bytes after a multiple of 64."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


@on_kernels
@pairs(("geometry", "offset"), GEOMETRIES, [1, 4], [("rows", 1), ("rows", 4), ("groups_last", 4)])
def test_alignment_changes_no_bit(backend, geometry, offset, rng):
    case = GEOMETRIES[geometry]
    dy, x, out = normal(rng, (3, *case.shape))
    arrays = {"dy": dy, "x": x, "out": out} | case.options(rng)

    def results(dy, **arguments):
        y = backend.call(case.function, **arguments).copy()
        return y, backend.call(case.backward, dy, **arguments).dx.copy()

    expected = results(**arrays)
    for name in ("x", "dy", "out", "weight", "bias"):
        assert_same_bits(results(**arrays | {name: misaligned(arrays[name], offset)}), expected)


VIEWS = {
    "sliced": lambda a: np.concatenate([a, a * np.nan, a * np.nan], -1)[..., : a.shape[-1]],
    "reversed": lambda a: a[::-1],
    "mirrored": lambda a: a[..., ::-1],
    "every_other": lambda a: np.stack([a, a * np.nan], -1)[..., 0],
    "transposed": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "one_value": lambda a: np.broadcast_to(a.flat[0], a.shape),
}


@pairs(
    ("geometry", "kind"),
    GEOMETRIES,
    VIEWS,
    quick=[
        *(("rows", kind) for kind in VIEWS),
        ("columns", "mirrored"),
        ("groups_first", "broadcast"),
        ("groups_last", "sliced"),
    ],
)
def test_views(backend, geometry, kind, rng):
    """Where a view skips elements, they are NaN."""
    case, view = GEOMETRIES[geometry], VIEWS[kind]
    dy, x = normal(rng, (2, *case.shape))
    options = case.options(rng)
    check(backend, case.backward, view(dy), x, **options)
    options |= {name: view(options[name]) for name in ("weight", "bias")}
    case.check(backend, rng, view(x), dy=dy, **options)


@each(GEOMETRIES, "columns", "groups_first", "groups_last")
def test_x_and_dy_in_different_layouts(backend, case, rng):
    dy, x = normal(rng, (2, *case.shape))
    channels_moved = (0, *np.roll(range(1, x.ndim), 1 if "channel_axis" in case.slicing else -1))
    check(backend, case.backward, dy, laid_out(x, channels_moved), **case.options(rng))
    check(backend, case.backward, laid_out(dy, channels_moved), x, **case.options(rng))


@each(GEOMETRIES | SPLIT)
def test_inputs_are_kept(backend, case, rng):
    dy, x = normal(rng, (2, *case.shape), mean=1000, std=by_slice(case, [1, 1e30]))
    options = case.options(rng)
    inputs = (dy, x, options.pop("weight"), options.pop("bias"))
    dy, x, weight, bias = there = tuple(backend.from_numpy(a.copy(), writable=True) for a in inputs)
    getattr(xnorm, case.function)(x, weight=weight, bias=bias, **options)
    getattr(xnorm, case.backward)(dy, x, weight=weight, bias=bias, **options)
    assert_same_bits(backend.results(there), inputs)


@on_kernels
@each(GEOMETRIES, "rows", "groups_first")
def test_float32_parameters_of_bfloat16_activations(backend, case, rng):
    y, gradients = case.check(
        backend, rng, normal(rng, case.shape, "bfloat16"), **case.options(rng)
    )
    assert [a.dtype.name for a in (y, *gradients)] == ["bfloat16"] * 2 + ["float32"] * 2
