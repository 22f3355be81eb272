"""The passes over x that a call takes, since a kernel sums all its gradients to one shape.

A gradient whose shape is a further sum of another's is summed to that finer shape, in the same
pass. A small pass then folds those partial sums.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from xnorm._core.call import Shape
from xnorm._graph.norm_recipe import NormRecipe
from xnorm._graph.recipe import Recipe


def summed_to(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """From each gradient's aligned shape, that to which the pass over x sums it."""

    def finest(own: Shape) -> Shape:
        finer = (
            s for s in shapes.values() if all(a in (1, b) for a, b in zip(own, s, strict=True))
        )
        # Chosen by its axes, so that the size of a batch has no say.
        return max(finer, key=lambda shape: [size > 1 for size in shape])

    return {name: finest(shape) for name, shape in shapes.items()}


def over_x(
    recipe: Recipe, shapes: Mapping[str, Shape], folded: Collection[str]
) -> Iterator[Recipe]:
    """One for each shape that is summed to. The last stores dx, which may replace dy or x."""
    by_shape = dict[Shape, tuple[str, ...]]()
    for name, shape in shapes.items():
        by_shape[shape] = (*by_shape.get(shape, ()), name)
    last, *earlier = list(by_shape.values()) or [()]
    for summed in (*earlier, last):
        left_out = {*recipe.summed} - {*summed}
        if summed is not last:
            left_out |= {*recipe.stored, "dresidual"}
        yield dataclasses.replace(
            recipe,
            arrays=recipe.arrays - left_out,
            summed=summed,
            accumulated=tuple(n for n in recipe.accumulated if n in summed and n not in folded),
        )


def zeroing(recipe: Recipe) -> Recipe:
    """Stores 0 in `out`, whatever x holds."""
    arrays = frozenset({"x", "out"})
    return NormRecipe("float32", arrays, recipe.scalars, post="|less v v|t0")


def folding(recipe: Recipe, gradient: str) -> Recipe:
    """With no steps, the gradient of a bias is the sum of dy."""
    accumulated = ("dbias",) if gradient in recipe.accumulated else ()
    arrays = frozenset({"x", "dy", "dbias"})
    return NormRecipe(recipe.arithmetic, arrays, recipe.scalars, ("dbias",), accumulated)
