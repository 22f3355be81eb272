"""NumPy's arrays, which run on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xnorm import _host
from xnorm._core import dtypes, geometry
from xnorm._core.call import Array
from xnorm._core.interfaces import Arrays, Backend, Device, Layout
from xnorm._host import numpy_structs

describe, layouts_of = numpy_structs.describe, numpy_structs.layouts_of


def adopt(values: Any, like: Array) -> Array:
    """Return an array of any subclass and real dtype as one that the kernels read."""
    return np.asarray(values, None if values.dtype.name in dtypes.READABLE else np.float64)


def backend(device: Device) -> Backend:
    return _host


def allocator(layout: Layout) -> Callable[[], Array]:
    shape, strides, dtype, *_ = layout
    if strides == geometry.dense_strides(shape, dtype.itemsize, range(len(shape))):
        return functools.partial(np.empty, shape, dtype)  # in two thirds of the time
    construct: Callable[..., Array] = np.ndarray
    return functools.partial(construct, shape, dtype, None, 0, strides)


def addresser(*_: object) -> Callable[[Arrays], Sequence[int]]:
    return numpy_structs.addresses


def streamer(device: Device) -> None:
    return None


def copy(array: Array) -> Array:
    return array.copy("K")


def fill(array: Array, value: float) -> None:
    array.fill(value)
