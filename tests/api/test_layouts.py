"""GroupNorm, InstanceNorm, and any axes in any memory layout."""

import itertools

import numpy as np
import pytest

from tests.support.backends import on, on_kernels
from tests.support.bounds import assert_same_bits, check
from tests.support.samples import (
    GEOMETRIES,
    NORMS,
    OPERATIONS,
    ROW_NORMS,
    Case,
    each,
    laid_out,
    normal,
    pairs,
)

pytestmark = pytest.mark.thorough

layouts = pytest.mark.parametrize("layout", ["first", "last", "last_by_strides"])


def image(rng, function, shape, layout, dtype="float32", **slicing):
    """A case and its x, from a channels-first shape."""
    x = normal(rng, shape, dtype, mean=1)
    if layout != "first":
        x = laid_out(x, (0, *range(2, x.ndim), 1))
    if layout == "last":
        x, slicing = np.moveaxis(x, 1, -1), slicing | {"channel_axis": -1}
    return Case(function, x.shape, slicing), x


def memory_order(array):
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return sorted(axes, key=lambda axis: -abs(array.strides[axis]))


def check_keeping_order(backend, case, x, rng, **options):
    y, gradients = case.check(backend, rng, x, **options)
    if backend.name != "generic":
        dx = gradients if case.function == "l2_normalize" else gradients.dx
        assert memory_order(y) == memory_order(dx) == memory_order(x)


@each(OPERATIONS)
def test_every_operation_in_every_dtype(backend, case, dtype, rng):
    check_keeping_order(backend, case, normal(rng, case.shape, dtype, mean=1), rng)


@layouts
@pytest.mark.parametrize("per_group", [1, 3, 10, 80])
def test_group_norm(backend, per_group, layout, rng):
    for pixels in [(), (1,), (37,), (7, 7), (12, 12), (2, 3, 4), (2, 1, 2, 2)]:
        shape = (2, 4 * per_group, *pixels)
        check_keeping_order(backend, *image(rng, "group_norm", shape, layout, num_groups=4), rng)


@layouts
def test_one_group_and_one_sample(backend, layout, rng):
    for batch, groups in [(1, 1), (1, 4), (3, 1)]:
        case, x = image(rng, "group_norm", (batch, 12, 5, 8), layout, num_groups=groups)
        case.check(backend, rng, x)


@layouts
def test_instance_norm_is_group_norm_of_single_channels(backend, layout, rng):
    for shape in [(3, 5), (2, 3, 40), (2, 40, 7, 7), (2, 8, 2, 3, 4)]:
        case, x = image(rng, "instance_norm", shape, layout)
        options = case.options(rng)
        y, _ = case.check(backend, rng, x, **options)
        assert_same_bits(y, backend.call("group_norm", x, shape[1], **options))


def test_channels_in_the_middle(backend, rng):
    case = Case("group_norm", (2, 5, 12, 8), {"num_groups": 3, "channel_axis": 2})
    case.check(backend, rng, normal(rng, case.shape))


@pairs(
    ("geometry", "absent"),
    ["columns", "groups_first", "groups_last"],
    ["weight", "bias"],
    quick=[("groups_first", "weight"), ("groups_last", "bias")],
)
def test_each_parameter_is_optional(backend, geometry, absent, rng):
    case = GEOMETRIES[geometry]
    case.check(backend, rng, normal(rng, case.shape), weight_offset=1, **{absent: None})


@each(GEOMETRIES, "columns", "groups_first", "groups_last")
def test_saved_statistics_cost_no_accuracy(backend, case, rng):
    x, options = normal(rng, case.shape, mean=2000), case.options(rng)
    _, stats = check(backend, case.function, x, **options, return_stats=True)
    check(backend, case.backward, normal(rng, case.shape), x, **options, stats=stats)


@each(GEOMETRIES, "columns", "groups_first", "groups_last")
def test_in_place(backend, case, rng):
    dy, x = normal(rng, (2, *case.shape), mean=3)
    check(backend, case.backward, dy, x, **case.options(rng), out=dy)
    check(backend, case.function, x, **case.options(rng), out=x)


@pytest.mark.parametrize(
    "axis", [axes for n in range(1, 5) for axes in itertools.combinations(range(4), n)], ids=str
)
def test_any_axes(backend, axis, rng):
    case = Case("layer_norm", (3, 4, 5, 8), {"axis": axis[::-1]})
    check_keeping_order(backend, case, normal(rng, case.shape), rng)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_any_memory_order(backend, order, rng):
    x = laid_out(normal(rng, (4, 12, 40)), order)
    for axis in (0, 1, 2, (1, 2)):
        check_keeping_order(backend, Case("rms_norm", x.shape, {"axis": axis}), x, rng)


