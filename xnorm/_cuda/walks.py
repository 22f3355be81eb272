"""Which of a problem's loops each index of a kernel runs through."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from xnorm._core.call import Shape

Loops: TypeAlias = tuple[int, ...]
"""Indices into `Problem.dims`, outermost first. Only loop 0 may change its size, with the batch."""

AXES = ("segment", "unit", "position")


def without(loops: Loops, others: Loops) -> Loops:
    return tuple(loop for loop in loops if loop not in others)


def among(loops: Loops, others: Loops) -> Loops:
    return tuple(loop for loop in loops if loop in others)


class Extent(NamedTuple):
    """The lengths of a walk's axes."""

    segments: int
    units: int
    positions: int


@dataclass(frozen=True)
class Walk:
    """The loops behind each index of a `Place`, as kernels/tile.cuh describes."""

    sizes: Shape
    """Of all the problem's loops."""
    unit: Loops
    position: Loops
    across: bool
    pack: int
    segment: Loops = ()

    @property
    def pack_axis(self) -> str:
        return "unit" if self.across else "position"

    @property
    def orientation(self) -> str:
        return "columns" if self.across else "rows"

    def resized(self, size: int) -> "Walk":
        return replace(self, sizes=(size, *self.sizes[1:]))

    def extent(self, size: int) -> Extent:
        return Extent(*[inner * size if outer else inner for inner, outer in self._lengths])

    @functools.cached_property
    def _lengths(self) -> list[tuple[int, bool]]:
        """Of each axis, its length without loop 0, and whether it has that."""
        axes = (getattr(self, axis) for axis in AXES)
        return [(math.prod(self.sizes[i] for i in loops if i), 0 in loops) for loops in axes]

    def in_packs(self, size: int) -> Extent:
        """The extent, in the steps that a thread takes."""
        segments, units, positions = self.extent(size)
        if self.across:
            return Extent(segments, -(-units // self.pack), positions)
        return Extent(segments, units, -(-positions // self.pack))

    def loops(self, axis: str, strides: Shape) -> list[tuple[int, int]]:
        """The fewest sizes and strides with which an array follows an axis, innermost first."""
        found: list[tuple[int, int]] = []
        for loop in reversed(getattr(self, axis)):
            size, stride = self.sizes[loop], strides[loop]
            if found and stride == math.prod(found[-1]):
                inner, stride = found.pop()
                size *= inner
            found.append((size, stride))
        return found

    def moves(self, axis: str, strides: Shape) -> bool:
        return any(strides[loop] for loop in getattr(self, axis))
