"""A problem as it has been cut into tiles and pieces, and the sizes that follow from that."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xnorm._core.geometry import Dim
from xnorm._host.kernel.scratch import padded
from xnorm._host.kernel.variant import Family, Variant


class Cut(NamedTuple):
    """An axis, cut into parts of at most `most` elements."""

    dim: Dim
    most: int

    @property
    def parts(self) -> int:
        return -(-self.dim.size // self.most)


class Partition(NamedTuple):
    """The pieces of a slice: a part of `outer` by a part of `inner`, in each of the sections."""

    sections: Sequence[Dim]
    outer: Cut
    inner: Cut

    @property
    def cuts(self) -> list[Cut]:
        return [*(Cut(dim, 1) for dim in self.sections), self.outer, self.inner]

    @property
    def pieces(self) -> int:
        return math.prod(cut.parts for cut in self.cuts)


class AccumulatorLayout(NamedTuple):
    """The elements of the summed gradients that one task meets, numbered densely."""

    steps: Mapping[int, int]
    """From an axis's `Tiling.summed_stride` to its step in accumulators."""
    number: int


class Tiling(NamedTuple):
    variant: Variant
    batches: Sequence[Dim]
    """The kept axes outside a tile."""
    slices: Cut
    """The kept axis that is cut into tiles."""
    columns: Dim
    """One slice's adjacent columns, with the strides from one column to the next."""
    partitions: Mapping[str, Partition]
    """By the arrays that they serve.

    "measured" is for those that the statistics are of, so that no other changes their bits. "all"
    is for every array. "summed" meets each element of the summed gradients once.
    """
    slice_length: int
    x_bytes: int
    itemsize: int
    """The source's."""
    slices_lead: bool = False
    """Whether the loop over the slices is outside the batches, since it may be the batch."""

    @property
    def cuts(self) -> list[Cut]:
        cuts = [Cut(dim, 1) for dim in self.batches]
        return [self.slices, *cuts] if self.slices_lead else [*cuts, self.slices]

    @property
    def tiles(self) -> int:
        return math.prod([cut.parts for cut in self.cuts])

    @property
    def slice_bytes(self) -> int:
        return self.slice_length * self.itemsize

    @property
    def tile_room(self) -> int:
        """How many elements a tile of rows would have, if all its pieces were full."""
        whole = self.partitions["all"]
        return self.slices.most * whole.pieces * whole.outer.most * whole.inner.most

    def scaled(self, size: int, before: int) -> "Tiling":
        """For a batch of this size in place of that. Nothing is cut in another way."""
        if size == before:
            return self
        variant, batches, slices, columns, partitions, length, x_bytes, itemsize, lead = self
        old = slices.dim if lead or not batches else batches[0]
        new = Dim(old.size // before * size, False, old.strides)
        if old is slices.dim:
            slices = Cut(new, slices.most)
        else:
            batches = [new, *batches[1:]]
        x_bytes = x_bytes // before * size
        return Tiling(
            variant, batches, slices, columns, partitions, length, x_bytes, itemsize, lead
        )

    def buffers(self) -> dict[str, tuple[int, dict[str, int]]]:
        """Return the bytes of each transposed array's buffer, and its step along each axis."""
        (_, outer, inner), found = self.partitions["all"], {}
        if self.variant.family is Family.ROWS:
            line, length, turns = "inner", inner.most, {"slice": self.slices.most}
        else:
            width = self.slices.most * self.columns.size
            line, length, turns = "column", width, {"inner": inner.most}
        turns["outer"] = outer.most
        itemsizes = {name: dtype.itemsize for name, dtype, _ in self.variant.arrays}
        for name, near in self.variant.transposed:
            pitch = padded(length * itemsizes[name])
            steps = {axis: pitch * (1 if axis == near else turns[near]) for axis in turns}
            found[name] = pitch * math.prod(turns.values()), steps | {line: itemsizes[name]}
        return found

    def summed_stride(self, dim: Dim) -> int:
        """Of the first summed gradient. No two axes along which they vary have the same."""
        summed = self.variant.recipe.summed
        return dim.strides.get(summed[0], 0) if summed else 0

    def varies(self, dim: Dim) -> bool:
        return self.summed_stride(dim) != 0

    @property
    def terms(self) -> int:
        """How many each element of the summed gradients has."""
        dims = [self.columns, *[cut.dim for cut in self.cuts + self.partitions["all"].cuts]]
        return math.prod([dim.size for dim in dims if not self.varies(dim)])

    def accumulators(self, by_piece: bool) -> AccumulatorLayout:
        """For tasks of whole tiles, or one piece of each. A line's accumulators are adjacent."""
        cuts = self.partitions["all"].cuts
        within = [(cut.dim, cut.most if by_piece else cut.dim.size) for cut in cuts]
        across = [(self.slices.dim, self.slices.most), (self.columns, self.columns.size)]
        rows = self.variant.family is Family.ROWS
        steps, number = {}, 1
        for dim, extent in reversed(across + within if rows else within + across):
            if self.varies(dim):
                steps[self.summed_stride(dim)], number = number, number * extent
        return AccumulatorLayout(steps, number)
