"""A graph on the arrays of any array-API library.

A library that differentiates it never looks inside: it is given the graph's own derivatives.
"""

from collections.abc import Sequence

import array_api_compat as compat
import numpy as np

from xnorm._core import process
from xnorm._core.call import Array, Scalars
from xnorm._core.graph_function import GraphFunction
from xnorm._generic.adoption import adopted
from xnorm._generic.nodes import computed
from xnorm._generic.segments import adopted_integers
from xnorm._graph.nodes import GROUP_INPUTS


def evaluate(
    function: GraphFunction, arrays: Sequence[Array], numbers: Scalars, followed: bool
) -> tuple[Array, ...]:
    """Return the outputs, as new arrays. JAX's have derivatives, and tensors if `followed`."""
    like = next((a for a in arrays if not isinstance(a, np.ndarray | np.generic)), arrays[0])
    xp = compat.array_namespace(like)
    named = {
        name: adopted_integers(array, like)
        if name in GROUP_INPUTS
        else adopted(function.function, name, array, like, name in function.seeds)
        for name, array in zip(function.inputs, arrays, strict=True)
    }
    run = computed
    if compat.is_jax_namespace(xp):
        run = process.imported("xnorm._generic.jax_graphs").computed
    elif followed and compat.is_torch_namespace(xp):
        run = process.imported("xnorm._generic.tensor_graphs").computed
    return tuple(run(function, named, numbers))
