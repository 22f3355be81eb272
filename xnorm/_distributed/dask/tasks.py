"""What the workers run. Arrays here have the call's aligned shapes, so every slice spans axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import array_api_compat as compat

from xnorm import _generic, _libraries
from xnorm._core import dtypes, threads
from xnorm._core.call import Array, Call, Scalars, Shape, complaint
from xnorm._core.functions import BACKWARD_OF, LAYER_NORM, RMS_NORM, Function
from xnorm._core.request import Request
from xnorm._distributed.stages import Arrays, Stages, for_pieces
from xnorm._graph.recipe import gradient_name
from xnorm._libraries import identify


def chunk_library(function: Function, name: str, chunk: Array) -> str:
    library = identify.library_of(function, name, chunk)
    if library not in ("numpy", "cupy"):
        need = "have chunks that are NumPy or CuPy arrays"
        raise TypeError(complaint(function, name, need, type(chunk).__name__))
    return library


def stages_of(call: Call, scalars: Scalars) -> Stages:
    """The call as each piece sees it. In the aligned shapes, a norm by channels is one by axes."""
    forward = LAYER_NORM if call.function.norm.centered else RMS_NORM
    by_axes = BACKWARD_OF[forward] if call.function.backward else forward
    request = call.request._replace(
        function=call.function if call.function.slices == "axes" else by_axes,
        axis=call.reduced,
        num_groups=None,
        keepdims=True,
    )
    return Stages(call, for_pieces(call, request), scalars, _kernel)


def on_blocks(
    stage: Callable[..., Any],
    stages: Stages,
    blocks: Sequence[Array],
    shapes: Mapping[str, Shape],
    first_index: int,
    *merged: Array,
) -> Any:
    """Run a method of `Stages` on a piece. `shapes` are its blocks' aligned ones, x's first."""
    arrays = {}
    for name, block in zip(shapes, blocks, strict=True):
        # A Dask array's declared type of chunk may be wrong.
        library = chunk_library(stages.request.function, name, block)
        if library == "numpy" and compat.is_cupy_array(x := blocks[0]):
            block = compat.array_namespace(x).asarray(block, device=x.device)
        # A gradient has its input's dtype, and must not be narrow before it is summed.
        if gradient_name(name) in stages.recipe.summed:
            wide = dtypes.widest_arithmetic([stages.recipe.arithmetic, block.dtype.name])
            block = block.astype(wide, copy=False)
        arrays[name] = block.reshape(shapes[name])
    if stages.request.within and arrays:
        xp = compat.array_namespace(x := blocks[0])
        arrays["first_index"] = xp.asarray(first_index, dtype=xp.int64, device=x.device)
    return stage(stages, arrays, *merged)


def _kernel(request: Request, arrays: Arrays, scalars: Scalars) -> dict[str, Array]:
    """One kernel call, on one thread: Dask already runs a task on each core."""
    library = chunk_library(request.function, "x", arrays["x"])
    if not _libraries.has_kernels(library):
        call = _libraries.checked(request, arrays)
        return _generic.evaluate(call, arrays, scalars, followed=False)
    plan, adopted = _libraries.planned(library, request, arrays)
    with threads.limited_to(1):
        return dict(zip(request.outputs(arrays), plan.outputs(adopted, scalars), strict=True))
