"""A series, a table and a DataArray, each as an array whose axes have names and labels."""

import copy
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from xnorm._core import dtypes
from xnorm._core.call import Array, Shape, complaint
from xnorm._core.functions import Function
from xnorm._libraries import identify, tables

Index: TypeAlias = Any
"""A pandas Index, in which xarray holds its labels too, or a list of a table's columns."""

_TABLE_DIMS = ("index", "columns")


class Pandas:
    def __init__(self, function: Function, name: str, value: Any) -> None:
        self.function, self.name, self.value = function, name, value
        self.shape: Shape = value.shape
        self.dims: tuple[Hashable, ...] = _TABLE_DIMS[: value.ndim]
        """The names by which `axis=` knows the axes."""

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The names that xarray would give the axes."""
        return tuple(index.name for index in self.value.axes)

    def indexes(self, axis: int) -> dict[Hashable, Index]:
        """Return the labels along an axis, by their index's name. The first are the main ones."""
        return {self.value.axes[axis].name: self.value.axes[axis]}

    def array(self) -> Array:
        return tables.to_array(self.function, self.name, self.value)

    def buffer(self) -> Array:
        """Return a copy to write to, as pandas may share memory among its objects."""
        kinds = tables.dtypes_of_pandas(self.value)
        if len(kinds) > 1 or not all(isinstance(kind, np.dtype) and kind != "O" for kind in kinds):
            need, got = "have one NumPy dtype, to be written", ", ".join(sorted(map(str, kinds)))
            raise TypeError(complaint(self.function, self.name, need, got))
        return self.array().copy("K")

    def store(self, array: Array) -> None:
        self.value.iloc[(slice(None),) * array.ndim] = array

    def like(self, array: Array) -> Any:
        """Give this container's labels to an array of its shape."""
        every = range(len(self.shape))
        return self.along(array, every, every)

    def along(self, array: Array, axes: Sequence[int], labelled: Sequence[int]) -> Any:
        """Wrap an array that has some of this container's axes. Those `labelled` keep labels."""
        pandas = sys.modules["pandas"]
        # Views, so that renaming a result's index leaves x's alone.
        indexes = [self.value.axes[axis].view() if axis in labelled else None for axis in axes]
        if len(indexes) == 1:
            name = self.value.name if len(self.shape) == 1 else None
            return pandas.Series(array, *indexes, name=name, copy=False)
        return pandas.DataFrame(array, *indexes, copy=False) if indexes else array

    def by_groups(self, axis: int, labels: Any, name: Hashable) -> "Pandas":
        """Return a container with no values of its own, which has groups in place of an axis."""
        pandas, indexes = sys.modules["pandas"], [*self.value.axes]
        indexes[axis] = pandas.Index(labels, copy=True).set_names([name])
        empty = _placeholder(self.shape, axis, labels)
        if len(indexes) == 1:
            value = pandas.Series(empty, *indexes, name=self.value.name, copy=False)
        else:
            value = pandas.DataFrame(empty, *indexes, copy=False)
        return Pandas(self.function, self.name, value)


class Narwhals:
    """A table or a series of polars or Arrow. Only a table's columns have labels."""

    def __init__(self, function: Function, name: str, value: Any) -> None:
        self.function, self.name, self.value = function, name, value
        self._table = tables.opened(function, name, value)
        self.shape: Shape = self._table.shape
        self.dims: tuple[Hashable, ...] = _TABLE_DIMS[: len(self.shape)]
        self.names = (None,) * len(self.shape)
        self._columns: list[str] = self._table.columns if len(self.shape) == 2 else []

    def indexes(self, axis: int) -> dict[Hashable, Index]:
        return {None: self._columns} if axis == 1 else {}

    def array(self) -> Array:
        return tables.to_array(self.function, self.name, self.value)

    def buffer(self, *_: Array) -> NoReturn:
        need = "be an array or a table of pandas, to be written"
        raise TypeError(complaint(self.function, self.name, need, tables.type_name(self.value)))

    store = buffer

    def like(self, array: Array) -> Any:
        every = range(len(self.shape))
        return self.along(array, every, every)

    def along(self, array: Array, axes: Sequence[int], labelled: Sequence[int]) -> Any:
        """Wrap values for the columns as a table of one row, and those for the rows as a series."""
        nw, backend = tables.narwhals(), self._table.implementation
        if not axes:
            return array
        if array.dtype.name in dtypes.OF_ML_DTYPES:
            need = f"be one that a {tables.type_name(self.value)} can hold"
            raise TypeError(complaint(self.function, "dtype", need, array.dtype.name))
        if 1 in labelled:
            columns = dict(zip(self._columns, np.atleast_2d(array).T, strict=True))
            return nw.from_dict(columns, backend=backend).to_native()
        series = nw.new_series(getattr(self._table, "name", ""), array.ravel(), backend=backend)
        return (series.to_frame() if len(axes) == 2 else series).to_native()

    def by_groups(self, axis: int, labels: Any, name: Hashable) -> "Narwhals":
        found = copy.copy(self)
        found.shape = _placeholder(self.shape, axis, labels).shape
        found._columns = [str(label) for label in labels] if axis else self._columns
        return found


