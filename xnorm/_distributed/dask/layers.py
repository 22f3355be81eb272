"""The layers of a call's graph, for whole slices and for split ones."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
from dask.base import tokenize

from xnorm._core import dtypes, roles
from xnorm._core.call import Array, Call, Scalars, complaint
from xnorm._core.functions import Function
from xnorm._core.roles import ROLES, Span
from xnorm._distributed.dask.chunking import Chunking
from xnorm._distributed.dask.graph import Graph, Source, added
from xnorm._distributed.dask.tasks import chunk_library, on_blocks, stages_of
from xnorm._distributed.stages import Stages, check_scale_layout


def run(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """The call's outputs by name. Nothing is computed."""
    x = arrays["x"]
    _check(call.function, arrays)
    check_scale_layout(call, "a Dask array")
    if 0 in call.shape:
        return {
            name: da.full_like(
                x, call.when_empty(name), dtype=dtypes.numpy_dtype(dtype), shape=shape, chunks=-1
            )
            for name, (shape, dtype) in call.outputs.items()
        }
    chunks = x.chunks
    if call.recipe.by_rows and len(chunks[-1]) > 1:
        # A scale needs all of its values, and a rotation both of a pair.
        chunks = x.rechunk(("auto",) * (x.ndim - 1) + (-1,)).chunks
    chunking = Chunking(call, chunks)
    stages, aligned = stages_of(call, scalars), _inputs(call)
    inputs = {name: (chunking.cut(arrays[name], shape), shape) for name, shape in aligned.items()}
    sources = {name: (array.name, shape) for name, (array, shape) in inputs.items()}
    token = tokenize(repr(stages.request[1:]), repr(scalars), sources)
    graph = Graph(chunking, f"{call.function.name}-{token}", [a for a, _ in inputs.values()])
    layers = _layers(call, stages, graph, sources, chunking.splits_slices and not call.recipe.given)

    outputs = {}
    for name, (shape, dtype_name) in call.outputs.items():
        dtype = dtypes.numpy_dtype(dtype_name)
        meta = da.utils.meta_from_array(x, dtype=dtype)
        gather = graph.summed if name in call.recipe.summed else graph.picked
        array = gather(layers[name], name, call.aligned[name], meta).reshape(shape)
        role = ROLES[name]
        like = None if role.span in (Span.SLICES, Span.BLOCKS) else arrays[role.gradient_of or "x"]
        is_alike = isinstance(like, da.Array) and like.shape == shape
        outputs[name] = array.rechunk(like.chunks) if like is not None and is_alike else array
    return outputs


def _check(function: Function, arrays: Mapping[str, Array]) -> None:
    if hasattr(arrays["x"], "expr"):
        need = "be a Dask array made with array.query-planning off, as it is by default"
        raise TypeError(complaint(function, "x", need, "an array expression"))
    library = chunk_library(function, "x", _sample(arrays["x"]))
    for name, array in arrays.items():
        if name in roles.written(arrays):
            need = "be None, as a Dask array cannot be written in place (see dask.array.store)"
            raise TypeError(complaint(function, name, need, type(array).__name__))
        other = chunk_library(function, name, _sample(array))
        # Lists and numbers arrive as NumPy arrays, and join the chunks wherever those are.
        if other != library and (other != "numpy" or isinstance(array, da.Array)):
            need = f"hold arrays of the library of x's chunks, {library}"
            raise TypeError(complaint(function, name, need, other))


def _sample(array: Array) -> Array:
    return array._meta if isinstance(array, da.Array) else array


def _inputs(call: Call) -> dict[str, tuple[int, ...]]:
    """The aligned shape of each array that the tasks read."""
    aligned = {name: shape for name, shape in call.aligned.items() if name not in call.outputs}
    if "dbias" in call.outputs:
        aligned["bias"] = call.aligned["dbias"]
    if "saved_rstd" in aligned and call.recipe.norm.centered:
        aligned["saved_mean"] = aligned["saved_rstd"]
    return aligned


def _layers(
    call: Call, stages: Stages, graph: Graph, inputs: dict[str, Source], split: bool
) -> dict[str, str]:
    """The layer that holds each output. `split` says that a slice spans several pieces."""

    def each_piece(stage: Callable[..., Any], arrays: Mapping[str, Source], *merged: Source) -> str:
        task = functools.partial(on_blocks, stage, stages)
        return graph.each_piece(stage.__name__, task, arrays, merged)

    if not split:
        return dict.fromkeys(call.outputs, each_piece(Stages.together, inputs))

    # A stage is given no more than it reads, or the rest would wait in memory for the merge.
    slices = tuple(1 if axis in call.reduced else n for axis, n in enumerate(call.shape))
    measured = each_piece(Stages.measure, stages.measured(inputs))
    merged = [graph.reduced("moments", stages.merge, graph.field(measured, "moments"), slices)]
    layers = dict.fromkeys(roles.by_slice(call.outputs), each_piece(Stages.statistics, {}, *merged))
    if call.function.adds:
        layers["total"] = measured
        inputs["x"] = graph.field(measured, "total"), call.shape
    if call.function.backward:
        shares = each_piece(Stages.project, stages.projected(inputs), *merged)
        merged.append(graph.reduced("projection", added, shares, slices))
    applied = each_piece(Stages.apply, stages.applied(inputs), *merged)
    return dict.fromkeys(call.outputs, applied) | layers
