"""Plans that sweep a slice in pieces: once for each round, and then for the last pass.

Each piece leaves a summary in the scratch. The next pass merges a slice's summaries for itself if
they are few. Otherwise a launch in between does. Both give the same bits.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from xnorm._cuda import functions, grids
from xnorm._cuda.grids import Grid
from xnorm._cuda.job import Job
from xnorm._cuda.launches import SLICES, Kernel, Launch, Planner, ScratchLayout, padded
from xnorm._cuda.layouts import DeviceArray
from xnorm._cuda.partials import Writer
from xnorm._cuda.walks import Loops, Walk, among, without

_MOST_SLICES, _MOST_FIELDS_BYTES = 128, 12 << 10
"""The limits of a block that merges for itself, and has its slices' fields in shared memory."""


def planner(job: Job) -> Planner:
    return _Split(job).plan if job.totals or job.takes_wholes else _Given(job).plan


def _swept(job: Job) -> Loops:
    """The loops whose elements a piece of a slice runs through."""
    return without(job.reduced, job.channels)


def _summing_walk(job: Job, position: Loops) -> Walk:
    """In columns, a lane has a slice and sums for each unit of its pack, so the pack is short."""
    walk = job.walk(position)
    if walk.across and not among(position, job.kept):
        return dataclasses.replace(walk, pack=min(walk.pack, job.settings.column_pack))
    return walk


def _applying_walk(job: Job) -> Walk:
    """Its positions share a summed gradient, within a slice if many do."""
    if not job.recipe.summed:
        # Along one loop no index is divided, and a channel's parameters are loaded once.
        line = among(job.loops[-1:], _swept(job))
        return job.walk(line if job.size_of(line) >= job.settings.long_line else _swept(job))
    within = among(job.reduced, job.shared)
    is_long = job.size_of(within) >= job.settings.long_run
    return _summing_walk(job, within if is_long else job.shared)


def _sweep(
    job: Job,
    file: str,
    strategy: str,
    walk: Walk,
    arrays: Mapping[str, DeviceArray],
    **options: Any,
) -> Kernel:
    """`strategy` has a place for the walk's orientation."""
    bounds, steady = grids.sweeping_bounds(job, walk), not among(walk.position, job.kept)
    name = strategy.format(walk.orientation)
    return Kernel(job, file, name, walk, bounds, arrays, steady=steady, **options)


def _by_slice(job: Job, strategy: str, arrays: Mapping[str, DeviceArray], **options: Any) -> Kernel:
    walk, bounds = Walk(job.sizes, job.kept, (), False, 1), job.settings.merge_slices
    arrays, single = job.named(job.slice_inputs) | dict(arrays), job.slice_inputs
    return Kernel(job, "merge_slices", strategy, walk, bounds, arrays, single=single, **options)


class _Given:
    """Where no round reads the elements, there is only the last pass."""

    def __init__(self, job: Job) -> None:
        self.job, self.walk = job, _applying_walk(job)
        inputs = job.named(job.element_inputs + job.slice_inputs)
        is_wide = any(inputs[name].value == "double" for name in job.slice_inputs)
        options = {"settled": len(job.recipe.rounds), "merges_wide": is_wide, "given": True}

        def apply(outputs: Mapping[str, DeviceArray]) -> Kernel:
            arrays = {**inputs, **outputs}
            return _sweep(job, "split_apply", "given_{}_apply", self.walk, arrays, **options)

        self.writer = Writer(job, self.walk.position, apply)
        self.statistics = _by_slice(job, "given_statistics", job.named(job.statistics), **options)

    def plan(self, size: int) -> tuple[list[Launch], ScratchLayout]:
        job, grid = self.job, grids.applying(self.job, self.walk, size)
        scratch = self.writer.with_partials(ScratchLayout(), size, grid.pieces)
        launches = self.writer.launches(size, grid, scratch, grid.pieces)
        if job.statistics:
            by_slice = grids.merging_slices(job, size, 1)
            launches.insert(0, self.statistics.launch(size, by_slice, scratch))
        return launches, scratch


