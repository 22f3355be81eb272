"""A graph of elementwise operations and reductions.

A node has no shape, only the *labels* of the indices along which it runs. Nodes with other labels
broadcast, and a reduction drops some. A graph is a `Math`, so a formula can add its nodes to it.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from xnorm._graph import expressions
from xnorm._graph.expressions import Expression
from xnorm._graph.operations import OPERATIONS, Operation
from xnorm._math.values import Value, Words

Labels: TypeAlias = frozenset[int]
Rule: TypeAlias = Callable[["Node"], Iterable[tuple["Node", "Node"]]]
"""From a node's gradient, gives each node that it passes to, and what passes there."""

NO_LABELS = frozenset[int]()
_DTYPES = ("float16", "bfloat16", "float32")


def _cast(dtype: str) -> Operation:
    return Operation(lambda m, v: m.rounded_to(v, dtype), (lambda *_: 1.0,))


NODE_OPERATIONS = {
    **OPERATIONS,
    **{f"to_{dtype}": _cast(dtype) for dtype in _DTYPES},
    "quick_exp": OPERATIONS["exp"]._replace(value=lambda m, v: m.quick_exp(v)),
    "quick_divide": OPERATIONS["divide"]._replace(value=lambda m, a, b: m.quick_divide(a, b)),
    # A gradient times a slope that can be infinite, and the same if the gradient can be too.
    "passed": OPERATIONS["multiply"]._replace(
        value=lambda m, g, by: m.where(g == 0.0, 0.0, g * by)
    ),
    "passed_either": OPERATIONS["multiply"]._replace(
        value=lambda m, g, by: m.where((g == 0.0) | (by == 0.0), 0.0, g * by)
    ),
    "same": Operation(lambda m, v: v, (lambda *_: 1.0,)),
}
"""A step's operations, the casts, those that slopes are made of, and one that no kernel sees."""
PRODUCTS = ("multiply", "passed", "passed_either", "fma", "square")


def _operators(operation: str) -> tuple[Any, Any]:
    return (
        lambda self, other: self.graph.apply(operation, self, other),
        lambda self, other: self.graph.apply(operation, other, self),
    )


def _method(operation: str) -> Callable[..., "Node"]:
    return lambda owner, *others: (
        owner.graph.apply(operation, owner, *others)
        if type(owner) is Node
        else owner.apply(operation, *others)
    )


class Node:
    """One value. Equal operations on the same nodes are the same node."""

    __slots__ = ("arguments", "graph", "labels", "note", "number", "operation", "over", "rule")

    graph: "NodeGraph"
    number: int
    """The node's place in the graph, after all its arguments."""
    operation: str
    """A key of `NODE_OPERATIONS` or of `STATISTICS`, or `input`, `number` or `constant`."""
    arguments: tuple["Node", ...]
    labels: Labels
    over: Labels | None
    """The labels that a reduction runs over. It also has its first argument's other labels."""
    note: Any
    """An input's or a number's name, a constant's value, or the labels of dropout's index."""
    rule: Rule | None
    """A written derivative, in place of the operation's slopes."""

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __lt__, __le__, __neg__ = _method("less"), _method("less_equal"), _method("negative")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _method("logical_and"), _method("logical_or")
    __invert__ = _method("logical_not")
    __hash__ = object.__hash__

    @property
    def domain(self) -> Labels:
        """The node's own labels, and any that it reduces."""
        return self.labels | (self.over or NO_LABELS)

    def __bool__(self) -> NoReturn:
        raise TypeError("a node's value is not known while its graph is being made")

    def __repr__(self) -> str:
        arguments = " ".join([f"#{one.number}" for one in self.arguments]) or self.note
        return f"<#{self.number} {self.operation} {arguments}>"


class Grouped(NamedTuple):
    """A label whose elements fall into groups. A node that runs along it runs along `group` too.

    A reduction over the elements so leaves a value for each group, which broadcasts back to them.
    """

    element: int
    group: int
    has_rest: bool
    """Whether the last group is of the elements that are in none. They pass no gradient."""

    def spanned(self, labels: Labels) -> Labels:
        """Return the labels along which an array lies. An element's group takes no axis."""
        return labels - {self.group} if self.element in labels else labels


GROUP_INPUTS = ("group offsets", "group order", "group sizes", "is a group")
"""The inputs that describe the groups. `geometry.Grouping` explains the first two."""
OFFSETS, ORDER, SIZES, IS_GROUP = GROUP_INPUTS


