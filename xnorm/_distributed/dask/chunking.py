"""The pieces into which chunks cut a call, and the block of each array that a piece meets.

A piece is a box, with a range of each label. Labels are numbered from 0 here.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

from xnorm._core.call import Shape
from xnorm._core.graph_function import Axes

Index: TypeAlias = tuple[int, ...]
Chunks: TypeAlias = tuple[Shape, ...]


class Placing(NamedTuple):
    """How an array lies among the labels."""

    aligned: Shape
    """The array's size along each label. Where that is not the label's, every piece meets all."""
    axes: Axes

    @classmethod
    def by_labels(cls, aligned: Shape) -> Self:
        return cls(aligned, tuple((label,) for label in range(len(aligned))))


@dataclass(frozen=True)
class Chunking:
    sizes: Chunks
    """For each label, the pieces' sizes along it."""

    @classmethod
    def of(
        cls, shape: Shape, chunked: Iterable[tuple[Axes, Chunks]], every: Sequence[Axes]
    ) -> Self:
        """Cut each label as the first array that has it does, as far as `every` one can follow."""
        found: dict[int, Shape] = {}
        for axes, chunks in chunked:
            for labels, sizes in zip(axes, chunks, strict=True):
                found = _by_label(labels, shape, sizes) | found
        # A block is one range of an axis, so the labels outside a cut one are cut into ones.
        joined = [labels for axes in every for labels in axes if labels[1:]]
        for labels in joined * len(joined):
            if cut := [i for i, label in enumerate(labels) if found.get(label, ())[1:]]:
                found |= {label: (1,) * shape[label] or (0,) for label in labels[: cut[-1]]}
        return cls(tuple(found.get(label, (size,)) for label, size in enumerate(shape)))

    @property
    def cut(self) -> set[int]:
        return {label for label, sizes in enumerate(self.sizes) if sizes[1:]}

    def pieces(self) -> Iterator[Index]:
        return itertools.product(*(range(len(sizes)) for sizes in self.sizes))

    def start(self, piece: Index) -> Index:
        return tuple(starts[i] for starts, i in zip(self._starts, piece, strict=True))

    def extent(self, piece: Index, aligned: Shape | None = None) -> Shape:
        """Return the shape of a piece, or of an array's block for it."""
        along = self._along(aligned) if aligned else self.sizes
        return tuple(sizes[min(i, len(sizes) - 1)] for sizes, i in zip(along, piece, strict=True))

    def chunks(self, placing: Placing) -> Chunks:
        along = self._along(placing.aligned)
        each = (itertools.product(*[along[label] for label in axis]) for axis in placing.axes)
        return tuple(tuple(map(math.prod, sizes)) for sizes in each)

    def block(self, piece: Index, placing: Placing) -> Index:
        """Return the place of an array's block for a piece."""
        along, found = self._along(placing.aligned), []
        for axis in placing.axes:
            place = 0
            for label in axis:
                place = place * len(along[label]) + min(piece[label], len(along[label]) - 1)
            found.append(place)
        return tuple(found)

    def _along(self, aligned: Shape) -> list[Shape]:
        own = zip(self.sizes, self._starts, aligned, strict=True)
        return [sizes if starts[-1] == size else (size,) for sizes, starts, size in own]

    @cached_property
    def _starts(self) -> list[Index]:
        return [(0, *itertools.accumulate(sizes)) for sizes in self.sizes]


def _by_label(labels: Sequence[int], shape: Shape, chunks: Shape) -> dict[int, Shape]:
    """Return the cuts of an axis's labels that are nearest to its chunks, and make none larger."""
    found, sizes = dict[int, Shape](), [size for size in chunks if size]
    for i, label in enumerate(labels if sizes else ()):
        inner = math.prod([shape[one] for one in labels[i + 1 :]])
        if sum(sizes) == shape[label] * inner and not any(size % inner for size in sizes):
            found[label] = tuple(size // inner for size in sizes)
        else:
            most = max(max(sizes) // inner, 1)
            found[label] = tuple(min(most, shape[label] - n) for n in range(0, shape[label], most))
        if max(sizes) >= inner:
            return {one: (shape[one],) for one in labels} | found
    return found
