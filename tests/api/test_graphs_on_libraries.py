"""Fused and defined functions under the transforms of JAX and of torch.func."""

import numpy as np
import pytest
from array_api_compat import array_namespace
from numpy.testing import assert_allclose

import xnorm
from tests.support.plain_functions import SHAPES, bias_norm, entropy, regrouped
from tests.support.processes import run

jax = pytest.importorskip("jax")
torch = pytest.importorskip("torch")

pytestmark = pytest.mark.thorough


@pytest.fixture(params=["jax", "torch"])
def library(request):
    """Its transforms, and what makes its arrays."""
    if request.param == "torch":
        yield torch.func, torch.tensor
    else:
        with jax.enable_x64():
            yield jax, jax.numpy.asarray


def compare(library, way, f, rng):
    transforms, convert = library
    arrays = [convert(rng.standard_normal(shape)) for shape in SHAPES[f]]
    compiled = jax.jit if transforms is jax else lambda g: g
    found, expected = (compiled(way(transforms, g))(*arrays) for g in (xnorm.fuse(f), f))
    assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("f", SHAPES)
def test_gradients(library, f, rng):
    last = len(SHAPES[f]) - 1
    compare(library, lambda t, g: t.grad(lambda *a: (g(*a) ** 3).sum(), last), f, rng)


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_second_derivatives_in_every_order_of_modes(library, outer, inner, rng):
    def way(transforms, g):
        by_weight = getattr(transforms, inner)(lambda *a: (g(*a) ** 3).sum(), 1)
        return getattr(transforms, outer)(by_weight, 1)

    compare(library, way, regrouped, rng)


def test_a_third_derivative(library, rng):
    def way(t, g):
        return lambda x: t.grad(t.grad(t.grad(lambda s: g(s * x))))(x[0, 0, 0])

    compare(library, way, entropy, rng)


def test_an_argument_that_a_batch_shares_gets_the_sum(library, rng):
    def way(t, g):
        return t.grad(
            lambda *a: (t.vmap(t.vmap(g, (0, None, None)), (1, None, None))(*a) ** 3).sum(), 1
        )

    compare(library, way, bias_norm, rng)


def test_a_branch_that_is_not_taken_passes_no_nan(library):
    transforms, convert = library

    @xnorm.fuse
    def rooted(x):
        xp = array_namespace(x)
        return xp.sum(xp.where(x > 0, xp.sqrt(x), 0.0))

    for derivative in transforms.grad, transforms.jacfwd:
        assert derivative(rooted)(convert(np.array([-1.0, 0.0, 4.0]))).tolist() == [0, 0, 0.25]


@pytest.mark.parametrize(("mean", "std"), [(1e6, 1), (0, 1e30), (1e-25, 1e-28)])
def test_a_deviation_at_any_mean_and_magnitude(library, mean, std, rng):
    transforms, convert = library
    x = rng.normal(mean, std, 200).astype("float32")
    exact, f = x.astype(float), xnorm.fuse(lambda x: array_namespace(x).std(x))
    assert_allclose(f(convert(x)), exact.std(), rtol=1e-6)
    scores = (exact - exact.mean()) / exact.std()
    assert_allclose(transforms.grad(f)(convert(x)) * x.size, scores, atol=2e-6)


def test_in_the_loops_of_jax(rng):
    def gradient(f):
        def loss(x):
            step = jax.checkpoint(lambda v, _: (f(3 * v), None))
            return jax.lax.scan(step, x, length=2)[0][0, 0]

        return jax.jit(jax.grad(loss))(x)

    x = rng.standard_normal((2, 5), "float32")
    assert_allclose(gradient(xnorm.softmax), gradient(jax.nn.softmax), atol=1e-6)


def test_on_two_devices_of_jax():
    script = """
        import jax, numpy as np, xnorm
        from jax.sharding import AxisType, PartitionSpec as P
        from tests.support.plain_functions import SHAPES, bias_norm

        rng = np.random.default_rng(0)
        x, *others = [rng.standard_normal(shape, "float32") for shape in SHAPES[bias_norm]]

        def check(way, x):
            def gradients(f):
                return jax.jit(jax.grad(lambda *a: (way(f)(*a) ** 3).mean(), (0, 1)))(x, *others)
            for a, b in zip(gradients(xnorm.fuse(bias_norm)), gradients(bias_norm)):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)

        mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
        specs = {"in_specs": (P("d"), P(), P()), "out_specs": P("d")}
        check(lambda f: jax.shard_map(f, mesh=mesh, **specs), x)
        jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,)))
        for spec in P("d"), P(None, None, "d"):
            check(lambda f: f, jax.device_put(x, spec))
    """
    run(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
