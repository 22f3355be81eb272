"""A fused function with `by` gives what it gives on each group's elements, or an error."""

import numpy as np
import pytest

import xnorm
from tests.support.bounds import assert_same_bits
from xnorm import post

thorough = pytest.mark.thorough
NAN = np.nan
LABELS = {
    "uneven": [3, 1, 3, 3, 7, 1, 3, 3, 1, 3, 3, 3],
    "missing": [3, NAN, 3, 1, NAN, 1, 3],
    "square": [1, 0, 1, 1],
    "single": [2],
}


def mean(x, axis=0):
    return x.__array_namespace__().mean(x, axis=axis, keepdims=True)


def in_halves(x, y):
    halves = x.reshape(x.shape[0], 2, -1)
    return (halves - mean(halves, (0, 2))).reshape(x.shape)


BY_ELEMENT = {
    "centred": lambda x, y: (x - mean(x)) * y,
    "another array": lambda x, y: y - x.mean(0),
    "another's sum": lambda x, y: x / y.sum(0),
    "all axes": lambda x, y: x - x.max(),
    "rows too": lambda x, y: (d := x - x.mean(0)) / (1 + (d * d).mean(1, keepdims=True)),
    "counted": lambda x, y: x - x.sum(0) / np.ones_like(x).sum(0),
    "another length": lambda x, y: x - x.sum(0) / x.shape[1],
    "broadcast": lambda x, y: np.broadcast_to(x.std(0), x.shape),
    "reshaped": in_halves,
    "flattened": lambda x, y: (x - x.mean(0)).ravel().reshape(-1, 4),
    "sliced": lambda x, y: x[:, :2] - y[:, 2:].mean(0) * x[..., 1:3].min(0),
    "built in": lambda x, y: xnorm.rms_norm(xnorm.softmax(x, axis=0) * y),
    "nested": lambda x, y: xnorm.fuse(in_halves)(x * y, y),
}
BY_GROUP = {
    "weighted": lambda x, y: (x * y).sum(0) / y.sum(0),
    "kept": lambda x, y: x.var(0, keepdims=True),
    "all axes": lambda x, y: (x * y).sum(),
    "built in": lambda x, y: xnorm.moments(x * y, axis=0)[1],
    "integers": lambda x, y: (x > 0).sum(0),
}


def drawn(rng, kind):
    labels = np.array(LABELS[kind], float)
    x, y = rng.standard_normal((len(labels), 4)), rng.random((len(labels), 4)) + 1
    return (
        x,
        y,
        xnorm.Groups(labels, axis=0),
        [labels == one for one in np.unique(labels[labels == labels])],
    )


@thorough
@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("name", BY_ELEMENT)
def test_a_value_for_each_element(rng, name, kind):
    (x, y, groups, members), f = drawn(rng, kind), BY_ELEMENT[name]
    wanted = np.full_like(f(x, y), NAN)
    for own in members:
        wanted[own] = f(x[own], y[own])
    found = xnorm.fuse(f)(x, y, by=groups)
    np.testing.assert_allclose(found, wanted, 1e-12, 1e-13, strict=True)


@thorough
@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("name", BY_GROUP)
def test_a_value_for_each_group(rng, name, kind):
    (x, y, groups, members), f = drawn(rng, kind), BY_GROUP[name]
    join = np.concatenate if name == "kept" else np.stack
    wanted = join([f(x[own], y[own]) for own in members])
    np.testing.assert_allclose(xnorm.fuse(f)(x, y, by=groups), wanted, 1e-12, 1e-13, strict=True)


def scaled(x, weight):
    centre = mean(x)
    return (x - centre) * weight / (1 + centre * centre), centre * weight


@pytest.mark.parametrize("kind", ["missing", pytest.param("single", marks=thorough)])
def test_results_buffers_and_gradients_on_each_backend(backend, rng, kind):
    (x, dy, groups, members), f = drawn(rng, kind), xnorm.fuse(scaled)
    weight, dcentre = rng.standard_normal(4), rng.standard_normal((len(members), 4))
    y, centre, dx, dweight = np.full_like(x, NAN), dcentre * 0, x * 0, weight * 0
    for i, own in enumerate(members):
        y[own], centre[i] = scaled(x[own], weight)
        dx[own], part = f.backward((dy[own], dcentre[i : i + 1]), x[own], weight)
        dweight += part

    given = [backend.from_numpy(one) for one in (x, weight)]
    out = tuple(backend.from_numpy(np.zeros_like(one), writable=True) for one in (y, centre))
    assert all(a is b for a, b in zip(f(*given, by=groups, out=out), out, strict=True))
    assert_same_bits(backend.results(f(*given, by=groups)), backend.results(out))
    arriving = backend.from_numpy(dy), backend.from_numpy(dcentre)
    found = backend.results((*out, *f.backward(arriving, *given, by=groups)))
    for one, wanted in zip(found, (y, centre, dx, dweight), strict=True):
        np.testing.assert_allclose(one, wanted, 1e-12, 1e-13, strict=True)


@thorough
@pytest.mark.parametrize(
    ("shape", "axis", "f", "wanted"),
    [
        ((1, 6), 1, lambda x: x.sum(1), (1, 2)),
        ((3, 6, 1), 1, lambda x: x.sum(1), (3, 2, 1)),
        ((1, 3, 6), -1, lambda x: xnorm.l2_norm(x), (1, 3, 2)),
        ((6, 3), 0, lambda x: x.T.sum(1, keepdims=True), (3, 2)),
        ((3, 6), 1, lambda x: x.sum(keepdims=True), (1, 2)),
    ],
)
def test_a_statistic_has_the_groups_in_the_place_of_their_axis(shape, axis, f, wanted):
    assert xnorm.fuse(f)(np.ones(shape), by=xnorm.Groups([1, 2] * 3, axis)).shape == wanted


