"""Fused functions in each CUDA strategy, against the same function in float64."""

import re

import numpy as np
import pytest

pytest.importorskip("cupy")
pytest.importorskip("torch")

import torch
from array_api_compat import array_namespace

import xnorm
from benchmarks.functions import FUNCTIONS, softmax
from tests.support import nvrtc, ptx
from tests.support.cuda_tools import (  # noqa: F401
    dry_run,
    empty,
    emulated,
    emulating,
    with_settings,
)
from tests.support.emulator import to_device, to_host, traffic
from tests.support.samples import normal
from tools import instructions, source

# ruff: noqa: F811

pytestmark = pytest.mark.thorough

each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda one: one.name)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(results, expected):
    for result, exact in zip(results, expected, strict=True):
        exact = exact.detach().numpy()
        largest = abs(exact[np.isfinite(exact)]).max()
        np.testing.assert_allclose(result, exact, rtol=0, atol=1e-5 * largest)


def exactly(f, arrays, rng):
    """Return the results, random gradients for them, and the arguments' gradients."""
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    results = as_tuple(f(*tensors))
    dys = [normal(rng, tuple(result.shape)) for result in results]
    return results, dys, torch.autograd.grad(results, tensors, [*map(torch.tensor, dys)])


def check(f, arrays, rng, backward=True):
    """Return the arguments, on the device."""
    fused, given = xnorm.fuse(f), [*map(to_device, arrays)]
    results, dys, gradients = exactly(f, arrays, rng)
    assert_close(map(to_host, as_tuple(fused(*given))), results)
    if backward:
        dy = tuple(map(to_device, dys))
        assert_close(map(to_host, fused.backward(dy if dy[1:] else dy[0], *given)), gradients)
    return given


def strategies(machine):
    return [re.sub(r"^f_|_float\d+$", "", launch.name) for launch in machine.launches]


@each_function
def test_a_function_is_right_and_reads_x_once_each_way(emulated, function, rng):
    with traffic.counting() as (loaded, _):
        x, *_ = check(function.f, function.arguments(rng, batch=5), rng)
    # GRN reduces over space, then over channels, and only then goes back to x.
    assert loaded[x.data.mem.ptr] / x.nbytes == (2 + 3 if function.name == "GRN" else 1 + 1)
    name = function.f.__name__
    assert all(re.match(f"{name}_|xnorm_{name}$", one.name) for one in emulated.launches)
    assert {*emulated.ranges} == {name}


@each_function
def test_a_function_s_ptx_is_right(function, rng):
    with ptx.interpreting(90):
        check(function.f, function.arguments(rng, batch=3), rng)


@pytest.mark.parametrize("name", instructions.GRAPHS)
def test_a_function_has_wide_accesses_and_spills_nothing(name):
    found = instructions.counts(instructions.GRAPHS[name], 90)
    assert found.spill_bytes == 0
    # EvoNorm has an exponential and a true division for each element.
    most = 14 if "EvoNorm" in name else instructions.GPUS["H200"].issues
    assert 1 < found.instructions / found.bytes <= most
    launches = source.launched(instructions.GRAPHS[name], 90)
    large = [kernel for kernel, (blocks,), _ in launches if blocks > 100]
    codes = [nvrtc.compile_kernels(kernel.code, 90)[kernel.name].sass for kernel in large]
    assert all(sass.count("LDG.E.128") >= 4 for sass in codes)
    assert codes[-1].count("STG.E.128") >= 4


def rounds(axis):
    """A value for each slice comes first, and then three rounds that wait for each other."""

    def f(x, temperature, weight):
        xp = array_namespace(x)
        v = x * xp.exp(temperature)
        powers = xp.exp(v - xp.max(v, axis=axis, keepdims=True))
        total = xp.sum(powers, axis=axis, keepdims=True)
        v = powers / total * weight
        return v / xp.std(v, axis=axis, keepdims=True), powers, total

    return f


