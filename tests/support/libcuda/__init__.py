"""A stand-in for NVIDIA's driver, under the real CuPy and the real ``xnorm._cuda.runtime``.

CuPy's pool, streams, compiler and launches then run with no GPU. It cannot be undone, so it is for
a process of its own::

    processes.run(script, **libcuda.environment())

That process and its children see two devices, which `emulator.machine` describes. xnorm's kernels
go to the emulator, an ElementwiseKernel as CuPy wrote it and with the parameters that CuPy packed.
Any other, such as CuPy's own arithmetic, is compiled, loaded and recorded in ``machine.launches``,
but does nothing. Copies between contiguous arrays of one dtype work.
"""

import os
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent


def environment(idle=False):
    """The variables that put a Python process on the stand-in. If `idle`, no kernel runs."""
    from tests.support.emulator import build

    source = HERE / "libcuda.cpp"
    wheel = distribution("nvidia-cuda-runtime")
    headers = next(file.locate().parent for file in wheel.files if file.name == "cuda.h")

    def compile_to(path):
        linking = ["-shared", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
        build.gxx(*build.COMMON, "-O2", *linking, "-I", headers, source, "-o", path)

    name = f"libcuda-{build.digest(source.read_text(), wheel.version)}.so"
    paths = [HERE / "startup", os.environ.get("PYTHONPATH"), HERE.parents[2]]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "STAND_IN_LIBCUDA": str(build.cached(name, compile_to)),
        "STAND_IN_IDLE": "1" if idle else "",
        "CUPY_CACHE_DIR": str(build.cache_folder() / "cupy"),
    }


def is_loaded():
    return "STAND_IN_LIBCUDA" in os.environ
