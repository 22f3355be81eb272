"""Launch settings. They were chosen for an H100 from its limits and the kernels' machine code.

They, and never the device or the batch size, decide the order of each sum. So a change here
changes the last bits of results. Plans read the table when they are made: a sweep that replaces
`TABLE` must also clear the plan cache.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Variant:
    """What a kernel is compiled for."""

    packs: int
    """The loads of each array that a lane has in flight."""
    max_threads: int
    min_blocks: int = 1
    """Registers are limited so that a multiprocessor runs this many blocks of `max_threads`."""
    extra_arrays: int = 2
    """Besides x, the residual and dy, how many arrays may be loaded ahead of their use."""


@dataclass(frozen=True, kw_only=True)
class Resident(Variant):
    """A kernel that holds a whole slice in a team's registers."""

    threads: int = 128
    """The size of a block, if one team is smaller."""
    values: int = 32
    """A lane holds fewer packs where they would have more values. A float64 counts twice."""
    max_lanes: int = 1024
    prefetches: bool = False
    """Whether a block asks the L2 cache for the slices that come after its own."""


@dataclass(frozen=True, kw_only=True)
class Streaming(Variant):
    """A kernel whose blocks loop over a piece each."""

    steps: int
    """The packs of a lane in one piece, at most."""


@dataclass(frozen=True, kw_only=True)
class Table:
    # Of each tuple, a slice takes the first that it fits. One that fits none is split.
    rows: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, min_blocks=2),
        Resident(packs=4, max_threads=1024, extra_arrays=0, prefetches=True),
        Resident(packs=8, max_threads=1024, extra_arrays=0, prefetches=True),
    )
    rows_backward: tuple[Resident, ...] = (
        Resident(packs=2, max_threads=256, min_blocks=2, max_lanes=4, prefetches=True),
        Resident(packs=8, max_threads=256, extra_arrays=1, prefetches=True),
    )
    columns: tuple[Resident, ...] = (Resident(packs=8, max_threads=256, values=64),)
    columns_backward: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, extra_arrays=1, prefetches=True),
    )
    split_rows: Streaming = Streaming(packs=4, max_threads=256, min_blocks=2, steps=8)
    split_columns: Streaming = Streaming(packs=4, max_threads=256, steps=32)
    merge_slices: Variant = Variant(packs=1, max_threads=256)
    merge_gradients: Variant = Variant(packs=8, max_threads=512)

    multiprocessors: int = 132
    """How many a persistent kernel is to fill."""
    least_steps: int = 4
    most_steps: int = 96
    """Of a persistent block. A longer float32 running sum would break the accuracy bound."""
    row_lanes: int = 4
    """The fewest lanes that share a row of as many packs: 64 bytes, or two sectors."""
    column_teams: int = 16
    """The packs side by side in a block of columns, where there is room."""
    long_run: int = 256
    """From this many elements on, a table entry of their own costs little beside them."""
    wide_group_bytes: int = 256
    """Channels-last groups of this width are read as rows, which they fill whole cache lines of."""


TABLE = Table()
