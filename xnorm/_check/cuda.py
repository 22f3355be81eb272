"""The jobs that touch the GPU. Only the worker runs them, so only it imports CuPy."""

import importlib.util
from typing import Any

import numpy as np

from xnorm._check import families, functions
from xnorm._core import process
from xnorm._core.call import Array


def _runtime() -> Any:
    return process.imported("xnorm._cuda.runtime")


def absence() -> str | None:
    if not importlib.util.find_spec("cupy"):
        return "CuPy is not installed: the extras cuda12 and cuda13 bring it"
    try:
        reason: str | None = _runtime().absence()
    except ImportError as error:
        return f"CuPy cannot be imported: {error}"
    return reason


def description() -> str:
    cupy = process.imported("cupy")
    device = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    driver = cupy.cuda.runtime.driverGetVersion()
    return (
        f"{device['name'].decode()}, sm_{device['major']}{device['minor']},"
        f" {device['multiProcessorCount']} multiprocessors,"
        f" driver for CUDA {driver // 1000}.{driver % 1000 // 10},"
        f" NVRTC {'.'.join(map(str, cupy.cuda.nvrtc.getVersion()))}, CuPy {cupy.__version__}"
    )


# Arrays cross as their bytes, since CuPy holds a float8 array only in memory that it is given.
def upload(array: Array) -> Array:
    memory = _runtime().upload(array.reshape(-1).view(np.uint8)).data
    return _runtime().ndarray(array.shape, array.dtype, memory)


def download(array: Array) -> Array:
    """Of a dense array, whose axes may lie in any order."""
    memory = _runtime().ndarray((array.nbytes,), np.uint8, array.data).get()
    return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)


def wait(array: Array) -> None:
    array.device.synchronize()


def measure(function: str) -> functions.Figures:
    return functions.measure(function, functions.Backend(upload, download, wait))


def evaluate(call: str) -> list[Array]:
    return [download(array) for array in families.evaluate(call, upload)]
