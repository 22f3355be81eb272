"""A recipe's rounds and its last pass, with whole arrays as the values."""

from collections.abc import Mapping

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes, process, roles
from xnorm._core.call import Array, Shape
from xnorm._generic.math import ArrayMath
from xnorm._generic.segments import Segments
from xnorm._graph.nodes import OFFSETS, ORDER, Grouped
from xnorm._graph.recipe import Named, Recipe
from xnorm._math.measuring import product
from xnorm._math.reductions import Reduction, Values
from xnorm._math.values import Value


@np.errstate(all="ignore")
def outputs(
    m: ArrayMath,
    recipe: Recipe,
    given: Mapping[str, Value],
    shape: Shape,
    axes: Shape,
    shapes: Mapping[str, Shape],
    groups: Segments | None = None,
) -> Named:
    """Return the outputs of these `shapes`, before they are rounded. The arrays are aligned."""
    by_slice = roles.by_slice(name for name in given if name in recipe.arrays)
    # Statistics that are wider than the arithmetic keep their digits.
    doubles = any(dtypes.name_of(given[name].dtype) == "float64" for name in by_slice)
    wide = ArrayMath(m.xp, "float64", m.device, recipe.arithmetic) if doubles else m
    spread = groups.spread if groups else lambda v: v
    at = {n: v if n in recipe.integers else spread(m.value(v)) for n, v in given.items()}
    at.setdefault("x", m.value(0.0))
    of_slice = {name: wide.value(given[name]) for name in (*by_slice, *recipe.scalars)}
    of_slice["length"], found = wide.value((groups or wide).count(shape, axes)), Named()
    for one in recipe.rounds:
        summary: Values = ()
        if one.reduction.totals:
            summary = summary_of(m, one.reduction, one.element(m, at), shape, axes, groups)
        found |= one.settle(wide, of_slice, [*map(wide.value, summary)])
        at |= {name: spread(m.value(found[name])) for name in one.fields}
        of_slice |= {name: wide.value(m.value(found[name])) for name in one.fields}
    if recipe.stored or recipe.summed:
        found |= {name: product(term) for name, term in recipe.last_pass(m, at).items()}
    for name in recipe.summed:
        along = tuple(axis for axis, size in enumerate(shapes[name]) if size == 1)
        found[name] = m.sum(m.spread(found[name], shape), along)
    return {name: m.spread(found[name], own) for name, own in shapes.items()}


def summary_of(
    m: ArrayMath,
    reduction: Reduction,
    element: Values,
    shape: Shape,
    axes: Shape,
    groups: Segments | None = None,
) -> Values:
    """Return the summary of each slice. Arrays cannot branch by slice, so all try together."""
    xp, length = m.xp, (groups or m).count(shape, axes)

    def totals_at(trial: Values) -> list[Value]:
        trial = [*map(groups.spread, trial)] if groups else trial
        terms = [m.spread(product(term), shape) for term in reduction.terms(m, element, trial)]
        return [
            (groups or m).total(how, v, axes)
            for how, v in zip(reduction.totals, terms, strict=True)
        ]

    def next_try(totals: Values, trial: Values, is_first: Value) -> tuple[Value, Values]:
        summary = reduction.summary(m, totals, length, trial)
        return reduction.next_try(m, summary, totals, is_first)

    trial: Values = [m.value(v) for v in reduction.trial]
    totals = totals_at(trial)
    if trial and compat.is_jax_namespace(xp):
        jax = process.imported("xnorm._generic.jax")
        totals, trial = jax.tried(reduction.tries, totals_at, next_try, totals, trial)
    else:
        for number in range(1, reduction.tries):
            again, trial = next_try(totals, trial, xp.asarray(number == 1, device=m.device))
            if not (compat.is_torch_namespace(xp) or compat.is_lazy_array(again) or xp.any(again)):
                break
            totals = totals_at(trial)
    return reduction.summary(m, totals, length, trial)


def segments_of(
    m: ArrayMath, by: Grouped, sizes: Mapping[int, int], arrays: Mapping[str, Array]
) -> Segments:
    """Return the groups that these arrays describe, for values with an axis for each label."""
    make = Segments
    if compat.is_jax_namespace(m.xp):
        make = process.imported("xnorm._generic.jax_segments").ScatteredSegments.of
    offsets = m.xp.reshape(arrays[OFFSETS], (-1,))
    order = m.xp.reshape(arrays[ORDER], (sizes[by.element],)) if ORDER in arrays else None
    group_axis, element_axis = map([*sizes].index, (by.group, by.element))
    return make(m, group_axis, element_axis, sizes[by.element], offsets, order)
