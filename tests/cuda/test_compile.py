"""NVRTC compiles the sources that public calls produce, and the hot kernels' code is sound."""

import math
import re
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("cupy")


import xnorm
from tests.support import nvrtc
from tests.support.cuda_tools import cupy, dry_run, empty, emulated  # noqa: F401
from tools import source
from xnorm import post
from xnorm._cuda.source import whole_cluster

pytestmark = pytest.mark.thorough

# ruff: noqa: F811

REGISTERS = 65536  # of a multiprocessor, on each architecture here
# Of a block
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
FLOAT64_ARITHMETIC = re.compile(r"\bD(ADD|MUL|FMA|SETP)\b")


def rows(function, width, dtype, **options):
    x, weight = empty((64, width), dtype), empty(width, dtype)
    parameters = (weight, weight) if "layer" in function else (weight,)
    if function.endswith("backward"):
        mean = empty((64, 1)) if "layer" in function else None
        stats = xnorm.Stats(mean, empty((64, 1)), empty((64, 1)))
        getattr(xnorm, function)(x, x, *parameters, stats=stats, **options)
    else:
        getattr(xnorm, function)(*(x, x)[: 1 + function.startswith("add")], *parameters)


def with_dresidual(function, width):
    rows(function, width, "bfloat16", dresidual=empty((64, width), "bfloat16"))


def columns(backward, dtype):
    x, weight = empty((4, 96, 56, 56), dtype), empty(96, dtype)
    if backward:
        xnorm.layer_norm_backward(x, x, weight, weight, axis=1)
    else:
        xnorm.layer_norm(x, weight, weight, axis=1)


def groups(backward, channel_axis, dtype, pixels=128):
    shape = (2, 128, pixels, pixels) if channel_axis == 1 else (2, pixels, pixels, 128)
    x, weight = empty(shape, dtype), empty(128, dtype)
    if backward:
        xnorm.group_norm_backward(x, x, 32, weight, weight, channel_axis=channel_axis)
    else:
        xnorm.group_norm(x, 32, weight, weight, channel_axis=channel_axis, post="silu")


def silu_backward(dtype):
    x, weight = empty((2, 32, 32, 640), dtype), empty(640, dtype)
    xnorm.group_norm_backward(x, x, 32, weight, weight, channel_axis=-1, post="silu")


def gated(side, backward):
    x, weight = empty((64, 4096), "bfloat16"), empty(4096, "bfloat16")
    step = {side: post.gate(empty(x.shape, "bfloat16"))}
    if backward:
        stats = xnorm.Stats(None, empty((64, 1)), empty((64, 1)))
        xnorm.rms_norm_backward(x, x, weight, **step, stats=stats, return_operand_grads=True)
    else:
        xnorm.rms_norm(x, weight, **step)


def modulated(backward):
    x, step = (
        empty((8, 1024, 1152), "bfloat16"),
        post.modulate(*[empty((8, 1, 1152), "bfloat16")] * 2),
    )
    if backward:
        xnorm.layer_norm_backward(x, x, post=step, return_operand_grads=True)
    else:
        xnorm.layer_norm(x, post=step)


def batch(backward, channel_axis):
    x, weight = empty((64, 64, 64, 64), "bfloat16"), empty(64)
    if backward:
        xnorm.batch_norm_backward(x, x, weight, weight, channel_axis=channel_axis)
    else:
        xnorm.batch_norm(x, weight, weight, channel_axis=channel_axis)


def masked(width, dtype):
    x = empty((64, width), dtype)
    xnorm.layer_norm(x, x[0], x[0], where=empty(x.shape, "bool"))


