"""The innermost loops: several arrays, walked together along the vector axis."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from xnorm._host.llvm import conversions
from xnorm._host.llvm.code import Variable
from xnorm._host.llvm.math import absolute, fma, from_bits, to_bits
from xnorm._host.llvm.vector import Vector, VectorLike, gathered, maximum, minimum, select, totals
from xnorm._math.measuring import Term, plus

SUM_WIDTHS = (32, 8, 1)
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


class Access(Enum):
    """How an array's elements lie along the vector axis."""

    DENSE = "dense"
    FIXED = "fixed"
    STRIDED = "strided"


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

    def at(self, i: VectorLike) -> Vector:
        return self.address + i * (
            self.dtype.itemsize if self.access is Access.DENSE else self.stride
        )

    def fixed_at(self, i: VectorLike) -> "View":
        return replace(self, address=self.at(i), access=Access.FIXED)

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        """Of a partial vector, only `count` lanes lie within the line."""
        code, bits = self.address.code, f"i{8 * self.dtype.itemsize}"
        if self.access is Access.STRIDED:
            v = gathered([code.load(address, bits) for address in self._addresses(i, lanes, count)])
        elif count is not None:
            v = code.load_first(count, self.at(i), bits, lanes)
        else:
            v = code.load(self.at(i), bits, lanes)
        return conversions.decode(v, self.dtype, kind)

    def store(self, i: VectorLike, v: Vector, count: Vector | None = None) -> None:
        code, bits = self.address.code, conversions.encode(v, self.dtype)
        if self.access is Access.STRIDED:
            # Backwards, so that the last element gets its own lane's value last.
            for lane, address in reversed([*enumerate(self._addresses(i, v.lanes, count))]):
                code.store(address, bits.part(lane, 1))
        elif count is not None:
            code.store_first(count, self.at(i), bits)
        else:
            code.store(self.at(i), bits)

    def prefetch(self, i: VectorLike, lanes: int) -> None:
        if self.ahead is not None:
            for offset in range(0, lanes * self.dtype.itemsize, CACHE_LINE):
                self.address.code.prefetch(self.at(i) + self.ahead + offset)

    def _addresses(self, i: VectorLike, lanes: int, count: Vector | None) -> Iterator[Vector]:
        """Lanes beyond the count repeat the last element's."""
        address = self.at(i)
        for lane in range(1, lanes + 1):
            yield address
            address += self.stride if count is None else select(count > lane, self.stride, 0)


