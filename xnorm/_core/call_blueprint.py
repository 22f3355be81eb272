"""A checked call, bound to memory layouts and to one backend's kernels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from xnorm._core import checks, dtypes, geometry, memory, passes, process, roles
from xnorm._core.blueprint import Blueprint, Hazard, picker
from xnorm._core.call import Call, Scalars, Shape, Spec
from xnorm._core.geometry import Argument, Problem, View
from xnorm._core.interfaces import Layout, Library, Program
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span


def checked(request: Request, by_slot: Sequence[Layout | None]) -> Call:
    """The call with these layouts, or the error that says what is wrong with it."""
    layouts = request.by_name(by_slot)
    specs = {name: Spec(one.shape, dtypes.name_of(one.dtype)) for name, one in layouts.items()}
    call = checks.check(request, specs)
    memory.check_layouts(call.function, layouts, roles.written(layouts))
    return call


class CallBlueprint(Blueprint):
    def __init__(self, library: Library, call: Call, by_slot: Sequence[Layout | None]) -> None:
        super().__init__(library, call.function, call.request.slots(), by_slot)
        self.call, self.empty = call, 0 in call.shape
        self.serves_any_batch = not self.empty
        self.written = roles.written(self.layouts)
        self.hazards = [] if self.empty else list(self._hazards())
        for name, (shape, _) in call.outputs.items():
            self._place(name)
            stays = name in call.recipe.accumulated or ROLES[name].updates
            if self.empty and 0 not in shape and not stays:
                self.filled[name] = call.when_empty(name)
        if not self.empty:
            (self._plan_graph if call.is_graph else self._plan_passes)()
        outputs = {name: self.slots[name] for name in call.outputs}
        self.outputs = picker(tuple(outputs.values()))
        self.result = picker(call.request.result(outputs))

    def _hazards(self) -> Iterator[Hazard]:
        read = [n for n in self.layouts if n in self.call.recipe.arrays and n not in self.written]
        for i, name in enumerate(self.written):
            yield from (Hazard(name, other, False) for other in self.written[i + 1 :])
            for other in read:
                # A total is stored before the rest is read, and out after all but the statistics.
                if name == "total":
                    in_time = other in ("x", "residual")
                else:
                    in_time = name == "out" and ROLES[other].span is not Span.SLICES
                yield Hazard(name, other, in_time and self._elements(name) == self._elements(other))

    def _elements(self, name: str) -> object:
        """Equal for two arrays at one address if they hold each element in the same bytes."""
        width = self.call.aligned[name][-1:]
        return self._aligned_strides(name), width, self.layouts[name].dtype.itemsize

    def _place(self, output: str) -> None:
        holder = roles.holder_of(output)
        if holder in self.given:
            self.layouts[output], self.slots[output] = self.layouts[holder], self.slots[holder]
            return
        x, (shape, dtype) = self.layouts["x"], self.call.outputs[output]
        like_x = self.call.lies_as_x(output)
        order = geometry.memory_order(x.shape, x.strides) if like_x else range(len(shape))
        self.allocate(output, shape, dtype, order)

    def _plan_graph(self) -> None:
        function = process.imported("xnorm._core.call_graph").function_of(self.call)
        kernels = process.imported("xnorm._core.graph_kernels").GraphKernels(self, function)
        self.serves_any_batch = len(function.schedule.kernels) == 1
        kernels.append(self.call.bits_of, self.serves_any_batch)
        if "out" not in kernels.stored_last:
            self.hazards = [hazard._replace(may_coincide=False) for hazard in self.hazards]
        if counts := function.schedule.counts:
            self.programs = [functools.partial(_with_counts, at, counts) for at in self.programs]

    def _plan_passes(self) -> None:
        call, recipe = self.call, self.call.recipe
        if recipe.format and recipe.format.tiled and self.device is None:
            self._zero_padding(recipe.format.blocks(call.shape[-1]))
        shapes = passes.summed_to({name: call.summed_shape(name) for name in recipe.summed})
        partial = {n: f"partial_{n}" for n, shape in shapes.items() if shape != call.aligned[n]}
        for name, sums in partial.items():
            self.allocate(sums, shapes[name], recipe.arithmetic, range(len(call.shape)))
            self.call = replace(self.call, aligned={**self.call.aligned, sums: shapes[name]})
        for each in passes.over_x(recipe, shapes, partial):
            views = {name: self._view(partial.get(name, name)) for name in each.arrays}
            over_x = self.problem(each, call.shape, call.reduced, views)
            self.append(over_x)
            for name in (name for name in each.summed if name in partial):
                folding = self._folding(name, partial[name])
                self.append(folding, has_batch=over_x.dims[0].strides[name] != 0)

    def _folding(self, gradient: str, sums: str) -> Problem:
        """A table's sums are for a whole row, of which it takes the rotated pairs or elements."""
        shape, rotation = self.call.aligned[sums], self.call.recipe.rotation
        source, target = self._view(sums), self._view(gradient)
        if rotation and (table := ROLES[gradient].gradient_of) in rotation.tables:
            entries, step = self.call.aligned[gradient][-1], source.strides[-1]
            shape = (*shape[:-1], 1 + (table in rotation.by_pair), entries)
            interleaves = rotation.interleaved and table in rotation.by_pair
            steps = (step, 2 * step) if interleaves else (entries * step, step)
            source = source._replace(strides=(*source.strides[:-1], *steps))
            target = target._replace(strides=(*target.strides[:-1], 0, target.strides[-1]))
        recipe = passes.folding(self.call.recipe, gradient)
        return self.problem(recipe, shape, (), {"x": source, "dy": source, "dbias": target})

    def _zero_padding(self, blocks: int) -> None:
        """The host's kernels leave the places that fill the last tiles of scales. CUDA's do not."""
        shape, (argument, strides) = self.call.aligned["scale_out"], self._view("scale_out")
        if shape[-1] != math.prod(self.call.shape[:-1]) * blocks:
            bits = dtypes.numpy_dtype("uint8" if argument.dtype.itemsize == 1 else "float32")
            view = View(argument._replace(dtype=bits), strides)
            recipe = passes.zeroing(self.call.recipe)
            self.append(self.problem(recipe, shape, (), {"x": view, "out": view}))

    def _view(self, name: str) -> View:
        if name == "index":
            return View(Argument(0, dtypes.numpy_dtype("uint8"), 1), self.call.index_strides)
        layout, bits_of = self.layouts[name], self.call.bits_of.get(name)
        dtype = dtypes.numpy_dtype(bits_of) if bits_of else layout.dtype
        argument = Argument(self.slots[name], dtype, layout.alignment)
        return View(argument, self._aligned_strides(name))

    def _aligned_strides(self, name: str) -> Shape:
        layout = self.layouts[name]
        return geometry.aligned_strides(layout.shape, layout.strides, self.call.aligned[name])


def _with_counts(program_at: Callable[[int], Program], counts: Scalars, size: int) -> Program:
    """Return a program that passes these numbers after the call's own."""
    run, scratch_bytes = program_at(size)
    return Program(lambda at, numbers, stream: run(at, (*numbers, *counts), stream), scratch_bytes)
