"""A built-in norm on Dask arrays. The labels are the axes of the call's shape."""

from collections.abc import Mapping

import dask.array as da
from dask.base import tokenize

from xnorm._core import dtypes, roles
from xnorm._core.call import Array, Call, Scalars, Shape, complaint
from xnorm._core.call_graph import axes_of, function_of
from xnorm._core.functions import BACKWARD_OF, LAYER_NORM, RMS_NORM
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._distributed.dask import graphs, tasks
from xnorm._distributed.dask.chunking import Chunking, Placing
from xnorm._distributed.dask.inputs import checked_meta
from xnorm._distributed.dask.task_graph import TaskGraph, source_of
from xnorm._distributed.norm_stages import NormStages, check_scale_layout, for_pieces
from xnorm._graph.recipe import gradient_name


def run(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """Return the call's outputs by name. Nothing is computed."""
    function, recipe, x = call.function, call.recipe, arrays["x"]
    for name in roles.written(arrays):
        need = "be None, as a Dask array cannot be written in place (see dask.array.store)"
        raise TypeError(complaint(function, name, need, type(arrays[name]).__name__))
    like = checked_meta(function, arrays)
    check_scale_layout(call, "a Dask array")
    if 0 in call.shape:
        return {
            name: da.full_like(
                x, call.when_empty(name), dtype=dtypes.numpy_dtype(dtype), shape=shape, chunks=-1
            )
            for name, (shape, dtype) in call.outputs.items()
        }
    if call.is_graph:
        defined = function_of(call)
        found = graphs.run(defined, [arrays[name] for name in defined.inputs], scalars)
        return dict(zip(defined.outputs, found, strict=True))
    chunks, axes = x.chunks, axes_of(x.shape, call.shape)
    if recipe.by_rows and len(chunks[-1]) > 1:
        # A scale needs all of its values, and a rotation both of a pair.
        chunks = x.rechunk(("auto",) * (x.ndim - 1) + (-1,)).chunks
    chunking = Chunking.of(call.shape, [(axes, chunks)], [axes])
    cut, sources, widened = {}, {}, {}
    for name, aligned in _inputs(call).items():
        placing = Placing(aligned, axes_of(arrays[name].shape, aligned))
        cut[name], sources[name] = source_of(chunking, arrays[name], placing)
        if gradient_name(name) in recipe.summed:
            widened[name] = dtypes.widest_arithmetic([recipe.arithmetic, arrays[name].dtype.name])

    norm = NormStages(call, for_pieces(call, _by_axes(call)), scalars, tasks.norm_kernel)
    is_split = not (recipe.given or chunking.cut.isdisjoint(call.reduced))
    stages = [*norm.split(), norm.statistics()] if is_split else [norm.together()]
    token = tokenize(repr(norm.request[1:]), repr(scalars), repr(sources))
    graph = TaskGraph(chunking, f"{function.name}-{token}", cut.values())
    reading = tasks.Reading(function, like, norm.request.within and call.index_strides, widened)
    parts, outputs = graph.staged(stages, sources, call.reduced, reading), {}
    for name, (shape, dtype) in call.outputs.items():
        meta = da.utils.meta_from_array(like, len(shape), dtypes.numpy_dtype(dtype))
        placing = Placing(call.aligned[name], axes_of(shape, call.aligned[name]))
        array, role = graph.array(parts[name], placing, meta, name in recipe.summed), ROLES[name]
        own = None if role.span in (Span.SLICES, Span.BLOCKS) else arrays[role.gradient_of or "x"]
        is_alike = isinstance(own, da.Array) and own.shape == shape
        outputs[name] = array.rechunk(own.chunks) if own is not None and is_alike else array
    return outputs


def _by_axes(call: Call) -> Request:
    """Return the call as a piece sees it. In aligned shapes, a norm by channels is one by axes."""
    forward = LAYER_NORM if call.function.norm.centered else RMS_NORM
    by_axes = BACKWARD_OF[forward] if call.function.backward else forward
    function = call.function if call.function.slices == "axes" else by_axes
    return call.request._replace(
        function=function, axis=call.reduced, num_groups=None, keepdims=True
    )


def _inputs(call: Call) -> dict[str, Shape]:
    """Return the aligned shape of each array that the tasks read."""
    aligned = {name: shape for name, shape in call.aligned.items() if name not in call.outputs}
    if "dbias" in call.outputs:
        aligned["bias"] = call.aligned["dbias"]
    if "saved_rstd" in aligned and call.recipe.norm.centered:
        aligned["saved_mean"] = aligned["saved_rstd"]
    return aligned
