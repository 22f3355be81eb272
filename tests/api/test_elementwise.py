"""`elementwise` and its backward function, by every way in."""

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within, check
from tests.support.float8 import assert_same_numbers, float8, roundings
from tests.support.libraries import backend_for, every_way
from tests.support.reference import Backward, Elementwise, Forward, sum_to
from tests.support.samples import laid_out, normal
from xnorm import post


def gated(rng, shape, dtype="float32"):
    return [("gelu",), ("multiply", 1.5), ("gate", normal(rng, shape, dtype))]


def check_dynamic_tanh(backend, dy, x, alpha, weight, bias):
    """Each operand may have any shape that broadcasts."""
    steps = [("multiply", alpha), ("tanh",), ("multiply", weight), ("add", bias)]
    dx, gradients = backend.call(
        "elementwise_backward", dy, x, steps=steps, return_operand_grads=True
    )
    dy, wide = dy.astype(float), x.astype(float)
    t, g = np.tanh(alpha * wide), dy * weight
    tolerance = TOLERANCE[x.dtype.name]
    assert_within("dx", dx, g * alpha * (1 - t * t), tolerance * abs(g * alpha), x.dtype.name)
    terms = [(g * wide * (1 - t * t), g * wide), (dy * t, dy), (dy, dy)]
    for actual, operand, (term, size) in zip(gradients, (alpha, weight, bias), terms, strict=True):
        shape = (1,) * (x.ndim - operand.ndim) + operand.shape
        exact, slack = (sum_to(v, shape).reshape(operand.shape) for v in (term, abs(size)))
        assert_within("a sum", actual, exact, tolerance * slack, operand.dtype.name)
    return dx, gradients


@every_way
def test_values_and_gradients(way, rng):
    backend = backend_for(way, 3)
    dy, x = normal(rng, (2, 4, 5, 37))
    steps = gated(rng, (5, 1))
    check(backend, "elementwise", x, steps=steps)
    check(backend, "elementwise_backward", dy, x, steps=steps)
    check_dynamic_tanh(backend, dy, x, normal(rng, 1), *normal(rng, (2, 37)))


def test_each_dtype(backend, dtype, rng):
    dy, x = normal(rng, (2, 3, 50), dtype)
    steps = gated(rng, x.shape, dtype)
    check(backend, "elementwise", x, steps=steps)
    check(backend, "elementwise_backward", dy, x, steps=steps, dtype="float32")


@every_way
def test_no_arithmetic_is_left_of_the_norm(way):
    x = np.array([-0.0, 0.0, np.inf, -np.inf, np.finfo("float32").max, 1.2e-38, 0.1], "float32")
    backend = backend_for(way, 1)
    assert_same_bits(backend.call("elementwise", x, None), x)
    assert_same_bits(backend.call("elementwise_backward", x, x * np.nan, ()), x)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2)])
@pytest.mark.parametrize("way", [*backends.BY_NAME, "dask_whole"])
def test_one_element_or_none(way, shape, rng):
    backend, (dy, x) = backend_for(way, len(shape)), (normal(rng, shape) for _ in range(2))
    check(backend, "elementwise", x, steps="tanh")
    check_dynamic_tanh(backend, dy, x, *(normal(rng, ()) for _ in range(3)))


@backends.on_kernels
def test_any_layout(backend, rng):
    x, other = normal(rng, (2, 6, 5, 8))
    steps = [("multiply", other[:, :1, ::-1])]
    expected = check(backend, "elementwise", x, steps=steps)
    strided, out = np.empty((12, 5, 8), "float32")[::-2], np.empty((6, 5, 9), "float32")[..., 1:]
    strided[...] = x
    for view in (strided, laid_out(x, (2, 0, 1))):
        assert_same_bits(backend.call("elementwise", view, steps=steps), expected)
        assert_same_bits(backend.call("elementwise", view, steps=steps, out=out), expected)
    y = backend.call("elementwise", laid_out(x, (2, 0, 1)), steps=steps)
    assert y.strides == laid_out(x, (2, 0, 1)).strides


