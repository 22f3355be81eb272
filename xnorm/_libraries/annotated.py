"""The refusal of arrays whose numbers alone would mislead: masked, sparse, or with units."""

import functools
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core.call import complaint
from xnorm._core.functions import Function


def refuse_annotated(function: Function, name: str, value: Any) -> None:
    """Refuse a masked or sparse array, a quantity, and an array that holds one of those."""
    value = value._meta if compat.is_dask_array(value) else value
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object
    one_of_each: dict[type, Any] = (
        {type(item): item for item in value.flat} if holds_objects else {}
    )
    for kind, one in {**one_of_each, type(value): value}.items():
        if _is_sparse(kind):
            need = (
                "be a dense array (pass its toarray() or todense(); only l1_normalize, l2_normalize"
                " and l2_norm take a sparse x, of SciPy or CuPy, in CSR or CSC and without by)"
            )
            raise TypeError(complaint(function, name, need, kind.__name__))
        if _is_masked(kind):
            raise TypeError(
                complaint(function, name, "be a dense array with no mask", kind.__name__)
            )
        for attribute in _unit_attributes(kind):
            # A name alone, as in a file's metadata, takes no part in arithmetic.
            if not isinstance(unit := getattr(one, attribute, None), str | None):
                need = "have no units (convert all arrays to one unit, and pass their magnitudes)"
                raise TypeError(complaint(function, name, need, f"{kind.__name__} in {unit}"))


@functools.lru_cache
def _is_sparse(kind: type) -> bool:
    return any("sparse" in base.__module__.split(".") for base in kind.__mro__)


@functools.lru_cache
def is_of_scipy(kind: type) -> bool:
    """Whether it is a sparse matrix or array of SciPy, or of CuPy's counterpart."""
    return any("scipy.sparse." in base.__module__ for base in kind.__mro__)


@functools.lru_cache
def _is_masked(kind: type) -> bool:
    return issubclass(kind, np.ndarray) and hasattr(kind, "mask")


@functools.lru_cache
def _unit_attributes(kind: type) -> list[str]:
    """Return the attributes that may hold units. In a table, they could be columns' names."""
    is_subclass = issubclass(kind, np.ndarray) and kind is not np.ndarray
    return [name for name in ("units", "unit") if is_subclass or hasattr(kind, name)]
