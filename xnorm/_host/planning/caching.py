"""What a kernel prefetches, and when it does so or its stores bypass the caches."""

import math
from collections.abc import Sequence

from xnorm._core import roles
from xnorm._core.geometry import Dim
from xnorm._host.kernel.lines import ALIGNED_BYTES, CACHE_LINE, Access
from xnorm._host.kernel.variant import CachePolicy, Family
from xnorm._host.planning.cuts import Partition, Tiling
from xnorm._host.planning.tiling import COLUMN_TILE_BYTES

PREFETCH_BYTES = 2 << 20
"""A smaller x is likely in the cores' own caches, where to prefetch its rows only costs time."""
LINES_AHEAD = 4
BYTES_AHEAD = 16 << 10
"""Within a long row. To fetch all of the next would push this one out of the cache."""

REREAD = 512
"""So many rows pay for a copy of what they all read."""

BYPASS_BYTES = 8 << 20
"""From here up, an output would push its inputs out of the cache."""
RUN = 3
"""So many calls in a row try each way, as a call pays for what its forerunner left."""
REST = 64
"""Calls between two challenges, once each way has had its first."""
MARGIN = 0.97
"""Another way must take less than this share of the chosen one's time."""


def distances(tiling: Tiling, partition: Partition) -> dict[str, int]:
    """How many bytes ahead each array is prefetched."""
    slices, inner = tiling.slices, partition.inner.dim
    within = (slices.parts > 1 and not tiling.slices_lead) or not tiling.batches
    next_tile = _steps(slices.dim, slices.most) if within else _steps(tiling.batches[-1], 1)
    if tiling.varies(slices.dim) and (
        shared := [d for d in tiling.batches if not tiling.varies(d)]
    ):
        next_tile = _steps(shared[-1], 1)  # A task's tiles are those that share their sums.
    fits = slices.most * tiling.slice_bytes <= COLUMN_TILE_BYTES
    if tiling.variant.family is not Family.ROWS:
        if fits and slices.parts > 1:
            return next_tile
        line_bytes = slices.most * tiling.columns.size * tiling.itemsize
        return _steps(inner, max(LINES_AHEAD, BYTES_AHEAD // line_bytes))
    line_bytes = inner.size * tiling.itemsize
    if line_bytes > BYTES_AHEAD:
        return dict.fromkeys(inner.strides, BYTES_AHEAD)
    if fits:
        return next_tile
    return _steps(partition.outer.dim, min(LINES_AHEAD, BYTES_AHEAD // line_bytes))


def _steps(dim: Dim, count: int) -> dict[str, int]:
    return {name: stride * count for name, stride in dim.strides.items()}


def realigned(tiling: Tiling, policy: CachePolicy) -> list[tuple[str, int, str | None]]:
    """Return the inputs that every row reads whole, such as a weight, if they are worth a copy.

    A vector that straddles two cache lines takes two loads. Each comes with its bytes, and with
    `out` if the row's vectors start where that array's cache lines do.
    """
    recipe, family, arrays, *_ = tiling.variant
    *others, (line, _) = tiling.cuts + tiling.partitions["all"].cuts
    rows = tiling.x_bytes // (line.size * tiling.itemsize)
    if family is not Family.ROWS or recipe.by_rows or rows < REREAD:
        return []
    of_out = sum(a.dtype.itemsize for a in arrays if a.name == "out" and a.access is Access.DENSE)
    is_long = line.size * of_out >= ALIGNED_BYTES and not recipe.summed
    like = "out" if is_long or policy is CachePolicy.BYPASSING else None
    return [
        (name, size, like)
        for name, dtype, access in arrays
        if access is Access.DENSE and name in roles.inputs([name]) and name not in recipe.integers
        if not any(cut.dim.strides[name] for cut in others)
        if (size := line.size * dtype.itemsize) % CACHE_LINE == 0 and size <= BYTES_AHEAD
        if not like or dtype.itemsize == of_out
    ]


def candidates(tiling: Tiling) -> tuple[CachePolicy, ...]:
    """The ways worth trying. The first serves until the others have been timed."""
    recipe, family, arrays, *_ = tiling.variant
    itemsize = sum(a.dtype.itemsize for a in arrays if a.name == "out")
    bypassing = tiling.x_bytes // tiling.itemsize * itemsize >= BYPASS_BYTES
    bypassing &= {*recipe.stored}.isdisjoint(dict(tiling.variant.transposed))
    if tiling.x_bytes < PREFETCH_BYTES and not bypassing:
        return (CachePolicy.PLAIN if family is Family.ROWS else CachePolicy.PREFETCHING,)
    late = [CachePolicy.LATE] * bool(recipe.stored)
    return (CachePolicy.PREFETCHING, *[CachePolicy.BYPASSING] * bypassing, CachePolicy.PLAIN, *late)


class Trial:
    """Chooses a repeated call's cache policy, by timing it each way. The bits are the same.

    Nothing else tells. The CPU, the dtype, the caches' share of the arrays and whether the output's
    pages are new each turn a gain of a third into a loss as large. The other ways take turns to
    challenge the chosen one, whose calls come just before, as the machine's speed drifts.
    """

    __slots__ = ("_challenges", "_left", "_quickest", "_ways")

    def __init__(self, ways: Sequence[CachePolicy]) -> None:
        self._ways, self._quickest = tuple(ways), dict[CachePolicy, float]()
        self._challenges, self._left = 0, 2 * RUN

    def policy(self) -> CachePolicy:
        return self._ways[self._left <= RUN]

    def record(self, policy: CachePolicy, seconds: float) -> None:
        quickest = self._quickest
        if self._left <= 2 * RUN:
            quickest[policy] = min(quickest.get(policy, seconds), seconds)
        self._left -= 1
        if self._left > 0:
            return
        chosen, other, *waiting = self._ways
        if quickest.get(other, math.inf) < MARGIN * quickest.get(chosen, 0.0):
            chosen, other = other, chosen
        self._ways, self._quickest = (chosen, *waiting, other), {}
        self._challenges += 1
        # The first way gets a second chance at once, as a process's first calls are slow.
        self._left = RUN + (RUN if self._challenges < len(self._ways) else REST)
