"""Which library an argument belongs to, found without importing any that the caller has not."""

import array as array_module
import ctypes
import itertools
import mmap
import numbers
from collections.abc import Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes, roles
from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._libraries import tables
from xnorm._libraries.annotated import refuse_annotated
from xnorm._libraries.tables import is_of

PLAIN = "plain"
"""The library of lists, numbers and labelled objects, which join that of x."""
_FLAT = (str, bytes, bytearray, memoryview, range, array_module.array)
"""Sequences that can hold no array."""
_INDEXED = (Sequence, ctypes.Array, mmap.mmap)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def library_of(function: Function, name: str, value: Any) -> str:
    """Return "numpy", "cupy", "torch", "dask", `PLAIN`, or an array-API namespace's name."""
    refuse_annotated(function, name, value)
    if isinstance(value, np.ndarray):
        return "numpy"
    if compat.is_cupy_array(value):
        return "cupy"
    if compat.is_torch_array(value):
        return "torch"
    if compat.is_dask_array(value):
        return "dask"
    if isinstance(value, np.generic) or not compat.is_array_api_obj(value):
        return PLAIN
    return str(compat.array_namespace(value).__name__)


def gather(
    function: Function, names: Sequence[str], values: Sequence[Any]
) -> tuple[str, dict[str, Array]]:
    """Return x's library, and the arguments by name, with the plain ones as NumPy arrays."""
    given = {name: v for name, v in zip(names, values, strict=True) if v is not None}
    for name in ("x", "dy"):
        if name in names and name not in given:
            raise TypeError(complaint(function, name, "be an array", None))
    if compat.is_dask_array(given["x"]):
        given = {name: unwrapped(value) for name, value in given.items()}
    libraries = {name: library_of(function, name, value) for name, value in given.items()}
    library = "numpy" if libraries["x"] == PLAIN else libraries["x"]
    for name, other in libraries.items():
        # The arrays beside a Dask array may be of its chunks' library, which it checks itself.
        beside_dask = library == "dask" and other in ("numpy", "cupy")
        beside_jax = library == "jax.numpy" and other == "numpy"
        is_read = name not in roles.written(given)
        if other == PLAIN and is_read:
            if name == "weight":
                refuse_shape(function, given[name], given["x"].shape)
            value, is_statistic = given[name], function.span(name) is roles.Span.SLICES
            given[name] = array = from_plain(function, name, value)
            is_row = tables.is_table(value) and array.shape[:-1] == (1,)
            if is_statistic and is_row and not is_of("pandas", value):
                given[name] = array[0]  # A table without an index has its statistics in one row.
        elif other != library and not beside_dask and not (beside_jax and is_read):
            need = f"be an array of x's library, {library}"
            raise TypeError(complaint(function, name, need, tables.type_name(given[name])))
        elif other != "torch" and any(n is None or n != n for n in given[name].shape):
            need = "have known sizes (see Dask's compute_chunk_sizes)"
            raise ValueError(complaint(function, name, need, f"shape {given[name].shape}"))
    return library, given


def has_labels(value: Any) -> bool:
    """Whether a value is a series, a table, or one of xarray's containers."""
    if is_of("pandas", value):
        return hasattr(type(value), "axes")
    return hasattr(value, "dims") if is_of("xarray", value) else tables.is_table(value)


def unwrapped(value: Any) -> Any:
    """Return the array within an xarray object."""
    return getattr(value, "data", value) if is_of("xarray", value) else value


def from_plain(function: Function, name: str, value: Any) -> Array:
    """Convert a list, a number or a table to a NumPy array of real numbers."""
    if tables.is_table(value):
        return tables.to_array(function, name, value)
    ready = for_numpy(function, name, value)
    try:
        array = np.asarray(ready)
    except ValueError as error:
        got = "sequences of different lengths"
        raise ValueError(complaint(function, name, "be rectangular", got)) from error
    if array.dtype == object and all(isinstance(v, numbers.Real) for v in array.flat):
        array = tables.as_floats(function, name, array)  # such as integers beyond 64 bits
    if not dtypes.is_real(array.dtype.name):
        got = f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(complaint(function, name, "hold real numbers", got))
    return array.astype(np.float64) if name == "x" and isinstance(value, list | tuple) else array


def for_numpy(function: Function, name: str, value: Any) -> Any:
    """Return the value, or refuse it if NumPy would read it slowly or lose part of its meaning.

    This holds for all that a list holds too, at any depth.
    """
    value = _item_for_numpy(function, name, value)
    level = [value] if _nests(type(value)) else []
    # Past NumPy's most dimensions, as in a list that holds itself, it refuses the value anyway.
    for _ in range(64):
        kinds = set(map(type, itertools.chain.from_iterable(level)))
        if not (kinds := {kind for kind in kinds if not _is_bare(kind)}):
            break
        items = {id(v): v for v in itertools.chain.from_iterable(level) if type(v) in kinds}
        nesting = set(filter(_nests, kinds))
        level = [item for item in items.values() if type(item) in nesting]
        for item in items.values() if kinds != nesting else ():
            _item_for_numpy(function, name, item)
    return value


def _item_for_numpy(function: Function, name: str, value: Any) -> Any:
    value = unwrapped(value)
    refuse_annotated(function, name, value)
    if tables.is_table(value):
        tables.check(function, name, value)
    elif any(hasattr(type(value), protocol) for protocol in _ARRAY_PROTOCOLS):
        # A netCDF variable, for one, has no mask until it is converted.
        value = np.asanyarray(value)
        refuse_annotated(function, name, value)
    elif hasattr(type(value), "__getitem__") and not isinstance(value, _INDEXED):
        # NumPy would take it for a list, and might index it for minutes.
        need = "hold real numbers, as an array, a table or a list"
        raise TypeError(complaint(function, name, need, type(value).__name__))
    return value


def _is_bare(kind: type) -> bool:
    return kind in (float, int, bool, np.ndarray) or issubclass(kind, np.generic)


def _nests(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, _FLAT)


def refuse_shape(function: Function, weight: Any, shape: Sequence[int]) -> None:
    """Refuse a weight that looks like the `normalized_shape` which PyTorch takes in its place."""
    sizes = weight if isinstance(weight, Sequence) else (weight,)
    if function.slices != "axes" or not 0 < len(sizes) <= len(shape):
        return
    for size, own in zip(sizes, shape[len(shape) - len(sizes) :], strict=True):
        whole = isinstance(size, numbers.Integral) or type(size).__name__ == "SymInt"
        if not whole or isinstance(size, bool) or size != own:
            return
    need = "not be PyTorch's normalized_shape (leave it out, and give several axes as axis=)"
    got = "ints that equal x's last sizes (write them as floats if they are weights)"
    raise TypeError(complaint(function, "weight", need, got))
