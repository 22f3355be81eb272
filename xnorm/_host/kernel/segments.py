"""The kernel for slices that are groups: runs of a loop's elements, taken in a given order.

The work is cut by elements. A task has one *range* of places in that order, and takes the groups
and the pieces that start there. A group that is no longer than a range goes through all stages in
the first launch. A longer one is cut into pieces of a range's length, and takes a launch a stage.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from xnorm._host.kernel.build import Arguments, call_values, kernel_code, name_of
from xnorm._host.kernel.integers import IndexView
from xnorm._host.kernel.lines import (
    CACHE_LINE,
    TERMS,
    Access,
    Alignment,
    Elements,
    Line,
    Terms,
    View,
)
from xnorm._host.kernel.scratch import Fields, Scratch
from xnorm._host.kernel.stages import TileStages
from xnorm._host.kernel.table import Position, Table, TableLayout
from xnorm._host.kernel.tiles import Columns, Piece, Rows, Site, Tile, Totals
from xnorm._host.kernel.variant import Family, Variant
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import Vector, VectorLike, maximum, minimum, select

ROWS_AHEAD = 12
"""So many places further on in the order, a row is prefetched. No hardware can foresee it."""


class GroupVariant(NamedTuple):
    variant: Variant
    axis: str
    """Which loop of a piece runs through a group, `inner` or `outer`."""
    order: np.dtype[np.integer] | None
    """The dtype of the elements' indices, unless they lie in order."""
    lanes: int
    """For a few columns, the vector that holds them all. Otherwise 0."""


class _Group(NamedTuple):
    """The group at hand, as a task sees it."""

    start: Vector
    size: Vector
    stages: Vector
    order: View | None
    is_long: Vector


def generate(grouped: GroupVariant, target: Target) -> tuple[str, TableLayout]:
    """Return the kernel's LLVM text, and the layout of its table."""

    def run(table: Table, arguments: Arguments, thread: Vector, task: Vector) -> None:
        _run_task(grouped, table, arguments, thread, task)

    return kernel_code(f"{name_of(grouped.variant)}_by_group", target, run)


