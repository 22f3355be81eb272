"""Running a `GraphFunction` on the arrays of any library."""

from collections.abc import Sequence

import array_api_compat as compat
import numpy as np

from xnorm import _libraries, _plugins
from xnorm._core import graph_plan, memory, process
from xnorm._core.call import Array, Scalars, complaint
from xnorm._core.graph_function import GraphFunction
from xnorm._core.interfaces import Arrays


def run(
    function: GraphFunction, library: str, arrays: Arrays, numbers: Scalars, buffers: Arrays
) -> Arrays:
    """Return the outputs. `buffers` has the caller's array, or None, for each of them."""
    if library == "torch":
        return _plugins.tensor_graphs.run(function, arrays, numbers, buffers)  # type: ignore[no-any-return]
    if _libraries.has_kernels(library) and not function.is_empty:
        kernels, given = _libraries.module(library), arrays + buffers
        if plan := graph_plan.find(kernels, function, kernels.describe(given)):
            return plan.outputs(given, numbers + function.schedule.counts)
        like = next(one for one in arrays if library == "numpy" or compat.is_cupy_array(one))
        given = tuple([one if one is None else kernels.adopt(one, like) for one in given])
        plan = graph_plan.find(kernels, function, kernels.describe(given))
        assert plan is not None
        found = plan.outputs(given, numbers + function.schedule.counts)
        # A buffer of a subclass, such as a memmap, is returned as it was given.
        return tuple([y if out is None else out for y, out in zip(found, buffers, strict=True)])
    check_buffers(function, buffers)
    if library == "cupy" and _libraries.has_kernels(library):
        return _empty_on_host(function, arrays, numbers, buffers)
    if library == "dask":
        found = process.imported("xnorm._distributed.dask.graphs").run(function, arrays, numbers)
    else:
        found = process.imported("xnorm._generic.graphs").evaluate(function, arrays, numbers, False)
    return written(found, buffers)


def _empty_on_host(
    function: GraphFunction, arrays: Arrays, numbers: Scalars, buffers: Arrays
) -> Arrays:
    """An empty function has few values, which are not worth compiling CuPy's kernels for."""
    cupy, like = _libraries.module("cupy"), next(filter(compat.is_cupy_array, arrays))
    # Only a result that has values is worth waiting for the device.
    has_values = any(all(function.shape(port.axes)) for port in function.outputs.values())
    fetched = cupy.to_host if has_values else lambda one: np.zeros(one.shape, one.dtype)
    given = tuple([fetched(one) if compat.is_cupy_array(one) else one for one in arrays])
    found = run(function, "numpy", given, numbers, (None,) * len(buffers))
    return tuple([cupy.from_host(y, like, out) for y, out in zip(found, buffers, strict=True)])


def check_buffers(function: GraphFunction, buffers: Arrays) -> None:
    """Refuse what `written` could not write, as far as that shows without an address."""
    given = {n: out for n, out in zip(function.outputs, buffers, strict=True) if out is not None}
    memory.check_distinct(function.function, given)
    for name, out in given.items():
        if compat.is_dask_array(out) or compat.is_jax_array(out):
            need = "be left out, since these arrays cannot be written"
            raise TypeError(complaint(function.function, name, need, type(out).__name__))
        if not compat.is_writeable_array(out):
            memory.refuse_read_only(function.function, name)


def written(results: Sequence[Array], buffers: Arrays) -> Arrays:
    """Copy results to those buffers that were given, and return them in their places."""
    for y, out in zip(results, buffers, strict=True):
        if compat.is_cupy_array(out):
            _libraries.module("cupy").write(out, y)
        elif out is not None:
            out[...] = y
    return tuple([y if out is None else out for y, out in zip(results, buffers, strict=True)])
