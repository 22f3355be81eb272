"""The interpreter itself: single instructions against known answers, and small whole kernels."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("cupy")

from tests.support import nvrtc, ptx
from tests.support.bounds import assert_same_bits
from tests.support.emulator import to_device, to_host
from tests.support.float8 import assert_same_numbers, roundings
from tests.support.ptx import launch
from tests.support.ptx.opcodes import TYPES, operation_of

pytestmark = pytest.mark.thorough

NAN, INF, EPS = math.nan, math.inf, 2.0**-23


@np.errstate(all="ignore")
def computed(opcode, *operands):
    """The first result of an instruction."""
    operation = operation_of(opcode)
    pairs = zip(operands, operation.sources, strict=True)
    result = operation.function(*(np.array(a, TYPES[type], ndmin=1) for a, type in pairs))
    return (result[0] if isinstance(result, tuple) else result).astype(TYPES[operation.results[0]])


KNOWN = [
    ("div.s32", -7, 2, -3),
    ("rem.s32", -7, 2, -1),
    ("mul.wide.s32", -(2**31), 3, -3 * 2**31),
    ("mad.wide.u32", 2**32 - 1, 2, 5, 2**33 + 3),
    ("shl.b32", 1, 32, 0),
    ("shl.b16", 1, 2**16, 0),
    ("shr.s32", -8, 200, -1),
    ("shr.b32", 2**31, 31, 1),
    ("shf.l.wrap.b32", 0x80000001, 0x80000001, 33, 3),
    ("shf.r.clamp.b32", 1, 2, 33, 2),
    ("prmt.b32", 0x33221180, 0x77665544, 0x8714, 0xFF771144),
    ("lop3.b32", 0xF0, 0xCC, 0xAA, 0x1A, 0x1A),
    ("bfe.s32", 0xF00, 8, 4, -1),
    ("bfe.s32", -(2**31), 28, 8, -8),
    ("bfe.u32", 0xABC, 4, 0, 0),
    ("bfi.b64", 0xFAB, 2**64 - 1, 32, 8, 0xFFFFFFABFFFFFFFF),
    ("clz.b64", 2**40, 23),
    ("clz.b32", 0, 32),
    ("cvt.sat.u8.s32", -5, 0),
    ("cvt.s32.s8", -5, -5),
    ("add.rn.f32", 2.0**-127, 2.0**-127, 2.0**-126),
    ("add.rn.ftz.f32", 2.0**-127, 2.0**-127, 0.0),
    ("mul.rn.ftz.f32", -(2.0**-126), 0.5, -0.0),
    ("sub.rm.f64", 1, 1, -0.0),
    ("mul.rz.f32", 3e38, 2, np.finfo("f4").max),
    # Rounding first to float64 would make a tie of it.
    ("fma.rn.f32", 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80, 1 + 2.0**-11 + EPS),
    ("div.approx.ftz.f32", 3e38, -(2.0**127), -0.0),
    ("div.approx.ftz.f32", 3, 4, 0.75),
    ("rcp.approx.ftz.f32", 3, np.nextafter(np.float32(1 / 3), 0)),
    ("ex2.approx.ftz.f32", -127, 0.0),
    ("min.f32", NAN, 2, 2),
    ("max.f32", 2, NAN, 2),
    ("min.f32", 0.0, -0.0, -0.0),
    ("max.f64", 0.0, -0.0, 0.0),
    ("copysign.f32", -1, 5, -5),
    ("setp.ne.f32", NAN, 1, False),
    ("setp.geu.f32", NAN, 1, True),
    ("setp.gt.ftz.f32", 2.0**-127, 0, False),
    ("cvt.rni.s32.f32", 2.5, 2),
    ("cvt.rzi.s32.f32", NAN, 0),
    ("cvt.rzi.s32.f64", NAN, -(2**31)),
    ("cvt.rzi.u64.f32", INF, 2**64 - 1),
    ("cvt.rmi.f32.f32", -0.5, -1),
    ("cvt.ftz.sat.f32.f32", NAN, 0.0),
    ("cvt.ftz.f64.f32", 2.0**-127, 0.0),
    ("cvt.rn.f32.u64", 2**63 + 2**39 + 1, 2.0**63 + 2.0**40),
    ("cvt.rn.bf16.f64", 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-7),
    ("cvt.rz.f16.f32", 1e9, 65504),
    ("cvt.rn.f16.f32", 65520, INF),
    ("cvt.rp.f32.f64", 1e-300, 2.0**-149),
    ("cvt.rn.bf16x2.f32", 1, NAN, 0x3F807FFF),
    ("cvt.rn.satfinite.e4m3x2.f32", -INF, NAN, 0xFE7F),
    ("cvt.rn.satfinite.e2m1x2.f32", -2.5, NAN, 0xC7),
    ("cvt.rn.f16x2.e5m2x2", 0x3CFC, 0x3C00FC00),
]


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case[0])
def test_known_answers(case):
    *instruction, expected = case
    found = computed(*instruction)
    assert_same_bits(found, np.array([expected], found.dtype))


@pytest.mark.parametrize("type", ["u16", "s32", "u32", "s64", "u64"])
def test_high_products(type, rng):
    limits = np.iinfo(TYPES[type])
    a, b = rng.integers(limits.min, limits.max, (2, 500), limits.dtype, endpoint=True).tolist()
    a[:4], b[:4] = zip(*itertools.product([limits.min, limits.max], repeat=2), strict=True)
    expected = [x * y >> limits.bits for x, y in zip(a, b, strict=True)]
    assert computed(f"mul.hi.{type}", a, b).tolist() == expected


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_each_rounding_mode_against_fractions(type, rng):
    operands = rng.normal(size=(3, 200)).astype(TYPES[type])
    results = (computed(f"fma.r{mode}.{type}", *operands) for mode in "mpnz")
    for a, b, c, down, up, nearest, chopped in zip(*operands.tolist(), *results, strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        assert Fraction(float(down)) <= exact <= Fraction(float(up))
        assert up in (down, np.nextafter(down, up))
        errors = {v: abs(Fraction(float(v)) - exact) for v in (down, up)}
        assert (errors[nearest], chopped) == (min(errors.values()), min(down, up, key=abs))


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2"])
def test_every_rounding_to_float8(name):
    values, nearest = roundings(f"float8_{name}", "float32")
    pairs = computed(f"cvt.rn.satfinite.{name[:4]}x2.f32", 0, values)
    assert_same_numbers(pairs.astype(np.uint8).view(f"float8_{name}"), nearest)


@pytest.mark.parametrize(("type", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_roundings_to_16_bits(type, dtype):
    values = (np.arange(2**20, dtype=np.uint32) << 12).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        assert_same_bits(computed(f"cvt.rn.{type}.f32", values), values.astype(dtype))


def ran(body, x, architecture, block=64):
    """What a kernel makes of each thread's `v`, its element of x."""
    c_type = {"int32": "int", "float32": "float", "float64": "double"}[x.dtype.name]
    source = f"""extern "C" __global__ void kernel({c_type}* x) {{
        const int t = threadIdx.x;
        auto& v = x[blockIdx.x * blockDim.x + t];
        {body}
    }}"""
    with ptx.interpreting(architecture):
        there, text = to_device(x), nvrtc.ptx(source, architecture)
        grid, pointer = (x.size // block, 1, 1), np.uint64(there.data.ptr).tobytes()
        launch.run(text, "kernel", grid, (block, 1, 1), [pointer])
        return to_host(there)


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


@ptx.each_architecture
def test_loops_whose_bounds_depend_on_the_data(architecture):
    """Each warp shuffles, and each block waits, for a number of turns of its own."""
    body = """
        int n = v, steps = 0, turns = 0;
        for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
        for (int left = steps; __any_sync(~0u, left > 0); --left) turns += 1000;
        for (int left = steps; __syncthreads_or(left > 0); --left) turns += 1000000;
        v = steps + turns;
    """
    x = np.arange(1, 257, dtype=np.int32)
    steps = np.array([collatz_steps(n) for n in x.tolist()])
    warp, block = (steps.reshape(-1, size).max(1).repeat(size) for size in (32, 64))
    np.testing.assert_array_equal(ran(body, x, architecture), steps + 1000 * warp + 10**6 * block)


LANE = np.arange(32)
WARP_WIDE = {
    "__shfl_up_sync(~0u, v, 3, 16)": lambda x: x[:, np.where(LANE % 16 < 3, LANE, LANE - 3)],
    "__shfl_down_sync(~0u, v, 3, 8)": lambda x: x[:, np.where(LANE % 8 < 5, LANE + 3, LANE)],
    "__shfl_sync(~0u, v, 9, 8)": lambda x: x[:, LANE // 8 * 8 + 1],
    "t & 16 ? __shfl_xor_sync(0xffff0000, v, 5) : 0": lambda x: x[:, LANE ^ 5] * (LANE >= 16),
    "__popc(__ballot_sync(~0u, v > 0))": lambda x: (x > 0).sum(1, keepdims=True),
    "__all_sync(~0u, v > -97)": lambda x: (x > -97).all(1, keepdims=True),
    "__reduce_max_sync(~0u, v)": lambda x: x.max(1, keepdims=True),
    "t & 16 ? 0 : __reduce_add_sync(0xffff, v)": lambda x: x[:, :16].sum(1)[:, None] * (LANE < 16),
}


@pytest.mark.parametrize("expression", WARP_WIDE)
def test_a_warp_s_collectives(expression, rng):
    x = rng.integers(-99, 99, (8, 32), np.int32)
    expected = np.broadcast_to(WARP_WIDE[expression](x), x.shape)
    np.testing.assert_array_equal(ran(f"v = {expression};", x, 90), expected)


def test_only_a_warp_s_barrier_orders_its_lanes():
    body = "__shared__ volatile int s[64]; s[t] = v; %s v = s[t ^ %d];"
    x = np.arange(64, dtype=np.int32)
    np.testing.assert_array_equal(ran(body % ("__syncwarp();", 1), x, 90), x ^ 1)
    for barrier, distance in ("", 1), ("__syncwarp();", 32):
        with pytest.raises(ptx.PtxError, match="race"):
            ran(body % (barrier, distance), x, 90)


@pytest.mark.parametrize("architecture", [90, 100])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_s_own_mathematics(architecture, dtype, rng):
    """A huge angle is reduced in a function of its own, in local memory, with carries."""
    x = (rng.uniform(1, 2, 256) * 2.0 ** rng.integers(-3, 120, 256)).astype(dtype)
    wide = x.astype(float)
    expected = np.sin(wide) + np.log(wide) / 99 + np.tanh(wide) + wide**-0.3 + np.sqrt(1 / wide)
    body = "v = sin(v) + log(v) / 99 + tanh(v) + pow(v, (v - v) - 3 / (v - v + 10)) + rsqrt(v);"
    np.testing.assert_allclose(
        ran(body, x, architecture), expected, atol=16 * np.finfo(dtype).eps, rtol=0
    )


def test_a_launch_is_not_repeated_on_the_same_code_and_input(monkeypatch):
    interpret, runs = launch.interpret, []
    monkeypatch.setattr(launch, "outcomes", {})
    monkeypatch.setattr(launch, "interpret", lambda *a: runs.append(interpret(*a)))
    x = np.arange(64, dtype=np.int32)
    for architecture, first, term, count in (
        (80, 0, 1, 1),
        (90, 0, 1, 1),
        (90, 5, 1, 2),
        (90, 5, 2, 3),
    ):
        np.testing.assert_array_equal(
            ran(f"v += {term};", x + first, architecture), x + first + term
        )
        assert len(runs) == count
