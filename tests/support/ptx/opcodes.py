"""The table of instructions. An opcode must match a pattern whole, with all its modifiers."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.emulator import EmulatorError

TYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
INTEGER = r"[bsu](?:8|16|32|64)"
FLOAT = r"f32|f64"


class PtxError(EmulatorError):
    """A kernel did what the PTX ISA forbids or leaves undefined, or what is not known here."""


class Operation(NamedTuple):
    """What an opcode does: a function of arrays that have a value for each thread, or one for all.

    `results` and `sources` name the types of its operands, in the order of the text. A vector
    counts as its parts, and an address as a base and an offset.
    """

    function: Callable
    results: list[str]
    sources: list[str]
    has_effect: bool = False
    """Whether it involves memory or other threads. It then takes the `Threads` first."""
    gate: Callable | None = None
    """For an instruction that waits: given the same arguments, which threads may go on."""
    packs: bool = False
    """Whether it puts parts side by side. The compiler leaves unused ones uninitialised."""


_patterns = []


def defines(pattern):
    """Register a function that makes an `Operation` of the pattern's groups."""

    def register(make):
        _patterns.append((re.compile(pattern), make))
        return make

    return register


@cache
def operation_of(opcode):
    for pattern, make in _patterns:
        if match := pattern.fullmatch(opcode):
            return make(*match.groups())
    raise PtxError(f"unknown instruction {opcode}")
