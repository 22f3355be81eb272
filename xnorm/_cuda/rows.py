"""x's last axis, where an element's place along it matters: in a rotation, and in block formats.

A lane holds both elements of a pair. So a kernel that rotates walks a row in another order than
memory's, which kernels/rows.cuh describes.
"""

import math
from typing import Any, NamedTuple

from xnorm._core.geometry import Problem
from xnorm._cuda.walks import Walk
from xnorm._math.formats import TILE_BLOCKS, TILE_ROWS, tiled_shape

_COLUMN = "in_row(t, at).column"


class Along(NamedTuple):
    """How an array follows a row, if not with an item for each of the walk's indices."""

    entry: str
    """The item's number, in terms of the place `at`."""
    longest: int
    """The elements of a run, at most."""
    sharing: int = 1
    """The neighbours that have one item."""
    mirrors: bool = False
    """Whether the runs of a pair, in a row's halves, have the same items."""


class Row:
    def __init__(self, problem: Problem) -> None:
        self.rotation, self.format = problem.recipe.rotation, problem.recipe.format
        self.length = problem.dims[-1].size
        self.rotated = (self.rotation.width or self.length) if self.rotation else 0
        self.half = 0 if self.rotation and self.rotation.interleaved else self.rotated // 2
        """The distance between the elements of a pair, if they are in a row's halves."""
        block = self.format.block if self.format else 0
        self.block = block if block < self.length else 0
        """The elements that share a dynamic scale, unless the whole row does."""
        self.blocks = self.format.blocks(self.length) if self.format else 0
        self._count = math.prod(dim.size for dim in problem.dims[:-1])
        self._scale_stride = problem.dims[-1].strides.get("scale_out", 0)

    @property
    def numbers(self) -> list[int]:
        """`Table::numbers` begins with these."""
        shift = max(0, self.block.bit_length() - 1)
        return [self.rotated, shift, self.blocks, self._count, self._scale_stride]

    @property
    def padding_threads(self) -> int:
        """How many threads kernels/padding.cuh needs."""
        if not (self.format and self.format.tiled):
            return 0
        rows, blocks = tiled_shape(self._count, self.blocks)
        last_tiles = TILE_ROWS * blocks // TILE_BLOCKS
        return self._count * (blocks > self.blocks) + last_tiles * (rows > self._count)

    @property
    def parts_blocks(self) -> bool:
        """Whether the pairs cut across the blocks of a format, or across its packed bytes."""
        if not (self.format and self.half):
            return False
        if self.block:
            return self.rotated < self.length or self.half % self.block != 0
        return self.format.packed and self.half % 2 != 0

    def macros(self, walk: Walk) -> dict[str, Any]:
        """The fields of `Variant` for a kernel that rotates."""
        return {
            "partner": self._partner(walk),
            "halves": bool(self.half),
            "passes_some": self.rotated < self.length,
            "joins_rows": _joins_rows(walk),
            "odd_rows": self._is_odd(walk),
        }

    def along(self, name: str, stride: int, walk: Walk, rotates: bool) -> Along | None:
        """For the array of this name, which has this stride along the row."""
        longest = math.gcd(walk.pack, self.length)
        reorders = rotates and (self.half or self._is_odd(walk))
        if reorders:
            longest = math.gcd(longest, self._partner(walk))
        if name == "scale_out":
            return Along(f"({_COLUMN} >> block_shift(t))" if self.block else "0", 1)
        if name == "out" and self.format and self.format.packed:
            return Along(f"({_COLUMN} >> 1)", longest, 2)
        if self.rotation and name in self.rotation.tables:
            by_pair = name in self.rotation.by_pair
            entry = f"table_entry(t, at, {str(by_pair).lower()})"
            longest = math.gcd(longest, self.rotated)
            if self.half:
                return Along(entry, longest, mirrors=by_pair)
            return Along(entry, longest, sharing=1 + by_pair)
        return Along(_COLUMN, longest) if reorders and stride else None

    def _partner(self, walk: Walk) -> int:
        """As far as a pack allows. Twice this divides a row that another follows in the pack."""
        if not self.half or self._is_odd(walk):
            return 1
        return math.gcd(walk.pack // 2, self.half, self.length // 2 * _joins_rows(walk))

    def _is_odd(self, walk: Walk) -> bool:
        return _joins_rows(walk) and self.length % 2 == 1


def _joins_rows(walk: Walk) -> bool:
    return len(getattr(walk, walk.pack_axis)) > 1
