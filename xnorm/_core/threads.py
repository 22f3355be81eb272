"""How many threads the host kernels use."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from xnorm._core import cores

_count: int | None = None
_is_own = False
"""Whether the count was set for xnorm, and is no default."""
_limit: ContextVar[int | None] = ContextVar("limit", default=None)


def set_num_threads(n: int) -> None:
    """Let the host kernels use up to n threads, the caller's included. No result depends on it."""
    global _count, _is_own
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n must be an int, got {n!r}")
    if n < 1:
        raise ValueError(f"set_num_threads: n must be 1 or more, got {n}")
    _count, _is_own = int(n), True


def get_num_threads() -> int:
    """Return the most threads that a host kernel uses.

    The default is `XNORM_NUM_THREADS`, else `OMP_NUM_THREADS`, else the number of cores that the
    process may use, within its container's CPU quota. Tensors follow `torch.set_num_threads`
    instead, unless `set_num_threads` or `XNORM_NUM_THREADS` has set a count.
    """
    return own_or(None)


def own_or(of_library: Callable[[], int] | None) -> int:
    """The count that was set for xnorm, else that of an array library, else the default."""
    global _count, _is_own
    if _count is None:
        own = _from_environment()
        _count, _is_own = own or _default(), own is not None
    count, limit = _count if _is_own or of_library is None else of_library(), _limit.get()
    return count if limit is None else min(count, limit)


def is_own() -> bool:
    return _is_own


@contextlib.contextmanager
def limited_to(n: int) -> Iterator[None]:
    """Let the calls of this thread alone use n threads at most."""
    token = _limit.set(n)
    try:
        yield
    finally:
        _limit.reset(token)


def _from_environment() -> int | None:
    if own := os.environ.get("XNORM_NUM_THREADS", "").strip():
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(f"XNORM_NUM_THREADS must be a whole number, 1 or more, got {own!r}")
        return int(own)
    return None


def _default() -> int:
    # OpenMP's variable lists a count for each level of nesting, and is not ours to refuse.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp.isdecimal() and int(openmp) > 0:
        return int(openmp)
    return cores.count()
