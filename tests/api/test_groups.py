"""The built-in functions with `by`, against the reference on each group's elements."""

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.defined import REFERENCES, check_defined
from tests.support.groups import each_group, uneven_labels
from tests.support.samples import laid_out, normal
from tests.support.statistics import check_statistics
from xnorm import post
from xnorm._host.kernel import segments
from xnorm._host.llvm import cache

thorough = pytest.mark.thorough

GEOMETRIES = {
    "vector": ((67,), 0, 0),
    "columns": ((67, 19), 0, 0),
    "rows": ((3, 67), 1, -1),
    "with_columns": ((67, 19), 0, (0, 1)),
    "middle": ((2, 67, 5), 1, 1),
    "behind_another": ((3, 1, 67), 2, (0, 2)),
    "one_element": ((1, 5), 0, 0),
}
"""x's shape, the axis that is cut, and those that are reduced."""
geometries = pytest.mark.parametrize(
    "geometry",
    [pytest.param(n, marks=[thorough] * (n != "columns")) for n in GEOMETRIES],
)
with_gaps = pytest.mark.parametrize("missing", [False, pytest.param(True, marks=thorough)])


def drawn(backend, rng, geometry, missing=False, dtype="float32", mean=0.0):
    shape, cut, axis = GEOMETRIES[geometry]
    labels = uneven_labels(rng, shape[cut], 4, missing and shape[cut] > 1)
    return each_group(backend, normal(rng, shape, dtype, mean), labels, cut), axis


@geometries
@with_gaps
def test_z_scores_and_moments_at_a_large_mean(backend, rng, geometry, missing):
    groups, axis = drawn(backend, rng, geometry, missing, mean=1e5)
    for group in groups:
        check_statistics(group, group.x, axis, correction=1)


@thorough
@pytest.mark.parametrize("geometry", ["vector", "columns", "with_columns"])
@pytest.mark.parametrize("function", ["layer_norm", "rms_norm", "l2_normalize"])
def test_norms_with_statistics_and_gradients(backend, rng, geometry, function):
    groups, axis = drawn(backend, rng, geometry, missing=True)
    for group in groups:
        x, options = group.x, {"axis": axis}
        if function != "l2_normalize":
            shape = (1, *x.shape[1:])
            options |= {"weight": normal(rng, shape), "bias": normal(rng, shape)}
        returned = {"return_norm" if function == "l2_normalize" else "return_stats": True}
        check(group, function, x, **options, **returned)
        check(group, f"{function}_backward", normal(rng, x.shape), x, **options)


@thorough
@pytest.mark.parametrize("geometry", ["vector", "columns"])
@pytest.mark.parametrize("function", REFERENCES)
def test_defined_functions(backend, rng, geometry, function):
    groups, axis = drawn(backend, rng, geometry, missing=True)
    for group in groups:
        check_defined(group, function, group.x, axis=axis)


@thorough
def test_every_float(backend, rng, dtype):
    for group in drawn(backend, rng, "columns", dtype=dtype)[0]:
        check(group, "layer_norm", group.x, axis=0)


@thorough
def test_masks_steps_and_a_residual(backend, rng):
    for group in drawn(backend, rng, "columns")[0]:
        x, dy = group.x, normal(rng, group.x.shape)
        options = {"axis": 0, "where": rng.random(x.shape) < 0.7, "post": [("silu",)]}
        check(group, "layer_norm", x, **options)
        check(group, "layer_norm_backward", dy, x, dresidual=dy + 1, **options)


@thorough
def test_skipped_nans(backend, rng):
    x = np.where(rng.random((67, 5)) < 0.3, np.float32("nan"), normal(rng, (67, 5)))
    for group in each_group(backend, x, uneven_labels(rng, 67), 0):
        check_statistics(group, group.x, 0, skip_nan=True)


