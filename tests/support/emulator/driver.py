"""Stand-ins for the functions of xnorm._cuda.runtime that need a driver."""

from contextlib import contextmanager

import cupy
import numpy as np

from xnorm._cuda import runtime

from . import elementwise
from . import launch as launching
from .memory import host_view
from .state import EmulatorError, Launch, machine

REPLACED = (
    "absence",
    "limits",
    "on_device",
    "launch",
    "launch_elementwise",
    "occupancy",
    "current_device",
    "copy_into",
    "zeros",
    "upload",
    "wait",
    "download",
    "push_range",
    "pop_range",
)


def absence():
    return None


def limits(device_id):
    return runtime.Limits(machine.multiprocessors, machine.shared_bytes, machine.compute_capability)


@contextmanager
def entered(device_id):
    previous, machine.thread.device = machine.thread.device, device_id
    try:
        yield
    finally:
        machine.thread.device = previous


def on_device(device_id):
    machine.devices_entered.append(device_id)
    return entered(device_id)


def current_device():
    return machine.thread.device


def push_range(message):
    machine.ranges.append(message)
    machine.open_ranges.append(message)


def pop_range():
    machine.open_ranges.pop()


def occupancy(kernel, block, shared_bytes, cluster, device_id):
    return machine.occupancy(kernel.code, block, shared_bytes, cluster)


def record(kernel, grid, block, stream, shared_bytes):
    sizes = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
    launch = Launch(kernel.name, *sizes, shared_bytes, machine.thread.device, kernel.code)
    machine.launches.append(launch)
    machine.streams.append(stream)
    return launch


def launch(kernel, grid, block, parameter, stream=None, shared_bytes=0):
    run(kernel, grid, block, (np.void(parameter),), stream, shared_bytes)


def launch_elementwise(kernel, arguments):
    run(*elementwise.from_parts(kernel, arguments))


def run(kernel, grid, block, args, stream=None, shared_bytes=0):
    """Launch a kernel of any signature, with arguments such as a RawKernel takes."""
    _, grid, block, *_ = record(kernel, grid, block, stream, shared_bytes)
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


def copy_into(destination, source):
    machine.copies.append(destination.nbytes)
    with np.errstate(all="ignore"):
        np.copyto(operand(destination), operand(source), casting="unsafe")


def zeros(shape, dtype):
    return upload(np.zeros(shape, dtype))


def wait():
    """The emulator has done all that it was given."""


def download(array):
    return host_view(array).copy()


def upload(array):
    result = cupy.empty(array.shape, array.dtype)
    host_view(result)[...] = array
    return result
