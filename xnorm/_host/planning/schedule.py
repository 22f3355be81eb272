"""The launches that run a tiling, at any size of batch."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from xnorm._host.kernel.lines import CACHE_LINE
from xnorm._host.kernel.table import Counts, TableLayout
from xnorm._host.kernel.variant import CachePolicy, Stage
from xnorm._host.planning import caching, tasks
from xnorm._host.planning.cuts import Tiling
from xnorm._host.planning.tables import Tables

Stages: TypeAlias = Mapping[int, str | None]
"""Some of `Variant.stages`."""


class Launch(NamedTuple):
    table: bytes
    """It is shared between sizes."""
    counts: bytes


class Copy(NamedTuple):
    """An input that the launcher copies to the scratch, for the kernel to read there."""

    slot: int
    size: int
    start: int
    """In the scratch, of room for the copy and one cache line more."""
    like: int
    mask: int
    """The copy starts within a cache line at these bits of the address in the slot `like`."""


class Schedule(NamedTuple):
    """The launcher reads its fields by position."""

    launches: tuple[Launch, ...]
    most_threads: int
    scratch_bytes: int
    copies: tuple[Copy, ...] = ()


class _Step(NamedTuple):
    """A launch, as far as the size has no say in it."""

    stages: int
    by_piece: str | None
    """The partition whose pieces it loops over, if not over whole tiles."""
    sums: bool
    table: bytes


class Scheduler:
    def __init__(
        self, tiling: Tiling, stages: Stages, layout: TableLayout, slots: Mapping[str, int]
    ) -> None:
        self._tiling, self._stages, self._layout, self._slots = tiling, stages, layout, slots
        # Kept values lie in a thread's own scratch, which does not outlast a launch.
        self._has_pieces = tiling.partitions["all"].pieces > 1 and not tiling.variant.kept
        self._steps = functools.cache(self._find_steps)

    def schedule(self, tiling: Tiling, threads: int, policy: CachePolicy) -> Schedule:
        """For this scheduler's tiling, resized. The bits are the same for any number of threads."""
        x_bytes, slices = tiling.x_bytes, tiling.slices.dim.size
        split = self._has_pieces and tasks.splits(tiling, x_bytes, threads)
        tables, steps = self._steps(split)
        threads = tasks.worth(threads, x_bytes, tables.scratch.thread)
        tiles = tiling.tiles if split else 0
        launches = []
        for stages, by_piece, sums, table in steps:
            cuts = tiling.cuts + tiling.partitions[by_piece].cuts if by_piece else tiling.cuts
            segments, iterations, blocks = tasks.tasks(tiling, cuts, x_bytes, sums)
            merges = sums and blocks > 1
            *starts, size = tables.scratch.starts(threads, tiles, segments * blocks * merges)
            # To merge a few tiles' summaries is not worth a second thread.
            used = 1 if split and not by_piece else min(threads, segments * blocks)
            counts = Counts(stages, used, segments, blocks, iterations, 0, slices, policy, *starts)
            launches.append(Launch(table, counts.packed()))
            if merges:
                launches.append(Launch(table, counts.merging(min(threads, segments)).packed()))
        copies = []
        for name, nbytes, like in caching.realigned(tiling, policy):
            slot, mask = self._slots[name], CACHE_LINE - 1 if like else 0
            copies.append(Copy(slot, nbytes, size, self._slots[like or name], mask))
            size += nbytes + CACHE_LINE
        return Schedule(tuple(launches), threads, size, tuple(copies))

    def _find_steps(self, split: bool) -> tuple[Tables, list[_Step]]:
        tables, steps = Tables(self._tiling, self._layout, self._slots, split), []
        for stages, by_piece in self._stages.items() if split else [(sum(self._stages), None)]:
            sums = bool(stages & Stage.APPLY and self._tiling.variant.recipe.summed)
            steps.append(_Step(stages, by_piece, sums, tables.packed(by_piece, sums)))
        return tables, steps
