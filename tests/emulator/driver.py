"""Stand-ins for the functions of xnorm._cuda.runtime that need a driver."""

from contextlib import contextmanager

import cupy
import numpy as np

from xnorm._cuda import runtime

from . import launch as launching
from .memory import host_view
from .state import EmulatorError, Launch, machine

REPLACED = (
    "absence",
    "limits",
    "on_device",
    "launch",
    "elementwise",
    "copy_into",
    "zeros",
    "upload",
    "push_range",
    "pop_range",
)

C_TYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
}


def absence():
    return None


def limits(device_id):
    return runtime.Limits(machine.multiprocessors, machine.shared_bytes, machine.compute_capability)


@contextmanager
def current_device(device_id):
    previous, machine.thread.device = machine.thread.device, device_id
    try:
        yield
    finally:
        machine.thread.device = previous


def on_device(device_id):
    machine.devices_entered.append(device_id)
    return current_device(device_id)


def push_range(message):
    machine.ranges.append(message)
    machine.open_ranges.append(message)


def pop_range():
    machine.open_ranges.pop()


def launch(kernel, grid, block, args, shared_bytes=0):
    grid, block = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
    device = machine.thread.device
    machine.launches.append(Launch(kernel.name, grid, block, shared_bytes, device, kernel.code))
    try:
        launching.run(kernel.code, kernel.name, grid, block, args, shared_bytes)
    except EmulatorError as error:
        raise EmulatorError(f"{kernel.name}: {error}") from None


def operand(value):
    """A device array or a NumPy scalar, as a NumPy array."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not isinstance(value, cupy.ndarray):
        raise EmulatorError(f"expected a CuPy array or a NumPy scalar, got {type(value).__name__}")
    launching.check_device(value.device.id)
    return host_view(value)


def elementwise(source, name, inputs, outputs):
    """Runs the function in a plain loop over dense copies of the operands."""
    views = [operand(value) for value in (*inputs, *outputs)]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    if any(output.shape != shape for output in outputs):
        raise EmulatorError(f"{name}: an output does not have the broadcast shape {shape}")
    dense = [np.broadcast_to(view, shape).copy() for view in views]
    parameters = [
        f"{'const ' * (index < len(inputs))}{C_TYPES[view.dtype.name]}* arg{index}"
        for index, view in enumerate(views)
    ]
    elements = [f"arg{index}[i]" for index in range(len(views))]
    kernel_name = f"{name}_elementwise"
    loop = f"""#include <cupy/float16.cuh>
        #include <cupy/bfloat16.cuh>
        {source}
        extern "C" __global__ void {kernel_name}(long long size, {", ".join(parameters)}) {{
            for (long long i = 0; i < size; ++i) {name}({", ".join(elements)});
        }}"""
    one = (1, 1, 1)
    machine.launches.append(Launch(kernel_name, one, one, 0, machine.thread.device, loop))
    args = (dense[0].size, *(np.uint64(array.ctypes.data) for array in dense))
    launching.run(loop, kernel_name, one, one, args, compare=False)
    for view, result in zip(views[len(inputs) :], dense[len(inputs) :], strict=True):
        view[...] = result


def copy_into(destination, source):
    machine.copies.append(destination.nbytes)
    with np.errstate(all="ignore"):
        np.copyto(operand(destination), operand(source), casting="unsafe")


def zeros(shape, dtype):
    return upload(np.zeros(shape, dtype))


def upload(array):
    result = cupy.empty(array.shape, array.dtype)
    host_view(result)[...] = array
    return result