def _run_task(
    grouped: GroupVariant, table: Table, arguments: Arguments, thread: Vector, task: Vector
) -> None:
    code, variant = task.code, grouped.variant
    scratch = Scratch(variant, table, arguments.scratch, thread)
    scalars, origin, address_of = call_values(variant, table, arguments)
    offsets = address_of("offsets")
    order = grouped.order and View(address_of("order"), grouped.order)

    def offset(group: Vector) -> Vector:
        return code.load(offsets + 8 * group, "i64")

    ranges, most, count = table["ranges"], table["range"], table["groups"]
    batch, low = task // ranges, task % ranges * most
    position = table.reached(origin | {"first_slice": code.integer(0)}, "batch", batch)
    size = minimum(table.counts.slices - position.pop("first_slice"), table["tile_size"])
    # The group before the first that starts here may have a piece that does.
    number = code.variable(maximum(_first_from(low, offset, count) - 1, 0))
    with code.repeat(lambda: (number.get() < count) & (offset(number.get()) < low + most)):
        start, stop = offset(number.get()), offset(number.get() + 1)
        is_long = stop - start > most
        piece = select(start < low, (low - start + most - 1) // most, 0)
        asked, first_stage = table.counts.stages, next(iter(variant.stages))
        by_piece = sum(stage for stage, partition in variant.stages.items() if partition)
        of_long = select(piece == 0, asked, asked & by_piece)
        of_short = select(asked == first_stage, sum(variant.stages), code.integer(0))
        stages = select(is_long, of_long, of_short)
        with code.when(((piece == 0) | (start + piece * most < stop)) & (stages != 0)):
            group = _Group(start, stop - start, stages, order, is_long)
            own = table.moved(position, "group", number.get())
            kind = _GroupRows if variant.family is Family.ROWS else _GroupColumns
            tile = kind(variant, table, own, size, scratch, scalars, group=group, form=grouped)
            # A long group has the states of two pieces for each range that it reaches into.
            place = 2 * (batch * ranges + start // most) * table["state_bytes"]
            pieces = dict.fromkeys(("measured", "all"), piece)
            TileStages(tile, pieces, scratch.state(place, is_long)).run(None)
        number.add(1)


def _first_from(place: Vector, offset: Callable[[Vector], Vector], count: Vector) -> Vector:
    """Return the first group that starts at or after a place, by bisection."""
    code = place.code
    low, high = code.variable(0), code.variable(count)
    with code.repeat(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) >> 1
        is_before = offset(middle) < place
        low.set(select(is_before, middle + 1, low.get()))
        high.set(select(is_before, high.get(), middle))
    return low.get()


@dataclass
class _GroupTile(Tile):
    """One group of neighbouring slices. Beside the group's own loop, a slice has its `others`."""

    group: _Group = field(kw_only=True)
    form: GroupVariant = field(kw_only=True)
    passes: int = field(default=0, kw_only=True)
    """How many have been written so far."""

    @property
    def length(self) -> Vector:
        return self.group.size * self.table["others"]

    def runs(self, stages: int) -> Vector:
        wanted: Vector = self.group.stages & stages
        return wanted != 0

    def pieces(self, partition: str) -> Vector:
        return (self.group.size + self.table["range"] - 1) // self.table["range"]

    def span(self, partition: str) -> Vector:
        return self.code.integer(1)

    def piece(self, partition: str, index: Vector, names: Sequence[str]) -> Piece:
        self.passes += 1
        size = minimum(self.group.size - index * self.table["range"], self.table["range"])
        position, sections = {name: self.position[name] for name in names}, self.table["sections"]
        if self.form.axis == "outer":
            return Piece("all", index, position, sections * size, self.table["line"])
        return Piece("all", index, position, sections, size)

    def moved(self, position: Position, piece: Piece, axis: str, i: Vector) -> Position:
        if axis == "inner":
            return self._at_element(position, self._first(piece) + i)
        if self.form.axis == "inner":
            return self.table.reached(position, "section", i)
        size = piece.outer // self.table["sections"]
        section = self.code.variable(0)
        with self.code.when(i >= size):
            section.set(i // size)
        position = self.table.reached(position, "section", section.get())
        return self._at_element(position, self._first(piece) + i - section.get() * size)

    def _first(self, piece: Piece) -> Vector:
        return self.group.start + piece.number * self.table["range"]

    def _at_element(self, position: Position, place: Vector) -> Position:
        table, order = self.table, self.group.order
        if order is None:
            return table.moved(position, "element", place)
        # A short group's first pass fetches for all. A long one's passes are launches apart.
        with self.code.when(self.group.is_long | (self.passes == 1)):
            self._prefetch(self.position if self.passes == 1 else position, place, order)
        return table.moved(position, "element", _index_at(order, place))

    def _prefetch(self, position: Position, place: Vector, order: View) -> None:
        code, table = self.code, self.table
        later = _index_at(order, minimum(place + ROWS_AHEAD, table["elements"] - 1))
        for name, dtype, access in self.variant.arrays:
            if name in position and access is Access.DENSE and name != "index":
                start = position[name] + later * table[f"element.{name}"]
                last = table["fetched"] * dtype.itemsize - 1
                if lanes := self.form.lanes:
                    for offset in range(0, lanes * dtype.itemsize, CACHE_LINE):
                        code.prefetch(start + offset)
                else:
                    with code.loop(0, last, CACHE_LINE) as distance:
                        code.prefetch(start + distance)
                code.prefetch(start + last)


class _GroupColumns(_GroupTile, Columns):
    """A few columns stay in registers, with their fields and totals, down many rows."""

    @property
    def band(self) -> int:
        return TERMS if self.form.lanes else 1

    @contextmanager
    def sites(self, piece: Piece, fields: Fields, banded: bool = False) -> Iterator[Site]:
        if not self.form.lanes:
            with super().sites(piece, fields, banded) as site:
                yield site
            return
        with self.code.loop(0, piece.outer) as i, self.code.loop(0, piece.inner, TERMS) as j:
            start, depth = (
                self.moved(piece.position, piece, "outer", i),
                minimum(piece.inner - j, TERMS),
            )
            yield Site(start, self.width, "column", fields, depth, first=self._first(piece) + j)

    def line(self, site: Site, kind: str | None = None, ahead: str | None = None) -> Line:
        if not self.form.lanes:
            return super().line(site, kind)

        def row(i: Vector) -> Line:
            position = self._at_element(site.position, site.first + i)
            return Tile.line(self, site._replace(position=position, depth=None), kind)

        return _FewColumns(
            Tile.line(self, site._replace(depth=None), kind), self.form.lanes, site, row
        )

    def alignment(self, site: Site) -> None:
        return None


class _FewColumns(Line):
    """A band of rows from anywhere, as one vector of each if the CPU has masks."""

    def __init__(self, first: Line, lanes: int, site: Site, row: Callable[[Vector], Line]) -> None:
        super().__init__(first.length, first.kind, first.views, first.scalars)
        self._lanes, self._site, self._row = lanes, site, row

    def strips(
        self, widths: Sequence[int] = (), alignment: Alignment | None = None
    ) -> Iterator[Elements]:
        if self.code.target.has_masks:
            yield Elements(self, self.code.integer(0), self._lanes, self.length)
        else:
            yield from super().strips((8, 1))

    def down(self, strip: Elements) -> Iterator[Elements]:
        shared = {name: strip[name] for name in self._site.fields}
        with self.code.loop(0, self._site.lines) as i:
            at = Elements(self._row(i), strip.index, strip.lanes, strip.count)
            at.update(shared)
            yield at


class _GroupRows(_GroupTile, Rows):
    """A group's tile, whose lines run along another loop of the slice, or else through it."""

    def fill(self, piece: Piece, fields: Fields, value: Callable[[Elements], Vector]) -> None:
        Tile.fill(self, piece, fields, value)

    def reduce(self, piece: Piece, fields: Fields, terms: Terms, totals: Totals) -> None:
        self._reduce_in_turn(piece, fields, terms, totals)

    @contextmanager
    def _lines_of(self, row: Vector, piece: Piece, fields: Fields) -> Iterator[Site]:
        with super()._lines_of(row, piece, fields) as site:
            if self.form.axis == "outer":
                yield site
            elif self.group.order is None:
                yield site._replace(position=self._at_element(site.position, self._first(piece)))
            else:
                first = self.group.order.at(self._first(piece))
                yield site._replace(order=replace(self.group.order, address=first))

    def views(self, site: Site, ahead: str | None) -> Mapping[str, View]:
        views = super().views(site, ahead)
        if site.order is None:
            return views
        found = dict(views)
        for name, view in views.items():
            if view.access is Access.STRIDED:
                own = _Gathered(
                    view.address, view.dtype, view.access, view.stride, view.ahead, order=site.order
                )
                found[name] = replace(view, walk=own) if isinstance(view, IndexView) else own
        return found


@dataclass(frozen=True, eq=False)
class _Gathered(View):
    """An array's elements at the indices that another holds."""

    order: View = field(kw_only=True)

    def addresses(self, i: VectorLike, lanes: int, count: Vector | None) -> Iterator[Vector]:
        first = self.address.code.integer(i)
        for lane in range(lanes):
            place = first + (lane if count is None else minimum(count - 1, lane))
            yield self.address + _index_at(self.order, place) * self.stride


def _index_at(order: View, place: Vector) -> Vector:
    index = place.code.load(order.at(place), f"i{8 * order.dtype.itemsize}")
    return index if index.kind == "i64" else index.cast("zext", "i64")
