"""The functions that steps are made of: values, slopes, and the array API's special cases."""

import functools
import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest

import xnorm
from tests.support import backends, bounds, cpus
from tests.support.steps import sweep
from xnorm import post
from xnorm._core import plan
from xnorm._generic.math import ArrayMath
from xnorm._graph import tracing
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.steps import Step
from xnorm._host.kernel import build

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

inf, nan = np.inf, np.nan

wide = pytest.mark.parametrize("dtype", ["float32", "float64"])


def sigmoid(v):
    return 1 / (1 + np.exp(-v))


def erf(v):
    return np.vectorize(math.erf)(v.astype(float))


def share(a, b):
    return np.where(a == b, 0.5, ~(a < b))


def logaddexp_slope(a, b):
    return np.where(a == b, 0.5, sigmoid(a - b))


def pow_slope(v, p):
    lowered = np.where(np.isfinite(v) & (v != 0), v**p / v, v ** (p - 1))
    return np.where(p == 0, 0, p * lowered)


def half_power(p):
    """With an array for its exponent, NumPy takes no root in place of the power."""
    return lambda v: v**p, lambda v: p * v ** np.full_like(v, p - 1)


def flat(v, *_):
    return np.zeros_like(v)


def floor_divide(a, b):
    """At infinities the standard differs from NumPy, which follows Python."""
    return np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), a // b)


# Each function in NumPy, which has the standard's special cases, and PyTorch's slopes of it.
UNARY = {
    "abs": (np.abs, lambda v: np.nan_to_num(np.sign(v))),
    "sign": (np.sign, flat),
    "round": (np.rint, flat),
    "floor": (np.floor, flat),
    "ceil": (np.ceil, flat),
    "trunc": (np.trunc, flat),
    "isnan": (np.isnan, flat),
    "isfinite": (np.isfinite, flat),
    "square": (np.square, lambda v: 2 * v),
    "reciprocal": (np.reciprocal, lambda v: -1 / v**2),
    "sqrt": (np.sqrt, lambda v: 0.5 / np.sqrt(v)),
    "rsqrt": (lambda v: 1 / np.sqrt(v), lambda v: -0.5 / np.sqrt(v) ** 3),
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, lambda v: 1 / v),
    "log1p": (np.log1p, lambda v: 1 / (1 + v)),
    "log2": (np.log2, lambda v: 1 / v / math.log(2)),
    "log10": (np.log10, lambda v: 1 / v / math.log(10)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda v: -np.sin(v)),
    "atan": (np.arctan, lambda v: 1 / (1 + v**2)),
    "sinh": (np.sinh, np.cosh),
    "cosh": (np.cosh, np.sinh),
    "tanh": (np.tanh, lambda v: 1 / np.cosh(v) ** 2),
    "asinh": (np.arcsinh, lambda v: 1 / np.hypot(1, v)),
    "erf": (erf, lambda v: 2 / math.sqrt(math.pi) * np.exp(-(v**2))),
    "sigmoid": (sigmoid, lambda v: sigmoid(v) * sigmoid(-v)),
    **{f"pow{p:+}": half_power(p) for p in (-5.5, -0.5, 1.5, 5.5)},
}
SEVERAL = {
    "divide": (np.divide, lambda a, b: 1 / b, lambda a, b: -(a / b) / b),
    "remainder": (np.remainder, lambda a, b: np.ones_like(a), lambda a, b: -floor_divide(a, b)),
    "floor_divide": (floor_divide, flat, flat),
    "maximum": (np.maximum, share, lambda a, b: share(b, a)),
    "minimum": (np.minimum, lambda a, b: share(b, a), share),
    "logaddexp": (np.logaddexp, logaddexp_slope, lambda a, b: logaddexp_slope(b, a)),
    "pow": (
        np.power,
        pow_slope,
        lambda v, p: np.where((v == 0) & (p >= 0), 0, v**p * np.log(v)),
    ),
    "clip": (
        np.clip,
        lambda v, low, high: (v >= low) & (v <= high),
        lambda v, low, high: (v < low) & (low <= high),
        lambda v, low, high: (v > high) | (low > high),
    ),
}
REFERENCE = UNARY | SEVERAL

ODD = ["sin", "atan", "sinh", "tanh", "asinh", "erf", "expm1", "log1p"]
"""Near 0, these are v times a constant."""

EITHER_ZERO = ["sign", "maximum", "minimum", "clip"]
"""The standard leaves the sign of a zero open."""

