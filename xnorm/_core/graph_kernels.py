"""A graph's kernels, for arrays whose axes are made of labels and which a blueprint holds."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from xnorm._core import dtypes, geometry
from xnorm._core.blueprint import Blueprint
from xnorm._core.geometry import Argument, Dim, Grouping, Problem
from xnorm._core.graph_function import GraphFunction
from xnorm._graph.nodes import GROUP_INPUTS, OFFSETS, ORDER
from xnorm._graph.scheduling import Kernel


class GraphKernels:
    def __init__(self, blueprint: Blueprint, call: GraphFunction) -> None:
        self._blueprint, self._call = blueprint, call
        self._axes = {name: port.axes for name, port in {**call.inputs, **call.outputs}.items()}
        layouts = blueprint.layouts
        own = [name for name in call.inputs if name not in GROUP_INPUTS]
        strides = self.strides(max(own, key=lambda name: math.prod(layouts[name].shape)))
        self.order = sorted(call.sizes, key=lambda label: -abs(strides.get(label, 0) or math.inf))
        """The labels in the order of the largest input's memory, outermost first."""

    @property
    def stored_last(self) -> list[str | None]:
        """The outputs that may be the very memory of an input, which is not read after them."""
        last = self._call.schedule.kernels[-1]
        return [last.arrays[name] for name in last.recipe.stored]

    def append(self, bits_of: Mapping[str, str], has_batch: bool) -> None:
        """Give the blueprint, which has all outputs, the kernels and the arrays between them."""
        call = self._call
        for name, labels in call.schedule.temporaries.items():
            self._axes[name] = axes = tuple((label,) for label in self._loops(labels))
            self._blueprint.allocate(
                name, call.shape(axes), call.graph.arithmetic, range(len(axes))
            )
        for kernel in call.schedule.kernels:
            self._blueprint.append(self._problem(kernel, bits_of), has_batch)

    def strides(self, name: str) -> dict[int, int]:
        """Return an array's step in bytes along each of its labels."""
        found: dict[int, int] = {}
        for axis, stride in zip(
            self._axes[name], self._blueprint.layouts[name].strides, strict=True
        ):
            found |= self._steps(axis, stride)
        return found

    def _steps(self, labels: Sequence[int], step: int) -> dict[int, int]:
        found = {}
        for label in reversed(labels):
            found[label], step = step, step * self._call.sizes[label]
        return found

    def _loops(self, labels: Collection[int]) -> list[int]:
        """Return the labels in order. An element's group is no further loop."""
        by = self._call.graph.grouped
        implied = by.group if by and by.element in labels else None
        return [label for label in self.order if label in labels and label != implied]

    def _problem(self, kernel: Kernel, bits_of: Mapping[str, str]) -> Problem:
        arguments, steps = dict[str, Argument](), dict[str, dict[int, int]]()
        for name, array in kernel.arrays.items():
            # Without an x, a kernel is shown one element of another array, which it does not use.
            own = array or next(filter(None, kernel.arrays.values()))
            arguments[name] = self._argument(own, bits_of.get(own))
            steps[name] = self.strides(array) if array else {}
        if kernel.index_labels is not None:
            arguments["index"] = Argument(0, dtypes.numpy_dtype("uint8"), 1)
            steps["index"] = self._call.steps(kernel.index_labels)
        labels, by, grouping = self._loops(kernel.domain), self._call.graph.grouped, None
        if by and by.element in kernel.over:
            labels.remove(by.element)
            groups, elements = (
                Dim(self._call.sizes[n], n == by.element, {a: steps[a].get(n, 0) for a in steps})
                for n in (by.group, by.element)
            )
            order = self._argument(ORDER) if ORDER in self._axes else None
            grouping = Grouping(groups, elements, self._argument(OFFSETS), order)
        # A last axis of one element is the slice of a reduction over no labels.
        shape = (*[self._call.sizes[label] for label in labels], 1)
        reduced = [i for i, label in enumerate(labels) if label in kernel.over] or [len(labels)]
        views = {
            name: geometry.View(argument, (*[steps[name].get(label, 0) for label in labels], 0))
            for name, argument in arguments.items()
        }
        reduced = reduced if kernel.recipe.rounds else []
        return replace(
            self._blueprint.problem(kernel.recipe, shape, reduced, views), grouping=grouping
        )

    def _argument(self, array: str, bits_of: str | None = None) -> Argument:
        layout = self._blueprint.layouts[array]
        dtype = dtypes.numpy_dtype(bits_of) if bits_of else layout.dtype
        return Argument(self._blueprint.slots[array], dtype, layout.alignment)
