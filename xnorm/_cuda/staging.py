"""A problem whose blocks no warp holds, as two: its values go to the scratch, and are scaled there.

Only a rotation by halves asks for this, where the blocks are long or its pairs cut across them.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xnorm._core.call import Scalars
from xnorm._core.geometry import MOST_ALIGNMENT, Argument, Problem
from xnorm._core.interfaces import Program, Stream
from xnorm._cuda.launches import padded
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.recipe import Recipe

_SLOT = -2
"""Of the values, whose address goes before that of the two problems' own scratch."""


def prepare(
    problem: Problem, prepare_each: Callable[[Problem], Callable[[int], Program]]
) -> Callable[[int], Program]:
    recipe, real = problem.recipe, np.dtype(problem.recipe.arithmetic)
    assert recipe.format
    sizes = [dim.size for dim in problem.dims]
    strides = [real.itemsize * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]

    def with_values(name: str, part: Recipe) -> Problem:
        values = {name: Argument(_SLOT, real, MOST_ALIGNMENT)}
        arguments: Mapping[str, Argument] = {**problem.arguments, **values}
        dims = (
            dim._replace(strides={**dim.strides, name: stride})
            for dim, stride in zip(problem.dims, strides, strict=True)
        )
        kept = {each: arguments[each] for each in sorted(part.arrays)}
        return dataclasses.replace(problem, recipe=part, arguments=kept, dims=tuple(dims))

    rotating = dataclasses.replace(recipe, format=None, arrays=recipe.arrays - {"scale_out"})
    arrays = frozenset({"x", "out", "scale_out", "index"} & recipe.arrays)
    scaling = NormRecipe(recipe.arithmetic, arrays, recipe.scalars, format=recipe.format)
    stages = prepare_each(with_values("out", rotating)), prepare_each(with_values("x", scaling))

    def program(size: int) -> Program:
        programs, values_bytes = [stage(size) for stage in stages], padded(size * strides[0])

        def run(addresses: Sequence[int], scalars: Scalars, stream: Stream) -> None:
            for each in programs:
                each.run([*addresses, addresses[-1] + values_bytes], scalars, stream)

        return Program(run, values_bytes + max(each.scratch_bytes for each in programs))

    return program
