"""Rotations, block formats, dropout and weights in each strategy, against the generic path."""

from typing import NamedTuple

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import backends, emulator
from tests.support.bounds import assert_same_bits
from tests.support.cuda_tools import emulated, without_clusters  # noqa: F401
from tests.support.formats import E8M0, FLOAT4, FORMATS, Format, tiled, varied
from tests.support.reference_post import dropped
from tests.support.samples import laid_out, normal

# ruff: noqa: F811

pytestmark = pytest.mark.thorough

MXFP8, MXFP4, NVFP4 = FORMATS.values()
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2e-5, "float64": 1e-12}
"""Of a result's largest value."""


def flattened(result):
    if isinstance(result, tuple):
        return [array for part in result for array in flattened(part)]
    return [] if result is None else [result]


def widened(value):
    if isinstance(value, list | tuple):
        return type(value)(map(widened, value))
    is_float = isinstance(value, np.ndarray) and value.dtype.name in TOLERANCES
    return value.astype(np.float64) if is_float else value


def check(function, *arrays, **options):
    wide = {name: widened(value) for name, value in options.items() if name != "out"}
    expected = backends.get("generic").call(function, *widened(arrays), **wide)
    found = backends.get("cuda").call(function, *arrays, **options)
    for one, exact in zip(flattened(found), flattened(expected), strict=True):
        bound = TOLERANCES[one.dtype.name] * abs(exact).max()
        np.testing.assert_allclose(one.astype(np.float64), exact, rtol=0, atol=bound)
    return found


def strategies(records):
    return " ".join(launch.name for launch in records.launches)


def rotation(rng, shape, dtype="float32", **keywords):
    return ("rotate", *rng.uniform(-1, 1, (2, *shape)).astype(dtype), keywords)


class Rotated(NamedTuple):
    function: str
    shape: tuple
    tables: tuple
    keywords: dict
    dtype: str
    forward: str
    backward: str
    """The strategies that it is there for."""
    slicing: dict = {}  # noqa: RUF012 (never changed)


BOTH_AXES, GROUPS = {"axis": (1, 2)}, {"num_groups": 2}
# fmt: off
ROTATED = {
    "heads": Rotated("rms_norm", (9, 5, 128), (9, 1, 64), {}, "bfloat16", "rows", "rows"),
    "a quarter of each head": Rotated(
        "layer_norm", (9, 5, 72), (9, 1, 16), {"width": 16}, "float16", "rows", "rows"),
    "one pair": Rotated("rms_norm", (9, 7), (9, 1), {"width": 2}, "float32", "rows", "rows"),
    "tables of x's shape": Rotated("rms_norm", (9, 16), (9, 16), {}, "float32", "rows", "rows"),
    "several rows to a slice": Rotated(
        "layer_norm", (3, 5, 44), (5, 8), {"width": 16}, "bfloat16", "rows", "rows", BOTH_AXES),
    "odd rows in halves": Rotated(
        "layer_norm", (3, 5, 23), (5, 8), {"width": 16}, "float32", "rows", "rows", BOTH_AXES),
    "odd rows interleaved": Rotated(
        "rms_norm", (3, 6, 23), (22,), {"width": 22, "interleaved": True}, "bfloat16",
        "rows", "rows", BOTH_AXES),
    "groups": Rotated(
        "group_norm", (2, 4, 6, 16), (6, 8), {}, "float32", "rows", "rows", GROUPS),
    "narrow rows of a batch": Rotated(
        "batch_norm", (300, 3, 4), (2,), {}, "float32", "rows", "split_rows"),
    "a cluster": Rotated(
        "layer_norm", (2, 40_000), (20_000,), {}, "bfloat16", "cluster", "cluster"),
    "split": Rotated(
        "layer_norm", (2, 270_000), (135_000,), {}, "float32", "split_rows", "split_columns"),
    "split odd rows": Rotated(
        "rms_norm", (2, 2801, 95), (2801, 20), {"width": 40}, "float32",
        "split_rows", "split_columns", BOTH_AXES),
    "no norm": Rotated(
        "elementwise", (9, 5, 64), (9, 1, 32), {}, "bfloat16", "given_rows", "given_columns"),
    "no norm, odd rows": Rotated(
        "elementwise", (9, 5, 21), (9, 1, 6), {"width": 12}, "float32",
        "given_rows", "given_columns"),
    "no norm, interleaved": Rotated(
        "elementwise", (9, 5, 24), (5, 12), {"interleaved": True}, "float16",
        "given_rows", "given_columns"),
}
# fmt: on


