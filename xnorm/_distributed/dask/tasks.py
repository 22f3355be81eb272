"""What the workers run. A stage's arrays have an axis for each label."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xnorm import _generic, _libraries
from xnorm._core import threads
from xnorm._core.call import Array, Scalars, Shape, complaint
from xnorm._core.functions import Function
from xnorm._core.graph_function import Axes
from xnorm._core.request import Request
from xnorm._distributed.dask.chunking import Index, Placing
from xnorm._distributed.graph_stages import PieceKernel
from xnorm._distributed.stages import Arrays, Stage
from xnorm._generic.labels import along_axes, along_labels
from xnorm._libraries import identify


class Reading(NamedTuple):
    """What a task needs to make blocks into a stage's arrays."""

    function: Function
    like: Array
    """An empty array of the chunks' library."""
    index_strides: Shape | None
    widened: Mapping[str, str]
    """Dtypes for the inputs whose gradients must not be narrow before they are summed."""


def chunk_library(function: Function, name: str, chunk: Array) -> str:
    library = identify.library_of(function, name, chunk)
    if library == identify.PLAIN and isinstance(chunk, np.generic):
        return "numpy"
    if library not in ("numpy", "cupy"):
        need = "have chunks that are NumPy or CuPy arrays"
        raise TypeError(complaint(function, name, need, type(chunk).__name__))
    return library


def on_blocks(
    stage: Stage,
    reading: Reading,
    axes: Mapping[str, Axes],
    blocks: Sequence[Array],
    shapes: Sequence[Shape],
    start: Index,
    extent: Shape,
    *summaries: Array,
) -> Arrays:
    like = next(filter(compat.is_cupy_array, blocks), reading.like)
    xp, arrays = compat.array_namespace(like), {}
    for (name, own), block, shape in zip(axes.items(), blocks, shapes, strict=True):
        # A Dask array's declared type of chunk may be wrong.
        if chunk_library(reading.function, name, block) == "numpy":
            block = xp.asarray(block, device=compat.device(like))
        block = block.astype(reading.widened.get(name, block.dtype), copy=False)
        arrays[name] = along_labels(xp, block, own, dict(enumerate(shape)))
    if reading.index_strides is not None and "first_index" in stage.reads:
        first = sum(map(operator.mul, start, reading.index_strides))
        arrays["first_index"] = xp.asarray(first, dtype=xp.int64, device=compat.device(like))
    with threads.limited_to(1):  # Dask already runs a task on each core.
        return stage.run(arrays, extent, *summaries)


def norm_kernel(request: Request, arrays: Arrays, scalars: Scalars) -> dict[str, Array]:
    library = chunk_library(request.function, "x", arrays["x"])
    if not _libraries.has_kernels(library):
        call = _libraries.checked(request, arrays)
        return _generic.evaluate(call, arrays, scalars, followed=False)
    plan, adopted = _libraries.planned(library, request, arrays)
    return dict(zip(request.outputs(arrays), plan.outputs(adopted, scalars), strict=True))


def graph_kernel(
    like: Array, kernel: PieceKernel, arrays: Arrays, shape: Shape, numbers: Scalars
) -> Sequence[Array]:
    like, library = next(iter(arrays.values()), like), None
    if _libraries.has_kernels(name := chunk_library(kernel.function, "x", like)):
        library = _libraries.module(name)
        arrays = {name: library.adopt(array, like) for name, array in arrays.items()}
    return kernel.outputs_of(library, like, arrays, shape, numbers)


@np.errstate(all="ignore")
def added(*parts: Array) -> Array:
    xp = compat.array_namespace(*parts)
    return xp.sum(xp.stack(parts), axis=0, dtype=xp.float64)


@np.errstate(all="ignore")
def finished(part: Array, extent: Shape, placing: Placing, dtype: Any) -> Array:
    xp = compat.array_namespace(part)
    return along_axes(xp, part, placing.axes, dict(enumerate(extent))).astype(dtype, copy=False)
