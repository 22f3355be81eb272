"""Plans that sweep a slice in pieces: to measure it, to project, and to apply what they found.

Each piece leaves a summary in the scratch. The next pass merges a slice's summaries for itself if
they are few. Otherwise a launch in between does. Both give the same bits.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from xnorm._cuda import functions, grids
from xnorm._cuda.grids import Grid
from xnorm._cuda.job import Job
from xnorm._cuda.launches import SLICES, Kernel, Launch, Planner, ScratchLayout, padded
from xnorm._cuda.layouts import DeviceArray
from xnorm._cuda.partials import Writer
from xnorm._cuda.walks import Loops, Walk, among, without
from xnorm._math.formulas import Moments

_MOST_SLICES = 128
"""Of a block that merges for itself. They take 48 bytes of shared memory each, in float32."""


def planner(job: Job) -> Planner:
    return _Given(job).plan if job.recipe.given else _Split(job).plan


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
    job: Job, stage: str, walk: Walk, arrays: Mapping[str, DeviceArray], **options: Any
) -> Kernel:
    strategy = f"{'given' if job.recipe.given else 'split'}_{walk.orientation}_{stage}"
    bounds, steady = grids.sweeping_bounds(job, walk), not among(walk.position, job.kept)
    return Kernel(job, f"split_{stage}", strategy, walk, bounds, arrays, steady=steady, **options)


def _by_slice(
    job: Job, file: str, strategy: str, arrays: Mapping[str, DeviceArray], **options: Any
) -> Kernel:
    walk, bounds = Walk(job.sizes, job.kept, (), False, 1), job.settings.merge_slices
    arrays = job.named(job.slice_inputs + job.statistics) | dict(arrays)
    return Kernel(job, file, strategy, walk, bounds, arrays, single=job.slice_inputs, **options)


class _Given:
    """With the caller's statistics, there is only the last pass."""

    def __init__(self, job: Job) -> None:
        self.job, self.walk = job, _applying_walk(job)
        inputs = job.named(job.element_inputs + job.slice_inputs)
        self.writer = Writer(
            job, self.walk.position, lambda out: _sweep(job, "apply", self.walk, {**inputs, **out})
        )
        self.statistics = _by_slice(job, "given_statistics", "given_statistics", {})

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
        self.slices = {SLICES: job.in_scratch(functions.Slice, job.kept, "p.table.slices")}
        self.projecting_merges = self._can_merge(self.summing)
        self.applying_merges = bool(job.element_outputs) and self._can_merge(self.applying)

        # The launches before the last pass: a sweep, or else a merge.
        self.kernels: list[Kernel] = []
        # A slice that cannot be restored is rare, and a pass that merges can measure it too.
        if recipe.measures and not (recipe.saved and recipe.projects and self.projecting_merges):
            self.kernels.append(self._measure())
        if recipe.projection_sums:
            if not self.projecting_merges:
                self.kernels.append(self._merge(projections=False))
            inputs = {*job.element_inputs} - {"dresidual"}
            self.kernels.append(self._pass("project", self.summing, inputs, {}))
        if not self.applying_merges:
            self.kernels.append(self._merge(projections=recipe.projects))
        spent = {*recipe.added_arrays} - {*recipe.integers}
        inputs = {*job.element_inputs} - spent | {recipe.source}
        apply = functools.partial(self._pass, "apply", self.applying, inputs)
        self.writer = Writer(job, self.applying.position, apply)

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
        projected = padded(count * self.summaries * functions.size(Moments, real))
        projections = count * self.summaries * bool(job.recipe.projection_sums)
        slices = projected + padded(projections * functions.size(functions.Totals, real))
        return ScratchLayout(projected, slices, size=slices + count * self.slices[SLICES].itemsize)

    def _grid(self, walk: Walk, size: int) -> Grid:
        slice_units = self.job.size_of(among(walk.unit, self.job.reduced))
        grid = (grids.applying if walk is self.applying else grids.sweeping)(self.job, walk, size)
        return grid._replace(summaries=self.summaries, slice_units=slice_units)

    def _can_merge(self, walk: Walk) -> bool:
        """Whether a block's units are those of a few neighbouring slices, with few summaries."""
        job, settings = self.job, self.job.settings
        if not job.recipe.measures or walk.unit[: len(job.kept)] != job.kept:
            return False
        grid = self._grid(walk, job.problem.outer_size)
        units = grid.teams * (walk.pack if walk.across else 1)
        slices = (units + 2 * grid.slice_units - 2) // grid.slice_units
        few = (
            self.summaries <= settings.warp_summaries
            and slices * self.summaries <= settings.block_summaries
        )
        return few and slices <= _MOST_SLICES

    def _measure(self) -> Kernel:
        job, recipe = self.job, self.job.recipe
        names = {"saved_rstd", *recipe.added_arrays, *recipe.measured_arrays} & recipe.arrays
        return _sweep(job, "measure", self.summing, job.named(names), single=names & {"saved_rstd"})

    def _merge(self, projections: bool) -> Kernel:
        job = self.job
        return _by_slice(
            job,
            "merge_slices",
            "merge_projections" if projections else "merge_moments",
            self.slices,
            merges_projections=projections,
            merges_wide=self.summaries > job.settings.warp_summaries or not job.recipe.measures,
        )

    def _pass(
        self, stage: str, walk: Walk, inputs: Iterable[str], outputs: Mapping[str, DeviceArray]
    ) -> Kernel:
        """A sweep that needs to know the slices."""
        job = self.job
        arrays = job.named(inputs) | dict(outputs)
        if not self._can_merge(walk):
            return _sweep(job, stage, walk, arrays | self.slices)
        return _sweep(
            job,
            stage,
            walk,
            arrays | job.named(job.slice_inputs + job.statistics),
            single=job.slice_inputs,
            most_slices=_MOST_SLICES,
            merges_projections=stage == "apply" and job.recipe.projects,
        )
