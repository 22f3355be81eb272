"""Training through fused steps: `pre`, the operands' gradients, and the caller's buffers."""

import numpy as np
import pytest

import xnorm
from tests.support import reference
from tests.support.backends import on, on_kernels
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within, check, judge
from tests.support.samples import GEOMETRIES, OPERATIONS, each, laid_out, normal
from tests.support.training import (
    BATCHES,
    CASES,
    EXTENTS,
    assert_finite_differences,
    chains,
    operand_shape,
)
from xnorm import post


@pytest.mark.parametrize(
    "extent", [EXTENTS[0], *(pytest.param(e, marks=pytest.mark.thorough) for e in EXTENTS[1:])]
)
@each(CASES)
@pytest.mark.thorough
def test_every_operand_gradient(backend, case, extent, rng):
    shapes = iter(lambda: operand_shape(case, extent), None)
    assert_finite_differences(backend, case, rng, *chains(rng, shapes))


@each(CASES, "rows", "groups_last")
@pytest.mark.thorough
def test_operands_of_every_shape_in_one_chain(backend, case, rng):
    shapes = iter([operand_shape(case, extent) for extent in EXTENTS] * 3)
    assert_finite_differences(backend, case, rng, *chains(rng, shapes))


@each(OPERATIONS, "l2_rows", "rms_columns", "instances")
@pytest.mark.thorough
def test_other_functions(backend, case, rng):
    z, shift = normal(rng, case.shape, "float64"), normal(rng, case.shape[-1], "float64")
    after = [("greater", shift), ("add", shift)] if case.function == "instance_norm" else []
    assert_finite_differences(backend, case, rng, [("tanh",), ("gate", z, "gelu")], after)


@on("host", "generic")
@pytest.mark.parametrize("activation", post.ACTIVATIONS)
@pytest.mark.thorough
def test_a_gate_takes_any_activation(backend, activation, rng):
    z = rng.uniform(0.1, 0.4, (6, 40)) + rng.integers(0, 3, (6, 40))
    assert_finite_differences(backend, GEOMETRIES["rows"], rng, [], [("gate", z, activation)])


@each(CASES)
@pytest.mark.thorough
def test_accuracy_is_judged_on_the_value_that_pre_gives(backend, case, rng):
    """The sum lies far from 0, where x does not. Its terms are such that it is exact."""
    x = np.round(normal(rng, case.shape) * 8) / 8
    far, dy = np.full(case.shape[-1], 4096, np.float32), normal(rng, case.shape)
    options, pre = case.options(rng), [("add", far)]
    y, stats = backend.call(case.function, x, pre=pre, return_stats=True, **options)
    judge((y, stats), case.function, x + far, return_stats=True, **options)
    for saved in (None, stats):
        gradients = backend.call(case.backward, dy, x, pre=pre, stats=saved, **options)
        judge(gradients, case.backward, dy, x + far, **options)


@each(CASES, "rows", "long", "groups_first")
def test_pre_that_overflows_the_squares(backend, case, rng):
    x, options = normal(rng, case.shape), case.options(rng)
    y = backend.call(case.function, x, pre=[("multiply", 2.0**100)], **options)
    judge(y, case.function, x * np.float32(2.0**100), **options)


def test_pre_with_given_statistics_a_residual_gradient_and_out(backend, rng):
    x, z, dy, dresidual = normal(rng, (4, 6, 40), "float64")
    given = {"fixed_var": 1 + rng.random((6, 1)), "pre": [("multiply", z)], "eps": 0}
    std = np.sqrt(given["fixed_var"])
    expected = [dy * z / std + dresidual, dy * x / std]
    gradients, (dz,) = backend.call(
        "rms_norm_backward", dy, x, dresidual=dresidual, out=dy, return_operand_grads=True, **given
    )
    assert gradients.dx is dy
    np.testing.assert_allclose([dy, dz], expected, rtol=1e-12, atol=1e-13)


@on_kernels
@each(CASES, "rows", "long", "groups_last")
def test_out_may_be_an_operand_of_pre(backend, case, rng):
    x, z = normal(rng, (2, *case.shape))
    expected = backend.call(case.function, x, pre=[("gate", z)], **case.slicing)
    assert_same_bits(
        backend.call(case.function, x, pre=[("gate", z)], out=z, **case.slicing), expected
    )


