"""Large summaries, merged by a kernel. NumPy would make tens of arrays of their size."""

import functools

import numpy as np

from xnorm import _libraries
from xnorm._core import graph_plan, plan, threads
from xnorm._core.call import Array
from xnorm._core.functions import Function
from xnorm._core.graph_function import GraphFunction, Port
from xnorm._distributed.stages import Merging
from xnorm._graph.nodes import NodeGraph
from xnorm._math.formulas import Norm
from xnorm._math.values import Value

FEWEST_SLICES = 1 << 14
"""For fewer, a kernel would not repay its compilation."""
_MERGE = Function("merge", Norm.NONE, "axes", ("x",), ())


def merged(merging: Merging, *summaries: Array) -> Array:
    """Return what `merging` does."""
    first, *others = summaries
    is_large = type(first) is np.ndarray and first[0].size >= FEWEST_SLICES
    if not (others and is_large and _libraries.has_kernels("numpy")):
        return merging(*summaries)
    function, library = _function(merging, first[0].size), _libraries.module("numpy")
    so_far, found = first.reshape(len(first), -1), np.empty((len(first), first[0].size))
    for other in others:
        given = (*so_far, *other.reshape(found.shape), *found)
        own = graph_plan.find(library, function, library.describe(given))
        assert own is not None
        with threads.limited_to(1):
            own.outputs(given, function.schedule.counts)
        so_far = found
    return found.reshape(first.shape)


class _WideGraph(NodeGraph):
    """A graph in float64, of summaries that a narrower arithmetic made and will read."""

    def __init__(self, narrow: str) -> None:
        super().__init__("float64")
        self.bits, self._narrow = int(narrow[-2:]), narrow

    def narrow(self, v: Value) -> Value:
        return self.rounded_to(v, self._narrow)


@functools.lru_cache(maxsize=plan.MOST_BLUEPRINTS)
def _function(merging: Merging, slices: int) -> GraphFunction:
    m, fields = _WideGraph(merging.arithmetic), range(len(merging.reduction.empty))
    a, b = ([m.input(f"{name}{i}", [0]) for i in fields] for name in "ab")
    inputs = {node.note: Port(node, ((0,),), "float64") for node in a + b}
    both = [m.broadcast(v, a[0].labels) for v in merging.reduction.merged(m, a, b)]
    outputs = {f"both{i}": Port(node, ((0,),), "float64") for i, node in enumerate(both)}
    return GraphFunction(_MERGE, m, {0: slices}, inputs, (), outputs)