class Xarray:
    def __init__(self, function: Function, name: str, value: Any) -> None:
        xarray = sys.modules["xarray"]
        if not isinstance(value, xarray.DataArray | xarray.Variable):
            need = "be one DataArray (Dataset.map calls a function on each)"
            raise TypeError(complaint(function, name, need, type(value).__name__))
        self.function, self.name, self.value = function, name, value
        self.shape: Shape = value.shape
        self.dims: tuple[Hashable, ...] = value.dims
        self.names = self.dims
        self._is_bare = isinstance(value, xarray.Variable)

    def indexes(self, axis: int) -> dict[Hashable, Index]:
        dim, every = self.dims[axis], {} if self._is_bare else self.value.xindexes
        found: dict[Hashable, Index] = {}
        for name in dict.fromkeys((dim, *every)):
            if name in every and self.value.coords.variables[name].dims == (dim,):
                # A further index of another kind, such as a tree of points, aligns nothing.
                is_usual = isinstance(every[name], sys.modules["xarray"].indexes.PandasIndex)
                found |= {name: every[name].to_pandas_index()} if is_usual or not found else {}
        return found

    def array(self) -> Array:
        data = self.value.data
        is_plain = identify.library_of(self.function, self.name, data) in ("numpy", identify.PLAIN)
        return identify.from_plain(self.function, self.name, data) if is_plain else data

    def buffer(self) -> Array:
        data = self.value.data
        if data is not self.value.data:
            need, got = "be in memory, to be written (see its load method)", "values in a file"
            raise TypeError(complaint(self.function, self.name, need, got))
        return data

    def store(self, array: Array) -> None:
        if array is not self.value.data:
            self.value.data[...] = array

    def like(self, array: Array) -> Any:
        found = self.value.copy(deep=False, data=array)
        # Units, and the packing of a file's values, describe the values that were there.
        found.attrs, found.encoding = {}, {}
        return found

    def along(self, array: Array, axes: Sequence[int], labelled: Sequence[int]) -> Any:
        xarray, dims = sys.modules["xarray"], [self.dims[axis] for axis in axes]
        if self._is_bare:
            return xarray.Variable(dims, array)
        kept, coords = {self.dims[axis] for axis in labelled}, self.value.coords.variables
        lost = [name for name, coord in coords.items() if not kept.issuperset(coord.dims)]
        return xarray.DataArray(array, self.value.drop_vars(lost).coords, dims, self.value.name)

    def by_groups(self, axis: int, labels: Any, name: Hashable) -> "Xarray":
        xarray, dim = sys.modules["xarray"], name
        dims = [*self.dims[:axis], dim, *self.dims[axis + 1 :]]
        if dims.count(dim) > 1:
            need = f"have a name that no other dimension of {self.name} has (see its rename method)"
            raise ValueError(complaint(self.function, "by", need, repr(dim)))
        empty = _placeholder(self.shape, axis, labels)
        if self._is_bare:
            return Xarray(self.function, self.name, xarray.Variable(dims, empty))
        coords = self.value.coords.variables
        lost = [key for key, one in coords.items() if key == dim or self.dims[axis] in one.dims]
        value = xarray.DataArray(empty, self.value.drop_vars(lost).coords, dims, self.value.name)
        return Xarray(self.function, self.name, value.assign_coords({dim: (dim, labels.copy())}))


def _placeholder(shape: Shape, axis: int, labels: Any) -> Array:
    return np.broadcast_to(False, (*shape[:axis], len(labels), *shape[axis + 1 :]))


Container: TypeAlias = Pandas | Narwhals | Xarray


def container(function: Function, name: str, value: Any) -> Container:
    """Wrap a value for which `identify.has_labels` holds."""
    if tables.is_of("xarray", value):
        return Xarray(function, name, value)
    return (Pandas if tables.is_of("pandas", value) else Narwhals)(function, name, value)
