"""The innermost loops: several arrays, walked together along the vector axis."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xnorm._host.llvm import conversions
from xnorm._host.llvm.code import Variable
from xnorm._host.llvm.floats import absolute, fma, from_bits, to_bits
from xnorm._host.llvm.vector import Vector, VectorLike, gathered, maximum, minimum, select, totals
from xnorm._math.measuring import Term, plus, product
from xnorm._math.reductions import START, Combining

WIDTHS = (32, 8, 1)
"""A line is covered by vectors of each width in turn, so nothing past its end is touched.

The widths are logical: LLVM splits them for the CPU at hand. Where it has masks, one partial vector
stands in for the single elements.
"""

TERMS = 32
"""The most terms that a lane adds in the arithmetic dtype, before its sum moves to float64."""

SIDE_BY_SIDE = 4
"""So many short lines are summed at once."""

CACHE_LINE = 64
ALIGNED_BYTES = 2560
"""From this length, it pays to go by small steps until a line's stores are aligned."""

Terms: TypeAlias = Callable[["Elements"], Sequence[Term]]


def larger(a: Vector, b: Vector) -> Vector:
    """Return the maximum, which is NaN if either is."""
    return select(b != b, b, maximum(b, a))


COMBINE: Mapping[Combining, Callable[[Vector, Vector], Vector]] = {
    "sum": operator.add,
    "max": larger,
}


def with_term(how: Combining, total: Vector, term: Term) -> Vector:
    return plus(fma, total, term) if how == "sum" else larger(total, product(term))


class Access(Enum):
    """How an array's elements lie along the vector axis."""

    DENSE = "dense"
    FIXED = "fixed"
    STRIDED = "strided"
    BY_SLICE = "by slice"
    """It has one element for each slice, and no line walks it."""


@dataclass(frozen=True, eq=False)
class View:
    """One array's elements along a line."""

    address: Vector
    dtype: np.dtype[Any]
    access: Access = Access.DENSE
    stride: VectorLike = 0
    """In bytes, for strided access."""
    ahead: Vector | None = None
    """How many bytes further on the elements lie that are wanted next."""
    spacing: int = 0
    """The stride in elements, if it is from 2 to 4 and the kernel is compiled for it."""

    def at(self, i: VectorLike) -> Vector:
        return self.address + i * (
            self.dtype.itemsize if self.access is Access.DENSE else self.stride
        )

    def fixed_at(self, i: VectorLike) -> "View":
        return replace(self, address=self.at(i), access=Access.FIXED)

    def value(self, at: "Elements") -> Any:
        """What the formulas know the array's elements by."""
        return at.load(self)

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        """Of a partial vector, only `count` lanes lie within the line."""
        code, bits = self.address.code, f"i{8 * self.dtype.itemsize}"
        if self.spacing and count is None and lanes >= 8:
            v = self._spaced(i, lanes, bits)
        elif self.access is Access.STRIDED:
            v = gathered([code.load(address, bits) for address in self.addresses(i, lanes, count)])
        elif count is not None:
            v = code.load_first(count, self.at(i), bits, lanes)
        else:
            v = code.load(self.at(i), bits, lanes)
        return conversions.decode(v, self.dtype, kind)

    def _spaced(self, i: VectorLike, lanes: int, bits: str) -> Vector:
        """Pick the elements from two spans, of which the second ends with the last element."""
        code, spacing = self.address.code, self.spacing
        span, extent = lanes * (1 if spacing == 2 else 2), spacing * (lanes - 1) + 1
        low, high = (
            code.load(self.at(i) + start * self.dtype.itemsize, bits, span)
            for start in (0, extent - span)
        )
        places = range(0, extent, spacing)
        return low.shuffled(high, [p if p < span else p + 2 * span - extent for p in places])

    def store(self, i: VectorLike, v: Vector, count: Vector | None = None) -> None:
        self.store_bits(i, conversions.encode(v, self.dtype), count)

    def store_bits(self, i: VectorLike, bits: Vector, count: Vector | None = None) -> None:
        code = self.address.code
        if self.access is Access.STRIDED:
            # Backwards, so that the last element gets its own lane's value last.
            for lane, address in reversed([*enumerate(self.addresses(i, bits.lanes, count))]):
                code.store(address, bits.part(lane, 1))
        elif count is not None:
            code.store_first(count, self.at(i), bits)
        else:
            code.store(self.at(i), bits)

    def prefetch(self, i: VectorLike, lanes: int) -> None:
        if self.ahead is not None:
            for offset in range(0, lanes * self.dtype.itemsize, CACHE_LINE):
                self.address.code.prefetch(self.at(i) + self.ahead + offset)

    def addresses(self, i: VectorLike, lanes: int, count: Vector | None) -> Iterator[Vector]:
        """Lanes beyond the count repeat the last element's."""
        address = self.at(i)
        for lane in range(1, lanes + 1):
            yield address
            address += self.stride if count is None else select(count > lane, self.stride, 0)


