"""Dask arrays: lazy, chunk by chunk, with slices whole or split, here and on a cluster."""

import os
import pickle

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.defined import REFERENCES, check_defined
from tests.support.float8 import check_scaled
from tests.support.libraries import Chunked
from tests.support.masks import check_masked, padding
from tests.support.processes import run
from tests.support.samples import OPERATIONS, Case, each, normal
from tests.support.statistics import check_statistics, check_steps_on_data
from tests.support.training import (
    BATCHES,
    CASES,
    EXTENTS,
    assert_finite_differences,
    chains,
    operand_shape,
)
from xnorm import post
from xnorm._core import plan

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

pytestmark = pytest.mark.thorough

ROWS = Case("layer_norm", (6, 40))
WHOLE, SPLIT = (2, 40), (4, 13)
both_ways = pytest.mark.parametrize("chunks", [WHOLE, SPLIT], ids=["whole", "split"])


@pytest.fixture
def kernel_calls(monkeypatch):
    """The number of threads that each kernel call was allowed."""
    calls, run = [], plan.Plan.run

    def counted(*arguments):
        calls.append(xnorm.get_num_threads())
        return run(*arguments)

    monkeypatch.setattr(plan.Plan, "run", counted)
    return calls


def statistics(case):
    return {"return_norm" if case.function == "l2_normalize" else "return_stats": True}


@each(OPERATIONS)
def test_whole_slices(case, rng):
    case.check(Chunked((2, *case.shape[1:])), rng, normal(rng, case.shape))


