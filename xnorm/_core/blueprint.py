"""All that the plans of one call share: where its arrays lie, and one backend's kernels."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xnorm._core import dtypes, geometry
from xnorm._core.call import Array, Shape
from xnorm._core.functions import Function
from xnorm._core.geometry import MOST_ALIGNMENT, Problem, View
from xnorm._core.interfaces import Layout, Library, Program
from xnorm._graph.recipe import Recipe


class Hazard(NamedTuple):
    """An array that the call writes, and another that it must not spoil."""

    written: str
    other: str
    may_coincide: bool
    """Whether the two may be the very same memory."""


class Blueprint:
    """`CallBlueprint` fills it for a built-in function, and `GraphBlueprint` for a fused one."""

    result: Callable[[Sequence[Array]], Any]
    """Makes the call's result from the arrays by slot."""
    outputs: Callable[[Sequence[Array]], Any]

    def __init__(
        self,
        library: Library,
        function: Function,
        names: Sequence[str],
        by_slot: Sequence[Layout | None],
    ) -> None:
        self.library, self.function, self.names = library, function, names
        self.layouts = {name: one for name, one in zip(names, by_slot, strict=True) if one}
        self.device = self.layouts[names[0]].device
        self.stream = library.streamer(self.device)
        self.slots = {name: names.index(name) for name in self.layouts}
        self.given = dict(self.slots)
        self.written: tuple[str, ...] = ()
        self.hazards: list[Hazard] = []
        self.new: list[str] = []
        """The arrays to allocate. Their slots follow the caller's."""
        self.problems: list[Problem] = []
        self.programs: list[Callable[[int], Program]] = []
        self.filled: dict[str, float] = {}
        """The outputs that no kernel writes, as x is empty, each with its value."""

    def allocate(self, name: str, shape: Shape, dtype_name: str, order: Sequence[int]) -> None:
        dtype = dtypes.numpy_dtype(dtype_name)
        strides = geometry.dense_strides(shape, dtype.itemsize, order)
        self.layouts[name] = Layout(shape, strides, dtype, self.device, MOST_ALIGNMENT)
        self.slots[name] = len(self.names) + len(self.new)
        self.new.append(name)

    def problem(
        self, recipe: Recipe, shape: Shape, reduced: Sequence[int], views: Mapping[str, View]
    ) -> Problem:
        arguments = {name: views[name].argument for name in sorted(views)}
        dims = geometry.loops(shape, reduced, {n: views[n].strides for n in arguments}, recipe)
        num_threads = getattr(self.library, "num_threads", None)
        return Problem(self.function.name, recipe, arguments, dims, self.device, num_threads)

    def append(self, problem: Problem, has_batch: bool = True) -> None:
        prepare = self.library.backend(self.device).prepare
        self.problems.append(problem)
        if not has_batch:
            program_at = prepare(problem)
            self.programs.append(lambda _: program_at(problem.outer_size))
        elif not problem.recipe.rounds and len(problem.dims) == 1:
            # A batch has merged into the one loop, whose length decides how it is cut.
            self.programs.append(lambda size: prepare(problem.resized(size))(size))
        else:
            self.programs.append(prepare(problem))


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
