"""The pieces into which x's chunks cut a call, and the block of each array that a piece meets.

A piece is a chunk of x, or the part of one that lies within a group or holds only whole groups.
So each piece is a box in the call's shape, where the channel axis is two axes.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import dask.array as da

from xnorm._core.call import Array, Call, Shape

Index: TypeAlias = tuple[int, ...]
Chunks: TypeAlias = tuple[Shape, ...]


class Chunking:
    """An array is described to it by its aligned shape, which tells along what it broadcasts."""

    def __init__(self, call: Call, chunks: Chunks) -> None:
        self._axes = [_Axis(sizes) for sizes in chunks]
        if len(call.shape) > len(chunks):
            assert isinstance(call.request.axis, int)
            channel = call.request.axis % len(chunks)
            self._axes[channel] = _ChannelAxis(chunks[channel], call.shape[channel + 1])
        first = self.extent((0,) * len(chunks))
        self.splits_slices = any(axis.splits_groups for axis in self._axes) or any(
            first[axis] < call.shape[axis] for axis in call.reduced
        )

    def pieces(self) -> Iterator[Index]:
        return itertools.product(*(range(len(axis.sizes)) for axis in self._axes))

    def extent(self, piece: Index) -> Shape:
        """The piece's shape, with the channel axis as two."""
        return sum((axis.extent(i) for axis, i in zip(self._axes, piece, strict=True)), ())

    def first_index(self, piece: Index) -> int:
        """That of the piece's first element in x, in C order."""
        index = 0
        for axis, i in zip(self._axes, piece, strict=True):
            index = index * axis.starts[-1] + axis.starts[i]
        return index

    def chunks(self, aligned: Shape) -> Chunks:
        """The array's chunks, in as many dimensions as x has."""
        return tuple(axis.blocks(sizes)[0] for axis, sizes in self._along(aligned))

    def blocks(self, aligned: Shape) -> dict[Index, Index]:
        """The array's block for each piece."""
        per_axis = (axis.blocks(sizes)[1] for axis, sizes in self._along(aligned))
        return dict(zip(self.pieces(), itertools.product(*per_axis), strict=True))

    def cut(self, array: Array, aligned: Shape) -> Array:
        """Any input, as a Dask array with those chunks."""
        chunks = self.chunks(aligned)
        array = array.reshape(tuple(map(sum, chunks)))
        if isinstance(array, da.Array):
            return array.rechunk(chunks)
        return da.from_array(array, chunks)

    def _along(self, aligned: Shape) -> Iterator[tuple["_Axis", Shape]]:
        sizes = iter(aligned)
        return ((axis, tuple(itertools.islice(sizes, axis.rank))) for axis in self._axes)


class _Axis:
    """One axis of x."""

    rank = 1
    splits_groups = False

    def __init__(self, sizes: Shape) -> None:
        self.sizes = tuple(size for size in sizes if size)
        self.starts = (0, *itertools.accumulate(self.sizes))

    def extent(self, piece: int) -> Shape:
        return (self.sizes[piece],)

    def blocks(self, aligned: Shape) -> tuple[Shape, Index]:
        """The block sizes of an array that is this long here, and the block of each piece."""
        # An array that is shorter than x, as scales are, lies along an axis that is not cut.
        if (length := math.prod(aligned)) != self.starts[-1]:
            return (length,), (0,) * len(self.sizes)
        return self.sizes, tuple(range(len(self.sizes)))


class _ChannelAxis(_Axis):
    """The axis that stands for two: groups, and the channels of a group."""

    rank = 2

    def __init__(self, sizes: Shape, group_size: int) -> None:
        self._group_size = group_size
        # A cut inside a group is joined by cuts at both ends of that group.
        cuts = {0, *itertools.accumulate(sizes)}
        cuts |= {near for cut in cuts for near in (cut - cut % group_size, cut + -cut % group_size)}
        self._cuts = sorted(cuts)
        self.splits_groups = any(cut % group_size for cut in cuts)
        super().__init__(_gaps(self._cuts))

    def extent(self, piece: int) -> Shape:
        size = self.sizes[piece]
        return max(size // self._group_size, 1), min(size, self._group_size)

    def blocks(self, aligned: Shape) -> tuple[Shape, Index]:
        groups, channels = aligned
        if groups == 1 or channels > 1:
            return super().blocks(aligned)
        # A value per group: the pieces of one group meet the same block.
        first_groups = [cut // self._group_size for cut in self._cuts]
        block_of = {group: block for block, group in enumerate(dict.fromkeys(first_groups))}
        return _gaps(block_of), tuple(block_of[group] for group in first_groups[:-1])


def _gaps(cuts: Iterable[int]) -> Shape:
    return tuple(end - start for start, end in itertools.pairwise(cuts))