@on_kernels
def test_operand_gradients_have_their_dtype_and_keep_long_sums(backend, rng):
    x, dy = normal(rng, (2, 4096, 24), "bfloat16"), np.ones((2, 4096, 24), "bfloat16")
    shift, counts = np.zeros((2, 1, 24), "bfloat16"), np.zeros(24, np.int32)
    steps = [("add", shift), ("subtract", counts), ("add", x)]
    _, found = backend.call("rms_norm_backward", dy, x, post=steps, return_operand_grads=True)
    expected = np.full(shift.shape, 4096, "bfloat16"), np.full(24, -8192, np.float32), dy
    assert_same_bits(found, expected)


@on_kernels
def test_operand_gradients_repeat_at_any_thread_count(backend, set_threads, rng):
    x, dy, z = normal(rng, (3, 4, 300, 256))
    options = {"weight": x[0, 0], "pre": [("gate", z)], "post": [("modulate", x[:, :1], dy[:, :1])]}
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(
            backend.call("layer_norm_backward", dy, x, return_operand_grads=True, **options)
        )
    assert_same_bits(*results)


def test_the_result_has_a_place_for_each_array_and_no_number(backend, rng):
    x = normal(rng, (3, 8))
    usual, of_operands = backend.call(
        "rms_norm_backward", x, x, post="relu", return_operand_grads=True
    )
    assert (type(usual), of_operands) == (xnorm.Gradients, ())
    steps = [("modulate", 2.0, x[0].tolist()), ("less", x)]
    _, of_operands = backend.call(
        "l2_normalize_backward", x, x, post=steps, return_operand_grads=True
    )
    assert [getattr(g, "shape", None) for g in of_operands] == [(8,), None]


def strided(shape, dtype, value=np.nan):
    """A buffer with gaps, in reverse order, and the array that it lies in."""
    whole = np.full([2 * size + 1 for size in shape[::-1]], value, dtype)
    return whole.T[(slice(-2, None, -2),) * len(shape)], whole


def assert_gaps_untouched(buffer, whole, value=np.nan):
    buffer[...] = value
    np.testing.assert_array_equal(whole.astype(float), np.full(whole.shape, value, float))


@each(CASES)
@pytest.mark.parametrize("given", [False, True], ids=["measured", "given"])
def test_stats_out(backend, case, given, rng):
    x, options = normal(rng, case.shape, mean=3), case.options(rng)
    y, stats = backend.call(case.function, x, return_stats=True, **options)
    if given:
        options |= {n: s for n, s in zip(("mean", "var"), stats, strict=False) if s is not None}
        y, stats = backend.call(case.function, x, return_stats=True, **options)
    (var, var_whole), (rstd, rstd_whole) = (
        strided(stats.var.shape, d) for d in (backend.floats[0], "float64")
    )
    again, found = backend.call(
        case.function, x, return_stats=True, stats_out=(None, var, rstd), **options
    )
    assert (found.var is var, found.rstd is rstd) == (True, True)
    assert_same_bits((again, found.mean), (y, stats.mean))
    for buffer, whole, exact in [(var, var_whole, stats.var), (rstd, rstd_whole, stats.rstd)]:
        assert_within("stats", buffer, exact.astype(float), 2e-7 * exact, buffer.dtype.name)
        assert_gaps_untouched(buffer, whole)


def test_stats_out_is_written_even_if_not_returned(backend):
    x, mean, rstd = np.float32([[1, 3], [2, 10]]), np.zeros((2, 1)), np.zeros((2, 1), np.float32)
    y, _ = backend.call("add_layer_norm", x, x, eps=0, stats_out=(mean, None, rstd))
    assert (y.tolist(), mean.tolist(), rstd.tolist()) == (
        [[-1, 1]] * 2,
        [[4], [12]],
        [[0.5], [0.125]],
    )


@each(CASES)
@pytest.mark.parametrize("accumulate", [False, True], ids=["written", "accumulated"])
def test_grads_out(backend, case, accumulate, rng):
    x, dy, options = normal(rng, case.shape), normal(rng, case.shape), case.options(rng)
    start = 3.0 if accumulate else np.nan
    pairs = [
        strided(case.parameter_shape, dtype, start) for dtype in (backend.floats[0], "float64")
    ]
    buffers = tuple(buffer for buffer, _ in pairs)
    found = backend.call(case.backward, dy, x, grads_out=buffers, accumulate=accumulate, **options)
    forward = reference.Forward(case.function, x, **options)
    exact = reference.Backward(forward, dy)
    scale = reference.sum_to(abs(exact.dy) * np.maximum(1, abs(forward.xhat)), exact.dbias.shape)
    for name, (buffer, whole) in zip(("dweight", "dbias"), pairs, strict=True):
        assert getattr(found, name) is buffer
        expected = getattr(exact, name).reshape(buffer.shape) + (start if accumulate else 0)
        slack = TOLERANCE["float32"] * (scale.reshape(buffer.shape) + accumulate)
        assert_within(name, buffer, expected, slack, buffer.dtype.name)
        assert_gaps_untouched(buffer, whole, start)


