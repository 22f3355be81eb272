"""Where everything lies in a call's scratch memory. The planner and the kernel both ask here.

    each thread's    working fields, values, buffers, accumulators, and a tile's state if not shared
    each tile's      its state, if a later launch goes on from it
    each task's      its partial sums, if a later launch merges them

A field has a number for each slice of a tile. A state is the settled fields, and then each piece's
summary.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xnorm._host.kernel.lines import CACHE_LINE, SIDE_BY_SIDE, CrossTotals, View
from xnorm._host.kernel.table import Table
from xnorm._host.kernel.variant import Variant
from xnorm._host.llvm.vector import Vector, VectorLike

FLOAT64 = np.dtype(np.float64)

KEPT_VALUES = 16384
"""The most that wait in the scratch for their dynamic scale, unless they are a rotated row."""
SMALL_BLOCK = 256
BLOCKS_AT_ONCE = 8
"""So many small blocks' scales are found together, of which some may lie past the line's end."""

Fields: TypeAlias = Mapping[str, View]


class Sizes(NamedTuple):
    """The planner's view."""

    entries: Mapping[str, int]
    """For the table, from which `Scratch` reads them."""
    thread: int
    tile: int
    task: int

    def starts(self, threads: int, tiles: int, tasks: int) -> tuple[int, int, int]:
        """Where the tiles' and the tasks' parts start, and how many bytes to allocate."""
        states = threads * self.thread
        partials = states + tiles * self.tile
        return states, partials, partials + tasks * self.task + CACHE_LINE


