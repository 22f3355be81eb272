"""A fused function as a Python object: its arguments, what it reads outside, and its errors."""

import collections
import copy
import functools
import inspect
import math
import pickle
import re
import time
import weakref

import numpy as np
import pytest
from array_api_compat import array_namespace

import xnorm
from tests.support.bounds import assert_same_bits
from tests.support.traces import WHOLE_NORMS
from xnorm._api.fusion import lowering

X, W = np.arange(1.0, 7).reshape(2, 3), np.array([1.0, 2, 4])
thorough = pytest.mark.thorough


@xnorm.fuse
def shares(x, w=1.0, *, axis=-1):
    """Each element's share of its slice."""
    return w * x / x.sum(axis, keepdims=True)


plain_shares = shares.__wrapped__


class Layer:
    def __init__(self, w):
        self.w = w

    @xnorm.fuse
    def forward(self, x):
        return plain_shares(x, self.w)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-15, strict=True)


def test_it_has_the_functions_signature_name_and_docstring():
    assert str(inspect.signature(shares)) == "(x, w=1.0, *, axis=-1)"
    assert (shares.__name__, shares.__doc__) == ("shares", "Each element's share of its slice.")
    assert_close(shares(w=W, x=X), plain_shares(X, W))


def test_a_method_is_bound_and_reads_its_attributes_anew():
    layer = Layer(W.copy())
    for _ in range(2):
        layer.w += 1
        assert_close(layer.forward(X), plain_shares(X, layer.w))
    assert_close(layer.forward.backward(X, X)[0], shares.backward(X, X, layer.w)[0])
    assert str(inspect.signature(layer.forward)) == "(x)"


def test_pickles_and_copies():
    assert pickle.loads(pickle.dumps(shares)) is shares
    assert_close(pickle.loads(pickle.dumps(Layer(W).forward))(X), plain_shares(X, W))
    partial = xnorm.fuse(functools.partial(shares, w=W))
    for twin in (pickle.loads(pickle.dumps(partial)), copy.deepcopy(partial)):
        assert_close(twin(X), plain_shares(X, W))


def test_a_new_number_is_seen_and_lowers_nothing():
    scale = [2.0]
    f = xnorm.fuse(lambda x: shares(x, scale[0]))
    f(X)
    misses = lowering.program.cache_info().misses
    for scale[0] in (3.0, 0.0, 1.0):
        assert_close(f(X), plain_shares(X, scale[0]))
    assert lowering.program.cache_info().misses == misses
    assert "1 kernel" in f.explain(X)


def test_an_array_is_read_as_it_was_at_each_use():
    def f(x):
        factor = np.ones(3)
        y = x * factor
        factor += 1
        y = y * factor
        factor[0] = 9
        return y

    assert_close(xnorm.fuse(f)(X), f(X))


def test_an_argument_that_changes_by_another_name_is_refused():
    state = {"x": X.copy()}

    def f(x):
        y = x * 2
        state["x"] += 1
        return y

    assert_close(xnorm.fuse(f)(X), X * 2)
    with pytest.raises(ValueError, match="may not change an array"):
        xnorm.fuse(f)(state["x"][0])


def test_no_array_is_kept():

    x, w = X.copy(), W.copy()
    Layer(w).forward(x)
    shares(x, w, by=[0, 0, 1])
    alive = weakref.ref(x), weakref.ref(w)
    del x, w
    assert [one() is None for one in alive] == [True, True]


def test_an_array_that_is_passed_twice_has_two_gradients():
    dx, dw = shares.backward(X, X, X)
    assert_same_bits((dx, dw), shares.backward(X, X, X.copy()))
    assert_close(dw, X * plain_shares(X))


def test_gradients_that_are_not_wanted():
    dx, dw = shares.backward(X, X, W)
    assert_same_bits(shares.backward(X, X, W, wanted="w"), (None, dw))
    assert_same_bits(shares.backward(X, X, W, wanted=[0]), (dx, None))
    assert shares.backward(X, X, W, wanted=()) == (None, None)
    with pytest.raises(ValueError, match=r"wanted must hold names or positions.* got 'v'"):
        shares.backward(X, X, W, wanted="v")


