"""Shapes, strides and axes, reduced to the few loops that a kernel needs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from xnorm._core.call import Shape
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.recipe import Recipe

MOST_ALIGNMENT = 16
"""No kernel is compiled for more. Every library aligns a new array so far."""

LONG_AXIS = 512
"""To merge such an axis with the next would gain nothing, and need a new plan for each batch."""


class Dim(NamedTuple):
    """One loop over the arrays."""

    size: int
    reduced: bool
    strides: Mapping[str, int]
    """In bytes, for each array. 0 where it is broadcast or summed over; negative ones occur."""


class Argument(NamedTuple):
    """One of a problem's arrays."""

    slot: int
    """Its place among the addresses that a program is given. `index` starts at 0, not there."""
    dtype: np.dtype[Any]
    alignment: int
    """A power of two that divides its address, up to `MOST_ALIGNMENT`."""


class View(NamedTuple):
    """An array as one kernel sees it."""

    argument: Argument
    strides: Shape


class Grouping(NamedTuple):
    """Two further loops, by which each slice is one group: one kept, and one through the group.

    Group g has the elements `order[offsets[g]:offsets[g + 1]]`, and may be empty. The offsets rise
    from 0 to the number of elements, and the order has each element once.
    """

    groups: Dim
    """An array moves along this loop or along the next, but not along both."""
    elements: Dim
    """All elements, of whichever group."""
    offsets: Argument
    """Dense int64."""
    order: Argument | None
    """Dense int32 or int64. Without one, the elements lie in order."""


@dataclass(frozen=True)
class Problem:
    """A call as a backend sees it. It is valid and not empty.

    No output overlaps another array, except that `total` may be the very same memory as x or the
    residual, `out` that of any element input, and an output that `Role.updates` an input. Outputs
    have any strides. The summed ones are all summed along the same loops, where their stride is 0.
    """

    name: str
    """The public function's."""
    recipe: Recipe
    arguments: Mapping[str, Argument]
    dims: tuple[Dim, ...]
    """The axes longer than 1, in the memory order of the recipe's source, outermost first.

    Neighbours are merged where every array allows it. Typically (K kept, R reduced):
    rows are K R, columns K R K, channels-first groups K K R R, and channels-last groups K R K R.

    If `Recipe.by_rows`, the last is x's last axis alone, whatever its size and its place in memory.
    Along it, a stride is from one entry of a table to the next, or one scale, or one packed byte.
    """
    device: int | None = None
    """The GPU's number."""
    num_threads: Callable[[], int] | None = None
    """Gives the count of host threads that the arrays' library is set to, if it has one."""
    grouping: Grouping | None = None
    """The groups' loops are not in `dims`. Such a problem sums no output, and is never resized."""

    @property
    def outer_size(self) -> int:
        return self.dims[0].size if self.dims else 1

    def resized(self, outer_size: int) -> "Problem":
        """The same problem for another batch, which only the outermost loop runs through."""
        if outer_size == self.outer_size:
            return self
        dims = (self.dims[0]._replace(size=outer_size), *self.dims[1:])
        return Problem(self.name, self.recipe, self.arguments, dims, self.device, self.num_threads)

    @property
    def slice_length(self) -> int:
        return math.prod(dim.size for dim in self.dims if dim.reduced)

    @property
    def slice_count(self) -> int:
        return math.prod(dim.size for dim in self.dims if not dim.reduced)

    def after_add(self) -> "Problem":
        """What is left once `total` is stored: the plain function, with that as its x."""
        assert isinstance(self.recipe, NormRecipe)
        recipe = replace(self.recipe, before_add=None)
        recipe = replace(recipe, arrays=recipe.arrays - {"residual", "total"})
        arguments = {n: self.arguments["total" if n == "x" else n] for n in sorted(recipe.arrays)}
        dims = [d._replace(strides={**d.strides, "x": d.strides["total"]}) for d in self.dims]
        row = merged([dims.pop()], arguments) if recipe.by_rows else ()
        return replace(self, recipe=recipe, arguments=arguments, dims=merged(dims, arguments) + row)


def memory_order(shape: Shape, strides: Sequence[int]) -> list[int]:
    """The axes, outermost first. One that is broadcast or has one element goes outside."""

    def distance(axis: int) -> float:
        return abs(strides[axis]) if shape[axis] > 1 and strides[axis] else math.inf

    return sorted(range(len(shape)), key=distance, reverse=True)


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int]) -> Shape:
    """The strides of a new array whose axes lie in this order."""
    # An axis of one element may lie anywhere. In C order's place, it surprises no one.
    long_axes = (axis for axis in order if shape[axis] > 1)
    order = [next(long_axes) if size > 1 else axis for axis, size in enumerate(shape)]
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def aligned_strides(shape: Shape, strides: Sequence[int], aligned: Shape) -> Shape:
    """The strides after a reshape that only splits axes, and adds or drops axes of one element."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    result, left, stride = [], 1, 0
    for size in reversed(aligned):
        if size > 1 and left == 1:
            left, stride = axes.pop()
        result.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


def loops(
    shape: Shape, reduced: Sequence[int], strides: Mapping[str, Shape], recipe: Recipe
) -> tuple[Dim, ...]:
    """The `Problem.dims` of arrays with these aligned strides.

    With no reduced axis, the innermost loop serves the kernels as a slice.
    """

    def dim(axis: int) -> Dim:
        return Dim(shape[axis], axis in reduced, {n: each[axis] for n, each in strides.items()})

    axes = [axis for axis in memory_order(shape, strides[recipe.source]) if shape[axis] > 1]
    if recipe.by_rows:
        last = len(shape) - 1
        return (*merged((dim(axis) for axis in axes if axis != last), strides), dim(last))
    if not reduced and axes and shape[axes[-1]] >= LONG_AXIS:
        reduced = axes[-1:]
    found = merged(map(dim, axes), strides)
    return found if reduced or not found else (*found[:-1], found[-1]._replace(reduced=True))


def merged(dims: Iterable[Dim], names: Iterable[str]) -> tuple[Dim, ...]:
    """The fewest loops that walk these arrays as `dims` do."""
    names = tuple(names)
    result: list[Dim] = []
    for size, reduced, strides in dims:
        if result and result[-1].reduced == reduced and continues(result[-1], size, strides, names):
            size *= result.pop().size
        result.append(Dim(size, reduced, {name: strides[name] for name in names}))
    return tuple(result)


def continues(outer: Dim, size: int, strides: Mapping[str, int], names: Iterable[str]) -> bool:
    """Whether a step of `outer` goes on where a loop of this size and these strides ends."""
    return all(outer.strides[name] == size * strides[name] for name in names)
