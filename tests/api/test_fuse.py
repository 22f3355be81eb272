"""What fused functions compute, on every backend."""

import numpy as np
import pytest
from array_api_compat import array_namespace

import xnorm
from tests.support import backends, libraries
from tests.support.backends import on, on_kernels
from tests.support.bounds import assert_same_bits
from tests.support.fused import as_tuple, check_gradients, check_values, moved, widened
from tests.support.samples import normal
from tests.support.traces import WHOLE_NORMS
from xnorm import post

thorough = pytest.mark.thorough


def arguments_of(name, rng, dtype):
    f, *shapes = WHOLE_NORMS[name]
    return f, *[np.asarray(rng.uniform(0.5, 2, shape), dtype) for shape in shapes]


def test_a_norm_and_its_gradients(rng):
    f, *args = arguments_of("BiasNorm", rng, "float64")
    check_values(backends.get("host"), f, *args)
    check_gradients(backends.get("host"), f, *args)


@thorough
@on("host", "generic")
@pytest.mark.parametrize("name", WHOLE_NORMS)
def test_norms_of_recent_models(backend, name, rng):
    check_values(backend, *arguments_of(name, rng, "float32"))
    check_gradients(backend, *arguments_of(name, rng, "float64"))


@thorough
@pytest.mark.parametrize("way", ["cuda", "tensors", "dask_split", "jax"])
def test_every_library_runs_a_function_both_ways(way, rng):
    f, x, w = arguments_of("PolyNorm", rng, "float32")
    backend, dy = libraries.backend_for(way, 2), normal(rng, x.shape)
    check_values(backend, f, x, w)
    found = backend.results(xnorm.fuse(f).backward(*moved(backend, (dy, x, w))))
    for ours, exact in zip(
        found, xnorm.fuse(f).backward(*(a.astype("f8") for a in (dy, x, w))), strict=True
    ):
        np.testing.assert_allclose(ours, exact.astype("f4"), atol=2e-5, strict=True)


@thorough
@on_kernels
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values_are_rounded_once(backend, dtype, rng):
    def f(x):
        return (x * x * x * x) / (x * x).sum(-1, keepdims=True)  # x⁴ would overflow in float16.

    check_values(backend, f, normal(rng, (3, 40), dtype, std=30))


@thorough
@on_kernels
def test_a_cast_rounds_where_it_is_written(backend, rng):
    x = normal(rng, (4, 33))
    f = xnorm.fuse(lambda x: (x - x.astype("float16"), (x * 2).astype("float16")))
    assert_same_bits(backend.results(f(backend.from_numpy(x))), f.__wrapped__(x))


@thorough
def test_statistics_hold_at_any_mean_and_magnitude(backend, rng):
    def f(x):
        xp = array_namespace(x)
        return xp.mean(x, axis=1), xp.std(x, axis=1), xp.linalg.vector_norm(x, axis=1)

    for mean, std in [(1e4, 1), (0, 1e30), (0, 1e-30)]:
        x = normal(rng, (2, 500), mean=mean, std=std)
        for ours, exact in zip(
            backend.results(xnorm.fuse(f)(backend.from_numpy(x))), f(x.astype("f8")), strict=True
        ):
            np.testing.assert_allclose(ours, exact, rtol=4e-6, atol=std * 1e-7)


@thorough
def test_a_nan_reaches_the_maximum_and_ties_share_its_gradient(backend):
    f = xnorm.fuse(lambda x: array_namespace(x).max(x, axis=-1))
    x = backend.from_numpy(np.array([[1, 3, 3, 0], [1, np.nan, 2, 0]]))
    np.testing.assert_array_equal(backend.results(f(x)), [3, np.nan])
    (dx,) = backend.results(f.backward(backend.from_numpy(np.array([4.0, 0])), x))
    assert dx[0].tolist() == [0, 2, 2, 0]


@thorough
@on_kernels
def test_a_maximum_finds_its_element_again_in_a_later_kernel(backend, rng):
    def f(w):
        return np.broadcast_to(w, (3, 50)), (np.tanh(w) * 0.7).max()

    w, dy = normal(rng, 50), (normal(rng, (3, 50)), np.ones((), "float32"))
    found = backend.results(xnorm.fuse(f).backward((*moved(backend, dy),), *moved(backend, [w])))
    exact = check_gradients(backends.get("host"), f, *widened([w]), dy=(*widened(dy),))
    np.testing.assert_allclose(found, exact, atol=1e-5)


