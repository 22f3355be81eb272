"""A step gives what its function gives on arrays: as exactly, and from the same values."""

import contextlib
import copy
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xnorm
from tests.support import backends
from xnorm import post

NOW = 1_700_000_000 + np.array([10, 50])
THEN = np.full(2, 1_700_000_000)
TIMES = 1.7e9 + np.array([20.0, 40.0])
ONES = np.ones(2, np.float32)

OF_NUMBERS = {
    "an int": (lambda v, n: v * (n % 2), 2**24 + 1),
    "NumPy's int": (lambda v, n: v * (n % 2), np.int64(2**24 + 1)),
    "an int beyond float64": (lambda v, n: v * (n % 4), 2**80 + 3),
    "a power": (lambda v, b, t: v / (1 - b**t), 0.99999, 1),
    "a whole power": (lambda v, b: v / (1 - b**2), 0.99999),
    "a function": (lambda v, t: v / (1 - np.exp(-t)), 1e-6),
    "a rare function": (lambda v, t: v / (np.logaddexp(t, 0) - t), 12.0),
    "a comparison": (lambda v, a, b: v * (1 + (a < b)), 1.0, 1 + 1e-12),
}
OF_DOUBLES = {
    "times": (lambda v, t: v * (t - 1.7e9), TIMES),
    "an angle": (lambda v, t: v * np.sin(t), TIMES),
    "a comparison of times": (lambda v, t: v * (1 + (t > 1.7e9 + 30)), TIMES),
    "integers and a float": (lambda v, now: v * (now - 1.7e9), NOW),
}
OF_INTEGERS = {
    "seconds": (lambda v, now, then: v * (now - then), NOW, THEN),
    "int32": (lambda v, now, then: v * (now - then), np.int32(NOW), np.int32(THEN)),
    "nanoseconds": (lambda v, now, then: v * (now - then), NOW + 2**60, THEN + 2**60),
    "a large literal": (lambda v, now: v * (now - (2**60 + 1_700_000_001)), NOW + 2**60),
    "a remainder": (lambda v, i: v * (i % 2 + (i + 1) // 3 % 5), np.array([2**24, 2**24 + 1])),
    "comparisons": (lambda v, i: v * (i == 2**24 + 1) + (i > 2 * i), np.array([2**24, 2**24 + 1])),
    "a maximum": (lambda v, now, then: v * (np.maximum(now, then) - then), NOW, THEN),
    "a mask": (lambda v, p, now: v * (p * now % 7), np.array([True, False]), NOW),
    "bytes that wrap": (lambda v, a: v * (a + a), np.uint8([100, 200])),
    "then floats": (lambda v, now, then: v * np.log((now - then) / 7), NOW, THEN),
}
EXACT = OF_NUMBERS | OF_DOUBLES | OF_INTEGERS


def with_arrays(convert, f, *operands):
    return post.function(f, *(convert(a) if isinstance(a, np.ndarray) else a for a in operands))


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *[(backend, name) for backend in ("host", "generic") for name in EXACT],
        # CuPy's own arithmetic, which would compute the integers, needs a GPU.
        *[pytest.param("cuda", name, marks=pytest.mark.thorough) for name in OF_DOUBLES],
        pytest.param("cuda", "a power", marks=pytest.mark.thorough),
        *[pytest.param("cuda", name, marks=pytest.mark.gpu) for name in OF_INTEGERS],
    ],
    indirect=["backend"],
)
def test_what_does_not_depend_on_v_is_exact(backend, name):
    f, *operands = EXACT[name]
    if backend.name == "generic" and name == "a mask":
        operands[0] = np.int8(operands[0])  # The array API has no arithmetic of booleans.
    step = with_arrays(backend.from_numpy, f, *operands)
    y = backend.call("elementwise", ONES, step)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, f(np.ones(2), *operands), rtol=2e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("way", ["torch", "compile", "dask", "jax"])
def test_it_is_exact_in_other_libraries(way, name):
    f, *operands = EXACT[name]
    xp = pytest.importorskip(
        {"compile": "torch", "dask": "dask.array", "jax": "jax.numpy"}.get(way, way)
    )
    # JAX's own arrays would be narrowed before xnorm sees them.
    step = with_arrays(np.asarray if way == "jax" else xp.asarray, f, *operands)

    def call(x):
        return xnorm.elementwise(x, step)

    if way == "compile":
        xp.compiler.reset()
        call = xp.compile(call, backend="eager", fullgraph=True)
    np.testing.assert_allclose(np.asarray(call(xp.asarray(ONES))), f(np.ones(2), *operands), 2e-7)


@pytest.mark.parametrize("name", ["times", "seconds"])
def test_it_is_exact_before_an_add_and_in_a_pickle(backend, name):
    f, *operands = EXACT[name]
    if backend.name == "cuda":
        f, *operands = EXACT["times"]
    step = with_arrays(backend.from_numpy, f, *operands)
    _, total = backend.call("add_rms_norm", ONES, ONES, pre=step)
    np.testing.assert_array_equal(total, f(ONES, *operands) + 1)
    again = pickle.loads(pickle.dumps(post.function(f, *operands)))
    np.testing.assert_array_equal(xnorm.elementwise(ONES, again), f(ONES, *operands))


