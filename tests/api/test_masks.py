"""`where=`: elements that are in no statistic and no gradient, whatever they hold."""

import numpy as np
import pytest

import xnorm
from tests.support.backends import on_kernels
from tests.support.bounds import assert_same_bits, check
from tests.support.libraries import backend_for, every_way
from tests.support.masks import check_masked, padding, spoiled
from tests.support.samples import OPERATIONS, Case, each, for_backward, normal
from tests.support.training import BATCHES, assert_finite_differences

LONG = {
    "long_rows": Case("layer_norm", (3, 70_000)),
    "long_rms": Case("rms_norm", (2, 300_000)),
    "long_columns": Case("layer_norm", (2, 2100, 12), {"axis": 1}),
    "long_groups_first": Case("group_norm", (2, 4, 20_000), {"num_groups": 2}),
    "long_groups_last": Case("group_norm", (2, 2100, 8), {"num_groups": 2, "channel_axis": -1}),
    "long_batch": BATCHES["long_last"],
}
CASES = OPERATIONS | {"batch": BATCHES["first"], "short_rows": Case("layer_norm", (50, 3))}


@each(CASES)
@pytest.mark.thorough
def test_any_elements(backend, case, rng):
    where = rng.random(case.shape) < 0.6
    check_masked(backend, case, rng, where, normal(rng, case.shape, mean=3))


@each(CASES, "rows", "columns", "groups_first", "groups_last", "batch")
def test_padding_with_steps(backend, case, rng):
    where = padding(case, rng)
    steps = [("gate", spoiled(normal(rng, case.shape), where, rng)), ("add", 1.0)]
    check_masked(backend, case, rng, where, normal(rng, case.shape), post=steps)


@on_kernels
@each(CASES, "rows", "groups_last")
@pytest.mark.thorough
def test_bfloat16(backend, case, rng):
    check_masked(backend, case, rng, padding(case, rng), normal(rng, case.shape, "bfloat16"))


@each(LONG)
@pytest.mark.parametrize(("mean", "std"), [(1e6, 1), (0, 1e30), (1e-30, 1e-33), (1234.567, 0)])
@pytest.mark.thorough
def test_long_slices_whose_pieces_are_empty(backend, case, mean, std, rng):
    x, where = normal(rng, case.shape, mean=mean, std=std), padding(case, rng)
    options = case.options(rng) | {"where": where, "eps": 0}
    check(backend, case.function, spoiled(x, where, rng), return_stats=True, **options)
    if std == 1:
        check_masked(backend, case, rng, where, x)


@each(LONG, "long_rows", "long_groups_last")
@pytest.mark.thorough
def test_long_float64_slices(backend, case, rng):
    x = normal(rng, case.shape, "float64", mean=1e12)
    check_masked(backend, case, rng, padding(case, rng), x)


@on_kernels
@each(LONG | CASES, "rows", "long_rows", "long_columns", "long_groups_last")
@pytest.mark.thorough
def test_bits_depend_on_no_threads_batch_or_masked_value(backend, case, set_threads, rng):
    (x, dy), where, options = normal(rng, (2, *case.shape)), padding(case, rng), case.options(rng)

    def results(batch, threads):
        set_threads(threads)
        own = {"x": spoiled(x, where, rng)[batch], "where": where[batch], **options}
        dx = backend.call(case.backward, dy=spoiled(dy, where, rng)[batch], **own).dx
        return backend.call(case.function, **own)[-1], dx[-1]

    assert_same_bits(results(slice(-1, None), 4), results(slice(None), 1))


@each(CASES, "rows", "groups_first")
def test_saved_and_given_statistics(backend, case, rng):
    where = padding(case, rng)
    x, dy = (spoiled(normal(rng, case.shape), where, rng) for _ in range(2))
    options = case.options(rng) | {"where": where}
    _, stats = check(backend, case.function, x, return_stats=True, **options)
    assert not np.any([field[0] for field in stats])
    check(backend, case.backward, dy, x, stats=stats, dresidual=np.ones_like(x), **options)
    check_masked(backend, case, rng, where, x, mean=stats.mean, var=stats.var)


