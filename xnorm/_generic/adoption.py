"""NumPy's arrays as arguments beside those of another library."""

import sys

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes
from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._generic.math import has_float64


def adopted(function: Function, name: str, array: Array, like: Array, is_integer: bool) -> Array:
    """Return an argument in another's library. A list or a number arrives as a NumPy array."""
    xp = compat.array_namespace(like)
    if not isinstance(array, np.ndarray | np.generic):
        return array
    if compat.is_numpy_namespace(xp):
        return np.asarray(array)  # A subclass may give the operators other meanings.
    if compat.is_jax_namespace(xp):
        return _for_jax(function, name, array, is_integer)
    device, dtype = (
        compat.device(like),
        "int64" if is_integer else dtypes.arithmetic(array.dtype.name),
    )
    if dtype == "float64" and not has_float64(xp, device):
        dtype = "float32"
    return xp.asarray(np.array(array, dtype), device=device)


def _for_jax(function: Function, role: str, array: Array, is_integer: bool) -> Array:
    """JAX takes no other byte order and no long double, and would wrap 64-bit integers."""
    name, jax = array.dtype.name, sys.modules["jax"]
    if is_integer:
        held = array.astype(jax.dtypes.canonicalize_dtype("int64" if array < 0 else "uint64"))
        if held.item() != array.item():
            need = "fit 32 bits, or be a Python int, as JAX has no wider integers here"
            raise ValueError(complaint(function, role, need, array.item()))
        return held
    taken = name in dtypes.READABLE and name not in ("int64", "uint64")
    return np.asarray(array, dtypes.numpy_dtype(name) if taken else np.float64)
