"""What a kernel is compiled for. These are all the macros that the files of kernels/ are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xnorm._math.formats import TILE_BLOCKS, TILE_ROWS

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
    late_rounds: int
    """A bit for each round in which a resident kernel loads the late inputs."""
    late_ahead: int
    """By how many packs a resident kernel loads the late inputs ahead of their use."""
    source: Names
    """x or a residual's total, if the kernel loads the array that the formulas read."""
    fields: Names
    """The scratch array of the slices' fields, if the kernel has it."""
    single: Names
    stored: Names
    """The outputs with a value for each element, but for a residual's total."""
    summed: Names
    """The gradients that are sums, or the partial sums that stand in for them."""

    # This kernel's part in the recipe
    settled: int = 0
    """The rounds that it settles, or whose fields it is given."""
    reports: bool
    """Whether it stores their outputs with a value for each slice."""
    stores: bool
    """Whether the last pass has an output. A call may want the statistics alone."""
    pooled_terms: int = 1
    """How many totals of columns go through shared memory at once."""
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
    backward: bool
    fixed_first: bool
    """Whether the fixed inputs are loaded before the rounds."""
    drops_first: bool
    """Whether the source, or the first round, draws random numbers."""
    recomputes: bool = False
    """Whether a pass holds no value for the next, other than those that are kept."""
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
    given: bool = False
    """Whether no round reads x, so that the last pass settles them itself."""
    catches_up: bool = False
    """Whether it also does the first round, for the slices that cannot be restored."""
    merges_wide: bool = False
    """Whether slices are merged and settled in float64."""

    def printed(self) -> str:
        macros = vars(self) | {"tile_rows": TILE_ROWS, "tile_blocks": TILE_BLOCKS}
        return "\n".join(_define(name.upper(), value) for name, value in macros.items())


def _define(name: str, value: int | str | Names) -> str:
    if isinstance(value, int | str):
        return f"#define {name} {value if isinstance(value, str) else int(value)}"
    return f"#define {name}(DO) " + " ".join(f"DO({each})" for each in value)