class Elements(dict[str, Vector]):
    """The values at one step of a line, by name. Each is loaded when it is first asked for."""

    def __init__(
        self, line: "Line", index: Vector, lanes: int, count: Vector | None = None
    ) -> None:
        super().__init__()
        self.line, self.index, self.lanes, self.count = line, index, lanes, count

    def __missing__(self, name: str) -> Vector:
        fixed = self.line.fixed.get(name)
        v = self.load(self.line.views[name]) if fixed is None else fixed.splat(self.lanes)
        self[name] = v
        return v

    def load(self, view: View, kind: str | None = None) -> Vector:
        return view.load(self.index, self.lanes, kind or self.line.kind, self.count)

    def store(self, view: View | str, v: VectorLike) -> None:
        if not isinstance(v, Vector):
            v = self.index.code.constant(self.line.kind, v)
        view = self.line.views[view] if isinstance(view, str) else view
        view.store(self.index, v.splat(self.lanes), self.count)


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
        self.fixed = {name: v.to(kind) for name, v in scalars.items()} | {
            name: view.load(0, 1, kind)
            for name, view in views.items()
            if view.access is Access.FIXED
        }

    def steps(self, widths: Sequence[int]) -> Iterator[Elements]:
        """Generates a loop of each width, with the body of the `for` statement inside."""
        return self._steps(self.code.variable(0), self.length, widths)

    def fill(
        self, name: str, value: Callable[[Elements], Vector], widths: Sequence[int], bypass: Vector
    ) -> None:
        """Store each element's value. If `bypass` holds, whole cache lines go past the caches.

        Such a store is a loss unless it fills its line at once, so the two ends are stored plainly.
        """
        code, view, position = self.code, self.views[name], self.code.variable(0)
        itemsize, lanes = view.dtype.itemsize, CACHE_LINE // view.dtype.itemsize
        if view.access is Access.DENSE and lanes <= widths[0]:
            gap = -view.address.cast("ptrtoint", "i64") & (CACHE_LINE - 1)
            aligns = bypass | (self.length * itemsize >= ALIGNED_BYTES)
            with code.when(aligns), code.when(gap % itemsize == 0):
                for at in self._steps(position, minimum(gap // itemsize, self.length), (4, 1)):
                    at.store(view, value(at))
                inputs = [other for other in self.views.values() if other is not view]
                with code.when(bypass), self._loop(position, self.length, lanes, inputs) as at:
                    bits = conversions.encode(value(at), view.dtype)
                    code.store_past_caches(view.at(at.index), bits)
        for at in self._steps(position, self.length, widths):
            at.store(view, value(at))

    def prefetch(self, views: Iterable[View], i: Vector, lanes: int) -> None:
        """A prefetch takes the place of a load, so a branch around several costs less than they."""
        if self.prefetches is not None and (
            ahead := [view for view in views if view.ahead is not None]
        ):
            with self.code.when(self.prefetches):
                for view in ahead:
                    view.prefetch(i, lanes)

    def _steps(self, position: Variable, stop: Vector, widths: Sequence[int]) -> Iterator[Elements]:
        for lanes in widths:
            if lanes == 1 and 8 in widths and self.code.target.has_masks:
                with self._rest(position, stop, 8) as at:
                    yield at
            else:
                prefetched = self.views.values() if lanes == widths[0] else ()
                with self._loop(position, stop, lanes, prefetched) as at:
                    yield at

    def sums(self, count: int, terms: Terms) -> list[Vector]:
        """The `count` sums of the elements' terms, in float64."""
        code, block = self.code, TERMS * SUM_WIDTHS[0]
        wide = [code.variable(code.constant("double", 0.0)) for _ in range(count)]
        with code.loop(0, self.length, block) as start:
            position, stop = code.variable(start), minimum(start + block, self.length)
            sums = [code.constant(self.kind, 0.0, SUM_WIDTHS[0])] * count
            for lanes, step in self._sum_steps(position, stop):
                running = [code.variable(v.folded(lanes)) for v in sums]
                with step as at:
                    for variable, term in zip(running, terms(at), strict=True):
                        v = plus(fma, variable.get(), term)
                        if at.count is not None:
                            v = select(code.first(at.count, lanes), v, variable.get())
                        variable.set(v)
                sums = [variable.get() for variable in running]
            for total, v in zip(wide, sums, strict=True):
                total.add(v.folded(1).to("double"))
        return [total.get() for total in wide]

    def biggest(self, value: Callable[[Elements], Vector]) -> Vector:
        """The biggest magnitude among the elements' values. As integers, NaNs come out on top."""
        best = self.code.variable(to_bits(self.code.constant(self.kind, 0.0, 8)))
        for at in self.steps(SUM_WIDTHS):
            bits = to_bits(absolute(value(at)))
            if at.count is not None:
                bits = select(self.code.first(at.count, at.lanes), bits, 0)
            best.set(maximum(best.get(), bits.folded(8, maximum)))
        return from_bits(best.get().folded(1, maximum))

    def _sum_steps(
        self, position: Variable, stop: Vector
    ) -> Sequence[tuple[int, AbstractContextManager[Elements]]]:
        widest, *narrower = SUM_WIDTHS
        steps = [(widest, self._loop(position, stop, widest, self.views.values()))]
        if self.code.target.has_masks:
            return [*steps, (widest, self._rest(position, stop, widest))]
        return steps + [(n, self._loop(position, stop, n, ())) for n in narrower]

    @contextmanager
    def _rest(self, position: Variable, stop: Vector, lanes: int) -> Iterator[Elements]:
        start = position.get()
        with self.code.when(start < stop):
            self.prefetch(self.views.values(), start, lanes)
            yield Elements(self, start, lanes, stop - start)

    @contextmanager
    def _loop(
        self, position: Variable, stop: Vector, lanes: int, prefetched: Iterable[View]
    ) -> Iterator[Elements]:
        start = position.get()
        end = start + ((stop - start) & -lanes)
        with self.code.hoisting(), self.code.loop(start, end, lanes) as i:
            self.prefetch(prefetched, i, lanes)
            yield Elements(self, i, lanes)
        position.set(end)


def sums_side_by_side(lines: Sequence[Line], count: int, terms: Terms) -> list[Vector]:
    """`Line.sums`, with a lane for each line. Each is the same, at most `TERMS` vectors of 8."""
    code, zeros = lines[0].code, lines[0].code.constant(lines[0].kind, 0.0, 8)
    running = [[code.variable(zeros) for _ in range(count)] for _ in lines]
    with code.hoisting(), code.loop(0, lines[0].length, 8) as i:
        for line, sums in zip(lines, running, strict=True):
            line.prefetch(line.views.values(), i, 8)
            for variable, term in zip(sums, terms(Elements(line, i, 8)), strict=True):
                variable.set(plus(fma, variable.get(), term))
    return [totals(*(sums[k].get() for sums in running)).to("double") for k in range(count)]


@dataclass(frozen=True)
class CrossSums:
    """Sums across lines, one for each element of a line. `flush` them every `TERMS` lines."""

    recent: Sequence[View]
    """In the arithmetic dtype."""
    totals: Sequence[View]
    """In float64."""

    def add(self, at: Elements, terms: Sequence[Term]) -> None:
        for recent, term in zip(self.recent, terms, strict=True):
            at.store(recent, plus(fma, at.load(recent), term))

    def values(self, at: Elements) -> list[Vector]:
        return [at.load(a) + at.load(b) for a, b in zip(self.totals, self.recent, strict=True)]

    def clear(self, length: Vector) -> None:
        for at in plain_steps(length):
            for view in (*self.recent, *self.totals):
                at.store(view, 0.0)

    def flush(self, length: Vector) -> None:
        for at in plain_steps(length):
            for recent, total in zip(self.recent, self.totals, strict=True):
                at.store(total, at.load(total) + at.load(recent))
                at.store(recent, 0.0)


def plain_steps(length: Vector, widths: Sequence[int] = (8, 1)) -> Iterator[Elements]:
    return Line(length, "double", {}, {}).steps(widths)
