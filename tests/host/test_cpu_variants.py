"""The host kernels on other CPUs: run where this one can stand in, and else only compiled."""

import re
from unittest import mock

import numpy as np
import pytest

import xnorm
from tests.support import backends, cpus, reference_post
from tests.support.bounds import STEP_TOLERANCE, assert_same_bits, assert_within, check
from tests.support.float8 import float8, roundings
from tests.support.formats import FORMATS, varied
from tests.support.host_checks import check_dropout, check_rotation, check_spaced, check_transposed
from tests.support.samples import GEOMETRIES, OPERATIONS, Case, each, normal
from tests.support.steps import CHAINS, SHAPE, sweep, value_and_derivative
from xnorm import post
from xnorm._core import plan
from xnorm._host import launcher, pool
from xnorm._host.kernel import build
from xnorm._host.kernel.lines import Access
from xnorm._host.kernel.variant import Family

pytestmark = pytest.mark.thorough

HOST = backends.get("host")
HAS_AVX512 = cpus.NATIVE.has("avx512f")
halves = pytest.mark.parametrize("half", ["float16", "bfloat16"])
wide = pytest.mark.parametrize("dtype", ["float32", "float64"])


# Where AVX2 is this CPU's best, every other test already runs on it.
@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name == "avx2" and not HAS_AVX512))
        for name in cpus.RUNNABLE
    ]
)
def cpu(request):
    with cpus.forced(request.param), mock.patch.object(build, "compiled", wraps=build.compiled):
        yield
        targets = {call.args[1] for call in build.compiled.call_args_list}
    assert targets == {cpus.TARGETS.get(request.param, cpus.NATIVE)}


def converted(x, dtype):
    """With a variance of 1, a kernel only converts."""
    return xnorm.rms_norm(x, var=1, eps=0, dtype=dtype)


