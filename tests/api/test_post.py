"""The steps of `xnorm.post`: each on its whole domain, in chains, and with bad arguments."""

import importlib
import inspect
import pickle
import re
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xnorm
from tests.support import backends, bounds, reference_post
from tests.support.steps import CHAINS, SHAPE, sweep, value_and_derivative
from xnorm import post

pytestmark = pytest.mark.thorough

inf, nan = np.inf, np.nan

wide = pytest.mark.parametrize("dtype", ["float32", "float64"])

# The emulator builds a kernel slowly, so by default CUDA meets the steps in `CHAINS` instead.
kernel_each = backends.on("host", "generic", pytest.param("cuda", marks=pytest.mark.slow))

COMPARISONS = ["greater", "greater_equal", "less", "less_equal", "equal", "not_equal"]
OPERANDS = [(0.75,), (-3,), (0,), (inf,), (nan,)]
ARGUMENTS = {name: [()] for name in post.ACTIVATIONS} | {
    "relu": [(), (0.1,), (-2,)],
    "elu": [(), (1.7,), (-0.5,)],
    "silu": [(), (1.702,), (0.01,), (-3,)],
    "softplus": [(), (20,), (0.05,), (-2,)],
    "hardsigmoid": [(), (0.2, 0.5), (-0.5, 0.25)],
    "hardswish": [(), (0.25, 0.5), (-0.5, 0.25)],
    "clip": [(-1, 2.5), (1, 1), (None, 0), (0, inf)],
    "linear": [(0.3, -2), (-4, 0.5)],
    "pow": [(e,) for e in (2, 3, -1, -2, 0, 1, 0.5, -0.5, 0.3, 2.5, 41)],
    "add": [*OPERANDS, (2, -0.5)],
    **dict.fromkeys(["subtract", "multiply", "divide", "maximum", "minimum"], OPERANDS),
    **dict.fromkeys(COMPARISONS, OPERANDS),
    "gate": [(0.75,), (-3,), (0,), (2, "sigmoid"), (-0.5, "gelu")],
    "modulate": [(0.5, 2), (-1, 0.25), (3, 0)],
    "where": [(True, 2), (False, 2), (-0.5, nan), (0, -inf)],
}


def test_every_step_is_public_and_tested():
    tested = {*ARGUMENTS, "dropout", "rotate"}  # those two have files of their own
    assert set(post.__all__) - {"Step", "function"} == tested == set(reference_post.STEPS)
    assert {step[0] for chain in CHAINS.values() for step in chain} == set(ARGUMENTS)
    assert len(ARGUMENTS) == 35
    assert set(ARGUMENTS) - set(post.ACTIVATIONS) == {
        name for name in ARGUMENTS if () not in ARGUMENTS[name]
    }


@pytest.mark.parametrize("name", ARGUMENTS)
def test_reference_derivative_matches_finite_differences(name):
    v, h = np.linspace(-9, 9, 181) + 0.0371, 1e-6
    for arguments in ARGUMENTS[name]:
        below, (value, derivative), above = (
            reference_post.apply([(name, *arguments)], v + k * h) for k in (-1, 0, 1)
        )
        finite = np.isfinite(value)
        slope = (above[0][finite] - below[0][finite]) / (2 * h)
        np.testing.assert_allclose(derivative[finite], slope, rtol=1e-6, atol=1e-7)


@kernel_each
@wide
@pytest.mark.parametrize("name", ARGUMENTS)
def test_step_is_accurate_on_its_whole_domain(backend, dtype, name):
    for arguments in ARGUMENTS[name]:
        v, steps = sweep(dtype), [(name, *arguments)]
        if backend.name == "generic" and steps == [("pow", 0.5)]:
            # The library's own pow takes a square root here, which is NaN at -inf.
            v = v[v != -inf]
        actual, exact = value_and_derivative(backend, steps, v), reference_post.apply(steps, v)
        for what, got, wanted in zip(("value", "derivative"), actual, exact, strict=True):
            size = np.maximum(1, abs(wanted))
            slack = bounds.STEP_TOLERANCE[dtype] * size
            if name == "pow":
                slack *= np.maximum(1, np.log(size))
            bounds.assert_within(f"{what} of {steps}", got, wanted, slack, dtype)


