"""The last pass of a call with dynamic scales. No element is stored before its scale is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from xnorm._host.kernel.lines import Access, Elements, Line, View
from xnorm._host.kernel.scratch import BLOCKS_AT_ONCE, KEPT_VALUES, SMALL_BLOCK, Fields
from xnorm._host.kernel.tiles import Piece, Site, Tile
from xnorm._host.kernel.variant import Family
from xnorm._host.llvm import conversions
from xnorm._host.llvm.floats import absolute, from_bits, to_bits
from xnorm._host.llvm.math import VectorMath
from xnorm._host.llvm.vector import Vector, VectorLike, maximum, minimum, select
from xnorm._math.formats import tiled_place

Values: TypeAlias = Callable[[Elements], Vector]

_LANES = 16
"""The smallest block."""


class Scales:
    def __init__(self, tile: Tile, value: Values) -> None:
        form = tile.variant.recipe.format
        assert form is not None
        self.tile, self.code, self.form, self.value = tile, tile.code, form, value
        self.m = VectorMath(tile.variant.recipe.arithmetic)
        self.kept, self.prepared = tile.scratch.values("kept"), tile.scratch.values("prepared")

    def store(self, piece: Piece, fields: Fields) -> None:
        if self.tile.variant.family is not Family.ROWS:
            self._across_rows(piece, fields)
            return
        with self.tile.sites(piece, fields) as site:
            scales, block = self._scales(site), self.form.block
            del site.position["scale_out"]
            line = self.tile.line(site, ahead="all.ahead")
            if block and (block <= KEPT_VALUES or self.tile.variant.recipe.rotation):
                self._many_blocks(line, scales)
            else:
                self._one_block(line, scales)

    def _one_block(self, line: Line, scales: View) -> None:
        """Its values wait in the scratch if they fit, as rotated ones do. Else they are redone."""
        fits = line.length <= self.tile.table["scratch.most_kept"]
        ways: list[tuple[Vector, Values, Values]] = [(fits, self._keeping, self._recalled)]
        if not self.tile.variant.recipe.rotation:
            ways.append((~fits, self.value, self.value))
        for condition, first, again in ways:
            with self.code.when(condition):
                scale = self.form.scale_of(self.m, line.biggest(first))
                scales.store(0, scale)
                prepared = self.form.prepared(self.m, scale)
                for at in self._steps(line):
                    self._store(at, again(at), prepared)

    def _many_blocks(self, line: Line, scales: View) -> None:
        """Their values wait in the scratch, while a vector of scales is found at a time."""
        form, block = self.form, self.form.block
        for at in line.steps():
            self._keeping(at)
        for at, biggest in self._biggests(line.length):
            at.store(scales, scale := form.scale_of(self.m, biggest))
            at.store(self.prepared, form.prepared(self.m, scale))
        for at in self._steps(line):
            first, *second = (
                self.prepared.load(at.index // block + i, 1, line.kind).splat(min(at.lanes, block))
                for i in range(-(-at.lanes // block))
            )
            prepared = first.shuffled(second[0], range(at.lanes)) if second else first
            self._store(at, self._recalled(at), prepared)

    def _across_rows(self, piece: Piece, fields: Fields) -> None:
        """The piece is one block of each row, and vectors run across rows."""
        tile, form, position = self.tile, self.form, dict(piece.position)
        scales = tile.line(Site({"scale_out": position.pop("scale_out")}, tile.size, "column", {}))
        piece = piece._replace(position=position)
        for at in scales.steps((8, 1)):
            at.store(self.prepared, 0.0)
        with tile.sites(piece, fields) as site:
            for at in tile.line(site, ahead="all.ahead").steps():
                bits = maximum(to_bits(at.load(self.prepared)), to_bits(absolute(self.value(at))))
                at.store(self.prepared, from_bits(bits))
        for at in scales.steps((8, 1)):
            at.store("scale_out", scale := form.scale_of(self.m, at.load(self.prepared)))
            at.store(self.prepared, form.prepared(self.m, scale))
        with tile.sites(piece, fields) as site:
            for at in tile.line(site).steps():
                self._store(at, self.value(at), at.load(self.prepared))

    def _biggests(self, length: Vector) -> Iterator[tuple[Elements, Vector]]:
        """Loops over the blocks of the kept values, with each one's biggest magnitude."""
        block, kind = self.form.block, self.m.kind
        blocks = Line((length + (block - 1)) // block, kind, {}, {})
        if block <= SMALL_BLOCK:
            self.kept.store(length, self.code.constant(kind, 0.0, block))
            for at in blocks.steps((BLOCKS_AT_ONCE, 1)):
                yield at, self._biggest_of_each(at.index * block, at.lanes)
            return
        with self.code.loop(0, blocks.length) as i:
            own = {"kept": View(self.kept.at(i * block), self.kept.dtype)}
            one = Line(minimum(length - i * block, block), kind, own, {})
            yield Elements(blocks, i, 1), one.biggest(lambda at: at["kept"])

    def _biggest_of_each(self, start: Vector, count: int) -> Vector:
        """A lane for each of so many blocks. As integers, NaNs come out on top."""
        block, kind = self.form.block, self.m.kind
        vectors = [
            to_bits(absolute(self.kept.load(start + i * block, block, kind))).folded(
                _LANES, maximum
            )
            for i in range(count)
        ]
        if count == 1:
            return from_bits(vectors[0].folded(1, maximum))
        while len(vectors) > 1:
            vectors = [*map(_of_neighbours, vectors[0::2], vectors[1::2])]
        return from_bits(_of_neighbours(vectors[0], vectors[0]).part(0, count))

    def _keeping(self, at: Elements) -> Vector:
        at.store(self.kept, v := self.value(at))
        return v

    def _recalled(self, at: Elements) -> Vector:
        return at.load(self.kept)

    def _steps(self, line: Line) -> Iterator[Elements]:
        """In the row's order, and by whole bytes."""
        plain = Line(line.length, line.kind, line.views, line.scalars, line.prefetches)
        return plain.steps((32, 8, 2 if self.form.packed else 1))

    def _store(self, at: Elements, v: Vector, prepared: Vector) -> None:
        v = self.form.scaled(self.m, v, prepared)
        if not self.form.packed:
            at.store("out", v)
            return
        out = at.line.views["out"]
        out.store_bits(at.index >> 1, conversions.packed(conversions.encode(v, out.dtype)))

    def _scales(self, site: Site) -> View:
        """From the line's first block on."""
        own = {name: v for name, v in site.position.items() if name in ("scale_out", "index")}
        line = self.tile.line(site._replace(position=own, fields={}))
        view = line.views["scale_out"]
        if not self.form.tiled:
            return view
        index, width = line.views["index"].load(0, 1, "i64"), self.tile.table["slice_length"]
        block = self.code.integer(self.form.block) if self.form.block else width
        stride = view.dtype.itemsize if view.access is Access.DENSE else view.stride
        start = view.at(tiled_place(index // width, 0, (width + block - 1) // block))
        return _TiledView(start, view.dtype, Access.STRIDED, stride, first=index % width // block)


@dataclass(frozen=True, eq=False)
class _TiledView(View):
    """One row's scales. A place is the sum of the row's part and the block's."""

    first: VectorLike = 0

    def addresses(self, i: VectorLike, lanes: int, count: Vector | None) -> Iterator[Vector]:
        code = self.address.code
        for lane in range(lanes):
            own = lane if count is None else select(count > lane, code.integer(lane), count - 1)
            yield self.at(tiled_place(0, code.integer(i) + self.first + own, 0))


def _of_neighbours(u: Vector, v: Vector) -> Vector:
    """The bigger of each two neighbouring lanes, of u and then of v."""
    return maximum(*(u.shuffled(v, range(first, 2 * u.lanes, 2)) for first in (0, 1)))
