"""A kernel whose slices lie in pieces, on several chunks or ranks.

Each of its rounds is a stage: every piece gives a summary, and those of a slice's pieces are
merged. Later stages read the merged ones. A summary travels as a float64 array, with its fields
along a first axis.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np

from xnorm._core.call import Array, Shape
from xnorm._generic.math import ArrayMath
from xnorm._math.reductions import Reduction

Arrays: TypeAlias = Mapping[str, Array]
Pieces = TypeVar("Pieces")
"""An array's pieces, as a driver knows them: a layer of tasks, or this rank's tensor."""


class Merging(NamedTuple):
    """How the summaries of a slice's pieces become one."""

    reduction: Reduction
    arithmetic: str

    @property
    def is_sum(self) -> bool:
        return not self.reduction.trial and "max" not in self.reduction.totals

    @np.errstate(all="ignore")
    def __call__(self, *summaries: Array) -> Array:
        """Return the summary of the pieces together. Any of them may be empty."""
        if len(summaries) == 1:
            return summaries[0]
        xp, pieces = compat.array_namespace(*summaries), stacked(summaries)
        m = ArrayMath(xp, "float64", compat.device(pieces), self.arithmetic)
        while half := len(pieces) // 2:
            fields = xp.moveaxis(pieces, 1, 0)
            both = self.reduction.merged(m, [*fields[:, :half]], [*fields[:, half : 2 * half]])
            pieces = xp.concat([xp.stack(both, axis=1), pieces[2 * half :]])
        return pieces[0]


class Stage(NamedTuple):
    name: str
    run: Callable[..., Arrays]
    """Takes a piece's arrays, its shape and the earlier stages' merged summaries."""
    reads: Collection[str]
    """The only arrays that the stage is given. Others would wait in memory for a merge."""
    gives: Collection[str]
    merging: Merging | None = None
    """If it is a round, which also gives the piece's `summary`."""


def in_turn(
    stages: Sequence[Stage],
    arrays: Mapping[str, Pieces],
    on_pieces: Callable[[Stage, dict[str, Pieces], list[Pieces]], Mapping[str, Pieces]],
    merged: Callable[[Merging, Pieces], Pieces],
    summaries: list[Pieces],
) -> dict[str, Pieces]:
    """Return the outputs. Merged summaries join `summaries`. Those in it spare their stages."""
    outputs: dict[str, Pieces] = {}
    for stage in stages[len(summaries) :]:
        found = on_pieces(stage, {n: a for n, a in arrays.items() if n in stage.reads}, summaries)
        if stage.merging:
            summaries.append(merged(stage.merging, found["summary"]))
        outputs |= {name: found[name] for name in stage.gives}
        if "total" in stage.gives:  # The later stages normalize the sum with the residual.
            arrays = {**arrays, "x": found["total"]}
    return outputs


def on_rank(
    stages: Sequence[Stage],
    own: Arrays,
    shape: Shape,
    merged: Callable[[Merging, Array], Array],
    kept: list[Array],
) -> Arrays:
    """Return this rank's outputs. `kept` takes the moments from a forward call to its backward."""
    summaries = kept[:]
    found = in_turn(
        stages, own, lambda stage, a, known: stage.run(a, shape, *known), merged, summaries
    )
    kept[:] = summaries[:1]
    return found


def stacked(fields: Sequence[Array]) -> Array:
    return compat.array_namespace(*fields).stack(fields)
