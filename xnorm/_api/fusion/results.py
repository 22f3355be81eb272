"""From a finished trace to the function's results, or to its gradients."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import array_api_compat as compat
import numpy as np

from xnorm import _libraries
from xnorm._api.fusion import running
from xnorm._api.fusion.libraries import check_library
from xnorm._api.fusion.lowering import Program, program
from xnorm._core import dtypes, geometry
from xnorm._core.call import Array, complaint
from xnorm._core.interfaces import Arrays
from xnorm._graph.shapes import category
from xnorm._libraries import identify

if TYPE_CHECKING:
    from xnorm._api.fusion.tracing import FusedTrace


def lower(trace: "FusedTrace", words: tuple[str, ...]) -> None:
    """Give the trace the program of these results, and the graph function for its integers."""
    trace.program = found = program(
        trace.function,
        trace.dialect,
        trace.lines,
        tuple(trace.inputs.items()),
        tuple(trace.numbers),
        trace.built_ins,
        words,
    )
    trace.graph_function = (
        found.graph_function if found.is_plain else found.for_values(trace.arrays, trace.numbers)
    )


def realized(trace: "FusedTrace", words: Sequence[str]) -> Arrays:
    """Return the arrays that these words stand for. Only new ones are computed."""
    known = dict(trace.arrays)
    if pending := tuple(dict.fromkeys(word for word in words if word not in known)):
        lower(trace, pending)
        known.update(zip(pending, _outputs(trace, None), strict=True))
    return tuple([known[word] for word in words])


def require_whole(trace: "FusedTrace", use: str) -> None:
    if trace.obstacle:
        raise TypeError(
            f"{trace.function.name}: {use} needs a function that is fused as a whole, and "
            f"{trace.obstacle} runs by itself: call that outside the function"
        )


def computed(trace: "FusedTrace", out: Any) -> Any:
    """Return what the function would have returned."""
    found = _outputs(trace, out) if trace.obstacle is None else outputs(trace, out)
    return found[0] if trace.kind is None else packed(trace, found)


def packed(trace: "FusedTrace", found: Sequence[Any]) -> Any:
    if trace.kind is None:
        return found[0]
    return trace.kind._make(found) if hasattr(trace.kind, "_make") else tuple(found)


def outputs(trace: "FusedTrace", out: Any) -> Arrays:
    if trace.obstacle and out is None:
        return realized(trace, trace.results)
    require_whole(trace, "out=")
    return _outputs(trace, out)


def _outputs(trace: "FusedTrace", out: Any) -> Arrays:
    found, function = trace.program, trace.graph_function
    arrays, numbers = found.pick_arrays(trace.arrays), _numbers(trace) if found.numbers else ()
    buffers = found.no_buffers if out is None else _buffers(trace, out)
    if found.is_plain:
        return trace.run(function, trace.library, arrays, numbers, buffers)
    ports, wanted = function.outputs.values(), [found.dtypes[word] for word in found.results]
    is_cast = [port.dtype != dtype for port, dtype in zip(ports, wanted, strict=True)]
    direct = tuple([None if cast else one for one, cast in zip(buffers, is_cast, strict=True)])
    later = tuple([one if cast else None for one, cast in zip(buffers, is_cast, strict=True)])
    running.check_buffers(function, buffers)
    ys = trace.run(function, trace.library, arrays, numbers, direct)
    xp = compat.array_namespace(ys[0])
    ys = [
        xp.astype(y, getattr(xp, d)) if c else y
        for y, d, c in zip(ys, wanted, is_cast, strict=True)
    ]  # type: ignore[assignment]
    return running.written(ys, later)


def gradients(trace: "FusedTrace", asked: tuple[Any, Sequence[int]]) -> dict[int, Array]:
    """From dy and the wanted arguments' places, return the gradients of those that are floats."""
    require_whole(trace, "backward")
    found, function, (dy, places) = trace.program, trace.graph_function, asked
    arrays = {f"array{place}": place for place in places}
    arrays = {n: p for n, p in arrays.items() if n in trace.arrays and _is_float(trace.arrays[n])}
    arriving = {}
    for name, word, one in zip(
        function.outputs, found.results, entries(trace, "dy", dy), strict=True
    ):
        if one is not None and category(found.dtypes[word]) == 2:
            arriving[name] = _checked_gradient(trace, name.replace("out", "dy"), word, one)
    wanted = [word for word, source in found.sources.items() if source.array in arrays]
    zeros = [n for n in arrays if not arriving or n not in found.sources]
    # Slices that do not meet get their gradients in place.
    apart = found.apart if arriving and _libraries.has_kernels(trace.library) else {}
    totals = {name: _new_like(trace, trace.arrays[name], apart.get(name)) for name in zeros}
    if wanted and arriving:
        sources = [found.sources[word] for word in wanted]
        buffers = tuple([totals[name][part] if name in apart else None for name, part in sources])
        given = (*found.pick_arrays(trace.arrays), *arriving.values())
        backward = function.backward([*arriving], wanted)
        computed = trace.run(backward, trace.library, given, _numbers(trace), buffers)
        for (name, part), gradient, buffer in zip(sources, computed, buffers, strict=True):
            if buffer is None:  # A whole array comes before its slices.
                totals[name] = _added(totals[name], part, gradient) if part else gradient
    return {place: totals[name] for name, place in arrays.items()}


