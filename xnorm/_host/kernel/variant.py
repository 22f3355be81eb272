"""What is fixed when a kernel is compiled."""

from enum import Enum, IntEnum
from typing import Any, NamedTuple

import numpy as np

from xnorm._graph.recipe import Recipe, Round
from xnorm._host.kernel.lines import Access


class Family(Enum):
    """What the vector axis runs along. A tile is up to `capacity` neighbouring slices."""

    ROWS = "rows"
    """Along one slice."""
    COLUMNS = "columns"
    """Across slices."""
    GROUPS = "groups"
    """Across slices, of which each has several adjacent columns."""

    @property
    def capacity(self) -> int:
        return 64 if self is Family.ROWS else 512


class CachePolicy(IntEnum):
    """How a launch treats the caches. Each way adds to the one before."""

    PLAIN = 0
    LATE = 1
    """Only a pass that writes prefetches. It has the more arithmetic to hide that behind."""
    PREFETCHING = 2
    BYPASSING = 3


class Stage:
    """The bits of the work on a tile. A launch does them all, or one for every tile."""

    ADD, APPLY = 1, 2
    MERGE_GRADIENTS = 4
    """Always a launch of its own, and only where several tasks have shared a segment."""

    @staticmethod
    def summarize(round_number: int) -> int:
        return 8 << 2 * round_number

    @staticmethod
    def settle(round_number: int) -> int:
        return 16 << 2 * round_number


class ArrayKind(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    access: Access


class Variant(NamedTuple):
    recipe: Recipe
    family: Family
    arrays: tuple[ArrayKind, ...]
    descending: tuple[str, ...]
    """If lines come in bands, the arrays that differ from one of its lines to the next."""
    kept: tuple[str, ...] = ()
    """The values of `Round.keeps` that wait in the scratch for the later passes."""
    transposed: tuple[tuple[str, str], ...] = ()
    """The arrays that go through buffers, which are dense, and the axis on which each is near."""
    spaced: tuple[tuple[str, int], ...] = ()
    """The strided inputs whose stride is a few elements, and how many."""
    dense_by_slice: tuple[str, ...] | None = None
    """If to settle the slices is most of the work, those of `by_slice` that are dense."""

    @property
    def arithmetic(self) -> np.dtype[Any]:
        return np.dtype(self.recipe.arithmetic)

    @property
    def by_slice(self) -> list[str]:
        return [name for name, _, access in self.arrays if access is Access.BY_SLICE]

    def partition(self, one: Round) -> str:
        """Return the name of the partition whose pieces a round reads."""
        others = self.recipe.arrays.difference(self.recipe.measured_arrays)
        return "measured" if others.isdisjoint(one.reads) else "all"

    @property
    def stages(self) -> dict[int, str | None]:
        """The stages of every tile, in order, with the partition that each loops over."""
        recipe = self.recipe
        stages: dict[int, str | None] = {Stage.ADD: "all"} if recipe.source == "total" else {}
        for number, one in enumerate(recipe.rounds):
            if one.reduction.totals:
                stages[Stage.summarize(number)] = self.partition(one)
            stages[Stage.settle(number)] = None
        return stages | ({Stage.APPLY: "all"} if recipe.stored or recipe.summed else {})
