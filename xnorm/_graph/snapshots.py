"""An array as a user's function found it. The kernel reads it only after the function returns."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

CHANGES_ARRAY = (
    "a step's function may not change an array that it has used, since the kernel reads it only "
    "afterwards: write a = a * b for a *= b"
)


class Snapshot:
    def __init__(self, array: Any, old: Any) -> None:
        self.array, self.old = array, old

    def is_current(self) -> bool:
        array, old = self.array, self.old
        if hasattr(array, "equals"):  # a table
            return bool(array.equals(old))
        if compat.is_dask_array(array):
            return bool(array.name == old.name)
        return array is old or np.asarray(array).tobytes() == np.asarray(old).tobytes()

    def original(self) -> Any:
        """Return the values that the array had."""
        return self.old


class DeviceSnapshot(Snapshot):
    """The snapshot of an array whose change can go unseen, and is therefore never undone."""

    def is_current(self) -> bool:
        array, old = self.array, self.old
        # A graph's capture cannot wait for the answer. The call before it has had one.
        same = (array == old) | ((array != array) & (old != old))
        return self.is_capturing() or bool(same.all())

    def is_capturing(self) -> bool:
        return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())

    def original(self) -> Any:
        raise ValueError(CHANGES_ARRAY)


class Observer:
    """What a trace asks about a function's surroundings. A library with modes has a subclass."""

    has_own_gradient = ""
    """The error for a function that changes the gradient mode."""

    def gradient_mode(self) -> Callable[[], object] | None:
        """Return a function whose answer changes where the user's sets a gradient of its own."""
        return None

    def is_compiling(self) -> bool:
        """Whether a compiler is following this code, which then sees no array's values."""
        return False

    def counts_changes(self, array: Any) -> bool:
        """Whether the array tells of a change by itself, so that its snapshot needs no copy."""
        return False

    def copied(self, array: Any) -> Any:
        return array if compat.is_jax_array(array) else copy.deepcopy(array)

    def recorded(self, array: Any) -> Any:
        """Return the array as it is now, for a compiler's graph."""
        return array

    def snapshot(self, array: Any) -> Snapshot:
        kind = DeviceSnapshot if compat.is_cupy_array(array) else Snapshot
        return kind(array, self.copied(array))
