"""Ordinary input gives the result of clean input, and `out` may lie anywhere."""

from collections import deque

import numpy as np
import pytest

import xnorm
from tests.support.backends import on_kernels
from tests.support.bounds import assert_same_bits, check, judge
from tests.support.samples import GEOMETRIES, Case, each, laid_out, normal
from xnorm import post

pytestmark = pytest.mark.thorough

ROWS = GEOMETRIES["rows"]


@pytest.mark.parametrize(
    "x",
    [[[1, 2, 4], [0, 0, 1]], ((1.5, 2, 4),), [True, False, True], range(5), [2**70, 1]],
    ids=str,
)
def test_lists_are_float64(x):
    clean = np.array(x, "float64")
    weight = list(range(clean.shape[-1]))
    y = xnorm.layer_norm(x, weight, 0.5)
    assert type(y) is np.ndarray
    judge(y, "layer_norm", clean, weight, 0.5)
    judge(xnorm.layer_norm_backward(x, x, weight), "layer_norm_backward", clean, clean, weight)


def test_lists_and_numbers_beside_any_array(backend, rng):
    x = normal(rng, (2, 4))
    options = {"weight": [1, -2, 3, 4], "bias": 0.5, "mean": [[0.5], [-1]], "var": 2}
    check(backend, "layer_norm", x, **options, post=[("multiply", [1, 2, 0.5, 4])])


def test_numpy_scalars_as_options(backend, rng):
    case = GEOMETRIES["groups_last"]
    integers = {"num_groups": np.int64(3), "channel_axis": np.int8(-1)}
    numbers = {"eps": np.float16(0.25), "weight_offset": np.int32(1)}
    case.check(backend, rng, normal(rng, case.shape), **integers, **numbers)
    ROWS.check(backend, rng, normal(rng, ROWS.shape), axis=(np.int64(1),))


@pytest.mark.parametrize("spelling", ["float32", "f4", np.float32, np.dtype(">f4"), float])
def test_spellings_of_dtype(spelling, rng):
    x = normal(rng, ROWS.shape)
    judge(xnorm.rms_norm(x, dtype=spelling), "rms_norm", x, dtype=spelling)