@thorough
@backends.on_kernels
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("shape", "cut", "axis", "order"),
    [
        ((150_001,), 0, 0, (0,)),
        ((9001, 19), 0, 0, (0, 1)),
        ((70_001, 2), 0, 0, (1, 0)),
        ((9001, 19), 0, (0, 1), (0, 1)),
    ],
    ids=["vector", "columns", "by_column", "with_columns"],
)
def test_a_long_group_beside_tiny_ones(backend, rng, shape, cut, axis, order, is_sorted):
    labels = np.where(rng.random(shape[cut]) < 0.97, 1, rng.integers(0, 900, shape[cut]))
    labels[:3] = 0, 2, 2
    x = laid_out(normal(rng, shape, mean=100), order)
    for group in each_group(backend, x, np.sort(labels) if is_sorted else labels, cut, 3):
        check(group, "layer_norm", group.x, axis=axis)
        check(group, "layer_norm_backward", normal(rng, group.x.shape), group.x, axis=axis)


@thorough
@pytest.mark.parametrize("shape", [(700_001,), (40_001, 19)])
def test_the_bits_do_not_depend_on_the_threads(rng, set_threads, shape):
    x, dy, weight = normal(rng, shape), normal(rng, shape), normal(rng, (1, *shape[1:]))
    by, found = xnorm.Groups(uneven_labels(rng, shape[0], 12)), []
    for threads in (1, 2, 5):
        set_threads(threads)
        y = xnorm.layer_norm(x, weight, axis=0, by=by)
        found.append((y, xnorm.layer_norm_backward(dy, x, weight, axis=0, by=by)))
    assert_same_bits(tuple(found[1:]), (found[0], found[0]))


@thorough
@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_pandas(seed):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(seed)
    x = rng.normal(10.0 ** (seed % 3 * 3), 1, (rng.integers(50, 2000), 6))
    x[rng.random(x.shape) < 0.1] = np.nan
    names = np.array([None, *[f"k{i}" for i in range(rng.integers(2, 200))]])
    key = pd.Series(rng.choice(names, len(x)))
    grouped = (frame := pd.DataFrame(x)).groupby(key)
    options = {"axis": 0, "by": key, "correction": 1, "skip_nan": True}
    z = (frame - grouped.transform("mean")) / grouped.transform("std")
    np.testing.assert_allclose(xnorm.standardize(x, **options), z, rtol=1e-6, atol=1e-6)
    mean, var = xnorm.moments(x, **options)
    np.testing.assert_allclose(mean, grouped.mean(), rtol=1e-12)
    np.testing.assert_allclose(var, grouped.var(), rtol=1e-6, atol=1e-9)
    assert xnorm.Groups(key).labels.tolist() == grouped.mean().index.tolist()


def test_an_element_without_a_label_gives_nan_and_passes_no_gradient(backend):
    x, by = np.array([[1.0], [np.inf], [3.0]]), ["a", None, "a"]
    y = backend.call("layer_norm", x, axis=0, by=by, eps=0.0)
    np.testing.assert_array_equal(y[:, 0], [-1, np.nan, 1])
    dy, one = np.array([[1.0], [np.nan], [2.0]]), np.ones((1, 1))
    dx, dweight, dbias = backend.call(
        "layer_norm_backward", dy, x, one, one, axis=0, by=by, eps=0.0
    )
    np.testing.assert_allclose([*dx[:, 0], *dweight[0], *dbias[0]], [0, 0, 0, 1, 3], atol=1e-14)


@thorough
@pytest.mark.parametrize(
    ("function", "options"),
    [("moments", {}), ("l2_norm", {}), ("logsumexp", {}), ("layer_norm", {"return_stats": True})],
)
def test_an_empty_group_has_the_statistics_of_an_empty_slice(backend, rng, function, options):
    x, by = normal(rng, (5, 3)), xnorm.Groups.from_offsets([0, 0, 5, 5])
    options = options or {"keepdims": True}
    found = backend.call(function, x, axis=0, by=by, **options)
    wanted = backend.call(function, x[:0], axis=0, **options)
    if function == "layer_norm":
        found, wanted = found[1], wanted[1]
    for place in (0, 2):
        assert_same_bits(backends.mapped(lambda a, i=place: a[i : i + 1], found), wanted)


