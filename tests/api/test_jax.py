"""JAX's own ways to run a call: outside jit, over several devices, and beside NumPy's arrays."""

import ml_dtypes
import numpy as np
import pytest

import xnorm
from tests.support.bounds import judge
from tests.support.processes import run
from tests.support.samples import normal
from xnorm import post

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("way", [lambda f: f, jax.grad, jax.vmap], ids=["plain", "grad", "vmap"])
def test_calls_outside_jit_compile_once(way, caplog):
    x = jnp.array([[1.0, 3.0]])

    def compilations(number):
        def first(x):
            steps = [post.multiply(number), post.add([0, number])]
            return xnorm.layer_norm(x, eps=number, post=steps).ravel()[0]

        caplog.clear()
        with jax.log_compiles():
            way(first)(x)
        np.testing.assert_allclose(first(x), -number / np.sqrt(1 + number), rtol=1e-6)
        return caplog.text.count("Compiling")

    counts = [compilations(number) for number in (0.5, 0.5, 2.0, 3.0)]
    assert counts[0] > 0
    assert counts[1:] == [0, 0, 0]


def test_numpy_arguments_beside_a_jax_x(rng):
    x, residual = normal(rng, (2, 3, 4))
    weight, bias = normal(rng, 4, "float64").astype(">f8"), np.arange(4) * 2**33
    for way in (lambda f: f), jax.jit:
        y = way(lambda a: xnorm.layer_norm(a, weight, bias, where=x > -1))(jnp.asarray(x))
        assert isinstance(y, jax.Array)
        judge(np.asarray(y), "layer_norm", x, weight.astype(float), bias, where=x > -1)
    _, total = xnorm.add_rms_norm(jnp.asarray(x), residual.astype(float))
    np.testing.assert_array_equal(total, x + residual)
    with pytest.raises(TypeError, match="out must be an array of x's library"):
        xnorm.rms_norm(jnp.asarray(x), out=residual)


def test_vmap_measures_again_only_if_it_must(rng):
    x = normal(rng, (2, 2, 3, 64))
    batched = jax.vmap(jax.vmap(xnorm.layer_norm))
    assert " while[" in str(jax.make_jaxpr(batched)(x))
    x[1, 0, 2] += 1e6
    judge(np.asarray(batched(x)), "layer_norm", x)


@pytest.mark.parametrize(("shape", "axis"), [((3, 768), 1), ((2, 2**21), 1), ((2**19, 3), 0)])
def test_means_on_both_sides_of_each_further_step(shape, axis, rng):
    noise = rng.standard_normal(shape)
    noise = (noise - noise.mean(axis, keepdims=True)) / noise.std(axis, keepdims=True)
    for mean in 0.99, 1.01, 5.9, 6.1, 100:
        x = (noise + mean).astype(np.float32)
        judge(np.asarray(xnorm.layer_norm(jnp.asarray(x), axis=axis)), "layer_norm", x, axis=axis)


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, xnorm
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.support.bounds import judge

x, dy = np.random.default_rng(0).standard_normal((2, 4, 8, 6), np.float32)
x[1] += 1e5
weight = np.linspace(1, 2, 6, dtype=np.float32)

def mesh_of(kind):
    return jax.make_mesh((2,), ("d",), axis_types=(kind,))

def check(way, place, name, **options):
    def forward(x):
        return getattr(xnorm, name)(x, **options)
    def gradient(x, dy):
        return jax.vjp(forward, x)[1](dy)[0]
    y = way(forward)(place(x))
    assert y.sharding.is_equivalent_to(place(x).sharding, 3), y.sharding
    judge(np.asarray(y), name, x, **options)
    dx = np.asarray(way(gradient)(place(x), place(dy)))
    judge(xnorm.Gradients(dx, None, None), name + "_backward", dy, x, param_grads=False, **options)
"""
WAYS = {
    "outside_jit": """
mesh = mesh_of(AxisType.Auto)
for spec in P("d"), P(None, None, "d"):
    place = lambda a: jax.device_put(a, NamedSharding(mesh, spec))
    check(lambda f: f, place, "layer_norm", weight=weight)
""",
    "shard_map": """
mesh = mesh_of(AxisType.Auto)
place = lambda a: jax.device_put(a, NamedSharding(mesh, P("d")))
way = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d")))
check(way, place, "layer_norm", weight=weight)
check(way, place, "rms_norm", where=weight < 1.9)
""",
    "explicit_mesh": """
jax.set_mesh(mesh_of(AxisType.Explicit))
for spec in P("d"), P(None, None, "d"):
    place = lambda a: jax.device_put(a, spec)
    check(jax.jit, place, "layer_norm", weight=weight)
    check(lambda f: f, place, "rms_norm", where=weight < 1.9)
    check(jax.jit, place, "group_norm", num_groups=2)
    assert xnorm.layer_norm(place(x[:, :0]), weight).shape == (4, 0, 6)
""",
}


@pytest.mark.parametrize("way", WAYS)
def test_x_on_two_devices(way):
    run(SHARDED + WAYS[way], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def quantizing(x, dtype=ml_dtypes.float8_e4m3fn):
    return xnorm.add_rms_norm(x, x * x, dtype=dtype, dynamic_scale=True)


@pytest.mark.parametrize("way", [lambda f: f, jax.jit, jax.vmap, jax.checkpoint])
def test_dynamic_scale_has_a_gradient_for_the_total_alone(way):
    x = jnp.array([[1.0, -2.0, 3.0]])

    def gradient(result):
        return jax.grad(lambda x: way(quantizing)(x)[result].astype("float32").sum())(x)

    np.testing.assert_array_equal(gradient(1), 1 + 2 * x)
    for result in (0, 2):
        with pytest.raises(TypeError, match="with dynamic_scale, y and the scales have no grad"):
            gradient(result)


def test_dynamic_scale_has_a_tangent_for_the_total_alone():
    x = jnp.array([[1.0, -2.0, 3.0]])
    _, (_, total, scale) = jax.jvp(lambda x: quantizing(x, "int8"), [x], [jnp.ones_like(x)])
    np.testing.assert_array_equal(total, 1 + 2 * x)
    assert np.isnan(scale).all()