@each(OPERATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_axis_split(case, dtype, rng):
    chunked = Chunked(tuple(size // 2 + 1 for size in case.shape))
    x = normal(rng, case.shape, dtype, mean=3)
    case.check(chunked, rng, x)
    check(chunked, case.function, x, **case.slicing, **statistics(case))


@pytest.mark.parametrize(
    "channels", [(4, 8), (3, 7, 2), (1, 1, 10), (6, 6), (5, 0, 7), (1,) * 12], ids=str
)
@pytest.mark.parametrize("groups", [1, 3, 12])
def test_channel_chunks(channels, groups, rng):
    case, chunked = (
        Case("group_norm", (2, 12, 9), {"num_groups": groups}),
        Chunked((1, channels, 9)),
    )
    x = normal(rng, case.shape)
    case.check(chunked, rng, x)
    _, stats = check(chunked, "group_norm", x, groups, return_stats=True)
    case.check(chunked, rng, x, mean=stats.mean + 1, var=stats.var[0])
    lazy = chunked.from_numpy(x)
    assert xnorm.group_norm(lazy, groups).chunks == lazy.chunks


@both_ways
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int32"])
def test_dtypes(chunks, dtype, rng):
    ROWS.check(Chunked(chunks), rng, normal(rng, ROWS.shape, dtype, std=20))


@both_ways
def test_steps_and_parameters_that_broadcast(chunks, rng):
    chunked, x = Chunked(chunks), normal(rng, ROWS.shape)
    steps = [("multiply", normal(rng, ROWS.shape)), ("silu", 2.0), ("add", normal(rng, (40,)))]
    options = {"weight": normal(rng, (6, 1)), "bias": normal(rng, ()), "weight_offset": 1.0}
    ROWS.check(chunked, rng, x, post=steps, **options)
    check(chunked, "rms_norm", x, list(range(40)), post=steps, dtype="int8")


@both_ways
@pytest.mark.parametrize("function", ["add_layer_norm", "add_rms_norm"])
def test_residual(chunks, function, rng):
    chunked, x, weight = Chunked(chunks), normal(rng, (6, 40), "float16"), normal(rng, 40)
    residual = normal(rng, x.shape)
    y, total, _ = check(chunked, function, x, residual, weight, return_stats=True)
    assert_same_bits(y, chunked.call(function.removeprefix("add_"), total, weight, dtype="float16"))
    check(chunked, function, x, None)


@both_ways
def test_backward_options(chunks, rng):
    chunked = Chunked(chunks)
    x, dy, dresidual = normal(rng, (3, 6, 40), mean=1000)
    weight = normal(rng, 40)
    _, stats = chunked.call("layer_norm", x, return_stats=True)
    check(chunked, "layer_norm_backward", dy, x, weight, stats=stats, dresidual=dresidual)
    check(chunked, "layer_norm_backward", dy, x, weight, param_grads=False, dtype="float16")
    check(chunked, "layer_norm", x, mean=stats.mean, var=stats.var, return_stats=True)


@each(OPERATIONS, "rows", "rms_rows", "l2_rows")
@pytest.mark.parametrize(
    ("dtype", "mean", "std"),
    [
        ("float32", 1e6, 1),
        ("float32", 0, 1e37),
        ("float32", 1e-30, 1e-33),
        ("float64", 1e14, 1),
        ("float64", 1e305, 1e300),
        ("float64", 0, 1e-300),
    ],
)
def test_split_slices_at_extremes(case, dtype, mean, std, rng):
    case.check(Chunked(SPLIT), rng, normal(rng, case.shape, dtype, mean, std), eps=0.0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_split_slices_whose_pieces_differ(dtype, rng):
    x = normal(rng, ROWS.shape, dtype)
    x[0, :13] *= np.finfo(dtype).max / 8
    x[1, :13] = 0
    x[2, 13:] += 1e4
    ROWS.check(Chunked(SPLIT), rng, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_split_constant_slice_gives_the_bias(dtype, eps, rng):
    x, bias = np.full(ROWS.shape, 1234.567, dtype), normal(rng, 40, dtype)
    y, _ = ROWS.check(Chunked(SPLIT), rng, x, bias=bias, eps=eps)
    assert (y == bias).all()


def test_split_l2_below_eps(rng):
    OPERATIONS["l2_rows"].check(Chunked(SPLIT), rng, normal(rng, (6, 40)), eps=6.0)


def test_infinity_stays_in_its_split_slice(rng):
    x, dy = normal(rng, (2, 6, 40))
    x[1, 20] = np.inf
    clean = [0, 2, 3, 4, 5]
    y = Chunked(SPLIT).call("layer_norm", x)
    dx = Chunked(SPLIT).call("layer_norm_backward", dy, x).dx
    assert np.isnan(y[1]).all()
    np.testing.assert_allclose(y[clean], xnorm.layer_norm(x[clean]), atol=4e-6)
    np.testing.assert_allclose(dx[clean], xnorm.layer_norm_backward(dy, x).dx[clean], atol=4e-6)


def test_a_slice_in_many_pieces(rng):
    Case("layer_norm", (1, 150)).check(Chunked((1, 2)), rng, normal(rng, (1, 150), mean=50))


@pytest.mark.parametrize("chunks", [(257, 8), (257, 4)])
def test_parameter_gradients_are_rounded_once(chunks, rng):
    """bfloat16 holds 772 and rounds 257 to 256, so narrow partial sums would give 768."""
    x = normal(rng, (771, 8), "bfloat16")
    gradients = Chunked(chunks).call("layer_norm_backward", np.ones_like(x), x, None, x[0])
    assert gradients.dbias.dtype == x.dtype
    assert (gradients.dbias == 772).all()


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_empty(shape):
    x, weight = np.ones(shape, "float32"), np.ones(shape[1], "float16")
    for function, args in ("layer_norm", (x, weight)), ("layer_norm_backward", (x, x, weight)):
        assert_same_bits(Chunked((2, 2)).call(function, *args), getattr(xnorm, function)(*args))


def test_arguments_are_rechunked_to_x_and_gradients_back(rng):
    x, dy = normal(rng, (2, 6, 40))
    weight = da.from_array(normal(rng, 40), 7)
    lazy = xnorm.rms_norm_backward(da.from_array(dy, (5, 3)), da.from_array(x, WHOLE), weight)
    assert (lazy.dx.chunks, lazy.dweight.chunks) == (((2, 2, 2), (40,)), weight.chunks)
    assert_same_bits(lazy.dx.compute(), xnorm.rms_norm_backward(dy, x, weight.compute()).dx)


@both_ways
def test_nothing_is_computed(chunks):
    def refuse(*_, **__):
        raise AssertionError("computed")

    x = da.ones((6, 40), chunks=chunks)
    with dask.config.set(scheduler=refuse):
        y, stats = xnorm.layer_norm(x, x[0], post=post.add(x), return_stats=True)
        xnorm.layer_norm_backward(y, x, x[0], stats=stats)
        with pytest.raises(AssertionError, match="computed"):
            y.compute()


def test_one_kernel_call_a_chunk_on_one_thread(kernel_calls, set_threads):
    set_threads(4)
    x, weight = da.ones((6, 40), chunks=WHOLE), np.ones(40)
    dask.compute(xnorm.add_layer_norm(x, x, weight, return_stats=True))
    assert kernel_calls == [1] * 3
    dask.compute(xnorm.layer_norm_backward(x, x, weight, weight))
    assert kernel_calls == [1] * 6
    assert xnorm.get_num_threads() == 4


def test_a_block_needs_only_its_own_chunk(kernel_calls):
    xnorm.rms_norm(da.ones((6, 40), chunks=WHOLE))[:2].compute()
    assert len(kernel_calls) == 1


def test_split_slices_are_not_gathered(monkeypatch):
    sizes, run = [], plan.Plan.run

    def recorded(plan, arrays, scalars):
        sizes.append(arrays[0].shape)
        return run(plan, arrays, scalars)

    monkeypatch.setattr(plan.Plan, "run", recorded)
    x = da.ones((2, 40), chunks=(2, 10), dtype="float32")
    dask.compute(xnorm.layer_norm(x), xnorm.layer_norm_backward(x, x))
    assert set(sizes) == {(2, 10)}


def test_names_tell_calls_apart():
    x, ones = da.ones((6, 40), chunks=WHOLE), np.ones(40)
    calls = [
        {},
        {"eps": 1.0},
        {"axis": 0},
        {"dtype": "float32"},
        {"weight": ones},
        {"weight": 2 * ones},
        {"bias": ones},
        {"post": "relu"},
        {"post": "tanh"},
        {"post": post.relu(0.5)},
    ]
    names = [[xnorm.layer_norm(x, **options).name for options in calls] for _ in range(2)]
    assert names[0] == names[1]
    assert len({*names[0], xnorm.rms_norm(x, eps=1e-5).name}) == len(calls) + 1


def test_names_tell_groupings_apart():
    x = da.ones((2, 8, 8), chunks=(1, 8, 8))
    results = [xnorm.group_norm(x, n, channel_axis=axis) for n in (2, 4) for axis in (1, 2)]
    assert len({y.name for y in results}) == len(results)


def test_a_pickled_graph_finds_the_cached_plans():
    y = xnorm.rms_norm(da.ones((6, 40), chunks=WHOLE), post="silu")
    y.compute()
    misses = plan.find.cache_info().misses
    pickle.loads(pytest.importorskip("cloudpickle").dumps(y)).compute()
    assert plan.find.cache_info().misses == misses


def test_refusals():
    x = da.ones((6, 40), chunks=WHOLE)
    unknown, masked = x[x[:, 0] > 0], da.ma.masked_greater(x, 1)
    with pytest.raises(ValueError, match=r"layer_norm: x must have known.*compute_chunk_sizes"):
        xnorm.layer_norm(unknown)
    with pytest.raises(ValueError, match=r"dy must have known.*compute_chunk_sizes"):
        xnorm.layer_norm_backward(unknown, x)
    with pytest.raises(TypeError, match=r"layer_norm: out must be None.*in place"):
        xnorm.layer_norm(x, out=x)
    with pytest.raises(ValueError, match="scale_layout must be None for a Dask array"):
        xnorm.rms_norm(x, dtype="int8", dynamic_scale=16, scale_layout="128x4")
    with pytest.raises(TypeError, match="residual_out must be None"):
        xnorm.add_rms_norm(x, x, residual_out=np.ones(x.shape))
    with pytest.raises(TypeError, match="x must be a dense array with no mask"):
        xnorm.layer_norm(masked)
    with pytest.raises(TypeError, match="weight must be a dense array with no mask"):
        xnorm.layer_norm(x, masked[0])
    with pytest.raises(TypeError, match="weight must be an array of x's library, numpy"):
        xnorm.layer_norm(np.ones((6, 40)), x[0])
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match="x must be a dense array"):
        xnorm.layer_norm(x.map_blocks(sparse.csr_array))


@both_ways
def test_masked_chunks_that_were_not_declared(chunks):
    x = da.ones((6, 40), chunks=chunks).map_blocks(np.ma.masked_array, meta=np.empty((0, 0)))
    with pytest.raises(TypeError, match="x must be a dense array with no mask"):
        xnorm.layer_norm(x).compute()


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@each(CASES, "rows", "groups_last")
def test_pre_and_operand_gradients(case, split, rng):
    chunks = (2, *(size // 2 + 1 if split else size for size in case.shape[1:]))
    shapes = iter([operand_shape(case, extent) for extent in ("element", *EXTENTS[3:])] * 4)
    assert_finite_differences(Chunked(chunks), case, rng, *chains(rng, shapes))


def test_pre_with_a_residual_gradient_on_split_slices(rng):
    x, z, dy = normal(rng, (3, 6, 40), "bfloat16")
    options = {"pre": [("gate", z)], "dresidual": x, "return_operand_grads": True}
    (split, (dz,)), (whole, (whole_dz,)) = (
        backend.call("rms_norm_backward", dy, x, **options)
        for backend in (Chunked(SPLIT), backends.get("host"))
    )
    for actual, expected in [(split.dx, whole.dx), (dz, whole_dz)]:
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), 2**-7, 1e-5)


@pytest.mark.parametrize("chunks", [(3, 4, 5, 8), (2, 7, 3, 5)], ids=["whole", "split"])
def test_batch_norm(chunks, rng):
    case = BATCHES["first"]
    x = normal(rng, case.shape, mean=100)
    case.check(Chunked(chunks), rng, x)
    _, stats = check(Chunked(chunks), "batch_norm", x, return_stats=True)
    case.check(Chunked(chunks), rng, x, mean=stats.mean, var=stats.var)


@both_ways
def test_masks(chunks, rng):
    for function in ("layer_norm", "rms_norm"):
        case = ROWS._replace(function=function)
        x = normal(rng, case.shape, mean=100)
        check_masked(Chunked(chunks), case, rng, padding(case, rng), x, post=[("add", 1.0)])
    masked = ROWS._replace(slicing={"where": (where := padding(ROWS, rng))})
    pre = [("gate", np.where(where, normal(rng, ROWS.shape, "float64"), np.nan))]
    assert_finite_differences(Chunked(chunks), masked, rng, pre, [])


@both_ways
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statistics(chunks, dtype, rng):
    x, backend = normal(rng, (6, 40), dtype, mean=1000), Chunked(chunks)
    x[0], x[1, 1:], x[2, :30] = np.nan, np.nan, np.nan
    check_statistics(backend, x, correction=1, skip_nan=True)
    check_statistics(backend, x, axis=None, where=~np.isnan(x))
    check_statistics(backend, x[3:], correction=1)
    np.testing.assert_allclose(backend.call("l2_norm", x[3:]), np.linalg.norm(x[3:], axis=1), 1e-6)
    assert np.isnan(backend.call("moments", x[:, :0])).all()


@pytest.mark.parametrize("chunks", [(2, 96), (4, 40)], ids=["whole", "split"])
@pytest.mark.parametrize("block", [True, 32])
def test_dynamic_scale(chunks, block, rng):
    x, residual = normal(rng, (2, 6, 96))
    check_scaled(Chunked(chunks), "add_rms_norm", x, residual, weight=x[0], block=block)


@both_ways
def test_a_summary_reads_each_chunk_once_and_applies_lazily_or_not(chunks, kernel_calls, rng):
    x = normal(rng, (6, 40), mean=1e4)
    lazy = da.from_array(x, chunks)
    summary = xnorm.summarize(lazy, weights=np.arange(40))
    known = xnorm.Summary(*dask.compute(*summary))
    assert len(kernel_calls) == lazy.npartitions
    np.testing.assert_allclose(known, xnorm.summarize(x, weights=np.arange(40)), rtol=1e-12)
    for using in (summary, known):
        z = xnorm.standardize(lazy, using=using, correction=1)
        assert_same_bits(z.compute(), xnorm.standardize(x, using=known, correction=1))
    _, var = xnorm.moments(lazy, dtype="float64")
    np.testing.assert_allclose(var.compute(), x.astype(float).var(1), rtol=1e-12)


def test_an_empty_batch():
    x = da.ones((0, 3), chunks=2)
    np.testing.assert_array_equal(dask.compute(*xnorm.summarize(x, axis=0)), np.zeros((3, 3)))
    assert xnorm.batch_norm(x, momentum=np.array(0.5)).compute().shape == (0, 3)


@pytest.mark.parametrize("chunks", [(1, 6, 5), (2, 4, 3), (3, (1, 0, 5), 5)], ids=str)
def test_dropout_is_that_of_the_whole_array(chunks, rng):
    x, dy = normal(rng, (2, 3, 6, 5), "float64")
    steps = {"pre": post.dropout(0.3, 1), "post": post.dropout(0.5, np.array([2]))}

    def results(x):
        return (
            xnorm.group_norm(x, 2, **steps),
            xnorm.group_norm_backward(dy, x, 2, **steps).dx,
            *xnorm.add_layer_norm(x, dy, **steps),
        )

    found = dask.compute(*results(da.from_array(x, chunks)))
    np.testing.assert_allclose(found, results(x), atol=1e-12)


def test_steps_before_an_add_run_once_on_split_slices(monkeypatch):
    steps, run = [], plan.Plan.run

    def recorded(plan, arrays, scalars):
        recipe = plan.blueprint.call.recipe
        steps.append(bool(recipe.before_add or recipe.pre))
        return run(plan, arrays, scalars)

    monkeypatch.setattr(plan.Plan, "run", recorded)
    x = da.ones((2, 40), chunks=(2, 10))
    dask.compute(*xnorm.add_rms_norm(x, x, pre=post.multiply(x)))
    assert steps == [True] * 4 + [False] * 4


def test_a_rotation_of_slices_that_are_split_along_another_axis(rng):
    x, (cos, sin) = normal(rng, (2, 5, 8), "float64"), normal(rng, (2, 5, 4), "float64")
    options = {"axis": (1, 2), "post": post.rotate(cos, sin)}

    def results(x):
        (dx, *_), tables = xnorm.rms_norm_backward(x * x, x, return_operand_grads=True, **options)
        return xnorm.rms_norm(x, **options), dx, *tables

    found = dask.compute(*results(da.from_array(x, (1, 2, 8))))
    for actual, expected in zip(found, results(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_a_data_array_stays_lazy(kernel_calls, rng):
    xarray = pytest.importorskip("xarray")
    x = normal(rng, (6, 40))
    lazy, weight = xarray.DataArray(x).chunk({"dim_0": 2}), xarray.DataArray(x[0], dims="dim_1")
    y = xnorm.layer_norm(lazy, weight, weight.chunk())
    assert (type(y.data), y.data.chunksize, kernel_calls) == (da.Array, (2, 40), [])
    assert_same_bits(y.values, xnorm.layer_norm(x, weight, weight.chunk()))


def test_a_dask_that_xnorm_cannot_serve_is_refused_in_one_line():
    script = """
        import dask, dask.array as da, xnorm
        dask.__version__ = "{}"
        try:
            xnorm.layer_norm(da.ones((4, 4), chunks=2))
        except (ImportError, TypeError) as error:
            print(error)
    """
    assert run(script.format("2024.12.1")) == "xnorm needs Dask 2025.1 or later, got 2024.12.1\n"
    planning = run(script.format(dask.__version__), DASK_ARRAY__QUERY_PLANNING="True")
    assert "x must be a Dask array made with array.query-planning off" in planning


def test_on_a_cluster_of_two_processes(rng):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Even with no dashboard, the scheduler serves its health over HTTP.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        case = Case("group_norm", (8, 12, 50), {"num_groups": 3})
        x = normal(rng, case.shape, mean=100)
        for chunks in (1, 12, 50), (4, 5, 25):
            case.check(Chunked(chunks), rng, x, post=[("silu",)])
        spread = xnorm.fuse(lambda x: x.std(axis=0))(da.from_array(x, (4, 12, 50)))
        np.testing.assert_allclose(spread.compute(), x.astype(float).std(axis=0), rtol=1e-6)

        def report():
            from xnorm._core import plan

            return os.getpid(), plan.find.cache_info().currsize

        pids, plans = zip(*client.run(report).values(), strict=True)
        assert len({*pids, os.getpid()}) == 3
        assert all(plans), "a worker ran no kernel"


@both_ways
@pytest.mark.parametrize("name", REFERENCES)
def test_defined_functions(chunks, name, rng):
    x, where = normal(rng, ROWS.shape, mean=1000, std=20), rng.random(ROWS.shape) < 0.7
    where[0], where[1, :13], x[2, :13] = False, False, -1e30
    check_defined(Chunked(chunks), name, x, where=where)


def test_softmax_with_steps_is_that_of_the_whole_array(rng):
    x, dy, scale = normal(rng, (3, *ROWS.shape), "float64")
    steps = {"pre": [("multiply", scale[0])], "post": [("dropout", 0.5, 7)]}
    found = [
        (
            backend.call("softmax", x, **steps),
            *backend.call("softmax_backward", dy, x, **steps, return_operand_grads=True)[1],
        )
        for backend in (Chunked(SPLIT), backends.get("host"))
    ]
    for actual, wanted in zip(*found, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-14)


@both_ways
def test_steps_on_data(chunks, rng):
    check_steps_on_data(Chunked(chunks), ROWS.shape, 1, rng)
