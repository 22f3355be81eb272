"""A second process, in which a job may crash or hang without ending the check.

After a fault, CUDA fails every later call of the process, and nothing interrupts a running kernel.
So any failure ends the process, and the next job gets a new one.
"""

import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from typing import Any

_EXIT_SECONDS = 5
"""A process that is stuck in the driver may not end even when it is killed."""


class Failure(Exception):
    """A job gave no result. The message says why."""


class Hang(Failure):
    pass


class Worker:
    def __init__(self, seconds: float) -> None:
        """A job may take this long."""
        self.seconds = seconds
        self._process: Any = None

    def start(self, job: Callable[..., Any], *arguments: Any) -> None:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        with contextlib.suppress(OSError):  # `result` tells of a process that has ended
            self._connection.send((job, arguments))

    def result(self) -> Any:
        """Of the job that was started last."""
        try:
            if self._connection.poll(self.seconds):
                outcome = self._connection.recv()
            else:
                outcome = Hang(f"no result within {self.seconds:g} s")
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            outcome = Failure(f"the process ended: {_cause(self._process.exitcode)}")
        if isinstance(outcome, Failure):
            self.stop()
            raise outcome
        return outcome

    def run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        self.start(job, *arguments)
        return self.result()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(_EXIT_SECONDS)
            self._connection.close()
            self._process = None


def _cause(status: int | None) -> str | None:
    return signal.strsignal(-status) if status and status < 0 else f"exit status {status}"


def _serve(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    while True:
        job, arguments = connection.recv()
        try:
            connection.send(job(*arguments))
        except Exception as error:
            traceback.print_exc()
            connection.send(Failure(f"{type(error).__name__}: {error}".splitlines()[0]))
