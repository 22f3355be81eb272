"""Which elementwise calls are a `cupy.ElementwiseKernel`. on_libcuda.py has the real CuPy's."""

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.cuda_tools import emulated  # noqa: F401
from tests.support.emulator import to_device, to_host
from tests.support.samples import normal
from xnorm import post

# ruff: noqa: F811


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def kinds(machine):
    """For each launch since the last time, whether it was an ElementwiseKernel."""
    found = [launch.name.startswith("xnorm_elementwise") for launch in machine.launches]
    machine.reset()
    return found


def test_only_elements_that_stand_alone(emulated, rng):
    dy, x, z = map(to_device, normal(rng, (3, 4, 64)))
    xnorm.elementwise(x, post.gate(z))
    xnorm.elementwise_backward(dy, x, post.gate(z), return_operand_grads=True)
    xnorm.elementwise_backward(dy, x, post.gate(z[0]))
    assert kinds(emulated) == [True] * 3
    xnorm.elementwise_backward(dy, x, post.gate(z[0]), return_operand_grads=True)
    xnorm.elementwise(x, post.gate(z), dtype="int8", dynamic_scale=True)
    assert set(kinds(emulated)) == {False}


@pytest.mark.parametrize(("dtype", "result"), [("float16", "int8"), ("float64", "bfloat16")])
def test_a_misaligned_view_gets_the_same_bits_from_a_raw_kernel(emulated, dtype, result, rng):
    cuda, x = backends.get("cuda"), normal(rng, (4, 67), dtype)
    options = {"steps": [("silu",), ("multiply", 100)], "dtype": result}
    y = check(cuda, "elementwise", x, **options)
    assert_same_bits(cuda.call("elementwise", misaligned(x), **options), y)
    assert kinds(emulated) == [True, False]


def test_more_arrays_than_its_parameters_hold(emulated):
    x = np.ones((2,) * 8, "float32")
    operands = np.indices(x.shape, "float32", sparse=True) * 4
    y = xnorm.elementwise(to_device(x), [post.add(to_device(each)) for each in operands])
    np.testing.assert_array_equal(to_host(y), sum(operands, x))
    assert kinds(emulated) == [False]


def test_numbers_are_arguments(emulated):
    x = to_device(np.ones(3, "float32"))
    results = [to_host(xnorm.elementwise(x, post.multiply(n)))[0] for n in (0.375, -7, 1e300)]
    assert results == [0.375, -7, np.inf]
    assert len({launch.source for launch in emulated.launches}) == 1
    assert list(emulated.ranges) == ["elementwise"] * 3


def test_it_runs_on_the_device_of_x(emulated, rng):
    y = xnorm.elementwise(to_device(normal(rng, 9), device=1), "relu")
    assert (y.data.device_id, emulated.launches[-1].device) == (1, 1)


def test_a_sum_that_is_folded_takes_no_second_pass(emulated, rng):
    dy, x = map(to_device, normal(rng, (2, 40, 64)))
    steps = [post.multiply(to_device(normal(rng, shape))) for shape in (1, 64)]
    xnorm.elementwise_backward(dy, x, steps, return_operand_grads=True)
    reads_operands = [
        "at.post0_" in each.source for each in emulated.launches if "apply" in each.name
    ]
    assert reads_operands == [True, False]
