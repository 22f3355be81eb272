"""Everything that needs the CUDA driver, and the only module that imports CuPy.

Call these as ``runtime.launch(...)``: the tests replace them with an emulator.
"""

import ctypes
import math
import sys
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy

# Results must not depend on which products the compiler happens to fuse.
OPTIONS = ("--std=c++17", "--fmad=false")

# Allocation goes through CuPy's allocator, on the current device.
alloc = cupy.cuda.alloc
ndarray = cupy.ndarray

current_device = cupy.cuda.runtime.getDevice
push_range = cupy.cuda.nvtx.RangePush
pop_range = cupy.cuda.nvtx.RangePop


class Limits(NamedTuple):
    """What launch settings need to know of a device."""

    multiprocessors: int
    shared_bytes: int  # the most that one block can opt in to
    compute_capability: tuple[int, int]

    @property
    def cluster_blocks(self) -> int:
        """The largest cluster. CUDA promises 8 from sm_90 on, given as many multiprocessors."""
        return min(8, self.multiprocessors) if self.compute_capability >= (9, 0) else 1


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


def on_device(device_id: int | None) -> AbstractContextManager[Any]:
    """Make a device current: allocations and launches go to the current device."""
    device: AbstractContextManager[Any] = cupy.cuda.Device(device_id)
    return device


@cache
def kernel(source: str, name: str) -> Any:
    """The ``extern "C"`` kernel `name`, which is compiled at its first launch on each device."""
    return cupy.RawKernel(source, name, options=OPTIONS)


def allow_shared(kernel: Any, shared_bytes: int, device_id: int) -> None:
    """Beyond 48 KiB of shared memory a kernel must ask, on each device. This compiles it."""
    with on_device(device_id):
        kernel.max_dynamic_shared_size_bytes = shared_bytes


def occupancy(
    kernel: Any, block: tuple[int, ...], shared_bytes: int, cluster: int, device_id: int
) -> int:
    """How many clusters of this many blocks the device runs at once, or 0 if it refuses them.

    This compiles the kernel, whose source must declare the same cluster.
    """
    device = limits(device_id)
    if cluster > 1 and device.compute_capability < (9, 0):
        return 0
    if shared_bytes:
        allow_shared(kernel, shared_bytes, device_id)
    with on_device(device_id):
        function = kernel.kernel.ptr
        if cluster == 1:
            blocks: int = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function, math.prod(block), shared_bytes
            )
            return blocks * device.multiprocessors
        # CuPy does not wrap this one.
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        clusters = ctypes.c_int()
        config = _LaunchConfig((cluster, 1, 1), (*block, 1, 1)[:3], shared_bytes)
        status = driver.cuOccupancyMaxActiveClusters(
            ctypes.byref(clusters), ctypes.c_void_p(function), ctypes.byref(config)
        )
    if status == _INVALID_CLUSTER_SIZE:
        return 0
    cupy.cuda.driver.check_status(status)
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


class _ForeignStream(NamedTuple):
    """All that a launch reads of a stream. CuPy's own classes take 0 for the per-thread stream, if
    that is their default, and entering one changes the caller's current stream.
    """

    ptr: int


_foreign_stream = lru_cache(maxsize=256)(_ForeignStream)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    args: tuple[Any, ...],
    stream: int | None = None,
    shared_bytes: int = 0,
) -> None:
    """Queue a kernel on the stream with this handle, or else on CuPy's current one.

    CuPy checks nothing against the signature. A NumPy array of size 1 arrives as a struct.
    """
    on = None if stream is None else _foreign_stream(stream)
    kernel(grid, block, args, stream=on, shared_mem=shared_bytes)


def copy_into(destination: Any, source: Any) -> None:
    """Copy between device arrays of any strides, broadcasting and casting as needed."""
    cupy.copyto(destination, source, casting="unsafe")


def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.zeros(shape, dtype)


def upload(array: Any) -> Any:
    """A copy of a NumPy array on the current device."""
    return cupy.asarray(array)
