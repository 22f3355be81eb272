"""From a graph to the few kernels that compute it.

A kernel runs over the labels of its *domain*, and all its rounds over the same ones among them. It
can also sum along one other set of labels, for later kernels. Only reductions, and costly values
that are much smaller than their users, are stored between kernels. The rest is computed again.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from xnorm._graph.graph_recipe import GraphRecipe, spelled
from xnorm._graph.nodes import NO_LABELS, PRODUCTS, Labels, Node, needed
from xnorm._graph.operations import COSTLY

LONG_SLICE = 1 << 16
"""A slice with more elements leaves the cache between two rounds."""
_MOST_ROUNDS, _MOST_REDUCTIONS, _MOST_SUMMED = 16, 64, 8
"""Of one kernel. A further one takes the rest."""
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
        self._pending = self._rewritten(outputs)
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

    def _rewritten(self, outputs: Mapping[str, Node]) -> dict[str, Node]:
        """Return the outputs in a form that takes fewer kernels and divisions.

        A sum is taken in two steps, if another reduction of its domain runs over the first's. A
        gradient multiplies by the reciprocal of a shared divisor, which its slopes need anyway.
        """
        nodes, new = needed(outputs.values()), dict[Node, Node]()
        exact = _decisive(nodes) if self._backward else {*nodes}
        kinds = dict.fromkeys((_domain(node), node.over) for node in nodes if node.over)
        for node in nodes:
            m, arguments, whole = node.graph, [new[one] for one in node.arguments], node.over
            if node.operation == "sum" and whole:
                parts = [over for domain, over in kinds if domain == _domain(node) and over < whole]
                if parts and self._size(part := max(parts, key=self._size)) >= _WORTH_STORING:
                    new[node] = m.sum(m.sum(arguments[0], part), whole - part)
                    continue
            if node.operation == "divide" and node not in exact:
                dividend, divisor = arguments
                if divisor.labels < node.labels:
                    new[node] = dividend * (1.0 / divisor)
                    continue
            new[node] = m.add(node.operation, arguments, node.labels, whole, node.note)
        return {name: new[node] for name, node in outputs.items()}

    def _next_work(self) -> _Work:
        """Return the smallest kernel that can run, as it may let a large one do more at once."""
        live = [n for n in self._needed(self._pending.values()) if n not in self._stored]
        waits: dict[Node, set[Node]] = {}
        for node in live:
            before = (
                {one} if one.over is not None else waits[one]
                for one in node.arguments
                if one in waits
            )
            waits[node] = set().union(*before)
        reductions = [node for node in live if node.over is not None]
        ready = {
            (_domain(node), node.over or NO_LABELS): None for node in reductions if not waits[node]
        }
        for node in self._pending.values():
            if node in self._stored or not (waits[node] or node.over is not None):
                ready[node.labels, NO_LABELS] = None
        works = [self._work(domain, over, reductions, waits) for domain, over in ready]
        return min(works, key=lambda work: (self._size(work.domain), -sum(map(len, work[2:]))))

    def _work(
        self, domain: Labels, over: Labels, reductions: list[Node], waits: Mapping[Node, set[Node]]
    ) -> _Work:
        rounds: dict[Node, int] = {}
        for node in reductions:
            if (_domain(node), node.over) == (domain, over) and waits[node] <= rounds.keys():
                number = 1 + max([rounds[one] for one in waits[node]], default=0)
                if number <= _MOST_ROUNDS and len(rounds) < _MOST_REDUCTIONS:
                    rounds[node] = number
        by_labels: dict[Labels | None, list[Node]] = {}
        for node in reductions:
            is_other_sum = node.operation == "sum" and node.over != over and _domain(node) == domain
            if is_other_sum and waits[node] <= rounds.keys():
                by_labels.setdefault(node.over, []).append(node)
        summed = max(by_labels.values(), key=len, default=[])[:_MOST_SUMMED]
        summed = [] if self._by and self._by.element in domain else summed
        outputs = {}
        for name, node in self._pending.items():
            own = (
                set() if node in self._stored else {node} if node.over is not None else waits[node]
            )
            is_statistic = bool(own) and node.labels == domain - over and not self._is_random(node)
            if _bare(node) in {*summed} or (
                own <= rounds.keys() and (node.labels == domain or is_statistic)
            ):
                outputs[name] = node
        return _Work(domain, over, [*rounds], summed, outputs)

    def _worth_storing(self, work: _Work) -> list[Node]:
        """Return the small and costly values that a kernel would compute for each element."""
        size, own = self._size(work.domain), {*work.reductions, *work.summed}
        if size < LONG_SLICE:
            return []
        nodes = [n for n in self._needed([*own, *work.outputs.values()]) if n not in self._stored]
        late, costly, found = {*own}, set[Node](), dict[Node, None]()
        for node in nodes:
            if (
                not late.isdisjoint(node.arguments)
                or self._size(node.labels) * _WORTH_STORING > size
            ):
                late.add(node)
                found |= dict.fromkeys(one for one in node.arguments if one in costly)
            elif node.operation in COSTLY or not costly.isdisjoint(node.arguments):
                costly.add(node)
        spans = work.over if work.reductions else work.domain
        return [
            node for node in found if node.labels & spans and node not in {*self._pending.values()}
        ]

    def _kernel(self, work: _Work) -> Kernel:
        domain, over, reductions, summed, outputs = work
        for name in outputs:
            del self._pending[name]
        own = {*reductions, *summed}
        done = {node: name for name, node in outputs.items() if name in self._temporaries}
        later = needed(self._pending.values(), lambda n: n in own or n in self._stored or n in done)
        done |= {node: self._temporary(node) for node in later if node in own and node not in done}
        results, arrays = self._results(work, outputs | {name: n for n, name in done.items()})

        nodes = self._needed(results.values())
        inputs = [node for node in nodes if node in self._stored]
        if (by := self._by) and by.element in domain and not reductions:
            over = frozenset(
                [by.element] if any(self._is_by_group(n.labels) for n in inputs) else ()
            )
        spanning = [
            node
            for node in inputs
            if not (reductions or over) or node.labels & over or node in _seeds(nodes)
        ]
        source = max(spanning, key=lambda node: self._size(node.labels), default=None)
        source = None if source in _seeds(nodes) else source
        names = {
            node: f"{'operand' if node in {*spanning} else 'given'}{i}"
            for i, node in enumerate(inputs)
        }
        names |= {} if source is None else {source: "x"}
        arrays |= {"x": None} | {name: self._stored[node] for node, name in names.items()}

        indices = {node.note for node in nodes if node.operation.startswith("uniform")}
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
        return Kernel(recipe, (*sorted(domain),), over, arrays, min(indices, default=None))

    def _with_groups(self, kernel: Kernel) -> list[Kernel]:
        """Only a kernel over a group knows its values. For another, they are spread out first."""
        if not (by := self._by) or by.element not in kernel.domain or by.element in kernel.over:
            return [kernel]
        nodes, arrays, first = (
            {array: n for n, array in self._stored.items()},
            {**kernel.arrays},
            [],
        )
        for name, array in kernel.arrays.items():
            if array and array in nodes and self._is_by_group((node := nodes[array]).labels):
                spread = node.graph.broadcast(node, frozenset([by.element]))
                arrays[name] = own = self._temporary(spread)
                self._pending[own] = spread
                first.append(self._kernel(_Work(spread.labels, NO_LABELS, [], [], {own: spread})))
        return [*first, kernel._replace(arrays=arrays)]

    def _is_by_group(self, labels: Labels) -> bool:
        return bool(self._by and self._by.group in labels and self._by.element not in labels)

    def _results(
        self, work: _Work, outputs: Mapping[str, Node]
    ) -> tuple[dict[str, Node], dict[str, str | None]]:
        """Return each output's node and array, by its name in the recipe."""
        results, arrays = dict[str, Node](), dict[str, str | None]()
        for i, (array, node) in enumerate(outputs.items()):
            if _bare(node) in {*work.summed}:
                name, node = f"summed{i}", _bare(node).arguments[0]
            elif (
                work.reductions
                and node.labels == work.domain - work.over
                and (work.over or node.over is not None)
            ):
                name = f"statistic{i}"
            else:
                name = f"result{i}" if "out" in results else "out"
            results[name], arrays[name] = node, array
        return results, arrays

    def _temporary(self, node: Node) -> str:
        self._temporaries[name := f"temporary{len(self._temporaries)}"] = node.labels
        return name

    def _needed(self, nodes: Iterable[Node]) -> list[Node]:
        return needed(nodes, self._stored.__contains__)

    def _is_random(self, node: Node) -> bool:
        own = needed([node], lambda one: one in self._stored or one.over is not None)
        return any(one.operation.startswith("uniform") for one in own)

    def _size(self, labels: Iterable[int]) -> int:
        """Return how many elements the labels span. For one group's, that is the mean."""
        labels, by = {*labels}, self._by
        size = math.prod([self._sizes[label] for label in labels])
        return size // max(self._sizes[by.group], 1) if by and by.element in labels else size


def _decisive(nodes: list[Node]) -> set[Node]:
    """Return the values whose last bit may decide a comparison, or be magnified, at an element."""
    found = set[Node]()
    for node in reversed(nodes):
        is_smooth = node.operation in (*PRODUCTS, "add", "negative", "divide", "same")
        if node.operation not in ("sum", "mean") and (node in found or not is_smooth):
            found.update(node.arguments)
    return found


def _domain(reduction: Node) -> Labels:
    return reduction.labels | (reduction.over or NO_LABELS)


def _bare(node: Node) -> Node:
    while node.operation == "same" and node.arguments[0].labels == node.labels:
        node = node.arguments[0]
    return node


def _seeds(nodes: Iterable[Node]) -> set[Node]:
    return {node.arguments[0] for node in nodes if node.operation == "uniform_by_array"}


def _named(arrays: Collection[str], kind: str) -> tuple[str, ...]:
    return tuple(name for name in arrays if name.startswith(kind))
