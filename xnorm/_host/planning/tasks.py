"""How a launch's work falls into tasks, and how many threads it is worth."""

from typing import NamedTuple

from xnorm._host.planning.cuts import Cut, Tiling
from xnorm._host.planning.tiling import ENOUGH_TASKS, MOST_ACCUMULATORS

TASK_BYTES = 64 << 10
THREAD_BYTES = 128 << 10
"""The least of x that is worth waking a thread for."""
SCRATCH_BYTES = 8 << 20
"""What the threads' scratch may take, beyond a fiftieth of x."""

BLOCK_TERMS = 64
"""The fewest terms that a block adds to each accumulator. It keeps partial sums small."""
MOST_BLOCKS = 256
PARTIAL_BYTES = 4 << 20
"""What the blocks' partial sums may take, beyond a sixteenth of x."""


class Tasks(NamedTuple):
    """An iteration is a tile, or one piece of it. A task is a block of one segment's iterations."""

    segments: int
    """Sets of iterations that meet the same accumulators."""
    iterations: int
    """In each segment."""
    blocks: int
    """In each segment."""


def worth(threads: int, x_bytes: int, scratch_bytes: int = 1) -> int:
    """How many of these threads to use, if each needs this much scratch."""
    affordable = (SCRATCH_BYTES + x_bytes // 50) // max(scratch_bytes, 1)
    return max(1, min(threads, x_bytes // THREAD_BYTES, affordable))


def tasks(tiling: Tiling, cuts: list[Cut], x_bytes: int, sums: bool) -> Tasks:
    """Over the parts of these cuts. The threads have no say, so the sums' order holds."""
    segments = iterations = 1
    for cut in cuts:
        if sums and tiling.varies(cut.dim):
            segments *= cut.parts
        else:
            iterations *= cut.parts
    blocks = min(iterations, x_bytes // (segments * TASK_BYTES))
    if sums and blocks > 1:
        gradients = len(tiling.variant.recipe.summed)
        fewest_terms = BLOCK_TERMS * max(2, gradients)
        # A small batch leaves most of a tile's accumulators unused, but they take their room.
        accumulators = segments * tiling.accumulators(by_piece=len(cuts) > len(tiling.cuts)).number
        affordable = (PARTIAL_BYTES + x_bytes // 16) // (8 * gradients * accumulators)
        blocks = min(blocks, tiling.terms // fewest_terms, MOST_BLOCKS // segments, affordable)
    # The kernel multiplies a block's number by the iterations, which must stay within 64 bits.
    return Tasks(segments, iterations, max(1, min(blocks, 1 << 16)))


def splits(tiling: Tiling, x_bytes: int, threads: int) -> bool:
    """Whether each stage gets a launch, in which every piece is work of its own.

    Otherwise a thread takes a tile through all stages while it is in the cache. This is for
    slices of several pieces.
    """
    if not tiling.variant.recipe.summed:
        threads = worth(threads, x_bytes)
        return threads > 1 and tiling.tiles < 4 * threads
    segments, _, blocks = tasks(tiling, tiling.cuts, x_bytes, sums=True)
    few = segments * blocks < ENOUGH_TASKS and x_bytes >= 2 * THREAD_BYTES
    return few or tiling.accumulators(by_piece=False).number > MOST_ACCUMULATORS
