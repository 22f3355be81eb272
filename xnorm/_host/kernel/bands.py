"""A few lines, walked in *strips*: a vector of each in turn.

What the lines share, such as a weight, their slices' fields or their sums, so stays in registers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from xnorm._host.kernel.lines import Elements, Line
from xnorm._host.llvm.vector import Vector, VectorLike, minimum, select

BAND = 4
"""The most lines in a band."""


class Band(Line):
    def __init__(
        self, first: Line, depth: Vector, pitches: Mapping[str, Vector], unrolls: bool
    ) -> None:
        """`pitches` has the bytes from one line to the next, for each view that is not shared.

        If it `unrolls`, each line of a full band has its own instructions. The CPU's prefetcher
        follows an instruction's addresses, and loses track of those that go from line to line.
        """
        super().__init__(first.length, first.kind, first.views, first.scalars)
        self._prefetches, self._depth, self._pitches = first.prefetches, depth, pitches
        self._unrolled = [self._line(minimum(depth - 1, i)) for i in range(BAND * unrolls)]

    def down(self, strip: Elements) -> Iterator[Elements]:
        shared = {name: strip[name] for name in self.views if name not in self._pitches}
        for lines in self._lines(is_wide=strip.lanes > 8 and strip.count is None):
            strip.prefetch(lines)
            for line in lines:
                at = Elements(line, strip.index, strip.lanes, strip.count, strip.bypassing)
                at.update(shared)
                yield at

    def _lines(self, is_wide: bool) -> Iterator[list[Line]]:
        left = self._depth
        if self._unrolled and is_wide:
            with self.code.when(left == BAND):
                yield self._unrolled
            left = select(left == BAND, 0, left)
        starts = {name: self.views[name].address for name in self._pitches}
        with self.code.stepping(starts, self._pitches, left) as (_, addresses):
            yield [self._line_at(addresses)]

    def _line(self, number: VectorLike) -> Line:
        pitches = self._pitches.items()
        return self._line_at({n: self.views[n].address + pitch * number for n, pitch in pitches})

    def _line_at(self, addresses: Mapping[str, Vector]) -> Line:
        views = {name: replace(self.views[name], address=a) for name, a in addresses.items()}
        return Line(self.length, self.kind, {**self.views, **views}, self.scalars, self._prefetches)