SHAPED = {
    "reduced": lambda xp, x, w: (
        xp.sum(x),
        xp.mean(x * w, axis=0),
        xp.var(x, axis=1, keepdims=True),
    ),
    "views": lambda xp, x, w: (x.T, xp.reshape(x * w, (2, 2, 6)), xp.broadcast_to(w, (3, 6))),
    "an argument twice": lambda xp, x, w: (x, x, x * 2),
    "a constant": lambda xp, x, w: xp.ones_like(x),
    "separate slices": lambda xp, x, w: x[:, :3] * xp.tanh(x[:, 3:]) * w[0],
    "slices that meet": lambda xp, x, w: (x[1:, :] - x[:-1, :]) / xp.std(x) * w[::-1],
    "powers": lambda xp, x, w: x**2.0 + x**0.5 + x**-0.5 + x**-2 + x**3.0 + x**1.7 + w**x + 2**x,
}


@thorough
@on("host", "generic")
@pytest.mark.parametrize("name", SHAPED)
def test_results_of_any_shape(backend, name, rng):
    def f(x, w):
        return SHAPED[name](array_namespace(x), x, w)

    args = rng.uniform(0.5, 2, (4, 6)), rng.uniform(0.5, 2, 6)
    check_values(backend, f, *args)
    check_gradients(backend, f, *args)


@thorough
def test_empty_arrays(backend):
    def f(x, w):
        xp = array_namespace(x)
        y = x * w / xp.sum(x, axis=-1, keepdims=True)
        return y, xp.sum(y, axis=0) + w, xp.reshape(y, (0, 2, 2))

    args = np.ones((0, 4)), np.arange(4.0)
    check_values(backend, f, *args)
    check_gradients(backend, f, *args)
    with pytest.raises(ValueError, match="max of no elements"):
        xnorm.fuse(lambda x: array_namespace(x).max(x, axis=0))(backend.from_numpy(args[0]))


WHOLE = {
    "a mask": lambda x, n: (x > x.mean(-1, keepdims=True), (x > 0) + (x > 1), (x > 0) * (n > 2)),
    "counts": lambda x, n: ((x > 0).sum(-1) - 1, n.sum(0), n.max(), np.where(x > 0, n, 7)),
    "shares": lambda x, n: n / n.sum(-1, keepdims=True) * x,
    "casts": lambda x, n: (
        np.clip(x * 9, -99, 99).astype("int8"),
        (x * 1e7).astype("int64"),
        x.astype(bool),
    ),
    "beyond float32": lambda x, n: (n.astype("int64") * 10**9 + 1, (n + 2**24).astype("int64") % 2),
    "equal to a number": lambda x, n: (x.astype("float16") == 0.1, np.where(x == 0.1, n / 1, 0)),
}


@thorough
@pytest.mark.parametrize("name", WHOLE)
def test_booleans_and_integers_are_exact(name, rng):
    x, n = normal(rng, (5, 12)), rng.integers(1, 9, (5, 12), "int32")
    x[0, :2] = 0.1, 0
    for ours, theirs in zip(
        *(as_tuple(f(x, n)) for f in (xnorm.fuse(WHOLE[name]), WHOLE[name])), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-15, strict=True)


