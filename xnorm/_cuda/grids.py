"""The blocks and threads for a walk, by the settings.

The lanes and pieces of a slice fix the order of its sums. They follow from the slice alone, and
never from the number of slices, so that it has the same bits in any batch.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from xnorm._cuda.job import Job
from xnorm._cuda.settings import Block, Bounds, Resident, Sweeping
from xnorm._cuda.walks import Walk, without

WARP = 32


class Grid(NamedTuple):
    """How a walk is shared among blocks and threads."""

    bounds: Bounds
    lanes: int
    """Of a team, in one block."""
    teams: int
    tiles: int = 0
    """The clusters, or else blocks, for each piece."""
    pieces: int = 1
    steps: int = 1
    cluster: int = 1
    ahead: int = 0
    """The tiles that the device runs at once, if a block prefetches for the one after it."""
    segment_lanes: int = 0
    scale_lanes: int = 0
    """The lanes whose packs share a dynamic scale, if a slice has several."""
    summaries: int = 0
    """The partial results that make one result."""
    slice_units: int = 1
    """The units that make one slice."""
    kept: tuple[str, ...] = ()
    """The costly values that a resident lane has registers for."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def power_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _row_lanes(job: Job, packs: int, each: int) -> int:
    return max(ceil_div(packs, each), min(packs, job.settings.row_lanes))


def resident(job: Job, walk: Walk, bounds: Resident, block: Block) -> Grid | None:
    """The grid in which a team of this block holds all positions of its segments, if it can."""
    segments, _, packs = walk.in_packs(job.problem.outer_size)
    if walk.across:
        each = ceil_div(packs, bounds.packs)
    else:
        # A sum's shuffles span a power of two, or whole warps.
        each = max(_row_lanes(job, packs, bounds.packs), job.scale_lanes)
        each = _round_up(each, WARP) if each > WARP else power_above(each)
    lanes, teams, cluster = block
    if segments * each > lanes * cluster:
        return None
    if walk.across or lanes > WARP:  # leave out the warps that would have nothing
        warp_lanes = max(1, WARP // teams) if walk.across else WARP
        lanes = _round_up(ceil_div(segments * each, cluster), warp_lanes)
    if lanes * teams > bounds.max_threads or lanes * teams % WARP:
        return None
    if cluster > 1 and not job.has_room_for_cluster(cluster):
        return None
    return Grid(
        bounds, lanes, teams, cluster=cluster, segment_lanes=each, scale_lanes=job.scale_lanes
    )


def persistent(
    job: Job, grid: Grid, tiles: int, steps: int, most_pieces: int, at_once: Callable[[], int]
) -> Grid:
    """Pieces of the steps, in whole waves, for the last not to leave most of the device idle.

    `at_once` gives the tiles in a wave. It compiles the kernel that one piece would not need.
    """
    pieces = ceil_div(steps, job.settings.most_steps)
    most_pieces = min(most_pieces, steps // job.settings.least_steps)
    if most_pieces > pieces:
        waves = ceil_div(pieces * tiles, at_once())
        pieces = min(waves * at_once() // tiles, most_pieces)
    each = ceil_div(steps, pieces)
    return grid._replace(tiles=tiles, pieces=ceil_div(steps, each), steps=each)


def sweeping_bounds(job: Job, walk: Walk) -> Sweeping:
    rows = job.settings.split_rows_in_float64 if job.sums_in_float64 else job.settings.split_rows
    bounds = job.settings.split_columns if walk.across else rows
    if job.sides == 1:
        return bounds
    packs, steps = (ceil_div(each, job.sides) for each in (bounds.packs, bounds.steps))
    return dataclasses.replace(bounds, packs=packs, steps=steps)


def sweeping(job: Job, walk: Walk, size: int) -> Grid:
    """Pieces of equal length."""
    bounds, settings = sweeping_bounds(job, walk), job.settings
    _, units, packs = walk.in_packs(size)
    steps = bounds.steps
    if walk.across:
        side_by_side = job.size_of(job.loops[max(walk.position, default=-1) + 1 :], size)
        teams = settings.column_teams
        if job.channels and packs <= settings.small_image:
            teams, steps = ceil_div(teams, 2), ceil_div(steps, 2)
        teams = min(teams, power_above(ceil_div(side_by_side, walk.pack)))
        lanes = min(ceil_div(packs, steps), bounds.max_threads // teams)
    else:
        lanes = min(_row_lanes(job, packs, steps), bounds.max_threads)
    grid = _teams_of(bounds, power_above(lanes), units)
    return _in_pieces(grid, packs, ceil_div(packs, grid.lanes * steps))


def _teams_of(bounds: Bounds, lanes: int, units: int) -> Grid:
    teams = bounds.max_threads // lanes
    return Grid(bounds, lanes, teams, ceil_div(units, teams))


def applying(job: Job, walk: Walk, size: int) -> Grid:
    """The last pass sums over no slice. So it may take shorter pieces, to fill the device."""
    grid, sharing = sweeping(job, walk, size), job.scale_lanes
    _, units, packs = walk.in_packs(size)
    if job.recipe.format and not sharing:
        return _in_pieces(grid, packs, 1)
    if sharing > WARP:  # a piece for each block
        lanes = min(grid.lanes, sharing // grid.bounds.packs)
        grid = _teams_of(grid.bounds, lanes, units)
        return grid._replace(pieces=ceil_div(packs, sharing), steps=sharing // lanes)
    if sharing > grid.lanes:
        grid = _teams_of(grid.bounds, sharing, units)
    pieces = max(grid.pieces, job.limits.multiprocessors * grid.bounds.min_blocks // grid.tiles)
    return _in_pieces(grid, packs, pieces)._replace(scale_lanes=sharing)


def _in_pieces(grid: Grid, packs: int, pieces: int) -> Grid:
    steps = _round_up(ceil_div(packs, grid.lanes * pieces), grid.bounds.packs)
    return grid._replace(pieces=ceil_div(packs, grid.lanes * steps), steps=steps)


def merging_slices(job: Job, size: int, summaries: int) -> Grid:
    """A team for each slice. Up to `warp_summaries`, it has the lanes that slices.cuh gives one."""
    bounds = job.settings.merge_slices
    few = summaries <= job.settings.warp_summaries
    lanes = min(power_above(summaries), WARP) if few else bounds.max_threads
    teams = bounds.max_threads // lanes
    return Grid(
        bounds, lanes, teams, ceil_div(job.size_of(job.kept, size), teams), summaries=summaries
    )


def merging_gradients(job: Job, size: int, summaries: int, pieces: int) -> Grid:
    """A team for each parameter, with no lane idle. `steps` tells it of the pieces before it."""
    bounds, units = job.settings.merge_gradients, job.size_of(without(job.loops, job.shared), size)
    lanes = min(power_below(summaries), bounds.max_threads // min(WARP, power_above(units)))
    teams = bounds.max_threads // lanes
    return Grid(bounds, lanes, teams, ceil_div(units, teams), steps=pieces, summaries=summaries)
