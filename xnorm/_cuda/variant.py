"""What a kernel is compiled for. These are all the macros that the files of kernels/ are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xnorm._graph.recipe import Recipe
from xnorm._math.formats import TILE_BLOCKS, TILE_ROWS
from xnorm._math.formulas import PIVOT_MOVES, Norm

Names: TypeAlias = Sequence[str]
"""Printed as a list: a macro that applies another to each name."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Each field is the macro of its name in capitals."""

    kernel_name: str
    real_type: str

    # The threads, from the settings
    max_threads: int
    min_blocks: int
    packs: int
    cluster: int = 1
    """The blocks that a team spans."""
    prefetches: bool = False

    # The walk
    across: bool
    pack: int
    grain: int
    """The packs' axis ends on a multiple of this."""
    wide_index: bool
    """Whether indices need 64 bits."""

    # The parameter
    addresses: int
    scalars: Names
    scalar_type: str
    """That in which a residual is added, whose steps may read them."""
    numbers: int
    divisors: int
    """How many sizes and strides the layouts refer to, and how many sizes they divide by."""

    # The arrays. operands.cuh says when each kind of input is loaded.
    arrays: Names
    fixed: Names
    early: Names
    late: Names
    uncached: Names
    """The late inputs that are prefetched, as there are no registers to load them early."""
    late_ahead: int
    """By how many packs a resident kernel loads the late inputs ahead of their use."""
    eager: bool
    """Whether the fixed inputs are loaded before a sum that does not need them."""
    single: Names
    stored: Names
    """The outputs with a value for each element, but for a residual's total."""
    summed: Names
    """The gradients that are sums, or the partial sums that stand in for them."""
    statistics: Names
    """The outputs with a value for each slice."""

    # This kernel's part in the recipe
    stores: bool
    """Whether it has `out`. A call may want the statistics alone."""
    scaled: bool
    """Whether it finds dynamic scales."""
    adds: bool
    """Whether it stores a residual's total."""

    pads: bool
    """Whether the scales are tiled, and leave places that must be zeroed."""
    scales_blocks: bool = False
    """Whether a dynamic scale belongs to one pack each of a few lanes, and not to the team."""

    # A kernel that rotates. rows.cuh says in which order it walks a row.
    partner: int = 0
    """How far apart the elements of a pair are in a pack."""
    halves: bool = False
    """Whether a pair lies in the halves of what is rotated, and is not interleaved."""
    passes_some: bool = False
    """Whether a row is longer than what is rotated."""
    joins_rows: bool = False
    """Whether the packs' axis runs through several rows."""
    odd_rows: bool = False
    """Whether it does, and their length is odd."""

    # Resident kernels
    packed: bool = False
    """Whether a lane holds x as it loaded it, and widens it at each use."""
    shares_lanes: bool = False
    """Whether a team's lanes are shared out among the segments of its slice."""
    steps_segments: bool = False
    """Whether a persistent block steps through the segments, and not through the units."""
    pools_teams: bool = False
    """Whether a persistent block's teams share their parameters, and add their sums up."""
    register_packs: int = 0
    """The packs whose sums a persistent lane keeps in registers, and not in shared memory."""

    # Split kernels
    steady: bool = False
    """Whether all positions of a unit lie in one slice."""
    most_slices: int = 0
    """If a block merges its slices' pieces itself, how many slices it has room for."""
    merges_projections: bool = False
    """Whether a merge takes in the pieces' projections, beside their moments."""
    merges_wide: bool = False
    """Whether a merge is in float64."""

    def printed(self, recipe: Recipe) -> str:
        macros = vars(self) | _of_recipe(recipe)
        return "\n".join(_define(name.upper(), value) for name, value in macros.items())


def _of_recipe(recipe: Recipe) -> dict[str, int | str]:
    return {
        "source": recipe.source,
        "centered": recipe.norm.centered,
        "pivot_moves": PIVOT_MOVES,
        "tile_rows": TILE_ROWS,
        "tile_blocks": TILE_BLOCKS,
        "backward": recipe.backward,
        "given": recipe.given,
        "elementwise": recipe.norm is Norm.NONE,
        "saved": recipe.saved,
        "measures": recipe.measures,
        "projects": recipe.projects,
        "projection_sums": recipe.projection_sums,
        "masked": recipe.masked,
        "weighted": recipe.measuring.weighted,
        "pre": bool(recipe.pre),
        "drops_first": "index" in recipe.added_arrays + recipe.measured_arrays,
        "before_add": bool(recipe.before_add),
        "post": bool(recipe.post),
    }


def _define(name: str, value: int | str | Names) -> str:
    if isinstance(value, int | str):
        return f"#define {name} {value if isinstance(value, str) else int(value)}"
    return f"#define {name}(DO) " + " ".join(f"DO({each})" for each in value)
