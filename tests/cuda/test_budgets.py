"""The fused kernels keep within their budgets of machine code, by `tools.instructions`."""

import re

import pytest

pytest.importorskip("cupy")

from tests.support import nvrtc
from tools import source
from tools.instructions import FUSED, GPUS, counts, listing

pytestmark = pytest.mark.thorough

FLOAT64 = r"\bD(ADD|MUL|FMA|SETP)|F64|64H"

# The most instructions for each element, on these architectures.
BUDGETS = {
    "RMSNorm": (18, [90, 100]),
    "RMSNorm backward": (30, [90, 100]),
    "Dropout + add + LayerNorm": (55, [90, 100]),
    "add + RMSNorm to NVFP4": (48, [90, 100]),
    "add + RMSNorm to float8, static scale": (31, [90, 100]),
    "add + RMSNorm to float8, a scale for each row": (50, [80]),
    "QK-norm + RoPE": (26, [90, 100]),
    "BatchNorm 64×2048×7×7": (65, [90, 100]),
    "GroupNorm + SiLU, channels last": (28, [90, 100]),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel_is_within_its_budget(name):
    budget, architectures = BUDGETS[name]
    for architecture in architectures:
        assert budget / 2 < counts(FUSED[name], architecture).instructions <= budget


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel_neither_spills_nor_divides_integers_nor_takes_float64(name, gpu):
    found = counts(FUSED[name], GPUS[gpu].architecture, among=rf"I2F\.U32\.RP|{FLOAT64}")
    assert (found.spill_bytes, found.instructions) == (0, 0)


def first_kernel(call, architecture=90):
    (kernel, _, _), *_ = source.launched(call, architecture)
    return kernel.code, nvrtc.compile_kernels(kernel.code, architecture)[kernel.name]


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(
    ("rows", "width", "options", "loads"),
    [
        (1, 4096, "", 12),
        (32, 16384, "", 12),
        (1, 8192, "post=post.divide(float32[1]), out=float8_e4m3fn[1, 8192]", 13),
    ],
)
def test_a_few_rows_issue_all_their_loads_before_their_sum(
    rows, width, options, loads, architecture
):
    x = f"bfloat16[{rows}, {width}]"
    _, kernel = first_kernel(f"add_rms_norm({x}, {x}, bfloat16[{width}], {options})", architecture)
    before, _, after = "\n".join(listing(kernel.sass)).partition("SHFL")
    assert (before.count("LDG"), after.count("LDG"), kernel.spill_bytes) == (loads, 0, 0)
    assert before.rindex("LDG") < before.index("STG")


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("more", ["", "dresidual=x"], ids=["plain", "dresidual"])
@pytest.mark.parametrize(
    "arguments",
    [
        "rms_norm_backward(x, x, w, stats=Stats(None,",
        "layer_norm_backward(x, x, w, w, stats=Stats(s,",
    ],
    ids=["rms", "layer"],
)
def test_two_blocks_of_a_backward_pass_at_width_8192_fit(arguments, more, architecture):
    arrays = "x := bfloat16[8192, 8192], w := bfloat16[8192], s := float32[8192, 1]"
    code, kernel = first_kernel(f"({arrays}), {arguments} s, s), {more})", architecture)
    assert re.findall(r"define (?:MAX_THREADS|MIN_BLOCKS) (\d+)", code) == ["256", "2"]
    assert kernel.registers <= 128
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize("architecture", [86, 120])
@pytest.mark.parametrize(
    ("arguments", "most"),
    [
        ("float32[2**20, 256], axis=0", 3),
        ("float32[2**20, 256], axis=0, skip_nan=True", 3),
        ("bfloat16[2**20, 256], axis=0, where=bool[2**20, 256]", 3),
        ("float32[64, 2**22]", 3),
        ("float32[8192, 4096]", 4.5),  # with each slice's own divisions and shuffles
    ],
)
def test_summarize_spares_a_gpu_with_slow_float64(arguments, most, architecture):
    found = counts(f"summarize({arguments})", architecture, among=FLOAT64)
    assert 2 < found.instructions <= most
    assert found.spill_bytes == 0
