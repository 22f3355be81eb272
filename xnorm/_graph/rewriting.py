"""A copy of a graph that takes fewer kernels and divisions. It is run, and never differentiated."""

from collections.abc import Callable, Mapping, Sequence

from xnorm._graph.nodes import PRODUCTS, Labels, Node, NodeGraph, needed

SHORTEST_PART = 16
"""A sum is taken in two steps only if the first leaves no more than one value in so many."""


def rewritten(
    outputs: Mapping[str, Node], size: Callable[[Labels], int], backward: bool
) -> dict[str, Node]:
    """Return the outputs as nodes of a new graph. `size` gives the elements that labels span.

    A sum is taken in two steps, if another reduction of its domain runs over the first's labels:
    the two then share a kernel. A gradient multiplies by the reciprocal of a shared divisor, which
    its slopes need anyway.
    """
    nodes, new = needed(outputs.values()), dict[Node, Node]()
    m = NodeGraph(nodes[0].graph.arithmetic, nodes[0].graph.grouped)
    decisive = _decisive(nodes) if backward else {*nodes}
    slices = dict.fromkeys((node.domain, node.over) for node in nodes if node.over)

    def first_step(node: Node, whole: Labels) -> Labels | None:
        parts = [over for domain, over in slices if domain == node.domain and over < whole]
        return max((part for part in parts if size(part) >= SHORTEST_PART), key=size, default=None)

    for node in nodes:
        name, whole, arguments = node.operation, node.over, [new[one] for one in node.arguments]
        if name == "sum" and whole and (part := first_step(node, whole)):
            new[node] = m.sum(m.sum(arguments[0], part), whole - part)
        elif name == "divide" and node not in decisive and arguments[1].labels < node.labels:
            new[node] = arguments[0] * (1.0 / arguments[1])
        else:
            new[node] = m.add(name, arguments, node.labels, whole, node.note)
    return {name: new[node] for name, node in outputs.items()}


def _decisive(nodes: Sequence[Node]) -> set[Node]:
    """Return the values whose last bit may decide a comparison, or be magnified, at an element."""
    found = set[Node]()
    for node in reversed(nodes):
        is_smooth = node.operation in (*PRODUCTS, "add", "negative", "divide", "same")
        if node.operation not in ("sum", "mean") and (node in found or not is_smooth):
            found.update(node.arguments)
    return found
