"""The formulas in the operations of any array-API library."""

import itertools
from collections.abc import Mapping
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes, memory, overlap, process, roles
from xnorm._core.call import Array, Call, Scalars, complaint
from xnorm._core.roles import ROLES
from xnorm._generic.evaluation import Evaluation
from xnorm._generic.followed import FollowedMath
from xnorm._generic.math import ArrayMath, dtype_of, has_numpy_dtypes
from xnorm._math import formulas, special
from xnorm._math.values import Value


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
    of_outputs = _output_dtypes(call, xp, x)
    m = (FollowedMath if followed else ArrayMath)(xp, call.recipe.arithmetic, compat.device(x))
    inputs = {
        name: xp.reshape(_adopted(m, arrays[name]), shape)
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
        else:
            values = Evaluation(m, call, inputs, scalars, followed).outputs()
        for name in call.recipe.accumulated:
            wide = getattr(xp, dtypes.widest_arithmetic([call.recipe.arithmetic, of_outputs[name]]))
            values[name] = xp.astype(values[name], wide) + xp.astype(inputs[name], wide)
        return {
            name: xp.reshape(_rounded(m, values[name], call.aligned[name], of_outputs[name]), shape)
            for name, (shape, _) in call.outputs.items()
        }


def _check_memory(call: Call, arrays: Mapping[str, Array]) -> None:
    function, xp = call.function, compat.array_namespace(arrays["x"])
    # JAX places its own operands, and has no device for those that it traces or shards.
    if not compat.is_jax_namespace(xp):
        placed = {n: compat.device(a) for n, a in arrays.items() if not isinstance(a, np.ndarray)}
        memory.check_devices(function, placed)
    written = {name: arrays[name] for name in roles.written(arrays)}
    for name, target in written.items():
        if has_numpy_dtypes(xp):
            layout = target.shape, target.strides, target.itemsize
            memory.check_elements_apart(function, name, *layout)
        elif not compat.is_writeable_array(target):
            got = f"an array of {xp.__name__}, which cannot be written in place"
            raise TypeError(complaint(function, name, "be None", got))
        try:
            # Writing nothing shows a read-only array before another output has been changed.
            nothing = (..., slice(0, 0)) if target.ndim else ...
            target[nothing] = target[nothing]
        except ValueError:
            memory.refuse_read_only(function, name)
    memory.check_distinct(function, written)
    if compat.is_numpy_namespace(xp):
        for (name, a), (other, b) in itertools.combinations(written.items(), 2):
            if overlap.overlap(a, b):
                memory.refuse_overlap(function, name, other)


def _output_dtypes(call: Call, xp: Any, x: Array) -> dict[str, str]:
    function, own = call.function, dtypes.name_of(x.dtype)

    def exists(dtype: str) -> bool:
        if dtype == "float64" and own != dtype and xp.__array_api_version__ >= "2023.12":
            return dtype in xp.__array_namespace_info__().dtypes(device=compat.device(x))
        return has_numpy_dtypes(xp) or hasattr(xp, dtype)

    if not exists(call.recipe.arithmetic):
        name = "x" if dtypes.arithmetic(own) == "float64" else "residual"
        need = f"be an array of floats, as {xp.__name__} has no float64 here"
        raise TypeError(complaint(function, name, need, "values that are computed in float64"))
    found = {name: spec.dtype for name, spec in call.outputs.items()}
    for name, dtype in found.items():
        if exists(dtype):
            continue
        if not ROLES[name].gradient_of:
            need = f"be one that {xp.__name__} has here"
            raise TypeError(complaint(function, "dtype", need, dtype))
        # The input was a list, which has no dtype of its own.
        found[name] = call.recipe.arithmetic
    return found


def _adopted(m: ArrayMath, array: Array) -> Array:
    """An argument that was a list or a number arrives as a NumPy array."""
    if not isinstance(array, np.ndarray):
        return array
    if compat.is_numpy_namespace(m.xp):
        return np.asarray(array)  # A subclass may give the operators other meanings.
    return m.xp.asarray(array.astype(float).tolist(), dtype=m.dtype, device=m.device)


def _rounded(m: ArrayMath, v: Value, shape: tuple[int, ...], dtype: str) -> Array:
    xp = m.xp
    if dtype in dtypes.FLOAT8:
        v = special.clip(m, v, -dtypes.LARGEST[dtype], dtypes.LARGEST[dtype])
        if m.bits == 64:
            # A library may go by way of float32, which must not bring v onto a tie.
            near = formulas.upper_bits(m, v, 12)
            v = m.where(v == near, v, near + xp.sign(v - near) * m.abs(near) * 2.0**-20)
    elif dtype in dtypes.QUANTIZED:
        limits = np.iinfo(dtype)
        v = m.where(xp.isnan(v), 0.0, m.round(m.value(v)))
        v = special.clip(m, v, float(limits.min), float(limits.max))
    return xp.astype(v if v.shape == shape else xp.broadcast_to(v, shape), dtype_of(xp, dtype))
