"""CuPy's arrays, which run on CUDA, with CuPy's allocator and on its current stream."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xnorm import _cuda
from xnorm._core import dtypes, geometry
from xnorm._core.call import Array
from xnorm._core.geometry import MOST_ALIGNMENT
from xnorm._core.interfaces import Arrays, Backend, Device, Layout
from xnorm._cuda import runtime


def describe(arrays: Arrays) -> tuple[Any, ...]:
    """Return the key of the arrays' plan. It holds False if the kernels cannot take one."""
    described: list[Any] = []
    for a in arrays:
        if a is None:
            described.append(None)
        elif type(a) is runtime.ndarray:
            data = a.data
            place = data.ptr % MOST_ALIGNMENT
            described.append((a.shape, a.strides, a.dtype, data.device_id, place))
        else:
            return (False,)
    return tuple(described)


def layouts_of(description: tuple[Any, ...]) -> list[Layout | None] | None:
    if False in description or not all(_is_readable(one[2]) for one in description if one):
        return None
    return [one and Layout(*one[:4], math.gcd(MOST_ALIGNMENT, one[4])) for one in description]  # type: ignore[call-arg]


@functools.cache
def _is_readable(dtype: np.dtype[Any]) -> bool:
    return dtype.name in dtypes.READABLE


@functools.cache
def _check_holds(dtype: np.dtype[Any]) -> None:
    """Refuse a dtype that this CuPy lacks. None up to 14.3 has float8 or float4."""
    try:
        runtime.ndarray((0,), dtype)  # given memory, it would not look at the dtype
    except ValueError as error:
        advice = "pass uint8 arrays as out= and scale_out=, which then take the bits"
        name = dtypes.name_of(dtype)
        raise TypeError(f"this CuPy has no arrays of dtype {name}: {advice}") from error


def adopt(values: Any, like: Array) -> Array:
    """Return a NumPy array, or one of a subclass of CuPy's, as a plain one on `like`'s device."""
    if type(values) is runtime.ndarray:
        return values
    if isinstance(values, runtime.ndarray):
        return runtime.ndarray(values.shape, values.dtype, values.data, values.strides)
    name = values.dtype.name if _is_readable(values.dtype) else "float64"
    dtype = dtypes.numpy_dtype("float32" if name.startswith(("float8", "float4")) else name)
    with runtime.on_device(like.data.device_id):
        return runtime.upload(values.astype(dtype, copy=False))


def adopt_for_any_stream(arrays: Sequence[Any], like: Array) -> Arrays:
    """Return `adopt` of each once it has arrived, which only the current stream would wait for."""
    with runtime.on_device(like.data.device_id):
        found = tuple([adopt(one, like) for one in arrays])
        runtime.wait()
    return found


def backend(device: Device) -> Backend:
    return _cuda.FOR_CUPY_ARRAYS


def allocator(layout: Layout) -> Callable[[], Array]:
    shape, strides, dtype, device, *_ = layout
    if dtype.itemsize == 1:
        _check_holds(dtype)
    ndarray, alloc, size = runtime.ndarray, runtime.alloc, math.prod(shape) * dtype.itemsize

    def allocate() -> Array:
        if runtime.current_device() == device:
            return ndarray(shape, dtype, alloc(size), strides)
        with runtime.on_device(device):
            return allocate()

    return allocate


def addresser(*_: object) -> Callable[[Arrays], Sequence[int]]:
    return _addresses


def _addresses(arrays: Arrays) -> list[int]:
    return [0 if array is None else array.data.ptr for array in arrays]


def streamer(device: Device) -> None:
    return None


def copy(array: Array) -> Array:
    order = geometry.memory_order(array.shape, array.strides)
    strides = geometry.dense_strides(array.shape, array.itemsize, order)
    device = array.data.device_id
    result = allocator(Layout(array.shape, strides, array.dtype, device, MOST_ALIGNMENT))()
    write(result, array)
    return result


def write(out: Array, array: Array) -> None:
    """Copy an array's values to another of its shape."""
    by_bytes = out.dtype == array.dtype and (_is_misaligned(out) or _is_misaligned(array))
    with runtime.on_device(out.data.device_id):
        runtime.copy_into(*(map(_bytes_of, (out, array)) if by_bytes else (out, array)))


def with_zeros(array: Array, axis: int) -> Array:
    """Return a copy with one more place at the end of an axis, which holds zeros."""
    shape = tuple([size + (i == axis) for i, size in enumerate(array.shape)])
    with runtime.on_device(array.data.device_id):
        result = runtime.zeros(shape, array.dtype)
    write(runtime.ndarray(array.shape, array.dtype, result.data, result.strides), array)
    return result


def to_host(array: Array) -> Array:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    return np.ascontiguousarray(runtime.download(_bytes_of(array))).view(array.dtype)[..., 0]


def from_host(values: Array, like: Array, out: Array | None) -> Array:
    """Return a NumPy array's values in `out`, or else in a new array on `like`'s device."""
    if out is None:
        strides = geometry.dense_strides(values.shape, values.itemsize, range(values.ndim))
        device = like.data.device_id
        out = allocator(Layout(values.shape, strides, values.dtype, device, MOST_ALIGNMENT))()
    if out.size:
        with runtime.on_device(out.data.device_id):
            items = np.array(values, out.dtype, order="C")[..., None]
            runtime.copy_into(_bytes_of(out), runtime.upload(items.view(np.uint8)))
    return out


def fill(array: Array, value: float) -> None:
    with runtime.on_device(array.data.device_id):
        runtime.copy_into(
            _bytes_of(array), runtime.upload(np.full(1, value, array.dtype).view(np.uint8))
        )


def _is_misaligned(array: Array) -> bool:
    """Whether CuPy's own kernels would fault on the array. They can still copy its bytes."""
    return bool(math.gcd(array.data.ptr, *array.strides) % array.itemsize)


def _bytes_of(array: Array) -> Array:
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return runtime.ndarray(shape, np.uint8, array.data, strides)