@pytest.mark.parametrize(
    "library", ["numpy", pytest.param("jax.numpy", marks=pytest.mark.thorough)]
)
def test_exact_values_have_their_gradients_and_follow_their_operands(library):
    x, now, t = pytest.importorskip(library).asarray(ONES), NOW.copy(), TIMES.copy()
    step = post.function(lambda v, now, then, t: v * (now - then) * (t - 1.7e9) ** 2, now, THEN, t)
    now += 1
    t += 1
    dx, (dnow, dthen, dt) = xnorm.elementwise_backward(x, x, step, return_operand_grads=True)
    gap, since = np.array([11, 51]), np.array([21, 41])
    expected = gap * since**2, since**2, -(since**2), 2 * gap * since
    np.testing.assert_array_equal([dx, dnow, dthen, dt], expected)


def test_float64_operands_that_only_meet_v_leave_the_arithmetic_alone():
    step = post.function(lambda v, a: np.clip(np.sin(a * v), -a, a) / a, TIMES)
    assert "wide" not in step.expression


# Arrays that change


def _changes_its_own(v):
    a = np.ones(2)
    y = v * a[None]
    a *= 2
    return y


@pytest.mark.parametrize("make", [lambda f: f, post.function], ids=["bare", "kept"])
def test_an_array_counts_as_it_was_at_its_use(make):
    np.testing.assert_array_equal(xnorm.elementwise([[1, 1]], make(_changes_its_own)), [[1, 1]])
    for outer in (np.ones(2), [1.0, 1.0]):

        def f(v, outer=outer):
            y = v * outer
            outer[1] = 2
            return y

        np.testing.assert_array_equal(xnorm.elementwise(ONES, make(f)), [1, 1])
        assert outer[1] == 2


@backends.on("host", "generic")
def test_an_operand_counts_as_it_was_at_its_use(backend):
    operand = backend.from_numpy(np.ones(2), writable=True)

    def f(v, a):
        operand[...] = 3
        y = v * a
        operand[...] = 5
        return y

    np.testing.assert_array_equal(backend.call("elementwise", ONES, post.function(f, operand)), 3)


