"""Which library an argument belongs to, found without importing any that the caller has not."""

import array as array_module
import decimal
import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes, roles
from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function

PLAIN = "plain"
"""Lists, numbers and labelled objects, which join the library of x."""
_FLAT = (str, bytes, bytearray, memoryview, range, array_module.array)
"""Sequences that can hold no array."""
_NUMBERS = (numbers.Real, decimal.Decimal, np.bool)
"""What a column of objects may hold. A database's numbers arrive as decimals."""


def library_of(function: Function, name: str, value: Any) -> str:
    """numpy, cupy, torch, dask, `PLAIN`, or the name of another array-API namespace."""
    _refuse_masked_or_sparse(function, name, type(value))
    if isinstance(value, np.ndarray):
        return "numpy"
    if compat.is_cupy_array(value):
        return "cupy"
    if compat.is_torch_array(value):
        return "torch"
    if compat.is_dask_array(value):
        _refuse_masked_or_sparse(function, name, type(value._meta))
        return "dask"
    if isinstance(value, np.generic) or not compat.is_array_api_obj(value):
        return PLAIN
    return str(compat.array_namespace(value).__name__)


def gather(
    function: Function, names: Sequence[str], values: Sequence[Any]
) -> tuple[str, dict[str, Array]]:
    """The library of x, and the arguments by name. Plain ones have become NumPy arrays."""
    given = {name: v for name, v in zip(names, values, strict=True) if v is not None}
    for name in ("x", "dy"):
        if name in names and name not in given:
            raise TypeError(complaint(function, name, "be an array", None))
    if compat.is_dask_array(given["x"]):
        given = {name: _unwrapped(value) for name, value in given.items()}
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
            given[name] = from_plain(function, name, given[name])
        elif other != library and not beside_dask and not (beside_jax and is_read):
            kind = type(given[name])
            got = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
            raise TypeError(
                complaint(function, name, f"be an array of x's library, {library}", got)
            )
        elif other != "torch" and any(n is None or n != n for n in given[name].shape):
            need = "have known sizes (see Dask's compute_chunk_sizes)"
            raise ValueError(complaint(function, name, need, f"shape {given[name].shape}"))
    return library, given


@functools.lru_cache
def _packages(kind: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in kind.__mro__}


def is_of(package: str, value: Any) -> bool:
    kind: type = type(value)
    return package in _packages(kind)


def has_labels(value: Any) -> bool:
    """Whether it is a Series, a DataFrame, or one of xarray's containers."""
    if is_of("pandas", value):
        return hasattr(value, "axes")
    return is_of("xarray", value) and hasattr(value, "dims")


def _unwrapped(value: Any) -> Any:
    """The array within an xarray object."""
    return getattr(value, "data", value) if is_of("xarray", value) else value


def dtypes_of_table(value: Any) -> set[Any]:
    return set(value.dtypes.tolist()) if value.ndim == 2 else {value.dtype}


def is_gathered(array: Array, value: Any) -> bool:
    """Whether the array is a copy of a DataFrame's separate columns, which nobody else holds."""
    if not (is_of("pandas", value) and value.ndim == 2 and len(value) and value.shape[1] > 1):
        return False
    first = np.asarray(value.iloc[:1, 0])
    return bool(array.flags.writeable) and not np.may_share_memory(array, first)


def _from_pandas(function: Function, name: str, value: Any) -> Array:
    """In a dtype that holds every column. Missing values become NaN."""
    kinds = dtypes_of_table(value)
    if kinds and all(isinstance(kind, np.dtype) and dtypes.is_real(kind.name) for kind in kinds):
        return np.asarray(value, np.result_type(*kinds))
    if {kind.kind for kind in kinds} == {"b"} and not np.asarray(value.isna()).any():
        return value.to_numpy(bool)
    if value.ndim == 1:
        title = getattr(value, "name", None)
        got = type(value).__name__ if title is None else f"column {title!r}"
        return _from_column(function, name, value, got)
    array = np.empty(value.shape, _float_for(kinds), order="F")
    for i, (title, column) in enumerate(value.items()):
        array[:, i] = _from_column(function, name, column, f"column {title!r}")
    return array


