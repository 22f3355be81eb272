"""Runs xnorm's real CUDA sources on the CPU, behind real ``cupy.ndarray`` objects.

The same test runs on a GPU, where there is one::

    if not emulator.has_gpu():
        emulator.install()
    y = emulator.to_host(xnorm.layer_norm(emulator.to_device(x)))

`install` replaces the functions of ``xnorm._cuda.runtime`` that need a driver, and CuPy's
allocator. Arrays can then be made (``empty``, ``empty_like``) and viewed, but CuPy's own kernels
(``copy``, ``zeros``, arithmetic, ``get``) still need a GPU. `tests.support.libcuda` keeps
all of ``runtime``, and replaces the driver below CuPy.

g++ builds each kernel against ``cuda.h``, and ``scheduler.cpp`` runs its threads as fibers, and
the blocks of a cluster together.
A launch raises `EmulatorError` for:

- arguments that differ from the signature in count, size or kind, or lie on another device;
- a grid, block or shared memory size beyond CUDA's limits or the kernel's launch bounds, or of 0;
- a misaligned access, an index outside a fixed-size array, or an access outside a buffer (up to
  15 bytes after one or a page before it, only stores are caught, and loads give huge values);
- a barrier, vote or shuffle that some thread never reaches, even one that has returned;
- a cluster on a device without them, or that does not divide the grid; a touch of another block's
  shared memory before a barrier has shown that it runs, or with none to keep it from exiting;
- a result that depends on the order of threads or blocks. Small launches run in both orders and
  are compared; in larger ones the order alternates between blocks.

Fresh allocations, shared memory, and shuffles from lanes outside the mask hold NaNs.
On x86-64, float32 arithmetic flushes subnormals to zero and float64 does not, as under CuPy.

`machine` holds the settings (``multiprocessors``, ``shared_bytes``, ``compute_capability``,
``largest_cluster``, ``compare_up_to``; use ``monkeypatch.setattr``) and the records (``launches``,
``copies``, ``ranges``, ``open_ranges``, ``devices_entered``, and the bytes ``allocated`` and their
``peak``), which ``machine.reset()`` clears.
``to_device(x, device=1)`` puts an array on a second device.
``traffic.counting()`` counts the bytes that launches move.

Unlike a GPU, the emulator has no streams and no inline PTX, leaves ``__CUDA_ARCH__`` undefined,
and hangs on an endless loop. It uses the host's math library, but for ``exp2f`` and ``__fdividef``,
which err by all that CUDA documents. It says nothing about speed.
"""

import ctypes
from functools import cache

import cupy
import numpy as np

from xnorm._cuda import runtime

from . import driver, memory
from .state import EmulatorError, machine

__all__ = ["EmulatorError", "has_gpu", "install", "machine", "to_device", "to_host"]

real_absence = runtime.absence


@cache
def has_gpu():
    """Whether there is a real GPU, before or after `install`."""
    return real_absence() is None


def install():
    for name in driver.REPLACED:
        setattr(runtime, name, getattr(driver, name))
    cupy.cuda.set_allocator(memory.allocate)


def installed():
    return runtime.launch is driver.launch


def span(array):
    """The offset of the array's lowest byte from its first element, and the bytes it spans."""
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.itemsize


def to_device(array, device=0):
    """A CuPy copy of a NumPy array, with the same strides and the same misalignment."""
    array = np.asarray(array)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    with driver.entered(device) if installed() else cupy.cuda.Device(device):
        if not array.size:
            return cupy.empty(array.shape, array.dtype)
        low, size = span(array)
        start = array.ctypes.data + low
        misalignment = start % memory.ALIGNMENT
        pointer = cupy.cuda.alloc(misalignment + size) + misalignment
        if installed():
            ctypes.memmove(pointer.ptr, start, size)
        else:
            pointer.copy_from_host(start, size)
        return cupy.ndarray(array.shape, array.dtype, pointer + -low, array.strides)


def to_host(array):
    """A NumPy copy of a CuPy array, with the same strides."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, size = span(array)
    buffer = np.empty(size, np.uint8)
    pointer = array.data + low
    if installed():
        ctypes.memmove(buffer.ctypes.data, pointer.ptr, size)
    else:
        with array.device:
            cupy.cuda.runtime.deviceSynchronize()
            pointer.copy_to_host(buffer.ctypes.data, size)
    return np.ndarray(array.shape, array.dtype, buffer, -low, array.strides)
