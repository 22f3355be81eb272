"""Plans that read each element once: a team holds its slice in registers."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from xnorm._core import roles
from xnorm._cuda import grids, holding
from xnorm._cuda.grids import WARP, Grid, ceil_div
from xnorm._cuda.job import Job
from xnorm._cuda.launches import REGISTER, Kernel, Launch, Planner, ScratchLayout
from xnorm._cuda.layouts import DeviceArray
from xnorm._cuda.partials import Writer
from xnorm._cuda.settings import Resident
from xnorm._cuda.walks import Walk, among, without
from xnorm._graph.graph_recipe import GraphRecipe

_STATIC_SHARED = 2048
"""Bytes that a block with one team takes for up to six totals, at most."""
_MOST_TOTALS = 64
"""The most totals of one kernel, so that the largest block's fit its static shared memory."""
_MOST_OPERATIONS = 384
"""The most operations on an element in all rounds. With more, compiling may take minutes."""
_POOLED_TERMS = 5
"""With several teams, shared memory is set aside for so many sums of each thread."""
_FREE_SCRATCH = 12 << 20
"""Bytes of partial sums that the promise on memory allows, beside a twelfth of x."""


def planner(job: Job) -> Planner | None:
    """None if the slices must be split."""
    is_read = 0 < job.totals <= _MOST_TOTALS and not job.takes_wholes
    if not is_read or job.channels or job.scale_lanes > WARP:
        return None
    recipe = job.recipe
    if isinstance(recipe, GraphRecipe) and recipe.parsed.operations_in_rounds() > _MOST_OPERATIONS:
        return None
    if not job.recipe.summed:
        return _summing(job, job.walk(job.reduced)) if job.recipe.backward else _forward(job)
    if walk := _by_segments(job):
        return _summing(job, walk)
    # A sum for each position is a waste where many positions share a parameter.
    wasteful = among(job.reduced, job.shared) and job.slice_length > 2 * job.settings.long_run
    return None if wasteful else _persistent(job)


def _by_segments(job: Job) -> Walk | None:
    """The walk whose positions share a parameter, as a channel's pixels do, if it pays."""
    position, segment = among(job.reduced, job.shared), without(job.reduced, job.shared)
    if not position or (segment and job.loops[-1] not in position):
        return None
    needs_no_partials = not segment and position == job.shared
    long = job.size_of(position) >= job.settings.least_segment
    return job.walk(position, segment) if long or needs_no_partials else None


def _choices(job: Job, walk: Walk) -> tuple[Resident, ...]:
    settings, recipe = job.settings, job.recipe
    is_light = not (recipe.backward or recipe.summed) and (job.tuned or not holding.operands(job))
    if walk.across:
        return settings.columns if is_light else settings.columns_backward
    if is_light and job.sums_in_float64:
        return settings.rows_in_float64
    if not job.tuned:
        longer = settings.rows[1:] if is_light else settings.long_rows_of_graphs
        return settings.rows_of_graphs + longer
    if is_light:
        return settings.rows
    return settings.rows_backward_16_bit if job.pack == 8 else settings.rows_backward


