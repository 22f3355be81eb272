"""The plan of a graph's kernels, on arrays whose axes are made of labels."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence

from xnorm._core import dtypes, geometry, memory
from xnorm._core.blueprint import Blueprint, Hazard, picker
from xnorm._core.geometry import Argument
from xnorm._core.graph_function import GraphFunction
from xnorm._core.interfaces import Layout, Library
from xnorm._core.plan import CACHES, MOST_PLANS, Plan
from xnorm._graph.scheduling import Kernel


@functools.lru_cache(maxsize=MOST_PLANS)
def find(library: Library, call: GraphFunction, description: Hashable) -> Plan | None:
    """Return the plan, or None if the kernels cannot take the arrays as they are.

    The arrays are the inputs, and then a buffer or None for each output. They have the right
    shapes. An array may have another dtype than its port.
    """
    if 0 in call.sizes.values() or (layouts := library.layouts_of(description)) is None:
        return None
    blueprint = GraphBlueprint(library, call, layouts)
    return Plan(blueprint, layouts, (), functools.partial(find, library, call))


CACHES.append(find)


class GraphBlueprint(Blueprint):
    def __init__(
        self, library: Library, call: GraphFunction, by_slot: Sequence[Layout | None]
    ) -> None:
        super().__init__(library, call.function, (*call.inputs, *call.outputs), by_slot)
        self._call = call
        self._axes = {name: port.axes for name, port in {**call.inputs, **call.outputs}.items()}
        self.written = tuple(name for name in call.outputs if name in self.layouts)
        memory.check_layouts(call.function, self.layouts, self.written)
        self.hazards = [*self._hazards()]

        order = self._memory_order()
        for name, (_, axes, dtype) in call.outputs.items():
            if name not in self.layouts:
                first = [min(map(order.index, axis), default=-1) for axis in axes]
                self.allocate(
                    name, call.shape(axes), dtype, sorted(range(len(axes)), key=first.__getitem__)
                )
        for name, labels in call.schedule.temporaries.items():
            self._axes[name] = axes = tuple((label,) for label in order if label in labels)
            self.allocate(name, call.shape(axes), call.graph.arithmetic, range(len(axes)))
        for kernel in call.schedule.kernels:
            self._add(kernel, [label for label in order if label in kernel.domain])
        self.result = self.outputs = picker(tuple(self.slots[name] for name in call.outputs))

    def _hazards(self) -> Iterator[Hazard]:
        kernels = self._call.schedule.kernels
        stored = [kernels[-1].arrays[name] for name in kernels[-1].recipe.stored]
        for i, name in enumerate(self.written):
            yield from (Hazard(name, other, False) for other in self.written[i + 1 :])
            for other in self._call.inputs:
                alike = [(self._strides(n), self.layouts[n].dtype.itemsize) for n in (name, other)]
                yield Hazard(name, other, name in stored and alike[0] == alike[1])

    def _memory_order(self) -> list[int]:
        """Return the labels in the order of the largest input's memory, outermost first."""
        inputs = self._call.inputs
        strides = self._strides(max(inputs, key=lambda name: math.prod(self.layouts[name].shape)))
        return sorted(self._call.sizes, key=lambda label: -abs(strides.get(label, 0) or math.inf))

    def _strides(self, name: str) -> dict[int, int]:
        """Return an array's step in bytes along each of its labels."""
        found: dict[int, int] = {}
        for axis, stride in zip(self._axes[name], self.layouts[name].strides, strict=True):
            found |= self._steps(axis, stride)
        return found

    def _steps(self, labels: Sequence[int], step: int) -> dict[int, int]:
        found = {}
        for label in reversed(labels):
            found[label], step = step, step * self._call.sizes[label]
        return found

    def _add(self, kernel: Kernel, labels: Sequence[int]) -> None:
        views = {}
        for name, array in kernel.arrays.items():
            # Without an x, a kernel is shown one element of another array, which it does not use.
            layout = self.layouts[own := array or next(filter(None, kernel.arrays.values()))]
            steps = self._strides(array) if array else {}
            views[name] = Argument(self.slots[own], layout.dtype, layout.alignment), steps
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
        self.append(self.problem(kernel.recipe, shape, reduced, placed), has_batch=False)