# What PyTorch 2.13 gives at each kink, as (step, v, value, derivative).
KINKS = [
    (("abs",), [0, -0.0], [0, 0], [0, 0]),
    (("relu",), [0, -inf, nan], [0, 0, nan], [0, 0, 1]),
    (("relu", 0.125), [0, -inf], [0, -inf], [0.125, 0.125]),
    (("elu", 2), [0, -inf], [0, -2], [2, 0]),
    (("sqrt",), [0, inf], [0, inf], [inf, 0]),
    (("log",), [0, -1], [-inf, nan], [inf, -1]),
    (("pow", 0), [0, nan, inf], [1, 1, 1], [0, 0, 0]),
    (("pow", 1), [0, nan], [0, nan], [1, 1]),
    (("pow", 0.5), [0], [0], [inf]),
    (("round",), [0.5, 1.5, -2.5], [0, 2, -2], [0, 0, 0]),
    (("hardsigmoid",), [-3, 3, nan], [0, 1, nan], [0, 0, 0]),
    (("hardswish",), [-3, 3], [0, 3], [0, 1]),
    (("clip", -1, 1), [-1, 1, nan], [-1, 1, nan], [1, 1, 0]),
    (("maximum", 0), [0, nan], [0, nan], [0.5, 1]),
    (("minimum", 0), [0, nan], [0, nan], [0.5, 1]),
    (("maximum", nan), [0, inf], [nan, nan], [1, 1]),
]
# The limits at -inf and inf are exact.
LIMITS = [
    *(
        ((name,), [-inf, inf], [0, inf], [0, 1])
        for name in ("silu", "gelu", "gelu_tanh", "mish", "softplus", "hardswish")
    ),
    (("silu", -1), [-inf, inf], [-inf, 0], [1, 0]),
    (("sigmoid",), [-inf, inf], [0, 1], [0, 0]),
    (("tanh",), [-inf, inf], [-1, 1], [0, 0]),
]


@kernel_each
@wide
@pytest.mark.parametrize(("step", "v", "value", "derivative"), KINKS + LIMITS, ids=str)
def test_kinks_and_limits(backend, dtype, step, v, value, derivative):
    # As long as the sweep, to share its kernels.
    v, *expected = (np.resize(a, sweep(dtype).size).astype(dtype) for a in (v, value, derivative))
    np.testing.assert_array_equal(value_and_derivative(backend, [step], v), expected)


@kernel_each
@wide
def test_hardsigmoid_slopes_right_up_to_its_kinks(backend, dtype):
    v = np.resize(np.nextafter(np.array([-3, 3], dtype), 0), sweep(dtype).size)
    derivative = value_and_derivative(backend, [("hardsigmoid",)], v)[1]
    np.testing.assert_array_equal(derivative, np.array(1 / 6, dtype))


OPERAND_SHAPES = [(), (37,), (5, 1), (3, 1, 1), (3, 5, 1), (3, 1, 37), SHAPE]


@wide
@pytest.mark.parametrize("name", CHAINS)
def test_chains_of_all_steps(backend, dtype, name, rng):
    v = rng.normal(0, 1.5, SHAPE).astype(dtype)
    actual = value_and_derivative(backend, CHAINS[name], v)
    exact = reference_post.apply(CHAINS[name], v)
    tolerance = len(CHAINS[name]) * bounds.STEP_TOLERANCE[dtype]
    assert exact[0].std() > 0.1
    np.testing.assert_allclose(actual, exact, rtol=tolerance, atol=tolerance)


def is_tame(step, v):
    """Whether a step stays well within its domain, and within float32's range."""
    return all(np.all(np.abs(reference_post.apply([step], v + h)) < 1e3) for h in (-0.01, 0, 0.01))


def random_chain(rng, v, length):
    chain = []
    while len(chain) < length:
        name = str(rng.choice(list(ARGUMENTS)))
        arguments = list(ARGUMENTS[name][rng.integers(len(ARGUMENTS[name]))])
        for i, parameter in enumerate(inspect.signature(getattr(post, name)).parameters):
            if parameter in ("operand", "condition", "other") and rng.random() < 0.8:
                array = rng.normal(size=OPERAND_SHAPES[rng.integers(len(OPERAND_SHAPES))])
                arguments[i] = np.array(array > -1 if parameter == "condition" else array, "f4")
        step = (name, *arguments)
        value, derivative = reference_post.apply([step], v)
        # A flat step would hide those before it.
        if is_tame(step, v) and (derivative.any() or len(chain) < 2) and value.std() > 0.01:
            chain.append(step)
            v = value
    return chain


def test_random_chains(backend):
    examples = {"generic": 100, "host": 8, "cuda": 2}[backend.name]

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(seed=st.integers(0, 2**32), dtype=st.sampled_from(["float32", "float64"]))
    def check(seed, dtype):
        rng = np.random.default_rng(seed)
        x, dy = rng.normal(size=(2, *SHAPE)).astype(dtype)
        weight, bias = rng.normal(size=(2, SHAPE[-1])).astype(dtype)
        v = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * weight + bias
        chain = random_chain(rng, v, length=rng.integers(2, 7))
        bounds.check(backend, "layer_norm", x, weight, bias, post=chain)
        bounds.check(backend, "layer_norm_backward", dy, x, weight, bias, post=chain)

    check()


def test_the_longest_chain_runs_in_order(backend):
    v = np.arange(4.0)
    chain = [step for k in range(16) for step in (("multiply", -1), ("subtract", -k * k))]
    y = backend.call("rms_norm", v, var=1, eps=0, post=chain)
    np.testing.assert_array_equal(y, v + sum(range(16)))


