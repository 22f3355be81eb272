"""A graph on Dask arrays. Each of its kernels runs on the pieces of its own labels."""

import functools
from collections.abc import Sequence

import dask.array as da
from dask.base import tokenize

from xnorm._core import dtypes
from xnorm._core.call import Array, Scalars
from xnorm._core.graph_function import Axes, GraphFunction
from xnorm._distributed.dask import tasks
from xnorm._distributed.dask.chunking import Chunking, Placing
from xnorm._distributed.dask.groups import Parts, PartTaskGraph
from xnorm._distributed.dask.inputs import checked_meta
from xnorm._distributed.dask.task_graph import TaskGraph, source_of
from xnorm._distributed.graph_stages import split_kernels


def run(function: GraphFunction, arrays: Sequence[Array], numbers: Scalars) -> tuple[Array, ...]:
    """Return the outputs. Nothing is computed. Some of the arrays may be NumPy's or CuPy's."""
    values = dict(zip(function.inputs, arrays, strict=True))
    like, labels = checked_meta(function.function, values), sorted(function.sizes)
    shape = tuple(function.sizes[label] for label in labels)

    def placed(axes: Axes) -> Placing:
        own = sum(axes, ())
        aligned = tuple(function.sizes[label] if label in own else 1 for label in labels)
        return Placing(aligned, tuple(tuple(map(labels.index, axis)) for axis in axes))

    placings = {n: placed(port.axes) for n, port in {**function.inputs, **function.outputs}.items()}
    lazy = [name for name, array in values.items() if isinstance(array, da.Array)]
    lazy.sort(key=lambda name: -values[name].size)
    chunked = [(placings[name].axes, values[name].chunks) for name in lazy]
    whole = Chunking.of(shape, chunked, [placing.axes for placing in placings.values()])
    groups = function.graph.grouped and Parts(function, whole, values)
    whole, uncut = (groups.whole, groups.uncut) if groups else (whole, set())
    cut = frozenset(labels[i] for i in whole.cut) - uncut
    on_piece = functools.partial(tasks.graph_kernel, like)

    for kernel in split_kernels(function, cut, numbers, on_piece):
        own = zip(labels, whole.sizes, strict=True)
        chunking = Chunking(tuple(sizes if n in kernel.domain else (1,) for n, sizes in own))
        inputs, sources, outputs = [], {}, {}
        for name, (array, along, dtype) in kernel.operands.items():
            placing = placings.setdefault(array, placed(tuple((n,) for n in sorted(along))))
            if array in values:
                values[array], sources[name] = source_of(whole, values[array], placing)
                inputs.append(values[array])
            else:
                outputs[name] = placing, dtype
        token = tokenize(kernel.token, repr((sources, outputs, chunking)), type(like).__module__)
        described = chunking, f"{function.function.name}-{token}", inputs
        is_grouped = groups and groups.by.element in kernel.over
        graph = (
            PartTaskGraph(groups, *described) if groups and is_grouped else TaskGraph(*described)
        )
        reading = tasks.Reading(function.function, like, kernel.index_strides, {})
        parts = graph.staged(kernel.stages, sources, [*map(labels.index, kernel.over)], reading)
        for name, (placing, dtype) in outputs.items():
            meta = da.utils.meta_from_array(like, len(placing.axes), dtypes.numpy_dtype(dtype))
            found = graph.array(parts[name], placing, meta, name in kernel.summed)
            values[kernel.operands[name].array] = found

    # An output has the chunks of an input that lies as it does.
    chunks = dict(reversed(chunked))
    return tuple(values[n].rechunk(chunks.get(placings[n].axes, {})) for n in function.outputs)
