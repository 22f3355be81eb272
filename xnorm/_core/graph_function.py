"""A graph as a function of arrays, at fixed shapes and dtypes. Its derivative is another one."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from xnorm._core import dtypes, process
from xnorm._core.call import Shape
from xnorm._core.functions import Function
from xnorm._graph.gradients import gradients
from xnorm._graph.nodes import NO_LABELS, Labels, Node, NodeGraph
from xnorm._graph.scheduling import Schedule, scheduled

Axes: TypeAlias = tuple[tuple[int, ...], ...]
"""The labels along each axis of an array, outermost first. An axis of one element needs none."""


class Port(NamedTuple):
    """An input or an output. Its node has just the labels of its axes."""

    node: Node
    axes: Axes
    dtype: str


@dataclass(frozen=True, eq=False)
class GraphFunction:
    """A graph that takes its inputs and then its numbers, and gives its outputs, each in order."""

    function: Function
    """What errors, profiles and kernels name it after."""
    graph: NodeGraph
    sizes: Mapping[int, int]
    """By label."""
    inputs: Mapping[str, Port]
    """By the names of their nodes. No output has one of these."""
    numbers: tuple[str, ...]
    outputs: Mapping[str, Port]
    order: int = 0
    """How many times it has been differentiated."""
    _derived: dict[object, "GraphFunction"] = field(default_factory=dict, init=False)

    def shape(self, axes: Axes) -> Shape:
        return tuple([math.prod([self.sizes[label] for label in axis]) for axis in axes])

    def steps(self, labels: Sequence[int]) -> dict[int, int]:
        """Return the step along each of these labels, of an index that counts them in C order."""
        sizes = [self.sizes[label] for label in labels]
        return {label: math.prod(sizes[i + 1 :]) for i, label in enumerate(labels)}

    @functools.cached_property
    def is_empty(self) -> bool:
        """Whether an array or a value has no elements. No kernel takes such a function."""
        return 0 in self.sizes.values()

    @functools.cached_property
    def schedule(self) -> Schedule:
        """The kernels on whole arrays. They take the function's numbers, then `Schedule.counts`."""
        return self.scheduled(NO_LABELS)

    def scheduled(self, cut: Labels) -> Schedule:
        """Return its kernels, for arrays that lie in pieces along these labels."""
        nodes = {name: port.node for name, port in self.outputs.items()}
        return scheduled(nodes, self.numbers, self.sizes, self.function.name, self.order > 0, cut)

    def backward(self, arriving: Sequence[str], wanted: Sequence[str]) -> "GraphFunction":
        """Return the function that gives the gradients of the `wanted` inputs.

        After this one's inputs, it takes the gradients of the `arriving` outputs.
        """
        with process.preparing:
            if (key := (tuple(arriving), tuple(wanted))) not in self._derived:
                self._derived[key] = self._backward(arriving, wanted)
            return self._derived[key]

    def tangent(self, moving: Sequence[str]) -> "GraphFunction":
        """Return the function that gives the tangents of `float_outputs`: `backward`, transposed.

        After this one's inputs, it takes ones like those outputs, and the tangents of `moving`.
        """
        backward = self.backward(self.float_outputs, moving)
        return backward.backward([*backward.outputs], [*backward.inputs][len(self.inputs) :])

    @property
    def float_outputs(self) -> list[str]:
        return [name for name, port in self.outputs.items() if port.dtype in dtypes.FLOATS]

    @functools.cached_property
    def seeds(self) -> frozenset[str]:
        """The inputs that dropout reads as integers."""
        drawn = [node for node in self.graph.nodes if node.operation == "uniform_by_array"]
        return frozenset(node.arguments[0].note for node in drawn)

    def _backward(self, arriving: Sequence[str], wanted: Sequence[str]) -> "GraphFunction":
        m, prime, seeds = self.graph, "'" * (self.order + 1), dict[str, Port]()
        for name in arriving:
            node, axes, dtype = self.outputs[name]
            seed = f"{name}{prime}"
            seeds[seed] = Port(m.input(seed, node.labels), axes, dtype)
        pairs = [
            (self.outputs[n].node, p.node) for n, p in zip(arriving, seeds.values(), strict=True)
        ]
        found = gradients(pairs, [self.inputs[name].node for name in wanted])
        outputs = {}
        for name, node in zip(wanted, found, strict=True):
            _, axes, dtype = self.inputs[name]
            outputs[f"d{name}/{self.order}"] = Port(
                node, axes, dtype if dtype in dtypes.FLOATS else m.arithmetic
            )
        inputs = {**self.inputs, **seeds}
        return GraphFunction(
            self.function, m, self.sizes, inputs, self.numbers, outputs, self.order + 1
        )
