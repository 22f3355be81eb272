"""The kernels' short ways to divide give the very bits of a true division."""

import pickle
import struct

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import backends, emulator, ptx
from tests.support.bounds import assert_same_bits
from tests.support.cuda_tools import emulating
from xnorm._cuda.layouts import divisor

TINY = np.finfo(np.float32).tiny


def test_a_multiplier_and_a_shift_divide_any_index(rng):
    powers = [2**bits + more for bits in range(1, 30) for more in (-1, 0, 1)]
    for size in [*range(1, 300), *powers, *rng.integers(1, 2**29, 300).tolist()]:
        _, multiplier, shift = struct.unpack("qII", divisor(size))
        last = (2**31 - 1) // size * size
        for i in (0, size - 1, size, last - 1, last, 2**31 - 1):
            assert i * multiplier >> shift == i // size


@pytest.fixture(params=[None, *(pytest.param(sm, marks=pytest.mark.thorough) for sm in (80, 100))])
def records(request):
    """The launches run on the emulator, or as the PTX for an architecture."""
    with ptx.interpreting(request.param) if request.param else emulating() as machine:
        yield machine


def divided(x, divisors):
    """Each row by its divisor. With a variance of 1, the norm leaves x as it is."""
    steps = [("divide", divisors[:, None])]
    return backends.get("cuda").call("rms_norm", x, var=np.ones((), x.dtype), eps=0, post=steps)


def flushed(v):
    return np.where(abs(v) < TINY, v * 0, v)


def assert_true_quotients(x, divisors, records):
    with np.errstate(all="ignore"):
        expected = flushed(flushed(x) / flushed(divisors)[:, None])
    found = divided(x, divisors)
    assert "= divided_by_shared(" in records.launches[-1].source
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(*(np.signbit(v[v == v]) for v in (found, expected)))


def test_quotients_that_lie_nearest_to_a_tie(records, rng):
    """The whole numbers x and d make one if x * 2**bits is a little off an odd multiple of d."""
    divisors = [2**24 - 1, 2**23 + 1, *(2 * rng.integers(2**22, 2**23, 300) + 1).tolist()]
    off = [(bits, by) for bits in (24, 25) for by in range(-7, 8, 2)]
    x = np.array(
        [[by * pow(2, -bits, d) % d + d * (bits == 24) for bits, by in off] for d in divisors]
    )
    x, divisors = x.astype(np.float32), np.float32(divisors)
    for power in (-149, -126, -100, -24, 40, 102):
        assert_true_quotients(np.ldexp(x, power), np.ldexp(divisors, power // 2), records)


def test_quotients_at_every_magnitude_and_of_special_values(records, rng):
    edges = np.float32([0, 1e-40, TINY, 2.0**-66, 1, 3, 2.0**127, 3.4e38, np.inf, np.nan])
    any_bits = rng.integers(0, 2**32, 400, np.uint32).view(np.float32)
    values = np.concatenate([edges, -edges, any_bits[any_bits == any_bits]])
    assert_true_quotients(np.tile(values, (len(values), 1)), values, records)


@pytest.mark.parametrize("function", ["elementwise", "rms_norm"])
def test_a_constant_in_an_expression_divides_exactly(records, function, rng):
    """From sm_100 on, NVRTC would multiply by the rounded reciprocal."""
    stored = pickle.dumps(xnorm.post.function(lambda v: v / abs(v)), protocol=0)
    step = pickle.loads(stored.replace(b"divide v t0", b"divide v 7.0"))
    x = rng.normal(size=(4, 64)).astype(np.float32)
    there, one = emulator.to_device(x), emulator.to_device(np.float32(1))
    if function == "elementwise":
        y = xnorm.elementwise(there, step)
    else:
        y = xnorm.rms_norm(there, var=one, eps=0, post=step)
    assert_same_bits(emulator.to_host(y), x / np.float32(7))
