"""Elementwise problems whose short rows would be one loop, but for the operands along them.

Those operands are repeated in scratch memory, so that many rows make one line of whole vectors.
Summed gradients go the other way: they are summed along such lines, and then folded to a row.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xnorm._core import passes
from xnorm._core.call import Scalars
from xnorm._core.geometry import Argument, Dim, Problem, continues
from xnorm._core.interfaces import Program, Stream
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.recipe import Recipe
from xnorm._host import launch

LONGEST_ROW = 128
LINE = 512
"""The fewest elements in a line."""
FEWEST_LINES = 64
"""That pay for the launches before and after them."""


class _Place(NamedTuple):
    """Where an array of a part lies."""

    slot: int
    dtype: np.dtype[Any]
    strides: tuple[int, int]
    offset: int = 0


def prepare(problem: Problem, /) -> Callable[[int], Program]:
    plain = launch.prepare(problem)
    if not _can_join(problem):
        return plain
    joined = _Joined(problem)
    return lambda size: (joined.program if size >= FEWEST_LINES * joined.rows else plain)(size)


def _can_join(problem: Problem) -> bool:
    recipe = problem.recipe
    if recipe.rounds or recipe.by_rows or recipe.integers or len(problem.dims) != 2:
        return False
    outer, (width, _, strides) = problem.dims
    varying = [name for name in problem.arguments if outer.strides[name]]
    evenly = continues(outer, width, strides, varying) and {*varying}.isdisjoint(recipe.summed)
    return width <= LONGEST_ROW and evenly


class _Joined:
    def __init__(self, problem: Problem) -> None:
        self.problem, recipe, (outer, inner) = problem, problem.recipe, problem.dims
        self.width, self.rows = inner.size, 32 * -(-LINE // (32 * inner.size))
        """So many rows make a line, which is then whole vectors of 32."""
        self.own = {
            name: _Place(slot, dtype, (outer.strides[name], inner.strides[name]))
            for name, (slot, dtype, _) in problem.arguments.items()
        }
        repeated = [n for n, one in self.own.items() if one.strides[1] and not one.strides[0]]
        real = np.dtype(recipe.arithmetic)
        row_bytes = self.width * real.itemsize
        # Each has a line, and a row for the sums of the rows that are left over.
        stride = (self.rows + 1) * row_bytes
        self.scratch = {
            name: _Place(-1, real, (row_bytes, real.itemsize), i * stride)
            for i, name in enumerate(dict.fromkeys([*repeated, *recipe.summed]))
        }
        self.scratch_bytes = len(self.scratch) * stride
        self._prepared = functools.cache(self._prepare)

    def program(self, size: int) -> Program:
        recipe, own, scratch = self.problem.recipe, self.own, self.scratch
        rows, width = self.rows, self.width
        lines, left_over = divmod(size, rows)
        copying = NormRecipe(recipe.arithmetic, frozenset({"x", "out"}), recipe.scalars)
        parts = [
            self._part(copying, rows, width, {"x": own[name], "out": place})
            for name, place in scratch.items()
            if name not in recipe.summed
        ]

        main = dataclasses.replace(recipe, accumulated=())
        along = {n: a._replace(strides=(a.strides[0] * rows, a.strides[1])) for n, a in own.items()}
        along |= {n: a._replace(strides=(0, a.strides[1])) for n, a in scratch.items()}
        parts.append(self._part(main, lines, rows * width, along))
        if left_over:
            rest = {n: a._replace(offset=lines * rows * a.strides[0]) for n, a in own.items()}
            for name in recipe.summed:
                last_row = scratch[name].offset + rows * scratch[name].strides[0]
                rest[name] = along[name]._replace(offset=last_row)
            parts.append(self._part(main, left_over, width, rest))

        for name in recipe.summed:
            places = {"x": scratch[name], "dy": scratch[name], "dbias": own[name]}
            folding = passes.folding(recipe, name)
            parts.append(self._part(folding, rows + bool(left_over), width, places))

        def run(addresses: Sequence[int], scalars: Scalars, stream: Stream) -> None:
            for part, starts in parts:
                part([addresses[slot] + offset for slot, offset in starts], scalars, stream)

        return Program(run, self.scratch_bytes)

    def _part(
        self, recipe: Recipe, size: int, width: int, places: Mapping[str, _Place]
    ) -> tuple[launch.Runner, list[tuple[int, int]]]:
        layouts = tuple((name, one.dtype, one.strides) for name, one in places.items())
        starts = [(one.slot, one.offset) for one in places.values()]
        return self._prepared(recipe, width, layouts)(size).run, starts

    def _prepare(self, recipe: Recipe, width: int, layouts: Any) -> Callable[[int], Program]:
        arguments = {name: Argument(i, dtype, 1) for i, (name, dtype, _) in enumerate(layouts)}
        outer, inner = ({name: strides[axis] for name, _, strides in layouts} for axis in (0, 1))
        dims = Dim(2, False, outer), Dim(width, True, inner)
        return launch.prepare(
            dataclasses.replace(self.problem, recipe=recipe, arguments=arguments, dims=dims)
        )