@pytest.mark.parametrize("case", ROTATED.values(), ids=ROTATED)
def test_a_rotation_in_place_and_its_gradients(emulated, case, rng):
    x, dy = normal(rng, (2, *case.shape), case.dtype)
    steps = [("tanh",), rotation(rng, case.tables, case.dtype, **case.keywords), ("silu",)]
    options = case.slicing | {"steps" if case.function == "elementwise" else "post": steps}
    check(f"{case.function}_backward", dy, x, out=dy, return_operand_grads=True, **options)
    assert f"backward_{case.backward}" in strategies(emulated)
    emulated.reset()
    check(case.function, x, out=x, **options)
    assert f"{case.function}_{case.forward}" in strategies(emulated)


def test_a_rotation_under_a_mask(rng):
    (x, dy), weight = normal(rng, (2, 7, 24)), normal(rng, 24)
    options = {"post": [rotation(rng, (7, 8), width=16)], "where": rng.random(x.shape) < 0.7}
    x[~options["where"]] = np.nan
    check("layer_norm", x, weight, weight, **options)
    check("layer_norm_backward", dy, x, weight, weight, return_operand_grads=True, **options)


def test_a_rotation_of_views_by_tables_in_other_layouts(rng):
    x = normal(rng, (12, 5, 33), "bfloat16")[::-2, :, 1:]
    cos, sin = normal(rng, (6, 1, 17))[..., 1:], np.broadcast_to(normal(rng, (5, 1)), (5, 32))
    check("rms_norm", x, post=[("rotate", cos, sin)])
    check("rms_norm", laid_out(x, (2, 0, 1)), post=[("rotate", sin, cos[..., ::-1])])


# The format, the width, the keywords of a rotation, and the launches.
SCALED = {
    "a warp's block": (Format("float8_e4m3fn", E8M0, 256), 600, None, 1),
    "a block beyond a warp": (Format(FLOAT4, E8M0, 512), 1300, None, 1),
    "a block beyond the row": (Format(FLOAT4, "float8_e4m3fn", 2**40), 70, None, 1),
    "an odd row": (MXFP8, 99, None, 1),
    "interleaved": (NVFP4, 72, {"interleaved": True, "width": 20}, 1),
    "halves of whole blocks": (MXFP4, 128, {}, 1),
    "halves in one block": (Format(FLOAT4, E8M0, 128), 100, {"width": 12}, 1),
    "halves that part a block": (MXFP8, 128, {"width": 32}, 2),
    "halves that part a byte": (Format(FLOAT4, E8M0, 32), 26, {}, 2),
}


@pytest.mark.parametrize("function", ["elementwise", "rms_norm"])
@pytest.mark.parametrize("case", SCALED.values(), ids=SCALED)
def test_a_format_has_the_bits_of_the_unscaled_call_s(emulated, function, case, rng):
    form, width, keywords, launches = case
    cuda, x = backends.get("cuda"), varied(rng, (3, 5, width), "bfloat16")
    pairs = (keywords or {}).get("width", width) // 2
    steps = None if keywords is None else [rotation(rng, (3, 1, pairs), **keywords)]
    options = {"steps": steps}
    if function == "rms_norm":
        # The sum of these squares is exact in any order.
        x, options = rng.integers(-60, 60, x.shape).astype(x.dtype), {"post": steps}
    blocks = form._replace(block=min(form.block, 2048))
    y, scales = blocks.quantize(cuda.call(function, x, dtype="float32", **options))
    emulated.reset()
    found = blocks.call(cuda, function, x, dynamic_scale=form.block, **options)
    assert_same_bits(found, (y, scales))
    is_split = function == "rms_norm" and form.block == 512
    assert len(emulated.launches) == launches + is_split


