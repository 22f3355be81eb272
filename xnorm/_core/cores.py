"""The cores that this process may use, and the share of their time that it is allowed."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""The variables that make an OpenMP runtime pin threads."""
_OPENMP = re.compile(r"/.*/lib[gi]?omp5?(?:-\w+)*\.so[.\d]*$", re.MULTILINE)
_SELF, _CGROUPS = "/proc/self", "/sys/fs/cgroup"
_FORKED_WITHOUT_EXEC = 0x40


def count() -> int:
    """As many threads as can run at once."""
    return min([len(allowed()) or os.cpu_count() or 1, *_quotas()])


def allowed() -> set[int]:
    """The cores' numbers, or none on a system that does not tell.

    The calling thread may be pinned to fewer, as the main one is once PyTorch has loaded an OpenMP
    that binds. That runtime still knows the cores that the process was given.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set()
    return {*os.sched_getaffinity(0), *os.sched_getaffinity(os.getpid()), *_openmp_places()}


def is_forked() -> bool:
    """Whether Linux says that this process was forked, and has run no other program since."""
    fields = _text(f"{_SELF}/stat").rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """A new thread inherits the cores of the one that starts it, which OpenMP may have pinned."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    try:
        _pin(allowed())
        yield
    finally:
        _pin(own)


def _pin(cores: set[int]) -> None:
    if cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)


def openmp() -> ctypes.CDLL | None:
    """The OpenMP runtime that libraries bind to: a global one, or else the only one loaded."""
    if runtimes := _openmp_runtimes():
        if hasattr(everything := ctypes.CDLL(None), "GOMP_parallel"):
            return everything
        if len(runtimes) == 1:
            return runtimes[0]
    return None


def _openmp_runtimes() -> list[ctypes.CDLL]:
    runtimes = []
    for path in set(_OPENMP.findall(_text(f"{_SELF}/maps"))):
        with contextlib.suppress(OSError):
            runtimes.append(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return runtimes


def _openmp_places() -> Iterator[int]:
    if not any(os.environ.get(name) for name in _BINDING):
        return
    for runtime in _openmp_runtimes():
        # Runtimes from before OpenMP 4.5 cannot be asked.
        with contextlib.suppress(AttributeError):
            for place in range(runtime.omp_get_num_places()):
                cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cores)
                yield from cores


def _quotas() -> Iterator[int]:
    """In cores, rounded up, for the process's control groups and all those above them."""
    for controllers, path in re.findall(r"^\d+:(.*?):(/.*)$", _text(f"{_SELF}/cgroup"), re.M):
        if not controllers:
            mount, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = f"{_CGROUPS}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group at the mount, whatever its path is said to be.
        parts = path.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            text = " ".join(_text("/".join([mount, *parts[1:depth], file])) for file in files)
            # No quota is written as "max" or -1.
            if numbers := re.fullmatch(r"([1-9]\d*)\s+([1-9]\d*)\s*", text):
                yield math.ceil(int(numbers[1]) / int(numbers[2]))


def _text(path: str) -> str:
    """Empty if there is no such file, as on any system but Linux."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
