"""A problem's compiled kernel and tables, ready to run."""

import struct
from typing import Any, NamedTuple

import numpy as np

from xnorm._call import Array
from xnorm._geometry import Problem
from xnorm._host import compiler, kernel, pool, tiling
from xnorm._host.lines import CACHE_LINE
from xnorm._host.schedule import Schedule
from xnorm._threads import get_num_threads


class _Prepared(NamedTuple):
    phases: list[tuple[int, bytes]]
    """Each launch's threads and table."""
    workspace_bytes: int
    partials_shape: tuple[int, int, int] | None


class Launch:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._tiling = tiling.tile(problem)
        self._kernel = kernel.compiled(self._tiling.variant, compiler.host())
        self._pack = struct.Struct(f"{len(problem.recipe.scalars)}d").pack
        self._by_threads: dict[int, _Prepared] = {}

    def __call__(self, arrays: tuple[Array, ...], scalars: tuple[float, ...]) -> None:
        most = get_num_threads()
        phases, workspace_bytes, partials_shape = self._by_threads.get(most) or self._prepare(most)
        partials = partials_shape and np.empty(partials_shape, self._problem.recipe.arithmetic)
        workspace, numbers = np.empty(workspace_bytes, np.uint8), self._pack(*scalars)
        for threads, table in phases:
            if threads == 1:
                self._kernel.function((table, numbers, arrays, workspace, partials, None), 0)
            else:
                counters = np.zeros(threads * CACHE_LINE, np.uint8)
                job = (table, numbers, arrays, workspace, partials, counters)
                pool.run(self._kernel.address, job, threads)
        if partials_shape:
            self._merge(partials, arrays)

    def _prepare(self, threads: int) -> _Prepared:
        problem = self._problem
        schedule = Schedule(problem, self._tiling, threads)
        slots = {f"slot.{name}": operand.slot for name, operand in problem.operands.items()}
        phases = [
            (phase.threads, self._kernel.layout.packed({**phase.values, **slots}, phase.nests))
            for phase in schedule.phases
        ]
        shape = (schedule.blocks, len(problem.recipe.gradients), schedule.parameter_size)
        prepared = _Prepared(phases, schedule.workspace_bytes, shape if shape[0] > 1 else None)
        self._by_threads[threads] = prepared
        return prepared

    def _merge(self, partials: Any, arrays: tuple[Array, ...]) -> None:
        """Add up the blocks' sums, in their order."""
        with np.errstate(all="ignore"):
            totals = partials.sum(axis=0, dtype=np.float64)
            for name, total in zip(self._problem.recipe.gradients, totals, strict=True):
                arrays[self._problem.operands[name].slot].reshape(-1)[:] = total
