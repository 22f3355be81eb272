"""What Dask arrays, and the arrays beside them, must be."""

from collections.abc import Mapping

import dask.array as da

from xnorm._core.call import Array, complaint
from xnorm._core.functions import Function
from xnorm._distributed.dask.tasks import chunk_library


def checked_meta(function: Function, arrays: Mapping[str, Array]) -> Array:
    """Return an empty array of the chunks' library, which is that of the first Dask array."""
    for name, array in arrays.items():
        if hasattr(array, "expr"):
            need = "be a Dask array made with array.query-planning off, as it is by default"
            raise TypeError(complaint(function, name, need, "an array expression"))
    first, meta = next((n, a._meta) for n, a in arrays.items() if isinstance(a, da.Array))
    library = chunk_library(function, first, meta)
    for name, array in arrays.items():
        is_lazy = isinstance(array, da.Array)
        other = chunk_library(function, name, array._meta if is_lazy else array)
        # Lists and numbers arrive as NumPy arrays, and join the chunks wherever those are.
        if other != library and (other != "numpy" or is_lazy):
            need = f"hold arrays of the library of {first}'s chunks, {library}"
            raise TypeError(complaint(function, name, need, other))
    return da.utils.meta_from_array(meta, 1)
