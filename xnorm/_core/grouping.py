"""What turns a graph function into one by groups: further inputs, and an axis for the groups."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from xnorm._core import dtypes
from xnorm._core.graph_function import Axes, GraphFunction, Port
from xnorm._graph.nodes import IS_GROUP, OFFSETS, ORDER, SIZES, Grouped

GROUP, BOUNDARY = -1, -2
"""The labels of the groups, and of their offsets. Any other label is positive or 0."""


class GroupShape(NamedTuple):
    """All that a function needs to know of its groups, before it is given their arrays."""

    count: int  # type: ignore[assignment]
    """With one more for the elements that are in no group, if it `has_rest`."""
    has_rest: bool
    order: str | None
    """The dtype of the elements' indices, unless the groups lie one after another."""

    def along(self, label: int) -> Grouped:
        """Return what the function's graph is to be made with."""
        return Grouped(label, GROUP, self.has_rest)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the arrays that follow the function's own."""
        return OFFSETS, SIZES, *[IS_GROUP] * self.has_rest, *[ORDER] * bool(self.order)


def with_groups(function: GraphFunction, groups: GroupShape, x_axes: Axes) -> GraphFunction:
    """Complete a function whose graph was made with `groups.along` a label of x.

    An output with a value for each group gets them where x has that label.
    """
    m = function.graph
    assert m.grouped is not None
    element = m.grouped.element
    described = {
        OFFSETS: (BOUNDARY, "int64"),
        SIZES: (GROUP, "int64"),
        IS_GROUP: (GROUP, "bool"),
        ORDER: (element, groups.order or ""),
    }
    inputs = dict(function.inputs)
    for name in groups.inputs:
        label, dtype = described[name]
        inputs[name] = Port(m.input(name, [label]), ((label,),), dtype)
    outputs = {}
    for name, (node, axes, dtype) in function.outputs.items():
        if element not in node.labels and GROUP in node.labels:
            axes = axes if (GROUP,) in axes else with_group_axis(axes, x_axes, element)
        elif not function.order and element in node.labels:
            if groups.has_rest and dtype not in dtypes.FLOATS + dtypes.FLOAT8:
                need = "hold floats, since an element without a label gives NaN"
                raise TypeError(f"{function.function.name}: the result must {need}, got {dtype}")
            node = m.within_groups(node, math.nan)
        outputs[name] = Port(node, axes, dtype)
    sizes: Mapping[int, int] = {**function.sizes, GROUP: groups.count, BOUNDARY: groups.count + 1}
    return replace(function, sizes=sizes, inputs=inputs, outputs=outputs)


def with_group_axis(axes: Axes, x_axes: Axes, element: int) -> Axes:
    """Return a statistic's axes with the groups: in place of x's axis, or where that has gone."""
    place = next(i for i, axis in enumerate(x_axes) if element in axis)
    if len(axes) == len(x_axes) and not axes[place]:
        return (*axes[:place], (GROUP,), *axes[place + 1 :])
    if len(axes) == len(x_axes) and axes.count(()) == 1 and () not in x_axes:
        return tuple([axis or (GROUP,) for axis in axes])
    before, at = x_axes[:place], 0
    for earlier in before:
        if found := [i for i, axis in enumerate(axes) if {*axis} & {*earlier}]:
            at = max(at, found[-1] + 1)
        elif not earlier and axes[at : at + 1] == ((),):
            at += 1
    return (*axes[:at], (GROUP,), *axes[at:])