@every_way
def test_a_masked_weight_of_nan(way):
    dy, x, weight = np.float32([[1, -2, 3, 5], [1, 2, 4, 9], [1, 1, 1, np.nan]])
    where = np.array([True, True, True, False])
    dx = backend_for(way, 1).call("layer_norm_backward", dy, x, weight, where=where).dx
    np.testing.assert_allclose(dx, [1.260, -1.890, 0.630, 0], atol=1e-3)


@every_way
@each(CASES, "rows", "rms_columns", "groups_last")
@pytest.mark.parametrize("statistics", ["measured", "saved", "given"])
@pytest.mark.thorough
def test_no_result_depends_on_any_array_where_it_is_masked(way, case, statistics, rng):
    backend, where = backend_for(way, len(case.shape)), rng.random(case.shape) < 0.6
    where[0] = False
    clean = 1 + rng.random((7, *case.shape), np.float32)

    def results(spoil):
        x, dy, weight, bias, before, scale, shift = (spoil(a, where) for a in clean)
        options = case.slicing | {"weight": weight, "bias": bias, "where": where}
        options |= {"pre": [("divide", before)], "post": [("modulate", scale, shift), ("silu",)]}
        y, stats = backend.call(case.function, x, return_stats=True, **options)
        # The first sample's slices are masked whole.
        saved = xnorm.Stats(*(s if s is None else spoil(s, stats.rstd > 0) for s in stats))
        if statistics == "given":
            options |= {n: getattr(saved, n) for n in ["mean"] * case.centered + ["var"]}
            y = backend.call(case.function, x, **options)
        options = for_backward(options) | {"stats": saved if statistics == "saved" else None}
        return y, stats, backend.call(case.backward, dy, x, return_operand_grads=True, **options)

    expected = results(lambda array, _: array)
    assert np.isfinite(expected[2][0].dx).all()
    np.testing.assert_equal(results(lambda array, kept: spoiled(array, kept, rng)), expected)


def test_operand_gradients(backend, rng):
    case, where = CASES["rows"], rng.random((6, 40)) < 0.5
    z = spoiled(normal(rng, case.shape, "float64"), where, rng)
    scale, shift = normal(rng, (2, 40), "float64")
    masked = case._replace(slicing={"where": where})
    assert_finite_differences(backend, masked, rng, [("gate", z)], [("modulate", scale, shift)])


def test_running_statistics_move_only_with_enough_values(backend):
    x = np.float32([[1, 1, 1], [3, 3, 3], [np.nan] * 3])
    where = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    mean, var = np.full((2, 3), 10, np.float32)
    backend.call("batch_norm", x, where=where, running=(mean, var), momentum=0.5)
    assert (mean.tolist(), var.tolist()) == ([6, 5.5, 10], [6, 10, 10])


@pytest.mark.parametrize("where", [[True, True, False], True], ids=["list", "bool"])
def test_a_mask_that_is_no_array(backend, where):
    y = backend.call("layer_norm", np.float32([[1, 3, 2]]), where=where, eps=0)
    np.testing.assert_allclose(
        y, np.float32([[-1, 1, 0]]) * (1.5**0.5 if where is True else 1), atol=1e-6
    )


def test_a_wrong_mask(backend):
    x = np.ones((4, 6), np.float32)
    with pytest.raises(TypeError, match="rms_norm: where must hold booleans, got dtype float32"):
        backend.call("rms_norm", x, where=x)
    with pytest.raises(ValueError, match=r"where must broadcast to x \(4, 6\), got \(4,\)"):
        backend.call("rms_norm", x, where=np.ones(4, bool))
    with pytest.raises(TypeError, match="unexpected keyword argument 'where'"):
        xnorm.add_rms_norm(x, x, where=x > 0)
