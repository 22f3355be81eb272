"""A problem's compiled kernel and schedule, ready to run."""

import functools
import time
from collections.abc import Callable, Sequence

from xnorm._core import threads
from xnorm._core.call import Scalars
from xnorm._core.geometry import Problem
from xnorm._core.interfaces import Program, Stream
from xnorm._host import launcher, pool, profiling
from xnorm._host.kernel import build
from xnorm._host.kernel.variant import CachePolicy, Stage
from xnorm._host.llvm import compiler
from xnorm._host.planning import caching, tasks
from xnorm._host.planning.cuts import Tiling
from xnorm._host.planning.schedule import Schedule, Scheduler, Stages
from xnorm._host.planning.tiling import tile

Runner = Callable[[Sequence[int], Scalars, Stream], None]


def prepare(problem: Problem) -> Callable[[int], Program]:
    # A problem with a stand-in batch may never be run, so nothing is compiled before a size is.
    parts = functools.cache(lambda: _parts(problem))

    def program(size: int) -> Program:
        first, *later = [part.at(size) for part in parts()]
        run = functools.partial(_in_turn, (first, *later)) if later else first
        return profiling.in_range(Program(run), problem.name)

    return program


def _in_turn(runs: Sequence[Runner], addresses: Sequence[int], scalars: Scalars, _: Stream) -> None:
    for run in runs:
        run(addresses, scalars, None)


def _parts(problem: Problem) -> list["_Part"]:
    tiling = tile(problem)
    if problem.recipe.source == "total":
        plain = problem.after_add()
        plain_tiling = tile(plain)
        # The layouts of x and the residual must not decide the order in which total is summed.
        if plain_tiling.variant.family is not tiling.variant.family:
            return [
                _Part(problem, tiling, {Stage.ADD: "all"}, problem.outer_size),
                _Part(plain, plain_tiling, plain_tiling.variant.stages, problem.outer_size),
            ]
    return [_Part(problem, tiling, tiling.variant.stages, problem.outer_size)]


class _Part:
    """Some stages of one kernel."""

    def __init__(self, problem: Problem, tiling: Tiling, stages: Stages, outer_size: int) -> None:
        slots = {name: argument.slot for name, argument in problem.arguments.items()}
        self.tiling, self.outer_size = tiling, outer_size
        self.num_threads = problem.num_threads
        self.address, layout = build.compiled(tiling.variant, compiler.host())
        self.scheduler = Scheduler(tiling, stages, layout, slots)

    def at(self, size: int) -> Runner:
        tiling = self.tiling.scaled(size, self.outer_size)
        ways = caching.candidates(tiling)
        launch, kernel = launcher.compiled(), self.address
        if len(ways) == 1 and tasks.worth(2, tiling.x_bytes) == 1:
            alone = self.scheduler.schedule(tiling, 1, ways[0])

            def run_alone(addresses: Sequence[int], scalars: Scalars, _: Stream) -> None:
                launch((kernel, alone, (), tuple(scalars), tuple(addresses)))

            return run_alone
        schedules: dict[tuple[int, CachePolicy], Schedule] = {}

        def run(policy: CachePolicy, addresses: Sequence[int], scalars: Scalars, _: Stream) -> None:
            key = threads.own_or(self.num_threads), policy
            if key not in schedules:
                resized = self.tiling.scaled(size, self.outer_size)
                schedules[key] = self.scheduler.schedule(resized, *key)
            workers = pool.workers(schedules[key].most_threads, self.num_threads)
            launch((kernel, schedules[key], workers, tuple(scalars), tuple(addresses)))

        if len(ways) == 1:
            return functools.partial(run, ways[0])
        return functools.partial(_timed, caching.Trial(ways), run)


def _timed(trial: caching.Trial, run: Callable[..., None], *arguments: object) -> None:
    policy, start = trial.policy(), time.perf_counter()
    run(policy, *arguments)
    trial.record(policy, time.perf_counter() - start)
