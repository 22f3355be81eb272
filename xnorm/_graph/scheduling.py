"""From a graph to the few kernels that compute it.

A kernel runs over the labels of its *domain*, and all its rounds over the same ones among them. It
can also sum along one other set of labels, for later kernels. Only reductions, costly values that
are much smaller than their users, and which rounded values are a maximum, are stored between
kernels. The rest is computed again.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from xnorm._graph.graph_recipe import GraphRecipe
from xnorm._graph.kernel_text import RANDOM, spelled
from xnorm._graph.nodes import NO_LABELS, Labels, Node, needed
from xnorm._graph.operations import COSTLY
from xnorm._graph.rewriting import rewritten

LONG_SLICE = 1 << 16
"""A slice with more elements leaves the cache between two rounds."""
_MOST_ROUNDS, _MOST_REDUCTIONS, _MOST_SUMMED = 16, 64, 8
"""The limits of one kernel. A further one takes the rest."""
_TIES = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_EXACT = (*_TIES, "constant", "same", "negative", "abs", "where", "logical_and", "logical_not")
_WORTH_STORING = 16
"""A value is stored for a kernel with so many times its elements, and at least `LONG_SLICE`."""


class Kernel(NamedTuple):
    recipe: GraphRecipe
    domain: tuple[int, ...]
    over: Labels
    """The labels of a slice."""
    arrays: Mapping[str, str | None]
    """For each of the recipe's arrays, the schedule's. x is None if no input spans the slices."""
    index_labels: tuple[int, ...] | None
    """The labels that make dropout's index, in C order."""


class Schedule(NamedTuple):
    kernels: tuple[Kernel, ...]
    temporaries: Mapping[str, Labels]
    """The arrays between kernels. They have the arithmetic dtype."""
    counts: tuple[float, ...]
    """The numbers that follow the function's own."""


def scheduled(
    outputs: Mapping[str, Node],
    numbers: Iterable[str],
    sizes: Mapping[int, int],
    name: str,
    backward: bool = False,
    cut: Labels = NO_LABELS,
) -> Schedule:
    """Return the kernels that store these nodes in the arrays of these names.

    The arrays lie in pieces along the labels that are `cut`, which so cost more to read again.
    """
    return _Scheduler(outputs, [*numbers], sizes, name, backward, cut).run()


_Waits: TypeAlias = Mapping[Node, set[Node]]
"""For each node, the reductions that its arguments come from, and that no kernel has stored."""


class _Work(NamedTuple):
    """What one kernel would do."""

    domain: Labels
    over: Labels
    reductions: list[Node]
    summed: list[Node]
    outputs: dict[str, Node]


