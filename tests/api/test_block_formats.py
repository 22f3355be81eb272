"""MXFP8, MXFP4 and NVFP4, their scales' layout and the caller's buffers, by every way in."""

import numpy as np
import pytest

from tests.support import backends, reference
from tests.support.bounds import assert_same_bits, assert_within, judge_total, post_slack
from tests.support.formats import E8M0, FLOAT4, FORMATS, Format, tiled, unpacked, varied
from tests.support.libraries import Tensors, backend_for
from tests.support.samples import laid_out, normal

thorough = pytest.mark.thorough
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
MXFP8, MXFP4, NVFP4 = FORMATS.values()


@pytest.fixture(params=["host", "cuda", "tensors", "subclass", "dask_split", "jax"])
def way(request):
    """array-api-strict has no such dtypes, so a tensor subclass takes the generic path."""
    if request.param == "subclass":
        return Tensors("cpu", subclass=True)
    return backend_for(request.param, 2)


def check_bits(backend, form, x):
    assert_same_bits(form.call(backend, "elementwise", x, None), form.quantize(x))


@thorough
@each_format
def test_the_bits_with_a_short_last_block(way, form, rng):
    check_bits(way, form, varied(rng, (40, 104)))


@thorough
@each_format
def test_ties_and_the_edges_of_a_scale(way, form):
    """Each row is a block, whose first element decides the scale."""
    every = np.arange(8 if form.dtype == FLOAT4 else 127, dtype=np.uint8).view(form.dtype)
    every = every.astype(np.float32)
    ties = np.resize(np.append(every[1:] + every[:-1], -every[1:] - every[:-1]) / 2, (9, 31))
    ties = ties[:, : form.block - 1]
    scales = np.array([1, 2**-5, 64, 0.875, 3, 7, 13, 1.0625, 1.1875], np.float32)[:, None]
    rows = np.hstack([np.full((9, 1), form.largest), ties]).astype(np.float32) * scales
    above = np.zeros_like(rows)
    above[:, 0] = np.nextafter(rows[:, 0], np.inf)
    extreme = rows[:1] / form.largest * np.array([[0], [1e-30], [3e38]], np.float32)
    check_bits(way, form, np.vstack([rows, above, extreme]))


@thorough
def test_zeros_nan_and_infinity_have_their_bytes(way):
    x = np.ones((2, 104), np.float32)
    x[0, :32], x[0, 40], x[0, 70] = 0, np.nan, -np.inf
    y, scales = MXFP8.call(way, "elementwise", x, None)
    assert scales.view(np.uint8).tolist() == [[0, 255, 255, 119], [119] * 4]
    assert (y[0, :32] == 0).all()
    assert (y[1] == 256).all()


def check_norm(backend, form, function, x, *args, **options):
    y, *others, scales = form.call(backend, function, x, *args, **options)
    if function.startswith("add_"):
        judge_total(others[0], {"x": x, "residual": args[0]})
        x = others[0]
    f = reference.Forward(function.removeprefix("add_"), x, **options)
    slack = post_slack(f)[0]
    low, high = (form.scales(np.maximum(abs(f.y) + k * slack, 0)).astype(float) for k in (-1, 1))
    assert (scales.dtype.name, scales.shape) == (form.scale_dtype, low.shape)
    assert ((low <= scales.astype(float)) & (scales.astype(float) <= high)).all()
    divisor = form.spread(scales, x.shape[-1])
    assert_within("y", y, f.y / divisor, slack / divisor, form.dtype)


@thorough
@pytest.mark.parametrize("form", [MXFP8, NVFP4], ids=["MXFP8", "NVFP4"])
def test_after_an_add_and_a_norm(way, form, rng):
    x, residual = normal(rng, (2, 5, 200), "bfloat16")
    options = {"weight": normal(rng, 200, "bfloat16"), "post": [("divide", 0.01)]}
    check_norm(way, form, "add_rms_norm", x, residual, **options)


@thorough
@backends.on_kernels
@pytest.mark.parametrize("width", [2, 4096, 70_002])
def test_every_kind_of_width(backend, width, rng):
    check_norm(backend, NVFP4, "layer_norm", normal(rng, (2, 3, width)))


@thorough
@backends.on("host")
def test_other_pairs_of_dtypes_and_layouts(backend, rng):
    x = laid_out(varied(rng, (3, 5, 75), "float16"), (2, 0, 1))
    for form in (Format("float8_e5m2", E8M0, 128), NVFP4):
        check_bits(backend, form, np.nan_to_num(x))
    check_norm(backend, MXFP4, "l2_normalize", normal(rng, (4, 33), "float64"))


def test_a_short_block_with_a_float32_scale(backend):
    x = np.repeat(np.array([127, 254], np.float32), [16, 3])
    y, scales = backend.call("elementwise", x, None, dtype="int8", dynamic_scale=16)
    assert (y.tolist(), scales.tolist()) == ([127] * 19, [1, 2])


@thorough
@pytest.mark.parametrize("way", ["host", "cuda", "tensors", "subclass", "jax"], indirect=True)
def test_tiled_scales_at_any_batch(way, rng):
    for shape in [(2, 131, 104), (1, 3, 104), (2, 64, 104)]:
        x = varied(rng, shape)
        y, scales = NVFP4.quantize(x)
        found = NVFP4.call(way, "elementwise", x, None, scale_layout="128x4")
        assert_same_bits(found, (y, tiled(scales)))


