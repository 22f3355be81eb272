"""How much memory of freed results the host may keep for later ones."""

import numbers
import os
import sys

import numpy as np

from xnorm._core import process

SMALLEST = 4 << 20
"""Bytes. A smaller result would waste too much of its huge pages."""
KEPT_FROM = 32 << 20
"""The most that glibc's threshold for mapping fresh pages can be. Below, it mostly reuses."""
MOST_BLOCKS = 256
_DEFAULT = 1 << 30

BUSY, LIMIT, TOTAL, COUNT, BLOCKS = range(5)
ledger = np.zeros(BLOCKS + 2 * MOST_BLOCKS, np.int64)
"""Those words, and each kept block's address and size, oldest first. `blocks.py` keeps it."""

_is_set = False


def set_spare_memory(nbytes: int) -> None:
    """Keep up to so many bytes of freed results for later ones. What is beyond that goes now."""
    global _is_set
    if isinstance(nbytes, bool) or not isinstance(nbytes, numbers.Integral):
        raise TypeError(f"set_spare_memory: nbytes must be an int, got {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"set_spare_memory: nbytes must be 0 or more, got {nbytes}")
    ledger[LIMIT], _is_set = min(int(nbytes), sys.maxsize), True
    while ledger[BUSY] or ledger[TOTAL] > ledger[LIMIT]:
        process.imported("xnorm._libraries.blocks").trim()


def get_spare_memory() -> int:
    """The most bytes of freed results that are kept for later ones, on a Linux host.

    The default is `XNORM_SPARE_MEMORY`, else 1 GiB. The system may take kept memory back.
    """
    if not _is_set:
        text = os.environ.get("XNORM_SPARE_MEMORY", "").strip()
        if text and not text.isdecimal():
            raise ValueError(f"XNORM_SPARE_MEMORY must be a whole number of bytes, got {text!r}")
        set_spare_memory(int(text or _DEFAULT))
    return int(ledger[LIMIT])


def keeps(nbytes: int) -> bool:
    return KEPT_FROM <= nbytes <= get_spare_memory()


def serves(nbytes: int) -> bool:
    """Whether a result of this size is worth huge pages, and perhaps a block."""
    return nbytes >= SMALLEST and sys.platform == "linux"


def _after_fork() -> None:
    """The thread that was changing the ledger is gone, so its entries cannot be trusted."""
    if ledger[BUSY]:
        ledger[[BUSY, TOTAL, COUNT]] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
