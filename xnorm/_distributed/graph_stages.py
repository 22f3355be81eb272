"""The stages of a graph's kernels. A piece's arrays have an axis for each label, in order."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import array_api_compat as compat

from xnorm._core import graph_plan, plan, roles
from xnorm._core.call import Array, Scalars, Shape
from xnorm._core.functions import Function
from xnorm._core.graph_function import GraphFunction, Port
from xnorm._core.interfaces import Library
from xnorm._distributed.stages import Arrays, Merging, Stage, stacked
from xnorm._generic import rounds
from xnorm._generic.math import ArrayMath
from xnorm._generic.rounding import rounded
from xnorm._graph.graph_recipe import GraphRecipe
from xnorm._graph.nodes import OFFSETS, ORDER, Grouped, Labels, NodeGraph
from xnorm._graph.scheduling import Kernel, Schedule

OnPiece: TypeAlias = Callable[["PieceKernel", Arrays, Shape, Scalars], Sequence[Array]]
"""Gives a kernel's outputs on a piece of this shape."""


class Operand(NamedTuple):
    """An array of a kernel."""

    array: str
    """The array's name in the schedule."""
    labels: Labels
    dtype: str


class SplitKernel(NamedTuple):
    domain: Labels
    over: Labels
    operands: Mapping[str, Operand]
    """By the names that the stages know."""
    stages: list[Stage]
    summed: tuple[str, ...]
    """The outputs of which each piece gives a part, to be added and then rounded."""
    index_strides: Shape | None
    """If there is dropout, its index's step along each label. They make `first_index`."""
    token: str
    """What it computes, in the same words in every process."""


def split_kernels(
    function: GraphFunction, cut: Labels, numbers: Scalars, on_piece: OnPiece
) -> Iterator[SplitKernel]:
    """Yield the kernels, for arrays that lie in pieces along the labels that are `cut`."""
    schedule, arithmetic = function.scheduled(cut), function.graph.arithmetic
    ports = {**function.inputs, **function.outputs}
    known = {name: Operand(name, port.node.labels, port.dtype) for name, port in ports.items()}
    known |= {name: Operand(name, own, arithmetic) for name, own in schedule.temporaries.items()}
    if by := function.graph.grouped:
        known = {name: one._replace(labels=by.spanned(one.labels)) for name, one in known.items()}
    for kernel in schedule.kernels:
        if by and by.element not in kernel.over:
            kernel = kernel._replace(domain=(*sorted(by.spanned(frozenset(kernel.domain))),))
        operands = {name: known[array] for name, array in kernel.arrays.items() if array}
        domain = frozenset(kernel.domain)
        summed = tuple(n for n in kernel.recipe.summed if cut & domain - operands[n].labels)
        parts = operands | {name: operands[name]._replace(dtype=arithmetic) for name in summed}
        make = _Stages(function, kernel, parts, (*numbers, *schedule.counts), on_piece)
        stages = make.split() if kernel.over & cut else [make.together()]
        steps = kernel.index_labels is not None and function.steps(kernel.index_labels)
        strides = None if steps is False else tuple(steps.get(n, 0) for n in sorted(function.sizes))
        recipe, over = kernel.recipe, kernel.over
        token = repr((recipe.text, recipe.scalars, arithmetic, make.numbers, sorted(over), strides))
        yield SplitKernel(domain, over, operands, stages, summed, strides, token)


@dataclass(frozen=True)
class _Stages:
    function: GraphFunction
    kernel: Kernel
    operands: Mapping[str, Operand]
    numbers: Scalars
    on_piece: OnPiece

    def together(self) -> Stage:
        return self._stage("together", self.operands)

    def split(self) -> list[Stage]:
        recipe, names = self.kernel.recipe, self.operands
        given = roles.by_slice(roles.inputs(names))
        # Each round's summary, as the kernels that run one round alone see it.
        summaries = replace(recipe, arrays=recipe.arrays | {"piece0_0"}).summaries
        readings = [one.reads for one in recipe.rounds if one.reduction.totals]
        stages, wholes = [], list[str]()
        for i, (reduction, reads) in enumerate(zip(summaries, readings, strict=True)):
            fields = [f"{i}_{field}" for field in range(len(reduction.empty))]
            own = [name for name in names if name in ("x", *reads, *given)]
            stage = self._stage(f"round{i}", [*own, *wholes, *[f"piece{n}" for n in fields]])
            stages.append(stage._replace(gives=(), merging=Merging(reduction, recipe.arithmetic)))
            wholes += [f"whole{n}" for n in fields]
        if statistics := roles.by_slice(roles.outputs(names)):
            stages.append(self._stage("statistics", [*given, *wholes, *statistics], False))
        if recipe.stored or recipe.summed:
            stages.append(
                self._stage("apply", [*[n for n in names if n not in statistics], *wholes])
            )
        return stages

    def _stage(self, label: str, names: Collection[str], by_element: bool = True) -> Stage:
        function, (recipe, domain, over, _, index) = self.function, self.kernel
        of_slices = Operand("", frozenset(domain) - over, "float64")
        ports = tuple((name, *self.operands.get(name, of_slices)[1:]) for name in names)
        if not by_element:
            domain, index = tuple(label for label in domain if label not in over), None
        indices = () if index is None else ("index", "first_index")
        summed = tuple(name for name in recipe.summed if name in names)
        recipe = replace(recipe, arrays=frozenset(["x", *names, *indices]), summed=summed)
        sizes = tuple(sorted(function.sizes.items()))
        by, groups = function.graph.grouped, {}
        if by and by_element and by.element in over:
            groups = {n: port for n, port in function.inputs.items() if n in (OFFSETS, ORDER)}
            ports += tuple((n, frozenset(axes[0]), dtype) for n, (_, axes, dtype) in groups.items())
        kernel = PieceKernel(
            function.function, recipe, sizes, domain, over, index, ports, by if groups else None
        )
        run = functools.partial(_run, self.on_piece, kernel, self.numbers)
        return Stage(
            label, run, (*roles.inputs(names), *indices[1:], *groups), roles.outputs(names)
        )


