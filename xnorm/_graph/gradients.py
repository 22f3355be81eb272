"""The gradients of a graph's nodes, as further nodes of it. So they have gradients in turn."""

from collections.abc import Iterable, Sequence

from xnorm._graph.expressions import Gradient
from xnorm._graph.nodes import NODE_OPERATIONS, PRODUCTS, Labels, Node, NodeGraph
from xnorm._graph.operations import UNBOUNDED

_OVERFLOWING = UNBOUNDED - {"square", "sqrt"} | {"quick_exp"}


def gradients(arriving: Sequence[tuple[Node, Node]], wanted: Sequence[Node]) -> list[Node]:
    """From some nodes, each with its gradient, return the gradients of the wanted ones."""
    return _Backward(wanted[0].graph, wanted).run(arriving) if wanted else []


class _Backward:
    """One pass in reverse mode."""

    def __init__(self, m: NodeGraph, wanted: Sequence[Node]) -> None:
        self._m, self._wanted = m, wanted
        self._found: dict[Node, Gradient] = {}
        self._leading = set(wanted)
        """The nodes from which a gradient can reach a wanted one."""
        self._large = set[Node]()
        """The nodes that can be infinite while the function is not."""
        for node in m.nodes:
            if not self._leading.isdisjoint(node.arguments):
                self._leading.add(node)
            takes_large = not self._large.isdisjoint(node.arguments)
            if node.over is None and (takes_large or _overflows(node)):
                self._large.add(node)

    def run(self, arriving: Iterable[tuple[Node, Node]]) -> list[Node]:
        m, nodes = self._m, self._m.nodes[:]
        for node, gradient in arriving:
            self._add(node, Gradient(gradient), gradient.labels | node.labels)
        for node in reversed(nodes):
            if node in self._found and node.arguments:
                self._carry_back(node, self._found[node])
        return [m.within_groups(self._of(node), 0.0) for node in self._wanted]

    def _of(self, node: Node) -> Node:
        found = self._found[node].settled(self._m) if node in self._found else 0.0
        return self._m.broadcast(found, node.labels)

    def _carry_back(self, node: Node, arriving: Gradient) -> None:
        if node.rule:
            for target, part in node.rule(self._of(node)):
                assert target.number < node.number
                if target in self._leading:
                    self._add(target, Gradient(part), part.labels | target.labels)
            return
        for place, argument in enumerate(node.arguments):
            if argument in self._leading and NODE_OPERATIONS[node.operation].slopes[place]:
                self._add(argument, *self._through(node, place, arriving))

    def _add(self, node: Node, part: Gradient, labels: Labels) -> None:
        """Add a part that runs along these labels. The gradient of a broadcast is a sum."""
        if extra := labels - node.labels:
            part = Gradient(self._summed(part, labels, extra))
        self._found[node] = self._found[node].plus(self._m, part) if node in self._found else part

    def _summed(self, gradient: Gradient, labels: Labels, over: Labels) -> Node:
        m = self._m
        terms = m.broadcast(gradient.settled(m), labels)
        if terms.operation == "multiply" and terms.arguments[1].labels.isdisjoint(over):
            # A factor that all terms share waits for the sum, and the sum need not wait for it.
            inner, factor = terms.arguments
            return m.apply("multiply", self._summed(Gradient(inner), labels, over), factor)
        if m.grouped is None or m.grouped.group not in over:
            return m.sum(terms, over)
        groups = frozenset([m.grouped.group])
        return m.sum(m.within_groups(m.sum(terms, over - groups), 0.0), groups)

    def _through(self, node: Node, place: int, arriving: Gradient) -> tuple[Gradient, Labels]:
        """Return what passes to one argument of an elementwise node, and the labels it has."""
        m, name, own = self._m, node.operation, node.arguments[place]
        is_divisor = name == "divide" and place == 1
        if is_divisor and (extra := node.labels - own.labels):
            # One division for the sum, and not one for each of its terms.
            total = self._summed(arriving.times(m, node, False), node.labels, extra)
            return self._passed(Gradient(total), -1.0 / own), own.labels
        # The dividend's slope has the same reciprocal.
        slope = -node * (1.0 / own) if is_divisor else self._slope(node, place)
        meets_large = name in PRODUCTS and _other_factor(node, place) in self._large
        is_steep = name == "sqrt" or _overflows(node) or meets_large
        if type(slope) is not Node or not (is_steep or arriving.is_steep):
            return arriving.times(m, slope, False), node.labels
        # These alone have an infinite slope at a finite value, which may then meet a flat part.
        found = self._passed(arriving, slope)
        return found._replace(is_steep=found.is_steep or name in ("sqrt", "pow")), node.labels

    def _slope(self, node: Node, place: int) -> object:
        m, operation = self._m, NODE_OPERATIONS[node.operation]
        conditions = map(m.as_condition, node.arguments[: operation.conditions])
        numbers = map(m.as_number, node.arguments[operation.conditions :])
        return operation.slopes[place](m, node, *conditions, *numbers)  # type: ignore[misc]

    def _passed(self, gradient: Gradient, slope: Node) -> Gradient:
        """Return a product in which 0 times infinity is 0: a flat part passes no gradient."""
        operation = "passed_either" if gradient.is_steep else "passed"
        return gradient._replace(value=self._m.apply(operation, gradient.value, slope))


def _overflows(v: Node) -> bool:
    """Return whether an operation's value can be infinite while the function is not.

    A divisor that a whole slice shares is not 0 wherever the function is of any use.
    """
    if v.operation in ("divide", "quick_divide"):
        return v.arguments[1].labels == v.labels
    return v.operation in _OVERFLOWING


def _other_factor(product: Node, place: int) -> Node:
    return product.arguments[0 if place or product.operation == "square" else 1]