def assert_same_numbers(actual, expected):
    """Zeros keep their sign. A NaN may lose its sign and payload."""
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@each(GEOMETRIES, "rows", "columns", "groups_last")
def test_families_and_dtypes(cpu, case, dtype, rng):
    case = case._replace(shape=(*case.shape[:-1], 3 * 19))
    case.check(HOST, rng, normal(rng, case.shape, dtype, mean=3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.usefixtures("always_bypassing")
def test_small_images_and_rows_past_the_caches(cpu, dtype, rng):
    for case in (Case("batch_norm", (13, 32, 3, 3)), Case("layer_norm", (7, 72))):
        case.check(HOST, rng, normal(rng, case.shape, dtype, mean=3))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotations(cpu, interleaved, rng):
    """Each width of step has pairs to turn, and elements are left beyond them."""
    x, dy = normal(rng, (2, 5, 2 * 23 + 11), "bfloat16")
    steps = [("rotate", *normal(rng, (2, 5, 23)), {"width": 46, "interleaved": interleaved})]
    check_rotation(HOST, x, dy, steps)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_block_formats(cpu, form, rng):
    x = varied(rng, (11, 9 * 32 + 10))
    for each_order in (x, np.asfortranarray(x)):
        assert_same_bits(form.call(HOST, "elementwise", each_order, None), form.quantize(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_dropout(cpu, dtype, rng):
    check_dropout(HOST, *normal(rng, (2, 5, 64 + 32 + 8 + 3), dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_transposed_and_spaced_arrays(cpu, dtype, rng):
    check_transposed(HOST, rng, dtype)
    check_spaced(HOST, rng, dtype)


@each(OPERATIONS, "rows", "rms_columns", "l2_rows", "groups_first")
@pytest.mark.parametrize(("mean", "std"), [(1e6, 1), (0, 1e36), (1e-30, 1e-35)])
def test_hard_values(cpu, case, mean, std, rng):
    x = normal(rng, case.shape, mean=mean, std=std)
    check(HOST, case.function, x, eps=0, **case.options(rng))


@wide
@pytest.mark.parametrize("name", CHAINS)
def test_chains_of_all_steps(cpu, dtype, name, rng):
    v = normal(rng, SHAPE, dtype, std=1.5)
    tolerance = len(CHAINS[name]) * STEP_TOLERANCE[dtype]
    actual, exact = (
        value_and_derivative(HOST, CHAINS[name], v),
        reference_post.apply(CHAINS[name], v),
    )
    np.testing.assert_allclose(actual, exact, rtol=tolerance, atol=tolerance)


@wide
@pytest.mark.parametrize("name", ["round", "exp", "log"])
def test_steps_that_work_on_bits(cpu, dtype, name):
    v = sweep(dtype)
    exact, _ = reference_post.apply([(name,)], v)
    slack = 0 if name == "round" else STEP_TOLERANCE[dtype] * np.maximum(1, abs(exact))
    assert_within(name, xnorm.rms_norm(v, var=1, eps=0, post=name), exact, slack, dtype)


@halves
def test_every_half_is_read_exactly(cpu, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    assert_same_numbers(converted(every, "float32"), every)


@halves
@wide
def test_every_rounding_to_a_half(cpu, half, dtype):
    """Each half, each tie between two, and the numbers beside the ties, up to the overflow."""
    infinity = np.array(np.inf, half).view(np.uint16)
    bits = np.arange(infinity, dtype=np.uint16)
    exact = bits.view(half).astype(np.float64)
    steps = np.diff(exact)
    ties = (exact + np.append(steps, steps[-1]) / 2).astype(dtype)
    values = [exact, np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)]
    values.append([np.finfo(dtype).max, np.inf, np.nan])
    nearest = [bits, bits, bits + bits % 2, bits + 1, infinity + np.uint16([0, 0, 1])]
    values, nearest = np.concatenate(values).astype(dtype), np.concatenate(nearest)
    for sign, sign_bit in [(1, 0), (-1, 0x8000)]:
        assert_same_numbers(converted(sign * values, half), (nearest | sign_bit).view(half))


@float8
def test_every_float8_is_read_and_rounded_to(cpu, narrow):
    every = np.arange(256, dtype=np.uint8).view(narrow)
    assert_same_numbers(converted(every, "float32"), every)
    for values, nearest in (roundings(narrow, dtype) for dtype in ("float32", "float64")):
        assert_same_numbers(converted(values, narrow), nearest)


@pytest.mark.parametrize("byte", ["int8", "uint8"])
def test_every_byte_is_read_and_rounded_to(cpu, byte):
    every = np.arange(256).astype(byte)
    np.testing.assert_array_equal(converted(every, "float32"), every)
    values = np.float32([*np.arange(-300, 300, 0.25), 1e30, -1e30, np.inf, -np.inf, np.nan])
    assert_within(byte, converted(values, byte), values.astype(np.float64), 0, byte)


@pytest.fixture(scope="module")
def variants():
    """Kernels that hold, between them, every family, conversion and function of `Math`."""
    x = {name: np.ones((2, 20, 12), name) for name in (*backends.FLOATS, ">f4", "uint64")}
    steps = ["abs", "sqrt", "log", "elu", "softplus", post.pow(0.3), "round"]
    weight = x["float16"][0, 0]
    plan.forget_all()
    with mock.patch.object(build, "compiled", wraps=build.compiled) as compiled:
        xnorm.rms_norm(x["float16"], var=1, post=steps, dtype="int8")
        xnorm.rms_norm(x["uint64"], var=1, post=steps, dtype="float16")
        xnorm.add_layer_norm(x["bfloat16"], x[">f4"], axis=(1, 2), return_stats=True)
        xnorm.l2_normalize(x["float64"], post=post.multiply(255), dtype="uint8")
        narrow = {"dtype": "float8_e5m2", "dynamic_scale": True, "where": weight > 0}
        xnorm.layer_norm(x["float32"].astype("float8_e4m3fn"), **narrow)
        turning = [post.dropout(0.1, 7), post.rotate(weight[:6], weight[6:])]
        xnorm.rms_norm(x["bfloat16"], post=turning, **FORMATS["NVFP4"].keywords)
        xnorm.group_norm_backward(x["float32"], x["float32"], 3, weight, channel_axis=-1)
        every_third = np.ones((2, 20, 36), "uint8")[..., ::3]
        xnorm.rms_norm(x["float32"], post=post.add(every_third), out=x["float16"].copy("F"))
    plan.forget_all()
    variants = [call.args[0] for call in compiled.call_args_list]
    assert {variant.family for variant in variants} == set(Family)
    return variants


def called(assembly):
    """The functions that machine code calls. The kernels are linked to nothing."""
    return re.findall(r"^\s+(?:callq?|blr?)\s+(\S+)", assembly, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "registers"), [("sse2", "%xmm"), ("avx512", "%zmm"), ("neon", r"\.(4s|2d)\b")]
)
def test_emitted_code_calls_nothing(name, registers, variants):
    target = cpus.TARGETS[name]
    for variant in variants:
        assembly = cpus.assembly(build.generate(variant, target)[0], target)
        assert called(assembly) == []
        # Elements that lie apart are taken 8 at a time.
        gathers = any(array.access is Access.STRIDED for array in variant.arrays)
        assert re.search(registers.replace("z", "y") if gathers else registers, assembly)
        assert name != "sse2" or "%ymm" not in assembly


@pytest.mark.parametrize("name", ["sse2", "avx512", "neon"])
@pytest.mark.parametrize("generate", [pool.generate_serve, launcher.generate])
def test_the_pool_calls_only_addresses_and_python(name, generate):
    target = cpus.TARGETS[name]
    calls = called(cpus.assembly(generate(target), target))
    assert calls
    assert all(re.fullmatch(r'\*\S+|x\d+|"pythonapi:\w+"', callee) for callee in calls)


@pytest.mark.parametrize("name", ["sse2", "neon"])
def test_a_call_to_the_math_library_would_be_seen(name):
    source = (
        "define float @f(float %v) {\n%r = frem float 1.0, %v\n%s = fneg float %r\nret float %s\n}"
    )
    assert called(cpus.assembly(source, cpus.TARGETS[name]))
