"""The functions that are no more than a graph. Every backend gets them, and their gradients, here.

Each takes the slices, the value v, and then the function's numbers, and gives the result, also for
the elements that do not count. `_api/defined.py` has the signatures. A derivative is written only
where the derived one would take more rounds, or miss an edge.
"""

import math
from collections.abc import Iterator

from xnorm._graph.nodes import Node
from xnorm._graph.statistics import Slices

_STEP = 2.0**64
"""A factor that takes an extreme divisor to where its reciprocal is a normal number."""


def softmax(slices: Slices, v: Node) -> Node:
    m = slices.graph
    _, _, powers, total = _exponentials(slices, v)
    share = 1.0 / _or_one(total)

    def rule(g: Node) -> Iterator[tuple[Node, Node]]:
        yield v, _unless_empty(slices, total, y * (g - slices.sum(g * powers) * share))

    y = m.written(slices.kept(powers * share), "softmax", rule)
    return y


def log_softmax(slices: Slices, v: Node) -> Node:
    m = slices.graph
    top, shifted, powers, total = _exponentials(slices, v)
    log = m.where(top == math.inf, math.inf, m.log(_or_one(total)))

    def rule(g: Node) -> Iterator[tuple[Node, Node]]:
        yield v, _unless_empty(slices, total, m.fma(powers, -slices.sum(g) / _or_one(total), g))

    return m.written(slices.kept(shifted - log, -math.inf), "log_softmax", rule)


def logsumexp(slices: Slices, v: Node) -> Node:
    m = slices.graph
    top, _, powers, total = _exponentials(slices, v)

    def rule(g: Node) -> Iterator[tuple[Node, Node]]:
        yield v, slices.kept(powers * m.where(total == 0.0, 0.0, g / _or_one(total)))

    y = m.where(top == math.inf, top, top + m.log(total))
    return m.written(y, "logsumexp", rule)


def l1_normalize(slices: Slices, v: Node, eps: Node) -> Node:
    m = slices.graph
    total, small_total = slices.sum(m.abs(v)), slices.sum(m.abs(v) * (1 / _STEP))
    is_clamped = total < eps
    scale = _scale_for(m.where(is_clamped, eps, total))
    unclamped = m.where(scale < 1.0, small_total, total * scale)
    divisor = _or_infinity(m.where(is_clamped, eps * scale, unclamped))

    def rule(g: Node) -> Iterator[tuple[Node, Node]]:
        gain = 1.0 / divisor
        along = m.where(is_clamped, 0.0, slices.sum(g * (v * scale * gain)))
        yield v, slices.kept(m.fma(m.apply("sign", v), -along, g) * gain * scale)

    return m.written(slices.kept(v * scale / divisor), "l1_normalize", rule)


def minmax_scale(slices: Slices, v: Node) -> Node:
    m, low, high = slices.graph, slices.min(v), slices.max(v)
    scale = m.where(high == low, 1.0, _scale_for(high - low))
    start = low * scale
    width, distance = high * scale - start, m.fma(v, scale, -start)
    gain = 1.0 / _or_infinity(width)
    # The maximum gives exactly 1, which a product with a reciprocal may miss.
    ratio = m.where(distance == m.where(gain == 0.0, math.nan, width), 1.0, distance * gain)

    def rule(g: Node) -> Iterator[tuple[Node, Node]]:
        rest = g
        for end, part in ((high, y), (low, 1.0 - y)):
            ties = v == end
            rest -= m.where(ties, slices.sum(g * part) / _or_one(slices.sum(ties)), 0.0)
        yield v, slices.kept(rest * gain * scale)

    y = m.written(slices.kept(ratio), "minmax_scale", rule)
    return y


def _exponentials(slices: Slices, v: Node) -> tuple[Node, Node, Node, Node]:
    """Return the maximum, v less that, its exponential, and their sum.

    The sum is 1 or more, unless the slice is empty: masked or −∞ throughout.
    """
    m, v = slices.graph, slices.kept(v, -math.inf)
    whole = Slices(m, slices.over)
    top = m.held(whole.max(v))
    shifted = v - m.where(top == -math.inf, 0.0, top)
    return top, shifted, m.exp(shifted), whole.sum(m.exp(shifted))


def _unless_empty(slices: Slices, total: Node, gradient: Node) -> Node:
    return slices.kept(slices.graph.where(total == 0.0, 0.0, gradient))


def _scale_for(divisor: Node) -> Node:
    m = divisor.graph
    far = 2.0 ** (120 if m.bits == 32 else 1016)
    return m.where(divisor < 1 / far, _STEP, m.where(divisor < far, 1.0, 1 / _STEP))


def _or_one(divisor: Node) -> Node:
    return divisor.graph.where(divisor == 0.0, 1.0, divisor)


def _or_infinity(divisor: Node) -> Node:
    return divisor.graph.where(divisor == 0.0, math.inf, divisor)