def _candidates(job: Job, walk: Walk) -> Iterator[tuple[Resident, Grid]]:
    """The grids that hold a slice, best first."""
    for kept, choice in itertools.product(holding.kept_choices(job), _choices(job, walk)):
        room = choice.registers * REGISTER // (holding.bytes_of(job, walk, choice, kept) * job.pack)
        bounds = dataclasses.replace(
            choice, packs=min(max(1, choice.packs // job.sides), grids.power_below(room))
        )
        for block in choice.blocks if room >= choice.least_packs else ():
            if grid := grids.resident(job, walk, bounds, block):
                yield bounds, grid._replace(kept=kept)


def _kernel(
    job: Job, file: str, walk: Walk, grid: Grid, outputs: Mapping[str, DeviceArray], **options: Any
) -> Kernel:
    bounds = grid.bounds
    assert isinstance(bounds, Resident)
    # What comes from device memory and is needed before the sums must not wait to be loaded.
    held = [n for n in holding.operands(job) if walk.moves("unit", job.arrays[n].strides)]
    return Kernel(
        job,
        file,
        f"cluster_{walk.orientation}" if grid.cluster > 1 else walk.orientation,
        walk,
        bounds,
        job.named(job.element_inputs + job.slice_inputs + job.statistics) | dict(outputs),
        held=held[:2] if job.tuned and not job.recipe.backward else held,
        single=job.slice_inputs,
        kept=grid.kept,
        settled=len(job.recipe.rounds),
        pooled_terms=job.pooled_terms(walk),
        cluster=grid.cluster,
        prefetches=bounds.prefetches,
        packed=holding.is_packed(job, walk, bounds),
        recomputes=not job.tuned,
        **options,
    )


def _first_grid(job: Job, walk: Walk) -> Grid | None:
    return next((grid for _, grid in _candidates(job, walk)), None)


def _tiled(kernel: Kernel, grid: Grid, size: int) -> Grid:
    """A block, or a cluster, for each tile."""
    tiles = ceil_div(kernel.walk.in_packs(size).units, grid.teams)
    ahead = kernel.at_once(size, grid) if kernel.macros["prefetches"] else 0
    return grid._replace(tiles=tiles, ahead=ahead)


def _forward(job: Job) -> Planner | None:
    walk = job.walk(job.reduced)
    if not (grid := _first_grid(job, walk)):
        return None
    outputs = job.named(roles.outputs(job.arrays))
    make = functools.partial(_kernel, job, "resident", walk, outputs=outputs)
    usual, lone = make(grid), make(_alone(job, grid))

    def plan(size: int) -> tuple[list[Launch], ScratchLayout]:
        fits = ceil_div(walk.in_packs(size).units, grid.teams) <= job.limits.multiprocessors
        kernel, scratch = lone if fits and grid.cluster == 1 else usual, ScratchLayout()
        return [kernel.launch(size, _tiled(kernel, grid, size), scratch)], scratch

    return plan


def _alone(job: Job, grid: Grid) -> Grid:
    """The same lanes, and so the same bits, for blocks that each have a multiprocessor."""
    assert isinstance(grid.bounds, Resident)
    threads = max(256, grids.power_above(grid.lanes * grid.teams))
    bounds = dataclasses.replace(
        grid.bounds,
        max_threads=threads,
        min_blocks=1,
        extra_arrays=job.settings.lone_arrays[threads // 512],
        eager=True,
        prefetches=False,
    )
    return grid._replace(bounds=bounds)


def _summing(job: Job, walk: Walk) -> Planner | None:
    """A team has one slice, and sums any gradients over the positions of each segment."""
    if not (grid := _first_grid(job, walk)):
        return None
    shares_lanes = bool(job.recipe.summed) and not walk.across
    pieces = ceil_div(grid.segment_lanes, WARP) if shares_lanes else 1
    make = functools.partial(_kernel, job, "resident", walk, grid)
    writer = Writer(job, walk.position, functools.partial(make, shares_lanes=shares_lanes))

    def plan(size: int) -> tuple[list[Launch], ScratchLayout]:
        scratch = writer.with_partials(ScratchLayout(), size, pieces)
        tiled = _tiled(writer.kernel(scratch), grid, size)
        return writer.launches(size, tiled, scratch, pieces), scratch

    return plan


def _shared_packs(job: Job, bounds: Resident, grid: Grid, pack_bytes: int) -> tuple[int, int]:
    """For how many packs' sums a lane wants shared memory, and for how many there is room."""
    pooling = bounds.max_threads * job.pack * job.real.itemsize * _POOLED_TERMS * (grid.teams > 1)
    free = job.limits.shared_bytes - _STATIC_SHARED * ceil_div(job.totals, 6) - pooling
    wanted = max(0, bounds.packs - bounds.sum_registers * REGISTER // pack_bytes)
    return wanted, free // (pack_bytes * bounds.max_threads)


def _persistent(job: Job) -> Planner | None:
    """A team steps through slices that share their parameters, and sums for each position."""
    flat, gradients = job.walk(job.reduced), len(job.recipe.summed)
    shared, own = among(job.kept, job.shared), without(job.kept, job.shared)
    # Teams lie side by side along the units, so these must follow memory, or else be many.
    must_pool = flat.across and job.loops[-1] in shared
    sum_bytes = job.real.itemsize * (1 if must_pool else job.pack)
    # In a batch of one, an operand's gradient may join the parameters'. That must not change the
    # grid, and with it the bits of dx. So sums for which there is no room are left to spill.
    usual = 2 if job.tuned and (job.tuned.pre or job.tuned.post) else gradients
    for bounds, grid in _candidates(job, flat):
        wanted, room = _shared_packs(job, bounds, grid, usual * sum_bytes)
        if wanted <= room:
            break
    else:
        return None
    shared_packs = min(_shared_packs(job, bounds, grid, gradients * sum_bytes))
    shared_bytes = shared_packs * gradients * sum_bytes * bounds.max_threads

    @functools.cache
    def arranged(pooled: bool) -> tuple[Walk, Writer]:
        """If `pooled`, the units share their parameters. Otherwise the segments do."""
        walk = job.walk(job.reduced, own if pooled else shared)
        make = functools.partial(
            _kernel,
            *(job, "persistent", walk, grid),
            shared_bytes=shared_bytes,
            register_packs=bounds.packs - shared_packs,
            steps_segments=not pooled,
            pools_teams=pooled and grid.teams > 1,
        )
        return walk, Writer(job, shared, make)

    def plan(size: int) -> tuple[list[Launch], ScratchLayout]:
        pooled = must_pool if flat.across else job.size_of(shared, size) >= job.size_of(own, size)
        walk, writer = arranged(pooled)
        segments, units, _ = walk.in_packs(size)
        unit_tiles = ceil_div(units, grid.teams)
        tiles, steps = (segments, unit_tiles) if pooled else (unit_tiles, segments)
        allowed = _FREE_SCRATCH + job.size_of(job.loops, size) * job.itemsize // 12
        most_pieces = allowed // (gradients * writer.partial_bytes(size))
        at_once = functools.partial(writer.at_once, size, grid)
        sized = grids.persistent(job, grid, tiles, steps, most_pieces, at_once)
        scratch = writer.with_partials(ScratchLayout(), size, sized.pieces)
        return writer.launches(size, sized, scratch, sized.pieces), scratch

    return plan