def test_tiled_scales_follow_c_order_and_a_rotation(rng):
    cuda, x = backends.get("cuda"), laid_out(varied(rng, (3, 50, 40)), (1, 2, 0))
    for steps in (None, [rotation(rng, (20,))]):
        y, scales = NVFP4.quantize(cuda.call("elementwise", x, steps=steps))
        found = NVFP4.call(cuda, "elementwise", x, steps=steps, scale_layout="128x4")
        assert_same_bits(found, (y, tiled(scales)))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        *(
            ("rms_norm", shape)
            for shape in [(1, 4096), (128, 72), (128, 64), (131, 200), (2, 40_000)]
        ),
        ("elementwise", (3, 5, 40)),
    ],
    ids=str,
)
def test_the_launch_that_finds_tiled_scales_pads_them(emulated, function, shape, rng):
    cuda, x = backends.get("cuda"), rng.integers(-9, 9, shape).astype("bfloat16")
    arguments = (x, None)
    y, scales = NVFP4.quantize(cuda.call(function, *arguments, dtype="float32"))
    emulated.reset()
    found = NVFP4.call(cuda, function, *arguments, scale_layout="128x4")
    assert_same_bits(found, (y, tiled(scales)))
    assert len(emulated.launches) == 1


@pytest.mark.parametrize("width", [768, 12_000, 20_000])
def test_a_row_has_the_same_bits_in_the_kernel_for_few_rows(emulated, width, rng):
    cuda, (x, residual) = backends.get("cuda"), normal(rng, (2, 40, width), "bfloat16")
    weight, steps = normal(rng, width), [("divide", np.float32([3]))]
    many, few = (
        cuda.call("add_layer_norm", x[:rows], residual[:rows], weight, weight, post=steps)
        for rows in (40, 2)
    )
    loads_all_first = ["define FIXED_FIRST 1" in launch.source for launch in emulated.launches]
    assert loads_all_first == [False, True]
    assert_same_bits(tuple(few), tuple(each[:2] for each in many))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_summary_widens_every_kind_of_float_exactly(dtype, rng):
    bits = f"u{np.dtype(dtype).itemsize}"
    x = rng.integers(0, np.iinfo(bits).max, 500, bits).view(dtype)
    x[:5] = 0, np.inf, -np.inf, np.nan, -1
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)
    found = backends.get("cuda").call("summarize", np.stack([x, x], 1)).mean
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(found), finite)
    np.testing.assert_array_equal(found[finite], np.where(abs(exact) < 2.0**-126, 0, exact)[finite])


@pytest.mark.parametrize("skip_nan", [False, True])
@pytest.mark.parametrize("shape", [(9, 20), (9, 1001), (2, 16_384), (2, 70_000)], ids=str)
def test_a_summary_of_float32_rows_has_float64_s_accuracy(shape, skip_nan, rng):
    x = normal(rng, shape, mean=1e4)
    x[:, 3::7] = np.nan if skip_nan else 9999
    check("summarize", x, skip_nan=skip_nan)


def test_scaled_halves_of_a_split_row_at_any_batch(without_clusters, rng):
    cuda, steps = backends.get("cuda"), [rotation(rng, (20_004,))]
    for rows in (3, 2):
        x = normal(rng, (rows, 40_008))
        expected = MXFP8.quantize(cuda.call("layer_norm", x, post=steps))
        assert_same_bits(MXFP8.call(cuda, "layer_norm", x, post=steps), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("narrow", "codes"), [(FLOAT4, range(16)), (E8M0, range(1, 256))])
def test_small_floats_as_operands(narrow, codes, dtype):
    """As a tensor's would be, since `to_device` gives CuPy memory that it could not allocate."""
    operand = np.array(codes, np.uint8).view(narrow)
    x = np.ones(operand.shape, dtype)
    for function, options in [
        ("elementwise", {"steps": [("multiply", operand)]}),
        ("rms_norm", {"weight": operand, "eps": 0}),
    ]:
        found = backends.get("cuda").call(function, x, **options)
        np.testing.assert_allclose(found, operand.astype(dtype), rtol=1e-6)


@pytest.mark.parametrize("options", [NVFP4.keywords, MXFP8.keywords | {"out": np.ones(32, "u1")}])
def test_cupy_asks_for_bytes(options):
    with pytest.raises(TypeError, match="pass uint8 arrays as out= and scale_out="):
        backends.get("cuda").call("rms_norm", np.ones(32, np.float32), **options)


