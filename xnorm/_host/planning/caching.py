"""What a kernel prefetches, and when it does so or its stores bypass the caches."""

from collections.abc import Sequence

from xnorm._core.geometry import Dim
from xnorm._host.kernel.variant import CachePolicy, Family
from xnorm._host.planning.tiling import COLUMN_TILE_BYTES, Partition, Tiling

PREFETCH_BYTES = 2 << 20
"""A smaller x is likely in the cores' own caches, where to prefetch its rows only costs time."""
LINES_AHEAD = 4
BYTES_AHEAD = 16 << 10
"""Within a long row. To fetch all of the next would push this one out of the cache."""

BYPASS_BYTES = 8 << 20
"""From here up, an output would push its inputs out of the cache."""
RUN = 3
"""So many calls in a row try each way, as a call pays for what its forerunner left."""
ROUND = 256
"""Calls from one trial to the next."""
MARGIN = 0.97
"""Another way must take less than this share of the first one's time."""


def distances(tiling: Tiling, partition: Partition) -> dict[str, int]:
    """How many bytes ahead each array is prefetched."""
    slices, inner = tiling.slices, partition.inner.dim
    within = slices.parts > 1 or not tiling.batches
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


def candidates(tiling: Tiling) -> tuple[CachePolicy, ...]:
    """The ways worth trying. The first serves until the others have been timed."""
    recipe, family, arrays, *_ = tiling.variant
    itemsize = sum(a.dtype.itemsize for a in arrays if a.name == "out")
    bypassing = tiling.x_bytes // tiling.itemsize * itemsize >= BYPASS_BYTES
    if tiling.x_bytes < PREFETCH_BYTES and not bypassing:
        return (CachePolicy.PLAIN if family is Family.ROWS else CachePolicy.PREFETCHING,)
    late = [CachePolicy.LATE] * bool(recipe.stored)
    return (CachePolicy.PREFETCHING, *late, CachePolicy.PLAIN, *[CachePolicy.BYPASSING] * bypassing)


class Trial:
    """Chooses a repeated call's cache policy, by timing it each way. The bits are the same.

    Nothing else tells. The CPU, the dtype, the caches' share of the arrays and whether the output's
    pages are new each turn a gain of a third into a loss as large.
    """

    __slots__ = ("_calls", "_chosen", "_quickest", "_turns")

    def __init__(self, ways: Sequence[CachePolicy]) -> None:
        # The first way is timed again at the end, as a process's first calls are slow.
        self._turns = [way for way in (*ways, ways[0]) for _ in range(RUN)]
        self._calls, self._chosen, self._quickest = 0, ways[0], dict[CachePolicy, float]()

    def policy(self) -> CachePolicy:
        calls = self._calls
        return self._turns[calls] if calls < len(self._turns) else self._chosen

    def record(self, policy: CachePolicy, seconds: float) -> None:
        if self._calls < len(self._turns):
            counted = seconds * (MARGIN if policy is self._turns[0] else 1)
            self._quickest[policy] = min(self._quickest.get(policy, counted), counted)
            self._chosen = min([*self._quickest.items()], key=lambda item: item[1])[0]
        self._calls = (self._calls + 1) % ROUND
        if not self._calls:
            self._quickest = {}
