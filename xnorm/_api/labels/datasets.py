"""A call whose x is an xarray Dataset, as a call on each of its variables."""

import contextlib
import numbers
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from xnorm._core import dtypes, roles
from xnorm._core.call import complaint
from xnorm._core.functions import Function
from xnorm._core.request import Request
from xnorm._core.roles import Span
from xnorm._libraries import tables

OfVariable = Callable[[tuple[int, ...] | int, dict[str, Any]], dict[str, Any]]
"""From one variable's `axis` and its arguments by name, gives its outputs by name."""


def is_dataset(value: Any) -> bool:
    return tables.is_of("xarray", value) and isinstance(value, sys.modules["xarray"].Dataset)


def outputs(
    request: Request,
    given: dict[str, Any],
    of_variable: OfVariable,
    by: tuple[Hashable, Any] | None,
) -> dict[str, Any]:
    """Return a Dataset for each output. `by` is the dimension that groups cut, and their labels."""
    function, x = request.function, given["x"]
    names, dims = request.outputs(given), dimensions(request, x)
    _check(request, given, names)
    needed, labels = by or (None, None)
    taken = {
        key: one.dims
        for key, one in x.data_vars.items()
        if set(dims) & set(one.dims) and needed in (None, *one.dims) and _holds_numbers(one)
    }
    title = getattr(labels, "name", None)
    # As in xarray's `groupby`, the variable that holds the labels is no data.
    if title in taken and tables.is_of("xarray", labels) and x[title].variable.equals(labels):
        del taken[title]
    if len(set(taken.values())) > 1:
        _check_positions(function, given, len(dims) == 1)
    found = {}
    for key, own_dims in taken.items():
        axes = tuple(i for i, dim in enumerate(own_dims) if dim in dims)
        own = {name: variable_of(function, name, value, key) for name, value in given.items()}
        with naming(key):
            found[key] = of_variable(axes if function.slices == "axes" else axes[0], own)
    parts = {name: {key: one[name] for key, one in found.items()} for name in names}
    if function.normalizes and function.span("out") is Span.ELEMENTS:
        # A bare variable is not aligned again, which repeated labels would not allow.
        return {"out": x.assign({key: y.variable for key, y in parts["out"].items()})}
    if title in taken:
        need = "have a name that no variable of x has (see its rename method)"
        raise ValueError(complaint(function, "by", need, repr(title)))
    return {name: type(x)(part, attrs=x.attrs) for name, part in parts.items()}


def dimensions(request: Request, x: Any) -> tuple[Hashable, ...]:
    """Return those that `axis` names."""
    function, axis, every = request.function, request.axis, tuple(x.dims)
    if axis is None or function.is_elementwise:
        return every
    name = "axis" if function.slices == "axes" else "channel_axis"
    dims = axis if isinstance(axis, tuple) else (axis,)
    if not all(isinstance(dim, str) for dim in dims):
        need = f"name dimensions of a Dataset, which has them in no order, among {every}"
        raise TypeError(complaint(function, name, need, repr(axis)))
    if not dims or len(set(dims) & set(every)) < len(dims):
        raise ValueError(complaint(function, name, f"be among x's {every}, each once", repr(axis)))
    return dims


def variable_of(function: Function, name: str, value: Any, key: Hashable) -> Any:
    """Return what an argument holds for one variable. Any but a Dataset serves them all."""
    if not is_dataset(value):
        return value
    if key not in value.data_vars:
        need = f"have the variable {key!r}"
        raise ValueError(complaint(function, name, need, f"only {list(value.data_vars)}"))
    return value[key]


@contextlib.contextmanager
def naming(key: Hashable) -> Iterator[None]:
    """Add to an error which variable it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(f"This is for the Dataset's variable {key!r}.")
        raise


def _check(request: Request, given: dict[str, Any], names: tuple[str, ...]) -> None:
    function = request.function
    if function.backward or roles.written(given) or (function.normalizes and len(names) > 1):
        need = "be one DataArray, for gradients, buffers, or further results beside y"
        raise TypeError(complaint(function, "x", need, "Dataset"))


def _check_positions(function: Function, given: dict[str, Any], along_one: bool) -> None:
    """Refuse an argument that goes by position, for variables whose dimensions differ."""
    for name, value in given.items():
        rank = 0 if tables.is_of("xarray", value) else np.ndim(value)
        if rank > (along_one and function.span(name) is Span.PARAMETER):
            need = "be a DataArray, since the Dataset's variables differ in their dimensions"
            raise TypeError(complaint(function, name, need, tables.type_name(value)))


def _holds_numbers(variable: Any) -> bool:
    if variable.dtype == object:
        data = variable.data
        return isinstance(data, np.ndarray) and all(isinstance(v, numbers.Real) for v in data.flat)
    return variable.dtype.kind in "biufc" or dtypes.is_real(variable.dtype.name)