@thorough
def test_a_numpy_scalar_has_a_gradient_and_an_unused_array_has_zeros():
    assert_close(shares.backward(X, X, np.float64(2))[1], (X * plain_shares(X)).sum())
    f = xnorm.fuse(lambda x, w, n: (x * 2, w * n))
    assert_same_bits(f.backward((X, None), X, W, np.arange(3)), (2 * X, 0 * W, None))
    assert_same_bits(f.backward((None, None), X, W, 2), (0 * X, 0 * W, None))


@thorough
def test_lists_memmaps_and_either_byte_order(tmp_path):
    mapped, out = (np.memmap(tmp_path / name, "f8", "w+", shape=X.shape) for name in "ab")
    mapped[...], wanted = X, shares(X, W)
    for x in (X.tolist(), mapped, X.astype(">f8"), np.asfortranarray(X)):
        assert_close(shares(x, W), wanted)
        assert_close(shares.backward(x, x, W)[0], shares.backward(X, X, W)[0])
    assert_close(shares(X, W.tolist()), wanted)
    assert shares(X, W, out=out) is out
    assert_close(np.asarray(out), wanted)


@thorough
def test_a_named_tuple_a_parameter_named_out_and_arrays_made_inside():
    pair = collections.namedtuple("pair", "y total")

    def f(x, out):
        xp = array_namespace(x)
        return pair(xp.where(xp.arange(x.shape[1]) < 2, xp.asarray(x), 0) * out, x.sum())

    found = xnorm.fuse(f)(X, out=W)
    assert_close(found.y, f(X, W).y)
    assert found.total == 21


@thorough
def test_labelled_arguments_are_matched():
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    table, w = pd.DataFrame(X, ["p", "q"], ["a", "b", "c"]), pd.Series(W, ["a", "b", "c"])[::-1]
    wanted = pd.DataFrame(plain_shares(X, W), table.index, table.columns)
    pd.testing.assert_frame_equal(shares(table, w), wanted)
    dx, dw = shares.backward(table.iloc[::-1], table, w)
    assert_close(dx.loc[["p", "q"]].to_numpy(), shares.backward(X, X, W)[0])
    pd.testing.assert_series_equal(dw, (table * plain_shares(X)).sum()[::-1])
    out = (table * 0).iloc[:, ::-1]
    assert shares(table, w, out=out) is out
    pd.testing.assert_frame_equal(out, wanted.iloc[:, ::-1])

    cube = xr.DataArray(X, {"time": [5, 6], "place": ["a", "b", "c"]})
    f = xnorm.fuse(lambda x, start: ((x - start).mean(0), x.max(1, keepdims=True), x.T))
    mean, top, turned = f(cube, cube.sel(place="a", drop=True)[::-1])
    xr.testing.assert_allclose(mean, (cube - cube.sel(place="a", drop=True)).mean("time"))
    xr.testing.assert_equal(top.squeeze("place"), cube.max("place"))
    xr.testing.assert_equal(turned, cube.T)
    with pytest.raises(TypeError, match=r"or an argument, got pandas\.Series"):
        xnorm.fuse(lambda x: x * w)(table)


def test_explain_counts_kernels_and_bytes():
    f, *shapes = WHOLE_NORMS["BiasNorm"]
    assert xnorm.fuse(f).explain(*[np.empty(s, "f") for s in shapes]).splitlines() == [
        "bias_norm: 1 kernel, in float32",
        "kernel 1: 1 round over 3 slices of 5",
        "  reads 84 bytes: x (60), bias (20), log_scale (4)",
        "  writes 60 bytes: out (60)",
    ]


@pytest.mark.parametrize("name", sorted({*WHOLE_NORMS} - {"GRN"}))
def test_one_set_of_axes_makes_one_kernel(name):
    f, *shapes = WHOLE_NORMS[name]
    assert ": 1 kernel," in xnorm.fuse(f).explain(*map(np.empty, shapes))


@pytest.mark.parametrize(("name", "safe"), [("<lambda>", "lambda"), ('9 ü"); x', "fused9_x")])
def test_a_name_is_made_safe(name, safe):
    def f(x):
        return plain_shares(x, W)

    f.__name__ = name
    assert xnorm.fuse(f).explain(X).startswith(f"{safe}: ")