@pytest.mark.parametrize(
    ("f", "values"),
    [
        (lambda n: n - 128, np.array([3, 200], "uint8")),
        (lambda n: n * n, np.array([3, 70_000], "int32")),
        (lambda n: n.astype("int8"), np.array([3, 300])),
        (lambda n: (n - n.min()) / 2, np.array([2**60, 2**60 + 1])),
        (lambda n: n == n[0], np.array([2**60, 2**60 + 1])),
        (lambda n: n, np.array([2**60 + 1])),
        (lambda n: 4 // n, np.array([0, 1])),
    ],
)
def test_integers_that_could_wrap_or_round_are_refused(f, values):
    with pytest.raises(TypeError, match=r"could wrap around or be rounded.*cast them"):
        xnorm.fuse(f)(values)


OWN = {
    "norms": lambda x, w: xnorm.rms_norm(xnorm.layer_norm(x, w, post="silu") + x, w, axis=-1),
    "a total": lambda x, w: xnorm.add_rms_norm(x, x * w, w, post=post.multiply(w)),
    "groups": lambda x, w: xnorm.group_norm(x, 2, w, [1, 2, 3, 4, 5, 6]),
    "statistics": lambda x, w: (*xnorm.moments(x * w, axis=0), xnorm.l2_norm(x, keepdims=False)),
    "definitions": lambda x, w: xnorm.softmax(x * w, where=x > 0.7) + xnorm.logsumexp(x)[:, None],
    "steps": lambda x, w: xnorm.elementwise(x / x.sum(), [post.gelu(), post.dropout(0.4, 7)]),
}


@thorough
@pytest.mark.parametrize("name", OWN)
def test_xnorms_own_functions(name, rng):
    args = rng.uniform(0.5, 2, (4, 6)), rng.uniform(0.5, 2, 6)
    check_values(backends.get("host"), OWN[name], *args)
    check_gradients(backends.get("host"), OWN[name], *args)


@thorough
def test_a_step_may_be_called(rng):
    x, steps = normal(rng, (4, 6)), [post.greater(0.1), post.dropout(0.5, 3)]
    found = xnorm.fuse(lambda x: steps[1](steps[0](x.T)))(x)
    np.testing.assert_array_equal(found, xnorm.elementwise(x.T, steps), strict=True)


@thorough
def test_dropout_takes_a_large_seed_in_an_array(rng):
    x, step = normal(rng, (4, 6)), post.dropout(0.5, np.array(2**62 + 1))
    np.testing.assert_array_equal(xnorm.fuse(lambda x: step(x))(x), xnorm.elementwise(x, step))


@thorough
def test_what_no_graph_holds_runs_by_itself(rng):
    x, angles = normal(rng, (4, 16)), normal(rng, (4, 8))
    turn = post.rotate(np.cos(angles), np.sin(angles))

    def f(x):
        y = xnorm.rms_norm(x - x.max(-1, keepdims=True), post=turn)
        return y + x, *xnorm.elementwise(y * 2, None, dtype="int8", dynamic_scale=True)

    for ours, theirs in zip(xnorm.fuse(f)(x), f(x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)
    with pytest.raises(TypeError, match="elementwise with dynamic scales runs by itself"):
        xnorm.fuse(f).backward((x, None, None), x)


@thorough
def test_running_statistics_are_updated_once(rng):
    x, ours, theirs = normal(rng, (8, 3)), *(tuple(np.ones((2, 3), "f")) for _ in range(2))
    y = xnorm.fuse(lambda x: xnorm.batch_norm(x * 2, running=ours) * 2)(x)
    assert_same_bits((y, *ours), (xnorm.batch_norm(x * 2, running=theirs) * 2, *theirs))


@thorough
def test_out(backend, rng):
    f, *args = arguments_of("sandwich", rng, "float32")
    given = [backend.from_numpy(a.copy(), writable=True) for a in args]
    wanted = backend.results(xnorm.fuse(f)(*given))
    y, total = xnorm.fuse(f)(*given, out=(None, given[1]))
    assert total is given[1]
    assert_same_bits(backend.results((y, total)), wanted)


@thorough
def test_out_may_be_any_view_of_an_argument(rng):
    f = xnorm.fuse(lambda x: (x / x.sum(0) / x.sum(1, keepdims=True), x > 1))
    x, mask = rng.uniform(0.5, 2, (40, 40)), np.empty((40, 40), bool)
    wanted = f(x)
    assert f(x, out=(x.T, mask))[1] is mask
    assert_same_bits((x.T, mask), wanted)


@thorough
def test_the_bits_do_not_depend_on_the_threads(rng, set_threads):
    f, x, w = xnorm.fuse(WHOLE_NORMS["GRN"][0]), normal(rng, (8, 28, 28, 96)), normal(rng, 96)
    found = []
    for count in (1, 3):
        set_threads(count)
        found.append((f(x, w, w), *f.backward(x, x, w, w)))
    assert_same_bits(*found)


@thorough
def test_jax_keeps_its_own_dtypes():
    jax = pytest.importorskip("jax")

    def f(x, n, scale):
        xp = array_namespace(x)
        return x * xp.exp(scale) / xp.mean(x, keepdims=True), n / 2, x * n, x * np.float64(2)

    args = jax.numpy.ones(4, "bfloat16"), jax.numpy.arange(4), 0.0
    for ours, theirs in zip(jax.jit(xnorm.fuse(f))(*args), jax.jit(f)(*args), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
