"""Steps in plain Python, on JAX and Dask."""

import pickle

import numpy as np
import pytest

import xnorm
from tests.support.programs import Program
from xnorm import post

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("seed", range(5))
def test_jax_differentiates_random_functions(seed):
    jax, program = pytest.importorskip("jax"), Program(seed)

    def call(v, a, outside):
        return xnorm.elementwise(v, post.function(lambda v, a: program(v, a, outside), a))

    def results(*inputs):
        y, back = jax.vjp(call, *inputs)
        ones = jax.numpy.ones_like(y)
        tangent = jax.jvp(lambda v: call(v, *inputs[1:]), inputs[:1], (ones,))[1]
        return y, tangent, *back(ones)

    y, tangent, *gradients = map(np.asarray, jax.jit(results)(*program.inputs))
    program.check(y, *gradients)
    program.check(y, tangent, *gradients[1:])


def test_jax_arrays_go_on_the_left_and_its_functions_are_refused():
    jnp = pytest.importorskip("jax.numpy")
    a = jnp.arange(3.0)
    np.testing.assert_allclose(xnorm.elementwise(a + 1, lambda v: a / v), [0, 1 / 2, 2 / 3], 1e-6)
    with pytest.raises(TypeError, match="__array_namespace__"):
        post.function(jnp.sin)


@pytest.mark.parametrize("seed", range(2))
def test_a_dask_graph_holds_no_function(seed):
    da, program = pytest.importorskip("dask.array"), Program(seed)
    v, a, b = (da.from_array(one, chunks=20) for one in program.inputs)
    step = post.function(lambda v, a, b: program(v, a, b), a, b)
    dv, others = xnorm.elementwise_backward(da.ones_like(v), v, step, return_operand_grads=True)
    program.check(*da.compute(xnorm.elementwise(v, step), dv, *others))

    # Unlike Dask's cloudpickle, this would refuse a lambda.
    y = pickle.loads(pickle.dumps(xnorm.elementwise(v, lambda v: a * np.sin(v))))
    np.testing.assert_allclose(y.compute(), program.inputs[1] * np.sin(program.inputs[0]))
    dv, others = xnorm.elementwise_backward(v, v, lambda v: a * v, return_operand_grads=True)
    np.testing.assert_allclose(dv.compute(), program.inputs[1] * program.inputs[0])
    assert others == ()
