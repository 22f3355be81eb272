"""What only the generic path does: it is traced, with symbolic sizes too, and differentiated."""

import numpy as np
import pytest

import xnorm
from tests.support.bounds import judge
from tests.support.samples import normal

jax = pytest.importorskip("jax")

pytestmark = pytest.mark.thorough

HARD = {
    "mean_at_five_deviations": lambda rng: normal(rng, (3, 512), mean=5),
    "large_mean": lambda rng: normal(rng, (3, 512), mean=1e6),
    "outlier_first": lambda rng: np.float32([[1e4, *normal(rng, 511)]] * 3),
    "overflow": lambda rng: normal(rng, (3, 512), std=1e30),
    "constant": lambda rng: np.full((3, 512), 1234.567, np.float32),
    "one_ulp_apart": lambda rng: np.float32([[2**24 - 1] + [2**24] * 511] * 3),
}


@jax.jit
def y_and_dx(x, dy):
    return xnorm.layer_norm(x), jax.vjp(xnorm.layer_norm, x)[1](dy)[0]


@pytest.mark.parametrize("name", HARD)
def test_hard_input_under_jit_and_grad(name, rng):
    x, dy = HARD[name](rng), normal(rng, (3, 512))
    y, dx = map(np.asarray, y_and_dx(x, dy))
    judge(y, "layer_norm", x)
    judge(xnorm.Gradients(dx, None, None), "layer_norm_backward", dy, x)


def test_easy_input_is_summed_as_often_as_by_the_plain_formula():
    program = jax.make_jaxpr(xnorm.layer_norm)(np.ones((4, 8), np.float32))
    assert [each.primitive.name for each in program.eqns].count("reduce_sum") == 2


def test_jax_differentiates_skipped_nans_with_a_correction(rng):
    x, dy = normal(rng, (2, 8))
    holed, along = (np.insert(a, 3, np.nan) for a in (x, dy))
    actual = jax.vjp(lambda x: xnorm.standardize(x, correction=1, skip_nan=True), holed)[1](along)
    expected = jax.vjp(lambda x: (x - x.mean()) / x.std(ddof=1), x)[1](dy)
    np.testing.assert_allclose(actual[0], np.insert(expected[0], 3, 0), atol=1e-5)


def test_second_derivatives_in_jax(rng):
    def by_definition(x):
        return (x - x.mean()) / jax.numpy.sqrt(x.var() + 1e-5)

    x = normal(rng, 5)
    actual, expected = (jax.jit(jax.hessian(f))(x) for f in (xnorm.layer_norm, by_definition))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_symbolic_sizes_in_jax(rng):
    def block(x, weight):
        y = xnorm.layer_norm(x, weight, where=x > -1)
        return xnorm.rms_norm(y, weight), xnorm.batch_norm(x), xnorm.moments(x, axis=None)

    batch, width = jax.export.symbolic_shape("batch, width")
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(batch, width), (width,)]]
    exported = jax.export.export(jax.jit(block))(*specs)
    for shape in [(3, 8), (5, 21)]:
        x, weight = (jax.numpy.asarray(normal(rng, each)) for each in (shape, shape[1]))
        pairs = zip(
            *map(jax.tree.leaves, (exported.call(x, weight), block(x, weight))), strict=True
        )
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_symbolic_sizes_in_pytorch():
    torch = pytest.importorskip("torch")
    gradient = torch.func.grad(lambda x: xnorm.layer_norm(x).sin().sum())
    compiled = torch.compile(gradient, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((3, 8), "default"), ((5, 21), "fail_on_recompile")]:
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), gradient(x))
