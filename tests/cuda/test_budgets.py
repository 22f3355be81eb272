"""The fused kernels keep within their budgets of machine code, by `tools.instructions`."""

import pytest

pytest.importorskip("cupy")

from tools.instructions import FUSED, GPUS, counts

pytestmark = pytest.mark.thorough

# The architecture, and the most instructions for each element.
BUDGETS = {
    "RMSNorm": (90, 18),
    "RMSNorm backward": (90, 30),
    "Dropout + add + LayerNorm": (90, 55),
    "add + RMSNorm to NVFP4": (100, 48),
    "add + RMSNorm to float8, static scale": (90, 31),
    "add + RMSNorm to float8, a scale for each row": (80, 50),
    "QK-norm + RoPE": (90, 26),
    "BatchNorm 64×2048×7×7": (90, 65),
    "GroupNorm + SiLU, channels last": (90, 28),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel_is_within_its_budget(name):
    architecture, budget = BUDGETS[name]
    assert budget / 2 < counts(FUSED[name], architecture).instructions <= budget


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel_neither_spills_nor_divides_integers_nor_takes_float64(name, gpu):
    found = counts(FUSED[name], GPUS[gpu].architecture, among=r"I2F\.U32\.RP|\bD(ADD|MUL|FMA)|F64")
    assert (found.spill_bytes, found.instructions) == (0, 0)
