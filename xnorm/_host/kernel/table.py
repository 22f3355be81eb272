"""The sizes and strides that a kernel reads at run time, so that a new shape compiles nothing."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xnorm._host.kernel.variant import Stage
from xnorm._host.llvm.vector import Vector

Position: TypeAlias = dict[str, Vector]
"""By name, the address of an array's element, or some other index that moves with the loops."""


ENDLESS = 1 << 62
"""Turns enough for a nest's outermost loop, whatever the batch."""


class Counts(NamedTuple):
    """What the batch and the threads decide: ints to the planner, and vectors in a kernel."""

    stages: Any
    threads: Any
    segments: Any
    blocks: Any
    """Of each segment. A block is one task."""
    iterations: Any
    """Of each segment."""
    merged: Any
    """How many blocks of each segment have set their sums aside."""
    slices: Any
    """Along the axis that is cut into tiles."""
    policy: Any
    states_start: Any
    partials_start: Any

    @classmethod
    def at(cls, address: Vector) -> "Counts":
        return cls(*(_read(address + 8 * i) for i in range(len(cls._fields))))

    def merging(self, threads: int) -> "Counts":
        """For the launch that merges this one's gradients, with one iteration for each segment."""
        stages = Stage.MERGE_GRADIENTS
        return Counts(stages, threads, self.segments, 1, 1, self.blocks, *self[6:])

    def packed(self) -> bytes:
        return _COUNTS.pack(*self)


_COUNTS = struct.Struct(f"{len(Counts._fields)}q")


class Level(NamedTuple):
    """One loop of a nest. A name that it does not list stands still."""

    turns: int
    steps: Mapping[str, int]


class Table:
    """The kernel's view of the table. It lays the table out as it asks for entries."""

    def __init__(self, address: Vector, counts: Vector) -> None:
        self._address = address
        self.counts = Counts.at(counts)
        self.layout = TableLayout([], {})

    def __getitem__(self, entry: str) -> Vector:
        entries = self.layout.entries
        if entry not in entries:
            entries.append(entry)
        return _read(self._address + 8 * entries.index(entry))

    def runs(self, stages: int) -> Vector:
        """Whether the launch has any of these stages."""
        wanted: Vector = self.counts.stages & stages
        return wanted != 0

    def moved(self, position: Position, axis: str, distance: Vector) -> Position:
        """The position this many steps along an axis."""
        return {name: v + distance * self[f"{axis}.{name}"] for name, v in position.items()}

    def steps(self, names: Iterable[str], axis: str) -> dict[str, Vector]:
        return {name: self[f"{axis}.{name}"] for name in names}

    def reached(self, position: Position, nest: str, index: Vector) -> Position:
        """The position that a nest of loops, of any depth, reaches in this iteration."""
        code, names = index.code, self.layout.nests.setdefault(nest, [])
        names += [name for name in position if name not in names]
        moving = {name: code.variable(v) for name, v in position.items()}
        left, level = code.variable(index), code.variable(self._address + self[f"{nest}.start"])
        with code.repeat(lambda: left.get() > 0):
            count, row = _read(level.get()), level.get()
            outer = left.get() // count
            digit = left.get() - outer * count
            for name, variable in moving.items():
                variable.add(digit * _read(row + 8 * (1 + names.index(name))))
            left.set(outer)
            level.add(self[f"{nest}.row"])
        return {name: variable.get() for name, variable in moving.items()}


def _read(address: Vector) -> Vector:
    return address.code.load_invariant(address, "i64")


class TableLayout(NamedTuple):
    entries: list[str]
    nests: dict[str, list[str]]

    def packed(self, values: Mapping[str, int], nests: Mapping[str, Sequence[Level]]) -> bytes:
        """The table of these entries, and of these nests, each outermost loop first."""
        values, rows = dict(values), list[int]()
        for nest, names in self.nests.items():
            values[f"{nest}.start"] = 8 * (len(self.entries) + len(rows))
            values[f"{nest}.row"] = 8 * (1 + len(names))
            for count, steps in reversed(nests[nest]):
                if count > 1:
                    rows += [count, *(steps.get(name, 0) for name in names)]
        return np.array([values[entry] for entry in self.entries] + rows, np.int64).tobytes()
