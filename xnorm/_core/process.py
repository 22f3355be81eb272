"""What keeps a fork or an exit from cutting into an import or a compilation."""

import atexit
import functools
import importlib
import os
import threading
import time
from typing import Any

PACKAGE = os.path.dirname(os.path.dirname(__file__))


def package_identity() -> tuple[int, int] | None:
    """The folder to which the package's path leads now, if it is on disk."""
    try:
        status = os.stat(PACKAGE)
    except OSError:
        return None
    return status.st_dev, status.st_ino


IMPORTED_AT, IMPORTED_FROM = time.time(), package_identity()
"""When and where this process read xnorm's source."""

preparing = threading.RLock()
"""Held by a thread that compiles.

LLVM's context is shared. A fork must not copy it in the middle of a change, nor an exit destroy it
under a daemon thread.
"""

# An import does not hold the lock: it may wait for a module's own, whose holder may need this one.
_importers: list[int] = []
_import_ended = threading.Condition(preparing)
_FORK_PATIENCE = 20
"""Seconds. The forking thread may itself hold what an import waits for, such as logging's lock."""


@functools.cache
def imported(name: str) -> Any:
    """For each import that waits until a call needs it.

    A fork waits for it, or the child would find a half-made module that is locked for good.
    """
    thread = threading.get_ident()
    with preparing:
        _importers.append(thread)
    try:
        return importlib.import_module(name)
    finally:
        with preparing:
            _importers.remove(thread)
            _import_ended.notify_all()


def _before_fork() -> None:
    try:
        with preparing:
            own = {threading.get_ident()}
            _import_ended.wait_for(lambda: set(_importers) <= own, _FORK_PATIENCE)
            preparing.acquire()
    except RecursionError:
        raise
    except BaseException:
        # Python reports an error from here, such as Ctrl-C's, and then forks all the same.
        _before_fork()
        raise


class _Exit:
    """Takes the lock for good after the last exit handler, when `atexit` lets go of them all.

    It must not do so sooner, since a handler may wait for a thread that needs a new kernel. The
    exiting thread may itself still compile.
    """

    # A child of multiprocessing drops its parent's handlers, without exiting.
    begun = False

    def __call__(self) -> None:
        self.begun = True

    def __del__(self) -> None:
        if self.begun:
            preparing.acquire()


atexit.register(_Exit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=preparing.release, after_in_child=preparing.release
    )
