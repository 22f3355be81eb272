"""Exponents that end in .5 are part of a kernel, and give what NumPy's power does."""

import numpy as np
import pytest

import xnorm
from tests.support.bounds import STEP_TOLERANCE
from xnorm import post

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BASES = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -2, -1e-3, 1, 4, 1e-4, 0.3, 777])
thorough = pytest.mark.thorough
EXPONENTS = [0.5, *[pytest.param(p, marks=thorough) for p in (-0.5, 1.5, -2.5, np.float32(3.5))]]


def assert_as(found, expected):
    np.testing.assert_allclose(found, expected, rtol=STEP_TOLERANCE["float32"])
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("p", EXPONENTS)
def test_a_step_and_its_gradient(backend, p):
    step, exact = post.function(lambda v: v**p), BASES.astype(np.float64)
    assert not step.arguments
    assert_as(backend.call("elementwise", BASES, step), exact ** float(p))
    dx = backend.call("elementwise_backward", np.ones_like(BASES), BASES, step)
    slope = 0.5 / np.sqrt(exact) if p == 0.5 else p * exact ** np.full_like(exact, p - 1)
    np.testing.assert_allclose(dx, slope, rtol=STEP_TOLERANCE["float32"])


@pytest.mark.parametrize("p", EXPONENTS)
def test_a_fused_function(p):
    assert_as(xnorm.fuse(lambda v: v**p)(BASES), BASES.astype(np.float64) ** float(p))


@thorough
@pytest.mark.parametrize("p", [0.5, -0.5, 1.5, 2.5])
def test_a_fused_function_of_tensors_and_its_derivatives(p):
    torch = pytest.importorskip("torch")

    def derivatives(f, bases):
        v = torch.tensor(bases, requires_grad=True)
        (slope,) = torch.autograd.grad((y := f(v)).sum(), v, create_graph=True)
        return [one.detach().numpy() for one in (y, slope, *torch.autograd.grad(slope.sum(), v))]

    def f(v):
        return v**p

    assert_as(xnorm.fuse(f)(torch.tensor(BASES)).numpy(), f(torch.tensor(BASES)).numpy())
    bases = np.float32([0, 1e-3, 0.3, 4, 777])
    np.testing.assert_allclose(derivatives(xnorm.fuse(f), bases), derivatives(f, bases), rtol=4e-6)


def test_any_other_exponent_is_an_argument():
    steps = [post.function(lambda v, p=p: v**p) for p in (0.3, 0.51, 6.5)]
    assert len({step.expression for step in steps}) == 1
    assert [step.arguments for step in steps] == [(0.3,), (0.51,), (6.5,)]


@pytest.mark.parametrize(
    ("number", "factor"),
    [(4, 8), (0.25, 0.125), (-4.0, np.nan), (np.float32(4), 8), (np.int64(4), 8)],
)
def test_a_power_of_a_number(number, factor):
    y = xnorm.elementwise(np.ones(2, np.float32), post.function(lambda v, a: v * a**1.5, number))
    np.testing.assert_array_equal(y, [factor] * 2)
