"""What a mask or a skipped NaN leaves out adds nothing to a gradient that a library derives.

Each is compared with the gradient of the same call on the remaining elements alone.
"""

import numpy as np
import pytest

import xnorm
from tests.support.samples import normal
from xnorm import post

pytestmark = pytest.mark.thorough

WHERE = np.array([[True, True, True, True, False], [False] * 5])
KEPT = np.s_[:1, :4]


@pytest.fixture(params=["torch.func", "torch.autograd", "jax"])
def gradients(request):
    """Gives the gradients of a function's sum by each of its arrays."""
    if request.param == "jax":
        jax = pytest.importorskip("jax")
        return lambda f, *arrays: jax.jit(jax.grad(lambda a: f(*a).sum()))(arrays)
    torch = pytest.importorskip("torch")

    def of_tensors(f, *arrays):
        tensors = [torch.tensor(a) for a in arrays]
        if request.param == "torch.func":
            return torch.func.grad(lambda a: f(*a).sum())(tensors)
        total = f(*(t.requires_grad_() for t in tensors)).sum()
        return torch.autograd.grad(total, tensors, materialize_grads=True)

    return of_tensors


def assert_left_out(gradients, f, arrays, where=WHERE):
    found = gradients(lambda *a: f(*a, where=where.tolist()), *arrays)
    expected = gradients(f, *(a[KEPT] for a in arrays))
    for whole, part in zip(found, expected, strict=True):
        padded = np.zeros(whole.shape, "float32")
        padded[KEPT] = np.asarray(part)
        assert np.isfinite(padded).all()
        np.testing.assert_allclose(np.asarray(whole), padded, rtol=1e-4, atol=1e-4)


def holed(rng, count):
    return np.where(WHERE, np.abs(normal(rng, (count, 2, 5))) + 1, np.float32("nan"))


CALLS = {
    "divide": lambda x, a, b, **o: xnorm.layer_norm(x, b[0], post=post.divide(a), **o),
    "roots": lambda x, a, b, **o: xnorm.rms_norm(x, b[0], post=["sqrt", "log", post.pow(-1)], **o),
    "gate": lambda x, a, b, **o: xnorm.layer_norm(x, post=post.gate(a, "log"), **o),
    "pre": lambda x, a, b, **o: xnorm.layer_norm(x, b[0], pre=["log", post.divide(a)], **o),
    "backward": lambda x, a, b, **o: (
        xnorm.layer_norm_backward(a, x, b[0], pre=["log"], post=post.divide(b), **o).dx * 3
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_steps_with_no_derivative_at_a_masked_element(gradients, name, rng):
    assert_left_out(gradients, CALLS[name], holed(rng, 3))


@pytest.mark.parametrize("unused", [np.nan, np.inf, -1, 0])
def test_given_statistics_of_a_masked_slice(gradients, unused, rng):
    def f(x, weight, mean, var, **options):
        return xnorm.layer_norm(x, weight[0], mean=mean, var=var, eps=0, **options)

    statistics = np.float32([[[0.5], [unused]], [[2], [unused]]])
    assert_left_out(gradients, f, [*holed(rng, 2), *statistics])


def test_the_norm_of_a_masked_slice(gradients, rng):
    assert_left_out(gradients, xnorm.l2_norm, holed(rng, 1))


STATISTICS = {
    "standardize": lambda x, **o: xnorm.standardize(x, correction=1, **o)[KEPT] ** 3,
    "moments": lambda x, **o: sum(xnorm.moments(x, correction=1, **o))[:1],
}


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("left", [0, 1])
@pytest.mark.parametrize("skip_nan", [False, True])
def test_too_short_a_slice_that_the_loss_never_reads(gradients, name, left, skip_nan, rng):
    (x,) = holed(rng, 1)
    x[1, :left] = 2

    def f(x, where=None):
        return STATISTICS[name](x, skip_nan=skip_nan, where=None if skip_nan else where)

    assert_left_out(gradients, f, [x], x == x)
