"""What a resident lane holds of each element while its team sums.

That decides the lanes of a slice, and so its bits. So none of it may depend on the batch.
"""

import math

from xnorm._cuda import functions
from xnorm._cuda.job import Job
from xnorm._cuda.launches import REGISTER
from xnorm._cuda.settings import Resident
from xnorm._cuda.walks import Walk

_MOST_KEPT = 2


def operands(job: Job) -> list[str]:
    """Return the operands with a value for each element of a slice that are loaded with x."""
    recipe = job.recipe
    read = {*recipe.added_arrays}.union(*(one.reads for one in recipe.rounds))
    return [name for name in job.operands_spanning_slices() if recipe.backward or name in read]


def kept_choices(job: Job) -> list[tuple[str, ...]]:
    """Return the sets of values to keep, best first."""
    holds = tuple(name for one in job.recipe.rounds for name in one.holds)
    keeps = tuple(name for one in job.recipe.rounds for name in one.keeps)[:_MOST_KEPT]
    return [holds + keeps, holds] if keeps and not job.tuned else [holds + keeps]


def is_packed(job: Job, walk: Walk, bounds: Resident) -> bool:
    """Return whether x is held as it was loaded, and widened at each use."""
    recipe = job.recipe
    computed = recipe.rounds[0].holds or recipe.source != "x" or recipe.format
    is_crowded = job.tuned.masked if job.tuned else bool(operands(job))
    wanted = bounds.packed or recipe.backward or is_crowded
    return wanted and not computed and _fills_registers(job, walk, job.itemsize)


def bytes_of(job: Job, walk: Walk, bounds: Resident, kept: tuple[str, ...]) -> int:
    recipe, real = job.recipe, job.real.itemsize

    def as_loaded(itemsize: int) -> int:
        return itemsize if _fills_registers(job, walk, itemsize) else REGISTER

    x = job.itemsize if is_packed(job, walk, bounds) else real
    if job.tuned and not recipe.backward:
        return x + as_loaded(1) * ("where" in job.arrays)
    sizes = {name: as_loaded(job.arrays[name].itemsize) for name in operands(job)}
    if job.tuned:
        # Whether a value is kept may change with the gradients that a batch of one joins.
        steps = bool(job.tuned.pre) + bool(job.tuned.post)
        loaded = (as_loaded(job.arrays[name].itemsize) for name in ("x", "dy"))
        return sum(loaded) + sum(sizes.values()) + real * steps

    sizes["x"], most = x, x + sum(sizes.values())
    passes = functions.reads(functions.Printing(recipe, job.adding, kept)).passes
    for number, one in enumerate(recipe.rounds):
        sizes |= {name: real for name in one.keeps if name in kept}
        later = frozenset().union(*passes[number + (one.reduction.tries == 1) :])
        most = max(most, sum(size for name, size in sizes.items() if name in later))
    return most


def _fills_registers(job: Job, walk: Walk, itemsize: int) -> bool:
    """Narrow items share a register only if one load brings them, which an odd width prevents."""
    run = job.pack if walk.across else math.gcd(job.pack, job.size_of(walk.position))
    return run * itemsize >= REGISTER
