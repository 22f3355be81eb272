"""Everything that needs the CUDA driver, and the only module that imports CuPy.

Call these as ``runtime.launch(...)``: the tests replace them with an emulator.
"""

import ctypes
import math
import os
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from xnorm._core import overlap

# Results must not depend on which products the compiler happens to fuse.
OPTIONS = ("--std=c++17", "--fmad=false")

# Allocation goes through CuPy's allocator, on the current device.
alloc = cupy.cuda.alloc
ndarray = cupy.ndarray

current_device = cupy.cuda.runtime.getDevice
push_range = cupy.cuda.nvtx.RangePush
pop_range = cupy.cuda.nvtx.RangePop

_driver = cupy.cuda.driver
_current_context, _launch = _driver.ctxGetCurrent, _driver.launchKernel
_current_stream = cupy.cuda.get_current_stream
_PER_THREAD = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") or 0)
_NULL_STREAM = cupy.cuda.Stream.ptds.ptr if _PER_THREAD else 0
"""Where CuPy's own kernels go on `Stream.null`, whose handle is always 0."""


class Limits(NamedTuple):
    """What launch settings need to know of a device."""

    multiprocessors: int
    shared_bytes: int  # the most that one block can opt in to
    compute_capability: tuple[int, int]


def absence() -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    try:
        devices = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy finds no usable driver or device ({error})"
    return None if devices else "CuPy finds no CUDA device"


@cache
def limits(device_id: int) -> Limits:
    device = cupy.cuda.runtime.getDeviceProperties(device_id)
    capability = (device["major"], device["minor"])
    return Limits(device["multiProcessorCount"], device["sharedMemPerBlockOptin"], capability)


@contextmanager
def on_device(device_id: int | None) -> Iterator[None]:
    """Make a device current for a while: allocations and launches go to the current device.

    A new thread starts on device 0, which the process may never have used. Going back there would
    make a context, of hundreds of megabytes. So the thread then stays, as it does under PyTorch.
    """
    previous, was_bound = current_device(), _current_context()
    cupy.cuda.runtime.setDevice(device_id)
    try:
        yield
    finally:
        if was_bound or _has_context(previous):
            cupy.cuda.runtime.setDevice(previous)


def _has_context(device_id: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    state = _libcuda().cuDevicePrimaryCtxGetState
    _driver.check_status(state(device_id, ctypes.byref(flags), ctypes.byref(active)))
    return bool(active.value)


def _libcuda() -> ctypes.CDLL:
    """The driver, for the functions that CuPy does not wrap."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def kernel(source: str, name: str) -> Any:
    """The ``extern "C"`` kernel `name`, which is compiled when a device first needs it."""
    return cupy.RawKernel(source, name, options=OPTIONS)


_functions: dict[tuple[Any, int, int], Any] = {}
"""CuPy's loaded functions, by kernel, dynamic shared bytes and context."""


def _load(kernel: Any, shared_bytes: int) -> Any:
    """The kernel's function on the current device, ready for this much dynamic shared memory."""
    if not _current_context():
        # A new thread has none until it uses CUDA's runtime, which the driver's calls bypass.
        cupy.cuda.runtime.setDevice(current_device())
    key = kernel, shared_bytes, _current_context()
    if key not in _functions:
        # Two threads may each load a module. The opt-in belongs to the function, not the RawKernel.
        function = kernel.kernel
        if shared_bytes:
            # All there is, since other launches of the function may need more than this one.
            static = _driver.funcGetAttribute(
                _driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr
            )
            _driver.funcSetAttribute(
                function.ptr,
                _driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                limits(current_device()).shared_bytes - static,
            )
        # Replacing one would unload it, though a launch or a graph may hold its handle.
        _functions.setdefault(key, function)
    return _functions[key]


def occupancy(
    kernel: Any, block: tuple[int, ...], shared_bytes: int, cluster: int, device_id: int
) -> int:
    """How many clusters of this many blocks the device runs at once, or 0 if it refuses them.

    This compiles the kernel, whose source must declare the same cluster.
    """
    device = limits(device_id)
    if cluster > 1 and device.compute_capability < (9, 0):
        return 0
    with on_device(device_id):
        function = _load(kernel, shared_bytes).ptr
        if cluster == 1:
            blocks: int = _driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function, math.prod(block), shared_bytes
            )
            return blocks * device.multiprocessors
        clusters = ctypes.c_int()
        config = _LaunchConfig((cluster, 1, 1), (*block, 1, 1)[:3], shared_bytes)
        status = _libcuda().cuOccupancyMaxActiveClusters(
            ctypes.byref(clusters), ctypes.c_void_p(function), ctypes.byref(config)
        )
    if status == _INVALID_CLUSTER_SIZE:
        return 0
    _driver.check_status(status)
    return clusters.value


