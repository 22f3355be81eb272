"""Checks a launch against CUDA's limits and the kernel's signature, and runs it."""

import ctypes
import math
import threading
from functools import cache

import cupy
import ml_dtypes
import numpy as np

from . import build, memory
from .state import EmulatorError, machine

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_STATIC_SHARED = 48 * 1024
MAX_PARAMETER_BYTES = 4096
MAX_COMPARED_BYTES = 1 << 24
FORWARD, BACKWARD, ALTERNATING = range(3)
KIND_NAMES = {
    "P": "pointer",
    "V": "struct",
    "i": "integer",
    "f": "float",
    "b": "bool",
    "E": "bfloat",
}

one_at_a_time = threading.Lock()


class Dim3(ctypes.Structure):
    _fields_ = tuple((axis, ctypes.c_uint) for axis in "xyz")


@cache
def scheduler():
    run = ctypes.CDLL(build.scheduler_path()).emulator_run
    run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, Dim3, Dim3, ctypes.c_size_t, ctypes.c_int)
    run.restype = ctypes.c_char_p
    return run


def dtype_name(dtype):
    kind = "E" if dtype == ml_dtypes.bfloat16 else dtype.kind.replace("u", "i")
    return f"{dtype.itemsize}-byte {KIND_NAMES.get(kind, dtype.name)}"


def type_name(type):
    return f"{type.bytes}-byte {KIND_NAMES[chr(type.kind)]}"


def marshal(value, parameter):
    """The bytes that CuPy would pass, if they are what the parameter takes."""
    expected = type_name(parameter.type)
    if value is None or isinstance(value, cupy.ndarray):
        given, data = "8-byte pointer", np.uint64(0 if value is None else value.data.ptr)
        if value is not None and chr(parameter.pointee.kind) in "fE":
            expected += f" to {type_name(parameter.pointee)}"
            given += f" to {dtype_name(value.dtype)}"
    elif isinstance(value, int | float | np.generic | np.ndarray) and np.size(value) == 1:
        data = np.asarray(value)
        is_address = (type(value) is int or data.dtype == np.uint64) and chr(
            parameter.type.kind
        ) == "P"
        given = expected if is_address else dtype_name(data.dtype)
    else:
        raise EmulatorError(f"CuPy cannot pass this {type(value).__name__}")
    if given != expected:
        raise EmulatorError(f"the kernel takes a {expected}, but was given a {given}")
    return data.tobytes()


def marshal_all(args, kernel):
    if not isinstance(args, tuple | list) or len(args) != kernel.parameter_count:
        raise EmulatorError(f"takes {kernel.parameter_count} arguments, but was given {len(args)}")
    values = []
    for position, value in enumerate(args):
        try:
            values.append(marshal(value, kernel.parameters[position]))
        except EmulatorError as error:
            raise EmulatorError(f"argument {position}: {error}") from None
    if sum(map(len, values)) > MAX_PARAMETER_BYTES:
        raise EmulatorError(f"the arguments exceed {MAX_PARAMETER_BYTES} bytes")
    return values


def static_shared(kernel):
    return kernel.static_shared_end - kernel.static_shared


def check_limits(kernel, grid, block, static, shared_bytes):
    for label, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            raise EmulatorError(f"{label} {sizes} is not between 1 and {limits}")
    if math.prod(block) > min(kernel.max_threads, 1024):
        raise EmulatorError(f"block {block} exceeds the bound of {kernel.max_threads} threads")
    if static > MAX_STATIC_SHARED or not 0 <= shared_bytes <= machine.shared_bytes - static:
        raise EmulatorError(
            f"too much shared memory: {static} static, {shared_bytes} dynamic bytes"
        )
    if not machine.allows_cluster(kernel.cluster) or grid[0] % kernel.cluster:
        raise EmulatorError(f"cannot run grid {grid} in clusters of {kernel.cluster}")


def reachable(values):
    """The allocations that the arguments point into, from inside structs too."""
    words = b"".join(value for value in values if len(value) % 8 == 0)
    allocations = memory.allocations_at(set(np.frombuffer(words, np.uint64).tolist()))
    for allocation in allocations:
        check_device(allocation.device)
    return allocations


def check_device(device):
    if device != machine.thread.device:
        raise EmulatorError(f"device {machine.thread.device} is current, but data is on {device}")


def run_in_both_orders(run_once, buffers):
    before = [buffer.copy() for buffer in buffers]
    run_once(FORWARD)
    first = [buffer.copy() for buffer in buffers]
    for buffer, original in zip(buffers, before, strict=True):
        buffer[:] = original
    run_once(BACKWARD)
    if not all(map(np.array_equal, buffers, first)):
        raise EmulatorError("race: the result depends on the order in which threads run")


def run(source, name, grid, block, args, shared_bytes=0, compare=True):
    kernel = build.load(source, name)
    check_limits(kernel, grid, block, static_shared(kernel), shared_bytes)
    values = marshal_all(args, kernel)
    allocations = reachable(values)
    storage = [np.frombuffer(value, np.uint8).copy() for value in values]  # aligned for any struct
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in storage))

    def run_once(order):
        shape = Dim3(*grid), Dim3(*block)
        if fault := scheduler()(ctypes.byref(kernel), pointers, *shape, shared_bytes, order):
            raise EmulatorError(fault.decode())

    buffers = [allocation.bytes for allocation in allocations]
    few_threads = math.prod(grid + block) <= machine.compare_up_to
    with one_at_a_time:
        if compare and few_threads and sum(map(len, buffers)) <= MAX_COMPARED_BYTES:
            run_in_both_orders(run_once, buffers)
        else:
            run_once(ALTERNATING)
    for allocation in allocations:
        allocation.check_margins()