@backends.on_kernels
def test_a_thousand_values_compile_one_kernel(backend):
    kernels = importlib.import_module(
        "xnorm._host.kernel.build" if backend.name == "host" else "xnorm._cuda.runtime"
    )
    compiled = kernels.compiled if backend.name == "host" else kernels.kernel
    x, before = np.array([[-1.0, 1.0]]), compiled.cache_info().misses
    for k in range(1000):
        steps = [("relu", k / 8), ("multiply", np.float32(k)), ("add", k, -1), ("clip", None, k)]
        y = backend.call("layer_norm", x, eps=(k + 1) ** 2 - 1, post=steps)
        np.testing.assert_allclose(y, reference_post.apply(steps, x / (k + 1))[0], rtol=1e-12)
    assert compiled.cache_info().misses - before == 1


@backends.on("host")
@pytest.mark.parametrize("function", ["group_norm", "group_norm_backward"])
def test_a_fused_call_allocates_only_its_result(backend, function, rng):
    x, gate, dy = rng.random((3, 4, 32, 64, 64), np.float32)
    arguments = (dy, x, 8) if function.endswith("backward") else (x, 8)
    steps = [("silu",), ("multiply", gate), ("add", np.ones((32, 1, 1)))]
    backend.call(function, *arguments, post=steps)
    tracemalloc.start()
    try:
        backend.call(function, *arguments, post=steps)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes <= peak < 1.1 * x.nbytes


@pytest.mark.parametrize("name", post.ACTIVATIONS)
def test_a_name_stands_for_its_step(name):
    x = backends.get("generic").from_numpy(np.linspace(-4, 4, 9))
    by_name, by_step = (xnorm.rms_norm(x, post=step) for step in (name, getattr(post, name)()))
    np.testing.assert_array_equal(np.asarray(by_name), np.asarray(by_step))


@pytest.mark.parametrize("name", post.ACTIVATIONS)
def test_jax_can_differentiate_the_formulas(name):
    jax = pytest.importorskip("jax")
    v = np.array([0.5, 2, 30, 80], np.float32)
    if name not in ("log", "sqrt"):
        v = np.concatenate([v, -v, [-200], [] if name == "exp" else [200]], dtype=np.float32)
    if name not in ("log", "sqrt", "abs"):
        v = np.append(v, np.float32(0))
    gradient = jax.grad(lambda v: xnorm.rms_norm(v, var=1, eps=0, post=name).sum())
    exact = reference_post.apply([(name,)], v)[1]
    np.testing.assert_allclose(jax.jit(gradient)(v), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (["relu", "swish"], ValueError, r"post must name an activation .*silu.*, got 'swish'"),
        ("clip", ValueError, "post must name an activation that needs no argument"),
        (post.relu, TypeError, "post must hold steps made by calling"),
        (["relu"] * 33, ValueError, "post must have at most 32 steps, got 33"),
        (["relu", post.add([1, 2, 3])], ValueError, r"post\[1\]'s operand must .*, got \(3,\)"),
        (post.where(1, [[[1]]] * 2), ValueError, r"post\[0\]'s other must .*, got \(2, 1, 1\)"),
        (post.add([1j] * 4), TypeError, r"post\[0\]'s operand must hold real numbers"),
    ],
)
def test_a_bad_chain_writes_nothing(backend, steps, error, message):
    x, out = np.ones((2, 4)), np.full((2, 4), 7.0)
    with pytest.raises(error, match=f"^layer_norm: {message}"):
        backend.call("layer_norm", x, out=out, post=tuple(steps) if type(steps) is list else steps)
    np.testing.assert_array_equal(out, 7)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (("relu", "0.1"), TypeError, "slope must be a finite number, got '0.1'"),
        (("relu", np.ones(3)), TypeError, "slope must be a finite number, got ndarray"),
        (("elu", None), TypeError, "alpha must be a finite number, got None"),
        (("silu", nan), ValueError, "beta must be a finite number, got nan"),
        (("add", 1, inf), ValueError, "scale must be a finite number, got inf"),
        (("pow", 10**400), ValueError, "exponent must be a finite number, got an integer beyond"),
        (("softplus", 0), ValueError, "beta must not be zero, got 0"),
        (("clip", 2, 1), ValueError, "min must be at most max (1), got 2"),
        (("clip", 0, nan), ValueError, "max must be a number or None, got nan"),
        (("multiply", None), TypeError, "operand must be a real number or an array, got None"),
        (("divide", 1j), TypeError, "operand must be a real number or an array, got 1j"),
        (("where", "yes", 0), TypeError, "condition must be a real number or an array, got 'yes'"),
    ],
)
def test_a_bad_argument_is_refused(step, error, message):
    name, *arguments = step
    with pytest.raises(error, match=re.escape(f"post.{name}: {message}")):
        getattr(post, name)(*arguments)


@pytest.mark.parametrize(
    "one", [1, True, np.True_, np.uint8(1), np.float64(1), ml_dtypes.bfloat16(1), Fraction(1)]
)
def test_any_real_number_becomes_a_float(one):
    assert [(type(a), a) for a in post.add(one, scale=one).arguments] == [(float, 1.0)] * 2


def test_a_pickled_step_keeps_its_kernels():
    step = pickle.loads(pickle.dumps(post.add([1, 2], scale=3)))
    assert step.expression == post.add(0).expression
    assert repr(step) == "post.add([1, 2], 3.0)"
