"""The host backend: vector code, generated at run time, on a pool of threads."""

from collections.abc import Callable

from xnorm._core.geometry import Problem
from xnorm._core.interfaces import Program
from xnorm._host import launch, segments, short_rows


def prepare(problem: Problem, /) -> Callable[[int], Program]:
    """Return what makes the problem's program for each size of batch."""
    if problem.grouping:
        return lambda _: segments.program(problem)
    return launch.prepare(problem) if problem.recipe.rounds else short_rows.prepare(problem)
