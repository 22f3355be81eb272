"""The layers of a call's graph, for whole slices and for split ones."""

from collections.abc import Mapping

import dask.array as da
import numpy as np
from dask.base import tokenize

from xnorm._core import dtypes, roles
from xnorm._core.call import Array, Call, Scalars, complaint
from xnorm._core.functions import FUNCTIONS, Function
from xnorm._core.request import Request
from xnorm._core.roles import ROLES, Span
from xnorm._dask.chunking import Chunking
from xnorm._dask.graph import Graph
from xnorm._dask.tasks import Work, chunk_library
from xnorm._libraries import checked


def run(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """The call's outputs by name. Nothing is computed."""
    x = arrays["x"]
    _check(call.function, arrays)
    if 0 in call.shape:
        return {
            name: da.full_like(
                x, call.when_empty(name), dtype=dtypes.numpy_dtype(dtype), shape=shape, chunks=-1
            )
            for name, (shape, dtype) in call.outputs.items()
        }
    chunks = x.chunks
    if call.recipe.largest is not None and len(chunks[-1]) > 1:
        # A scale needs all of its values before the first is stored.
        chunks = x.rechunk(("auto",) * (x.ndim - 1) + (-1,)).chunks
    chunking = Chunking(call, chunks)
    split = chunking.splits_slices and not call.recipe.given
    if split and call.request.pre:
        return _with_pre_apart(call, arrays, scalars)
    work, aligned = Work.of(call, scalars), _inputs(call, split)
    inputs = {name: (chunking.cut(arrays[name], shape), shape) for name, shape in aligned.items()}
    token = tokenize(work.token(), {name: (a.name, shape) for name, (a, shape) in inputs.items()})
    graph = Graph(chunking, f"{call.function.name}-{token}", inputs)
    layers = _split_layers(call, work, graph) if split else _whole_layers(call, work, graph)

    outputs = {}
    for name, (shape, dtype_name) in call.outputs.items():
        dtype = dtypes.numpy_dtype(dtype_name)
        meta = da.utils.meta_from_array(x, dtype=dtype)
        gather = graph.summed if name in call.recipe.summed else graph.picked
        array = gather(layers[name], name, call.aligned[name], meta).reshape(shape)
        role = ROLES[name]
        like = None if role.span in (Span.SLICES, Span.BLOCKS) else arrays[role.gradient_of or "x"]
        outputs[name] = array.rechunk(like.chunks) if isinstance(like, da.Array) else array
    return outputs


def _with_pre_apart(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """Where slices are split, `pre` is a call of its own, and the call without it follows."""
    function, request, wide = call.function, call.request, call.recipe.arithmetic
    numbers = dict(zip(request.scalars(), scalars, strict=True))

    def part(request: Request, given: Mapping[str, Array], **own: float) -> dict[str, Array]:
        given = {name: given[name] for name in request.slots() if given.get(name) is not None}
        scalars = tuple((numbers | own)[name] for name in request.scalars())
        return run(checked(request, given), given, scalars)

    # With a variance of 1, RMSNorm does nothing but its steps.
    only_pre = Request(FUNCTIONS["rms_norm"], dtype=wide, pre=request.pre, further=request.further)
    for_pre = {name: arrays[name] for name in call.recipe.measured_arrays} | {"var": np.ones(())}
    measured = part(only_pre, for_pre, eps=0.0)["out"]
    dtype, rest = call.outputs["out"].dtype, {**arrays, "x": measured, "dresidual": None}
    outputs = part(request._replace(pre=(), dtype=wide if function.backward else dtype), rest)
    if function.backward:
        for_pre |= {"dy": outputs["out"], "dresidual": arrays.get("dresidual")}
        back = only_pre._replace(
            function=FUNCTIONS["rms_norm_backward"],
            dtype=dtype,
            return_operand_grads=request.return_operand_grads,
        )
        outputs |= part(back, for_pre, eps=0.0)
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


def _inputs(call: Call, split: bool) -> dict[str, tuple[int, ...]]:
    """The aligned shape of each array that the tasks read."""
    aligned = {name: shape for name, shape in call.aligned.items() if name not in call.outputs}
    if "dbias" in call.outputs:
        aligned["bias"] = call.aligned["dbias"]
    if split:
        # Merged moments are more exact than a saved mean, which was rounded.
        aligned.pop("saved_mean", None)
    elif "saved_rstd" in aligned and call.recipe.norm.centered:
        aligned["saved_mean"] = aligned["saved_rstd"]
    return aligned


def _whole_layers(call: Call, work: Work, graph: Graph) -> dict[str, str]:
    """The layer that holds each output, when every piece can be treated alone."""
    return dict.fromkeys(call.outputs, graph.each_piece("kernel", work.whole, graph.inputs))


def _split_layers(call: Call, work: Work, graph: Graph) -> dict[str, str]:
    """The layer that holds each output, when a slice spans several pieces."""
    inputs, layers = dict(graph.inputs), {}
    slices = tuple(1 if axis in call.reduced else n for axis, n in enumerate(call.shape))
    if call.function.adds:
        terms = {name: inputs.pop(name) for name in list(inputs) if name in ("x", "residual")}
        layers["total"] = graph.each_piece("add", work.total, terms)
        inputs["x"] = graph.field(layers["total"], "total"), call.shape

    measured = {name: source for name, source in inputs.items() if name in ("x", "where")}
    pieces = graph.each_piece("measure", work.measure, {"x": inputs["x"]} | measured)
    moments = graph.reduced("moments", work.merge, pieces, slices), slices
    if not call.function.normalizes:
        return dict.fromkeys(call.outputs, graph.mapped("statistics", work.statistics, *moments))
    if not call.function.backward:
        layer = graph.each_piece("apply", work.apply, inputs, slice_=moments)
        return dict.fromkeys(call.outputs, layer) | layers

    # dx alone needs dresidual, which would otherwise be held in memory while the sums are made.
    before_dx = {name: source for name, source in inputs.items() if name != "dresidual"}
    partial = graph.each_piece("partial", work.partial_sums, before_dx, slice_=moments)
    sums = graph.reduced("sums", work.add_sums, graph.field(partial, "sums"), slices), slices
    dx = graph.each_piece("dx", work.input_gradient, inputs, slice_=moments, sums=sums)
    return dict.fromkeys(call.outputs, partial) | {"out": dx}
