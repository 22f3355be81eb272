"""A counting sort of labels. NumPy's stable sort of them would take longer than the norm itself."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xnorm._core import threads
from xnorm._host import launcher, pool
from xnorm._host.kernel.build import Arguments, kernel_code
from xnorm._host.kernel.lines import CACHE_LINE
from xnorm._host.kernel.table import Counts, Table, TableLayout
from xnorm._host.llvm import cache, compiler
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import Vector, minimum
from xnorm._host.planning import tasks
from xnorm._host.planning.schedule import Launch, Schedule

_COUNT, _PLACE = 4, 8
"""The two launches."""


def sort(codes: NDArray[Any], count: int, order: NDArray[Any]) -> NDArray[Any]:
    """Write the indices in the codes' order, and return how often each code below `count` occurs.

    Both arrays are dense and of integers, and no one else may write them.
    """
    # Each thread has a part of the codes, and a counter for each code, on cache lines of its own.
    pitch = count + CACHE_LINE
    parts = max(1, min(tasks.worth(threads.own_or(None), order.nbytes), len(codes) // (2 * pitch)))
    counters = np.zeros((parts, pitch), np.int64)
    kernel, layout = cache.load(generate, codes.itemsize, order.itemsize, target=compiler.host())
    table = layout.packed(
        {"length": len(codes), "part": -(-len(codes) // parts), "pitch": pitch}, {}
    )
    addresses = tuple(array.ctypes.data for array in (codes, counters, order))

    def run(stage: int) -> None:
        launch = Launch(table, Counts(stage, parts, 1, parts, 0, 0, 0, 0, 0, 0).packed())
        schedule = Schedule((launch,), parts, CACHE_LINE)
        launcher.compiled()((kernel, schedule, pool.workers(parts), (), addresses))

    run(_COUNT)
    counts: NDArray[Any] = counters.sum(axis=0)
    counters[...] = np.cumsum(counts) - counts + np.cumsum(counters, axis=0) - counters
    run(_PLACE)
    return counts[:count]


def generate(code_size: int, index_size: int, target: Target) -> tuple[str, TableLayout]:
    run = functools.partial(_run_part, code_size, index_size)
    return kernel_code("xnorm_sort_labels", target, run)


def _run_part(
    code_size: int, index_size: int, table: Table, arguments: Arguments, _: Vector, part: Vector
) -> None:
    """Count each code. The second launch also stores each index at its code's count so far."""
    code = part.code
    codes, counters, order = (code.load(arguments.numbers + 8 * i, "ptr") for i in range(3))
    counters += 8 * part * table["pitch"]
    start, stop = part * table["part"], minimum((part + 1) * table["part"], table["length"])

    def counted(i: Vector) -> Vector:
        own = code.load(codes + code_size * i, f"i{8 * code_size}")
        counter = counters + 8 * (own if code_size == 8 else own.cast("zext", "i64"))
        code.store(counter, (so_far := code.load(counter, "i64")) + 1)
        return so_far

    with code.when(table.runs(_COUNT)), code.loop(start, stop) as i:
        counted(i)
    with code.when(table.runs(_PLACE)), code.loop(start, stop) as i:
        code.store(
            order + index_size * counted(i), i if index_size == 8 else i.cast("trunc", "i32")
        )