class _Scheduler:
    def __init__(
        self,
        outputs: Mapping[str, Node],
        numbers: list[str],
        sizes: Mapping[int, int],
        name: str,
        backward: bool,
        cut: Labels,
    ) -> None:
        self._sizes, self._name, self._backward, self._cut = sizes, name, backward, cut
        self._by = next(iter(outputs.values())).graph.grouped
        self._pending = rewritten(outputs, self._size, backward)
        nodes = needed(self._pending.values())
        self._stored = {node: node.note for node in nodes if node.operation == "input"}
        self._numbers = {node: node.note for node in nodes if node.operation == "number"}
        counts = [node for node, note in self._numbers.items() if type(note) is not str]
        self._counts = tuple(float(self._size(node.note)) for node in counts)
        self._numbers |= {node: f"count{i}" for i, node in enumerate(counts)}
        self._scalars = (*numbers, *[self._numbers[node] for node in counts])
        self._temporaries: dict[str, Labels] = {}

    def run(self) -> Schedule:
        kernels = []
        while self._pending:
            work = self._next_work()
            if early := self._worth_storing(work):
                self._pending |= {self._temporary(node): node for node in early}
            else:
                kernels += self._with_groups(self._kernel(work))
        return Schedule(tuple(kernels), self._temporaries, self._counts)

    def _next_work(self) -> _Work:
        """Return the smallest kernel that can run, as it may let a large one do more at once."""
        live = [node for node in self._needed(self._pending.values()) if node not in self._stored]
        waits: dict[Node, set[Node]] = defaultdict(set)
        for node in live:
            waits[node] = set().union(*(self._awaited(one, waits) for one in node.arguments))
        reductions = [node for node in live if node.over is not None]
        ready = [(node.domain, node.over or NO_LABELS) for node in reductions if not waits[node]]
        outputs = self._pending.values()
        ready += [(node.labels, NO_LABELS) for node in outputs if not self._awaited(node, waits)]
        works = [self._work(*loops, reductions, waits) for loops in dict.fromkeys(ready)]
        return min(works, key=lambda work: (self._size(work.domain), -sum(map(len, work[2:]))))

    def _awaited(self, node: Node, waits: _Waits) -> set[Node]:
        """Return the reductions without which a node's value is not known."""
        return set() if node in self._stored else {node} if node.over is not None else waits[node]

    def _work(self, domain: Labels, over: Labels, reductions: list[Node], waits: _Waits) -> _Work:
        """Return all that a kernel with these loops could do now."""
        rounds: dict[Node, int] = {}
        sums: dict[Labels | None, list[Node]] = defaultdict(list)
        for node in reductions:
            if node.domain != domain or not waits[node] <= rounds.keys():
                continue
            number = 1 + max([rounds[one] for one in waits[node]], default=0)
            if node.over == over and number <= _MOST_ROUNDS and len(rounds) < _MOST_REDUCTIONS:
                rounds[node] = number
            elif node.over != over and node.operation == "sum" and not self._has_groups(domain):
                sums[node.over].append(node)
        summed = max(sums.values(), key=len, default=[])[:_MOST_SUMMED]

        def can_store(node: Node) -> bool:
            awaited = self._awaited(node, waits)
            is_statistic = awaited and node.labels == domain - over and not self._is_random(node)
            return awaited <= rounds.keys() and bool(node.labels == domain or is_statistic)

        pending = self._pending.items()
        outputs = {name: v for name, v in pending if _bare(v) in {*summed} or can_store(v)}
        return _Work(domain, over, [*rounds], summed, outputs)

    def _worth_storing(self, work: _Work) -> list[Node]:
        """Return the small and costly values that a kernel would compute for each element."""
        size, late = self._size(work.domain), {*work.reductions, *work.summed}
        if size < LONG_SLICE:
            return []
        costly, found = set[Node](), dict[Node, None]()
        for node in self._needed([*late, *work.outputs.values()]):
            if node in self._stored:
                continue
            is_large = self._size(node.labels) * _WORTH_STORING > size
            if is_large or not late.isdisjoint(node.arguments):
                late.add(node)
                found |= dict.fromkeys(one for one in node.arguments if one in costly)
            elif node.operation in COSTLY or not costly.isdisjoint(node.arguments):
                costly.add(node)
        spanned, pending = work.over if work.reductions else work.domain, {*self._pending.values()}
        return [node for node in found if node.labels & spanned and node not in pending]

    def _kernel(self, work: _Work) -> Kernel:
        """Return the kernel that does the work, and note what it has stored."""
        for name in work.outputs:
            del self._pending[name]
        own = {*work.reductions, *work.summed}
        done = {node: name for name, node in work.outputs.items() if name in self._temporaries}
        known = {*own, *self._stored}

        def later() -> list[Node]:
            nodes = needed(self._pending.values(), lambda n: n in known or n in done)
            return [node for node in nodes if node not in done and node not in self._stored]

        done |= {node: self._temporary(node) for node in later() if self._is_fragile(node, work)}
        done |= {node: self._temporary(node) for node in later() if node in own}
        results, written = _results(work, work.outputs | {name: n for n, name in done.items()})

        nodes = self._needed(results.values())
        inputs, over = [node for node in nodes if node in self._stored], work.over
        if self._by and self._has_groups(work.domain) and not work.reductions:
            reads_groups = any(self._is_by_group(node.labels) for node in inputs)
            over = frozenset([self._by.element] * reads_groups)
        seeds = {node.arguments[0] for node in nodes if node.operation == "uniform_by_array"}
        names = self._input_names(inputs, over if work.reductions or over else None, seeds)
        arrays = {**written, "x": None, **{name: self._stored[n] for n, name in names.items()}}

        indices = {node.note for node in nodes if node.operation in RANDOM}
        if len(indices) > 1:
            raise TypeError("all dropout in a fused function must be of values with the same axes")
        is_online = self._size(over) > LONG_SLICE or bool(over & self._cut)
        recipe = GraphRecipe(
            nodes[0].graph.arithmetic,
            frozenset([*arrays, *["index"] * len(indices)]),
            self._scalars,
            _named(arrays, "summed"),
            text=spelled(results, ChainMap(names, self._numbers), is_online),
            by_slice=_named(arrays, "given") + _named(arrays, "statistic"),
            finds_gradients=self._backward,
            label=self._name,
        )
        self._stored |= done
        return Kernel(recipe, (*sorted(work.domain),), over, arrays, min(indices, default=None))

    def _input_names(
        self, inputs: list[Node], over: Labels | None, seeds: set[Node]
    ) -> dict[Node, str]:
        """Return each input's role. x is the largest that spans the slices, if there are any."""
        spanning = [node for node in inputs if over is None or node.labels & over]
        read = {*spanning, *seeds}
        names = {
            node: f"{'operand' if node in read else 'given'}{i}" for i, node in enumerate(inputs)
        }
        if floats := [node for node in spanning if node not in seeds]:
            names[max(floats, key=lambda node: self._size(node.labels))] = "x"
        return names

    def _with_groups(self, kernel: Kernel) -> list[Kernel]:
        """Only a kernel over a group knows its values. For another, they are spread out first."""
        if not (by := self._by) or by.element not in kernel.domain or by.element in kernel.over:
            return [kernel]
        by_group = {array: n for n, array in self._stored.items() if self._is_by_group(n.labels)}
        arrays, first = dict(kernel.arrays), []
        for name, array in kernel.arrays.items():
            if array in by_group:
                spread = by_group[array].graph.broadcast(by_group[array], frozenset([by.element]))
                arrays[name] = own = self._temporary(spread)
                self._pending[own] = spread
                first.append(self._kernel(_Work(spread.labels, NO_LABELS, [], [], {own: spread})))
        return [*first, kernel._replace(arrays=arrays)]

    def _has_groups(self, labels: Labels) -> bool:
        return bool(self._by and self._by.element in labels)

    def _is_by_group(self, labels: Labels) -> bool:
        return bool(self._by and self._by.group in labels and self._by.element not in labels)

    def _is_fragile(self, node: Node, work: _Work) -> bool:
        """Say whether the node compares this kernel's maximum with a value that was rounded.

        Another kernel may round that value otherwise, and would then find no element at the top.
        """
        if node.operation not in _TIES or node.labels != work.domain:
            return False
        parts = needed([node], lambda one: one in self._stored or one.over is not None)
        parts, own = [one for one in parts if one not in self._stored], {*work.reductions}
        tops = [one for one in map(_unsigned, node.arguments) if one.operation == "max"]
        is_ready = all(one in own for one in parts if one.over is not None)
        is_rounded = any(one.over is None and one.operation not in _EXACT for one in parts)
        return is_ready and is_rounded and not own.isdisjoint(tops)

    def _temporary(self, node: Node) -> str:
        self._temporaries[name := f"temporary{len(self._temporaries)}"] = node.labels
        return name

    def _needed(self, nodes: Iterable[Node]) -> list[Node]:
        return needed(nodes, self._stored.__contains__)

    def _is_random(self, node: Node) -> bool:
        own = needed([node], lambda one: one in self._stored or one.over is not None)
        return any(one.operation in RANDOM for one in own)

    def _size(self, labels: Iterable[int]) -> int:
        """Return how many elements the labels span. For one group's, that is the mean."""
        labels, by = {*labels}, self._by
        size = math.prod([self._sizes[label] for label in labels])
        return size // max(self._sizes[by.group], 1) if by and by.element in labels else size


def _results(work: _Work, outputs: Mapping[str, Node]) -> tuple[dict[str, Node], dict[str, str]]:
    """Return each output's node and array, by its role in the recipe."""
    results, arrays, kept = dict[str, Node](), dict[str, str](), work.domain - work.over
    for i, (array, node) in enumerate(outputs.items()):
        if _bare(node) in {*work.summed}:
            name, node = f"summed{i}", _bare(node).arguments[0]
        elif work.reductions and node.labels == kept and (work.over or node.over is not None):
            name = f"statistic{i}"
        else:
            name = f"result{i}" if "out" in results else "out"
        results[name], arrays[name] = node, array
    return results, arrays


def _unsigned(node: Node) -> Node:
    while node.operation in ("same", "negative"):
        node = node.arguments[0]
    return node


def _bare(node: Node) -> Node:
    while node.operation == "same" and node.arguments[0].labels == node.labels:
        node = node.arguments[0]
    return node


def _named(arrays: Collection[str], kind: str) -> tuple[str, ...]:
    return tuple(name for name in arrays if name.startswith(kind))
