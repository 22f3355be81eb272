"""A fused function's call whose first array has labels, as a call on plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat as compat

from xnorm._api.fusion import results
from xnorm._api.fusion.tracing import FusedTrace
from xnorm._api.groups import Groups
from xnorm._api.labels import grouping
from xnorm._api.labels.containers import Container, container
from xnorm._api.labels.matching import Match
from xnorm._core import process
from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._core.grouping import GROUP
from xnorm._libraries import identify


class Labels:
    """A call's labels, which match each labelled argument to the first, x, and to x's axes."""

    _cut: int | None = None

    def __init__(self, function: Function, values: list[Any], names: Mapping[int, str]) -> None:
        """Replace the labelled values, whose places and names these are, by their arrays."""
        self._function, (self._place, *others) = function, names
        self._x = x = container(function, names[self._place], values[self._place])
        self._every = tuple(range(len(x.shape)))
        values[self._place] = x.array()
        self._is_lazy = compat.is_dask_array(values[self._place])
        self._matches = {}
        for place in others:
            match = self._matches[place] = self._match(names[place], values[place], x, self._every)
            values[place] = self._array(match, self._every)

    def groups(self, by: Any) -> Groups:
        """Return `by` in x's order."""
        self._by = grouping.matched(self._x, by, self._every)
        return self._by.groups

    def cut(self, axis: int) -> None:
        """Note the axis that the groups lie along, which may take a trace to tell."""
        self._by, self._cut = self._by.along(axis), axis

    def computed(self, trace: FusedTrace, out: Any) -> Any:
        given = (None,) * len(trace.results) if out is None else results.entries(trace, "out", out)
        buffers, matches = [*given], {}
        for i, one in enumerate(given):
            if identify.has_labels(one):
                axes = self._axes(trace, i, "out")[0]
                match = self._match("out", one, self._like(trace, i), axes)
                match.require_same_labels()
                matches[i] = match, match.own.buffer()
                buffers[i] = match.aligned(matches[i][1], axes)
        found = results.outputs(trace, None if out is None else results.packed(trace, buffers))
        for i, (match, buffer) in matches.items():
            match.own.store(match.restored(found[i]) if match.takes_copy else buffer)
        pairs = enumerate(zip(found, given, strict=True))
        ys = [self._labelled(trace, i, y) if one is None else one for i, (y, one) in pairs]
        return results.packed(trace, ys)

    def gradients(self, trace: FusedTrace, asked: tuple[Any, Sequence[int]]) -> dict[int, Any]:
        arriving = [*results.entries(trace, "dy", asked[0])]
        for i, dy in enumerate(arriving):
            if identify.has_labels(dy):
                axes = self._axes(trace, i, "dy")[0]
                arriving[i] = self._array(self._match("dy", dy, self._like(trace, i), axes), axes)
        found = results.gradients(trace, (results.packed(trace, arriving), asked[1]))
        for place, gradient in found.items():
            if match := self._matches.get(place):
                found[place] = match.own.like(match.restored(gradient))
            elif place == self._place:
                found[place] = self._x.like(gradient)
        return found

    def _match(self, name: str, value: Any, x: Container, axes: Sequence[int]) -> Match:
        own: Container = container(self._function, name, value)
        ones = [a for i, a in enumerate(axes) if len(own.shape) == len(axes) and own.shape[i] == 1]
        reduced = [a for a in ones if name in ("dy", "out") and x.shape[a] != 1]
        return Match(own, x, axes, reduced)

    def _array(self, match: Match, axes: Sequence[int]) -> Array:
        array = match.aligned(match.own.array(), axes)
        if compat.is_dask_array(array) and not self._is_lazy:
            return process.imported("dask").compute(array)[0]
        return array

    def _labelled(self, trace: FusedTrace, i: int, y: Array) -> Any:
        axes, kept = self._axes(trace, i, None)
        if tuple(kept) == self._every:
            return self._like(trace, i).like(y)
        return self._like(trace, i).along(y, axes, kept) if len(axes) == y.ndim else y

    def _like(self, trace: FusedTrace, i: int) -> Container:
        """Return x, or for a result with a value for each group, x with the groups as an axis."""
        is_whole = self._place_of_groups(trace, i) is None
        return self._x if is_whole else self._by.in_place_of_axis(self._x)

    def _place_of_groups(self, trace: FusedTrace, i: int) -> int | None:
        axes = () if self._cut is None else [*trace.graph_function.outputs.values()][i].axes
        return axes.index((GROUP,)) if (GROUP,) in axes else None

    def _axes(self, trace: FusedTrace, i: int, name: str | None) -> tuple[list[int], list[int]]:
        """Return the axes of x that a result has, and those of them that it has whole.

        It has none if it is cut or reshaped, and then no argument of this name may have labels.
        """
        word, described = trace.results[i], trace.described()
        own, of_x = described[word].axes, described[f"array{self._place}"].axes
        rest, axes = [*self._every], list[int]()
        for axis in own:
            # An axis of one element has no label, and keeps its place if all axes are there.
            fits = [a for a in rest if of_x[a] == axis]
            if not axis and len(own) == len(of_x):
                fits = [a for a in rest if a == len(axes) and of_x[a] not in {*own} - {()}]
            if not fits:
                if name:
                    need = "be a plain array, since the result's axes are not the first argument's"
                    raise TypeError(complaint(self._function, name, need, "labels"))
                return [], []
            axes.append(fits[0])
            rest.remove(fits[0])
        if name and axes != sorted(axes):
            need = "be a plain array, since the result's axes are in another order"
            raise TypeError(complaint(self._function, name, need, "labels"))
        whole = [a for a, axis in zip(axes, own, strict=True) if of_x[a] == axis]
        if self._cut is not None and (place := self._place_of_groups(trace, i)) is not None:
            axes = axes if self._cut in axes else [*axes[:place], self._cut, *axes[place:]]
            whole = [a for a in axes if a in (*whole, self._cut)]
        return axes, whole