# The shape, the axis, changes to the settings, and the forward call's kernels.
STRATEGIES = {
    "rows": ((9, 301), 1, {}, "rows"),
    "columns": ((70, 12), 0, {}, "columns"),
    "cluster": ((2, 40000), 1, {}, "cluster_rows"),
    "split": (
        (2100, 8), 0, {},
        "split_columns_round1 split_columns_round2 split_columns_round3 split_columns_apply",
    ),
    "merged_apart": (
        (2100, 8), 0, {"block_summaries": 0, "warp_summaries": 0},
        "merge_round0 split_columns_round1 merge_round1 split_columns_round2 merge_round2"
        " split_columns_round3 merge_round3 split_columns_apply",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", STRATEGIES)
def test_several_rounds_and_results(emulated, name, rng, monkeypatch):
    shape, axis, changes, kernels = STRATEGIES[name]
    with_settings(monkeypatch, **changes)
    of_slices, along = (
        [n if (i == axis) == own else 1 for i, n in enumerate(shape)] for own in (0, 1)
    )
    arrays = normal(rng, shape), normal(rng, of_slices) / 4, normal(rng, along)
    check(rounds(axis), arrays, rng, backward=name in ("rows", "columns"))
    assert strategies(emulated)[: len(kernels.split())] == kernels.split()


@pytest.mark.parametrize("architecture", [None, 100], ids=["emulated", "sm_100"])
@pytest.mark.parametrize("width", [300, 300_000], ids=["resident", "split"])
def test_a_nan_reaches_a_maximum_and_far_values_take_a_second_try(width, architecture, rng):
    x = normal(rng, (4, width))
    x[0, -1], x[1, : width // 2], x[2] = np.nan, -np.inf, x[2] - 500
    x[3, width // 2 :] += 500
    with ptx.interpreting(architecture) if architecture else emulating():
        y = to_host(xnorm.fuse(softmax)(to_device(x)))
    assert np.isnan(y[0]).all()
    np.testing.assert_allclose(y[1:], softmax(x[1:].astype(float)), rtol=1e-5, atol=1e-30)


def test_more_totals_than_share_the_memory_at_once(emulated, rng):
    def f(x):
        xp = array_namespace(x)
        return (
            *(xp.sum(x**power, axis=0) for power in (1, 2, 3)),
            xp.min(x, axis=0),
            xp.var(x, axis=0),
        )

    check(f, [normal(rng, (300, 8))], rng, backward=False)
    assert strategies(emulated) == ["columns"]


def test_a_kernel_that_has_no_x(emulated, rng):
    """The gradient of a sum reads only dy, which has one value for each row."""
    check(lambda x: array_namespace(x).sum(x, axis=1), [normal(rng, (5, 40))], rng)


@pytest.mark.parametrize("architecture", [None, 90], ids=["emulated", "sm_90"])
def test_a_value_is_rounded_where_the_function_says(architecture, rng):
    def f(x):
        xp = array_namespace(x)
        narrow = xp.astype(xp.astype(x, xp.float16), xp.float32)
        return narrow, x - narrow

    x = normal(rng, 300)
    with ptx.interpreting(architecture) if architecture else emulating() as machine:
        results = [*map(to_host, xnorm.fuse(f)(to_device(x)))]
        assert [launch.name for launch in machine.launches] == ["xnorm_f"]
    np.testing.assert_array_equal(results, f(x))


def test_pieces_leave_summaries_and_take_those_of_whole_slices(emulated, rng, monkeypatch):
    da = pytest.importorskip("dask.array")
    tasks = pytest.importorskip("xnorm._distributed.dask.tasks")
    kernel = tasks.graph_kernel

    def on_device(like, piece, arrays, *others):
        moved = {name: to_device(np.asarray(array)) for name, array in arrays.items()}
        return [*map(to_host, kernel(like, piece, moved, *others))]

    monkeypatch.setattr(tasks, "graph_kernel", on_device)
    f, arrays = rounds(1), (normal(rng, (3, 80)), normal(rng, (3, 1)) / 4, normal(rng, (1, 80)))
    lazy = xnorm.fuse(f)(da.from_array(arrays[0], (3, 40)), *arrays[1:])
    assert_close(da.compute(*lazy, scheduler="synchronous"), exactly(f, arrays, rng)[0])
    assert "split_rows_apply" in strategies(emulated)


def test_the_sine_of_a_statistic_that_is_settled_in_float64(emulated, rng, monkeypatch):
    def f(x):
        xp = array_namespace(x)
        top = xp.max(x, axis=0, keepdims=True)
        return x * xp.sin(top), xp.cos(top)

    with_settings(monkeypatch, block_summaries=0, warp_summaries=0)
    check(f, [normal(rng, (2100, 8))], rng, backward=False)
    assert "merge_round1" in strategies(emulated)


def test_a_function_may_be_named_like_a_type_of_the_source(emulated, rng):
    def real(x):
        return x * x + 1

    check(real, [normal(rng, 300)], rng, backward=False)
    assert [launch.name for launch in emulated.launches] == ["xnorm_real"]


def test_rounds_that_would_take_minutes_to_compile_together_are_split(dry_run):
    def f(x):
        for step in range(32):
            x = x / array_namespace(x).std(x, axis=1, keepdims=True) + step
        return x

    xnorm.fuse(f)(empty((64, 4096)))
    later = [f"split_rows_round{number}" for number in range(1, 17)]
    assert strategies(dry_run) == ["rows", *later, "split_rows_apply"]