def _run(
    on_piece: OnPiece,
    kernel: "PieceKernel",
    numbers: Scalars,
    arrays: Arrays,
    shape: Shape,
    *summaries: Array,
) -> Arrays:
    wholes = {f"whole{i}_{j}": v for i, own in enumerate(summaries) for j, v in enumerate(own)}
    found = on_piece(kernel, {**arrays, **wholes}, shape, numbers)
    outputs = dict(zip(kernel.outputs, found, strict=True))
    return {"summary": stacked(found)} if kernel.outputs[0].startswith("piece") else outputs


@dataclass(frozen=True)
class PieceKernel:
    """One kernel, for pieces of any shape. Unlike a graph, it can be sent to another process."""

    function: Function
    recipe: GraphRecipe
    sizes: tuple[tuple[int, int], ...]
    """Each label, and its size in the whole arrays."""
    domain: tuple[int, ...]
    over: Labels
    index_labels: tuple[int, ...] | None
    ports: tuple[tuple[str, Labels, str], ...]
    """Each array's name, labels and dtype."""
    grouped: Grouped | None
    """If its slices are groups. The piece's own offsets and order are then among the arrays."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return roles.outputs(name for name, *_ in self.ports if name in self.recipe.arrays)

    def outputs_of(
        self, library: Library | None, like: Array, arrays: Arrays, shape: Shape, numbers: Scalars
    ) -> Sequence[Array]:
        """Return the outputs. Without a library that can run it, the kernel's formulas do."""
        function, xp = _function(self, shape), compat.array_namespace(like)
        if library and function.inputs:
            given = (*[arrays[name] for name in function.inputs], *[None] * len(function.outputs))
            if found := graph_plan.find(library, function, library.describe(given)):
                return found.outputs(given, numbers)
        m, labels = ArrayMath(xp, self.recipe.arithmetic, compat.device(like)), dict(self.sizes)
        domain, groups = frozenset(self.domain), None
        if by := self.grouped:
            domain, groups = by.spanned(domain), rounds.segments_of(m, by, function.sizes, arrays)
        shape = tuple(function.sizes[label] if label in domain else 1 for label in labels)
        at = {**arrays, **dict(zip(self.recipe.scalars, numbers, strict=True))}
        if self.index_labels is not None:
            steps = function.steps(self.index_labels)
            at["index"] = m.words.index(self.function, shape, [steps.get(n, 0) for n in labels])
        axes = tuple(axis for axis, label in enumerate(labels) if label in self.over)
        shapes = {name: function.shape(port.axes) for name, port in function.outputs.items()}
        values = rounds.outputs(m, function.kernel.recipe, at, shape, axes, shapes, groups)
        return [rounded(m, values[n], p.dtype, p.dtype) for n, p in function.outputs.items()]


@dataclass(frozen=True, eq=False, kw_only=True)
class _PieceFunction(GraphFunction):
    """A kernel on a piece of one shape. Its graph has only the arrays."""

    kernel: Kernel
    whole: Mapping[int, int]

    def scheduled(self, cut: Labels) -> Schedule:
        return Schedule((self.kernel,), {}, ())

    def steps(self, labels: Sequence[int]) -> dict[int, int]:
        return GraphFunction.steps(replace(self, sizes=self.whole), labels)


@functools.lru_cache(maxsize=plan.MOST_BLUEPRINTS)
def _function(own: PieceKernel, shape: Shape) -> _PieceFunction:
    m, whole = NodeGraph(own.recipe.arithmetic, own.grouped), dict(own.sizes)
    ports = {
        name: Port(m.input(name, labels), tuple((n,) * (n in labels) for n in whole), dtype)
        for name, labels, dtype in own.ports
    }
    if own.index_labels is not None:
        ports["first_index"] = Port(m.input("first_index", ()), (), "int64")
    arrays = {"x": None} | {name: name for name in ports if name in own.recipe.arrays}
    # A copy of the recipe, as what it caches cannot be pickled.
    kernel = Kernel(replace(own.recipe), own.domain, own.over, arrays, own.index_labels)
    outputs = {name: ports[name] for name in own.outputs}
    inputs = {name: port for name, port in ports.items() if name not in outputs}
    sizes = dict(zip(whole, shape, strict=True))
    return _PieceFunction(own.function, m, sizes, inputs, (), outputs, kernel=kernel, whole=whole)