# (call, its arguments, architecture). Each kernel family meets both dtypes, and the row kernels do
# so on both sm_80 and sm_90.
HOT = [
    (rows, ("layer_norm", 4096, "float32"), 90),
    (rows, ("layer_norm", 32768, "bfloat16"), 90),
    (rows, ("layer_norm", 32768, "float32"), 80),
    (rows, ("rms_norm", 4096, "bfloat16"), 80),
    (rows, ("add_rms_norm", 32768, "float32"), 90),
    (rows, ("add_layer_norm", 4096, "bfloat16"), 75),
    (rows, ("layer_norm_backward", 8192, "bfloat16"), 90),
    (rows, ("layer_norm_backward", 1024, "float32"), 80),
    (rows, ("rms_norm_backward", 4096, "float32"), 90),
    (rows, ("rms_norm_backward", 64, "bfloat16"), 80),
    (rows, ("rms_norm_backward", 32768, "bfloat16"), 75),
    (columns, (False, "bfloat16"), 90),
    (columns, (False, "float32"), 75),
    (columns, (True, "bfloat16"), 80),
    (columns, (True, "float32"), 90),
    (groups, (False, 1, "bfloat16"), 90),
    (groups, (True, 1, "float32"), 90),
    (groups, (False, -1, "float32"), 80),
    (groups, (True, -1, "bfloat16"), 90),
    (rows, ("rms_norm", 2**16, "bfloat16"), 90),
    (rows, ("layer_norm", 2**18, "bfloat16"), 90),
    (rows, ("rms_norm_backward", 2**16, "bfloat16"), 90),
    (rows, ("layer_norm_backward", 2**18, "bfloat16"), 90),
    *((gated, (side, backward), 90) for side in ("pre", "post") for backward in (False, True)),
    *((modulated, (backward,), 90) for backward in (False, True)),
    *((batch, (backward, axis), 90) for backward in (False, True) for axis in (1, -1)),
    (masked, (4096, "bfloat16"), 90),
    (masked, (32768, "float32"), 90),
    (with_dresidual, ("layer_norm_backward", 4096), 90),
    (with_dresidual, ("layer_norm_backward", 2**16), 90),
    (silu_backward, ("bfloat16",), 90),
    *(
        (call, arguments, architecture)
        for architecture in (100, 120)
        for call, arguments in [
            (rows, ("layer_norm", 4096, "bfloat16")),
            (rows, ("add_rms_norm", 32768, "bfloat16")),
            (rows, ("rms_norm", 2**16, "bfloat16")),
            (rows, ("layer_norm_backward", 4096, "bfloat16")),
            (rows, ("rms_norm_backward", 2**16, "bfloat16")),
            (columns, (False, "float32")),
            (groups, (False, -1, "bfloat16")),
            (silu_backward, ("bfloat16",)),
        ]
    ),
]


def compiled(launch, architecture):
    return nvrtc.compile_kernels(launch.source, architecture)[launch.name]


def become(machine, architecture, monkeypatch):
    monkeypatch.setattr(machine, "compute_capability", divmod(architecture, 10))
    monkeypatch.setattr(machine, "shared_bytes", SHARED_BYTES[architecture])


def resident_threads(kernel, launch):
    """On one multiprocessor, going by the registers."""
    threads = math.prod(launch.block)
    return REGISTERS // (-(-kernel.registers // 8) * 8 * threads) * threads


