"""What joins the kernel: residuals, quantization, given statistics, modulation and operands."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.backends import on_kernels
from tests.support.bounds import assert_same_bits, check
from tests.support.samples import (
    GEOMETRIES,
    OPERATIONS,
    Case,
    each,
    for_backward,
    laid_out,
    normal,
    pairs,
)

pytestmark = pytest.mark.thorough

TOKENS = (3, 5, 40)


def check_add(backend, norm, x, residual, **options):
    """Check the call, and that its y has the bits of the plain function of its total."""
    y, total, *stats = check(backend, f"add_{norm}", x, residual, **options)
    plain = {name: value for name, value in options.items() if not name.endswith("out")}
    expected = backend.call(norm, total, **plain | {"dtype": y.dtype.name})
    assert_same_bits((y, *stats) if stats else y, expected)
    return y, total


@pytest.mark.parametrize(
    ("norm", "x_dtype", "residual_dtype", "total_dtype"),
    [
        ("layer_norm", "float32", "float32", None),
        ("rms_norm", "float32", "float32", None),
        ("rms_norm", "bfloat16", "bfloat16", None),
        ("rms_norm", "bfloat16", "float32", None),
        ("layer_norm", "float16", "bfloat16", None),
        ("layer_norm", "float32", "float64", None),
        ("layer_norm", "float32", "float32", "float16"),
        ("rms_norm", "float64", "float64", "float32"),
        ("rms_norm", "int8", "float32", None),
        ("rms_norm", "bfloat16", None, "float32"),
        ("layer_norm", "float32", None, None),
    ],
)
def test_add(backend, norm, x_dtype, residual_dtype, total_dtype, rng):
    x = normal(rng, TOKENS, x_dtype, std=10)
    residual = residual_dtype and normal(rng, TOKENS, residual_dtype, mean=3)
    residual_out = total_dtype and np.full(TOKENS, np.nan, total_dtype)
    options = Case(norm, TOKENS).options(rng)
    _, total = check_add(backend, norm, x, residual, **options, residual_out=residual_out)
    assert not np.shares_memory(total, x)


ADDS = {
    "rows": Case("layer_norm", TOKENS),
    "rms_rows": Case("rms_norm", TOKENS),
    "long_rows": Case("layer_norm", (2, 2**17)),
    "columns": GEOMETRIES["columns"],
}


@each(ADDS)
def test_add_in_place(backend, case, rng):
    """A slice that is measured twice, for its mean or its size, must still be added once."""
    for mean, std in [(0, 1), (1000, 1), (0, 1e25)]:
        x, residual = normal(rng, (2, *case.shape), mean=mean, std=std)
        x[..., 0] *= 100
        options = case.options(rng) | {"out": x, "residual_out": residual}
        y, total = check_add(backend, case.function, x, residual, **options)
        assert y is x
        assert total is residual


def test_add_with_outputs_crossed_or_one_array_twice(backend, rng):
    options = Case("rms_norm", TOKENS).options(rng)
    x, residual = normal(rng, (2, *TOKENS))
    check_add(backend, "rms_norm", x, residual, **options, out=residual, residual_out=x)
    check_add(backend, "rms_norm", x, x, **options, residual_out=x)


@pytest.mark.parametrize(
    ("whole", "part", "axis"),
    [
        pytest.param((152, 17, 9), np.s_[..., :7], 0, id="columns"),
        pytest.param((40, 6, 60), np.s_[..., :30], (0, 2), id="groups"),
        pytest.param((400, 6, 8, 8), np.s_[..., 1:-1, 1:-1], (0, 2, 3), id="cropped"),
    ],
)
def test_add_of_views_with_gaps_that_total_lacks(backend, whole, part, axis, rng):
    x, residual = (normal(rng, whole)[part] for _ in range(2))
    check_add(backend, "layer_norm", x, residual, axis=axis, return_stats=True)


def test_add_with_every_option(backend, rng):
    x, residual = normal(rng, (2, *TOKENS))
    options = {"eps": 0.1, "weight_offset": 1, "post": [("relu",)], "return_stats": True}
    options |= Case("layer_norm", TOKENS).options(rng)
    check_add(backend, "layer_norm", x, laid_out(residual, (2, 0, 1)), **options)


@each(OPERATIONS, *GEOMETRIES, "rms_rows")
def test_dresidual_in_place(backend, case, rng):
    dy, x, dresidual = normal(rng, (3, *case.shape))
    check(backend, case.backward, dy, x, **case.options(rng), dresidual=dresidual, out=dresidual)


@on_kernels
def test_float32_stream_under_bfloat16_activations_backward(backend, rng):
    dy, (total, dtotal) = normal(rng, TOKENS, "bfloat16"), normal(rng, (2, *TOKENS))
    check(backend, "rms_norm_backward", dy, total, normal(rng, 40, "bfloat16"), dresidual=dtotal)


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("rows", "int8", "uint8"),
        ("rms_rows", "uint8", "int8"),
        ("l2_rows", "int8", "int8"),
        ("columns", "uint8", "uint8"),
        ("groups_first", "uint8", "int8"),
        ("groups_last", "int8", "int8"),
    ],
)
def test_quantized_input_and_output(backend, name, source, target, rng):
    case, limits = OPERATIONS[name], np.iinfo(source)
    x = rng.integers(limits.min, limits.max, case.shape, source, endpoint=True)
    options = case.options(rng)
    q = check(backend, case.function, x, **options, post=[("multiply", 600.0)], dtype=target)
    assert q.min() == np.iinfo(target).min
    assert q.max() == np.iinfo(target).max


@each(GEOMETRIES, "rows", "groups_last")
def test_quantized_input_gives_float32(backend, case, rng):
    x, dy = normal(rng, case.shape, "int8", std=30), normal(rng, case.shape)
    case.check(backend, rng, x, dy=dy, **case.options(rng))


@pytest.mark.parametrize("target", ["int8", "uint8"])
def test_quantization_rounds_half_to_even_and_saturates(backend, target):
    values = [0.5, 1.5, 2.5, 2.51, -0.5, -1.5, 127.5, -128.5, 254.5, 3e9, -3e9, np.inf, np.nan]
    expected = {
        "int8": [0, 2, 2, 3, 0, -2, 127, -128, 127, 127, -128, 127, 0],
        "uint8": [0, 2, 2, 3, 0, 0, 128, 0, 254, 255, 0, 255, 0],
    }
    x, out = np.zeros((2, len(values)), "float32"), np.full((2, len(values)), 77, target)
    backend.call("layer_norm", x, bias=np.float32(values), dtype=target, out=out)
    np.testing.assert_array_equal(out, [expected[target]] * 2)


def given_statistics(case, rng, shape=None):
    if shape is None:
        forward = reference.Forward(case.function, np.zeros(case.shape), **case.slicing)
        shape = forward.as_stats(forward.var).shape
    given = {"var": np.asarray(abs(normal(rng, shape)))}
    return given | {"mean": normal(rng, shape)} if case.centered else given


@each(OPERATIONS, *GEOMETRIES, "rms_rows", "instances")
def test_given_statistics(backend, case, rng):
    case.check(backend, rng, normal(rng, case.shape), **given_statistics(case, rng))


@each(GEOMETRIES, "rows", "groups_first")
def test_given_statistics_with_any_strides(backend, case, rng):
    given = {
        name: np.asfortranarray(values.repeat(2, axis=0))[::-2]
        for name, values in given_statistics(case, rng).items()
    }
    case.check(backend, rng, normal(rng, case.shape), **given)


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (Case("layer_norm", TOKENS), [(), (5, 1), (3, 1, 1)]),
        (Case("group_norm", (2, 12, 40), {"num_groups": 3}), [(), (3,), (2, 1)]),
    ],
    ids=["rows", "groups"],
)
def test_given_statistics_broadcast(backend, case, shapes, rng):
    for shape in shapes:
        case.check(backend, rng, normal(rng, case.shape), **given_statistics(case, rng, shape))


def test_given_statistics_are_returned_and_may_be_zero(backend, rng):
    case = Case("layer_norm", TOKENS)
    given = {"mean": normal(rng, (5, 1), "float64"), "var": np.int32([[0], [1], [2], [0], [4]])}
    x, options = normal(rng, TOKENS), case.options(rng)
    check(backend, "layer_norm", x, **options, **given, eps=0, return_stats=True)


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("size", "std"), [(1e37, 1e42), (1e20, 1e25), (1e-32, 1e-43)])
def test_given_variance_beyond_float32(backend, norm, size, std, rng):
    x = normal(rng, TOKENS, std=size)
    given = {"var": np.full((5, 1), std**2), "eps": 0}
    if norm == "layer_norm":
        given["mean"] = normal(rng, (5, 1), "float64", std=size)
    check(backend, norm, x, **given)
    dy = normal(rng, TOKENS, std=1e14 if std > 1 else 1e-14)
    check(backend, f"{norm}_backward", dy, x, normal(rng, 40), **for_backward(given))


@pytest.mark.parametrize(
    ("case", "weight", "bias"),
    [
        pytest.param(Case("layer_norm", TOKENS), (3, 1, 40), (3, 1, 40), id="per_sample"),
        pytest.param(Case("layer_norm", (2, 700, 40)), (2, 1, 40), (2, 1, 40), id="long_samples"),
        pytest.param(Case("rms_norm", TOKENS), (5, 40), (5, 40), id="per_head"),
        pytest.param(Case("rms_norm", (700, 3, 40)), (3, 40), (3, 40), id="many_heads"),
        pytest.param(Case("layer_norm", TOKENS), (40,), (3, 1, 40), id="two_shapes"),
        pytest.param(Case("layer_norm", TOKENS), (3, 5, 1), TOKENS, id="per_row_and_full"),
        pytest.param(Case("layer_norm", TOKENS), (), (1,), id="scalars"),
        pytest.param(Case("rms_norm", (2, 3, 4, 40)), (2, 1, 4, 1), (3, 1, 40), id="alternating"),
        pytest.param(Case("layer_norm", TOKENS, {"axis": (1, 2)}), (5, 1), (40,), id="part"),
        pytest.param(Case("layer_norm", (8, 8), {"axis": 0}), (8,), (1, 8), id="along_axis_first"),
        pytest.param(GEOMETRIES["columns"], (3, 12, 1), (3, 12, 1), id="columns_per_sample"),
        pytest.param(GEOMETRIES["groups_first"], (12, 1, 1), (12, 1, 1), id="per_channel"),
        pytest.param(GEOMETRIES["groups_first"], (3, 12, 1, 1), (3, 12, 1, 1), id="ada_groups"),
        pytest.param(GEOMETRIES["groups_last"], (3, 1, 1, 12), (3, 1, 1, 12), id="ada_groups_last"),
        pytest.param(GEOMETRIES["groups_first"], (5, 8), (1, 8), id="per_pixel"),
    ],
)
def test_parameters_that_broadcast(backend, case, weight, bias, rng):
    dy, x = normal(rng, (2, *case.shape))
    options = case.slicing | {"weight": normal(rng, weight), "bias": normal(rng, bias)}
    check(backend, case.function, x, **options, weight_offset=1)
    check(backend, case.backward, dy, x, **options, weight_offset=1, out=dy)


def test_modulation_chunked_from_one_projection(backend, rng):
    shift, scale, _ = np.split(normal(rng, (3, 1, 120)), 3, axis=-1)
    x = normal(rng, TOKENS)
    Case("layer_norm", TOKENS).check(backend, rng, x, weight=scale, bias=shift, weight_offset=1)


@each(GEOMETRIES | {"rows": Case("layer_norm", TOKENS)})
def test_operands_of_every_extent(backend, case, rng):
    channel = case.slicing.get("axis", case.slicing.get("channel_axis", 1))
    channel = -1 if case.shape == TOKENS else channel

    def along(*axes):
        kept = np.array(axes, int) % len(case.shape)
        return normal(rng, [n if axis in kept else 1 for axis, n in enumerate(case.shape)])

    post = [
        ("multiply", along(channel)[0]),
        ("add", along(*range(len(case.shape) - 1)), 0.5),
        ("multiply", along(0)),
        ("maximum", normal(rng, case.shape)),
        ("divide", np.array(0.7, "float32")),
        ("subtract", 2),
    ]
    case.check(backend, rng, normal(rng, case.shape), post=post)


def test_operands_of_other_dtypes_and_layouts(backend, rng):
    post = [
        ("multiply", laid_out(normal(rng, TOKENS, "float64"), (2, 1, 0))),
        ("add", normal(rng, 80, "int16", std=3)[::-2]),
        ("where", rng.random((5, 40)) < 0.7, -1.0),
    ]
    Case("rms_norm", TOKENS).check(backend, rng, normal(rng, TOKENS), post=post)


@each(GEOMETRIES, "rows", "groups_last")
def test_accumulating_into_out(backend, case, rng):
    x, y = normal(rng, (2, *case.shape))
    check(backend, case.function, x, **case.options(rng), post=[("add", y, 0.5)], out=y)


@pairs(
    ("geometry", "dtype"),
    ["groups_first", "groups_last"],
    ["bfloat16", "float32"],
    quick=[("groups_first", "float32"), ("groups_last", "bfloat16")],
)
def test_group_norm_with_silu_trains(backend, geometry, dtype, rng):
    case = GEOMETRIES[geometry]
    dy, x = normal(rng, case.shape, dtype), normal(rng, case.shape, dtype, mean=100)
    options = case.options(rng, dtype) | {"post": "silu"}
    _, stats = check(backend, "group_norm", x, **options, return_stats=True)
    for saved in (stats, None):
        check(backend, "group_norm_backward", dy, x, **options, stats=saved)
