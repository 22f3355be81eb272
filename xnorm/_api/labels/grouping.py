"""`by`, matched to a labelled x."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xnorm._api.groups import Groups, assembled, partition, reading
from xnorm._api.labels.containers import Container, Xarray, container
from xnorm._api.labels.matching import Match
from xnorm._core.call import complaint
from xnorm._core.functions import Function
from xnorm._libraries import identify, tables


class By(NamedTuple):
    groups: Groups
    """The groups, in x's order. Their axis is a number, or None if nothing says which it is."""
    source: Any
    """The vector that their labels came from, if it is at hand."""

    @property
    def name(self) -> Hashable:
        return getattr(self.source, "name", None)

    @property
    def dimension(self) -> Hashable:
        """The name that xarray's own `groupby` would give the groups."""
        return "group" if self.name is None else self.name

    def in_place_of_axis(self, x: Container) -> Container:
        """Return what has the labels of x's statistics. A dtype of pandas' own is kept."""
        axis, labels = self.groups.axis, self.groups.labels
        assert isinstance(axis, int)
        if tables.is_of("pandas", dtype := getattr(self.source, "dtype", None)):
            labels = sys.modules["pandas"].Index(labels, dtype)
        return x.by_groups(axis, labels, self.dimension if isinstance(x, Xarray) else self.name)

    def along(self, axis: int) -> "By":
        return By(assembled(self.groups._labels, self.groups._partition, axis), self.source)


def matched(x: Container, by: Any, reduced: Sequence[int]) -> By:
    """Match labels or a `Groups` to x. They lie along a `reduced` axis, unless they name one."""
    function, source = x.function, source_of(by)
    axis, positions = by.axis if isinstance(by, Groups) else None, None
    if isinstance(axis, str):
        if axis not in x.dims:
            raise ValueError(complaint(function, "by", f"lie along one of {x.dims}", repr(axis)))
        axis = x.dims.index(axis)
    elif axis is not None and -len(x.shape) <= axis < len(x.shape):
        axis %= len(x.shape)
    if identify.has_labels(source) and axis in (None, *range(len(x.shape))):
        if len(shape := getattr(source, "shape", [0])) != 1:
            raise ValueError(complaint(function, "by", "be a vector", f"shape {shape}"))
        match = Match(container(function, "by", source), x, reduced if axis is None else [axis])
        if axis is not None and axis not in match.axes:
            match.refuse(f"lie along its axis {x.dims[axis]!r}", f"labels along {match.own.dims}")
        (axis,), positions = match.axes, match.positions(0)
    if not isinstance(by, Groups):
        own = by if positions is None else getattr(by, "iloc", by)[positions]
        return By(assembled(*reading.of_labels(f"{function.name}: by", own), axis), source)
    found = by._partition
    if positions is not None:
        found = partition.of_codes(found.codes()[positions], found.count)
    return By(assembled(by._labels, found, axis), source)


def source_of(by: Any) -> Any:
    return by._source if isinstance(by, Groups) else by


def along_dimension(function: Function, x: Any, by: Any, dims: Sequence[Hashable]) -> Container:
    """Return the dimension of a Dataset, among those reduced, that `by` lies along."""
    source, axis = source_of(by), by.axis if isinstance(by, Groups) else None
    if isinstance(axis, int):
        need = "name the dimension of a Dataset that it lies along"
        raise TypeError(complaint(function, "by", need, f"axis {axis}"))
    own = [axis] if axis else source.dims if tables.is_of("xarray", source) else dims
    if len(own) != 1 or not {*own} <= {*dims}:
        need = f"lie along one of the reduced dimensions {tuple(dims)}, and say which"
        raise ValueError(complaint(function, "by", need, "none" if own is dims else tuple(own)))
    (dim,) = own
    coords = x.drop_vars([name for name, one in x.coords.items() if one.dims != (dim,)]).coords
    line = sys.modules["xarray"].DataArray(np.broadcast_to(False, x.sizes[dim]), coords, [dim])
    return container(function, "x", line)