def loads_in_flight(sass, bits=128):
    """The most loads of this width that are issued before an instruction names what one loads."""
    most, pending = 0, []
    for instruction in re.findall(r"\*/\s+([^;/]*);", sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        pending = [at for at in pending if all(not 0 <= r - at < bits // 32 for r in registers)]
        if f"LDG.E.{bits}" in instruction:
            pending.append(registers[0])
            most = max(most, len(pending))
    return most


def test_loads_in_flight_stops_at_a_use():
    load, use = "/*0*/ LDG.E.128 R{}, [R2.64] ;", "/*0*/ FADD R0, R{}, R0 ;"
    assert loads_in_flight(load.format(4) + load.format(8) + use.format(5)) == 2
    assert loads_in_flight(load.format(4) + use.format(5) + load.format(8)) == 1


@pytest.mark.parametrize(
    ("call", "arguments", "architecture"),
    HOT,
    ids=["-".join(map(str, (call.__name__, *arguments, sm))) for call, arguments, sm in HOT],
)
def test_hot_kernels(dry_run, call, arguments, architecture, monkeypatch):
    become(dry_run, architecture, monkeypatch)
    call(*arguments)
    hot = [launch for launch in dry_run.launches if "merge" not in launch.name]
    assert hot
    for launch in hot:
        kernel = compiled(launch, architecture)
        # Split columns that keep sums for each unit take four 16-bit units at a time.
        short = re.search("split_columns.*16$", launch.name) and "define PACK 4" in launch.source
        bits = 64 if short else 128
        print(  # for docs/internals/cuda.md
            f"\n{launch.name} {arguments} sm_{architecture}: {kernel.registers} registers,",
            f"{kernel.spill_bytes} bytes spilled, {kernel.sass.count(f'LDG.E.{bits}')} wide loads,",
            f"{kernel.sass.count(f'STG.E.{bits}')} wide stores",
        )
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0), launch.name
        assert not re.search(r"\b(LDL|STL)\b", kernel.sass), launch.name
        assert not FLOAT64_ARITHMETIC.search(kernel.sass), launch.name
        assert loads_in_flight(kernel.sass, bits) >= 4, launch.name
        if not re.search("measure|project", launch.name):
            assert f"STG.E.{bits}" in kernel.sass, launch.name
        if "apply" not in launch.name:
            assert "SHFL" in kernel.sass, launch.name
        # Enough threads for 16 KiB of loads in flight: an H100's bandwidth times its latency.
        in_flight = loads_in_flight(kernel.sass, bits) * bits // 8
        assert resident_threads(kernel, launch) * in_flight >= 16 * 1024, launch.name


def instructions(kernel):
    return [each for each in re.findall(r"\*/\s+([^;/]*);", kernel.sass) if each.split() != ["NOP"]]


def per_element_in_last_pass(kernel):
    """Instructions: of the loop around the stores of 8 elements, or else between those stores."""
    code = instructions(kernel)
    stores = [i for i, each in enumerate(code) if "STG.E.128" in each]
    for end, each in enumerate(code[stores[-1] :], stores[-1]):
        if "EXIT" in each:
            break
        if (target := re.search(r"BRA 0x(\w+)", each)) and int(target[1], 16) // 16 < stores[0]:
            return (end + 1 - int(target[1], 16) // 16) / (8 * len(stores))
    return (stores[-1] - stores[0]) / (8 * (len(stores) - 1))


@pytest.mark.parametrize(
    ("channel_axis", "pixels", "strategy"),
    [
        (1, 32, "norm_rows"),
        (1, 128, "cluster"),
        (1, 1024, "rows_apply"),
        (-1, 128, "columns_apply"),
    ],
)
def test_silu_costs_less_than_its_memory_traffic(dry_run, channel_axis, pixels, strategy):
    groups(False, channel_axis, "bfloat16", pixels)
    assert strategy in dry_run.launches[-1].name
    count = per_element_in_last_pass(compiled(dry_run.launches[-1], 90))
    assert 10 < count <= 20


def test_three_blocks_of_the_16_bit_backward_pass_fit_a_multiprocessor(dry_run):
    rows("layer_norm_backward", 1024, "bfloat16")
    launch = dry_run.launches[0]
    kernel = compiled(launch, 90)
    assert (math.prod(launch.block), kernel.spill_bytes) == (128, 0)
    assert 3 * 128 * (kernel.registers + -kernel.registers % 8) <= REGISTERS
    assert 3 * (launch.shared_bytes + kernel.shared_bytes) <= SHARED_BYTES[90]


@pytest.mark.parametrize("function", ["rms_norm_backward", "layer_norm_backward"])
def test_dresidual_is_loaded_with_x_and_dy(dry_run, function):
    with_dresidual(function, 4096)
    before_the_sums = compiled(dry_run.launches[0], 90).sass.partition("SHFL")[0]
    assert before_the_sums.count("LDG.E.128") == 3 * 4


def test_a_long_row_prefetches_the_dresidual_that_it_has_no_room_for(dry_run):
    with_dresidual("layer_norm_backward", 2**16)
    # Eight packs of it, and of the next row's x and dy.
    assert compiled(dry_run.launches[0], 90).sass.count("CCTL.E.PF2") == 3 * 8


@pytest.mark.parametrize(("function", "sums"), [("rms_norm", 1), ("rms_norm_backward", 2)])
def test_a_cluster_s_sum_has_one_fence_and_then_loads_weights_ahead(dry_run, function, sums):
    rows(function, 2**16, "bfloat16")
    sass = compiled(dry_run.launches[0], 90).sass
    # What follows the last store is copies of the barriers, for warps that have diverged.
    before, *after_fences = sass.rpartition("STG")[0].split("MEMBAR")
    assert "LDG" in before
    assert len(after_fences) == sums
    assert loads_in_flight(after_fences[-1]) >= 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_two_blocks_of_channels_last_silu_backward_fit_a_multiprocessor(dry_run, dtype):
    silu_backward(dtype)
    sweeps = [launch for launch in dry_run.launches if "split" in launch.name]
    assert len(sweeps) == 3
    for launch in sweeps:
        kernel = compiled(launch, 90)
        assert kernel.spill_bytes == 0
        assert resident_threads(kernel, launch) >= 2 * math.prod(launch.block)


@pytest.mark.parametrize("architecture", [100, 120])
def test_later_compilers_hold_a_row_once(dry_run, architecture):
    """Its 32 values in a lane, and not their scaled copies as well."""
    rows("rms_norm", 4096, "bfloat16")
    assert compiled(dry_run.launches[0], architecture).registers <= 64


@pytest.mark.parametrize(("architecture", "spill_bytes"), [(100, 16), (120, 0)])
def test_later_compilers_hold_the_longest_float32_add(dry_run, architecture, spill_bytes):
    """For sm_100, two registers wait in local memory while the row is loaded."""
    rows("add_rms_norm", 32768, "float32")
    assert compiled(dry_run.launches[0], architecture).spill_bytes <= spill_bytes


@pytest.mark.parametrize(
    ("function", "width", "dtype", "spill_bytes"),
    [
        ("rms_norm", 50257, "bfloat16", 0),
        ("rms_norm_backward", 20001, "bfloat16", 0),
        ("layer_norm_backward", 20001, "bfloat16", 0),
        ("layer_norm_backward", 20001, "float32", 0),
        ("layer_norm_backward", 20002, "bfloat16", 0),
        # A weight and a bias take 16 of its 64 registers. Six are stored and loaded, once.
        ("layer_norm", 50257, "bfloat16", 48),
    ],
)
def test_long_rows_of_ragged_widths_stay_in_registers(dry_run, function, width, dtype, spill_bytes):
    rows(function, width, dtype)
    assert "cluster" in dry_run.launches[0].name
    assert compiled(dry_run.launches[0], 90).spill_bytes <= spill_bytes


@pytest.mark.parametrize("architecture", [90, 100, 120])
def test_the_kernel_that_asks_for_a_cluster_leaves_all_shared_memory_free(architecture):
    (kernel,) = nvrtc.compile_kernels(whole_cluster(8, 1024), architecture).values()
    assert kernel.shared_bytes == 0


# The registers and instructions, by NVRTC 13, of the kernels that an H200 timed at a copy's speed.
TIMED = {
    ("layer_norm", 768, "float32"): (48, 693),
    ("layer_norm", 768, "bfloat16"): (71, 973),
    ("layer_norm", 8192, "float32"): (48, 767),
    ("layer_norm", 8192, "bfloat16"): (71, 973),
    ("layer_norm", 32768, "float32"): (64, 1045),
    ("layer_norm", 32768, "bfloat16"): (63, 1027),
    ("rms_norm", 768, "float32"): (40, 545),
    ("rms_norm", 768, "bfloat16"): (55, 756),
    ("rms_norm", 8192, "float32"): (40, 598),
    ("rms_norm", 8192, "bfloat16"): (55, 756),
    ("rms_norm", 32768, "float32"): (56, 868),
    ("rms_norm", 32768, "bfloat16"): (56, 825),
    ("add_rms_norm", 768, "float32"): (56, 604),
    ("add_rms_norm", 768, "bfloat16"): (78, 1013),
    ("add_rms_norm", 8192, "float32"): (64, 686),
    ("add_rms_norm", 8192, "bfloat16"): (78, 1013),
    ("add_rms_norm", 32768, "float32"): (64, 1087),
    ("add_rms_norm", 32768, "bfloat16"): (64, 1066),
}


@pytest.mark.parametrize("call", TIMED, ids=lambda call: "-".join(map(str, call)))
def test_the_forward_rows_are_no_heavier_than_those_that_were_timed(dry_run, call):
    rows(*call)
    (launch,) = dry_run.launches
    kernel, (registers, count) = compiled(launch, 90), TIMED[call]
    assert kernel.registers <= registers
    assert len(instructions(kernel)) <= count


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
@pytest.mark.parametrize(("narrow", "block"), [("float8_e4m3fn", True), ("float8_e5m2", 128)])
def test_dynamic_scales(narrow, block, architecture):
    arrays = "bfloat16[8192, 4096], bfloat16[8192, 4096], bfloat16[4096]"
    call = f"add_rms_norm({arrays}, out={narrow}[8192, 4096], dynamic_scale={block})"
    ((launch, _, _),) = source.launched(call, architecture)
    kernel = nvrtc.compile_kernels(launch.code, architecture)[launch.name]
    assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
    assert loads_in_flight(kernel.sass) >= 4
    assert not FLOAT64_ARITHMETIC.search(kernel.sass)
    in_hardware = kernel.sass.count(f"F2FP.SATFINITE.{narrow[7:11].upper()}")
    assert in_hardware == (16 if architecture >= 89 else 0)


ADD = "add_rms_norm(bfloat16[8192, 4096], bfloat16[8192, 4096], bfloat16[4096]"
QK_NORM = "rms_norm(q := bfloat16[512, 48, 128][:, :32], bfloat16[128], out=q"
# The call, and a lane's loads and stores of its 32 elements, by their bits.
WHOLE_BLOCKS = {
    "rope": (
        f"{QK_NORM}, post=post.rotate(bfloat16[512, 1, 64], bfloat16[512, 1, 64]))",
        {"LDG.E.128": 12, "STG.E.128": 4},
    ),
    "interleaved_rope": (
        f"{QK_NORM}, post=post.rotate(float32[512, 1, 64], float32[512, 1, 64], interleaved=True))",
        {"LDG.E.128": 16, "STG.E.128": 4},
    ),
    "mxfp8": (
        f"{ADD}, out=float8_e4m3fn[8192, 4096], scale_out=float8_e8m0fnu[8192, 128],"
        " dynamic_scale=32)",
        {"LDG.E.128": 12, "STG.E.128": 4, "STG.E.64": 4, "STG.E.U8": 4},
    ),
    "nvfp4": (
        f"{ADD}, dtype='float4_e2m1fn', out=uint8[8192, 2048], scale_out=float8_e4m3fn[8192 * 256],"
        " dynamic_scale=16, scale_layout='128x4')",
        {"LDG.E.128": 12, "STG.E.128": 4, "STG.E": 4, "STG.E.U8": 4},
    ),
    "gated_residual": (
        "add_layer_norm(bfloat16[8, 256, 1152], bfloat16[8, 256, 1152],"
        " pre=post.multiply(bfloat16[8, 1, 1152]),"
        " post=post.modulate(bfloat16[8, 1, 1152], bfloat16[8, 1, 1152]))",
        {"LDG.E.128": 20, "STG.E.128": 8},
    ),
    "dropout": (
        "add_layer_norm(bfloat16[8192, 768], bfloat16[8192, 768], bfloat16[768], bfloat16[768],"
        " pre=post.dropout(0.1, 5))",
        {"LDG.E.128": 16, "STG.E.128": 8},
    ),
}


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("call", "accesses"), WHOLE_BLOCKS.values(), ids=WHOLE_BLOCKS)
def test_whole_blocks_keep_wide_loads_and_spill_nothing(call, accesses, architecture):
    ((launch, _, _),) = source.launched(call, architecture)
    kernel = nvrtc.compile_kernels(launch.code, architecture)[launch.name]
    count = len(instructions(kernel))
    print(f"\n{launch.name} sm_{architecture}: {kernel.registers} registers, {count} instructions")
    assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
    assert not FLOAT64_ARITHMETIC.search(kernel.sass)
    assert Counter(re.findall(r"\b(?:LDG|STG)[.\w]*", kernel.sass)) == accesses
    assert loads_in_flight(kernel.sass) >= 4


def test_a_block_format_in_float64():
    outputs = "dtype='float4_e2m1fn', out=uint8[3, 32], scale_out=float8_e8m0fnu[3, 1]"
    ((launch, _, _),) = source.launched(
        f"rms_norm(float64[3, 64], {outputs}, dynamic_scale=True)", 75
    )
    assert nvrtc.compile_kernels(launch.code, 75)[launch.name].spill_bytes == 0


def test_the_table_of_slices_is_read_in_wide_loads(dry_run):
    """This kernel's inner loop loads a summary beside each pack."""
    rows("layer_norm_backward", 2**18, "float32")
    (launch,) = (each for each in dry_run.launches if "apply" in each.name)
    sass = compiled(launch, 90).sass
    assert sass.count("LDG.E ") < sass.count("LDG.E.128")


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_merge_kernels(dry_run, architecture):
    groups(True, -1, "float32", pixels=1024)
    merges = [launch for launch in dry_run.launches if "merge" in launch.name]
    assert len(merges) == 3
    assert all(compiled(launch, architecture).spill_bytes == 0 for launch in merges)


def unaligned(shape, dtype):
    return cupy.ndarray(shape, np.dtype(dtype), empty(shape, dtype).data + 1)


def every_step(x):
    operands = [post.add(x), post.where(empty(x.shape, bool), 0), post.greater(x[0])]
    return [*post.ACTIVATIONS, post.pow(3), post.clip(0, 1), *operands]


RARE = {
    "float64": lambda: xnorm.layer_norm(empty((3, 8), "int64"), dtype="float16", return_stats=True),
    "float64_split": lambda: xnorm.l2_normalize_backward(*[empty((3, 10**5), "float64")] * 2),
    "int8": lambda: xnorm.rms_norm(empty((3, 8), "int8"), empty(8, "float16"), dtype="uint8"),
    "unaligned": lambda: xnorm.add_rms_norm(unaligned((3, 7), "float16"), empty((3, 7), "float64")),
    "wide_index": lambda: xnorm.rms_norm(empty((2**33, 3))[::-1, ::2]),
    "steps": lambda: xnorm.rms_norm(x := empty((3, 8), "float64"), post=every_step(x)),
    "most_shared_memory": lambda: xnorm.layer_norm_backward(
        *[empty((96, 64), "float16")] * 2,
        *[empty(96)] * 2,
        axis=0,
        stats=xnorm.Stats(*[empty((1, 64))] * 3),
    ),
    "statistics": lambda: xnorm.moments(empty((10**5, 8), "float64"), axis=0, skip_nan=True),
    "scales_of_long_rows": lambda: xnorm.layer_norm(
        empty((3, 10**6), "float64"), dtype="int8", dynamic_scale=True
    ),
    "odd_rotated_rows": lambda: xnorm.elementwise_backward(
        x := empty((3, 5, 7), "float64"),
        x,
        post.rotate(empty((5, 2)), empty((5, 4)), width=4),
        return_operand_grads=True,
    ),
    "cupy_s_dropout": lambda: xnorm.elementwise(
        empty((3, 8)).T, post.dropout(0.5, empty(1, "uint64"))
    ),
    "given": lambda: xnorm.layer_norm(
        x := empty((3, 8), "bfloat16"), mean=x[:, :1], var=empty((), "float64"), return_stats=True
    ),
    "given_backward": lambda: xnorm.rms_norm_backward(
        x := empty((3, 8)), x, x[0], fixed_var=x[:, :1], post="gelu"
    ),
}


@pytest.mark.parametrize("call", RARE.values(), ids=RARE)
def test_rare_variants(dry_run, call):
    call()
    assert dry_run.launches
    assert all(compiled(launch, 75).registers for launch in dry_run.launches)
