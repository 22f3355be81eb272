"""An array as a user's function found it. The kernel reads it only after the function returns."""

import copy
import sys
from typing import Any

import array_api_compat as compat
import numpy as np

CHANGES_ARRAY = (
    "a step's function may not change an array that it has used, since the kernel reads it only "
    "afterwards: write a = a * b for a *= b"
)


def is_tensor(array: Any) -> bool:
    return hasattr(type(array), "untyped_storage")


def counts_changes(array: Any) -> bool:
    """Whether it is a tensor whose version tells of a change, so that it needs no copy."""
    return is_tensor(array) and not array.is_inference()


def copied(array: Any) -> Any:
    if is_tensor(array):
        return array.clone()
    return array if compat.is_jax_array(array) else copy.deepcopy(array)


class Snapshot:
    def __init__(self, array: Any) -> None:
        self._array = array
        self._version = array._version if counts_changes(array) else None
        self._copy = copied(array) if self._version is None else None

    def is_current(self) -> bool:
        array, old = self._array, self._copy
        if old is None:
            return bool(array._version == self._version)
        if is_tensor(array) or compat.is_cupy_array(array):
            # A graph's capture cannot wait for the answer. The call before it has had one.
            same = (array == old) | ((array != array) & (old != old))
            return _is_capturing(array) or bool(same.all())
        if hasattr(array, "equals"):  # a table
            return bool(array.equals(old))
        if compat.is_dask_array(array):
            return bool(array.name == old.name)
        return array is old or np.asarray(array).tobytes() == np.asarray(old).tobytes()

    def original(self) -> Any:
        """The values that the array had, unless a change of its kind can go unseen."""
        if is_tensor(self._array) or compat.is_cupy_array(self._array):
            raise ValueError(CHANGES_ARRAY)
        return self._copy


def _is_capturing(array: Any) -> bool:
    if is_tensor(array):
        return bool(array.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing())
    return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())
