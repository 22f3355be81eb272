"""A tile of neighbouring slices, and the three ways to partition its elements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from xnorm._core.roles import ROLES, Span
from xnorm._host.kernel.bands import BAND, Band
from xnorm._host.kernel.integers import IndexView, IntegerView
from xnorm._host.kernel.lines import (
    CACHE_LINE,
    COMBINE,
    SIDE_BY_SIDE,
    TERMS,
    Access,
    Alignment,
    CrossTotals,
    Elements,
    Line,
    Terms,
    View,
    folded,
    totals_side_by_side,
)
from xnorm._host.kernel.pairs import RotatedLine
from xnorm._host.kernel.scratch import Fields, Scratch
from xnorm._host.kernel.table import Position, Table
from xnorm._host.kernel.variant import CachePolicy, Family, Variant
from xnorm._host.llvm.math import VectorMath
from xnorm._host.llvm.vector import Vector, VectorLike, minimum
from xnorm._math.reductions import START, Combining

SHORT_ROW = 128
"""Up to this length, to set up a row's loops would take about as long as to run them."""


class Totals(NamedTuple):
    """The fields that take a round's totals, and how each combines its terms."""

    ways: Sequence[Combining]
    views: Sequence[View]


class Piece(NamedTuple):
    """The same box of each slice in a tile: `outer` by `inner` elements."""

    partition: str
    number: Vector
    position: Position
    outer: Vector
    inner: Vector


class Site(NamedTuple):
    """Where a line lies."""

    position: Position
    length: Vector
    axis: str
    fields: Fields
    depth: Vector | None = None
    """For a band, the number of its lines. They follow each other along the axis `down`."""
    down: str = ""
    order: View | None = None
    """The indices of the line's elements, if they do not follow each other."""
    first: VectorLike = 0
    """For a band of a group's rows, the first one's place in their order."""

    @property
    def lines(self) -> Vector:
        return self.length.code.integer(1) if self.depth is None else self.depth