@thorough
@backends.on("host")
def test_any_thread_count(backend, rng, set_threads):
    x = varied(rng, (300, 1002))
    for threads in (1, 3):
        set_threads(threads)
        check_bits(backend, NVFP4, x)


@thorough
@backends.on_kernels
def test_the_caller_s_bytes_in_any_strides(backend, rng):
    """Transposed scales are what some matrix products take."""
    x = varied(rng, (5, 104))
    around = np.full((5, 60), 77, np.uint8), np.full((14, 6), 77, np.uint8)
    out, scale_out = around[0][::-1, 3:55], around[1][::2, :5].T
    y, scales = backend.call("elementwise", x, None, out=out, scale_out=scale_out, **NVFP4.keywords)
    assert y is out
    assert scales is scale_out
    assert_same_bits((unpacked(y), scales.view(NVFP4.scale_dtype)), NVFP4.quantize(x))
    out[...] = scale_out[...] = 77
    assert all((array == 77).all() for array in around)


def test_a_buffer_for_float32_scales(backend):
    x, scale_out = np.full((2, 8), 254, np.float32), np.zeros((2, 1), np.float32)
    options = {"dtype": "int8", "dynamic_scale": True, "scale_out": scale_out}
    assert backend.call("elementwise", x, None, **options)[1] is scale_out
    assert scale_out.tolist() == [[2], [2]]


def new(*shape, dtype="uint8"):
    return np.full(shape, 77, dtype)


@backends.on_kernels
@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"scale_out": new(3, 3)}, ValueError, r"scale_out must have shape \(3, 4\)"),
        ({"scale_out": new(4)}, ValueError, "scale_out"),
        ({"scale_layout": "128x4"}, ValueError, r"scale_out must have shape \(512,\)"),
        ({"scale_out": new(3, 4, dtype="float32")}, TypeError, "scale_out"),
        ({"out": new(3, 64)}, ValueError, r"out must .*\(3, 32\)"),
        ({"x": np.ones((3, 63), np.float32), "out": new(3, 31)}, ValueError, "even"),
        ({"scale_layout": "64x4"}, ValueError, "scale_layout"),
        ({"scale_dtype": "int8"}, (TypeError, ValueError), "scale_dtype"),
        ({"dynamic_scale": False}, (TypeError, ValueError), "dynamic_scale"),
    ],
)
def test_errors(backend, wrong, error, words):
    valid = {"x": np.ones((3, 64), np.float32), "out": new(3, 32), "scale_out": new(3, 4)}
    options = valid | NVFP4.keywords | wrong
    with pytest.raises(error, match=words):
        backend.call("rms_norm", **options)
    assert all((options[name] == 77).all() for name in ("out", "scale_out"))


@thorough
@backends.on_kernels
@pytest.mark.parametrize("block", [512, 32768])
def test_long_blocks_with_a_short_last_one(backend, block, rng):
    x = varied(rng, (2, 2 * block + 38))
    check_bits(backend, Format(FLOAT4, E8M0, block), x)
    y, scales = (form := Format("float8_e4m3fn", E8M0, block)).quantize(x)
    found = form.call(backend, "elementwise", x, None, scale_layout="128x4")
    assert_same_bits(found, (y, tiled(scales)))


@thorough
@backends.on("host")
@pytest.mark.parametrize("shape", [(37, 104), (3, 700, 70)], ids=str)
def test_rows_that_lie_across_memory(backend, shape, rng, set_threads):
    x = np.asfortranarray(varied(rng, shape))
    x[..., 5, 40] = np.nan
    for threads in (1, 3):
        set_threads(threads)
        found, expected = MXFP8.call(backend, "elementwise", x, None), MXFP8.quantize(x)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float))
    whole = {"dtype": "int8", "dynamic_scale": True}
    across, along = (backend.call("elementwise", a, None, **whole) for a in (x, x.copy("C")))
    np.testing.assert_equal(across, along)
    check_norm(backend, MXFP8, "rms_norm", np.nan_to_num(x))


@thorough
@backends.on("host")
@pytest.mark.parametrize("block", [16, 32768, True])
def test_after_the_rotation_of_long_rows(backend, block, rng):
    x, steps = normal(rng, (2, 40_002)), [("rotate", *normal(rng, (2, 20_000)), {"width": 40_000})]
    options = NVFP4.keywords | {"dynamic_scale": block, "out": new(2, 20_001)}
    found = [a.copy() for a in backend.call("elementwise", x, steps=steps, **options)]
    rotated = backend.call("elementwise", x, steps=steps)
    assert_same_bits(tuple(found), backend.call("elementwise", rotated, None, **options))


@backends.on("host")
@pytest.mark.parametrize(("dtype", "count"), [(FLOAT4, 16), (E8M0, 256)])
def test_every_value_is_read_as_an_operand(backend, dtype, count):
    every = np.arange(count, dtype=np.uint8).view(dtype)
    y = backend.call("elementwise", np.ones(count), steps=[("multiply", every)])
    np.testing.assert_array_equal(y, every.astype(float))