class _Split:
    def __init__(self, job: Job) -> None:
        self.job, recipe, stand_in = job, job.recipe, job.problem.outer_size
        self.summing, self.applying = _summing_walk(job, _swept(job)), _applying_walk(job)
        pieces = grids.sweeping(job, self.summing, stand_in).pieces
        self.summaries = pieces * job.size_of(job.channels)
        size = functions.fields_bytes(recipe, job.real.itemsize)
        self.slices = {SLICES: job.in_scratch("Fields", size, job.kept, "p.table.slices")}
        self.most_slices = min(_MOST_SLICES, _MOST_FIELDS_BYTES // size)
        rounds, summing_merges = recipe.rounds, self._can_merge(self.summing)
        reading = [number for number, one in enumerate(rounds) if one.reduction.totals]
        # A slice that cannot be restored is rare, and a pass that merges can read it too.
        self.catches_up = bool(rounds[0].restored) and reading[:2] == [0, 1] and summing_merges

        self.kernels: list[Kernel] = []
        """The launches before the last pass: a sweep, or else a merge."""
        for number in reading[self.catches_up :]:
            if number and not summing_merges:
                self.kernels.append(self._merge(number))
            self.kernels.append(self._round(number))
        if not (job.element_outputs and self._can_merge(self.applying)):
            self.kernels.append(self._merge(len(rounds)))
        self.writer = Writer(job, self.applying.position, self._apply)

    def plan(self, size: int) -> tuple[list[Launch], ScratchLayout]:
        job = self.job
        summing, applying = self._grid(self.summing, size), self._grid(self.applying, size)
        scratch = self.writer.with_partials(self._scratch(size), size, applying.pieces)
        merging = grids.merging_slices(job, size, self.summaries)
        launches = [
            kernel.launch(size, summing if kernel.walk is self.summing else merging, scratch)
            for kernel in self.kernels
        ]
        if job.element_outputs:
            launches += self.writer.launches(size, applying, scratch, applying.pieces)
        return launches, scratch

    def _scratch(self, size: int) -> ScratchLayout:
        job, real = self.job, self.job.real.itemsize
        count = job.size_of(job.kept, size)
        summaries = count * self.summaries
        slices = padded(summaries * functions.summary_width(job.recipe.rounds) * real)
        return ScratchLayout(summaries, slices, size=slices + count * self.slices[SLICES].itemsize)

    def _grid(self, walk: Walk, size: int) -> Grid:
        slice_units = self.job.size_of(among(walk.unit, self.job.reduced))
        grid = (grids.applying if walk is self.applying else grids.sweeping)(self.job, walk, size)
        return grid._replace(summaries=self.summaries, slice_units=slice_units)

    def _can_merge(self, walk: Walk) -> bool:
        """Whether a block's units are those of a few neighbouring slices, with few summaries."""
        job, settings = self.job, self.job.settings
        if job.takes_wholes or walk.unit[: len(job.kept)] != job.kept:
            return False
        grid = self._grid(walk, job.problem.outer_size)
        units = grid.teams * (walk.pack if walk.across else 1)
        slices = (units + 2 * grid.slice_units - 2) // grid.slice_units
        few = (
            self.summaries <= settings.warp_summaries
            and slices * self.summaries <= settings.block_summaries
        )
        return few and slices <= self.most_slices

    def _round(self, number: int) -> Kernel:
        job, recipe = self.job, self.job.recipe
        one, catches_up = recipe.rounds[number], self.catches_up and number == 1
        names = {recipe.source, *one.reads, *(recipe.rounds[0].reads if catches_up else ())}
        names |= {*recipe.added_arrays} if not number else set()
        return self._pass(
            "split_round",
            one.name,
            self.summing,
            job.named(names & recipe.arrays),
            settled=number,
            catches_up=catches_up,
            pooled_terms=job.pooled_terms(self.summing),
        )

    def _apply(self, outputs: Mapping[str, DeviceArray]) -> Kernel:
        job, recipe = self.job, self.job.recipe
        spent = {*recipe.added_arrays} - {*recipe.integers}
        names = {*job.element_inputs} - spent | {recipe.source}
        names |= {*job.statistics} if self._can_merge(self.applying) else set()
        arrays = job.named(names) | dict(outputs)
        return self._pass("split_apply", "apply", self.applying, arrays, settled=len(recipe.rounds))

    def _merge(self, settled: int) -> Kernel:
        """Only the last stores the statistics, as a running one must move once."""
        job, rounds = self.job, self.job.recipe.rounds
        return _by_slice(
            job,
            f"merge_{rounds[settled - 1].name}",
            self.slices | job.named(job.statistics if settled == len(rounds) else ()),
            settled=settled,
            merges_wide=self.summaries > job.settings.warp_summaries or job.takes_wholes,
        )

    def _pass(
        self, file: str, stage: str, walk: Walk, arrays: dict[str, DeviceArray], **options: Any
    ) -> Kernel:
        """A sweep, with what it needs to know of the slices."""
        job = self.job
        if options["settled"] and not self._can_merge(walk):
            arrays |= self.slices
        else:
            arrays |= job.named(job.slice_inputs)
            most_slices = self.most_slices if options["settled"] else 0
            options |= {"single": job.slice_inputs, "most_slices": most_slices}
        return _sweep(job, file, f"split_{{}}_{stage}", walk, arrays, **options)
