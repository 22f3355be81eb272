"""The threads that help a caller with a launch."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xnorm._host.lines import CACHE_LINE


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.workers = 0
        self.growing = threading.Lock()

    def grow(self, workers: int) -> None:
        with self.growing:
            while self.workers < workers:
                threading.Thread(target=self._serve, name="xnorm", daemon=True).start()
                self.workers += 1

    def _serve(self) -> None:
        while True:
            _help(*self.jobs.get())


def _help(kernel: Callable[..., int], finished: threading.Lock, *arguments: Any) -> None:
    """The job holds the arrays, so they outlive a caller that was interrupted."""
    if kernel(*arguments):
        finished.release()


def _reset() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def run(kernel: Callable[..., int], threads: int, *arguments: Any) -> None:
    """Run a kernel on this thread and others. It waits for no thread that has claimed nothing."""
    if _pool.workers < threads - 1:
        _pool.grow(threads - 1)
    job = (*arguments, np.zeros((1 + threads) * CACHE_LINE, np.uint8))
    finished = threading.Lock()
    finished.acquire()
    for thread in range(1, threads):
        _pool.jobs.put((kernel, finished, job, thread))
    if not kernel(job, 0):
        finished.acquire()
