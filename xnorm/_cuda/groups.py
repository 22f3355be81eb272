"""The plan for slices that are groups, whose offsets only the device reads.

A group's own size decides its launches, and so its bits. A short group has a few lanes, and a
middling one more, which take it through all rounds. A long one is cut into pieces. A team finds
any but a short group by bisection, so the grids follow from the arrays' sizes alone.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from xnorm._core.geometry import Problem
from xnorm._cuda import functions
from xnorm._cuda.grids import WARP, Grid, ceil_div, power_above
from xnorm._cuda.job import Job
from xnorm._cuda.launches import Kernel, Launch, ScratchLayout
from xnorm._cuda.layouts import divisor
from xnorm._cuda.walks import Walk

_FEWEST_COLUMNS = 4
"""Fewer are read as rows, by neighbouring teams."""
_SHORT_ROW_LANES, _LEAST_MIDDLING_LANES = 8, 4
_SMALL_BLOCK = 128
"""The threads of a block whose teams have a group each, and which waits for the longest."""
_ANY_SIZE = 2**62


class _GroupKernel(Kernel):
    appended = struct.Struct("6q 16s 16s")
    """`Grouping` of kernels/groups.cuh."""

    def _key(self, size: int, grid: Grid) -> tuple[int, bool]:
        """A team's number is an index too."""
        teams = grid.tiles * grid.teams
        return super()._key(size, grid._replace(summaries=max(grid.summaries, teams)))


def job_of(problem: Problem) -> Job:
    """Return the job whose loop 0 runs through the groups, and loop 1 through all elements."""
    assert problem.grouping is not None
    return Job(replace(problem, dims=(*problem.grouping[:2], *problem.dims)))


class Plan:
    """Sizes are in packs of positions, as in kernels/groups.cuh."""

    def __init__(self, job: Job) -> None:
        self._job, settings = job, job.settings
        _, elements, *others = job.problem.dims
        last, step = (others or [elements])[-1], abs(elements.strides["x"])
        is_inside = 0 < abs(last.strides["x"]) < step
        across = is_inside and not last.reduced and last.size >= _FEWEST_COLUMNS
        sections = [abs(dim.strides["x"]) for dim in others if dim.reduced]
        self._elements_inside = bool(sections) and step < sections[-1]
        pack = math.gcd(job.pack, last.size) if is_inside and last.reduced else 1
        pack = min(job.pack, settings.column_pack) if across else pack
        self._walk = Walk(job.sizes, job.kept[1:], job.reduced, across, pack, segment=(0,))

        self._groups, teams, self._size = self._walk.in_packs(job.sizes[0])
        self._element = job.size_of(job.reduced[1:]) // (1 if across else pack)
        self._side_by_side = min(power_above(teams), settings.column_teams) if across else 1
        self._short_lanes = 1 if across else _SHORT_ROW_LANES
        self._middling_lanes = max(WARP // self._side_by_side, _LEAST_MIDDLING_LANES)
        self._piece = settings.groups.steps * self._middling_lanes
        self._fan = settings.group_merges * self._middling_lanes

        self._probes = ceil_div(self._size, self._piece) * (self._size >= self._piece)
        summaries = self._probes * job.size_of(self._walk.unit)
        size = summaries * functions.summary_width(job.recipe.rounds) * job.real.itemsize
        self.scratch = ScratchLayout(summaries, size=size)

    def launches(self) -> Iterator[Launch]:
        job, wide, rounds = self._job, self._side_by_side, self._job.recipe.rounds
        bounds, lanes = job.settings.groups, self._short_lanes
        whole, middling = self._kernel("whole", "{}", len(rounds)), bounds.steps * lanes
        yield self._launch(whole, lanes, _SMALL_BLOCK // lanes, 0, middling)
        if self._size >= middling:
            yield self._launch(whole, self._middling_lanes, wide, middling, self._piece)
        if not self._probes:
            return
        of_pieces = bounds.max_threads // wide, wide, self._piece
        for number, one in enumerate(rounds):
            if not one.reduction.totals:
                continue
            yield self._launch(self._kernel("round", f"{{}}_{one.name}", number), *of_pieces)
            merge, lanes = self._kernel("merge", f"merge_{one.name}", number), self._middling_lanes
            apart = self._piece
            while apart + self._piece <= self._size:
                yield self._launch(merge, lanes, _SMALL_BLOCK // lanes, apart)
                apart *= self._fan
        yield self._launch(self._kernel("apply", "{}_apply", len(rounds)), *of_pieces)

    def _kernel(self, file: str, strategy: str, settled: int) -> _GroupKernel:
        """`strategy` may have a place for the walk's orientation."""
        job = self._job
        walk = replace(self._walk, across=False, pack=1) if file == "merge" else self._walk
        names = [n for n in job.arrays if file in ("whole", "apply") or n not in job.statistics]
        options: dict[str, Any] = {
            "single": job.slice_inputs,
            "settled": settled,
            "merges_wide": job.takes_wholes,
            "pooled_terms": job.pooled_terms(walk) or 1,
        }
        strategy, bounds = f"groups_{strategy.format(walk.orientation)}", job.settings.groups
        return _GroupKernel(
            job, f"group_{file}", strategy, walk, bounds, job.named(names), **options
        )

    def _launch(
        self, kernel: _GroupKernel, lanes: int, teams: int, least: int, beyond: int = _ANY_SIZE
    ) -> Launch:
        """Return the launch for the groups of `least` packs or more, and fewer than `beyond`."""
        assert self._job.problem.grouping is not None
        order, each = self._job.problem.grouping.order, kernel.walk.in_packs(self._groups).units
        tiles = ceil_div(each * (ceil_div(self._size, least) if least else self._groups), teams)
        grid = Grid(kernel.bounds, lanes, teams, tiles, summaries=self._probes)
        launch = kernel.launch(self._groups, grid, self.scratch)
        grouping = kernel.appended.pack(
            *(least, beyond, self._piece, self._fan),
            *(order.dtype.itemsize if order else 0, self._elements_inside),
            *(divisor(self._element), divisor(each)),
        )
        return launch._replace(table=launch.table + grouping)
