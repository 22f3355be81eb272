"""All of a call that can be decided before its addresses are known, and the cache of that."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from xnorm._core import batches, memory, overlap
from xnorm._core.blueprint import Blueprint
from xnorm._core.call import Scalars, Shape
from xnorm._core.call_blueprint import CallBlueprint, checked
from xnorm._core.geometry import MOST_ALIGNMENT
from xnorm._core.interfaces import Arrays, Layout, Library
from xnorm._core.request import Request

MOST_PLANS = 8192
MOST_BLUEPRINTS = 1024

_BYTE = np.dtype(np.uint8)


class Plan:
    """A blueprint at one size of batch. A repeated call is `run`, and nothing more."""

    __slots__ = (
        "_addresses", "_allocators", "_find", "_gaps", "_runs", "_stream",
        "blueprint", "result", "written",
    )  # fmt: skip

    def __init__(
        self,
        blueprint: Blueprint,
        by_slot: Sequence[Layout | None],
        batch: Shape,
        find: Callable[[Hashable], "Plan | None"],
    ) -> None:
        """`batch` replaces the blueprint's stand-in, unless it has no axes.

        `find` gives the same call's plan for another description of its arrays.
        """
        self._find = find
        library, slots = blueprint.library, blueprint.slots
        self.blueprint, self._stream = blueprint, blueprint.stream
        self.result, self.written = blueprint.result, blueprint.written
        layouts = {name: one for name, one in zip(blueprint.names, by_slot, strict=True) if one}
        self._addresses = library.addresser(blueprint.function, slots, layouts)

        self._allocators = []
        for name in blueprint.new:
            layout = blueprint.layouts[name]
            if batch and batches.follows_batch(blueprint, name, len(batch)):
                layout = batches.resized(layout, batch)
            self._allocators.append(library.allocator(layout))

        self._runs, scratch_bytes = [], 0
        for problem, program_at in zip(blueprint.problems, blueprint.programs, strict=True):
            size = problem.outer_size
            program = program_at(size // batches.STAND_IN * math.prod(batch) if batch else size)
            self._runs.append(program.run)
            scratch_bytes = max(scratch_bytes, program.scratch_bytes)
        if scratch_bytes:
            # A library hands freed memory only to the same stream, so it may go before it is used.
            scratch = Layout((scratch_bytes,), (1,), _BYTE, blueprint.device, MOST_ALIGNMENT)
            self._allocators.append(library.allocator(scratch))

        # For each hazard, the differences of address at which the two arrays reach into each other.
        self._gaps = []
        if blueprint.hazards:
            extents = {
                n: overlap.extent(a.shape, a.strides, a.dtype.itemsize) for n, a in layouts.items()
            }
            for name, other, may_coincide in blueprint.hazards:
                (start, stop), (other_start, other_stop) = extents[name], extents[other]
                bounds = other_start - stop, other_stop - start
                self._gaps.append((slots[name], slots[other], *bounds, may_coincide))

    def run(self, given: Arrays, scalars: Scalars) -> Arrays:
        """Compute the outputs. Returns the arrays by slot, of which `result` makes the result."""
        arrays = given
        for allocate in self._allocators:
            arrays += (allocate(),)
        addresses = self._addresses(arrays)
        for written, other, low, high, may_coincide in self._gaps:
            gap = addresses[written] - addresses[other]
            if low < gap < high and (gap or not may_coincide):
                if spoiled := self._spoiled_inputs(given, addresses):
                    return self._run_on_copies(given, spoiled, scalars)
                break
        stream = self._stream and self._stream()
        for run in self._runs:
            run(addresses, scalars, stream)
        if not self._runs:
            self._fill(arrays)
        return arrays

    def outputs(self, given: Arrays, scalars: Scalars) -> Arrays:
        """`run`, but only the outputs, in the order of `Request.outputs`."""
        return self.blueprint.outputs(self.run(given, scalars))  # type: ignore[no-any-return]

    def _spoiled_inputs(self, given: Arrays, addresses: Sequence[int]) -> set[int]:
        """The slots of the inputs that the call would overwrite before it has read them."""
        blueprint, spoiled = self.blueprint, set()
        layouts: Any = blueprint.library.layouts_of(blueprint.library.describe(given))

        def footprint(slot: int) -> Any:
            shape, strides, dtype, *_ = layouts[slot]
            return overlap.footprint(addresses[slot], shape, strides, dtype.itemsize)

        for hazard, (a, b, low, high, _) in zip(blueprint.hazards, self._gaps, strict=True):
            gap = addresses[a] - addresses[b]
            near = low < gap < high and (gap or not hazard.may_coincide)
            if near and overlap.overlap(footprint(a), footprint(b)):
                if hazard.other in blueprint.written:
                    memory.refuse_overlap(blueprint.function, hazard.written, hazard.other)
                spoiled.add(b)
        return spoiled

    def _run_on_copies(self, given: Arrays, spoiled: set[int], scalars: Scalars) -> Arrays:
        library = self.blueprint.library
        arrays = tuple(library.copy(a) if slot in spoiled else a for slot, a in enumerate(given))
        plan = self._find(library.describe(arrays))
        assert plan is not None
        return plan.run(arrays, scalars)

    def _fill(self, arrays: Arrays) -> None:
        """x is empty, but its statistics and sums may not be."""
        blueprint = self.blueprint
        for name, value in blueprint.filled.items():
            blueprint.library.fill(arrays[blueprint.slots[name]], value)


@functools.lru_cache(maxsize=MOST_PLANS)
def find(library: Library, request: Request, description: Hashable) -> Plan | None:
    """The plan, or None if the kernels cannot take the arrays as they are.

    It sees nothing but its cache key, so it fits every call that finds it.
    """
    layouts = library.layouts_of(description)
    if layouts is None or not layouts[0] or (request.function.backward and not layouts[1]):
        return None
    again = functools.partial(find, library, request)
    if found := batches.split(request, layouts):
        batch, with_stand_in = found
        if shared := _shared_blueprint(library, request, with_stand_in, len(batch)):
            return Plan(shared, layouts, batch, again)
    return Plan(CallBlueprint(library, checked(request, layouts), layouts), layouts, (), again)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def _shared_blueprint(
    library: Library, request: Request, layouts: tuple[Layout | None, ...], rank: int
) -> CallBlueprint | None:
    try:
        call = checked(request, layouts)
    except (TypeError, ValueError):
        return None  # The caller is to be told of its own shapes, and not of the stand-in's.
    blueprint = CallBlueprint(library, call, layouts)
    return blueprint if batches.is_outermost(blueprint, rank) else None


CACHES: list[Any] = [find, _shared_blueprint]


def forget_all() -> None:
    """For whoever changes a backend's settings, which plans read as they are made."""
    for cache in CACHES:
        cache.cache_clear()