REFUSED = [
    (lambda x: x @ x.T, TypeError, "cannot fuse matmul"),
    (lambda x: np.sort(x), TypeError, "cannot fuse sort: compute it outside"),
    (lambda x: x.cumsum(0), TypeError, "cannot fuse cumsum"),
    (lambda x: array_namespace(x).argmax(x), TypeError, "cannot fuse argmax"),
    (lambda x: x if x.sum() > 0 else -x, TypeError, "cannot branch.*write xp.where"),
    (lambda x: x / math.sqrt(x.sum()), TypeError, "hold no number"),
    (lambda x: x[x > 0], TypeError, "can index only"),
    (lambda x: (x * 2)[0], TypeError, "slices of an argument"),
    (lambda x: np.add(x, 1, out=x), ValueError, "may not write"),
    (lambda x: xnorm.rms_norm(x, out=x), ValueError, "may not write"),
    (lambda x: x * 1j, TypeError, "real number"),
    (lambda x: x.astype("complex64"), TypeError, "cannot compute in complex64"),
    (lambda x: x[None] + x[:, None], TypeError, "add: .* two axes"),
    (lambda x: x - x.sum(1), ValueError, r"subtract: the shapes \(2, 3\) and \(2,\)"),
    (lambda x: x.mean(2), ValueError, "mean: .*axis 2 is out of bounds"),
    (lambda x: x * np.ma.ones(3), TypeError, "no mask"),
]


@pytest.mark.parametrize(("f", "kind", "message"), REFUSED, ids=range(len(REFUSED)))
def test_an_error_names_the_operation_and_quotes_the_line(f, kind, message):
    with pytest.raises(kind, match=f"^lambda: .*{message}") as caught:
        xnorm.fuse(f)(X)
    assert f"line {f.__code__.co_firstlineno} of test_fuse_calls.py: (lambda" in str(caught.value)


def test_a_misfit_is_blamed_on_its_own_line():
    def f(x):
        y = x - x.mean(1)
        return y / y.shape[0]

    with pytest.raises(ValueError, match=re.escape("y = x - x.mean(1)")):
        xnorm.fuse(f)(X)


def test_the_functions_own_errors_pass_unchanged():
    error = ValueError("mine")

    def f(x):
        raise error

    with pytest.raises(ValueError, match=r"^mine$") as caught:
        xnorm.fuse(f)(X)
    assert caught.value is error
    with pytest.raises(TypeError, match="missing 1 required"):
        xnorm.fuse(lambda x, w: x)(X)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: xnorm.fuse(3), TypeError, "must be a function"),
        (lambda: xnorm.fuse(lambda x: [x])(X), TypeError, "must return an array.*got list"),
        (lambda: xnorm.fuse(lambda x: (x, None))(X), TypeError, "must return an array"),
        (lambda: shares(X, out=np.empty(3)), ValueError, r"out must have the result's shape"),
        (lambda: shares(X, out=X.astype("f")), TypeError, "the result's dtype float64"),
        (lambda: shares(X, out=np.broadcast_to(X, X.shape)), ValueError, "out must be writable"),
        (lambda: shares(X, out=[0]), TypeError, "out must be an array of numpy"),
        (lambda: shares(np.ma.array(X)), TypeError, "x must be a dense array"),
        (lambda: shares(X.view(np.matrix)), TypeError, "got numpy.matrix"),
        (lambda: shares(X + 1j), TypeError, "complex128"),
        (lambda: shares.backward(W, X), ValueError, "dy must have the result's shape"),
        (lambda: shares.backward(X * 1j, X), TypeError, "dy must hold real numbers"),
        (lambda: xnorm.fuse(lambda x: (x, x)).backward(X, X), TypeError, "a tuple of 2"),
    ],
)
def test_bad_arguments_are_refused(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: functools.reduce(lambda v, _: v * x, range(10**9), x), "256 operations"),
        (lambda x: functools.reduce(lambda v, _: v - v.mean(), range(33), x), "32 reductions"),
        (lambda x: sum([x * np.ones(3) for _ in range(32)]), "32 arrays"),
        (lambda x: functools.reduce(lambda v, _: v * 2, range(129), x), "128 numbers"),
    ],
)
def test_limits_are_refused_quickly(f, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"at most {message}"):
        xnorm.fuse(f)(X)
    assert time.process_time() - start < 1
