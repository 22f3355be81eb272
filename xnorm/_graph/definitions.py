"""The functions that are no more than a graph. Every backend gets them, and their gradients, here.

Each takes the slices, the value v, and then the function's numbers.
"""

import math

from xnorm._graph.nodes import Node
from xnorm._graph.statistics import Slices
from xnorm._math.values import Value


def softmax(slices: Slices, v: Node) -> Value:
    m = slices.graph
    _, powers, total = _exponentials(slices, v)
    # The total is 1 or more, unless the slice has no term.
    share = 1.0 / m.where(total == 0.0, 1.0, total)

    def rule(g: Node) -> list[tuple[Node, Node]]:
        return [(v, slices.kept(y * (g - slices.sum(g * powers) * share)))]

    y = m.written(slices.kept(powers * share), "softmax", rule)
    return y


def log_softmax(slices: Slices, v: Node) -> Value:
    m = slices.graph
    shifted, _, total = _exponentials(slices, v)
    logs = slices.kept(shifted - m.log(m.where(total == 0.0, 1.0, total)), -math.inf)
    return m.where(total == 0.0, -math.inf, logs)


def logsumexp(slices: Slices, v: Node) -> Value:
    m = slices.graph
    top = m.held(slices.max(v))
    total = _exponentials(slices, v)[2]
    return m.where(m.abs(top) == math.inf, top, top + m.log(total))


def l1_normalize(slices: Slices, v: Node, eps: Node) -> Value:
    m = slices.graph
    total, scaled = slices.sum(m.abs(v)), slices.sum(m.abs(v) * 2.0**-64)
    fits = total < _largest(slices)
    divisor = m.where(fits, m.where(total < eps, eps, total), scaled)
    return slices.kept(
        v * m.where(fits, 1.0, 2.0**-64) / m.where(divisor == 0.0, math.inf, divisor)
    )


def minmax_scale(slices: Slices, v: Node) -> Value:
    m, low, high = slices.graph, slices.min(v), slices.max(v)
    scale = m.where(high - low < _largest(slices), 1.0, 0.25)
    start = low * scale
    width = high * scale - start
    return slices.kept(m.fma(v, scale, -start) / m.where(width == 0.0, math.inf, width))


def _exponentials(slices: Slices, v: Node) -> tuple[Node, Node, Node]:
    """Return v less its maximum, the exponential of that, and their sum."""
    m, v = slices.graph, slices.kept(v, -math.inf)
    whole = Slices(m, slices.over)
    top = m.held(whole.max(v))
    shifted = v - m.where(top == -math.inf, 0.0, top)
    return shifted, m.exp(shifted), whole.sum(m.exp(shifted))


def _largest(slices: Slices) -> float:
    """Return a bound below which a divisor's reciprocal is a normal number."""
    return 2.0 ** (126 if slices.graph.bits == 32 else 1022)
