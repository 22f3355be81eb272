"""The threads that help a caller with a launch.

A worker lives in generated code, and never needs the GIL. It watches one word, in which a caller
offers it a ticket. After a launch it polls for a moment, since waking takes longer than a small
kernel does, and then sleeps on its lock.

OpenMP's threads spin for milliseconds after each of PyTorch's operations, on the cores that these
workers would need. So a call that follows PyTorch's count of threads is given to that team instead.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xnorm._core import cores
from xnorm._core import threads as thread_counts
from xnorm._core.process import preparing
from xnorm._host.llvm import cache, compiler, objects
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.objects import Ndarray
from xnorm._host.llvm.vector import Vector

# A worker's word is one of these, or a ticket's address. It adds `_TAKEN` while it works on that.
_POLLING, _ASLEEP, _TAKEN = 0, 2, 1

_LINGER = 4000
"""Polls of an idle worker before it sleeps: some 100 µs."""
_PATIENCE = 10_000
"""Polls of a waiting caller, before it leaves its core to the worker that it waits for."""
_NAP_MICROSECONDS = 20


class _Worker(NamedTuple):
    """The words of an array that fills cache lines of its own."""

    word: Vector

    @property
    def lock(self) -> Vector:
        """Held, except when a caller wakes the worker."""
        return self.word.code.load(self.word + 8, "ptr")

    @property
    def nap_lock(self) -> Vector:
        """Always held."""
        return self.word.code.load(self.word + 16, "ptr")


class _Team(NamedTuple):
    """The words of an array that stands for OpenMP's threads. In a worker's, these are 0."""

    parallel: Vector
    join: Vector
    thread_number: Vector
    size: Vector

    @classmethod
    def at(cls, words: Vector) -> "_Team":
        return cls(*[words.code.load(words + 8 * i, "i64") for i in range(3, 7)])


def _float_mode(code: Code) -> Vector:
    """This thread's rounding, and whether it flushes subnormals, as PyTorch can make it do."""
    if not code.target.is_x86:
        return code.value("i64", 1, code.call("i64", "llvm.aarch64.get.fpcr"))
    address = code.stack("i32")
    code.emit(code.call("void", "llvm.x86.sse.stmxcsr", address))
    return code.load(address, "i32").cast("zext", "i64")


def _set_float_mode(mode: Vector) -> None:
    code = mode.code
    if code.target.is_x86:
        address = code.stack("i32")
        code.store(address, mode.cast("trunc", "i32"))
        code.emit(code.call("void", "llvm.x86.sse.ldmxcsr", address))
    else:
        code.emit(code.call("void", "llvm.aarch64.set.fpcr", mode))


def generate_serve(target: Target) -> str:
    code = Code("xnorm_serve", target, "ptr")
    worker = _Worker(Ndarray(code.parameters[0]).data)
    polls = code.variable(0)
    with code.repeat(lambda: code.constant("i1", 1)):
        code.pause()
        polls.add(1)
        word = code.load_atomic(worker.word)
        with code.when(word > _ASLEEP), code.when(code.swap_if(worker.word, word, word + _TAKEN)):
            ticket = word.cast("inttoptr", "ptr")
            kernel, arguments = code.load(ticket, "ptr"), code.load(ticket + 8, "ptr")
            _set_float_mode(code.load(ticket + 24, "i64"))
            code.call_address("i64", kernel, arguments, code.fetch_add(ticket + 16, 1))
            code.swap_if(worker.word, word + _TAKEN, _POLLING)
            polls.set(0)
        with (
            code.when(polls.get() > _LINGER),
            code.when(code.swap_if(worker.word, _POLLING, _ASLEEP)),
        ):
            objects.acquire(worker.lock, -1)
            polls.set(0)
    return code.returning(code.integer(0))


def generate_join(target: Target) -> str:
    """What each of OpenMP's threads does with a ticket. It keeps its own floating-point mode."""
    code = Code("xnorm_join", target, "ptr")
    ticket = code.parameters[0]
    kernel, arguments, thread_number = (code.load(ticket + at, "ptr") for at in (0, 8, 32))
    thread = code.call_address("i32", thread_number).cast("zext", "i64")
    with code.when(thread < code.load(ticket + 16, "i64")):
        own_mode = _float_mode(code)
        _set_float_mode(code.load(ticket + 24, "i64"))
        code.call_address("i64", kernel, arguments, thread)
        _set_float_mode(own_mode)
    return code.returning(code.integer(0))