def _float_for(kinds: set[Any]) -> str:
    names = {str(getattr(kind, "numpy_dtype", kind)) for kind in kinds}
    return "float32" if names == {"float32"} else "float64"


def _from_column(function: Function, name: str, column: Any, title: str) -> Array:
    if column.dtype.kind in "biuf":
        return column.to_numpy(_float_for({column.dtype}), na_value=np.nan)
    if column.dtype.kind == "O":
        array = np.where(column.isna(), np.nan, np.asarray(column, object))
        if all(issubclass(kind, _NUMBERS) for kind in set(map(type, array))):
            return _as_floats(function, name, array)
    got = f"{title} of dtype {column.dtype}"
    raise TypeError(complaint(function, name, "hold real numbers", got))


def _as_floats(function: Function, name: str, objects: Array) -> Array:
    try:
        return objects.astype(np.float64)
    except OverflowError as error:
        raise ValueError(complaint(function, name, "fit float64", "a larger number")) from error


def _refuse_masks(function: Function, name: str, nest: Sequence[Any]) -> None:
    """NumPy would drop the mask of an array within a list, at any depth."""
    level = [nest]
    # Past NumPy's most dimensions, as in a list that holds itself, it refuses the value anyway.
    for _ in range(64):
        kinds = set(map(type, itertools.chain.from_iterable(level)))
        for kind in kinds:
            _refuse_masked_or_sparse(function, name, kind)
        foreign = {kind for kind in kinds if _converts_itself(kind)}
        if not foreign and not any(map(_nests, kinds)):
            return
        items = {id(item): item for item in itertools.chain.from_iterable(level)}.values()
        for item in items if foreign else ():
            if type(item) in foreign:
                _converted(function, name, item)
        nesting = set(filter(_nests, kinds))
        level = [item for item in items if type(item) in nesting]


def _nests(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, _FLAT)


def _converts_itself(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, np.ndarray | np.generic)


def _converted(function: Function, name: str, value: Any) -> Array:
    """A netCDF variable, for one, has no mask until it is converted."""
    array = np.asanyarray(_unwrapped(value))
    _refuse_masked_or_sparse(function, name, type(array))
    return np.asarray(array)


@functools.lru_cache
def _is_masked_or_sparse(kind: type) -> bool:
    modules = {part for base in kind.__mro__ for part in base.__module__.split(".")}
    return "sparse" in modules or (issubclass(kind, np.ndarray) and hasattr(kind, "mask"))


def _refuse_masked_or_sparse(function: Function, name: str, kind: type) -> None:
    if _is_masked_or_sparse(kind):
        raise TypeError(complaint(function, name, "be a dense array with no mask", kind.__name__))


def from_plain(function: Function, name: str, value: Any) -> Array:
    """A NumPy array of real numbers."""
    if is_of("pandas", value) and hasattr(value, "isna"):
        return _from_pandas(function, name, value)
    if _nests(type(value)):
        _refuse_masks(function, name, value)
    try:
        array = _converted(function, name, value)
    except ValueError as error:
        got = "sequences of different lengths"
        raise ValueError(complaint(function, name, "be rectangular", got)) from error
    if array.dtype == object and all(isinstance(v, numbers.Real) for v in array.flat):
        array = _as_floats(function, name, array)  # such as integers beyond 64 bits
    if not dtypes.is_real(array.dtype.name):
        got = f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(complaint(function, name, "hold real numbers", got))
    return array.astype(np.float64) if name == "x" and isinstance(value, list | tuple) else array


def refuse_shape(function: Function, weight: Any, shape: Sequence[int]) -> None:
    """PyTorch takes the slices' shape where these functions take the weight."""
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
