"""Builds CUDA source with g++ into libraries, which are cached on disk by content."""

import ctypes
import getpass
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from .state import EmulatorError
from .subnormals import flush_float32

HERE = Path(__file__).parent
COMMON = ["-std=c++17", "-fPIC", "-fno-exceptions", "-fcf-protection=none", "-ffp-contract=off"]
KERNEL = [
    *COMMON,
    "-Og",
    "--param=ggc-min-heapsize=1000000",  # a short run needs no garbage collection
    "-nostdinc",
    "-fwhole-program",  # drops the source's other kernels, and their shared memory
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-threadsafe-statics",
    "-fno-asynchronous-unwind-tables",
    "-fsanitize=alignment,bounds-strict",
    "-fno-sanitize-recover=all",
    "-Werror=return-type",
]

NARROW_HEADERS = re.compile(
    r"#\s*include\s*[<\"](cuda_(fp8|fp16|bf16)\.h|cupy/b?float16\.cuh)[>\"]"
)
DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([^;]*?)(\w+)\s*\[\s*\]\s*;")
ALIGNMENT = re.compile(r"(__align__|alignas)\s*\((\([^()]*\)|[^()])*\)")


class Type(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("bytes", ctypes.c_int))


class Parameter(ctypes.Structure):
    _fields_ = (("type", Type), ("pointee", Type))


class Description(ctypes.Structure):
    """As in entry.h."""

    _fields_ = (
        ("call", ctypes.c_void_p),
        ("static_shared", ctypes.c_size_t),
        ("static_shared_end", ctypes.c_size_t),
        ("cluster", ctypes.c_long),
        ("max_threads", ctypes.c_int),
        ("parameter_count", ctypes.c_int),
        ("parameters", Parameter * 256),
    )


def gxx(*arguments, text=""):
    command = ["g++", *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise EmulatorError(f"g++ failed:\n{result.stderr[:6000]}")
    return result.stdout


def digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


@cache
def cache_folder():
    """A folder for this version of the emulator and of the compiler."""
    files = [HERE / name for name in ("build.py", "subnormals.py", "scheduler.cpp")]
    files += sorted(HERE.glob("*.h"))
    root = Path(tempfile.gettempdir(), f"xnorm-emulator-{getpass.getuser()}")
    root.mkdir(mode=0o700, exist_ok=True)
    folder = root / digest(gxx("--version"), *(file.read_text() for file in files))
    folder.mkdir(exist_ok=True)
    return folder


def cached(name, build):
    """The file that `build(path)` writes. It appears whole, so processes may race to make it."""
    path = cache_folder() / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(Path(scratch, name))
            Path(scratch, name).replace(path)
    return path


def scheduler_path():
    def build(path):
        gxx(*COMMON, "-O2", "-shared", "-Wl,-Bsymbolic", HERE / "scheduler.cpp", "-o", path)

    return cached("scheduler.so", build)


def as_cpp(source, name):
    """The source, with what macros cannot do: dynamic shared memory, clusters and bounds."""

    def point_to_shared(match):
        element = ALIGNMENT.sub("", match[1])
        return f"auto* const {match[2]} = reinterpret_cast<{element}*>(emulator_dynamic_shared);"

    text = '#line 1 "kernel.cu"\n' + NARROW_HEADERS.sub("", source)
    text = gxx("-E", "-std=c++17", "-nostdinc", "-xc++", "-", text=text)
    bounds = re.search(rf"__launch_bounds__\s*\(([^;{{}}]*)\)[\w\s]*\b{name}\s*\(", text)
    cluster = re.search(rf"__cluster_dims__\s*\((\d+), 1, 1\)[^;{{}}]*\b{name}\s*\(", text)
    return (
        f"{DYNAMIC_SHARED.sub(point_to_shared, text)}\n"
        'extern "C" [[gnu::externally_visible]] constexpr auto emulator_description ='
        f" emulator::describe<{name}>({name}, {cluster[1] if cluster else 1},"
        f" {bounds[1] if bounds else 1024});\n"
    )


@cache
def load(source, name, flags=(), libraries=()):
    """The description of one kernel of the source."""
    text = as_cpp(source, name)

    def build(path):
        header = HERE / "entry.h"
        assembly = gxx(*KERNEL, *flags, "-include", header, "-S", "-o-", "-xc++", "-", text=text)
        inputs = ["-xassembler", "-", "-xnone", scheduler_path(), *libraries, "-lm", "-lgcc"]
        gxx("-shared", "-nostdlib", *inputs, "-o", path, text=flush_float32(assembly))

    # Many kernels differ only in their names and in macros that they do not use.
    key = digest(re.sub(rf"\b{name}\b", "", text), *flags, *map(str, libraries))
    library = ctypes.CDLL(cached(f"{key}.so", build))
    return Description.in_dll(library, "emulator_description")
