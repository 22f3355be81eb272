"""A call's launches, as one built-in function.

A small call would spend more time in ctypes, `struct` and `np.empty` than in its kernel, the more
so amid other work, which pushes their code out of the caches.
"""

import functools
from collections.abc import Callable
from typing import Any

from xnorm._host import pool
from xnorm._host.kernel.build import Arguments
from xnorm._host.kernel.lines import CACHE_LINE
from xnorm._host.kernel.table import Counts
from xnorm._host.llvm import cache, objects
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import Vector


def generate(target: Target) -> str:
    code = Code("xnorm_launch", target, "ptr", "ptr")
    kernel, schedule, workers, scalars, addresses = (
        objects.item(code.parameters[1], i) for i in range(5)
    )
    launches, most_threads, scratch_bytes, copies = (objects.item(schedule, i) for i in range(4))
    function = objects.integer(kernel).cast("inttoptr", "ptr")
    first_address = 8 * objects.length(scalars)
    numbers_bytes = first_address + 8 * objects.length(addresses)
    # A spare line keeps the first counter away from the numbers.
    first_claim = numbers_bytes + CACHE_LINE
    result = code.variable(0)
    with (
        objects.memory(first_claim + CACHE_LINE * objects.integer(most_threads)) as numbers,
        objects.memory(objects.integer(scratch_bytes)) as scratch,
    ):
        with code.loop(0, objects.length(scalars)) as i:
            code.store(numbers + 8 * i, objects.real(objects.item(scalars, i)))
        with code.loop(0, objects.length(addresses)) as i:
            code.store(numbers + first_address + 8 * i, objects.integer(objects.item(addresses, i)))
        with code.loop(0, objects.length(copies)) as i:
            _copy(objects.item(copies, i), numbers + first_address, scratch)
        claims = numbers + first_claim
        with objects.without_gil(code), code.loop(0, objects.length(launches)) as i:
            launch = objects.item(launches, i)
            table, counts = (objects.contents(objects.item(launch, k)) for k in range(2))
            threads = Counts.at(counts).threads
            with code.loop(0, threads) as thread:
                code.store(claims + CACHE_LINE * thread, code.integer(0))
            arguments = Arguments(table, counts, numbers, scratch, claims)
            pool.share(function, arguments.stored(), threads, workers)
        result.set(objects.new_integer(code.integer(0)).cast("ptrtoint", "i64"))
    return code.returning(result.get())


def _copy(copy: Vector, addresses: Vector, scratch: Vector) -> None:
    """Carry out a `Copy`, and put the new address in the input's slot."""
    code = copy.code
    slot, size, start, like, mask = (objects.integer(objects.item(copy, i)) for i in range(5))
    source, target = code.load(addresses + 8 * slot, "ptr"), scratch + start
    phase = code.load(addresses + 8 * like, "i64") & mask
    target += (phase - target.cast("ptrtoint", "i64")) & (CACHE_LINE - 1)
    with code.loop(0, size, CACHE_LINE) as at:
        code.store(target + at, code.load(source + at, "i64", CACHE_LINE // 8))
    code.store(addresses + 8 * slot, target)


@functools.cache
def compiled() -> Callable[[tuple[Any, ...]], object]:
    """It takes a kernel's address, a `Schedule`, and three tuples: the workers, the scalars, and
    the arrays' addresses. Ctrl-C takes effect when it returns, and no worker is at work then.
    """
    return cache.builtin(generate)