SPECIAL = [0.0, -0.0, inf, -inf, nan, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5]


@functools.cache
def switch(names):
    """Compiling is slow, so one expression holds many functions, and an operand picks one."""

    def picked(v, pick, second, third):
        result = v
        for i, name in enumerate(names):
            value = tracing.operation(name)(*(v, second, third)[: len(REFERENCE[name]) - 1])
            result = tracing.operation("where")(pick == i, value, result)
        return result

    return tracing.traced(picked, ["pick", "second", "third"])


def evaluated(backend, name, *arguments):
    """A function's value, and its slope by each argument."""
    group = UNARY if name in UNARY else SEVERAL
    names = (name,) if backend.name == "generic" else tuple(group)
    v = arguments[0]
    operands = [np.full_like(v, names.index(name)), *arguments[1:], v, v][:3]
    v, ones, *operands = map(backend.from_numpy, (v, np.ones_like(v), *operands))
    # With a variance of 1, the step receives exactly v.
    options = {"eps": 0, "post": Step(name, switch(names), tuple(operands))}
    grads, by_operand = xnorm.rms_norm_backward(
        ones, v, fixed_var=1, return_operand_grads=True, **options
    )
    by_operand = [ones - ones if g is None else g for g in by_operand[1 : len(arguments)]]
    return backend.results((xnorm.rms_norm(v, var=1, **options), grads.dx, *by_operand))


def domain(name, dtype):
    """Arguments of every size, and all combinations of special ones."""
    count, rng = len(REFERENCE[name]) - 1, np.random.default_rng(1)
    limits = np.finfo(dtype)
    overflow = np.log(limits.max) + np.array([-0.01, 0.01, 0.68, 0.7])
    quarter_turns = np.pi / 2 * np.geomspace(1, 2**32, 500).round()
    subnormal = np.geomspace(limits.smallest_subnormal, limits.tiny, 20)
    edges = np.concatenate([overflow, quarter_turns, subnormal, 1 - np.geomspace(1e-16, 1, 50)])
    v = np.concatenate([sweep(dtype), edges, -edges], dtype=dtype)
    ordinary = rng.normal(0, 3, (count, 2000))
    special = np.transpose(list(itertools.product(SPECIAL, repeat=count)))
    shuffled = [v, *(rng.permutation(v) for _ in range(count - 1))]
    every = np.concatenate([shuffled, ordinary, special], axis=1, dtype=dtype)
    # A bound that is NaN never reaches the operation alone.
    return every[:, ~np.isnan(every[1:]).any(axis=0)] if name == "clip" else every


def exactly(name, arguments):
    return [f(*arguments.astype(np.longdouble)).astype(np.longdouble) for f in REFERENCE[name]]


def assert_accurate(what, actual, exact, dtype):
    size = np.maximum(1, abs(exact))
    slack = bounds.STEP_TOLERANCE[dtype] * size
    if what.endswith("pow"):
        slack *= np.maximum(1, np.log(size))
    bounds.assert_within(what, actual, exact, slack, dtype)


def check(backend, name, dtype):
    arguments = domain(name, dtype)
    if (backend.name, dtype) == ("cuda", "float32"):
        arguments[abs(arguments) < np.finfo(dtype).tiny] = 0  # CuPy flushes subnormals
    actual, exact = evaluated(backend, name, *arguments), exactly(name, arguments)
    for i, (got, wanted) in enumerate(zip(actual, exact, strict=True)):
        assert_accurate(f"slope {i} of {name}" if i else name, got, wanted, dtype)

    special = (np.isin(arguments, SPECIAL) | np.isnan(arguments)).all(axis=0)
    named = special & np.isin(abs(exact[0]), [0, 1, inf])
    np.testing.assert_array_equal(actual[0][named], exact[0][named])
    if name not in EITHER_ZERO:
        np.testing.assert_array_equal(np.signbit(actual[0][named]), np.signbit(exact[0][named]))
    if name in ODD:
        small = (abs(arguments[0]) < 1) & (abs(arguments[0]) > 1e-30)
        tolerance = bounds.STEP_TOLERANCE[dtype]
        np.testing.assert_allclose(actual[0][small], exact[0][small], rtol=tolerance)


@wide
@pytest.mark.parametrize("name", REFERENCE)
def test_values_slopes_and_special_cases(backend, name, dtype):
    check(backend, name, dtype)


