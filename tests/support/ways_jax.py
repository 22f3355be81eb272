"""The ways in which JAX can run a row of `product.py`, in its default float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from tests.support import product

WAYS = {}


def way(name, *kinds):
    return product.way(WAYS, name, "jax", *kinds)


def of_variables(row, function):
    """A function from the variables to the loss and the results, and its argument."""
    named = {name: jnp.asarray(product.INPUTS[name]) for name in row.names}

    def loss(variables):
        results = function(*(named | dict(zip(row.variables, variables, strict=True))).values())
        return row.loss(results, jnp.sin), results

    return loss, [named[name] for name in row.variables]


def directions_of(row):
    return [jnp.asarray(product.direction(name)) for name in row.variables]


def as_arrays(**found):
    return {kind: list(map(np.asarray, arrays)) for kind, arrays in found.items()}


def trained(row, function, wrap=jax.jit):
    loss, variables = of_variables(row, function)
    gradients, results = wrap(jax.grad(loss, has_aux=True))(variables)
    return as_arrays(results=results, gradients=gradients)


@way("eager")
def _(row):
    return trained(row, row.bound(), wrap=lambda function: function)


@way("jit, second derivative")
def _(row):
    loss, variables = of_variables(row, row.bound())

    def along(variables):
        gradients, results = jax.grad(loss, has_aux=True)(variables)
        return sum(map(jnp.vdot, gradients, directions_of(row))), (gradients, results)

    second, (gradients, results) = jax.jit(jax.grad(along, has_aux=True))(variables)
    return as_arrays(results=results, gradients=gradients, second=second)


@way("jvp", "forward mode")
def _(row):
    loss, variables = of_variables(row, row.bound())
    along = jax.jit(lambda *pair: jax.jvp(loss, pair[:1], pair[1:], has_aux=True))
    _, tangent, results = along(variables, directions_of(row))
    return as_arrays(results=results, tangent=[tangent])


@way("vmap of a checkpoint")
def _(row):
    def second(*inputs):
        pairs = [jnp.stack([jax.lax.stop_gradient(a)[::-1], a]) for a in inputs]
        return [y[1] for y in jax.vmap(jax.checkpoint(row.bound()))(*pairs)]

    return trained(row, second)


@way("shard_map")
def _(row):
    """Each device has a copy of the inputs of its own, which vary over the mesh."""
    mesh, by_device = Mesh(np.array(jax.devices()), ["devices"]), PartitionSpec("devices")

    @jax.shard_map(mesh=mesh, in_specs=by_device, out_specs=by_device)
    def on_each(inputs):
        return [y[None] for y in row.bound()(*(a[0] for a in inputs))]

    def last(*inputs):
        return [y[-1] for y in on_each([jnp.stack([a] * mesh.size) for a in inputs])]

    return trained(row, last)
