"""A checked call, bound to memory layouts and to one backend's kernels."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from xnorm._core import checks, dtypes, geometry, memory, passes, roles
from xnorm._core.call import Array, Call, Shape, Spec
from xnorm._core.geometry import MOST_ALIGNMENT, Argument, Problem
from xnorm._core.interfaces import Layout, Library, Program
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._graph.recipe import Recipe
from xnorm._math.formulas import Norm


class Hazard(NamedTuple):
    """An array that the call writes, and another that it must not spoil."""

    written: str
    other: str
    may_coincide: bool
    """Whether the two may be the very same memory."""


class _View(NamedTuple):
    """An array as one pass sees it."""

    argument: Argument
    strides: Shape


def checked(request: Request, by_slot: Sequence[Layout | None]) -> Call:
    """The call with these layouts, or the error that says what is wrong with it."""
    layouts = request.by_name(by_slot)
    specs = {name: Spec(one.shape, dtypes.name_of(one.dtype)) for name, one in layouts.items()}
    call = checks.check(request, specs)
    devices = {name: "cpu" if one.device is None else one.device for name, one in layouts.items()}
    memory.check_devices(call.function, devices)
    for name in roles.written(layouts):
        shape, strides, dtype, _, _, writable = layouts[name]
        if not writable:
            memory.refuse_read_only(call.function, name)
        memory.check_elements_apart(call.function, name, shape, strides, dtype.itemsize)
    return call


class Blueprint:
    """All that the plans of one call share, whatever the size of its batch."""

    def __init__(self, library: Library, call: Call, by_slot: Sequence[Layout | None]) -> None:
        self.library, self.call, self.request = library, call, call.request
        self.names = call.request.slots()
        self.layouts: dict[str, Layout] = call.request.by_name(by_slot)
        self.empty = 0 in call.shape
        self.device = self.layouts["x"].device
        self.slots = {name: self.names.index(name) for name in self.layouts}
        self.given = dict(self.slots)
        self.written = roles.written(self.layouts)
        self.hazards = [] if self.empty else list(self._hazards())

        self.new: list[str] = []
        """The arrays to allocate. Their slots follow the caller's."""
        for name in call.outputs:
            self._place(name)
        self.problems: list[Problem] = []
        self.programs: list[Callable[[int], Program]] = []
        if not self.empty:
            self._plan_passes()
        self.stream = library.streamer(self.device)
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
        self._allocate(output, shape, dtype, order)

    def _allocate(self, name: str, shape: Shape, dtype_name: str, order: Sequence[int]) -> None:
        dtype = dtypes.numpy_dtype(dtype_name)
        strides = geometry.dense_strides(shape, dtype.itemsize, order)
        self.layouts[name] = Layout(shape, strides, dtype, self.device, MOST_ALIGNMENT)
        self.slots[name] = len(self.names) + len(self.new)
        self.new.append(name)

    def _plan_passes(self) -> None:
        call, recipe = self.call, self.call.recipe
        if recipe.format and recipe.format.tiled and self.device is None:
            self._zero_padding(recipe.format.blocks(call.shape[-1]))
        shapes = passes.summed_to({name: call.summed_shape(name) for name in recipe.summed})
        partial = {n: f"partial_{n}" for n, shape in shapes.items() if shape != call.aligned[n]}
        for name, sums in partial.items():
            self._allocate(sums, shapes[name], recipe.arithmetic, range(len(call.shape)))
            self.call = replace(self.call, aligned={**self.call.aligned, sums: shapes[name]})
        for each in passes.over_x(recipe, shapes, partial):
            views = {name: self._view(partial.get(name, name)) for name in each.arrays}
            over_x = self._problem(each, call.shape, call.reduced, views)
            self._append(over_x)
            for name in (name for name in each.summed if name in partial):
                folding = self._folding(name, partial[name])
                self._append(folding, has_batch=over_x.dims[0].strides[name] != 0)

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
        return self._problem(recipe, shape, (), {"x": source, "dy": source, "dbias": target})

    def _zero_padding(self, blocks: int) -> None:
        """The host's kernels leave the places that fill the last tiles of scales. CUDA's do not."""
        shape, (argument, strides) = self.call.aligned["scale_out"], self._view("scale_out")
        if shape[-1] != math.prod(self.call.shape[:-1]) * blocks:
            bits = dtypes.numpy_dtype("uint8" if argument.dtype.itemsize == 1 else "float32")
            view = _View(argument._replace(dtype=bits), strides)
            recipe = passes.zeroing(self.call.recipe)
            self._append(self._problem(recipe, shape, (), {"x": view, "out": view}))

    def _view(self, name: str) -> _View:
        if name == "index":
            return _View(Argument(0, dtypes.numpy_dtype("uint8"), 1), self.call.index_strides)
        layout, bits_of = self.layouts[name], self.call.bits_of.get(name)
        dtype = dtypes.numpy_dtype(bits_of) if bits_of else layout.dtype
        argument = Argument(self.slots[name], dtype, layout.alignment)
        return _View(argument, self._aligned_strides(name))

    def _problem(
        self, recipe: Recipe, shape: Shape, reduced: Sequence[int], views: Mapping[str, _View]
    ) -> Problem:
        arguments = {name: views[name].argument for name in sorted(views)}
        dims = geometry.loops(shape, reduced, {n: views[n].strides for n in arguments}, recipe)
        num_threads = getattr(self.library, "num_threads", None)
        return Problem(self.call.function.name, recipe, arguments, dims, self.device, num_threads)

    def _append(self, problem: Problem, has_batch: bool = True) -> None:
        prepare = self.library.backend(self.device).prepare
        self.problems.append(problem)
        if not has_batch:
            program_at = prepare(problem)
            self.programs.append(lambda _: program_at(problem.outer_size))
        elif problem.recipe.norm is Norm.NONE and len(problem.dims) == 1:
            # A batch has merged into the one loop, whose length decides how it is cut.
            self.programs.append(lambda size: prepare(problem.resized(size))(size))
        else:
            self.programs.append(prepare(problem))

    def _aligned_strides(self, name: str) -> Shape:
        layout = self.layouts[name]
        return geometry.aligned_strides(layout.shape, layout.strides, self.call.aligned[name])


def picker(pattern: Any) -> Callable[[Sequence[Array]], Any]:
    """What turns a nest of tuples, of slots and Nones, into the same nest of arrays."""
    if pattern is None:
        return lambda arrays: None
    if isinstance(pattern, int):
        return operator.itemgetter(pattern)
    kind = type(pattern)
    if any(isinstance(part, tuple) for part in pattern):
        parts = [picker(part) for part in pattern]
        return lambda arrays: tuple([part(arrays) for part in parts])
    if len(pattern) < 2:
        slots = slice(pattern[0], pattern[0] + 1) if pattern and pattern[0] is not None else None
        return operator.itemgetter(slots) if slots else lambda arrays: pattern
    flat = operator.itemgetter(*(-1 if slot is None else slot for slot in pattern))
    if kind is tuple and None not in pattern:
        return flat
    return lambda arrays: tuple.__new__(kind, flat((*arrays, None)))