@wide
@pytest.mark.parametrize("cpu", cpus.RUNNABLE)
def test_other_cpus(cpu, dtype):
    with cpus.forced(cpu):
        for name in REFERENCE:
            check(backends.get("host"), name, dtype)


@pytest.mark.parametrize("high", [2, nan])
def test_a_bound_that_is_nan_gives_nan(backend, high):
    v, low = np.array([0.0, 0.0, 3.0]), np.array([nan, 1, 1])
    step = post.function(lambda v, low: np.clip(v, low, high), backend.from_numpy(low))
    actual = backend.call("rms_norm", v, var=1, eps=0, post=step)
    np.testing.assert_array_equal(actual, np.clip(v, low, high))


@wide
def test_no_cpu_calls_a_library(dtype):
    def own_formulas(v):
        return np.cos(v) + np.arctan(v) % np.log2(v) + np.log10(v)

    plan.forget_all()
    with mock.patch.object(build, "compiled", wraps=build.compiled) as compiled:
        xnorm.rms_norm(np.ones(9, dtype), var=1, post=own_formulas)
    for target in map(cpus.TARGETS.get, ["sse2", "avx512", "neon"]):
        source, *_ = build.generate(compiled.call_args.args[0], target)
        assert not re.search(r"^\s+(callq?|blr?)\s", cpus.assembly(source, target), re.M)


@backends.on_kernels
@wide
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_huge_angle_leaves_its_neighbours_alone(backend, name, dtype, rng):
    v = rng.normal(0, 100, domain(name, dtype).shape[1]).astype(dtype)
    ordinary = rng.random(v.size) < 0.9
    mixed = np.where(ordinary, v, v * 1e30)
    for alone, beside in zip(*(evaluated(backend, name, a) for a in (v, mixed)), strict=True):
        bounds.assert_same_bits(beside[ordinary], alone[ordinary])


@backends.on_kernels
@wide
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_peaks_stay_within_one(backend, name, dtype, rng):
    """Or else sqrt(1 - sin(v)**2) would be NaN."""
    size = domain(name, dtype).shape[1]
    near = rng.normal(0, 3 * math.sqrt(np.finfo(dtype).eps), size)
    v = (np.pi / 2 * rng.integers(-4, 5, size) + near).astype(dtype)
    assert [abs(result).max() for result in evaluated(backend, name, v)] == [1, 1]


@backends.on("host")
@wide
@pytest.mark.parametrize(("name", "base"), [("log2", 2), ("log10", 10)])
def test_logarithms_of_powers_are_whole(backend, name, base, dtype):
    most = int(math.log(np.finfo(dtype).max, base)) - 1
    whole = np.arange(-most, most + 1)
    v = np.array([base**n for n in whole.tolist()], float).astype(dtype)
    np.testing.assert_array_equal(evaluated(backend, name, v)[0], whole)


@wide
@pytest.mark.parametrize("name", [name for name in UNARY if OPERATIONS[name].slopes[0]])
def test_a_library_that_differentiates_a_formula_finds_its_slope(name, dtype):
    torch = pytest.importorskip("torch")
    from array_api_compat import torch as xp

    arguments = domain(name, dtype)
    v = torch.tensor(arguments[0], requires_grad=True)
    OPERATIONS[name].value(ArrayMath(xp, dtype, "cpu"), v).sum().backward()
    value, slope = exactly(name, arguments)
    # The chain rule passes through twice the slope of sinh and cosh.
    finite = np.isfinite(np.array([arguments[0], value, 2 * slope], dtype)).all(axis=0)
    assert_accurate(name, v.grad.numpy()[finite], slope[finite], dtype)


@pytest.mark.parametrize("name", [name for name in SEVERAL if OPERATIONS[name].slopes[0]])
def test_a_library_finds_the_slopes_at_ties_and_jumps(name):
    torch = pytest.importorskip("torch")
    from array_api_compat import torch as xp

    points = itertools.product([-2, -1.5, 0, 1, 2], repeat=len(SEVERAL[name]) - 1)
    arguments = np.transpose(list(points))
    tensors = [torch.tensor(row, requires_grad=True) for row in arguments]
    value = OPERATIONS[name].value(ArrayMath(xp, "float64", "cpu"), *tensors)
    slopes = torch.autograd.grad(value.sum(), tensors, materialize_grads=True)
    exact = exactly(name, arguments)
    finite = np.isfinite(exact).all(axis=0)
    for got, wanted in zip(slopes, exact[1:], strict=True):
        assert_accurate(name, got.numpy()[finite], wanted[finite], "float64")