class Alignment(NamedTuple):
    """When a line goes by small steps until its stores to `out` are aligned."""

    bypasses: Vector
    """Then whole cache lines of the `arrays` go past the caches."""
    arrays: Sequence[str]
    """`out`, and the other results that lie as it does."""
    when_long: bool


class Elements(dict[str, Vector]):
    """The values at one step of a line, by name. Each is loaded when it is first asked for."""

    def __init__(
        self,
        line: "Line",
        index: Vector,
        lanes: int,
        count: Vector | None = None,
        bypassing: Sequence[str] = (),
    ) -> None:
        """Of the `bypassing` arrays, the step is one cache line, which goes past the caches."""
        super().__init__()
        self.line, self.index, self.lanes, self.count = line, index, lanes, count
        self.bypassing = bypassing

    def __missing__(self, name: str) -> Vector:
        fixed = self.line.fixed.get(name)
        v = self.line.views[name].value(self) if fixed is None else fixed.splat(self.lanes)
        self[name] = v
        return v

    def load(self, view: View, kind: str | None = None) -> Vector:
        return view.load(self.index, self.lanes, kind or self.line.kind, self.count)

    def store(self, view: View | str, v: VectorLike) -> None:
        code, bypasses = self.index.code, view in self.bypassing
        v = (v if isinstance(v, Vector) else code.constant(self.line.kind, v)).splat(self.lanes)
        view = self.line.views[view] if isinstance(view, str) else view
        if bypasses:
            code.store_past_caches(view.at(self.index), conversions.encode(v, view.dtype))
        else:
            view.store(self.index, v, self.count)

    def prefetch(self, lines: Sequence["Line"] = ()) -> None:
        """Prefetch for this step of its own line, or else of these.

        A prefetch takes the place of a load, so a branch around several costs less than they.
        """
        first, *_ = lines = lines or [self.line]
        ahead = [
            view
            for line in lines
            for name, view in line.views.items()
            if view.ahead is not None and name not in self.bypassing
        ]
        if ahead and first.prefetches is not None and self.lanes >= 8:
            with first.code.when(first.prefetches):
                for view in ahead:
                    view.prefetch(self.index, self.lanes)