def test_in_place(backend, rng):
    dy, x, z = normal(rng, (3, 4, 33))
    assert check(backend, "elementwise_backward", dy, x, steps=[("gate", z)], out=dy) is dy
    assert check(backend, "elementwise", x, steps=[("gate", z)], out=x) is x
    assert check(backend, "elementwise", x, steps=[("gate", z)], out=z) is z


@backends.on_kernels
def test_an_output_that_overlaps_an_input(backend, rng):
    x = normal(rng, 1001)
    there = backend.from_numpy(x.copy(), writable=True)
    xnorm.elementwise(there[:-1], post.multiply(there[500:501]), out=there[1:])
    np.testing.assert_array_equal(backend.to_numpy(there)[1:], x[:-1] * x[500])


@backends.on("host")
@float8
def test_float8_rounds_to_even_and_saturates(backend, narrow):
    values, nearest = roundings(narrow, "float32")
    assert_same_numbers(backend.call("elementwise", values, None, dtype=narrow), nearest)


def test_integers_round_to_even_and_saturate(backend):
    x = np.array([-np.inf, -128.6, -0.5, 0.5, 1.5, 2.5, 127.5, 1e30, np.nan], "float32")
    y = backend.call("elementwise", x, None, dtype="int8")
    np.testing.assert_array_equal(y, [-128, -128, 0, 0, 2, 2, 127, 127, 0])


@every_way
@pytest.mark.parametrize("block", [True, 32])
def test_dynamic_scales(way, block, rng):
    x = normal(rng, (5, 96))
    steps = gated(rng, x.shape)
    y, scale = backend_for(way, 2).call(
        "elementwise", x, steps=steps, dtype="int8", dynamic_scale=block
    )
    v = Elementwise(x, steps).y.reshape(5, -1, 96 if block is True else block)
    exact = abs(v).max(-1) / 127
    assert_within("scale", scale, exact, 4e-6 * exact, "float32")
    assert_within("y", y.reshape(v.shape), v / exact[..., None], 1e-3, "int8")


SUMS = {
    "a number within a row": ((1,), (24,), (24,)),
    "three in a chain": ((), (4, 1, 24), (24,)),
    "two that cross": ((1,), (4, 1, 1), (24,)),
    "a number within a batch": ((1,), (4, 6, 1), (4, 1, 1)),
    "one that is not summed": ((1,), (4, 6, 24), (6, 1)),
}


@backends.on_kernels
@pytest.mark.parametrize("case", SUMS)
def test_sums_of_several_shapes_at_any_batch(backend, case, rng):
    for batch in (4, 7, 1):
        dy, x = normal(rng, (2, batch, 6, 24))
        shapes = [(batch, *shape[1:]) if len(shape) == 3 else shape for shape in SUMS[case]]
        check_dynamic_tanh(backend, dy, x, *(normal(rng, shape) for shape in shapes))


@backends.on("host")
@pytest.mark.parametrize("shape", [(1 << 21,), (700_001, 3), (3, 700_001), (2731, 768)], ids=str)
def test_long_sums_keep_the_bound_at_any_thread_count(backend, shape, rng, set_threads):
    """No term cancels another, so a plain float32 sum would drift."""
    dy, x = np.full(shape, 0.1, "float32"), abs(normal(rng, shape))
    operands = normal(rng, 1), *normal(rng, (2, shape[-1] if len(shape) > 1 else 1))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(check_dynamic_tanh(backend, dy, x, *operands))
    assert_same_bits(*results)


@backends.on("host")
def test_sizes_that_share_a_plan(backend, rng):
    for shape in [(2, 5), (3, 5), (40_001, 5), (2, 512), (71, 512), (9, 3, 5), (100_000, 1)]:
        check(backend, "elementwise", normal(rng, shape), steps="silu")


@pytest.mark.parametrize("way", ["host", "tensors"])
@pytest.mark.parametrize("shape", [(12_288, 3), (13_001, 3), (2049, 100)], ids=str)
def test_short_rows_that_are_joined(way, shape, rng):
    backend, width = backend_for(way, 2), shape[1]
    dy, x = normal(rng, (2, *shape))
    steps = [("multiply", normal(rng, 2 * width, "float16")[::-2]), ("gate", dy)]
    few = backend.call("elementwise", x[-5:], steps=[steps[0], ("gate", dy[-5:])])
    check_dynamic_tanh(backend, dy, x, normal(rng, 1), *normal(rng, (2, width), "float16"))
    assert_same_bits(check(backend, "elementwise", x, steps=steps, out=x)[-5:], few)


