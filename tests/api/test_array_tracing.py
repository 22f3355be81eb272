"""Tracing functions of whole NumPy arrays: their lines give what the arrays themselves give."""

import itertools
import math
import operator

import numpy as np
import pytest
from array_api_compat import array_namespace
from hypothesis import given
from hypothesis import strategies as st

from tests.support.traces import WHOLE_NORMS, assert_traced_alike, evaluated, traced
from xnorm import post
from xnorm._graph import shapes
from xnorm._graph.array_spellings import NUMPY

X = np.random.default_rng(0).uniform(0.5, 2, (2, 6, 4)).astype(np.float32)
W = np.linspace(1, 2, 6, dtype=np.float32)


@pytest.mark.parametrize("name", WHOLE_NORMS)
def test_the_norms_of_papers(name, rng):
    f, *sizes = WHOLE_NORMS[name]
    assert_traced_alike(f, NUMPY, *[rng.uniform(0.5, 2, size).astype("f4") for size in sizes])


def _in_place(x, w):
    y = x * 2
    alias = y
    y *= w.astype(np.float64)[:, None]
    return alias


SPELLINGS = [
    lambda x, w: (x.sum(), x.mean(1), x.max((0, -1), keepdims=True), x.min(axis=-1), x.sum(())),
    lambda x, w: (x.var(1), x.std(-1, ddof=1), np.var(x, 0, correction=1), np.std(x)),
    lambda x, w: (np.amax(x, 1), np.amin(x), np.mean(x, 1, np.float64), (x > 1).sum(1)),
    lambda x, w: tuple(np.linalg.norm(x, p, 1) for p in (None, 1, 2, np.inf)),
    lambda x, w: (np.linalg.norm(x, axis=(1, 2), keepdims=True), np.linalg.norm(x)),
    lambda x, w: array_namespace(x).linalg.vector_norm(x, axis=(0, 2), ord=1),
    lambda x, w: (x * w[:, None], x * w[None, ..., None], x * np.expand_dims(w, (0, -1))),
    lambda x, w: (x.T, x.mT * w, x.transpose(2, 0, 1) * w, np.swapaxes(x, 0, 1), np.transpose(x)),
    lambda x, w: np.moveaxis(x, (0, 1), (-1, 0)) + np.permute_dims(x, (1, 2, 0)),
    lambda x, w: x.reshape(2, 3, -1).mean(-1)[..., None] + w.reshape((3, 2)),
    lambda x, w: (x.reshape(-1, 2, 2).sum(1), x.mT.reshape(8, 6) * w, x.ravel(), x.flatten()),
    lambda x, w: (np.squeeze(x.sum(1, keepdims=True)), x[None].squeeze(0)),
    lambda x, w: np.broadcast_to(w[:, None], x.shape).sum((0, 2)) + np.ones_like(x).sum(),
    lambda x, w: (x[..., :2] * x[..., 2:], x[1, ::-2, None] * w[1::2, None, None], x[0, 0, -1]),
    lambda x, w: x / x.shape[-1] + (x * 2).ndim + len(x) + x.size + np.finfo(x.sum().dtype).eps,
    lambda x, w: (x.astype("float64"), x.astype(bool), x * np.float64(2), x * [1, 2, 3, 4], x * X),
    lambda x, w: np.where((x > 1) & ~(x > 1.5), x, 0) + x.clip(1) + x**2 + x**-1 + x**2.0,
    _in_place,
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_a_stand_in_means_what_an_array_does(f):
    assert_traced_alike(f, NUMPY, X, W)


def test_steps_can_be_called():
    trace, results = traced(lambda x, w: post.modulate(w[:, None], 2)(x), NUMPY, X, W)
    np.testing.assert_allclose(*evaluated(trace, results, (X, W)), X * (1 + W[:, None]) + 2, 1e-6)
    assert results[0].dtype == np.float32


@pytest.mark.parametrize("name", sorted(filter(vars(np).__contains__, NUMPY.numpy)))
@pytest.mark.filterwarnings("ignore")
def test_each_dtype_is_numpys_or_is_refused(name):
    function, dtypes = getattr(np, name), ["uint8", "int64", "float16", "float32", "float64"]
    calls = [
        lambda a, b: function(a),
        lambda a, b: function(a, 2),
        lambda a, b: function(a, 2.0),
        lambda a, b: function(a, b),
        lambda a, b: function(a, b.max()),
        lambda a, b: function(a > 0, a, b),
    ]
    for f, *pair in itertools.product(calls, dtypes, dtypes):
        arrays = [np.ones((3, 3), dtype) for dtype in pair]
        try:
            wanted, (found,) = f(*arrays), traced(f, NUMPY, *arrays)[1]
        except (TypeError, ValueError, IndexError, AttributeError):
            continue
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


@given(st.data())
def test_any_chain_of_views_and_reductions_is_followed_or_refused(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6]), min_size=1, max_size=3))
    y = x = np.arange(math.prod(shape), dtype=float).reshape(shape)
    chain, others = [], []
    for _ in range(data.draw(st.integers(1, 5))):
        axis, kind = data.draw(st.integers(0, y.ndim - 1)), data.draw(st.integers(0, 4))
        part = data.draw(st.sampled_from([n for n in (1, 2, 3) if y.shape[axis] % n == 0]))
        cut = (*y.shape[:axis], part, y.shape[axis] // part, *y.shape[axis + 1 :])
        others.append(np.arange(math.prod(y.shape[axis:]), dtype=float).reshape(y.shape[axis:]))
        chain.append(
            [
                lambda v, _, cut=cut: v.reshape(cut),
                lambda v, _, a=axis: v.reshape(*v.shape[:a], math.prod(v.shape[a:])),
                lambda v, _, a=axis: np.moveaxis(v, a, 0),
                lambda v, _, a=axis: v - v.sum(a, keepdims=True),
                operator.mul,
            ][kind]
        )
        y = chain[-1](y, others[-1])

    def f(v, *others):
        for link, other in zip(chain, others, strict=True):
            v = link(v, other)
        return v

    try:
        assert traced(f, NUMPY, x, *others)[1][0].shape == y.shape
        if x.size:
            assert_traced_alike(f, NUMPY, x, *others)
    except TypeError as error:
        assert "cannot cut one axis" in str(error)


def test_labels_say_which_axes_run_together():
    x, w = np.ones((8, 64)), np.ones(64)
    trace, (y,) = traced(lambda x, w: (x * w).reshape(8, 4, -1).sum(-1), NUMPY, x, w)
    found = trace.described()
    (a,), (b, c) = found["array0"].axes
    assert (a.size, b.size, c.size) == (8, 4, 16)
    assert (found["array1"].axes, found[y.name].axes) == (((b, c),), ((a,), (b,)))


def test_numbers_stay_out_of_the_lines():
    def f(x, w):
        return (x * 4321 + 0.875).clip(max=765).std(1, ddof=5) ** 2.5

    trace, _ = traced(f, NUMPY, X, W)
    assert [*trace.numbers.values()] == [4321, 0.875, 765, 5, 2.5]
    assert trace.lines == (
        "multiply array0 number2",
        "add t0 number3",
        "clip t1 -inf number4",
        "std[1] t2 number5",
        "squeeze[1] t3",
        "pow t4 number6",
    )


def test_recording_describes_nothing_and_a_repeat_nothing_new():
    def describes(f):
        before = shapes.describe.cache_info()
        traced(f, NUMPY, X, W)
        after = shapes.describe.cache_info()
        return after.hits - before.hits, after.misses - before.misses

    shapes.describe.cache_clear()
    assert describes(lambda x, w: x.reshape(x.shape[0], -1).var(1)[:, None] * w) == (0, 0)
    assert [describes(lambda x, w, k=k: (x * k).shape) for k in (2, 3)] == [(0, 1), (1, 0)]


def _writes_to_a_view(x, w):
    y = x * 2
    rows = y.reshape(-1)
    y += 1
    return rows


REFUSED = [
    (lambda x, w: x if x.sum() > 0 else w, TypeError, r"cannot branch.*xp\.where"),
    (lambda x, w: math.sqrt(x.sum()), TypeError, "hold no number"),
    (lambda x, w: np.sort(x), TypeError, "cannot fuse sort: .* write it with .* mean"),
    (lambda x, w: w @ x, TypeError, "cannot fuse matmul"),
    (lambda x, w: (x * 2)[0], TypeError, "basic slices of an argument"),
    (lambda x, w: x[x > 0], TypeError, "basic slices"),
    (lambda x, w: x[True], TypeError, "basic slices"),
    (lambda x, w: x[[0, 1]], TypeError, "basic slices"),
    (lambda x, w: x[2], IndexError, "out of range"),
    (lambda x, w: w[:, :], IndexError, "too many indices"),
    (lambda x, w: x * w, ValueError, r"shapes \(2, 6, 4\) and \(6,\) do not broadcast"),
    (lambda x, w: x.reshape(5, -1), ValueError, "cannot reshape"),
    (lambda x, w: x.reshape(2, 4, 6), TypeError, "only split or join axes"),
    (lambda x, w: w * w[:, None], TypeError, "along two axes"),
    (lambda x, w: x.sum(3), ValueError, "axis 3 is out of bounds"),
    (lambda x, w: x.sum((1, -2)), ValueError, "repeated axis"),
    (lambda x, w: x.sum("1"), TypeError, "integer"),
    (lambda x, w: x.squeeze(0), ValueError, "cannot squeeze"),
    (lambda x, w: x.transpose(1, 0), ValueError, "cannot permute"),
    (lambda x, w: x.sum(where=X > 1), TypeError, "sum: .*'where'"),
    (lambda x, w: np.linalg.norm(x, 3, 1), TypeError, "1, 2 or infinity"),
    (lambda x, w: np.linalg.norm(x, 2, (1, 2)), TypeError, "norm of a matrix"),
    (lambda x, w: x * 1j, TypeError, "real number"),
    (lambda x, w: operator.iadd(x, 1), ValueError, "may not write"),
    (_writes_to_a_view, ValueError, "may not write"),
    (lambda x, w: operator.iadd(w * 1, x.mT), ValueError, "does not broadcast to"),
    (lambda x, w: operator.iadd(x.astype(int), 0.5), TypeError, "does not fit"),
]


@pytest.mark.parametrize(("f", "error", "words"), REFUSED)
def test_a_refusal_names_its_cause(f, error, words):
    with pytest.raises(error, match=words):
        traced(f, NUMPY, X, W)[0].described()


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda v: v.mean(-1), "mean looks at other elements"),
        (lambda v: array_namespace(v).sum(v), "sum looks at other elements"),
        (lambda v: v.reshape(-1), "a step has no reshape"),
        (lambda v: v[None], "cannot index"),
        (lambda v: v.dtype, "a step has no dtype"),
        (lambda v: array_namespace(v).linalg, "a step has no linalg"),
    ],
)
def test_a_step_still_sees_one_element(f, words):
    with pytest.raises(TypeError, match=words):
        post.function(f)
