"""The formulas in the operations of any array-API library."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes, memory, overlap, process, roles
from xnorm._core.call import Array, Call, Scalars, complaint
from xnorm._core.roles import ROLES
from xnorm._generic.adoption import adopted
from xnorm._generic.differentiable import FollowedMath
from xnorm._generic.evaluation import Evaluation, by_graph
from xnorm._generic.math import ArrayMath, has_float64, has_numpy_dtypes
from xnorm._generic.rounding import rounded


def run(call: Call, arrays: Mapping[str, Array], scalars: Scalars) -> dict[str, Array]:
    """The call's outputs by name, with the caller's buffers written."""
    _check_memory(call, arrays)
    if compat.is_jax_array(arrays["x"]):
        return dict(process.imported("xnorm._generic.jax").run(call, arrays, scalars))
    outputs = evaluate(call, arrays, scalars, followed=False)
    for name, value in outputs.items():
        if (holder := roles.holder_of(name)) in arrays:
            arrays[holder][...] = value
            outputs[name] = arrays[holder]
    return outputs


def evaluate(
    call: Call, arrays: Mapping[str, Array], scalars: Scalars, followed: bool
) -> dict[str, Array]:
    """The call's outputs by name, all as new arrays. If `followed`, they have derivatives."""
    x = arrays["x"]
    xp = compat.array_namespace(x)
    call = within_reach(call, xp, x)
    of_outputs = {name: spec.dtype for name, spec in call.outputs.items()}
    m = (FollowedMath if followed else ArrayMath)(xp, call.recipe.arithmetic, compat.device(x))
    integers = call.recipe.integers
    inputs = {
        name: xp.reshape(adopted(call.function, name, arrays[name], x, name in integers), shape)
        for name, shape in call.aligned.items()
        if name not in call.outputs or name in call.recipe.accumulated
    }
    # Libraries built on NumPy would warn of what the formulas expect and select away.
    with np.errstate(all="ignore"):
        is_empty = any(type(size) is int and size == 0 for size in call.shape)
        if is_empty and "whole_m2" not in arrays:  # An empty piece still has its slice's moments.
            # Sums of no element, which tie the outputs to the inputs' gradients.
            tied = [a[None][:0] for a in inputs.values()] if followed else []
            zero = sum(xp.sum(xp.astype(nothing, m.dtype)) for nothing in tied)
            values = {name: m.value(call.when_empty(name)) + zero for name in call.outputs}
            values |= {n: inputs[old] for n in values if (old := ROLES[n].updates)}
        elif call.is_graph or (followed and _has_steps_at_gaps(call)):
            values = by_graph(call, inputs, scalars, followed)
        else:
            values = Evaluation(m, call, inputs, scalars, followed).outputs()
        for name in call.recipe.accumulated:
            wide = getattr(xp, dtypes.widest_arithmetic([call.recipe.arithmetic, of_outputs[name]]))
            values[name] = xp.astype(values[name], wide) + xp.astype(inputs[name], wide)
        return {name: _stored(m, call, name, values[name]) for name in call.outputs}


def _has_steps_at_gaps(call: Call) -> bool:
    """Whether a step may meet a value that is left out, which only a graph keeps from gradients."""
    recipe, request = call.recipe, call.request
    has_gaps = request.skip_nan or recipe.measuring.weighted or recipe.measuring.corrected
    return bool(recipe.pre or recipe.post) and has_gaps and not (request.stage or request.within)


def _stored(m: ArrayMath, call: Call, name: str, v: Array) -> Array:
    (shape, holder), form = call.outputs[name], call.recipe.format
    aligned = call.shape if form and name == "out" else call.aligned[name]
    v = v if v.shape == aligned else m.xp.broadcast_to(v, aligned)
    dtype = form.scale if form and name == "scale_out" else call.bits_of.get(name, holder)
    return m.xp.reshape(rounded(m, v, dtype, holder), shape)


def _check_memory(call: Call, arrays: Mapping[str, Array]) -> None:
    function, xp = call.function, compat.array_namespace(arrays["x"])
    # JAX places its own operands, and has no device for those that it traces or shards.
    if not compat.is_jax_namespace(xp):
        placed = {n: compat.device(a) for n, a in arrays.items() if not isinstance(a, np.ndarray)}
        memory.check_devices(function, placed)
    written = {name: arrays[name] for name in roles.written(arrays)}
    for name, target in written.items():
        if not (has_numpy_dtypes(xp) or compat.is_writeable_array(target)):
            got = f"an array of {xp.__name__}, which cannot be written in place"
            raise TypeError(complaint(function, name, "be None", got))
        try:
            # Writing nothing shows a read-only array before another output has been changed.
            nothing = (..., slice(0, 0)) if target.ndim else ...
            target[nothing] = target[nothing]
        except ValueError:
            memory.refuse_read_only(function, name)
    memory.check_distinct(function, written)
    seen = {name: view for name in written if (view := _footprint(written[name])) is not None}
    for name, view in seen.items():
        memory.check_elements_apart(function, name, view.shape, view.strides, view.itemsize)
    for (name, a), (other, b) in itertools.combinations(seen.items(), 2):
        if overlap.overlap(a, b):
            memory.refuse_overlap(function, name, other)


def _footprint(array: Array) -> Array | None:
    """A NumPy array over an array's addresses, if its library tells them."""
    if compat.is_cupy_array(array):
        return overlap.footprint(array.data.ptr, array.shape, array.strides, array.itemsize)
    try:
        return array if isinstance(array, np.ndarray) else np.from_dlpack(array)
    except (AttributeError, BufferError, RuntimeError, ValueError):
        return None


def within_reach(call: Call, xp: Any, x: Array) -> Call:
    """The call with the dtypes that the library has, where the caller has asked for no others."""
    function, own = call.function, dtypes.name_of(x.dtype)

    def exists(dtype: str) -> bool:
        if dtype == "float64" and own != dtype:
            return has_float64(xp, compat.device(x))
        return has_numpy_dtypes(xp) or hasattr(xp, dtype)

    recipe, outputs = call.recipe, dict(call.outputs)
    if not exists(recipe.arithmetic) and dtypes.arithmetic(own) == "float32" and not function.adds:
        recipe = dataclasses.replace(recipe, arithmetic="float32")
    if not exists(recipe.arithmetic):
        name = "x" if dtypes.arithmetic(own) == "float64" else "residual"
        need = f"be an array of floats, as {xp.__name__} has no float64 here"
        raise TypeError(complaint(function, name, need, "values that are computed in float64"))
    for name, spec in call.outputs.items():
        # float8 is rounded by the library, even into bytes.
        dtype = call.bits_of[name] if call.bits_of.get(name) in dtypes.FLOAT8 else spec.dtype
        if exists(dtype):
            continue
        # A list has no dtype of its own, and a summary has the widest that there is.
        if not (ROLES[name].gradient_of or function.summarizes):
            need = f"be one that {xp.__name__} has here"
            option = "scale_dtype" if name == "scale_out" else "dtype"
            raise TypeError(complaint(function, option, need, dtype))
        outputs[name] = spec._replace(dtype=recipe.arithmetic)
    return dataclasses.replace(call, recipe=recipe, outputs=outputs)
