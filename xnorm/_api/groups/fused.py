"""A fused function's call with `by`."""

from collections.abc import Callable, Collection
from typing import Any

import array_api_compat as compat

from xnorm._api.fusion import errors, results
from xnorm._api.fusion.arguments import Arguments
from xnorm._api.groups import Groups, programs, running
from xnorm._api.groups.axes import cut_axis
from xnorm._api.groups.calls import as_groups
from xnorm._api.groups.tracing import GroupedTensorTrace, GroupedTrace
from xnorm._core.call import Scalars, complaint
from xnorm._core.functions import Function
from xnorm._core.graph_function import GraphFunction
from xnorm._core.interfaces import Arrays

_STRETCHED = 10007
"""The length at which an axis of one element is traced, since it would have no label."""


def traced(
    function: Function, f: Callable[..., Any], given: Arguments, keywords: Collection[str], by: Any
) -> GroupedTrace:
    """Return the trace, with a program by groups and the way to run that."""
    if given.is_traced:
        need = "be left out inside a fused function: pass it to the outermost one"
        raise TypeError(complaint(function, "by", need, type(by).__name__))
    if not given.places:
        raise TypeError(complaint(function, "by", "come with an array to cut", "none"))
    groups = given.labels.groups(by) if given.labels else as_groups(function, by)
    return _Call(function, f, given, keywords, groups).traced()


class _Call:
    def __init__(
        self,
        function: Function,
        f: Callable[..., Any],
        given: Arguments,
        keywords: Collection[str],
        groups: Groups,
    ) -> None:
        self._function, self._f, self._given, self._keywords = function, f, given, keywords
        self._groups, self._length = groups, groups._partition.length
        self._x, self._shape = f"array{given.places[0]}", tuple(given.values[given.places[0]].shape)

    def traced(self) -> GroupedTrace:
        rank, asked = len(self._shape), self._groups.axis
        possible = [axis for axis in range(rank) if asked in (None, axis, axis - rank)]
        trace = self._followed(possible, {})
        found = programs.survey(trace.program, self._x)
        axis = cut_axis(self._function, self._groups, self._shape, found.reduced)
        if self._given.labels:
            self._given.labels.cut(axis)
        if self._length == 1 and [self._shape[a] for a in possible].count(1) > 1:
            trace = self._followed([axis], {})
            found = programs.survey(trace.program, self._x)
        if partners := [(word, own) for word, own, of_x in found.partners if of_x == axis]:
            for word, own in partners:
                trace.join(word, own, self._x, axis)
            self._explaining(trace, [axis], {}, lambda: results.lower(trace, trace.results))
        known: dict[str, Any] = {}
        if trace.has_shown_shape:
            cut_axes = programs.cut_axes(trace.program, self._x, axis)
            trace = self._followed([axis], known := {"x": (self._x, axis), "cut_axes": cut_axes})
        self._explaining(trace, [axis], known, lambda: self._cut(trace, axis))
        return trace

    def _cut(self, trace: GroupedTrace, axis: int) -> None:
        cut = programs.checked(trace.program, self._x, axis, trace.of_built_ins)
        partition = self._groups._partition
        occupied = partition.without_empty_groups()
        # An empty group's statistics may be NaN, which would reach the parameters' gradients.
        partition = partition if cut.has_statistics else occupied
        has_empty = partition is not occupied
        trace.program = program = programs.grouped(cut, partition.shape, self._length, has_empty)
        trace.arrays |= {f"array{p}": self._given.values[p] for p in self._given.places}
        trace.graph_function = program.for_values(trace.arrays, trace.numbers)

        def run(
            function: GraphFunction, library: str, arrays: Arrays, numbers: Scalars, out: Arrays
        ) -> Arrays:
            return running.run(function, partition, library, arrays, numbers, out)

        trace.run = run

    def _followed(self, axes: list[int], known: dict[str, Any]) -> GroupedTrace:
        given = self._given
        kind = GroupedTensorTrace if given.library == "torch" else GroupedTrace
        trace = kind(self._function, self._f, given.library, given.like)

        def follow() -> None:
            self._follow(trace, axes, known)
            results.lower(trace, trace.results)

        self._explaining(trace, axes, known, follow)
        return trace

    def _follow(self, trace: GroupedTrace, axes: list[int], known: dict[str, Any]) -> None:
        """Call the function, with what is `known` from an earlier trace. `by` may cut `axes`."""
        values, length = self._given.values, self._length
        if length == 1:
            values, length = values[:], _STRETCHED
            ones = [axis - len(self._shape) for axis in axes if self._shape[axis] == 1]
            for place in self._given.places:
                sizes = enumerate((array := values[place]).shape, -array.ndim)
                shape = tuple([length if n == 1 and axis in ones else n for axis, n in sizes])
                values[place] = compat.array_namespace(array).broadcast_to(array, shape)
        vars(trace).update(known, length=length)
        trace.follow(values, self._given.places, self._keywords)

    def _explaining(
        self, trace: GroupedTrace, axes: list[int], known: dict[str, Any], work: Callable[[], None]
    ) -> None:
        try:
            work()
        except (AttributeError, *errors.MISFITS) as error:
            found = errors.explained(error, trace, lambda t: self._follow(t, axes, known))
            if found is error:
                raise
            raise found.with_traceback(error.__traceback__) from None
