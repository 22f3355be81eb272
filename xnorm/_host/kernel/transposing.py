"""Arrays that lie across the lines. A piece of each waits in a buffer, with dense lines."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xnorm._host.kernel.lines import CACHE_LINE
from xnorm._host.kernel.tiles import Columns, Piece, Tile
from xnorm._host.llvm.vector import Vector, VectorLike, maximum, minimum, select, transposed

SIDE = 8
"""So many elements of each line are transposed at once."""
DEPTHS = (8, 4, 1)
"""Of so many lines. More than one must be neighbours in the array."""
AHEAD = 2 * SIDE
"""So many elements further along the line, the array is prefetched."""


class _Grid(NamedTuple):
    """Where some lines lie."""

    start: Vector
    along: Vector
    """The bytes from one element of a line to the next."""
    across: Vector
    """The bytes from one line to the next."""

    def at(self, element: Vector, line: VectorLike) -> Vector:
        return self.start + element * self.along + line * self.across


class Buffers:
    """One tile's buffers. Within a piece, the table's steps are theirs, and not the arrays'."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.code = tile, tile.code
        self._axes = dict(tile.variant.transposed)
        # A slice of one piece is copied once, for all passes.
        self._held = {name: self.code.variable(-1) for name in self._axes}

    @contextmanager
    def holding(self, piece: Piece, written: Collection[str]) -> Iterator[Piece]:
        """Give the piece in the buffers. Copy the inputs before, and those written afterwards."""
        own = {n: self.tile.scratch.buffer(n) for n in self._axes if n in piece.position}
        for name, buffer in own.items():
            if name not in written:
                with self.code.when(self._held[name].get() != piece.number):
                    self._copy(piece, name, buffer, writes=False)
            self._held[name].set(piece.number)
        yield piece._replace(position=piece.position | own)
        for name, buffer in own.items():
            if name in written:
                self._copy(piece, name, buffer, writes=True)

    def _copy(self, piece: Piece, name: str, buffer: Vector, writes: bool) -> None:
        tile, code, table = self.tile, self.code, self.tile.table
        itemsize = next(one.dtype.itemsize for one in tile.variant.arrays if one.name == name)
        if isinstance(tile, Columns):
            line, length, turns = "column", tile.width, {"inner": piece.inner}
        else:
            line, length, turns = "inner", piece.inner, {"slice": tile.size}
        turns["outer"] = piece.outer
        lines = turns.pop(near := self._axes[name])
        ((far, layers),) = turns.items()
        along, across, onward = (table[f"array.{axis}.{name}"] for axis in (line, near, far))
        pitch, layer_bytes = (table[f"buffer.{axis}.{name}"] for axis in (near, far))
        # As with a group's few channels, which go on in the next group.
        joins = (onward == lines * across) & (layer_bytes == lines * pitch)
        lines, layers = select(joins, lines * layers, lines), select(joins, 1, layers)
        with code.loop(0, layers) as layer:
            array = _Grid(piece.position[name] + layer * onward, along, across)
            near_by = _Grid(buffer + layer * layer_bytes, code.integer(itemsize), pitch)
            _copy_lines(array, near_by, length, lines, itemsize, writes)


def _copy_lines(
    array: _Grid, buffer: _Grid, length: Vector, lines: Vector, itemsize: int, writes: bool
) -> None:
    """Walk the array in its own order, since the buffer is in the cache."""
    code, bits = length.code, f"i{8 * itemsize}"
    # Lines at a power of two apart evict each other, so a store fills what it can of a cache line.
    depths = sorted({*DEPTHS, min(CACHE_LINE // itemsize, 32)}, reverse=True) if writes else DEPTHS
    with code.when(length >= SIDE), _blocks(length, SIDE) as i:
        _prefetch(array, i + AHEAD, lines)
        done = code.constant("i1", 0)
        for depth in depths:
            fits = ~done & (lines >= depth) & ((array.across == itemsize) | (depth == 1))
            done |= fits
            with code.when(fits), _blocks(lines, depth) as j:
                columns = _addresses(array.at(i, j), array.along, SIDE)
                rows = _addresses(buffer.at(i, j), buffer.across, depth)
                sources, targets = (rows, columns) if writes else (columns, rows)
                block = [code.load(address, bits, len(targets)) for address in sources]
                for address, v in zip(targets, transposed(block), strict=True):
                    code.store(address, v)
    with code.when(length < SIDE), code.loop(0, length) as i, code.loop(0, lines) as j:
        source, target = (buffer, array) if writes else (array, buffer)
        code.store(target.at(i, j), code.load(source.at(i, j), bits))


def _prefetch(array: _Grid, first: Vector, lines: Vector) -> None:
    """Fetch `SIDE` elements of every line. The hardware foresees no such short runs."""
    code, extent = first.code, (lines - 1) * array.across
    start = array.at(first, 0) + minimum(extent, 0)
    gap = start.cast("ptrtoint", "i64") & (CACHE_LINE - 1)
    with code.loop(0, gap + maximum(extent, -extent) + 1, CACHE_LINE) as offset:
        for address in _addresses(start + offset, array.along, SIDE):
            code.prefetch(address)


@contextmanager
def _blocks(count: Vector, size: int) -> Iterator[Vector]:
    """Loop over the starts of blocks. The last overlaps the one before, and so ends in bounds."""
    with count.code.loop(0, count, size) as start:
        yield minimum(start, count - size)


def _addresses(first: Vector, step: Vector, count: int) -> list[Vector]:
    return [first + i * step for i in range(count)]
