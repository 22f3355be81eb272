"""What NVRTC makes of the kernels is right, on each architecture."""

import functools
import itertools

import numpy as np
import pytest

pytest.importorskip("cupy")

from tests.api import test_block_formats as formats
from tests.api import test_cases as hard
from tests.api import test_float8 as float8
from tests.support import backends, emulator, ptx
from tests.support.bounds import assert_same_bits
from tests.support.formats import FORMATS, varied
from tests.support.ptx import carried, each_architecture
from xnorm._check import cuda, families, functions

pytestmark = pytest.mark.thorough


def disagreement(call):
    results = [emulator.to_host(array) for array in families.evaluate(call, cuda.upload)]
    return families.disagreement(results, families.evaluate(call))


@each_architecture
@pytest.mark.parametrize("call", list(itertools.chain(*families.CALLS.values())))
def test_a_call_of_the_self_check(call, architecture):
    with ptx.interpreting(architecture) as machine:
        assert disagreement(call) is None
        assert architecture >= 90 or not any("cluster" in one.name for one in machine.launches)


@each_architecture
@pytest.mark.parametrize("call", families.CALLS["rows backward"])
def test_blocks_that_step_through_many_rows(call, architecture):
    """As they do on a small part of a device, or with a larger batch."""
    with ptx.interpreting(architecture) as machine:
        machine.multiprocessors = 2
        assert disagreement(call) is None


@each_architecture
def test_a_backward_pass_that_only_sums_gradients(architecture):
    """Operands whose shapes cross take a pass each, and only the last one projects."""
    call = (
        "layer_norm_backward(float32[5, 4, 24], float32[5, 4, 24], return_operand_grads=True,"
        " post=[post.multiply(float32[4, 24]), post.multiply(float32[5, 1, 24])])"
    )
    with ptx.interpreting(architecture):
        assert disagreement(call) is None


@pytest.fixture(scope="module")
def smaller_batch():
    """The batch decides no kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "SHAPE", (2, *functions.SHAPE[1:]))
        patch.setattr(functions, "REPEATS", 1)
        yield functions.by_name.__wrapped__()


@each_architecture
def test_the_functions_of_the_self_check(architecture, smaller_batch, monkeypatch):
    monkeypatch.setattr(functions, "by_name", lambda: smaller_batch)
    with ptx.interpreting(architecture):
        backend = functions.Backend(emulator.to_device, emulator.to_host)
        errors = {name: functions.measure(name, backend).error for name in smaller_batch}
    assert all(error <= functions.TOLERANCE for error in errors.values()), errors


@each_architecture
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_block_format_has_the_host_s_bits(form, dtype, architecture, rng):
    x = varied(rng, (130, 1000), dtype)
    expected = form.call(backends.get("host"), "elementwise", x, None)
    with ptx.interpreting(architecture):
        assert_same_bits(form.call(backends.get("cuda"), "elementwise", x, None), expected)


@each_architecture
@pytest.mark.parametrize("block", [True, 32], ids=["rows", "blocks"])
@pytest.mark.parametrize("dtype", ["int8", *backends.FLOAT8])
def test_float32_scales_have_the_host_s_bits(dtype, block, architecture, rng):
    def scaled(backend):
        out = np.zeros(x.shape, dtype)
        return backends.get(backend).call("elementwise", x, None, out=out, dynamic_scale=block)

    x = varied(rng, (64, 256))
    with ptx.interpreting(architecture):
        assert_same_bits(scaled("cuda"), scaled("host"))


test_a_short_last_block = carried(formats.test_the_bits_with_a_short_last_block)
test_ties_and_the_edges_of_a_scale = carried(formats.test_ties_and_the_edges_of_a_scale)
test_the_bytes_of_nan_and_infinity = carried(formats.test_zeros_nan_and_infinity_have_their_bytes)
test_a_format_after_an_add_and_a_norm = carried(formats.test_after_an_add_and_a_norm)
test_a_format_at_every_kind_of_width = carried(formats.test_every_kind_of_width)
test_tiled_scales = carried(formats.test_tiled_scales_at_any_batch)
test_long_blocks = carried(formats.test_long_blocks_with_a_short_last_one)
test_every_float8_is_read = carried(float8.test_every_value_is_read_exactly, float8.CudaWithOut)
test_every_rounding_to_float8 = carried(float8.test_every_rounding, float8.CudaWithOut)

test_large_mean_channels_last = carried(hard.test_large_mean_channels_last)
test_outlier_in_long_slices = carried(hard.test_outlier_in_long_slices)
test_long_constant_slices = carried(hard.test_long_constant_slices)
test_overflow_in_long_slices = carried(hard.test_overflow_and_underflow_in_long_slices)
test_one_huge_value_in_place = carried(hard.test_one_huge_value_in_place)
test_nan_and_infinity = carried(hard.test_nan_and_infinity_stay_in_their_slice)

# NVRTC has one compiler for sm_80 and sm_90, and another from sm_100 on. With short slices, the two
# targets of a compiler differ only in conversions, which the tests above cover.
by_compiler = functools.partial(carried, slow=(80, 100))

test_known_values = by_compiler(hard.test_known_values)
test_large_mean = by_compiler(hard.test_large_mean)
test_outlier = by_compiler(hard.test_outlier)
test_constant_slices = by_compiler(hard.test_constant_slices)
test_overflow_and_underflow = by_compiler(hard.test_overflow_and_underflow)
test_saved_statistics_that_overflowed = by_compiler(hard.test_saved_statistics_that_overflowed)
test_dx_is_in_range_where_rstd_is_not = by_compiler(hard.test_dx_is_in_range_where_rstd_is_not)
test_extreme_dy_and_weight = by_compiler(hard.test_extreme_dy_and_weight)
test_zero_slices = by_compiler(hard.test_zero_slices)
test_l2_below_eps = by_compiler(hard.test_below_eps_l2_is_a_plain_division)
test_slices_of_one = by_compiler(hard.test_slices_of_one)
