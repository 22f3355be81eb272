"""A graph's kernels, for arrays whose axes are made of labels and which a blueprint holds."""

import math
from collections.abc import Mapping, Sequence

from xnorm._core import dtypes, geometry
from xnorm._core.blueprint import Blueprint
from xnorm._core.geometry import Argument, Problem
from xnorm._core.graph_function import GraphFunction
from xnorm._graph.scheduling import Kernel


class GraphKernels:
    def __init__(self, blueprint: Blueprint, call: GraphFunction) -> None:
        self._blueprint, self._call = blueprint, call
        self._axes = {name: port.axes for name, port in {**call.inputs, **call.outputs}.items()}
        layouts = blueprint.layouts
        strides = self.strides(max(call.inputs, key=lambda name: math.prod(layouts[name].shape)))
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
            self._axes[name] = axes = tuple((label,) for label in self.order if label in labels)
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

    def _problem(self, kernel: Kernel, bits_of: Mapping[str, str]) -> Problem:
        labels, views = [label for label in self.order if label in kernel.domain], {}
        for name, array in kernel.arrays.items():
            # Without an x, a kernel is shown one element of another array, which it does not use.
            layout = self._blueprint.layouts[
                own := array or next(filter(None, kernel.arrays.values()))
            ]
            steps = self.strides(array) if array else {}
            dtype = dtypes.numpy_dtype(bits_of[own]) if own in bits_of else layout.dtype
            views[name] = Argument(self._blueprint.slots[own], dtype, layout.alignment), steps
        if kernel.index_labels is not None:
            views["index"] = (
                Argument(0, dtypes.numpy_dtype("uint8"), 1),
                self._steps(kernel.index_labels, 1),
            )
        # A last axis of one element is the slice of a reduction over no labels.
        shape = (*[self._call.sizes[label] for label in labels], 1)
        reduced = [i for i, label in enumerate(labels) if label in kernel.over] or [len(labels)]
        placed = {
            name: geometry.View(argument, (*[steps.get(label, 0) for label in labels], 0))
            for name, (argument, steps) in views.items()
        }
        reduced = reduced if kernel.recipe.rounds else []
        return self._blueprint.problem(kernel.recipe, shape, reduced, placed)
