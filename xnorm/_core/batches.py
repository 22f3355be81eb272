"""Calls that differ only in their batch, and so can share a blueprint.

The batch is x's leading axes, as far as they are kept and make one loop: all other arrays either
follow them evenly, or do not vary along them. A blueprint is made for a stand-in batch of two.
"""

import functools
import math
from collections.abc import Sequence

from xnorm._core import geometry, overlap
from xnorm._core.blueprint import Blueprint
from xnorm._core.call import Shape
from xnorm._core.call_blueprint import CallBlueprint
from xnorm._core.interfaces import Layout
from xnorm._core.request import Request
from xnorm._core.roles import Span

STAND_IN = 2


def split(
    request: Request, layouts: Sequence[Layout | None]
) -> tuple[Shape, tuple[Layout | None, ...]] | None:
    """The longest batch, and the layouts with the stand-in for it. The call may be invalid."""
    assert layouts[0] is not None
    # Each has sizes or ranks that depend on more than the batch's count.
    if request.scale_layout or request.within or "count" in request.further:
        return None
    shape = layouts[0].shape
    by_slice = len(shape) if request.function.slices == "axes" else 2
    if request.function.reduces_to is not None and not request.keepdims:
        by_slice -= len(request.axis) if isinstance(request.axis, tuple) else 1
    spans = map(request.function.span, request.slots())
    ranks = [by_slice if span is Span.SLICES else len(shape) for span in spans]
    for rank in range(_kept_axes(request, len(shape)), 0, -1):
        batch = shape[:rank]
        if math.prod(batch) < STAND_IN:
            return None
        found = [
            one and _with_stand_in(one, n, batch) for one, n in zip(layouts, ranks, strict=True)
        ]
        if False not in found:
            return batch, tuple(found)  # type: ignore[arg-type]
    return None


def is_outermost(blueprint: CallBlueprint, rank: int) -> bool:
    """Whether the batch lies outside all else in memory, so that its size decides nothing more."""
    for name in ("x", *blueprint.written):
        shape, strides, dtype, *_ = blueprint.layouts[name]
        if follows_batch(blueprint, name, rank):
            start, stop = overlap.extent(shape[rank:], strides[rank:], dtype.itemsize)
            long_axes = (axis for axis in geometry.memory_order(shape, strides) if shape[axis] > 1)
            if abs(strides[rank - 1]) < stop - start or next(long_axes) != rank - 1:
                return False
    return blueprint.serves_any_batch


def follows_batch(blueprint: Blueprint, name: str, rank: int) -> bool:
    assert isinstance(blueprint, CallBlueprint)
    return blueprint.call.aligned[name][rank - 1] > 1


@functools.lru_cache(maxsize=64)
def resized(layout: Layout, batch: Shape) -> Layout:
    """The layout that follows this batch, in place of the stand-in."""
    shape, strides, *rest = layout
    rank = len(batch)
    steps = [strides[rank - 1]]
    for size in batch[:0:-1]:
        steps.append(steps[-1] * size)
    return Layout(batch + shape[rank:], (*reversed(steps), *strides[rank:]), *rest)  # type: ignore[arg-type]


def _kept_axes(request: Request, ndim: int) -> int:
    """How many of x's leading axes no slice spans."""
    if request.function.slices != "axes":
        return 0 if request.function.slices == "channels" else min(ndim, 1)
    if request.axis is None:
        return 0
    axes = request.axis if isinstance(request.axis, tuple) else (request.axis,)
    return min([axis % ndim for axis in axes if type(axis) is int], default=0) if ndim else 0


@functools.lru_cache(maxsize=64)  # Arrays of one call often lie alike.
def _with_stand_in(layout: Layout, full_rank: int, batch: Shape) -> Layout | bool:
    """False if the array neither follows the batch evenly nor ignores it."""
    shape, strides, rank = layout.shape, layout.strides, len(batch)
    leading = shape[: max(0, len(shape) - full_rank + rank)]
    if math.prod(leading) == 1:
        return layout
    if leading != batch:
        return False
    step, count = 0, 1
    for axis in reversed(range(rank)):
        if count == 1:
            step = strides[axis]
        elif shape[axis] > 1 and strides[axis] != step * count:
            return False
        count *= shape[axis]
    stand_in = (1,) * (rank - 1) + (STAND_IN,)
    return Layout(stand_in + shape[rank:], (step,) * rank + strides[rank:], *layout[2:])
