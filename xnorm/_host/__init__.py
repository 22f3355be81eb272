"""The host backend: vector code, generated at run time, on a pool of threads."""

from collections.abc import Callable

from xnorm._core.geometry import Problem
from xnorm._core.interfaces import Program
from xnorm._host import launch, short_rows
from xnorm._math.formulas import Norm


def prepare(problem: Problem, /) -> Callable[[int], Program]:
    """Return what makes the problem's program for each size of batch."""
    is_elementwise = problem.recipe.norm is Norm.NONE
    return short_rows.prepare(problem) if is_elementwise else launch.prepare(problem)
