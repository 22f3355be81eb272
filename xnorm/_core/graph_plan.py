"""The plan of a graph's kernels, on arrays whose axes are made of labels."""

import functools
from collections.abc import Hashable, Iterator, Sequence

from xnorm._core import memory
from xnorm._core.blueprint import Blueprint, Hazard, picker
from xnorm._core.graph_function import GraphFunction
from xnorm._core.graph_kernels import GraphKernels
from xnorm._core.interfaces import Layout, Library
from xnorm._core.plan import CACHES, MOST_PLANS, Plan


@functools.lru_cache(maxsize=MOST_PLANS)
def find(library: Library, call: GraphFunction, description: Hashable) -> Plan | None:
    """Return the plan, or None if the kernels cannot take the arrays as they are.

    The arrays are the inputs, and then a buffer or None for each output. They have the right
    shapes. An array may have another dtype than its port.
    """
    if call.is_empty or (layouts := library.layouts_of(description)) is None:
        return None
    blueprint = GraphBlueprint(library, call, layouts)
    return Plan(blueprint, layouts, (), functools.partial(find, library, call))


CACHES.append(find)


class GraphBlueprint(Blueprint):
    def __init__(
        self, library: Library, call: GraphFunction, by_slot: Sequence[Layout | None]
    ) -> None:
        super().__init__(library, call.function, (*call.inputs, *call.outputs), by_slot)
        kernels = GraphKernels(self, call)
        self.written = tuple(name for name in call.outputs if name in self.layouts)
        memory.check_layouts(call.function, self.layouts, self.written)
        self.hazards = [*self._hazards(call, kernels)]

        for name, (_, axes, dtype) in call.outputs.items():
            if name not in self.layouts:
                first = [min(map(kernels.order.index, axis), default=-1) for axis in axes]
                self.allocate(
                    name, call.shape(axes), dtype, sorted(range(len(axes)), key=first.__getitem__)
                )
        kernels.append({}, has_batch=False)
        self.result = self.outputs = picker(tuple(self.slots[name] for name in call.outputs))

    def _hazards(self, call: GraphFunction, kernels: GraphKernels) -> Iterator[Hazard]:
        stored = kernels.stored_last
        for i, name in enumerate(self.written):
            yield from (Hazard(name, other, False) for other in self.written[i + 1 :])
            for other in call.inputs:
                alike = [
                    (kernels.strides(n), self.layouts[n].dtype.itemsize) for n in (name, other)
                ]
                yield Hazard(name, other, name in stored and alike[0] == alike[1])
