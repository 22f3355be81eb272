"""What is fixed when a kernel is compiled."""

from enum import Enum, IntEnum, IntFlag, auto
from typing import Any, NamedTuple

import numpy as np

from xnorm._graph.recipe import Recipe
from xnorm._host.kernel.lines import Access
from xnorm._math.formulas import Norm

PARAMETERS = ("weight", "bias")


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


class Stage(IntFlag):
    """The work on a tile, in order. A launch does them all, or one for every tile."""

    ADD = auto()
    MEASURE = auto()
    MERGE_MOMENTS = auto()
    PROJECT = auto()
    MERGE_PROJECTIONS = auto()
    APPLY = auto()
    MERGE_GRADIENTS = auto()
    """Always a launch of its own, and only where several tasks have shared a segment."""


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
    keeps_upstream: bool = False
    """Whether dy, once carried back through `post`, waits in the scratch for the last pass."""

    @property
    def arithmetic(self) -> np.dtype[Any]:
        return np.dtype(self.recipe.arithmetic)

    @property
    def by_slice(self) -> list[str]:
        return [name for name, _, access in self.arrays if access is Access.BY_SLICE]

    @property
    def slice_parameters(self) -> list[str]:
        """Those that are constant within a slice, as BatchNorm's are. They become its fields."""
        return [name for name in PARAMETERS if name in self.by_slice]

    @property
    def stages(self) -> Stage:
        """Those that every tile goes through."""
        recipe = self.recipe
        stages = Stage(0) if recipe.norm is Norm.NONE else Stage.MERGE_MOMENTS
        if recipe.stored or recipe.summed:
            stages |= Stage.APPLY
        if recipe.source == "total":
            stages |= Stage.ADD
        if recipe.measures:
            stages |= Stage.MEASURE
        if recipe.projection_sums:
            stages |= Stage.PROJECT
        if recipe.projects:
            stages |= Stage.MERGE_PROJECTIONS
        return stages