_INVALID_CLUSTER_SIZE = 912


class _LaunchConfig(ctypes.Structure):
    """``CUlaunchConfig``."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def launch(
    kernel: Any,
    grid: tuple[int],
    block: tuple[int, int],
    parameter: bytes,
    stream: int | None = None,
    shared_bytes: int = 0,
) -> None:
    """Queue a kernel of one parameter on the stream with this handle, or on CuPy's current one.

    Calling the RawKernel would take several times as long, and it takes no stream.
    """
    function = _functions.get((kernel, shared_bytes, _current_context()))
    if function is None:
        function = _load(kernel, shared_bytes)
    if stream is None:
        stream = _current_stream().ptr or _NULL_STREAM
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = _new_buffer()
    contents, pointers = buffer
    contents[: len(parameter)] = parameter
    _launch(function.ptr, grid[0], 1, 1, block[0], block[1], 1, shared_bytes, stream, pointers, 0)
    _idle_buffers.append(buffer)


_idle_buffers: list[tuple[memoryview, int]] = []
"""A launch takes one out while it needs it, so no other thread or signal handler can write to it.

The driver has copied the parameter when it returns, into a graph too.
"""

MOST_PARAMETER_BYTES = 4096


def _new_buffer() -> tuple[memoryview, int]:
    """Room for a parameter, and the address of a pointer to it, as ``cuLaunchKernel`` takes."""
    memory = ctypes.create_string_buffer(MOST_PARAMETER_BYTES + 8)
    address = ctypes.addressof(memory)
    struct.pack_into("P", memory, MOST_PARAMETER_BYTES, address)
    return memoryview(memory).cast("B")[:MOST_PARAMETER_BYTES], address + MOST_PARAMETER_BYTES


@cache
def elementwise_kernel(inputs: str, outputs: str, operation: str, name: str, preamble: str) -> Any:
    return cupy.ElementwiseKernel(
        inputs, outputs, operation, name, preamble=preamble, options=OPTIONS, no_return=True
    )


def launch_elementwise(kernel: Any, arguments: Sequence[Any]) -> None:
    """Queue it on CuPy's current stream."""
    kernel(*arguments)


def viewer(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device_id: int | None
) -> Callable[[int], Any]:
    """Gives the array of this layout whose first element is at an address. It owns nothing."""
    item = np.dtype(dtype)
    start, stop = overlap.extent(shape, strides, item.itemsize)

    def view(address: int) -> Any:
        memory = cupy.cuda.UnownedMemory(address + start, stop - start, None, device_id)
        return ndarray(shape, item, cupy.cuda.MemoryPointer(memory, -start), strides)

    return view


def copy_into(destination: Any, source: Any) -> None:
    """Copy between device arrays of any strides, broadcasting and casting as needed."""
    cupy.copyto(destination, source, casting="unsafe")


def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.zeros(shape, dtype)


def upload(array: Any) -> Any:
    """A copy of a NumPy array on the current device."""
    return cupy.asarray(array)


def wait() -> None:
    """Wait for all that is queued on CuPy's current stream."""
    _current_stream().synchronize()


def download(array: Any) -> Any:
    return array.get()