def share(kernel: Vector, arguments: Vector, threads: Vector, workers: Vector) -> None:
    """Code that runs a kernel on up to so many threads, of which the caller is the first."""
    code = kernel.code
    # The ticket holds the kernel, its arguments, the number of the next thread to join, and the
    # mode in which all must compute, lest the bits depend on which thread took a task.
    ticket = code.stack("[5 x i64]")
    for i, v in enumerate((kernel, arguments, code.integer(1), _float_mode(code))):
        code.store(ticket + 8 * i, v)
    is_done = code.variable(0)
    with code.when((threads > 1) & (objects.length(workers) > 0)):
        team = _Team.at(Ndarray(objects.item(workers, 0)).data)
        with code.when(team.size > 0):
            # The team's threads have their numbers, and are told how many may join.
            code.store(ticket + 16, threads)
            code.store(ticket + 32, team.thread_number)
            join, parallel = (one.cast("inttoptr", "ptr") for one in (team.join, team.parallel))
            size, flags = team.size.cast("trunc", "i32"), code.constant("i32", 0)
            code.emit(f"call void {parallel.name}({join}, {ticket}, {size}, {flags})")
            is_done.set(1)
    with code.when(is_done.get() == 0):
        _offer(ticket, kernel, arguments, threads, workers)


def _offer(
    ticket: Vector, kernel: Vector, arguments: Vector, threads: Vector, workers: Vector
) -> None:
    code, offer = kernel.code, ticket.cast("ptrtoint", "i64")

    def worker_at(index: Vector) -> _Worker:
        return _Worker(Ndarray(objects.item(workers, index)).data)

    # A worker that serves another caller is passed over.
    asked, wanted = code.variable(0), code.variable(threads - 1)
    with code.repeat(lambda: (wanted.get() > 0) & (asked.get() < objects.length(workers))):
        worker = worker_at(asked.get())
        asked.add(1)
        awake = code.swap_if(worker.word, _POLLING, offer)
        with code.when(awake):
            wanted.add(-1)
        with code.when(~awake), code.when(code.swap_if(worker.word, _ASLEEP, offer)):
            objects.release(worker.lock)
            wanted.add(-1)

    code.call_address("i64", kernel, arguments, code.integer(0))

    # An offer that was not taken is withdrawn, so a thread that is late holds no one up.
    polls = code.variable(0)
    with code.loop(0, asked.get()) as index:
        worker = worker_at(index)
        code.swap_if(worker.word, offer, _POLLING)
        with code.repeat(lambda: code.load_atomic(worker.word) == offer + _TAKEN):
            code.pause()
            polls.add(1)
            with code.when(polls.get() > _PATIENCE):
                objects.acquire(worker.nap_lock, _NAP_MICROSECONDS)


def _reset() -> None:
    """A forked child has none of its parent's threads, and GNU's OpenMP would wait for them."""
    global _workers, _is_forked
    _workers, _is_forked = (), True


_workers: tuple[Any, ...] = ()
_is_forked = cores.is_forked()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


@functools.cache
def _team(size: int) -> tuple[Any, ...]:
    """Return the team of the OpenMP that PyTorch has loaded, if that can be found."""
    names = "GOMP_parallel", "omp_get_thread_num"  # LLVM's and Intel's runtimes have these too.
    runtime = cores.openmp()
    found: list[Any] = [getattr(runtime, name, None) for name in names]
    if not all(found):
        return ()
    parallel, thread_number = (ctypes.cast(one, ctypes.c_void_p).value for one in found)
    join, _ = cache.load(generate_join, target=compiler.host())
    return (np.array([0, 0, 0, parallel, join, thread_number, size], np.uintp),)


def workers(threads: int, of_library: Callable[[], int] | None = None) -> tuple[Any, ...]:
    """For `share`: enough, where they can be started, to make so many threads with the caller."""
    global _workers
    follows = threads > 1 and not (_is_forked or thread_counts.is_own())
    if follows and of_library and (team := _team(of_library())):
        return team
    if len(_workers) < threads - 1:
        with preparing, cores.unpinned():
            serve, _ = cache.load(generate_serve, target=compiler.host())
            while len(_workers) < threads - 1:
                words = np.zeros(32, np.uintp)[16:]
                words[1:3] = objects.held_lock(), objects.held_lock()
                if not objects.start_thread(serve, words):
                    break  # The caller does the work.
                _workers += (words,)
    return _workers
