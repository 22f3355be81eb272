"""A problem as the planners see it: its loops sorted by kind, and where its arrays lie."""

import math
import struct
from collections.abc import Iterable

import numpy as np

from xnorm._core import dtypes, roles
from xnorm._core.geometry import Problem
from xnorm._core.roles import ROLES, Span
from xnorm._cuda import runtime, settings, source
from xnorm._cuda.layouts import WIDEST_ACCESS, DeviceArray
from xnorm._cuda.rows import Row
from xnorm._cuda.walks import Loops, Walk, without
from xnorm._graph.norm_recipe import NormRecipe

_MOST_THREADS = 1024
_MOST_POOLED_TERMS = 3


class Job:
    def __init__(self, problem: Problem) -> None:
        assert problem.device is not None
        self.problem, self.recipe, self.device = problem, problem.recipe, problem.device
        self.settings, self.limits = settings.SETTINGS, runtime.limits(problem.device)
        self.tuned = self.recipe if isinstance(self.recipe, NormRecipe) else None
        """A built-in norm's recipe, for which the registers are shared out by hand."""
        self.real = np.dtype(self.recipe.arithmetic)
        dtype = problem.arguments[self.recipe.source].dtype
        self.itemsize = dtype.itemsize
        self.row = Row(problem) if self.recipe.by_rows else None
        self.run = self._run(dtype.name)
        """The elements of a lane's widest access to x."""
        half = self.row.half if self.row and not self.recipe.backward else 0
        self.sides = 2 if half and half % self.run == 0 else 1
        """The runs of a pack. A backward pass has no registers for one in each half of a row."""
        self.pack = self.sides * self.run
        added = problem.arguments.keys() & {"x", "residual", "total"}
        self.adding = self._widest(added if "total" in added else ())
        """The dtype in which a residual is added."""
        self.slots = [argument.slot for argument in problem.arguments.values()]
        """The slots of the addresses that a kernel is given, but for the scratch's."""
        if by := problem.grouping:
            self.slots += by.offsets.slot, (by.order or by.offsets).slot
        addresses, scalars = len(self.slots) + 1, len(self.recipe.scalars)
        numbers = f"{scalars}{np.dtype(self.adding).char}" if scalars else "x"  # an empty struct
        self.call = struct.Struct(f"{addresses}P{numbers}")
        """The start of a kernel's parameter, which each call fills: `Parameter` in tile.cuh."""

        dims, summed = problem.dims, self.recipe.summed
        self.sizes = tuple(dim.size for dim in dims)
        self.loops: Loops = tuple(range(len(dims)))
        self.reduced = tuple(i for i in self.loops if dims[i].reduced)
        self.kept = without(self.loops, self.reduced)
        self.shared = tuple(i for i in self.loops if any(not dims[i].strides[n] for n in summed))
        """The loops that the gradients are summed along."""
        self.slice_length = problem.slice_length

        self.arrays = {name: self._argument(i, name) for i, name in enumerate(problem.arguments)}
        inputs, outputs = roles.inputs(self.arrays), roles.outputs(self.arrays)
        self.element_inputs, self.slice_inputs = roles.by_element(inputs), roles.by_slice(inputs)
        self.statistics = roles.by_slice(outputs)
        self.takes_wholes = any(name.startswith("whole") for name in self.slice_inputs)
        """Whether it is given summaries of whole slices, which are settled in float64."""
        self.totals = sum(len(one.reduction.totals) for one in self.recipe.rounds)
        """The number of totals in all rounds. Without any, no round reads the elements."""
        self.element_outputs = tuple(name for name in roles.by_element(outputs) if name != "total")
        """What the last pass writes."""
        widens = dtypes.arithmetic(dtype.name) != self.real.name and "weights" not in self.arrays
        self.sums_in_float64 = widens and not self.element_outputs
        """Whether it only measures x, in a wider dtype than x needs, as `summarize` does."""
        self.channels = self._channels()
        """A narrow channels-last group's inner loops. Each channel is summed as a column."""

        self.scale_lanes = self.row.block // self.run if self.row else 0
        """The lanes whose packs share a dynamic scale, unless the whole row does."""

    def size_of(self, loops: Loops, size: int | None = None) -> int:
        """The product of the loops' sizes, with this size for loop 0 if it is given."""
        return math.prod([size if size and not i else self.sizes[i] for i in loops])

    def has_room_for_cluster(self, blocks: int) -> bool:
        """A cluster must lie within one GPC, which a small or partitioned GPU may not allow.

        The answer decides a slice's bits. So it is for a kernel that leaves room for no other, and
        not for the call's own, whose registers and shared memory may change with the batch.
        """
        kernel = runtime.kernel(source.whole_cluster(blocks, _MOST_THREADS), "whole_cluster")
        shared_bytes = self.limits.shared_bytes
        return runtime.occupancy(kernel, (_MOST_THREADS, 1), shared_bytes, blocks, self.device) > 0

    def walk(self, position: Loops, segment: Loops = ()) -> Walk:
        """The walk whose units are all other loops. Its packs lie along the innermost loop."""
        across = bool(self.loops) and self.loops[-1] not in position
        unit = without(self.loops, position + segment)
        return Walk(self.sizes, unit, position, across, self.pack, segment)

    def pooled_terms(self, walk: Walk) -> int:
        """Return how many of a round's totals go through a block's shared memory at once."""
        most = max(len(one.reduction.totals) for one in self.recipe.rounds)
        return min(most, _MOST_POOLED_TERMS) if walk.across else 1

    def innermost(self, loops: Loops) -> Loops:
        """Those of the loops that no other lies inside."""
        return self.loops[max(without(self.loops, loops), default=-1) + 1 :]

    def named(self, names: Iterable[str]) -> dict[str, DeviceArray]:
        return {name: self.arrays[name] for name in names}

    def operands_spanning_slices(self) -> tuple[str, ...]:
        """The operands that have a value for each element of a slice."""
        operands = (name for name in self.element_inputs if ROLES[name].span is Span.OPERAND)
        return tuple(n for n in operands if all(self.arrays[n].strides[i] for i in self.reduced))

    def in_scratch(
        self, c_type: str, size: int, loops: Loops, offset: str, piece_stride: str = ""
    ) -> DeviceArray:
        """A dense array with an item of so many bytes along these loops."""
        strides = tuple(
            size * self.size_of(loops[loops.index(i) + 1 :]) if i in loops else 0
            for i in self.loops
        )
        start = f"p.scratch + {offset}"
        return DeviceArray(c_type, size, WIDEST_ACCESS, c_type, strides, start, piece_stride)

    def _argument(self, index: int, name: str) -> DeviceArray:
        _, dtype, alignment = self.problem.arguments[name]
        strides = tuple(dim.strides[name] for dim in self.problem.dims)
        form, start = self.recipe.format, f"p.addresses[{index}]"
        packed = name == "out" and form and form.packed
        c_type = source.C_TYPES[dtypes.PAIRS if packed else dtype.name]
        if name == "index":
            return DeviceArray("NoItem", 1, WIDEST_ACCESS, "ElementIndex", strides, start)
        accumulates = name in self.recipe.accumulated
        value = "double" if accumulates else source.C_TYPES[self._read_as(name)]
        rows = None
        if name == "scale_out" and form and form.tiled:
            rows = (*(dim.strides["index"] // self.sizes[-1] for dim in self.problem.dims[:-1]), 0)
        return DeviceArray(
            c_type, dtype.itemsize, alignment, value, strides, start, "", accumulates, rows
        )

    def _run(self, dtype: str) -> int:
        """Whatever its dtype, a run takes eight registers or fewer."""
        if dtypes.arithmetic(dtype) == "float64":
            return 2
        return min(2 * WIDEST_ACCESS // self.real.itemsize, WIDEST_ACCESS // self.itemsize)

    def _read_as(self, name: str) -> str:
        """A residual's add, and the caller's own statistics, keep the digits of a float64."""
        if name in self.recipe.integers:
            return "int64"
        if name in self.recipe.added_arrays:
            return self.adding
        is_given = ROLES[name].span is Span.SLICES and ROLES[name].broadcasts
        return self._widest(roles.by_slice(roles.inputs(self.recipe.arrays)) if is_given else ())

    def _widest(self, names: Iterable[str]) -> str:
        of_arrays = (self.problem.arguments[name].dtype.name for name in names)
        return dtypes.widest_arithmetic([self.recipe.arithmetic, *of_arrays])

    def _channels(self) -> Loops:
        if self.row:
            return ()
        inner = self.innermost(self.reduced)
        narrow = self.size_of(inner) * self.itemsize < self.settings.wide_group_bytes
        pixels = self.slice_length // self.size_of(inner)
        return inner if narrow and pixels >= self.settings.long_run else ()