@thorough
@pytest.mark.parametrize(
    ("shape", "by", "count"),
    [
        ((0, 3), [], 0),
        ((0, 3), xnorm.Groups.from_offsets([0]), 0),
        ((0, 3), xnorm.Groups.from_offsets([0, 0, 0]), 2),
        ((2, 3), [None, None], 0),
        ((1, 3), [None], 0),
        ((2, 0), [4, 5], 2),
    ],
)
def test_no_elements_or_no_groups(backend, shape, by, count):
    x, nans = np.ones(shape), np.full(shape, np.nan)
    np.testing.assert_array_equal(backend.call("softmax", x, axis=0, by=by), nans, strict=True)
    mean, _ = backend.call("moments", x, axis=0, by=by)
    np.testing.assert_array_equal(mean, np.full((count, shape[1]), np.nan), strict=True)
    found = backend.call("layer_norm_backward", x, x, np.ones((1, shape[1])), axis=0, by=by)
    np.testing.assert_array_equal(found.dx, np.zeros(shape), strict=True)
    np.testing.assert_array_equal(found.dweight, np.zeros((1, shape[1])), strict=True)


@thorough
def test_weights_and_pre_count_by_group(backend, rng):
    x, labels = rng.random((40, 3)) + 1, uneven_labels(rng, 40, 3)
    weights = rng.integers(0, 4, 40).astype(float)
    mean, var = backend.call("moments", x, axis=0, by=labels, weights=weights, pre=np.log)
    for place, label in enumerate(np.unique(labels)):
        own = np.log(x[labels == label]).repeat(weights[labels == label].astype(int), 0)
        np.testing.assert_allclose((mean[place], var[place]), (own.mean(0), own.var(0)), 1e-12)


@thorough
@pytest.mark.parametrize("shape", [(90,), (90, 7)])
def test_dropout_drops_the_elements_that_it_would_without_groups(backend, rng, shape):
    x, step = normal(rng, shape), post.dropout(0.5, seed=7)
    options = {"axis": 0, "by": uneven_labels(rng, 90)}
    kept = backend.call("elementwise", np.ones_like(x), step)
    y = backend.call("softmax", x, post=step, **options)
    np.testing.assert_allclose(y, backend.call("softmax", x, **options) * kept, rtol=1e-6)
    dx = backend.call("softmax_backward", x, x, post=step, **options)
    wanted = backend.call("softmax_backward", x * kept, x, **options)
    np.testing.assert_allclose(dx, wanted, atol=1e-6)


@thorough
def test_operands_along_the_cut_axis_and_their_gradients(rng):
    x, dy, gate = (rng.standard_normal(shape) for shape in [(30, 4), (30, 4), (30, 1)])
    options = {"axis": 0, "by": uneven_labels(rng, 30)}
    _, (dgate,) = xnorm.softmax_backward(
        dy, x, post=post.multiply(gate), return_operand_grads=True, **options
    )
    np.testing.assert_allclose(dgate, (dy * xnorm.softmax(x, **options)).sum(1, keepdims=True))


@thorough
@pytest.mark.parametrize("by", [[2, 1, 2, 1, 2], [2, 1, None, 1, 2]], ids=["whole", "missing"])
def test_buffers_and_statistics_have_a_value_for_each_group(backend, rng, by):
    x, options = normal(rng, (5, 3)), {"axis": 0, "by": by}
    y, stats = backend.call("layer_norm", x, return_stats=True, **options)
    assert stats.mean.shape == (2, 3)
    out, buffers = x.copy(), xnorm.Stats(*np.zeros((3, 2, 3), np.float32))
    assert backend.call("layer_norm", out, out=out, stats_out=buffers, **options) is out
    assert_same_bits((out, buffers), (y, stats))
    given = backend.call("layer_norm", x, mean=stats.mean, var=stats.var, **options)
    np.testing.assert_allclose(given, y, atol=1e-5)
    dx = backend.call("layer_norm_backward", x, x, **options)
    assert_same_bits(backend.call("layer_norm_backward", x, x, stats=stats, **options), dx)
    total = np.zeros((2, 3), np.float32)
    assert backend.call("logsumexp", x, out=total, **options) is total
    assert_same_bits(total, backend.call("logsumexp", x, **options))


