"""Running a `GraphFunction` by groups. Its caller never sees the group of unlabelled elements."""

import array_api_compat as compat

from xnorm import _libraries, _plugins
from xnorm._api.fusion import running
from xnorm._api.groups.partition import Partition
from xnorm._core.call import Array, Scalars
from xnorm._core.graph_function import GraphFunction, Port
from xnorm._core.grouping import GROUP
from xnorm._core.interfaces import Arrays
from xnorm._graph.nodes import OFFSETS


def run(
    function: GraphFunction,
    partition: Partition,
    library: str,
    arrays: Arrays,
    numbers: Scalars,
    buffers: Arrays,
) -> Arrays:
    """Return the outputs. `arrays` has all inputs but the groups' own."""
    if library == "torch":
        _plugins.tensor_graphs.check_for_groups(function, arrays + buffers)
    like = next(filter(compat.is_cupy_array, arrays)) if library == "cupy" else arrays[0]
    place = [*function.inputs].index(OFFSETS)
    own = partition.arrays(library, like)
    if not partition.shape.has_rest:
        given = (*arrays[:place], *own, *arrays[place:])
        return running.run(function, library, given, numbers, buffers)

    ports = [port for name, port in function.inputs.items() if name not in partition.shape.inputs]
    arrays = tuple(map(_with_rest, ports, arrays))
    pairs = [*zip(function.outputs.values(), buffers, strict=True)]
    direct = tuple([None if (GROUP,) in port.axes else one for port, one in pairs])
    later = tuple([one if (GROUP,) in port.axes else None for port, one in pairs])
    running.check_buffers(function, buffers)
    found = running.run(
        function, library, (*arrays[:place], *own, *arrays[place:]), numbers, direct
    )
    return running.written([*map(_without_rest, function.outputs.values(), found)], later)


def _with_rest(port: Port, array: Array) -> Array:
    if (GROUP,) not in port.axes:
        return array
    xp, axis = compat.array_namespace(array), port.axes.index((GROUP,))
    if compat.is_cupy_array(array):
        return _libraries.module("cupy").with_zeros(array, axis)
    shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
    device = {} if compat.is_lazy_array(array) else {"device": compat.device(array)}
    return xp.concat([array, xp.zeros(shape, dtype=array.dtype, **device)], axis=axis)


def _without_rest(port: Port, array: Array) -> Array:
    if (GROUP,) not in port.axes:
        return array
    axis = port.axes.index((GROUP,))
    return array[(*[slice(None)] * axis, slice(0, array.shape[axis] - 1), ...)]
