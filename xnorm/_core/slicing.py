"""How x falls into slices, and how the other arrays lie against it."""

from typing import NoReturn

from xnorm._core.call import Shape, complaint
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span


class Slicing:
    """Sizes may be a tracer's symbols, so none is compared with 1 unless it must be."""

    def __init__(self, request: Request, x_shape: Shape, rotates: bool = False) -> None:
        self.function = function = request.function
        self._strict = request.strict
        self.x_shape = self.shape = x_shape
        self._cut: tuple[int, Shape] | None = None
        """The axis of x that is two in `shape`, and their sizes."""
        least, ndim = 1 if function.slices == "axes" else 2, len(x_shape)
        scales = request.dynamic_scale is not None
        stands_alone = function.is_elementwise and not (scales or rotates)
        if ndim < least and not stands_alone:
            self._refuse("x", f"have {least} or more dimensions", f"shape {x_shape}")
        self.parameter_axes = () if stands_alone else self._axes(request.axis)
        self.parameter_shape = tuple(x_shape[axis] for axis in self.parameter_axes)
        if function.slices == "axes":
            self.reduced = self.parameter_axes
            keeps = request.keepdims
            self.stats_axes = tuple(a for a in range(ndim) if keeps or a not in self.reduced)
        else:
            (channel_axis,) = self.stats_axes = self.parameter_axes
            if function.slices != "channels":
                self._cut_into_groups(channel_axis, request.num_groups)
            self.reduced = tuple(a for a in range(len(self.shape)) if a not in self.stats_axes)
        self.stats_shape = tuple(1 if a in self.reduced else self.shape[a] for a in self.stats_axes)
        if scales and self.reduced != (ndim - 1,):
            self._refuse("axis", "be the last alone, with dynamic_scale", request.axis)
        last_is_cut = self._cut is not None and self._cut[0] == ndim - 1
        if rotates and (last_is_cut or len(self.shape) - 1 not in self.reduced):
            name = "axis" if function.slices == "axes" else "channel_axis"
            self._refuse(name, "let a slice span the last axis, with a rotation", request.axis)

    def align(self, name: str, shape: Shape) -> Shape:
        """The reshape that makes the array of this name broadcast against `self.shape`."""
        span = self.function.span(name)
        if span is Span.ELEMENTS:
            if shape != self.x_shape:
                self._refuse(name, f"have x's shape {self.x_shape}", shape)
            return self.shape
        if span is Span.SLICES:
            if ROLES[name].broadcasts:
                need = f"broadcast to the statistics' shape {self.stats_shape}"
                shape = self._broadcast(name, shape, self.stats_shape, need)
            elif shape != self.stats_shape:
                self._refuse(name, f"have shape {self.stats_shape}", shape)
            return _placed(shape, self.stats_axes, len(self.shape))
        need = f"broadcast to x {self.x_shape}"
        if span is Span.PARAMETER:
            if self.lies_along_axes(shape):
                shape = self._along_axes(name, shape)
            need = f"have shape {self.parameter_shape} or {need}"
        return self._with_cut(self._broadcast(name, shape, self.x_shape, need))

    def align_table(self, name: str, shape: Shape) -> Shape:
        """The same for an array whose last axis is not x's."""
        target = (*self.x_shape[:-1], shape[-1])
        need = f"broadcast to x {self.x_shape} but for its last axis"
        return self._with_cut(self._broadcast(name, shape, target, need))

    def place_of_groups(self, axis: int) -> int:
        """Return the axis of a statistic that holds the groups, if `by` cuts this axis of x."""
        return sum(other < axis for other in self.stats_axes)

    def lies_along_axes(self, shape: Shape) -> bool:
        """Whether a weight or bias of this shape lies along `parameter_axes`."""
        same_rank = len(shape) == len(self.parameter_axes)
        return same_rank and (self._strict or shape == self.parameter_shape)

    def _along_axes(self, name: str, shape: Shape) -> Shape:
        """A parameter's shape with all of x's dimensions, unless broadcasting gives the same."""
        axes, natural, ndim = self.parameter_axes, self.parameter_shape, len(self.x_shape)
        if axes[0] == ndim - len(axes):
            return shape
        if not all(map(_stretches, shape, natural)):
            along = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
            need = (
                f"have shape {natural} to lie along {along} of x {self.x_shape},"
                f" or {ndim} dimensions to broadcast to it"
            )
            self._refuse(name, need, shape)
        return _placed(shape, axes, ndim)

    def _axes(self, axis: int | tuple[int, ...] | None) -> tuple[int, ...]:
        name = "axis" if self.function.slices == "axes" else "channel_axis"
        ndim = len(self.x_shape)
        if axis is None:
            return tuple(range(ndim))
        asked = axis if isinstance(axis, tuple) else (axis,)
        if any(isinstance(one, str) for one in asked):
            need = "be an int" + " or a tuple of ints" * (name == "axis") + ", as x has no labels"
            raise TypeError(complaint(self.function, name, need, repr(axis)))
        if not all(-ndim <= one < ndim for one in asked):
            self._refuse(name, f"lie in [{-ndim}, {ndim - 1}] for x {self.x_shape}", axis)
        axes = tuple(sorted({one % ndim for one in asked}))
        if not axes or len(axes) < len(asked):
            self._refuse(name, "name one or more axes, each once", axis)
        if name == "channel_axis" and axes == (0,):
            self._refuse(name, "differ from the batch axis 0", axis)
        return axes

    def _cut_into_groups(self, axis: int, num_groups: int | None) -> None:
        channels = self.x_shape[axis]
        if num_groups is not None and (num_groups < 1 or channels % num_groups):
            self._refuse("num_groups", f"be positive and divide {channels} channels", num_groups)
        self._cut = (
            axis,
            (channels, 1) if num_groups is None else (num_groups, channels // num_groups),
        )
        self.shape, self.stats_axes = self._with_cut(self.x_shape), (0, axis)

    def _with_cut(self, shape: Shape) -> Shape:
        if self._cut is None:
            return shape
        axis, sizes = self._cut
        return (*shape[:axis], *((1, 1) if shape[axis] == 1 else sizes), *shape[axis + 1 :])

    def _broadcast(self, name: str, shape: Shape, target: Shape, need: str) -> Shape:
        padded = (1,) * (len(target) - len(shape)) + shape
        if len(shape) > len(target) or not all(map(_stretches, padded, target)):
            self._refuse(name, need, shape)
        return padded

    def _refuse(self, name: str, need: str, got: object) -> NoReturn:
        raise ValueError(complaint(self.function, name, need, got))


def _stretches(size: int, full: int) -> bool:
    return size in ((1, full) if type(size) is int else (full, 1))


def _placed(sizes: Shape, axes: tuple[int, ...], ndim: int) -> Shape:
    """A shape of `ndim` dimensions with these sizes along these axes, and 1 elsewhere."""
    along = dict(zip(axes, sizes, strict=True))
    return tuple(along.get(axis, 1) for axis in range(ndim))