class Line:
    """`length` elements of each view, seen as floats of one kind, beside some scalars."""

    def __init__(
        self,
        length: Vector,
        kind: str,
        views: Mapping[str, View],
        scalars: Mapping[str, Vector],
        prefetches: Vector | None = None,
    ) -> None:
        self.prefetches = prefetches
        self.code, self.length, self.kind, self.views = length.code, length, kind, views
        self.scalars = {name: v.to(kind) for name, v in scalars.items()}
        self.fixed = self.scalars | {
            name: view.load(0, 1, kind)
            for name, view in views.items()
            if view.access is Access.FIXED and name != "index"
        }

    def steps(
        self, widths: Sequence[int] = (), alignment: Alignment | None = None
    ) -> Iterator[Elements]:
        """Generates a loop of each width, with the body of the `for` statement inside."""
        for strip in self.strips(widths, alignment):
            yield from self.down(strip)

    def strips(
        self, widths: Sequence[int] = (), alignment: Alignment | None = None
    ) -> Iterator[Elements]:
        """The same loops, but a body that wants a band's elements must go `down` itself."""
        position = self.code.variable(0)
        widths = widths or WIDTHS
        if alignment:
            out = self.views["out"]
            lanes = CACHE_LINE // out.dtype.itemsize
            if lanes <= widths[0]:
                yield from self._aligned_strips(position, out, lanes, alignment)
        strided = [name for name, view in self.views.items() if view.access is Access.STRIDED]
        strided = [name for name in strided if not self.views[name].spacing]
        # The addresses of more lanes would not fit the registers. But that costs less than a draw
        # for each of only 8 lanes, whose rounds wait for each other.
        if strided and "index" not in strided:
            widths = [lanes for lanes in widths if lanes <= 8]
        yield from self._strips(position, self.length, widths)

    def down(self, strip: Elements) -> Iterator[Elements]:
        yield strip

    def _aligned_strips(
        self, position: Variable, out: View, lanes: int, alignment: Alignment
    ) -> Iterator[Elements]:
        """A store past the caches must fill a cache line at once, so the two ends are plain."""
        code, itemsize = self.code, out.dtype.itemsize
        gap = -out.address.cast("ptrtoint", "i64") & (CACHE_LINE - 1)
        aligns = alignment.bypasses
        if alignment.when_long:
            aligns |= self.length * itemsize >= ALIGNED_BYTES
        with code.when(aligns), code.when(gap % itemsize == 0):
            stop = minimum(gap // itemsize, self.length)
            if code.target.has_masks:
                with self._rest(position, stop, lanes) as at:
                    yield at
                position.set(stop)
            else:
                yield from self._strips(position, stop, (4, 1))
            whole_lines = self.loop(position, self.length, lanes, alignment.arrays)
            with code.when(alignment.bypasses), whole_lines as at:
                yield at

    def _strips(
        self, position: Variable, stop: Vector, widths: Sequence[int]
    ) -> Iterator[Elements]:
        for lanes in widths:
            masked = lanes == 1 and 8 in widths and self.code.target.has_masks
            with (
                self._rest(position, stop, 8) if masked else self.loop(position, stop, lanes) as at
            ):
                yield at

    def totals(self, ways: Sequence[Combining], terms: Terms) -> list[Vector]:
        """Return the sums and maxima of the elements' terms, in float64."""
        code, block = self.code, TERMS * WIDTHS[0]
        wide = [code.variable(code.constant("double", START[how])) for how in ways]
        with code.loop(0, self.length, block) as start:
            position, stop = code.variable(start), minimum(start + block, self.length)
            found = [code.constant(self.kind, START[how], WIDTHS[0]) for how in ways]
            for lanes, step in self._sum_steps(position, stop):
                running = folded(ways, found, lanes)
                with step as at:
                    for how, variable, term in zip(ways, running, terms(at), strict=True):
                        v = with_term(how, variable.get(), term)
                        if at.count is not None:
                            v = select(code.first(at.count, lanes), v, variable.get())
                        variable.set(v)
                found = [variable.get() for variable in running]
            for how, total, v in zip(ways, wide, found, strict=True):
                total.set(COMBINE[how](total.get(), v.folded(1, COMBINE[how]).to("double")))
        return [total.get() for total in wide]

    def biggest(self, value: Callable[[Elements], Vector]) -> Vector:
        """The biggest magnitude among the elements' values. As integers, NaNs come out on top."""
        best = self.code.variable(to_bits(self.code.constant(self.kind, 0.0, 16)))
        for at in self.steps(WIDTHS):
            bits = to_bits(absolute(value(at)))
            if at.count is not None:
                bits = select(self.code.first(at.count, at.lanes), bits, 0)
            if 1 < at.lanes < 16:
                bits = bits.shuffled(bits, [lane % at.lanes for lane in range(16)])
            best.set(maximum(best.get(), bits.folded(16, maximum)))
        return from_bits(best.get().folded(1, maximum))

    def _sum_steps(
        self, position: Variable, stop: Vector
    ) -> Sequence[tuple[int, AbstractContextManager[Elements]]]:
        widest, *narrower = WIDTHS
        steps = [(widest, self.loop(position, stop, widest))]
        if self.code.target.has_masks:
            return [*steps, (widest, self._rest(position, stop, widest))]
        return steps + [(n, self.loop(position, stop, n)) for n in narrower]

    @contextmanager
    def _rest(self, position: Variable, stop: Vector, lanes: int) -> Iterator[Elements]:
        start = position.get()
        with self.code.when(start < stop):
            at = Elements(self, start, lanes, stop - start)
            at.prefetch()
            yield at

    @contextmanager
    def loop(
        self, position: Variable, stop: Vector, lanes: int, bypassing: Sequence[str] = ()
    ) -> Iterator[Elements]:
        start = position.get()
        end = start + ((stop - start) & -lanes)
        with self.code.hoisting(), self.code.loop(start, end, lanes) as i:
            at = Elements(self, i, lanes, None, bypassing)
            at.prefetch()
            yield at
        position.set(end)


def folded(ways: Sequence[Combining], totals: Sequence[Vector], lanes: int) -> list[Variable]:
    """Return running totals of so many lanes, which start from wider ones."""
    pairs = zip(ways, totals, strict=True)
    return [v.code.variable(v.folded(lanes, COMBINE[how])) for how, v in pairs]


def totals_side_by_side(
    lines: Sequence[Line], ways: Sequence[Combining], terms: Terms
) -> list[Vector]:
    """`Line.totals`, with a lane for each line. All have one length, a small multiple of 8."""
    first, code = lines[0], lines[0].code
    widths = (16, 8) if code.target.has_masks else (8,)
    position = code.variable(0)
    found = [[code.constant(first.kind, START[how], widths[0]) for how in ways] for _ in lines]
    for lanes in widths:
        running = [folded(ways, own, lanes) for own in found]
        with Line(first.length, first.kind, {}, {}).loop(position, first.length, lanes) as step:
            for line, own in zip(lines, running, strict=True):
                at = Elements(line, step.index, lanes)
                at.prefetch()
                for how, variable, term in zip(ways, own, terms(at), strict=True):
                    variable.set(with_term(how, variable.get(), term))
        found = [[variable.get() for variable in own] for own in running]
    return [
        totals(each, COMBINE[how]).to("double") for how, *each in zip(ways, *found, strict=True)
    ]


@dataclass(frozen=True)
class CrossTotals:
    """Totals across lines, one for each element of a line. `flush` them every `TERMS` lines."""

    ways: Sequence[Combining]
    recent: Sequence[View]
    """In the arithmetic dtype."""
    totals: Sequence[View]
    """In float64."""

    def add(self, line: Line, terms: Terms, alignment: Alignment | None = None) -> None:
        for strip in line.strips(alignment=alignment):
            running = [line.code.variable(strip.load(recent)) for recent in self.recent]
            for at in line.down(strip):
                for how, variable, term in zip(self.ways, running, terms(at), strict=True):
                    variable.set(with_term(how, variable.get(), term))
            for recent, variable in zip(self.recent, running, strict=True):
                strip.store(recent, variable.get())

    def values(self, at: Elements) -> list[Vector]:
        own = zip(self.ways, self.totals, self.recent, strict=True)
        return [COMBINE[how](at.load(total), at.load(recent)) for how, total, recent in own]

    def clear(self, length: Vector) -> None:
        for at in plain_steps(length):
            for how, view in zip([*self.ways] * 2, (*self.recent, *self.totals), strict=True):
                at.store(view, START[how])

    def flush(self, length: Vector) -> None:
        for at in plain_steps(length):
            for total, v in zip(self.totals, self.values(at), strict=True):
                at.store(total, v)
            for how, recent in zip(self.ways, self.recent, strict=True):
                at.store(recent, START[how])


def plain_steps(length: Vector, widths: Sequence[int] = (8, 1)) -> Iterator[Elements]:
    return Line(length, "double", {}, {}).steps(widths)
