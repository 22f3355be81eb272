"""The choice among the kernels' strategies, and the running of the launches that it gives."""

import array
import operator
from collections.abc import Callable, Sequence
from types import MethodType

from xnorm._core.call import Scalars
from xnorm._core.geometry import Problem
from xnorm._core.interfaces import Program, Stream
from xnorm._cuda import groups, resident, runtime, split, staging
from xnorm._cuda.grids import WARP
from xnorm._cuda.job import Job
from xnorm._cuda.launches import Launch


def prepare(problem: Problem, /) -> Callable[[int], Program]:
    if problem.grouping:
        return _by_groups(groups.job_of(problem))
    job = Job(problem)
    if job.row and (job.row.parts_blocks or (job.row.half and job.scale_lanes > WARP)):
        return staging.prepare(problem, prepare)
    launches_for = resident.planner(job) or split.planner(job)
    run = _runner(job)

    def program(size: int) -> Program:
        launches, scratch = launches_for(size)
        # Python enters a bound method sooner than a `partial`.
        return Program(MethodType(run, launches), scratch.size)

    return program


def _by_groups(job: Job) -> Callable[[int], Program]:
    plan = groups.Plan(job)
    program = Program(MethodType(_runner(job), [*plan.launches()]), plan.scratch.size)
    return lambda _: program


def _runner(job: Job) -> Callable[[Sequence[Launch], Sequence[int], Scalars, Stream], None]:
    """A kernel has one parameter, which is quick to pack."""
    name, device, pack = job.problem.name, job.problem.device, job.call.pack
    addresses_of = operator.itemgetter(*job.slots, -1)

    def run(
        launches: Sequence[Launch], addresses: Sequence[int], scalars: Scalars, stream: Stream
    ) -> None:
        if runtime.current_device() != device:
            with runtime.on_device(device):
                return run(launches, addresses, scalars, stream)
        try:
            call = pack(*addresses_of(addresses) + scalars)
        except OverflowError:  # `array` narrows a huge number to infinity in every Python
            call = pack(*addresses_of(addresses), *array.array("f", scalars))
        runtime.push_range(name)
        try:
            for kernel, grid, block, shared_bytes, table in launches:
                runtime.launch(kernel, grid, block, call + table, stream, shared_bytes)
        finally:
            runtime.pop_range()
        return None

    return run
