"""Compiles CUDA source as CuPy would, but with no driver, and reports on the machine code.

``compile_kernels(source, 90)["name"]`` is the `Compiled` record of one kernel. The source of
any launch that the emulator recorded compiles as it is, an elementwise one's too.
``ptx(source, 90)`` is the text that `tests.support.ptx` interprets.
"""

import io
import os
import re
import subprocess
import tempfile
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path

import cupy
from cupy._core import core
from cupy.cuda.compiler import _NVRTCProgram
from cupy_backends.cuda.libs import nvrtc

from tests.support.emulator import build
from xnorm._cuda import runtime

ARCHITECTURES = (75, 80, 90, 100, 120)

# CuPy adds these to every compilation, in functions that need a driver.
FORCED_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled:
    """One kernel. Its spills include those of the functions that it calls out of line."""

    def __init__(self, name, report, cubin):
        def numbers(pattern):
            return [int(number) for number in re.findall(pattern, report)]

        self.name = name
        self.cubin = cubin
        (self.registers,) = numbers(r"Used (\d+) registers")
        self.spill_bytes = sum(numbers(r"(\d+) bytes spill (?:stores|loads)"))
        self.stack_bytes = max(numbers(r"(\d+) bytes (?:stack frame|cumulative stack size)"))
        self.shared_bytes = sum(numbers(r"(\d+) bytes smem"))

    @cached_property
    def sass(self):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            command = ["cuobjdump", "--dump-sass", "--function", self.name, file.name]
            return subprocess.check_output(command, env=tool_environment(), text=True)


@cache
def tool_environment():
    """The environment, with the wheels' cuobjdump and nvdisasm ahead of any others."""
    folders = [
        str(file.locate().parent)
        for tool in ("cuobjdump", "nvdisasm")
        for wheel in distributions(name=f"nvidia-cuda-{tool}")
        for file in wheel.files
        if file.name == tool
    ]
    return os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]])}


def with_headers(options):
    """From CuPy 14.3, the toolkit's headers and its own are added in steps of their own."""
    options = core.assemble_cupy_compiler_options(options)
    if hasattr(core, "add_runtime_include_dirs"):
        return core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    return options


@cache
def cupy_options():
    """What CuPy gives NVRTC for xnorm's kernels, beside the architecture."""
    return (*with_headers(runtime.OPTIONS), *FORCED_OPTIONS)


@cache
def compiler_version():
    """NVRTC's build, which heads all PTX, and the version of CuPy's headers."""
    return _NVRTCProgram("").compile(())[0].decode() + cupy.__version__


def ptx(source, architecture):
    """The PTX from which NVRTC assembles the machine code. It is cached on disk by content."""
    # CuPy asks for sm_, which makes the same PTX and then spends time on ptxas.
    options = (*cupy_options(), f"-arch=compute_{architecture}")

    def write(path):
        path.write_bytes(_NVRTCProgram(source, "kernel.cu").compile(options)[0])

    name = f"{build.digest(source, compiler_version(), *options)}.ptx"
    return build.cached(name, write).read_text()


@cache
def compile_kernels(source, architecture):
    """Every kernel of the source, by name. Raises CuPy's CompileException on an error."""
    options = (
        *cupy_options(),
        f"-arch=sm_{architecture}",
        "--ptxas-options=-v",
        # Beside a driver, NVRTC 12.9 and later may answer from a cache, without running ptxas.
        *(["--no-cache"] if nvrtc.getVersion() >= (12, 9) else []),
    )
    log = io.StringIO()
    cubin, _ = _NVRTCProgram(source, "kernel.cu", method="cubin").compile(options, log)
    cubin += b"\0"  # CuPy drops the last byte, as if it ended a string
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log.getvalue())
    reports = zip(parts[::2], parts[1::2], strict=True)
    return {name: Compiled(name, report, cubin) for name, report in reports}
