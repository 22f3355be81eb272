"""Which elements are in which group, as the arrays that kernels read. No user can reach these."""

import functools
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xnorm import _libraries, _plugins
from xnorm._core import process
from xnorm._core.call import Array
from xnorm._core.grouping import GroupShape
from xnorm._core.interfaces import Arrays

Vector: TypeAlias = NDArray[Any]


class Partition:
    def __init__(self, sizes: Vector, order: Vector | None, ungrouped: int = 0) -> None:
        """Take arrays that no one else holds. `order` ends with the `ungrouped` elements."""
        self.count, self.order = len(sizes), order
        self.sizes = np.append(sizes, np.int64(ungrouped)) if ungrouped else sizes
        self.offsets = np.zeros(len(self.sizes) + 1, np.int64)
        np.cumsum(self.sizes, out=self.offsets[1:])
        self.length = int(self.offsets[-1])
        self.shape = GroupShape(
            len(self.sizes), bool(ungrouped), None if order is None else order.dtype.name
        )
        is_group = [np.arange(len(self.sizes)) < self.count] if ungrouped else []
        self._arrays = self.offsets, self.sizes, *is_group, *([] if order is None else [order])
        self._on_devices: dict[Hashable, Arrays] = {}

    def arrays(self, library: str, like: Array) -> Arrays:
        """Return those of `shape.inputs`, for a call on arrays like this one."""
        if library == "torch":
            return _plugins.tensor_graphs.kept_tensors(self._arrays, like, self._on_devices)  # type: ignore[no-any-return]
        if library != "cupy" or not _libraries.has_kernels(library):
            return self._arrays
        if (device := like.data.device_id) not in self._on_devices:
            adopt = _libraries.module(library).adopt_for_any_stream
            self._on_devices[device] = adopt(self._arrays, like)
        return self._on_devices[device]

    def codes(self) -> Vector:
        """Return each element's group, which is `count` for one that is in none."""
        numbers = np.arange(len(self.sizes), dtype=np.min_scalar_type(self.count))
        in_order = np.repeat(numbers, self.sizes)
        if self.order is None:
            return in_order
        found = np.empty_like(in_order)
        found[self.order] = in_order
        return found

    @functools.cached_property
    def _occupied(self) -> "Partition | None":
        sizes, rest = self.sizes[: self.count], int(self.sizes[self.count :].sum())
        return None if sizes.all() else Partition(sizes[sizes != 0], self.order, rest)

    def without_empty_groups(self) -> "Partition":
        return self._occupied or self


def index_dtype(most: int) -> type:
    return np.int32 if most < 2**31 - 1 else np.int64


def code_dtype(count: int) -> type:
    """Return the dtype for codes of so many groups. Narrow ones are read sooner."""
    return np.int16 if count < 2**15 - 2 else index_dtype(count)


def counted_and_sorted(codes: Vector, count: int) -> tuple[Vector, Vector | None]:
    """Return how often each code occurs, and the indices in their order, unless that is theirs.

    No one else may hold the codes. They lie in [0, count], where `count` stands for no group.
    """
    codes, of_indices = np.ascontiguousarray(codes, code_dtype(count)), index_dtype(len(codes))
    if len(codes) and codes.view(f"u{codes.itemsize}").max() > count:
        raise ValueError("the groups' labels are damaged, or were changed while they were read")
    if all((part[1:] >= part[:-1]).all() for part in (codes[:1024], codes)):
        if count > len(codes) // 32:
            return np.bincount(codes, minlength=count + 1).astype(np.int64, copy=False), None
        starts = np.searchsorted(codes, np.arange(count + 2, dtype=codes.dtype))
        return np.diff(starts).astype(np.int64, copy=False), None
    if _libraries.has_kernels("numpy"):
        order: Vector = np.empty(len(codes), of_indices)
        return process.imported("xnorm._host.sorting").sort(codes, count + 1, order), order
    counts = np.bincount(codes, minlength=count + 1).astype(np.int64, copy=False)
    return counts, np.argsort(codes, kind="stable").astype(of_indices)


def of_codes(codes: Vector, count: int) -> Partition:
    """Return `count` groups, of which some may be empty, from codes as `counted_and_sorted`'s."""
    counts, order = counted_and_sorted(codes, count)
    return Partition(counts[:count], order, int(counts[count]))