@dataclass
class Tile(ABC):
    variant: Variant
    table: Table
    position: Position
    size: Vector
    """The number of slices."""
    scratch: Scratch
    scalars: Mapping[str, Vector]

    def __post_init__(self) -> None:
        self.code = self.size.code
        self.kind = VectorMath(self.variant.recipe.arithmetic).kind

    @property
    def length(self) -> Vector:
        """The number of a slice's elements."""
        return self.table["slice_length"]

    def runs(self, stages: int) -> Vector:
        """Return whether the tile goes through any of these stages now."""
        return self.table.runs(stages)

    def pieces(self, partition: str) -> Vector:
        return self.table[f"{partition}.pieces"]

    def span(self, partition: str) -> Vector:
        """Return how many of the pieces this launch takes at once."""
        return self.table[f"{partition}.span"]

    def moved(self, position: Position, piece: Piece, axis: str, i: Vector) -> Position:
        """Return the position so many steps along a piece's `outer` or `inner` loop."""
        return self.table.moved(position, f"{piece.partition}.{axis}", i)

    def slices(self, fields: Fields) -> Iterator[Elements]:
        """Loops over the slices, with these fields and the call's statistics in float64."""
        views = {
            name: View(self.position[name], dtype, Access.STRIDED, self.table[f"slice.{name}"])
            for name, dtype, access in self.variant.arrays
            if access is Access.BY_SLICE
        }
        dense, scalars = self.variant.dense_by_slice, {**self.scalars, "length": self.length}
        views |= {name: replace(views[name], access=Access.DENSE) for name in dense or ()}
        widths = (4, 1) if dense is None else (8, 1)
        return Line(self.size, "double", {**views, **fields}, scalars).steps(widths)

    def piece(self, partition: str, index: Vector, names: Sequence[str]) -> Piece:
        """One piece of the slices, in the arrays of these names."""
        table, zero = self.table, self.code.integer(0)
        start = {name: self.position[name] for name in names} | {"outer": zero, "inner": zero}
        position = table.reached(start, partition, index)
        outer, inner = (
            minimum(
                table[f"{partition}.{axis}_size"] - position.pop(axis),
                table[f"{partition}.{axis}_most"],
            )
            for axis in ("outer", "inner")
        )
        return Piece(partition, index, position, outer, inner)

    def count(self, piece: Piece) -> Vector:
        """The number of a slice's elements in the piece."""
        return piece.outer * piece.inner

    def views(self, site: Site, ahead: str | None) -> Mapping[str, View]:
        views, recipe = dict(site.fields), self.variant.recipe
        for name, dtype, access in self.variant.arrays:
            if name not in site.position:
                continue
            stride = self.table[f"{site.axis}.{name}"] if access is Access.STRIDED else 0
            of_integers = IndexView if name == "index" else IntegerView
            seen_as = of_integers if name in recipe.integers else View
            spacing = dict(self.variant.spaced).get(name, 0)
            view = seen_as(site.position[name], dtype, access, stride, spacing=spacing)
            if access is Access.DENSE and ahead and self._may_be_large(name):
                view = replace(view, ahead=self.table[f"{ahead}.{name}"])
            views[name] = view
        return views

    def line(self, site: Site, kind: str | None = None, ahead: str | None = None) -> Line:
        """The arrays along a line. `ahead` names the table's distances to prefetch at."""
        views, recipe = self.views(site, ahead), self.variant.recipe
        writes = any(name in views for name in recipe.stored)
        prefetches = self._uses(CachePolicy.LATE if writes else CachePolicy.PREFETCHING)
        line = Line(site.length, kind or self.kind, views, self.scalars, prefetches)
        if recipe.rotation and recipe.rotation.tables[0] in views:
            return RotatedLine(line, recipe.rotation)
        if site.depth is None:
            return line
        arrays = [name for name in self.variant.descending if name in site.position]
        return Band(line, site.depth, self.table.steps(arrays, site.down), recipe.is_light)

    def fill(self, piece: Piece, fields: Fields, value: Callable[[Elements], Vector]) -> None:
        """Store each element's value in `out`."""
        with self.sites(piece, fields, banded=True) as site:
            for at in self.line(site, ahead="all.ahead").steps(alignment=self.alignment(site)):
                at.store("out", value(at))

    def alignment(self, site: Site) -> Alignment | None:
        recipe = self.variant.recipe
        sizes = {
            name: dtype.itemsize
            for name, dtype, access in self.variant.arrays
            if name in recipe.stored and access is Access.DENSE
        }
        if "out" not in sizes:
            return None
        alike = [name for name, size in sizes.items() if size == sizes["out"]]
        starts = {name: site.position[name].cast("ptrtoint", "i64") for name in alike}
        distances = [start - starts["out"] for start in starts.values()]
        if site.depth is not None:
            distances += self.table.steps(alike, site.down).values()
        bypasses = self._uses(CachePolicy.BYPASSING)
        for distance in distances:
            bypasses &= distance % CACHE_LINE == 0
        # To align the stores would put the accumulators out of line.
        return Alignment(bypasses, alike, when_long=not recipe.summed)

    def _uses(self, policy: CachePolicy) -> Vector:
        uses: Vector = self.table.counts.policy >= policy.value
        return uses

    def _may_be_large(self, name: str) -> bool:
        large = ROLES[name].span in (Span.ELEMENTS, Span.OPERAND) and name != "index"
        return large and name not in (*self.variant.recipe.summed, *dict(self.variant.transposed))

    @abstractmethod
    @contextmanager
    def sites(self, piece: Piece, fields: Fields, banded: bool = False) -> Iterator[Site]:
        """A loop over the piece's lines, with the fields of each element's slice.

        If `banded`, lines that share their fields may come as bands.
        """

    @abstractmethod
    def reduce(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        """Store in `totals` each slice's totals of the elements' terms, over the piece."""


class Rows(Tile):
    """There are leaner loops for short rows that are one line of whole vectors."""

    @contextmanager
    def sites(self, piece: Piece, fields: Fields, banded: bool = False) -> Iterator[Site]:
        with self.code.loop(0, self.size) as row, self._lines_of(row, piece, fields) as site:
            yield site

    def fill(self, piece: Piece, fields: Fields, value: Callable[[Elements], Vector]) -> None:
        short = self._is_short(piece) & ~self._uses(CachePolicy.BYPASSING)
        steps = self.table.steps(piece.position, "slice")
        rows = self.code.stepping(piece.position, steps, self.size)
        with self.code.when(short), rows as (row, position):
            for at in self._short_line(row, position, piece, fields).steps((32, 8)):
                at.store("out", value(at))
        with self.code.when(~short):
            super().fill(piece, fields, value)

    def reduce(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        if self.variant.recipe.rotation and piece.partition == "all":
            self._reduce_in_turn(piece, fields, terms, totals)
            return
        short = self._is_short(piece)
        with self.code.when(short):
            self._reduce_side_by_side(piece, fields, terms, totals)
        with self.code.when(~short):
            self._reduce_in_turn(piece, fields, terms, totals)

    def _reduce_side_by_side(
        self, piece: Piece, fields: Fields, terms: Terms, totals: Totals
    ) -> None:
        with self.code.loop(0, self.size, SIDE_BY_SIDE) as first:
            # Past the tile's end its last row is summed again, into the padding of `totals`.
            lines = []
            for row in (minimum(first + i, self.size - 1) for i in range(SIDE_BY_SIDE)):
                position = self.table.moved(piece.position, "slice", row)
                lines.append(self._short_line(row, position, piece, fields))
            found = totals_side_by_side(lines, totals.ways, terms)
            for total, v in zip(totals.views, found, strict=True):
                total.store(first, v)

    def _is_short(self, piece: Piece) -> Vector:
        return (piece.inner <= SHORT_ROW) & (piece.inner % 8 == 0) & (piece.outer == 1)

    def _short_line(self, row: Vector, position: Position, piece: Piece, fields: Fields) -> Line:
        site = self._site(row, 0, position, piece, fields)
        return self.line(site, ahead=f"{piece.partition}.ahead")

    def _reduce_in_turn(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        code, (ways, views) = self.code, totals
        with code.loop(0, self.size) as row:
            running = [code.variable(code.constant("double", START[how])) for how in ways]
            with self._lines_of(row, piece, fields) as site:
                line = self.line(site, ahead=f"{piece.partition}.ahead")
                for how, variable, v in zip(ways, running, line.totals(ways, terms), strict=True):
                    variable.set(COMBINE[how](variable.get(), v))
            for total, variable in zip(views, running, strict=True):
                total.store(row, variable.get())

    @contextmanager
    def _lines_of(self, row: Vector, piece: Piece, fields: Fields) -> Iterator[Site]:
        start = self.table.moved(piece.position, "slice", row)
        with self.code.loop(0, piece.outer) as i:
            position = self.moved(start, piece, "outer", i)
            yield self._site(row, i, position, piece, fields)

    def _site(
        self, row: Vector, line: VectorLike, position: Position, piece: Piece, fields: Fields
    ) -> Site:
        own = {name: view.fixed_at(row) for name, view in fields.items()}
        line += (piece.number * self.size + row) * self.table["all.outer_most"]
        for name in self.variant.kept:
            kept = self.scratch.values(f"kept.{name}")
            own[name] = replace(kept, address=kept.at(line * self.table["all.inner_most"]))
        return Site(position, piece.inner, f"{piece.partition}.inner", own)


class Columns(Tile):
    @property
    def band(self) -> int:
        """The most lines in a site."""
        return BAND

    @property
    def width(self) -> Vector:
        return self.size

    @contextmanager
    def sites(self, piece: Piece, fields: Fields, banded: bool = False) -> Iterator[Site]:
        down = f"{piece.partition}.inner"
        most = BAND if banded and self.variant.descending else 1
        with self.code.loop(0, piece.outer) as i:
            start = self.moved(piece.position, piece, "outer", i)
            with self.code.loop(0, piece.inner, most) as j:
                depth = None if most == 1 else minimum(piece.inner - j, most)
                position = self.moved(start, piece, "inner", j)
                yield Site(position, self.width, "column", fields, depth, down)

    def reduce(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        code, (ways, views) = self.code, totals
        sums = CrossTotals(ways, [*self.scratch.working("recent").values()][: len(ways)], views)
        sums.clear(self.width)
        recent, left = code.variable(0), code.variable(piece.outer * piece.inner)
        with self.sites(piece, fields, banded=True) as site:
            sums.add(self.line(site, ahead=f"{piece.partition}.ahead"), terms)
            recent.add(site.lines)
            left.add(-site.lines)
            with code.when((recent.get() > TERMS - self.band) | (left.get() == 0)):
                sums.flush(self.width)
                recent.set(0)


class Groups(Columns):
    """Columns, with each slice's fields spread over its columns, and their sums folded back."""

    @property
    def width(self) -> Vector:
        return self.size * self.table["group"]

    def count(self, piece: Piece) -> Vector:
        return super().count(piece) * self.table["group"]

    @contextmanager
    def sites(self, piece: Piece, fields: Fields, banded: bool = False) -> Iterator[Site]:
        group = self.table["group"]
        spread = {
            name: view for name, view in self.scratch.working("spread").items() if name in fields
        }
        lanes = CACHE_LINE // self.variant.arithmetic.itemsize
        with self.code.loop(0, self.size) as i:
            values = {name: v.load(i, 1, self.kind).splat(lanes) for name, v in fields.items()}
            # What spills past a group is overwritten by the next, or lands in the padding.
            with self.code.loop(0, group, lanes) as column:
                for name, v in values.items():
                    spread[name].store(i * group + column, v)
        with super().sites(piece, spread, banded) as site:
            yield site

    def reduce(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        code, group, (ways, views) = self.code, self.table["group"], totals
        by_column = [*self.scratch.working("by_column").values()][: len(ways)]
        super().reduce(piece, fields, terms, Totals(ways, by_column))
        with code.loop(0, self.size) as i:
            column, stop = i * group, (i + 1) * group
            found = [code.constant("double", START[how], 8) for how in ways]
            for lanes in (8, 1):
                running = folded(ways, found, lanes)
                start, column = column, column + ((stop - column) & -lanes)
                with code.loop(start, column, lanes) as j:
                    for how, variable, view in zip(ways, running, by_column, strict=True):
                        variable.set(COMBINE[how](variable.get(), view.load(j, lanes, "double")))
                found = [variable.get() for variable in running]
            for total, v in zip(views, found, strict=True):
                total.store(i, v)


TILES: Mapping[Family, type[Tile]] = {
    Family.ROWS: Rows,
    Family.COLUMNS: Columns,
    Family.GROUPS: Groups,
}
