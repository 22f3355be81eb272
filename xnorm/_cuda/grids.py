"""The blocks and threads for a walk.

The lanes and pieces of a slice fix the order of its sums. They follow from the slice alone, and
never from the number of slices, so that it has the same bits in any batch.
"""

import dataclasses
from collections.abc import Iterable

from xnorm._cuda import settings
from xnorm._cuda.layouts import Walk
from xnorm._cuda.passes import Grid, resident_blocks

WARP = 32


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(n: int, multiple: int) -> int:
    return _ceil_div(n, multiple) * multiple


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _power_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _row_lanes(packs: int, each: int) -> int:
    return max(_ceil_div(packs, each), min(packs, settings.TABLE.row_lanes))


def resident(walk: Walk, choices: Iterable[settings.Resident], bits: int) -> Grid | None:
    """The first choice under which a team holds all positions of its units, if any."""
    for choice in choices:
        packs = min(choice.packs, choice.values * 32 // bits // walk.pack)
        if walk.across:
            lanes = _ceil_div(walk.length("position"), packs)
            teams = _power_below(choice.threads // lanes)
            roomy = min(settings.TABLE.column_teams // 2, _power_below(choice.max_threads // lanes))
            teams = max(teams, roomy, 2)  # two packs are one sector
            lanes = _round_up(lanes, max(1, WARP // teams))
        else:
            lanes = _row_lanes(walk.packs("position"), packs)
            lanes = _round_up(lanes, WARP) if lanes > WARP else _power_above(lanes)
            teams = max(1, choice.threads // lanes)
        if lanes <= choice.max_lanes and lanes * teams <= choice.max_threads:
            variant = dataclasses.replace(choice, packs=packs)
            return Grid(variant, lanes, teams, _ceil_div(walk.packs("unit"), teams))
    return None


def persistent(walk: Walk, grid: Grid, pooled: bool) -> Grid:
    """A resident grid whose blocks step through the units if `pooled`, else through the groups."""
    table = settings.TABLE
    unit_tiles, groups = _ceil_div(walk.packs("unit"), grid.teams), walk.length("group")
    tiles, steps = (groups, unit_tiles) if pooled else (unit_tiles, groups)
    # Whole waves of blocks, for the last not to leave most of the device idle.
    at_once = resident_blocks(grid)
    fewest = _ceil_div(steps, table.most_steps)
    waves = _ceil_div(fewest * tiles, at_once)
    pieces = max(fewest, min(waves * at_once // tiles, steps // table.least_steps))
    steps_each = _ceil_div(steps, pieces)
    return grid._replace(tiles=tiles, pieces=_ceil_div(steps, steps_each), steps=steps_each)


def streaming(walk: Walk, side_by_side: int) -> Grid:
    """Pieces of equal length. If `walk.across`, `side_by_side` units are neighbours in memory."""
    table = settings.TABLE
    variant = table.split_columns if walk.across else table.split_rows
    packs = walk.packs("position")
    if walk.across:
        teams = min(table.column_teams, _power_above(_ceil_div(side_by_side, walk.pack)))
        lanes = min(_ceil_div(packs, variant.steps), variant.max_threads // teams)
    else:
        lanes = min(_row_lanes(packs, variant.steps), variant.max_threads)
    lanes = _power_above(lanes)
    pieces = _ceil_div(packs, lanes * variant.steps)
    steps = _round_up(_ceil_div(packs, lanes * pieces), variant.packs)
    teams = variant.max_threads // lanes
    tiles = _ceil_div(walk.packs("unit"), teams)
    return Grid(variant, lanes, teams, tiles, _ceil_div(packs, lanes * steps), steps)


def merging(walk: Walk) -> Grid:
    """A team for each unit's entries in a table, with no lane idle."""
    table, entries = settings.TABLE, walk.length("position")
    variant = table.merge_gradients if walk.across else table.merge_slices
    side_by_side = min(WARP, _power_above(walk.length("unit"))) if walk.across else 1
    lanes = min(_power_below(entries), variant.max_threads // side_by_side)
    teams = variant.max_threads // lanes
    tiles = _ceil_div(walk.length("unit"), teams)
    return Grid(variant, lanes, teams, tiles, steps=_ceil_div(entries, lanes))
