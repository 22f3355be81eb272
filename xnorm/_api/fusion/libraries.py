"""Which libraries' arrays go together, and the dtypes of a library such as JAX."""

import functools
from typing import Any

import numpy as np

from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._graph.array_spellings import NUMPY, ArrayDialect
from xnorm._graph.shapes import category
from xnorm._libraries import identify, tables

_WEAK = (bool, int, float)


def check_library(function: Function, name: str, array: Array, library: str) -> None:
    """Refuse an array that cannot be computed with those of this library."""
    own = identify.library_of(function, name, array)
    beside = {"dask": ("numpy", "cupy"), "cupy": ("numpy",), "jax.numpy": ("numpy",)}
    if isinstance(array, np.matrix) or (own != library and own not in beside.get(library, ())):
        need = f"be an array of {library}" + ", or an argument" * identify.has_labels(array)
        raise TypeError(complaint(function, name, need, tables.type_name(array)))
    if own != "torch" and any(size is None or size != size for size in array.shape):
        need = "have known sizes (see Dask's compute_chunk_sizes)"
        raise ValueError(complaint(function, name, need, f"shape {array.shape}"))


class NamespaceDialect(ArrayDialect):
    """NumPy's names, with the dtypes that an array-API namespace gives.

    A weakly typed array of JAX has a Python type for its dtype, as a number has.
    """

    def __init__(self, xp: Any) -> None:
        self.module = xp

    def dtype(self, given: Any) -> Any:
        given = getattr(self.module, given) if type(given) is str else given
        if any(given is kind for kind in _WEAK):
            return self.module.asarray(given(1)).dtype
        return self.module.ones((), dtype=given).dtype

    def dtype_of(self, array: Any) -> Any:
        return _WEAK[category(array.dtype)] if getattr(array, "weak_type", False) else array.dtype

    def operand(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | list | tuple):
            return self.module.asarray(value)
        return value if hasattr(value, "__array_namespace__") else super().operand(value)

    def result_dtype(self, operation: str, operands: tuple[tuple[Any, int], ...]) -> Any:
        xp, weak = self.module, [isinstance(one, type) for one, _ in operands]
        if all(weak):
            return _WEAK[category(NUMPY.result_dtype(operation, operands))]
        samples = [
            one(1) if is_weak else xp.ones((1,), dtype=one)
            for (one, _), is_weak in zip(operands, weak, strict=True)
        ]
        if operation in ("var", "std", "norm") or not hasattr(xp, operation):
            return self.dtype_of(xp.sqrt(samples[0]))
        return self.dtype_of(getattr(xp, operation)(*samples))


namespace_dialect = functools.cache(NamespaceDialect)