def sizes(
    variant: Variant,
    accumulators: int,
    pieces: int,
    tile_size: int,
    values: int,
    shared: bool,
    buffers: Iterable[tuple[str, int]] = (),
) -> Sizes:
    """`values` might be kept at once. `shared` says that the tiles' states outlast a launch."""
    summed, itemsize = variant.recipe.summed, variant.arithmetic.itemsize
    most_kept = values if variant.recipe.rotation else min(values, KEPT_VALUES)
    kept = most_kept + BLOCKS_AT_ONCE * SMALL_BLOCK if variant.recipe.format else 0
    kept = values if variant.kept else kept
    accumulators = padded(accumulators) if summed else 0
    summary = (tile_size + -tile_size % SIDE_BY_SIDE) * FLOAT64.itemsize
    state = padded(_settled(variant).size + pieces * _summary_width(variant) * summary)
    thread = _laid_out(
        {
            "working": _working(variant).size,
            "kept": padded(kept * itemsize) if variant.recipe.format else 0,
            **{f"kept.{name}": padded(kept * itemsize) for name in variant.kept},
            "prepared": kept and padded((most_kept // 16 + variant.family.capacity) * itemsize),
            **{f"buffer.{name}": padded(size) for name, size in buffers},
            "counters": accumulators,
            **{f"totals.{name}": accumulators * FLOAT64.itemsize for name in summed},
            **{f"recent.{name}": accumulators * itemsize for name in summed},
            "state": 0 if shared else state,
        }
    )
    task = _laid_out({f"partial.{name}": accumulators * itemsize for name in summed})
    entries = {
        **thread.offsets,
        **task.offsets,
        "accumulators": accumulators,
        "most_kept": most_kept,
        "summary": summary,
        "thread": thread.size,
        "task": task.size,
    }
    entries = {f"scratch.{name}": number for name, number in entries.items()}
    return Sizes(entries, thread.size, state if shared else 0, task.size)


class Scratch:
    """One thread's view, in the kernel."""

    def __init__(self, variant: Variant, table: Table, memory: Vector, thread: Vector) -> None:
        self._variant, self._table = variant, table
        self._start = memory + (-memory.cast("ptrtoint", "i64") & (CACHE_LINE - 1))
        self._own = self._start + thread * self._entry("thread")

    def working(self, kind: str) -> dict[str, View]:
        offsets = _working(self._variant).offsets
        return {
            name: View(self._own + offsets[f"{kind}.{name}"], dtype)
            for name, dtype in _working_fields(self._variant)[kind].items()
        }

    def values(self, kind: str) -> View:
        """The values that are `kept` for a later loop, or a line's `prepared` scales."""
        return View(self._own + self._entry(kind), self._variant.arithmetic)

    def buffer(self, name: str) -> Vector:
        """Return the address at which a piece of a transposed array waits."""
        return self._own + self._entry(f"buffer.{name}")

    def state(self, offset: Vector, is_shared: Vector) -> "TileState":
        """Of the tile at this offset among the shared states, if they are shared."""
        code = offset.code
        address = code.variable(self._own + self._entry("state"))
        with code.when(is_shared):
            address.set(self._start + self._table.counts.states_start + offset)
        return TileState(self._variant, address.get(), self._entry("summary"))

    @property
    def accumulator_count(self) -> Vector:
        return self._entry("accumulators")

    def accumulators(self, first: VectorLike) -> CrossTotals:
        """The sums of each summed gradient, from this accumulator on."""
        summed = self._variant.recipe.summed

        def views(kind: str, dtype: np.dtype[Any]) -> list[View]:
            start = self._own + first * dtype.itemsize
            return [View(start + self._entry(f"{kind}.{name}"), dtype) for name in summed]

        recent, totals = views("recent", self._variant.arithmetic), views("totals", FLOAT64)
        return CrossTotals(["sum"] * len(summed), recent, totals)

    def counter(self, accumulator: VectorLike) -> Vector:
        """The address of a byte that counts the lines that have started at this accumulator."""
        return self._own + self._entry("counters") + accumulator

    def partials(self, task: Vector) -> list[View]:
        start = self._start + self._table.counts.partials_start + task * self._entry("task")
        return [
            View(start + self._entry(f"partial.{name}"), self._variant.arithmetic)
            for name in self._variant.recipe.summed
        ]

    def _entry(self, name: str) -> Vector:
        return self._table[f"scratch.{name}"]


class TileState:
    """What a tile's stages leave for each other."""

    def __init__(self, variant: Variant, address: Vector, summary_bytes: Vector) -> None:
        offsets, size = _settled(variant)
        self.settled = {
            name: View(address + at, variant.arithmetic) for name, at in offsets.items()
        }
        self._summaries, self._summary_bytes = address + size, summary_bytes
        self._width = _summary_width(variant)

    def summary(self, piece: VectorLike) -> list[View]:
        """The fields in which a piece leaves its totals, and then its summary."""
        count = self._width
        return [
            View(self._summaries + (piece * count + i) * self._summary_bytes, FLOAT64)
            for i in range(count)
        ]


class _Layout(NamedTuple):
    offsets: Mapping[str, int]
    size: int


def _laid_out(parts: Mapping[str, int]) -> _Layout:
    *offsets, size = itertools.accumulate(parts.values(), initial=0)
    return _Layout(dict(zip(parts, offsets, strict=True)), size)


def _working_fields(variant: Variant) -> dict[str, dict[str, np.dtype[Any]]]:
    reductions = [one.reduction for one in variant.recipe.rounds]
    sums = [f"sum{i}" for i in range(max([len(one.totals) for one in reductions], default=0))]
    trial = [f"trial{i}" for i in range(max([len(one.trial) for one in reductions], default=0))]
    return {
        "trial": dict.fromkeys(trial, variant.arithmetic),
        # Sums across lines. A group's have a number for each column, as its spread fields do.
        "recent": dict.fromkeys(sums, variant.arithmetic),
        "by_column": dict.fromkeys(sums, FLOAT64),
        "spread": dict.fromkeys([*variant.recipe.fields, *trial], variant.arithmetic),
    }


def _working(variant: Variant) -> _Layout:
    return _laid_out(
        {
            f"{kind}.{name}": _field_bytes(variant, dtype)
            for kind, fields in _working_fields(variant).items()
            for name, dtype in fields.items()
        }
    )


def _summary_width(variant: Variant) -> int:
    reductions = [one.reduction for one in variant.recipe.rounds]
    return max([max(len(one.totals), len(one.empty)) for one in reductions], default=0)


def _settled(variant: Variant) -> _Layout:
    size = _field_bytes(variant, variant.arithmetic)
    return _laid_out(dict.fromkeys(variant.recipe.fields, size))


def _field_bytes(variant: Variant, dtype: np.dtype[Any]) -> int:
    """With a spare line, which takes what a vector spills past the last slice."""
    return padded(variant.family.capacity * dtype.itemsize + CACHE_LINE)


def padded(size: int) -> int:
    """An odd number of cache lines, so that neighbouring buffers fall into different sets."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE
