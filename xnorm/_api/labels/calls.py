"""A call whose x has labels, as a call on plain arrays. Each array is matched by its role."""

from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat as compat

from xnorm._api.groups import summaries
from xnorm._api.groups.axes import cut_axis
from xnorm._api.labels import datasets, grouping
from xnorm._api.labels.containers import Container, Xarray, container
from xnorm._api.labels.grouping import By
from xnorm._api.labels.matching import Match
from xnorm._core import dtypes, process, roles
from xnorm._core.call import Array, Scalars, complaint, label
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options, Request, known_request
from xnorm._core.roles import ROLES, Span
from xnorm._core.slicing import Slicing
from xnorm._core.summary import Summary, grouped
from xnorm._graph.expressions import graph
from xnorm._graph.steps import joined
from xnorm._libraries import identify, tables

_NEED_AXIS = ("moments", "standardize", "summarize", "minmax_scale", "minmax_scale_backward")
"""The functions whose default axis is the opposite of what a table's own methods take."""


def run(
    dispatch: Callable[..., Any],
    function: Function,
    options: Options,
    values: Arrays,
    scalars: Scalars,
    by: Any = None,
    using: Summary[Any] | None = None,
) -> Any:
    """Return the function's result with labels.

    `dispatch` computes it for plain arrays, and with `by` is also given a `Groups`. `using` is the
    summary among the values, if that has groups.
    """

    def outputs(options: Options, x: Container, given: dict[str, Any], by: By | None) -> Any:
        request = known_request(function, options)
        call = _Labels(request, x, given, by, using)
        groups = [by.groups] if by else []
        result = dispatch(function, options, request.by_slot(call.arrays), scalars, *groups)
        call.store_buffers()
        names = request.result({name: name for name in request.outputs(given)})
        pairs = zip(_leaves(names), _leaves(result), strict=True)
        return {name: call.labelled(name, array) for name, array in pairs if name}

    def of_variable(axis: Any, given: dict[str, Any]) -> Any:
        own = options if function.is_elementwise else (*options, ("axis", axis))
        x = container(function, "x", given["x"])
        return outputs(own, x, given, found and found.along(x.dims.index(cut)))

    request, found = known_request(function, options), None
    given = request.by_name(values)
    if datasets.is_dataset(given["x"]):
        if by is not None:
            dims = datasets.dimensions(request, given["x"])
            line = grouping.along_dimension(function, given["x"], by, dims)
            found, (cut,) = grouping.matched(line, by, [0]), line.dims
        parts = datasets.outputs(request, given, of_variable, found and (cut, found.source))
    else:
        x = container(function, "x", given["x"])
        options = _with_numbered_axes(x, options)
        if by is not None:
            slicing = Slicing(known_request(function, options), x.shape)
            found = grouping.matched(x, by, slicing.reduced)
            axis = cut_axis(function, found.groups, x.shape, slicing.reduced)
            found, place = found.along(axis), slicing.place_of_groups(axis)
        parts = outputs(options, x, given, found)
    if not (found and function.summarizes):
        return request.result(parts)
    along = found.dimension if tables.is_of("xarray", given["x"]) else place
    return grouped(request.result(parts), found.groups.labels, along)


