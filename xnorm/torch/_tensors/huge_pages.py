"""Advice to Linux to back a large result with huge pages, which NumPy gives and PyTorch does not.

Without it, a fresh result spends most of its time in page faults.
"""

import ctypes
import mmap
import sys

_SMALLEST = 4 << 20
"""The smallest result to advise on, in bytes, as in NumPy. Less would waste its pages."""
_MADV_HUGEPAGE = 14
"""Linux's number for the advice, which `mmap` lacks in a Python built on an old system."""


def would_help(nbytes: int) -> bool:
    return nbytes >= _SMALLEST and sys.platform == "linux"


def advise(address: int, nbytes: int) -> None:
    skipped = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
    ctypes.pythonapi["madvise"](start, length, _MADV_HUGEPAGE)