DROPPING = {
    "rows": ("layer_norm", (7, 770), {}),
    "columns": ("layer_norm", (3, 12, 40), {"axis": 1}),
    "split_rows": ("rms_norm", (2, 40_000), {}),
    "split_columns": ("group_norm", (2, 600, 8), {"num_groups": 2, "channel_axis": -1}),
}


@pytest.mark.parametrize("strategy", DROPPING)
def test_dropout_on_both_sides(emulated, without_clusters, strategy, rng):
    function, shape, slicing = DROPPING[strategy]
    (x, dy), seed = normal(rng, (2, *shape)), np.array([-3], np.int16)
    options = slicing | {"pre": [("dropout", 0.3, seed)], "post": [("dropout", 0.2, 2**63 + 1)]}
    check(function, x, **options)
    assert f"norm_{strategy}" in strategies(emulated)
    check(f"{function}_backward", dy, x, **options)
    if function != "group_norm":
        check(f"add_{function}", x, dy, **options)


def test_the_index_is_found_in_any_order_of_axes():
    x = laid_out(np.ones((3, 4, 5, 6), np.float32), (3, 1, 2, 0))
    y = backends.get("cuda").call("elementwise", x, steps=[("dropout", 0.5, 7)])
    np.testing.assert_array_equal(y == 0, dropped(x.shape, 0.5, 7))


@pytest.mark.parametrize("first", [4, 5, 2**34 - 6, 2**40 + 3])
def test_a_chunk_starts_at_any_place_of_a_draw(emulated, first, monkeypatch):
    """As a shard of a DTensor does."""
    dask = pytest.importorskip("dask.array")
    monkeypatch.setattr("array_api_compat.cupy.asarray", lambda v, **_: emulator.to_device(v))
    ones = emulator.to_device(np.ones(99, "bfloat16"))
    name = f"ones-{first}"
    x = dask.Array({(name, 0): None, (name, 1): ones}, name, ((first, 99),), meta=ones[:0])
    chunk = xnorm.elementwise(x, xnorm.post.dropout(0.5, 7)).blocks[1]
    y = emulator.to_host(chunk.to_delayed()[0].compute(scheduler="synchronous"))
    np.testing.assert_array_equal(y == 0, dropped(y.shape, 0.5, 7, first))


@pytest.mark.parametrize("width", [40, 40_000], ids=["resident", "split"])
def test_steps_before_an_add_keep_a_float64_s_digits(without_clusters, width, rng):
    x, gate = normal(rng, (2, 3, width), "float64")
    residual, total = 1e-9 - (np.tanh(x) * gate + 0.1), np.empty(x.shape, np.float32)
    steps = [("tanh",), ("multiply", gate), ("add", 0.1)]
    backends.get("cuda").call("add_rms_norm", x, residual, pre=steps, residual_out=total)
    np.testing.assert_allclose(total, 1e-9, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 1001), 1), ((40, 24), 0), ((2, 70_000), 1), ((3000, 12), 0)], ids=str
)
def test_weights_in_float64_over_narrower_floats(shape, axis, dtype, rng):
    x, weights = normal(rng, shape, dtype, mean=9), rng.integers(0, 4, shape[axis]) / 3
    check("summarize", x, axis=axis, weights=weights)
    check("standardize", x, axis=axis, weights=weights, correction=1)


@pytest.mark.parametrize(("shape", "axis"), [((9, 50), 1), ((3000, 12), 0)], ids=str)
def test_the_gradient_of_standardize(tensors_as_cuda, shape, axis, rng):
    torch = pytest.importorskip("torch")
    x, dy = torch.from_numpy(normal(rng, (2, *shape), "float64"))
    where = torch.from_numpy(rng.random(shape) < 0.8)
    x[::4, ::5] = np.nan
    z = xnorm.standardize(x.requires_grad_(), axis=axis, correction=1, where=where, skip_nan=True)
    (found,) = torch.autograd.grad(z, x, dy)
    assert "standardize_backward" in strategies(tensors_as_cuda)

    counted = where & ~x.isnan()
    v, count = torch.where(counted, x, 0), counted.sum(axis, keepdim=True)
    d = (v - v.sum(axis, keepdim=True) / count) * counted
    (expected,) = torch.autograd.grad(
        d / ((d * d).sum(axis, keepdim=True) / (count - 1)).sqrt(), x, dy
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)