@thorough
def test_a_quantized_result(backend, rng):
    for group in each_group(backend, normal(rng, (30, 4)), uneven_labels(rng, 30, 2), 0):
        check(group, "rms_norm", group.x, axis=0, post=[("multiply", 30.0)], dtype="int8")


@thorough
def test_any_view_and_a_list_give_the_same(rng):
    x, options = rng.standard_normal((30, 4)), {"axis": 0, "by": uneven_labels(rng, 30)}
    wanted = xnorm.standardize(x, **options)
    for other in (x.tolist(), x.astype(">f8"), x[::-1].copy()[::-1], x.repeat(2, 1)[:, ::2]):
        np.testing.assert_allclose(xnorm.standardize(other, **options), wanted, atol=1e-13)


def test_new_numbers_of_rows_and_groups_compile_nothing(rng, monkeypatch):
    kernels, load = set(), cache.load
    monkeypatch.setattr(cache, "load", lambda *a, **k: kernels.add(a) or load(*a, **k))
    for rows, count in [(50, 5), (51, 6), (700, 2), (9000, 3000)]:
        xnorm.standardize(normal(rng, (rows, 19)), axis=0, by=rng.integers(0, count, rows))
    assert sum(kernel[0] is segments.generate for kernel in kernels) == 1


ONES, BY = np.ones((4, 16), np.float32), [1, 2, 1, 2]
TURN = post.rotate(np.ones(8), np.ones(8))
REFUSED = {
    "span the 4 elements": (ValueError, {"by": [1, 2, 3]}),
    "offsets for 5": (ValueError, {"by": xnorm.Groups.from_offsets([0, 5])}),
    "offsets for 3": (ValueError, {"by": xnorm.Groups.from_offsets([0, 3])}),
    "which of the reduced axes": (ValueError, {"axis": (0, 1)}),
    "that is reduced, got axis 1": (ValueError, {"by": xnorm.Groups(BY, axis=1)}),
    "that is reduced, got axis 7": (ValueError, {"by": xnorm.Groups(BY, axis=7)}),
    "x has no labels": (TypeError, {"by": xnorm.Groups(BY, axis="time")}),
    "by must have an order": (TypeError, {"by": [1, "a", 1, "a"]}),
    "each of the 2 groups": (ValueError, {"mean": ONES[:1], "var": ONES[:1]}),
    "dynamic_scale": (
        TypeError,
        {"axis": 1, "by": BY * 4, "dynamic_scale": True, "dtype": "int8", "out": None},
    ),
    "post.rotate": (TypeError, {"axis": 1, "by": BY * 4, "post": TURN}),
    "without a label gives NaN": (TypeError, {"by": [1, 1, 1, None], "dtype": "int8", "out": None}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused_is_named_and_nothing_is_written(message):
    (kind, options), out = REFUSED[message], np.full_like(ONES, 7)
    with pytest.raises(kind, match=f"layer_norm: .*{message}"):
        xnorm.layer_norm(ONES, **{"axis": 0, "by": BY, "out": out} | options)
    assert (out == 7).all()


def test_gradients_are_not_accumulated():
    options = {"axis": 0, "by": BY, "grads_out": (ONES[:1].copy(), None), "accumulate": True}
    with pytest.raises(TypeError, match="by cannot go with accumulate"):
        xnorm.rms_norm_backward(ONES, ONES, ONES[:1], **options)


@thorough
@backends.on_kernels
@pytest.mark.parametrize("small", backends.FLOAT8)
def test_float8_holds_the_nan_of_an_element_without_a_label(backend, small):
    y = backend.call("rms_norm", ONES, axis=0, by=[1, None, 1, 2], out=np.empty_like(ONES, small))
    np.testing.assert_array_equal(y[:, 0].astype(float), [1, np.nan, 1, 1])