@pytest.mark.parametrize("function", ROW_NORMS)
def test_heads_of_a_fused_projection(backend, function, rng):
    qkv = normal(rng, (5, 3, 4, 40))
    for index in range(3):
        Case(function, (5, 4, 40)).check(backend, rng, qkv[:, index])


@pytest.mark.parametrize("width", [3, 24, 64, 128])
def test_many_short_slices(backend, width, rng):
    for case in Case("layer_norm", (1001, width)), Case("layer_norm", (width, 1001), {"axis": 0}):
        case.check(backend, rng, normal(rng, case.shape, mean=1))


LONG = {
    "row": Case("layer_norm", (1, 2**19 + 8)),
    "rms_rows": Case("rms_norm", (3, 2**17 + 1)),
    "columns": Case("layer_norm", (2**16 + 3, 8), {"axis": 0}),
    "l2_columns": Case("l2_normalize", (2**14 + 3, 40), {"axis": 0}),
    "groups_first": Case("group_norm", (1, 64, 96, 97), {"num_groups": 32}),
    "one_group": Case("group_norm", (1, 3, 400, 400), {"num_groups": 1}),
    "groups_last": Case("group_norm", (1, 96, 97, 64), {"num_groups": 32, "channel_axis": -1}),
}


@on_kernels
@each(LONG)
def test_few_long_slices(backend, case, rng):
    """x drifts, so the parts of a slice have different means for the merge to reconcile."""
    drift = np.linspace(90, 110, np.prod(case.shape)).reshape(case.shape)
    case.check(backend, rng, normal(rng, case.shape, mean=drift))


@on("host")
@each(LONG)
def test_long_slices_have_the_same_bits_on_any_number_of_threads(backend, case, set_threads, rng):
    dy, x = normal(rng, (2, *case.shape), mean=1)
    options = case.options(rng)
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        y = backend.call(case.function, x, **options)
        results.append((y, backend.call(case.backward, dy, x, **options)))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@on_kernels
@pytest.mark.parametrize(("batch", "side"), [(70, 4), (5, 72)])
@pytest.mark.parametrize("function", ["group_norm", "layer_norm"])
@pytest.mark.parametrize("layout", ["first", "last_by_strides"])
def test_a_sample_has_the_same_bits_in_any_batch(backend, layout, function, batch, side, rng):
    slicing = {"num_groups": 3} if function == "group_norm" else {"axis": 1}
    case, x = image(rng, function, (batch, 12, side, side), layout, **slicing)
    _, dy = image(rng, function, x.shape, layout)
    options = case.options(rng)

    def last_sample(count):
        y = backend.call(function, x[-count:], **options)
        return y[-1], backend.call(case.backward, dy[-count:], x[-count:], **options).dx[-1]

    alone = last_sample(1)
    for count in (2, batch):
        assert_same_bits(last_sample(count), alone)


def random_case(rng):
    function = str(rng.choice(NORMS))
    shape = [int(n) for n in rng.choice([1, 2, 3, 5, 8], rng.integers(2, 5))]
    shape[rng.integers(len(shape))] = int(rng.choice([4, 12, 33, 64, 130]))
    if function in ROW_NORMS:
        axes = rng.permutation(len(shape))[: rng.choice([1, 1, 2, len(shape)])]
        axis = tuple(int(a - rng.choice([0, len(shape)])) for a in axes)
        return Case(function, tuple(shape), {"axis": axis})
    slicing = {"channel_axis": int(rng.choice([1, -1]))}
    if function == "group_norm":
        channels = shape[slicing["channel_axis"]]
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        slicing["num_groups"] = int(rng.choice(divisors))
    return Case(function, tuple(shape), slicing)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 100))]
)
def test_random_calls(backend, seed):
    rng = np.random.default_rng(seed)
    for _ in range({"cuda": 1, "host": 2, "generic": 16}[backend.name]):
        case, dtype = random_case(rng), str(rng.choice(backend.floats))
        x = normal(rng, case.shape, dtype, rng.choice([0, 1, -300]), rng.choice([0.01, 1, 20]))
        options = {"eps": float(rng.choice([0, 1e-5, 0.3]))}
        if case.function != "l2_normalize":
            options |= {name: None for name in ("weight", "bias") if rng.random() < 0.3}
            options["weight_offset"] = float(rng.choice([0, 1]))
        if rng.random() < 0.2:
            options["dtype"] = str(rng.choice(backend.floats))
        check_keeping_order(backend, case, laid_out(x, rng.permutation(x.ndim)), rng, **options)
