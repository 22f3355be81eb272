"""Launch settings, chosen for an H100 from its limits and the kernels' machine code.

They, and never the batch size, decide the order of a slice's sums. So a change here changes the
last bits of results. Plans read `SETTINGS` as they are made: whoever replaces it must forget them.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """How much a kernel's threads take on, and how many of them there are."""

    packs: int
    """The loads of each array that a lane has in flight."""
    max_threads: int
    min_blocks: int = 1
    """Registers are limited so that a multiprocessor runs this many blocks of `max_threads`."""
    extra_arrays: int = 2
    """Besides those that it must hold, how many arrays a lane may load ahead of their use."""
    eager: bool = False
    """Whether those may be arrays that all units share, such as a weight."""
    late_registers: int = 0
    """For loading the other arrays some packs ahead in a resident kernel's last pass."""


class Block(NamedTuple):
    """A block of `teams` teams. A team has up to `lanes` lanes in each block of its cluster."""

    lanes: int
    teams: int = 1
    cluster: int = 1


@dataclass(frozen=True, kw_only=True)
class Resident(Bounds):
    """A kernel that holds a whole slice in a team's registers."""

    blocks: tuple[Block, ...]
    registers: int = 32
    """For a lane's share of the slice. It has half as many packs for as long as they take more."""
    least_packs: int = 1
    sum_registers: int = 64
    """For a persistent lane's sums. Those of its further packs lie in shared memory."""
    packed: bool = False
    """Whether the forward pass holds x in its own dtype. The backward pass always does."""
    prefetches: bool = True
    """Whether a block asks the L2 cache for the slices that come after its own."""


@dataclass(frozen=True, kw_only=True)
class Sweeping(Bounds):
    """A kernel whose blocks sweep a piece each."""

    steps: int
    """The packs of a lane in one piece, at most."""
    eager: bool = True


_TINY = (Block(1, 128), Block(2, 64), Block(4, 32))
_NARROW = (Block(4, 32), Block(8, 16), Block(16, 8), Block(32, 4), Block(64, 2), Block(128))
_COLUMNS = (*_TINY, Block(8, 16), Block(16, 8), Block(32, 8), Block(64, 4), Block(128, 2))