def test_grads_out_of_two_shapes_with_two_axes(backend, rng):
    x, dy = normal(rng, (2, 3, 5, 16), "float64")
    weight, bias = normal(rng, (5, 16), "float64"), normal(rng, (3, 1, 16), "float64")
    expected = backend.call("layer_norm_backward", dy, x, weight, bias)
    dweight = laid_out(np.ones_like(weight), (1, 0))
    found = backend.call(
        "layer_norm_backward",
        dy,
        x,
        weight,
        bias,
        out=dy,
        grads_out=(dweight, None),
        accumulate=True,
    )
    for actual, wanted in zip(found, expected._replace(dweight=expected.dweight + 1), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-13, atol=1e-13)


@on_kernels
def test_a_narrow_bias_over_many_rows_has_a_wide_gradient(backend):
    x, bias, dbias = (
        np.ones((70_000, 2), np.float16),
        np.ones(2, np.float16),
        np.zeros(2, np.float32),
    )
    backend.call("layer_norm_backward", x, x, bias=bias, grads_out=(None, dbias))
    assert dbias.tolist() == [70_000] * 2


@on_kernels
def test_accumulating_rounds_once(backend):
    """The sum alone would round down to 2048, and 2049 then to 2048 again."""
    x, dbias = np.ones((2049, 2), np.float16), np.ones(2, np.float16)
    backend.call("layer_norm_backward", x, x, bias=x[0], grads_out=(None, dbias), accumulate=True)
    assert dbias.tolist() == [2050] * 2


@on_kernels
def test_a_buffer_may_be_the_memory_of_an_input(backend, rng):
    x, dy, weight = normal(rng, (600, 40)), normal(rng, (600, 40)), normal(rng, 40)
    expected = backend.call("rms_norm_backward", dy, x, weight)
    assert_same_bits(
        backend.call("rms_norm_backward", dy, x, weight, grads_out=(weight, None)), expected
    )


@pytest.mark.parametrize("accumulate", [False, True])
def test_buffers_of_an_empty_call(backend, accumulate):
    x, dweight, var = np.ones((0, 4)), np.full(4, 7.0), np.full((4, 1), 7.0)
    backend.call(
        "rms_norm_backward", x, x, np.ones(4), grads_out=(dweight, None), accumulate=accumulate
    )
    backend.call("rms_norm", x.T, stats_out=(None, var, None))
    assert (dweight.tolist(), var.any()) == ([7.0 * accumulate] * 4, False)


@each(BATCHES)
@pytest.mark.thorough
def test_batch_norm(backend, case, rng):
    x, dy, options = normal(rng, case.shape, mean=1000), normal(rng, case.shape), case.options(rng)
    case.check(backend, rng, x, post=[("relu",)])
    _, stats = check(backend, "batch_norm", x, return_stats=True, **options)
    assert stats.var.shape == case.parameter_shape
    check(backend, "batch_norm_backward", dy, x, stats=stats, **options)
    case.check(backend, rng, x, mean=stats.mean, var=stats.var)


@on_kernels
@each(BATCHES, "first", "long_last")
def test_batch_norm_in_bfloat16(backend, case, rng):
    case.check(backend, rng, normal(rng, case.shape, "bfloat16"))


@each(BATCHES)
def test_running_statistics(backend, case, rng):
    x = normal(rng, case.shape, mean=5, std=2)
    (mean, mean_whole), (var, var_whole) = (
        strided(case.parameter_shape, d, 3) for d in ("float32", "float64")
    )
    y = backend.call("batch_norm", x, running=(mean, var), momentum=0.25, **case.slicing)
    judge(y, "batch_norm", x, **case.slicing)
    by_channel = (
        np.moveaxis(x, case.slicing.get("channel_axis", 1), 0).reshape(len(mean), -1).astype(float)
    )
    np.testing.assert_allclose(mean, 2.25 + 0.25 * by_channel.mean(1), rtol=1e-6)
    np.testing.assert_allclose(var, 2.25 + 0.25 * by_channel.var(1, ddof=1), rtol=2e-6)
    assert_gaps_untouched(mean, mean_whole, 3)
    assert_gaps_untouched(var, var_whole, 3)
