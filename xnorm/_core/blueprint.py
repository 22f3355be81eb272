"""A checked call, bound to memory layouts and to one backend's kernels."""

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
from xnorm._math.formulas import Norm
from xnorm._math.recipe import Recipe


class Hazard(NamedTuple):
    """An array that the call writes, and another that it must not spoil."""

    written: str
    other: str
    may_coincide: bool
    """Whether the two may be the very same memory."""


def checked(request: Request, by_slot: Sequence[Layout | None]) -> Call:
    """The call with these layouts, or the error that says what is wrong with it."""
    layouts = request.by_name(by_slot)
    specs = {name: Spec(one.shape, one.dtype.name) for name, one in layouts.items()}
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
        return self._aligned_strides(name), self.layouts[name].dtype.itemsize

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
        shapes = passes.summed_to({name: call.aligned[name] for name in recipe.summed})
        partial = {n: f"partial_{n}" for n, shape in shapes.items() if shape != call.aligned[n]}
        for name, sums in partial.items():
            self._allocate(sums, shapes[name], recipe.arithmetic, range(len(call.shape)))
            self.call = replace(self.call, aligned={**self.call.aligned, sums: shapes[name]})
        for each in passes.over_x(recipe, shapes, partial):
            over_x = self._problem(each, call.shape, call.reduced, partial)
            self._append(over_x)
            for name in (name for name in each.summed if name in partial):
                held_in = {"x": partial[name], "dy": partial[name], "dbias": name}
                folding = self._problem(passes.folding(recipe, name), shapes[name], (), held_in)
                self._append(folding, has_batch=over_x.dims[0].strides[name] != 0)

    def _problem(
        self, recipe: Recipe, shape: Shape, reduced: Sequence[int], held_in: Mapping[str, str]
    ) -> Problem:
        """`held_in` names the call's array for each of the recipe's that has another name."""
        arguments, strides = {}, {}
        for name in sorted(recipe.arrays):
            layout = self.layouts[holder := held_in.get(name, name)]
            arguments[name] = Argument(self.slots[holder], layout.dtype, layout.alignment)
            strides[name] = self._aligned_strides(holder)
        dims = geometry.loops(shape, reduced, strides, recipe.source)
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