_TINY_BACKWARD = Resident(packs=2, max_threads=256, min_blocks=2, registers=64, blocks=_TINY)
_LONG_BACKWARD = tuple(
    Resident(
        packs=8,
        max_threads=blocks[0].lanes,
        min_blocks=512 // blocks[0].lanes,
        extra_arrays=0,
        late_registers=4,
        registers=64,
        sum_registers=16,
        blocks=blocks,
    )
    for blocks in (
        (Block(256), Block(256, cluster=2), Block(256, cluster=4), Block(256, cluster=8)),
        (Block(512, cluster=8),),
    )
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    # A slice takes the first block that holds it and that the device can run, or else is split.
    # fmt: off
    rows: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, min_blocks=2, prefetches=False,
                 blocks=(*_TINY[:2], *_NARROW, Block(256))),
        Resident(packs=4, max_threads=1024, extra_arrays=0, blocks=(Block(1024),)),
        Resident(packs=8, max_threads=1024, extra_arrays=0, blocks=(Block(1024),)),
        # Two blocks to a multiprocessor, so that one loads while the other sums.
        Resident(packs=8, max_threads=512, min_blocks=2, extra_arrays=0, packed=True,
                 late_registers=8,
                 blocks=(Block(512, cluster=2), Block(512, cluster=4), Block(512, cluster=8))),
        Resident(packs=8, max_threads=1024, extra_arrays=0, blocks=(Block(1024, cluster=8),)),
    )
    # Each lane repeats a slice's divisions and shuffles, which are dear in float64.
    rows_in_float64: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, min_blocks=2, prefetches=False, blocks=_TINY),
        Resident(packs=16, max_threads=256, min_blocks=2, registers=64, packed=True,
                 prefetches=False, blocks=(*_NARROW, Block(256))),
    )
    rows_backward: tuple[Resident, ...] = (
        _TINY_BACKWARD,
        Resident(packs=8, max_threads=256, extra_arrays=1, registers=64,
                 blocks=(*_NARROW, Block(256))),
        *_LONG_BACKWARD,
    )
    rows_backward_16_bit: tuple[Resident, ...] = (
        _TINY_BACKWARD,
        Resident(packs=4, max_threads=128, min_blocks=3, extra_arrays=1, registers=48,
                 blocks=_NARROW),
        Resident(packs=4, max_threads=256, min_blocks=2, extra_arrays=1, least_packs=4,
                 sum_registers=32, blocks=(Block(256),)),
        Resident(packs=4, max_threads=256, extra_arrays=1, registers=96, blocks=(Block(256),)),
        *_LONG_BACKWARD,
    )
    # A graph's lane repeats more of a slice's work than a norm's, so it takes more elements. Longer
    # slices go on to the later `rows`, unless they hold several arrays or sum an output.
    rows_of_graphs: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, extra_arrays=1, registers=96, prefetches=False,
                 blocks=(*_TINY[:2], *_NARROW[:4])),
        Resident(packs=8, max_threads=256, extra_arrays=1, registers=64, least_packs=8,
                 blocks=(*_NARROW[3:], Block(256))),
        Resident(packs=4, max_threads=256, extra_arrays=1, registers=96,
                 blocks=(*_NARROW[4:], Block(256))),
    )
    long_rows_of_graphs: tuple[Resident, ...] = (
        Resident(packs=8, max_threads=256, extra_arrays=0, registers=128, blocks=(Block(256),)),
        Resident(packs=8, max_threads=512, extra_arrays=0, registers=64, sum_registers=16,
                 blocks=(Block(512),)),
        *_LONG_BACKWARD,
    )
    columns: tuple[Resident, ...] = (
        Resident(packs=8, max_threads=256, registers=64, prefetches=False, blocks=_COLUMNS),
    )
    columns_backward: tuple[Resident, ...] = (
        Resident(packs=4, max_threads=256, extra_arrays=1, registers=96, blocks=_COLUMNS),
    )
    # fmt: on
    split_rows: Sweeping = Sweeping(packs=4, max_threads=256, min_blocks=2, steps=8)
    split_rows_in_float64: Sweeping = Sweeping(packs=4, max_threads=256, min_blocks=2, steps=32)
    split_columns: Sweeping = Sweeping(packs=4, max_threads=256, min_blocks=2, steps=32)
    groups: Sweeping = Sweeping(packs=4, max_threads=256, steps=64)
    merge_slices: Bounds = Bounds(packs=1, max_threads=256)
    merge_gradients: Bounds = Bounds(packs=8, max_threads=512)

    lone_arrays: tuple[int, int, int] = (4, 1, 0)
    """A forward block with a multiprocessor to itself has registers to spare, and only waits for
    memory. With up to 256, 512 and 1024 threads, it loads so many more arrays before its sum."""

    least_steps: int = 4
    most_steps: int = 96
    """Of a persistent block. A longer float32 running sum would break the accuracy bound."""
    row_lanes: int = 4
    """The fewest lanes that share a row of as many packs: 64 bytes, or two sectors."""
    column_teams: int = 16
    """The packs side by side in a block of split columns, where there is room."""
    column_pack: int = 4
    """The units in a pack of split columns, where a lane keeps a slice and sums for each."""
    small_image: int = 4096
    """Up to this many pixels, a channels-last tile is half as wide, so that there are more."""
    long_run: int = 256
    """From this many elements on, a summary of their own costs little beside them."""
    long_line: int = 2048
    """From this many elements on, the innermost loop alone gives a block's lanes enough to do."""
    least_segment: int = 64
    """The fewest elements of a slice that get lanes of their own for sharing a parameter."""
    wide_group_bytes: int = 256
    """Channels-last groups of this width are read as rows, which they fill whole cache lines of."""
    group_merges: int = 16
    """The summaries of a long group's pieces that a lane joins in one launch."""
    warp_summaries: int = 2048
    """A warp merges a slice of up to this many summaries, in the arithmetic dtype."""
    block_summaries: int = 5120
    """A block merges its own slices if they have no more summaries. Beyond, a launch is cheaper."""


SETTINGS = Settings()