@pytest.mark.parametrize("library", ["torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_an_array_that_may_lie_on_a_device_is_copied_or_refused(library):
    xp = pytest.importorskip(library)

    def f(v):
        a = xp.ones(2)
        y = v * a[:]
        a *= 2
        return y

    with getattr(xp, "inference_mode", contextlib.nullcontext)():
        assert xnorm.elementwise(xp.ones(2), f).tolist() == [1, 1]
        with pytest.raises(ValueError, match="may not change an array that it has used"):
            post.function(f)


def test_an_operand_may_not_change_between_its_uses():
    operand = np.ones(2)

    def f(v, a):
        y = v * a
        np.exp(operand, operand)
        return y + a

    with pytest.raises(ValueError, match="may not change an array that it has used"):
        post.function(f, operand)


def test_the_flags_of_an_array_never_change():
    table, both_within = np.ones((1, 2)), threading.Barrier(2)

    def call(array):
        def f(v):
            y = v * array
            both_within.wait(30)
            assert table.flags.writeable and array.flags.writeable
            return y

        return xnorm.elementwise(np.ones((1, 2)), f).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(call, [table, table[0]])] == [[[1, 1]]] * 2
    view = table[0]
    table.flags.writeable = False
    np.testing.assert_array_equal(xnorm.elementwise(ONES, lambda v: np.abs(v) * view), 1)
    assert view.flags.writeable


def _gated(v, z):
    return np.tanh(v) * z


def test_a_function_that_can_change_no_array_copies_none():
    x, z = np.ones((2, 1 << 18))
    makers = lambda: post.function(_gated, z), lambda: lambda v: v * z + z
    for make in makers:
        xnorm.elementwise(x, make(), out=x)
        tracemalloc.start()
        xnorm.elementwise(x, make(), out=x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < z.nbytes / 10


# Steps that are kept


def test_a_kept_step_follows_the_arrays_that_its_function_computes_from():
    w = np.zeros(2)
    steps = [post.function(lambda v: v * (1 + w)), post.function(lambda v: v * (1 + w[0]))]
    steps += [copy.copy(steps[0]), post.function(lambda v: steps[0](v) * 1)]
    w += 2
    for step in (*steps, pickle.loads(pickle.dumps(steps[0]))):
        np.testing.assert_array_equal(xnorm.elementwise(ONES, step), 3)


def test_steps_that_a_loop_made_keep_its_variables():
    table = np.array([1.0, 2.0, 3.0])
    steps = [post.function(lambda v: v * table[i] * i) for i in range(3)]  # noqa: B023
    assert [xnorm.elementwise([1.0], step)[0] for step in steps] == [0, 2, 6]


def test_a_step_that_cannot_go_stale_calls_its_function_once():
    calls, gain = [], np.ones(2)
    step = post.function(lambda v, a: calls.append(1) or v * gain + a * 2, ONES)
    gain += 1
    np.testing.assert_array_equal(xnorm.elementwise(ONES, step), 4)
    assert calls == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("compiled", [False, True])
def test_a_kept_step_trains(compiled):
    torch = pytest.importorskip("torch")
    w = torch.zeros(2, requires_grad=True)
    with torch.no_grad():
        step = post.function(lambda v: v * (1 + w))

    def call(x):
        return xnorm.elementwise(x, step)

    call = torch.compile(call, backend="eager", fullgraph=True) if compiled else call
    optimizer = torch.optim.SGD([w], lr=0.25)
    for _ in range(20):
        optimizer.zero_grad()
        (call(torch.ones(2)) - 2).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(w, torch.ones(2))


@pytest.mark.parametrize(
    "damage", [{"arguments": (None,)}, {"arguments": None}, {"expression": None}, {"name": None}]
)
def test_a_damaged_step_says_so(damage):
    step = post.function(lambda v, a: v * a, ONES)
    vars(step).update(damage)
    with pytest.raises(ValueError, match="damaged"):
        xnorm.elementwise(ONES, pickle.loads(pickle.dumps(step)))


# Flat parts

FLAT = {
    "relu, sqrt": (["relu", "sqrt"], [-4, -1, 0, 1, 4], [0, 0, 0, 0.5, 0.25]),
    "relu, pow": (["relu", post.pow(0.25)], [-4, 1], [0, 0.25]),
    "hardsigmoid, log": (["hardsigmoid", "log"], [-4, 0], [0, 1 / 3]),
    "a mask": ([lambda v: np.sqrt(v * (v > 0))], [-4, 4], [0, 0.25]),
    "logistic": ([lambda v: 1 / (1 + np.exp(-v))], [-95, -800, 0], [0, 0, 0.25]),
    "an overflowed factor": ([lambda v: np.tanh(v * np.exp(v))], [100, 0], [0, 1]),
    "an overflowed product": ([lambda v: np.tanh(v * v * v)], [1e30, 0], [0, 0]),
    "a live term beside it": ([lambda v: np.sqrt(v * (v > 0)) + v * v], [-4, 4], [-8, 8.25]),
    "a true pole": ([lambda v: np.sqrt(2 * v)], [0, 2], [np.inf, 0.5]),
    "a negative base": ([lambda v: 2 * v**7], [-1, 1], [14, 14]),
}


@pytest.mark.parametrize(
    "backend", ["host", "generic", pytest.param("cuda", marks=pytest.mark.thorough)], indirect=True
)
@pytest.mark.parametrize("name", FLAT)
def test_a_flat_part_passes_no_gradient(backend, name):
    steps, v, slopes = FLAT[name]
    x = backend.from_numpy(np.float32(v))
    dx = xnorm.elementwise_backward(backend.from_numpy(np.ones(len(v))), x, steps)
    np.testing.assert_allclose(backend.to_numpy(dx), slopes, rtol=1e-6, atol=1e-30)


def test_a_flat_part_spoils_no_row():
    x, dy = np.array([-4.0, -1, 1, 5]), np.array([1.0, 2, 3, 4])
    xhat = (x - x.mean()) / x.std()
    upstream = dy * np.where(xhat > 0, 0.5 / np.sqrt(abs(xhat)), 0)
    found = xnorm.layer_norm_backward(dy, x, eps=0, post=["relu", "sqrt"]).dx
    np.testing.assert_allclose(found, xnorm.layer_norm_backward(upstream, x, eps=0).dx)


@pytest.mark.thorough
@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize("way", ["jax.grad", "jax.jacfwd", "torch.grad", "torch.jacfwd"])
def test_nor_where_a_library_differentiates(way, name):
    (steps, v, slopes), (library, _, transform) = FLAT[name], way.partition(".")
    library = pytest.importorskip(library)
    derive = getattr(getattr(library, "func", library), transform)
    asarray = getattr(library, "numpy", library).asarray
    found = [derive(lambda x: xnorm.elementwise(x, steps))(asarray(one)) for one in np.float32(v)]
    np.testing.assert_allclose(np.array(found), slopes, rtol=1e-6, atol=1e-30)


@pytest.mark.thorough
def test_second_derivatives_beside_a_flat_part_and_at_a_gradient_of_zero():
    torch = pytest.importorskip("torch")
    steps, v, _ = FLAT["a live term beside it"]
    x, dy = torch.tensor(v, dtype=float, requires_grad=True), torch.zeros(2, requires_grad=True)
    (dx,) = torch.autograd.grad(xnorm.elementwise(x, steps).sum(), x, create_graph=True)
    assert torch.autograd.grad(dx.sum(), x)[0].tolist() == [2, 2 - 1 / 32]
    (dx,) = torch.autograd.grad(xnorm.elementwise(x, steps), x, dy.double(), create_graph=True)
    assert torch.autograd.grad(dx.sum(), dy)[0].tolist() == [-8, 8.25]
