"""Everything that needs the CUDA driver, and the only module that imports CuPy.

Call these as ``runtime.launch(...)``: the tests replace them with an emulator.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import cupy

# Results must not depend on which products the compiler happens to fuse.
OPTIONS = ("--std=c++17", "--fmad=false")

# Allocation goes through CuPy's allocator, on the current device.
empty = cupy.empty
ndarray = cupy.ndarray

push_range = cupy.cuda.nvtx.RangePush
pop_range = cupy.cuda.nvtx.RangePop


class Limits(NamedTuple):
    """What launch settings need to know of a device."""

    multiprocessors: int
    shared_bytes: int  # the most that one block can opt in to
    compute_capability: tuple[int, int]


def may_share_memory(a: Any, b: Any) -> bool:
    """CuPy's test takes two allocations to be apart, which imported ones need not be."""
    pooled = type(a.data.mem) is type(b.data.mem) is cupy.cuda.memory.PooledMemory
    return not pooled or bool(cupy.may_share_memory(a, b))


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


def on_device(device_id: int) -> AbstractContextManager[Any]:
    """Make a device current: allocations and launches go to the current device."""
    device: AbstractContextManager[Any] = cupy.cuda.Device(device_id)
    return device


@cache
def kernel(source: str, name: str) -> Any:
    """The ``extern "C"`` kernel `name`, which is compiled at its first launch on each device."""
    return cupy.RawKernel(source, name, options=OPTIONS)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    args: tuple[Any, ...],
    shared_bytes: int = 0,
) -> None:
    """Queue a kernel on the current stream.

    CuPy checks nothing against the signature. An array arrives as a pointer, None as a null
    pointer, a NumPy scalar as itself, and a structured NumPy array of size 1 as a struct.
    """
    if shared_bytes and shared_bytes > kernel.max_dynamic_shared_size_bytes:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    kernel(grid, block, args, shared_mem=shared_bytes)


def elementwise(source: str, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Call the device function ``name(inputs..., outputs&...)`` of `source` on each element.

    Inputs are arrays or NumPy scalars that broadcast to the outputs, with any strides. Narrow
    elements arrive as CuPy's classes ``float16`` and ``bfloat16``, which convert to and from float.
    """
    dtypes = tuple(value.dtype.name for value in (*inputs, *outputs))
    elementwise_kernel(source, name, dtypes, len(inputs))(*inputs, *outputs)


@cache
def elementwise_kernel(source: str, name: str, dtypes: tuple[str, ...], input_count: int) -> Any:
    arguments = [f"arg{index}" for index in range(len(dtypes))]
    parameters = [f"{dtype} {argument}" for dtype, argument in zip(dtypes, arguments, strict=True)]
    return cupy.ElementwiseKernel(
        ", ".join(parameters[:input_count]),
        ", ".join(parameters[input_count:]),
        f"{name}({', '.join(arguments)})",
        f"{name}_elementwise",
        preamble=source,
        options=OPTIONS,
    )


def copy_into(destination: Any, source: Any) -> None:
    """Copy between device arrays of any strides, broadcasting and casting as needed."""
    cupy.copyto(destination, source, casting="unsafe")


def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.zeros(shape, dtype)


def upload(array: Any) -> Any:
    """A copy of a NumPy array on the current device."""
    return cupy.asarray(array)
