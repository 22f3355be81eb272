"""Which arrays are not dense along the lines, and yet need not be read element by element."""

from collections.abc import Mapping, Sequence

from xnorm._core import roles
from xnorm._core.geometry import Dim, Problem
from xnorm._graph.recipe import gradient_name

SPACINGS = (2, 3, 4)
"""At a stride of so many elements, a line is loaded with its gaps."""
FAR = 8
"""From a stride of so many elements, neighbouring lines share too little to be transposed."""


def spaced(problem: Problem, along: Dim) -> tuple[tuple[str, int], ...]:
    """Return the inputs whose elements are a few apart along the lines, and how many."""
    found = _distances(problem, along)
    inputs = [name for name in roles.inputs(found) if found[name] in SPACINGS]
    return tuple((name, int(found[name])) for name in inputs)


def crossing(problem: Problem, along: Dim, across: Mapping[str, Dim]) -> dict[str, str]:
    """Return the arrays that are far apart along the lines, with the axis on which each is near."""
    found, distances = {}, {axis: _distances(problem, dim) for axis, dim in across.items()}
    for name, distance in _distances(problem, along).items():
        near = [(abs(each[name]), axis) for axis, each in distances.items() if each[name]]
        if abs(distance) > max(SPACINGS) and near and min(near)[0] < min(FAR, abs(distance)):
            found[name] = min(near)[1]
    return found


def tile_axis(problem: Problem, along: Dim, kept: Sequence[Dim]) -> Dim:
    """Return the kept axis along which a tile of rows meets the longest runs of crossing arrays.

    Of two near axes, the nearer is too short to fill a cache line. With none, it is the last.
    """

    def distance(dim: Dim) -> float:
        distances = _distances(problem, dim)
        return max([abs(distances[n]) for n in crossing(problem, along, {"": dim})], default=0)

    return max(reversed(kept), key=distance)


def _distances(problem: Problem, dim: Dim) -> dict[str, float]:
    """Return the stride in elements, of each array with an element for each step of a line."""
    recipe, tables = (
        problem.recipe,
        problem.recipe.rotation.tables if problem.recipe.rotation else (),
    )
    others = {*recipe.summed, *recipe.integers, *tables, *map(gradient_name, tables), "scale_out"}
    if recipe.format and recipe.format.packed:
        others.add("out")
    return {
        name: dim.strides[name] / problem.arguments[name].dtype.itemsize
        for name in roles.by_element(problem.arguments)
        if name not in others
    }
