"""From a fused function's `Program` to one by groups, if it means the same on every group."""

import copy
import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from xnorm._api.fusion.errors import refusal
from xnorm._api.fusion.lowering import Program
from xnorm._api.groups.tracing import HIDDEN, whole_axes
from xnorm._core import dtypes, process
from xnorm._core.graph_function import GraphFunction
from xnorm._core.grouping import GROUP, GroupShape, with_groups
from xnorm._core.plan import CACHES, MOST_BLUEPRINTS
from xnorm._graph.nodes import Node, NodeGraph, needed
from xnorm._graph.shapes import Label


class Survey(NamedTuple):
    """What a program does with the axes of x, its first array."""

    reduced: tuple[int, ...]
    partners: tuple[tuple[str, int, int], ...]
    """Each other argument's axis that broadcasts to one of x, though the function never meets the
    two, as y's first does in `y - x.mean(0)`. It has the word, the axis, and the axis of x.
    """


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def survey(program: Program, x: str) -> Survey:
    described, partners = program.described, list[tuple[str, int, int]]()
    of_x = described[x]
    along = [{*axis} for axis in of_x.axes]
    for word, own in described.items():
        for back in range(1, min(len(own.shape), len(of_x.shape)) + 1):
            axis, other = own.axes[-back], of_x.axes[-back]
            is_alike = axis and own.shape[-back] == of_x.shape[-back] and word.startswith("array")
            if is_alike and not {*axis} & (_beside(program, other) | {*of_x.labels}):
                partners.append((word, len(own.shape) - back, len(of_x.shape) - back))
                along[-back] |= {*axis}
    over = _reduced(program.graph_function)
    reduced = [i for i, axis in enumerate(along) if any(one.number in over for one in axis)]
    return Survey(tuple(reduced), tuple(partners))


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def cut_axes(program: Program, x: str, axis: int) -> dict[str, dict[int, bool]]:
    """Return each argument's axes that may be cut, and whether each is known to be."""
    described = program.described
    element, length = {*described[x].axes[axis]}, described[x].shape[axis]
    others = _beside(program, element) - element
    return {
        word: {
            i: not element.isdisjoint(labels)
            for i, labels in enumerate(own.axes)
            if element & {*labels} or (own.shape[i] == length and others.isdisjoint(labels))
        }
        for word, own in described.items()
        if word.startswith("array")
    }


class Cut(NamedTuple):
    """A program that may be cut along a label."""

    program: Program
    x: str
    element: Label
    has_statistics: bool
    """Whether a result has a value for each group."""


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def checked(program: Program, x: str, axis: int, of_built_ins: frozenset[str]) -> Cut:
    """Refuse a function whose meaning on whole arrays is not that on a group's elements."""
    described, labels = program.described, program.described[x].axes[axis]
    if len(labels) > 1:
        raise ValueError("with by, a reshape may not split the cut axis")
    (element,) = labels
    for word, (operation, literals, words) in program.lines.items():
        if operation == "slice" and element in (array := described[words[0]]).labels:
            whole = whole_axes(literals, len(array.shape))
            if not any(array.axes[i] == (element,) for i in whole):
                raise refusal(word, "with by, a slice must take the cut axis whole", ValueError)
        if operation in ("reshape", "broadcast") and word not in of_built_ins:
            for size, own in zip(literals, described[word].axes, strict=True):
                if size != "-1" and size.startswith(HIDDEN) != (element in own):
                    need = "give the cut axis's size, and no other, as -1 or from an array's shape"
                    raise refusal(word, f"with by, a new shape must {need}", ValueError)
    known = _beside(program, labels)
    for word in (*program.sources, *program.lines):
        if any(one.size == element.size and one not in known for one in described[word].labels):
            raise ValueError(
                f"an array has an axis as long as the cut one, {element.size}, that never meets "
                "x, so by may or may not cut it: pass it in a shape that broadcasts to x"
            )
    ports = program.graph_function.outputs.values()
    statistics = [port.node for port in ports if element.number not in port.node.labels]
    over = {label for node in needed(statistics) for label in node.over or ()}
    return Cut(program, x, element, element.number in over)


@functools.lru_cache(maxsize=MOST_BLUEPRINTS)
def grouped(cut: Cut, groups: GroupShape, length: int, has_empty: bool) -> Program:
    """Return the program by these groups, for an axis of this length."""
    program, element = copy.copy(cut.program), cut.element.number
    x_axes = tuple(tuple(one.number for one in axis) for axis in program.described[cut.x].axes)

    @functools.cache
    def in_arithmetic(arithmetic: str) -> GraphFunction:
        with process.preparing:
            function = cut.program.lowered(NodeGraph(arithmetic, groups.along(element)))
            function = replace(function, sizes={**function.sizes, element: length})
            return with_groups(function, groups, x_axes)

    for word, port in zip(program.results, program.graph_function.outputs.values(), strict=True):
        if program.dtypes[word] not in dtypes.FLOATS:
            for cause in _without_value(port.node.labels, needed([port.node]), element):
                if groups.has_rest if cause == _UNLABELLED else has_empty:
                    need = f"the result must hold floats, since {cause}"
                    raise refusal(word, f"{need}, got {program.dtypes[word]}")
    program.in_arithmetic = in_arithmetic  # type: ignore[method-assign]
    function = program.graph_function = in_arithmetic(program.arithmetic)
    visible = replace(function, sizes={**function.sizes, GROUP: groups.count - groups.has_rest})
    shapes = [visible.shape(port.axes) for port in function.outputs.values()]
    program.shapes = dict(zip(program.results, shapes, strict=True))
    return program


CACHES += [survey, cut_axes, checked, grouped]

_UNLABELLED = "an element without a label gives NaN"


def _without_value(labels: Collection[int], nodes: list[Node], element: int) -> Iterator[str]:
    if element in labels:
        yield _UNLABELLED
    elif any(node.operation != "sum" and element in (node.over or ()) for node in nodes):
        yield "an empty group has no such statistic"


def _beside(program: Program, axis: Collection[Label]) -> set[Label]:
    """Return the labels of every value that has one of these. Two of a value are two axes."""
    values = [{*one.labels} for one in program.described.values()]
    return {label for labels in values if not labels.isdisjoint(axis) for label in labels}


def _reduced(function: GraphFunction) -> set[int]:
    nodes = needed([port.node for port in function.outputs.values()])
    return {label for node in nodes for label in node.over or ()}