def entries(trace: "FusedTrace", name: str, value: Any) -> Sequence[Any]:
    """Return an entry of `out` or `dy` for each result."""
    if trace.kind is None:
        return (value,)
    if not isinstance(value, tuple | list) or len(value) != len(trace.results):
        need = f"be a tuple of {len(trace.results)} arrays or None, one for each result"
        got = f"{len(value)} entries" if isinstance(value, tuple | list) else type(value).__name__
        raise TypeError(complaint(trace.function, name, need, got))
    return value


def _numbers(trace: "FusedTrace") -> tuple[float, ...]:
    return tuple(map(float, trace.program.pick_numbers(trace.numbers)))


def _is_float(array: Array) -> bool:
    return category(array.dtype) == 2


def _buffers(trace: "FusedTrace", out: Any) -> Arrays:
    found, buffers = trace.program, tuple(entries(trace, "out", out))
    for name, word, one in zip(trace.graph_function.outputs, found.results, buffers, strict=True):
        if one is None:
            continue
        is_alike = type(one) is type(trace.like)
        if not is_alike and identify.library_of(trace.function, name, one) != trace.library:
            need = f"be an array of {trace.library}"
            raise TypeError(complaint(trace.function, name, need, type(one).__name__))
        _check_shape(trace, found, name, word, one)
        if (dtype := dtypes.name_of(one.dtype)) != found.dtypes[word]:
            need = f"have the result's dtype {found.dtypes[word]}"
            raise TypeError(complaint(trace.function, name, need, dtype))
    return buffers


def _checked_gradient(trace: "FusedTrace", name: str, word: str, dy: Any) -> Array:
    if type(dy) is not type(trace.like) or trace.library == "dask":
        dy = identify.unwrapped(dy)
        if identify.library_of(trace.function, name, dy) == identify.PLAIN:
            dy = identify.from_plain(trace.function, name, dy)
            if trace.library not in ("numpy", "cupy", "dask"):
                xp = compat.array_namespace(trace.like)
                dy = xp.asarray(dy, device=compat.device(trace.like))
        check_library(trace.function, name, dy, trace.library)
    if getattr(dy.dtype, "kind", "f") not in "fiubV" or getattr(dy.dtype, "is_complex", False):
        raise TypeError(complaint(trace.function, name, "hold real numbers", dy.dtype))
    _check_shape(trace, trace.program, name, word, dy)
    return dy


def _check_shape(trace: "FusedTrace", found: Program, name: str, word: str, array: Array) -> None:
    if array.shape != (shape := found.shapes[word]):
        need = f"have the result's shape {shape}"
        raise ValueError(complaint(trace.function, name, need, tuple(array.shape)))


def _new_like(trace: "FusedTrace", array: Array, is_overwritten: bool | None) -> Array:
    """Return zeros in an array's shape and dtype, or any values if all are to be overwritten."""
    if not _libraries.has_kernels(trace.library):
        xp = compat.array_namespace(trace.like)
        return xp.zeros_like(xp.asarray(array) if isinstance(array, np.ndarray) else array)
    kernels = _libraries.module(trace.library)
    (layout,) = kernels.layouts_of(kernels.describe((kernels.adopt(array, trace.like),)))
    dtype = dtypes.numpy_dtype(layout.dtype.name)
    order = geometry.memory_order(layout.shape, layout.strides)
    strides = geometry.dense_strides(layout.shape, dtype.itemsize, order)
    new = kernels.allocator(layout._replace(dtype=dtype, strides=strides))()
    if new.size and not is_overwritten:
        kernels.fill(new, 0)
    return new


@np.errstate(all="ignore")
def _added(total: Array, part: tuple[Any, ...], gradient: Array) -> Array:
    if compat.is_jax_array(total):
        return total.at[part].add(gradient)
    total[part] += gradient
    return total
