"""Tables and series as NumPy arrays. narwhals reads all but pandas' own."""

import decimal
import functools
import numbers
from typing import Any

import numpy as np

from xnorm._core import dtypes, process
from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._libraries.annotated import refuse_annotated

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool)
"""The types that a column of objects may hold. A database's numbers arrive as decimals."""
_MARKS = ("columns", "to_frame", "__arrow_c_stream__")
"""The attributes that mark a table or a column, so that narwhals is imported for nothing else."""


@functools.lru_cache
def _packages(kind: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in kind.__mro__}


def is_of(package: str, value: Any) -> bool:
    kind: type = type(value)
    return package in _packages(kind)


@functools.lru_cache
def _has_columns(kind: type) -> bool:
    if "xarray" in _packages(kind) or hasattr(kind, "__array_namespace__"):
        return False
    marks = ("isna",) if "pandas" in _packages(kind) else _MARKS
    return any(hasattr(kind, mark) for mark in marks)


def is_table(value: Any) -> bool:
    """Whether a value is a table or a single column of any library, in memory or not."""
    kind: type = type(value)
    return _has_columns(kind)


def narwhals() -> Any:
    return process.imported("narwhals.stable.v2")


def opened(function: Function, name: str, value: Any) -> Any:
    """Return a table or a column that is not pandas' own as narwhals' DataFrame or Series."""
    nw = narwhals()
    found = nw.from_native(value, pass_through=True, eager_only=True, allow_series=True)
    # The index of a table that only resembles pandas' would be lost.
    if not isinstance(found, nw.DataFrame | nw.Series) or found.implementation.is_pandas_like():
        need = (
            "be an array, or a table in memory of pandas, polars or Arrow (pass a Dask frame's "
            "to_dask_array(lengths=True), another lazy frame's collect(), or pyarrow.table of it)"
        )
        raise TypeError(complaint(function, name, need, type_name(value)))
    return found


def type_name(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")


def check(function: Function, name: str, value: Any) -> None:
    """Refuse a table that is not in memory, or has a column with units."""
    if not is_of("pandas", value):
        opened(function, name, value)
        return
    for column in (column for _, column in value.items()) if value.ndim == 2 else [value]:
        if column.dtype.kind == "O":
            refuse_annotated(function, name, np.asarray(column, object))
        elif isinstance(values := getattr(column, "values", None), np.ndarray):
            refuse_annotated(function, name, values)


def to_array(function: Function, name: str, value: Any) -> Array:
    """Return a table's values, in a dtype that holds every column. Missing ones become NaN."""
    if is_of("pandas", value):
        array = _from_pandas(function, name, value)
        # Columns that share one array are of one kind, and a table may have very many.
        is_one_array = value.ndim == 2 and array.size and _lies_in(array, value)
        check(function, name, value.iloc[:, 0] if is_one_array else value)
        return array
    table = opened(function, name, value)
    if len(table.shape) == 1:
        return _from_series(function, name, table)
    columns = [_from_series(function, name, column) for column in table.iter_columns()]
    return np.stack(columns).T if columns else np.empty(table.shape)


def is_gathered(array: Array, value: Any) -> bool:
    """Whether the array is a copy of a table's separate columns, which nobody else holds."""
    if not (is_table(value) and array.ndim == 2 and array.shape[1] > 1 and array.size):
        return False
    return bool(array.flags.writeable) and not (is_of("pandas", value) and _lies_in(array, value))


def _lies_in(array: Array, frame: Any) -> bool:
    return bool(np.may_share_memory(array, np.asarray(frame.iloc[:1, 0])))


def _from_series(function: Function, name: str, column: Any) -> Array:
    nw, dtype, missing = narwhals(), column.dtype, column.null_count()
    is_empty = dtype == nw.Unknown and missing == len(column)
    if not (dtype.is_numeric() or dtype == nw.Boolean or is_empty):
        raise _no_numbers(function, name, f"column {column.name!r}", dtype)
    if dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128):
        # Arrow refuses to cast an integer that float64 would round.
        return column.to_numpy().astype(np.float64) if missing else column.to_numpy()
    as_it_is = dtype.is_float() or (dtype == nw.Boolean and not missing)
    return (column if as_it_is else column.cast(nw.Float64)).to_numpy()


def dtypes_of_pandas(value: Any) -> set[Any]:
    return set(value.dtypes.tolist()) if value.ndim == 2 else {value.dtype}


def _from_pandas(function: Function, name: str, value: Any) -> Array:
    kinds = dtypes_of_pandas(value)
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
            return as_floats(function, name, array)
        refuse_annotated(function, name, array)
    raise _no_numbers(function, name, title, column.dtype)


def _no_numbers(function: Function, name: str, title: str, dtype: Any) -> TypeError:
    return TypeError(complaint(function, name, "hold real numbers", f"{title} of dtype {dtype}"))


def as_floats(function: Function, name: str, objects: Array) -> Array:
    try:
        return objects.astype(np.float64)
    except OverflowError as error:
        raise ValueError(complaint(function, name, "fit float64", "a larger number")) from error
