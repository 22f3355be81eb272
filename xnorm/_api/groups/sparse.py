"""A compressed sparse matrix of SciPy or CuPy, whose rows or columns are groups of its values."""

import copy
from collections.abc import Callable
from typing import Any

from xnorm._api.groups import Groups, assembled, reading
from xnorm._core.call import Scalars, complaint, label
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options, Request, known_request
from xnorm._core.slicing import Slicing

_OPTIONS = ("axis", "dtype", "keepdims", "return_stats", "further")
"""Any other could make something of the zeros that are not stored."""


def run(
    on_plain: Callable[[Function, Options, Arrays, Scalars, Groups], Any],
    function: Function,
    options: Options,
    values: Arrays,
    scalars: Scalars,
) -> Any:
    """Compute a norm of each row or column, or divide by it. `on_plain` computes it by groups."""
    x, request = values[0], known_request(function, options)
    _check_options(request, options, values)
    slicing = Slicing(request, x.shape)
    _check_format(function, x, slicing.reduced)
    groups = _groups(function, x, slicing)
    own = x
    # The library keeps this answer, so only a matrix's first call reads the indices for it.
    if not x.has_canonical_format:
        own = _with_values(x, x.data[: groups._partition.length].copy())
        own.sum_duplicates()
        groups = _groups(function, own, slicing)
    arrays = (own.data[: groups._partition.length], *values[1:])
    found = on_plain(function, (*options, ("axis", 0)), arrays, scalars, groups)
    if not function.normalizes:
        return found.reshape(slicing.stats_shape)
    if request.return_stats:
        return _with_values(own, found[0]), found[1].reshape(slicing.stats_shape)
    return _with_values(own, found)


def _check_options(request: Request, options: Options, values: Arrays) -> None:
    function = request.function
    defaults = Request._field_defaults
    chosen = [name for name, value in options if name not in _OPTIONS and value != defaults[name]]
    for name in [*chosen, *request.by_name(values)]:
        if name != "x":
            raise TypeError(
                f"{function.name}: {label(function, name)} must be left out for a sparse x "
                "(to work on its stored values, pass x.data with by=Groups.from_offsets(x.indptr))"
            )
    if request.dtype not in (None, "float32", "float64"):
        need = "be float32 or float64 for a sparse x"
        raise TypeError(complaint(function, "dtype", need, request.dtype))


def _check_format(function: Function, x: Any, reduced: tuple[int, ...]) -> None:
    if len(reduced) > 1 or len(x.shape) > 2:
        need = "be that of the rows or the columns of a sparse matrix (for all values, pass x.data)"
        raise ValueError(complaint(function, "axis", need, f"{reduced} of shape {x.shape}"))
    fit, slices = ("csr", "rows") if reduced == (len(x.shape) - 1,) else ("csc", "columns")
    if x.format != fit:
        need = f"be {fit.upper()} for its {slices} (pass x.to{fit}())"
        raise TypeError(complaint(function, "x", need, type(x).__name__))


def _groups(function: Function, x: Any, slicing: Slicing) -> Groups:
    """Return the slices as groups. This check comes before any code of the library reads x."""
    labels, partition = reading.of_offsets(f"{function.name}: x.indptr", x.indptr)
    count = 1 if len(x.shape) == 1 else x.shape[1 - slicing.reduced[0]]
    stored = min(x.data.size, x.indices.size) if x.data.ndim == x.indices.ndim == 1 else -1
    if partition.count != count or partition.length > stored:
        need = (
            f"have {count + 1} offsets into x.data {x.data.shape} and x.indices {x.indices.shape}"
        )
        got = f"{partition.count + 1} that end at {partition.length}"
        raise ValueError(complaint(function, "x.indptr", need, got))
    return assembled(labels, partition, None)


def _with_values(x: Any, data: Any) -> Any:
    """Return a matrix like x that shares no memory with it, as sorting one would corrupt the other.

    The constructor would read the indices again, and might narrow their dtype.
    """
    found = copy.copy(x)
    found.data, found.indices, found.indptr = data, x.indices[: len(data)].copy(), x.indptr.copy()
    return found