def test_a_number_is_summed_beside_a_constant_row(rng):
    dy, x = normal(rng, (2, 13_001, 3))
    weight = normal(rng, 3)
    step = post.function(lambda v, alpha: alpha * v * weight, np.ones(1, "float32"))
    _, (dalpha,) = xnorm.elementwise_backward(dy, x, step, return_operand_grads=True)
    terms = dy.astype(float) * x * weight
    slack = TOLERANCE["float32"] * abs(terms).sum()
    assert_within("dalpha", dalpha, terms.sum()[None], slack, "float32")


@backends.on_kernels
def test_a_folded_gradient_of_a_norm_accumulates(backend, rng):
    """dweight and dbias are further sums of the embedding's gradient."""
    weight, bias = normal(rng, (2, 8))
    for batch in (2, 5):
        (dy, x), embedding = normal(rng, (2, batch, 8, 40)), normal(rng, (batch, 8, 1))
        buffers = tuple(np.ones((2, 8), "float32"))
        options = {"grads_out": buffers, "accumulate": True, "return_operand_grads": True}
        backend.call(
            "group_norm_backward", dy, x, 2, weight, bias, pre=[("add", embedding)], **options
        )
        total = x + embedding.astype(float)
        b = Backward(Forward("group_norm", total, num_groups=2, weight=weight, bias=bias), dy)
        slack = TOLERANCE["float32"] * 4 * abs(dy).sum((0, 2))
        for actual, exact in zip(buffers, (b.dweight, b.dbias), strict=True):
            assert_within("a sum", actual, 1 + exact.ravel(), slack, "float32")


def test_a_dask_chunk_needs_no_other(rng):
    da = pytest.importorskip("dask.array")
    x = normal(rng, (4, 6))

    def only_the_first(chunk, block_id):
        assert block_id == (0, 0)
        return chunk

    lazy = da.from_array(x, (3, 4)).map_blocks(only_the_first, meta=x[:0])
    y = xnorm.elementwise(lazy, post.gate(lazy))
    assert y.chunks == lazy.chunks
    first = y.blocks[0, 0].compute(scheduler="synchronous")
    assert_same_bits(first, xnorm.elementwise(x, post.gate(x))[:3, :4])


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_autograd_of_one_element_or_none(shape):
    torch = pytest.importorskip("torch")
    x, alpha = (torch.full(each, 0.5, requires_grad=True) for each in (shape, ()))
    ours, theirs = xnorm.elementwise(x, [post.multiply(alpha), "tanh"]), torch.tanh(alpha * x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, alpha)) for y in (ours, theirs)))


def test_a_callable(backend, rng):
    x = normal(rng, (3, 20))
    y = backend.call("elementwise", x, lambda v: 30 * np.tanh(v / 30))
    np.testing.assert_allclose(y, 30 * np.tanh(x.astype(float) / 30), rtol=1e-6)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("error", "words", "arguments", "options"),
    [
        (TypeError, "missing 1 required positional argument: 'steps'", (X,), {}),
        (TypeError, "multiple values for argument 'steps'", (X, "relu"), {"steps": "relu"}),
        (TypeError, "unexpected keyword argument 'post'", (X, "relu"), {"post": "relu"}),
        (TypeError, "^elementwise: steps must hold steps", (X, [3]), {}),
        (ValueError, "^elementwise: steps must name an activation", (X, "rleu"), {}),
        (ValueError, "^elementwise: steps must have at most 32 steps,", (X, ["relu"] * 33), {}),
        (ValueError, r"steps\[1\]'s \w+ must broadcast", (X, ["relu", post.add(np.ones(2))]), {}),
        (ValueError, "out must have x's shape", (X, "relu"), {"out": np.ones(3)}),
        (ValueError, "x must have 1 or more dimensions", (1.0, None), {"dynamic_scale": True}),
    ],
)
def test_errors(error, words, arguments, options):
    with pytest.raises(error, match=words):
        xnorm.elementwise(*arguments, **options)