class _Labels:
    def __init__(
        self, request: Request, x: Container, given: dict[str, Any], by: By | None, using: Any
    ) -> None:
        self._function, self._x, self._given = request.function, x, given
        self._slicing = slicing = Slicing(request, x.shape)
        self._every = tuple(range(len(x.shape)))
        by_axes = request.function.slices == "axes"
        others = tuple(a for a in self._every if a not in slicing.parameter_axes)
        self._kept = others if by_axes else slicing.stats_axes
        self._slices, self._stats_axes = x, slicing.stats_axes
        """What has the labels of a statistic, and those of its axes that a statistic has."""
        if by and any(map(self._has_labelled_slices, {*given, *request.outputs(given)})):
            given = self._with_groups(by, using)
        steps = joined("post", request.post)
        self._tables = [t for one in graph(steps).rotations for t in one.tables] if steps else []
        self._matches: dict[str, Match] = {}
        self._buffers: dict[str, Array] = {}
        self.arrays = given | {"x": x.array()}
        """The arguments by name, without their labels."""

        written = roles.written(given)
        for name, value in given.items():
            if name != "x" and identify.has_labels(value):
                own = container(request.function, name, value)
                self._matches[name], axes = self._matched(own)
                if name in written:
                    self._matches[name].require_same_labels()
                    array = self._buffers[name] = own.buffer()
                else:
                    array = own.array()
                self.arrays[name] = self._matches[name].aligned(array, axes)
        for name in written:
            self._check_order_is_known(name)
        if _may_write_over_x(request, self.arrays) and tables.is_gathered(
            self.arrays["x"], x.value
        ):
            self.arrays["out"] = self.arrays["x"]  # New memory would cost as much as the kernel.
        if not compat.is_dask_array(self.arrays["x"]):
            self._compute([name for name in self._matches if name not in written])

    def store_buffers(self) -> None:
        for name, buffer in self._buffers.items():
            match = self._matches[name]
            match.own.store(match.restored(self.arrays[name]) if match.takes_copy else buffer)

    def labelled(self, name: str, array: Array) -> Any:
        """Return an output with the labels that the caller expects."""
        role, span = ROLES[name], self._function.span(name)
        if name in self._given:
            return self._given[name]
        if role.gradient_of in self._matches:
            match = self._matches[role.gradient_of]
            return match.own.like(match.restored(array))
        if span is Span.ELEMENTS:
            return self._x.like(array)
        if self._has_labelled_slices(name):
            return self._slices.along(array, self._stats_axes, self._kept)
        return array

    def _has_labelled_slices(self, name: str) -> bool:
        """Whether an array has a value for each slice, and has labels or is to get them."""
        if self._function.span(name) is not Span.SLICES:
            return False
        return name in self._given or name == "out" or not self._function.normalizes

    def _with_groups(self, by: By, using: Any) -> dict[str, Any]:
        """Give the statistics the groups, and return the arguments with a summary's looked up."""
        axis, given = by.groups.axis, self._given
        assert isinstance(axis, int)
        self._slices = like = by.in_place_of_axis(self._x)
        self._kept = tuple(sorted({*self._kept, axis}))
        self._stats_axes = tuple(sorted({*self._stats_axes, axis}))
        place = self._stats_axes.index(axis)
        return given | summaries.looked_up(self._function, given, using, by.groups, place, like)

    def _matched(self, own: Container) -> tuple[Match, tuple[int, ...]]:
        """Return an argument's match with x, and the axes of x that its plain array has."""
        span, x, slicing = self._function.span(own.name), self._x, self._slicing
        if span is Span.PARAMETER:
            match = Match(own, x, slicing.parameter_axes)
            along = tuple(sorted(match.axes)) == slicing.parameter_axes
            return match, slicing.parameter_axes if along else self._every
        if span is Span.SLICES:
            reduced = [a for a in self._every if a not in self._kept]
            groups = self._kept[-1] if self._function.slices == "groups" else None
            return Match(own, self._slices, self._kept, reduced, groups), self._stats_axes
        if own.name in self._tables and self._every:
            return Match(own, x, self._every[-1:], coarse=self._every[-1]), self._every
        return Match(own, x, self._every), self._every

    def _check_order_is_known(self, buffer: str) -> None:
        """Refuse a plain buffer for a gradient that could be in x's order or in its parameter's."""
        match = self._matches.get(ROLES[buffer].gradient_of or "")
        if match and match.moves_values and buffer not in self._matches:
            need = f"have labels, as {label(self._function, match.own.name)} is not in x's order"
            raise ValueError(complaint(self._function, buffer, need, "a plain array"))

    def _compute(self, names: list[str]) -> None:
        """Compute these arguments if they are Dask's. They go together, as they may share work."""
        if lazy := {n: self.arrays[n] for n in names if compat.is_dask_array(self.arrays[n])}:
            self.arrays |= process.imported("dask").compute(lazy)[0]


def _may_write_over_x(request: Request, arrays: dict[str, Array]) -> bool:
    """Whether y is a new array of x's dtype."""
    function = request.function
    is_forward = function.normalizes and not function.backward and function.reduces_to is None
    keeps_dtype = request.dtype is None and dtypes.name_of(arrays["x"].dtype) in dtypes.FLOATS
    return is_forward and keeps_dtype and "out" not in arrays


def _with_numbered_axes(x: Container, options: Options) -> Options:
    function, chosen = x.function, dict(options)
    if "axis" not in chosen:
        if function.name in _NEED_AXIS and not isinstance(x, Xarray) and len(x.shape) == 2:
            need = 'be given for a DataFrame ("index" for each column, "columns" for each row)'
            raise TypeError(complaint(function, "axis", need, "none"))
        return options

    def number(axis: Any) -> Any:
        if not isinstance(axis, str):
            return axis
        if axis not in x.dims:
            name = "axis" if function.slices == "axes" else "channel_axis"
            raise ValueError(complaint(function, name, f"be among x's {x.dims}", repr(axis)))
        return x.dims.index(axis)

    axis = chosen["axis"]
    chosen["axis"] = tuple(map(number, axis)) if isinstance(axis, tuple) else number(axis)
    return tuple(chosen.items())


def _leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple):
        for part in result:
            yield from _leaves(part)
    else:
        yield result