@thorough
def test_empty_groups(rng):
    x, weight = rng.standard_normal((5, 3)), rng.standard_normal(3)
    gaps, dense = map(xnorm.Groups.from_offsets, ([0, 0, 2, 2, 5, 5], [0, 2, 5]))
    f = xnorm.fuse(lambda x, weight: x * (weight / x.mean(0)))
    assert_same_bits(f.backward(x, x, weight, by=gaps), f.backward(x, x, weight, by=dense))
    found = xnorm.fuse(lambda x: (x.sum(0), x.mean(0), x.max(0), x.min(0)))(x, by=gaps)
    np.testing.assert_array_equal([one[2, 0] for one in found], [0, NAN, -np.inf, np.inf])
    with pytest.raises(TypeError, match="an empty group has no such statistic"):
        xnorm.fuse(lambda x: x.max(0))(x.astype("i1"), by=gaps)


@thorough
@pytest.mark.parametrize(("by", "count"), [([], 0), ([None, None], 0), ([None], 0)])
def test_no_groups(by, count):
    y, centre = xnorm.fuse(scaled)(np.ones((len(by), 3)), np.ones(3), by=by)
    assert (y.shape, centre.shape, np.isnan(y).all()) == ((len(by), 3), (count, 3), True)


@thorough
def test_one_element_lies_along_the_axis_that_is_reduced():
    f = xnorm.fuse(lambda x: x.sum(1))
    found = f(np.full((1, 1), 5.0), by=xnorm.Groups.from_offsets([0, 0, 1]))
    np.testing.assert_array_equal(found, [[0.0, 5.0]], strict=True)


LENGTH = "each group has its own length"
TURN = post.rotate(np.ones(2), np.ones(2))
REFUSED = {
    "shape": (lambda x, y: x.sum(0) / x.shape[0], TypeError, f"(?s){LENGTH}.*x.shape"),
    "len": (lambda x, y: x.sum(0) / len(x), TypeError, LENGTH),
    "size": (lambda x, y: x.sum(0) / (x * y).size, TypeError, LENGTH),
    "another's": (lambda x, y: x.sum(0) / np.sqrt(y.shape[0]), TypeError, LENGTH),
    "a slice's": (lambda x, y: x.sum(0) / len(x[:, 0]), TypeError, LENGTH),
    "branch": (lambda x, y: x.sum(0) if x.shape[0] > 3 else x.max(0), TypeError, LENGTH),
    "correction": (lambda x, y: x.var(0, ddof=x.shape[0] - 1), TypeError, LENGTH),
    "positions": (lambda x, y: x.sum(0) * np.arange(x.shape[0])[:, None], TypeError, LENGTH),
    "constant": (lambda x, y: x.reshape(6, 2, 2).sum(0), ValueError, "a new shape must"),
    "split": (lambda x, y: x.reshape(2, -1, 4).sum(1), ValueError, "may not split"),
    "first": (lambda x, y: x[0] - x.mean(0), ValueError, "take the cut axis whole"),
    "reversed": (lambda x, y: y[::-1] - x.mean(0), ValueError, "take the cut axis whole"),
    "unclear": (lambda x, y: x.sum(0) / y.T.sum(1) * np.ones((6, 1)), ValueError, "never meets"),
    "not reduced": (lambda x, y: x - mean(x, 1), ValueError, "that is reduced, got axis 0"),
    "no reduction": (lambda x, y: x * y, ValueError, "no reduction of x"),
    "inner by": (lambda x, y: xnorm.softmax(x, axis=0, by=[1] * 6), TypeError, "by must be left"),
    "inner fused": (lambda x, y: xnorm.fuse(mean)(x, by=[1] * 6), TypeError, "by must be left"),
    "rotation": (lambda x, y: xnorm.rms_norm(x - mean(x), post=TURN), TypeError, "a rotation"),
    "mask": (lambda x, y: x > x.mean(0), TypeError, "without a label gives NaN"),
    "integers": (lambda x, y: (x - x.mean(0)).astype("i4"), TypeError, "without a label"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_differ_on_a_group_is_refused(name):
    f, kind, message = REFUSED[name]
    with pytest.raises(kind, match=message):
        xnorm.fuse(f)(*np.ones((2, 6, 4)), by=xnorm.Groups([1, 2, None] * 2, axis=0))


def test_by_must_name_one_of_several_reduced_axes_and_span_it():
    with pytest.raises(ValueError, match=r"which of the reduced axes \(0, 1\)"):
        xnorm.fuse(lambda x: mean(x) - mean(x, 1))(np.ones((3, 4)), by=[1, 2, 1])
    for by in ([1, 2], [1]):
        with pytest.raises(ValueError, match="span the 3 elements"):
            xnorm.fuse(mean)(np.ones((3, 4)), by=by)
    with pytest.raises(ValueError, match="by must"):
        xnorm.fuse(mean)(np.ones((1, 4)), by=[1, 2])


def test_a_parameter_named_by_is_the_functions_own():
    assert xnorm.fuse(lambda x, by: x.sum() * by)(np.ones(3), by=2.0) == 6


def test_explain():
    text = xnorm.fuse(scaled).explain(np.ones((6, 4)), np.ones(4), by=[1, 2, 3] * 2)
    assert "1 kernel" in text
    assert "4 slices of 6, cut into 3 groups" in text
    assert "writes 288 bytes" in text