@pytest.mark.parametrize("kind", ["bool", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_are_float64(backend, kind, rng):
    low, high = (0, 1) if kind == "bool" else (np.iinfo(kind).min, np.iinfo(kind).max)
    x = rng.integers(low, high, ROWS.shape, kind, endpoint=True)
    check(backend, "layer_norm", x)


def test_integers_backward(backend, rng):
    dy, x, weight, bias = (rng.integers(-9, 9, shape) for shape in [(6, 40), (6, 40), 40, 40])
    check(backend, "layer_norm_backward", dy, x, weight, bias > 0)


def test_parameters_of_dtypes_that_no_kernel_reads(rng):
    x, weight, bias = normal(rng, (6, 40)), normal(rng, 40, "longdouble"), normal(rng, 40)
    arguments = x, weight, bias.astype("float8_e4m3fn")
    judge(xnorm.layer_norm(*arguments), "layer_norm", x, weight, arguments[2].astype("float32"))


def test_memmaps(tmp_path, rng):
    x, options = normal(rng, ROWS.shape), ROWS.options(rng)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = xnorm.layer_norm(x, **options)
    assert type(xnorm.layer_norm(mapped, **options)) is np.ndarray
    out = np.memmap(tmp_path / "y", x.dtype, "w+", shape=x.shape)
    assert xnorm.layer_norm(mapped, **options, out=out) is out
    assert xnorm.layer_norm_backward(mapped, mapped, **options).dx.flags.writeable
    out.flush()
    assert (tmp_path / "y").read_bytes() == expected.tobytes()
    assert_same_bits(np.load(tmp_path / "x.npy"), x)


class Subclass(np.ndarray):
    __array_ufunc__ = None


@pytest.mark.parametrize("kind", [Subclass, np.matrix, np.recarray])
def test_subclasses(kind, rng):
    x, residual = normal(rng, (2, *ROWS.shape))
    weight = normal(rng, (1, 40))
    expected = xnorm.add_rms_norm(x, residual, weight)
    x, residual, weight = x.view(kind), residual.view(kind), weight.view(kind)
    assert_same_bits(xnorm.add_rms_norm(x, residual, weight), expected)
    y, total = xnorm.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
    assert y is x
    assert total is residual
    assert_same_bits((np.asarray(x), np.asarray(residual)), expected)


def test_pandas_objects_beside_a_plain_x_go_by_position(rng):
    pandas = pytest.importorskip("pandas")
    x, weight = normal(rng, ROWS.shape), normal(rng, 40)
    y = xnorm.layer_norm(x, pandas.Series(weight, range(40, 0, -1)))
    assert type(y) is np.ndarray
    judge(y, "layer_norm", x, weight)


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def native(result):
    if isinstance(result, tuple):
        return tuple(map(native, result))
    return result.astype(result.dtype.name)


@pytest.mark.parametrize(("name", "dtype"), [("rows", "float16"), ("groups_last", "float64")])
def test_either_byte_order(name, dtype, rng):
    case = GEOMETRIES[name]
    dy, x, gate = normal(rng, (3, *case.shape), dtype)
    options = case.options(rng, dtype)

    def results(order):
        ordered = options | {name: order(options[name]) for name in ("weight", "bias")}
        ordered["post"] = post.multiply(order(gate))
        forward, backward = getattr(xnorm, case.function), getattr(xnorm, case.backward)
        out = order(x)
        assert forward(out, **ordered, out=out) is out
        return native((out, forward(order(x), **ordered), backward(order(dy), order(x), **ordered)))

    assert_same_bits(results(swapped), results(np.copy))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_in_the_other_byte_order(dtype):
    x = np.array([1, -2, 4, 0.5]).astype(getattr(pytest.importorskip("ml_dtypes"), dtype))
    other = x.view(x.dtype.newbyteorder())
    assert_same_bits(xnorm.rms_norm(other, other), xnorm.rms_norm(x, x))
    xnorm.rms_norm(np.float32([3, 3, -3, 3]), out=other)
    assert x.tolist() == [1, 1, -1, 1]


def test_one_argument_in_the_other_byte_order(rng):
    x, options = normal(rng, ROWS.shape), ROWS.options(rng)
    expected = xnorm.layer_norm(x, **options)
    arguments = {"x": x, "out": np.empty_like(x)} | options
    for name, array in arguments.items():
        assert_same_bits(native(xnorm.layer_norm(**arguments | {name: swapped(array)})), expected)
    shorts = rng.integers(-999, 999, ROWS.shape, "int16")
    assert_same_bits(xnorm.layer_norm(swapped(shorts)), xnorm.layer_norm(shorts))


def inside(memory, shape, kind):
    """A view of this shape into a larger array."""
    if kind == "transposed":
        memory = memory.reshape(memory.shape[::-1]).T
    step = {"padded": 1, "transposed": 1, "reversed": -1, "every_other": 2}[kind]
    return memory[(slice(1, None),) * len(shape)][(slice(None, None, step),) * len(shape)][
        tuple(map(slice, shape))
    ]


@on_kernels
@pytest.mark.parametrize("kind", ["padded", "transposed", "reversed", "every_other"])
@each(GEOMETRIES, "rows", "groups_last")
def test_out_with_any_strides_leaves_its_neighbours(backend, case, kind, rng):
    dy, x = normal(rng, (2, *case.shape))
    options = case.options(rng)
    there = options | {name: backend.from_numpy(options[name]) for name in ("weight", "bias")}
    for function, inputs in (case.function, [x]), (case.backward, [dy, x]):
        memory = np.full([2 * size + 1 for size in case.shape], np.nan, "float32")
        memory = backend.from_numpy(memory, writable=True)
        out = inside(memory, case.shape, kind)
        result = getattr(xnorm, function)(*map(backend.from_numpy, inputs), **there, out=out)
        assert (result if function == case.function else result.dx) is out
        judge(backend.results(result), function, *inputs, **options)
        assert np.isfinite(backend.to_numpy(memory)).sum() == x.size


def test_out_in_another_order_and_dtype(backend, rng):
    x, out = normal(rng, ROWS.shape), laid_out(np.full(ROWS.shape, np.nan), (1, 0))
    assert check(backend, "layer_norm", x, out=out) is out


# Views of a (41, 40) array. Each makes a call whose outputs lie over its inputs.
OVERLAPS = {
    "a_row_later": ("layer_norm", lambda m: {"x": m[:-1], "out": m[1:]}),
    "a_row_earlier": ("layer_norm", lambda m: {"x": m[1:], "out": m[:-1]}),
    "an_element_later": ("layer_norm", lambda m: {"x": m[:, :-1], "out": m[:, 1:]}),
    "reversed_rows": ("layer_norm", lambda m: {"x": m, "out": m[::-1]}),
    "transposed": ("layer_norm", lambda m: {"x": m[:40], "out": m[:40].T}),
    "interleaved": ("layer_norm", lambda m: {"x": m[:40:2], "out": m[1::2]}),
    "another_view": ("layer_norm", lambda m: {"x": m, "out": m[:]}),
    "narrower": (
        "layer_norm",
        lambda m: {"x": m, "out": m.view("int8")[::-1, :40], "dtype": "int8"},
    ),
    "wider": ("layer_norm", lambda m: {"x": m[:, :20], "out": m.view("float64")}),
    "parameters": ("layer_norm", lambda m: {"x": m, "weight": m[0], "bias": m[7], "out": m}),
    "full_weight": ("rms_norm", lambda m: {"x": m[:20], "weight": m[21:], "out": m[21:]}),
    "statistics": ("layer_norm", lambda m: {"x": m, "mean": m[:, :1], "var": m[:, 1:2], "out": m}),
    "operand": ("layer_norm", lambda m: {"x": m, "post": [("multiply", m[0])], "out": m}),
    "groups": ("group_norm", lambda m: {"x": m[:-1], "num_groups": 4, "out": m[1:]}),
    "total": ("add_rms_norm", lambda m: {"x": m[:9], "residual": m[1:10], "residual_out": m[2:11]}),
    "total_and_weight": (
        "add_rms_norm",
        lambda m: {"x": m[:9], "residual": m[9:18], "weight": m[9], "residual_out": m[9:18]},
    ),
    "total_and_operand": (
        "add_rms_norm",
        lambda m: {"x": m, "residual": m, "post": [("multiply", m)], "residual_out": m},
    ),
    "out_and_residual": (
        "add_rms_norm",
        lambda m: {"x": m[:9], "residual": m[9:18], "out": m[5:14]},
    ),
    "dy_and_x": ("layer_norm_backward", lambda m: {"dy": m[:20], "x": m[20:40], "out": m[10:30]}),
    "dy_is_x": ("l2_normalize_backward", lambda m: {"dy": m, "x": m, "out": m}),
    "weight_backward": (
        "layer_norm_backward",
        lambda m: {"dy": m[:20], "x": m[20:40], "weight": m[0], "bias": m[1], "out": m[:20]},
    ),
    "dresidual": (
        "rms_norm_backward",
        lambda m: {"dy": m[:9], "x": m[9:18], "dresidual": m[20:29], "out": m[21:30]},
    ),
}


@on_kernels
@pytest.mark.parametrize(("function", "views"), OVERLAPS.values(), ids=OVERLAPS)
def test_overlap_gives_the_result_of_separate_arrays(backend, function, views, rng):
    values = rng.uniform(0.5, 2, (41, 40)).astype("float32")
    arguments = views(backend.from_numpy(values.copy(), writable=True))
    if "post" in arguments:
        arguments["post"] = [getattr(post, name)(operand) for name, operand in arguments["post"]]
    result = getattr(xnorm, function)(**arguments)
    judge(backend.results(result), function, **views(values))


@on_kernels
def test_overlap_is_judged_anew_on_every_call(backend, rng):
    """These calls have the same shapes and strides."""
    for start in (20, 0, 1, 20):
        values = normal(rng, (40, 40))
        memory = backend.from_numpy(values.copy(), writable=True)
        y = xnorm.layer_norm(memory[:20], out=memory[start : start + 20])
        judge(backend.to_numpy(y), "layer_norm", values[:20])


def test_results_are_the_callers_own(backend, rng):
    """A later call leaves them alone, and they share no memory with the inputs."""
    case = Case("layer_norm", (1, 40))
    dy, x = normal(rng, (2, *case.shape))
    options = {name: backend.from_numpy(array) for name, array in case.options(rng).items()}
    first = xnorm.layer_norm_backward(backend.from_numpy(dy), backend.from_numpy(x), **options)
    kept = tuple(map(np.copy, backend.results(first)))
    xnorm.layer_norm_backward(backend.from_numpy(x), backend.from_numpy(dy), **options)
    assert_same_bits(backend.results(first), kept)
    assert not any(np.shares_memory(result, dy) for result in backend.results(first))


def test_pandas_missing_values_are_nan():
    pd = pytest.importorskip("pandas")
    nullable = pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": pd.array([3, pd.NA], "Float32")})
    flags = pd.Series([True, pd.NA, False], dtype="boolean")
    for frame in (nullable, nullable.astype(object), nullable.assign(a=[1, 2])):
        np.testing.assert_array_equal(xnorm.layer_norm(frame, eps=0), [[-1, 1], [np.nan] * 2])
    np.testing.assert_array_equal(xnorm.standardize(flags, skip_nan=True), [1, np.nan, -1])
    with pytest.raises(TypeError, match="x must hold real numbers"):
        xnorm.layer_norm(nullable.assign(c=["1", pd.NA]))


def test_a_frame_of_nullable_booleans_is_a_mask():
    pd = pytest.importorskip("pandas")
    x, mask = [[1, 9, 3]], pd.DataFrame([[True, False, True]], dtype="boolean")
    np.testing.assert_array_equal(xnorm.layer_norm(x, eps=0, where=mask), [[-1, 0, 1]])
    with pytest.raises(TypeError, match="where must"):
        xnorm.layer_norm(x, where=mask.where(mask))


@pytest.mark.parametrize("inner", [np.ma.masked_array([1.0, 2.0], [0, 1]), (1.0, np.ma.masked)])
def test_a_mask_deep_in_a_list_is_refused(inner):
    with pytest.raises(TypeError, match="x must be a dense array with no mask"):
        xnorm.layer_norm([[[0.0, 1.0]], (inner,)])


class OwnMasked(np.ndarray):
    """As astropy's are, it is no subclass of NumPy's masked array."""

    mask = property(lambda self: np.asarray(self) == 999)


class Variable:
    """As netCDF's does, it gives its mask only when it is converted."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __len__(self):
        return len(self.values)


MASKED = {
    "subclass": lambda a: a.data.view(OwnMasked),
    "converts": Variable,
    "converts_in_a_list": lambda a: [Variable(a)],
    "deque": lambda a: deque([a]),
    "xarray": lambda a: pytest.importorskip("xarray").DataArray(a.data.view(OwnMasked)),
    "dask": lambda a: pytest.importorskip("dask.array").from_array(a, asarray=False),
}


@pytest.mark.parametrize("kind", MASKED)
def test_whatever_has_a_mask_is_refused(kind):
    masked = MASKED[kind](np.ma.masked_equal([1.0, 3.0, 999.0], 999))
    with pytest.raises(TypeError, match="x must be a dense array with no mask"):
        xnorm.moments(masked)
    with pytest.raises(TypeError, match="weight must be a dense array with no mask"):
        xnorm.rms_norm(np.ones((1, 3)), masked)


def test_what_converts_to_a_plain_array_is_taken():
    assert xnorm.moments([Variable(np.array([1.0, 3.0]))]) == (2, 1)


@pytest.mark.parametrize("shape", [3, np.int64(3), (3,), [2, 3], (np.int32(3),), range(2, 4)])
def test_normalized_shape_is_refused(backend, shape):
    x = backend.from_numpy(np.ones((4, 2, 3), "float32"))
    for call in (
        lambda: xnorm.layer_norm(x, shape, x[0, 0, :]),
        lambda: xnorm.rms_norm(x, shape),
        lambda: xnorm.add_layer_norm(x, x, shape),
        lambda: xnorm.add_rms_norm(x, x, shape),
        lambda: xnorm.layer_norm_backward(x, x, shape),
    ):
        with pytest.raises(TypeError, match="weight must not be PyTorch's normalized_shape"):
            call()


@pytest.mark.parametrize("weight", [3.0, 2, (3.0,), [3, 3, 3], np.array([3])])
def test_weights_that_are_not_the_shape(weight):
    np.testing.assert_allclose(xnorm.rms_norm(np.ones((2, 3)), weight, eps=0), np.max(weight))