class NodeGraph:
    """The nodes of one function, and of any derivatives of it."""

    def __init__(self, arithmetic: str, grouped: Grouped | None = None) -> None:
        self.arithmetic, self.bits, self.grouped = arithmetic, int(arithmetic[-2:]), grouped
        self.nodes: list[Node] = []
        self._known: dict[tuple[Any, ...], Node] = {}

    def add(
        self,
        operation: str,
        arguments: Sequence[Node],
        labels: Labels,
        over: Labels | None = None,
        note: Any = None,
        rule: Rule | None = None,
    ) -> Node:
        """Return the node with these attributes. Two rules need two notes."""
        if (by := self.grouped) and by.element in labels.union(over or ()):
            labels |= {by.group} - (over or NO_LABELS)
        key = operation, labels, over, repr(note), *[one.number for one in arguments]
        if (node := self._known.get(key)) is None:
            node = self._known[key] = Node()
            node.graph, node.number, node.operation = self, len(self.nodes), operation
            node.arguments, node.labels, node.over = tuple(arguments), labels, over
            node.note, node.rule = note, rule
            self.nodes.append(node)
        return node

    def input(self, name: str, labels: Iterable[int]) -> Node:
        """Return the node of an array."""
        return self.add("input", (), frozenset(labels), note=name)

    def number(self, name: str | Labels) -> Node:
        """Return the node of a number that each call passes, or of the size of these labels."""
        if (by := self.grouped) and not isinstance(name, str) and by.element in name:
            sizes, others = self.input(SIZES, [by.group]), name - {by.element}
            return self.apply("multiply", sizes, self.number(others)) if others else sizes
        note = name if isinstance(name, str) else tuple(sorted(name))
        return self.add("number", (), NO_LABELS, note=note)

    def node(self, v: Value) -> Node:
        return v if type(v) is Node else self.add("constant", (), NO_LABELS, note=float(v))

    def apply(self, operation: str, *values: Value, index: Sequence[int] | None = None) -> Node:
        """Return an elementwise operation's node. Dropout's needs the labels of its `index`."""
        arguments = [self.node(v) for v in values]
        if operation in ("wide", "whole") or (operation == "multiply" and _is_one(arguments[1])):
            return self.as_number(arguments[0])
        labels = NO_LABELS.union(index or (), *[one.labels for one in arguments])
        note = (*index,) if index is not None else None
        return self.add(operation, arguments, labels, note=note)

    def as_number(self, v: Node) -> Node:
        """Return v, or 0 and 1 for a condition."""
        is_condition = v.operation in OPERATIONS and OPERATIONS[v.operation].gives_condition
        return self.apply("where", v, 1.0, 0.0) if is_condition else v

    def as_condition(self, v: Node) -> Node:
        return v if self.as_number(v) is not v else v != 0.0

    def inline(
        self, expression: Expression, named: Mapping[str, Node], index: Sequence[int]
    ) -> Node:
        """Return the result of a step's expression, given the nodes of v and of its parameters."""
        _, lines, result = expressions.parts(expression)
        known = dict(named)
        for i, (operation, *words) in enumerate(lines):
            values = [known[word] if word in known else float(word) for word in words]
            is_random = OPERATIONS[operation].reads and operation.startswith("uniform")
            known[f"t{i}"] = self.apply(operation, *values, index=index if is_random else None)
        return known[result]

    def broadcast(self, v: Value, labels: Labels) -> Node:
        """Return v along these labels too."""
        v = self.node(v)
        return v if labels <= v.labels else self.add("same", [v], v.labels | labels)

    def within_groups(self, v: Node, otherwise: float) -> Node:
        """Return v, but another value for the elements that are in no group."""
        if not ((by := self.grouped) and by.has_rest and by.group in v.labels):
            return v
        return self.apply("where", self.input(IS_GROUP, [by.group]), v, otherwise)

    def held(self, v: Node) -> Node:
        """Return v, with no gradient."""
        return self.written(v, "held", lambda gradient: ())

    def written(self, v: Node, name: str, rule: Rule) -> Node:
        """Return v, with a written derivative. The name tells it from v's other ones."""
        return self.add("same", [v], v.labels, note=name, rule=rule)

    def reduced(
        self, operation: str, over: Labels, v: Value, *more: Value, rule: Rule | None = None
    ) -> Node:
        """Return one of `statistics.STATISTICS`. With no rule, it has no gradient."""
        arguments = [self.node(one) for one in (v, *more)]
        labels = NO_LABELS.union(*[one.labels for one in arguments]) - over
        return self.add(operation, arguments, labels, over, rule=rule or (lambda gradient: ()))

    def sum(self, v: Value, over: Labels) -> Node:
        v = self.node(v)
        if not over:
            return self.as_number(v)
        return self.reduced("sum", over, v, rule=lambda g: [(v, self.broadcast(g, over))])

    # The rest of `Math`

    where, fma, abs, sqrt, round = map(_method, ("where", "fma", "abs", "sqrt", "round"))
    maximum, minimum, remainder, pow = map(_method, ("maximum", "minimum", "remainder", "pow"))
    exp, expm1, log, log1p = map(_method, ("exp", "expm1", "log", "log1p"))
    log2, log10, sin, cos, atan = map(_method, ("log2", "log10", "sin", "cos", "atan"))
    quick_exp, quick_divide = _method("quick_exp"), _method("quick_divide")
    # Only dynamic scales and dropout's generator use these, and neither is made of nodes.
    power_below: Callable[[Value], Value]
    words: Words

    def rounded_to(self, v: Value, dtype: str) -> Node:
        is_exact = dtype not in _DTYPES or dtype == self.arithmetic
        return self.as_number(self.node(v)) if is_exact else self.apply(f"to_{dtype}", v)

    def narrow(self, v: Value) -> Value:
        return v

    def subroutine(self, formula: Callable[..., Value], *arguments: Value) -> Value:
        return formula(self, *arguments)


def _is_one(v: Node) -> bool:
    return v.operation == "constant" and v.note == 1


def needed(
    results: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """Return, in order, the nodes that these are computed from, back to those that are known."""
    found, pending = set[Node](), [*results]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_known(node) else node.arguments
    return sorted(found, key=operator.attrgetter("number"))
