"""A row under a rotation. Each step's vector holds both elements of each of its pairs."""

from collections.abc import Iterator, Sequence

from xnorm._host.kernel.lines import Alignment, Elements, Line, Terms, View
from xnorm._host.llvm.vector import Vector, VectorLike, interleaved, select
from xnorm._math.measuring import product
from xnorm._math.reductions import Combining
from xnorm._math.rotation import PASSING, Rotation

PAIRS = (16, 4, 1)
"""So many make a step, in turn."""


class RotatedLine(Line):
    def __init__(self, row: Line, rotation: Rotation) -> None:
        super().__init__(row.length, row.kind, row.views, row.scalars, row.prefetches)
        self.rotation = rotation
        self.half = self.code.integer(rotation.width // 2) if rotation.width else row.length >> 1

    def strips(
        self, widths: Sequence[int] = (), alignment: Alignment | None = None
    ) -> Iterator[Elements]:
        """The pairs, and then the rest of the row, by widths of its own and with no alignment."""
        code, rotation, position = self.code, self.rotation, self.code.variable(0)
        for count in PAIRS:
            with Line(self.half, self.kind, {}, {}).loop(position, self.half, count) as step:
                Elements(self, 2 * step.index, 2 * count).prefetch()
                yield _Pairs(self, step.index, count)
        if rotation.width:
            for at in self._strips(code.variable(rotation.width), self.length, (8, 1)):
                for name, entry in zip(rotation.tables, PASSING, strict=True):
                    at[name] = code.constant(self.kind, entry, at.lanes)
                at["turn"] = lambda v: code.constant(v.kind, -0.0, v.lanes)  # type: ignore[assignment]
                yield at

    def totals(self, ways: Sequence[Combining], terms: Terms) -> list[Vector]:
        """Only a projection is rotated, and its totals are all sums."""
        totals = [self.code.variable(self.code.constant("double", 0.0, 8)) for _ in ways]
        for at in self.steps():
            for total, term in zip(totals, terms(at), strict=True):
                v = product(term)
                if at.count is not None:
                    v = select(self.code.first(at.count, at.lanes), v, 0.0)
                if v.lanes < 8:
                    v = select(self.code.first(self.code.integer(1), 8), v.folded(1), 0.0)
                total.add(v.folded(8).to("double"))
        return [total.get().folded(1) for total in totals]


class _Pairs(Elements):
    """So many pairs, from the one of this index on. The lanes are in the order of the row."""

    def __init__(self, line: RotatedLine, index: Vector, pairs: int) -> None:
        super().__init__(line, index, 2 * pairs)
        self._pairs, self._half, self._interleaved = pairs, line.half, line.rotation.interleaved
        self._by_pair = [line.views[name] for name in line.rotation.by_pair]
        self["turn"] = self._turn  # type: ignore[assignment]

    def load(self, view: View, kind: str | None = None) -> Vector:
        kind, i, pairs = kind or self.line.kind, self.index, self._pairs
        if view in self._by_pair:
            entries = view.load(i, pairs, kind)
            return self._joined(entries, entries)
        if self._interleaved:
            return view.load(2 * i, 2 * pairs, kind)
        return self._joined(view.load(i, pairs, kind), view.load(i + self._half, pairs, kind))

    def store(self, view: View | str, v: VectorLike) -> None:
        assert isinstance(v, Vector)
        view = self.line.views[view] if isinstance(view, str) else view
        if self._interleaved:
            view.store(2 * self.index, v)
            return
        view.store(self.index, v.part(0, self._pairs))
        view.store(self.index + self._half, v.part(self._pairs, self._pairs))

    def _turn(self, v: Vector) -> Vector:
        lanes, distance = range(self.lanes), 1 if self._interleaved else self._pairs
        return v.shuffled(
            -v, [i - distance if i & distance else i + distance + len(lanes) for i in lanes]
        )

    def _joined(self, a: Vector, b: Vector) -> Vector:
        alternate = self._interleaved or self._pairs == 1
        return interleaved(a, b) if alternate else a.shuffled(b, range(self.lanes))
