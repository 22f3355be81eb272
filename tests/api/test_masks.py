"""`where=`: elements that are in no statistic and no gradient, whatever they hold."""

import numpy as np
import pytest

import xnorm
from tests.api.test_training import BATCHES, assert_finite_differences
from tests.support.backends import on_kernels
from tests.support.bounds import assert_same_bits, check
from tests.support.samples import OPERATIONS, Case, each, normal

LONG = {
    "long_rows": Case("layer_norm", (3, 70_000)),
    "long_rms": Case("rms_norm", (2, 300_000)),
    "long_columns": Case("layer_norm", (2, 2100, 12), {"axis": 1}),
    "long_groups_first": Case("group_norm", (2, 4, 20_000), {"num_groups": 2}),
    "long_groups_last": Case("group_norm", (2, 2100, 8), {"num_groups": 2, "channel_axis": -1}),
    "long_batch": BATCHES["long_last"],
}
CASES = OPERATIONS | {"batch": BATCHES["first"], "short_rows": Case("layer_norm", (50, 3))}


def spoiled(array, where, rng):
    rubbish = rng.choice([np.nan, np.inf, -np.inf, 1e30], array.shape)
    with np.errstate(over="ignore"):
        return np.where(where, array, rubbish.astype(array.dtype))


def check_masked(backend, case, rng, where, x, **options):
    dy = spoiled(normal(rng, case.shape, x.dtype), where, rng)
    return case.check(backend, rng, spoiled(x, where, rng), dy=dy, where=where, **options)


def padding(case, rng):
    """A mask along the longest axis, with a gap at each end. The first sample has nothing left."""
    axis = int(np.argmax(case.shape[1:])) + 1
    length, shape = case.shape[axis], [1] * len(case.shape)
    shape[0], shape[axis] = case.shape[0], length
    start, stop = (
        rng.integers(int(a * length), int(b * length) + 1, (shape[0], 1))
        for a, b in [(0.3, 0.4), (0.5, 0.7)]
    )
    where = (start <= np.arange(length)) & (np.arange(length) <= stop)
    where[0] = False
    return where.reshape(shape)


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
