"""Dynamic scales: each block of a row is divided by a scale that fits it to a dtype."""

import math
from typing import NamedTuple

from xnorm._math import formulas, special
from xnorm._math.values import Math, Value

FLOAT4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"

LARGEST = {"int8": 127.0, E4M3: 448.0, "float8_e5m2": 57344.0, FLOAT4: 6.0}
"""Of the dtypes that a dynamic scale serves."""
SCALES = ("float32", E4M3, E8M0)

TILE_ROWS, TILE_BLOCKS = 128, 4


class Format(NamedTuple):
    element: str
    """out's dtype, even where its bits are held as bytes."""
    block: int
    """So many neighbours share a scale, or fewer at a row's end. 0 is the whole row."""
    scale: str = "float32"
    packed: bool = False
    """Whether a byte has two elements, the even one in its low bits."""
    tiled: bool = False
    """Whether the scales lie at their `tiled_place`."""

    def blocks(self, width: int) -> int:
        """How many scales a row has."""
        if self.block:
            return (width + self.block - 1) // self.block
        return 1 if self.scale == "float32" and not self.tiled else min(width, 1)

    def scale_of(self, m: Math, biggest: Value) -> Value:
        """The scale of a block whose biggest magnitude this is, or which holds a NaN if this is.

        The scale's dtype holds it exactly. For e8m0 that is the exponent's bits of a float32, so 0
        stands for 2**-127, which some devices would flush.
        """
        largest = LARGEST[self.element]
        quotient = biggest / largest
        if m.bits == 64:
            quotient = formulas.upper_bits(m, quotient, 24)
        if self.scale == E4M3:
            held = special.clip(m, quotient, 2.0**-6, LARGEST[E4M3])
            # A sum with this has no room for more than three bits after the scale's first.
            coarse = m.power_below(held) * 2.0 ** (20 if m.bits == 32 else 49)
            return held + coarse - coarse
        if self.scale == E8M0:
            below = m.power_below(quotient)
            above = m.where(below < quotient, 2.0 * below, below)
            above = m.where(quotient < 2.0**-126, 2.0**-126, above)
            above = m.where(biggest <= largest * 2.0**-127, 0.0, above)
            return m.where(quotient <= 2.0**127, above, math.nan)
        return m.where(quotient < 2.0**-126, 1.0, quotient)

    def prepared(self, m: Math, scale: Value) -> Value:
        """What `scaled` takes, found once for a block. For 8 bits it is the scale's reciprocal."""
        if self.scale == "float32":
            return scale
        return m.where(scale == 0.0, 2.0**127, 1.0 / scale) if self.scale == E8M0 else 1.0 / scale

    def scaled(self, m: Math, v: Value, prepared: Value) -> Value:
        """What is rounded to 8 bits or fewer, beside which a quick division's error is nothing."""
        return m.quick_divide(v, prepared) if self.scale == "float32" else v * prepared


def tiled_shape(rows: int, blocks: int) -> tuple[int, int]:
    """The rows and the blocks of each, with the zeros that fill the last tiles."""
    down, across = (rows + TILE_ROWS - 1) // TILE_ROWS, (blocks + TILE_BLOCKS - 1) // TILE_BLOCKS
    return down * TILE_ROWS, across * TILE_BLOCKS


def tiled_place(row: Value, block: Value, blocks: Value) -> Value:
    """Where the layout "128x4" has the scale of a row's block. These are integers of any kind."""
    tile = row // TILE_ROWS * ((blocks + TILE_BLOCKS - 1) // TILE_BLOCKS) + block // TILE_BLOCKS
    return ((tile * 32 + row % 32) * 4 + row % TILE_ROWS // 32) * TILE_BLOCKS + block % TILE_BLOCKS
