"""Advice to Linux to back a large result with huge pages, which NumPy gives and PyTorch does not.

Without it, a fresh result spends most of its time in page faults.
"""

import ctypes
import mmap
import sys

_SMALLEST = 4 << 20
"""Bytes, as in NumPy. A smaller result would waste too much of its pages."""
_MADV_HUGEPAGE = 14
"""Linux's number, which the `mmap` of a Python that was built on an old system lacks."""


def would_help(nbytes: int) -> bool:
    return nbytes >= _SMALLEST and sys.platform == "linux"


def advise(address: int, nbytes: int) -> None:
    skipped = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
    ctypes.pythonapi["madvise"](start, length, _MADV_HUGEPAGE)
