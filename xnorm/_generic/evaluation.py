"""A recipe, with whole arrays as its values."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from xnorm._core import dtypes, process, roles
from xnorm._core.call import Array, Call, Scalars, Spec
from xnorm._core.roles import ROLES
from xnorm._generic import rows
from xnorm._generic.derivatives import Differentiable, constant
from xnorm._generic.math import ArrayMath, dtype_of
from xnorm._generic.rounds import summary_of
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.measuring import product
from xnorm._math.values import Value


class Evaluation:
    """One call, with whole arrays as the values."""

    def __init__(
        self,
        m: ArrayMath,
        call: Call,
        inputs: Mapping[str, Array],
        scalars: Scalars,
        followed: bool,
    ) -> None:
        """`followed` says whether the library may differentiate what is done."""
        self.m, self.call, self.recipe, self.inputs = m, call, call.recipe, inputs
        self.followed, self.numbers = followed, dict(zip(call.recipe.scalars, scalars, strict=True))
        rotation = self.recipe.rotation
        self.pairs = rotation and rows.Pairs(m, rotation, call.shape[-1])
        self.at = at = self._values(m, [*inputs, *self.numbers])
        masks = ("where", "x") if self.recipe.skips_nan and self.recipe.backward else ("where",)
        for name in roles.by_element(inputs):
            if name not in (*masks, "dresidual", *self.recipe.integers):
                at[name] = self._screened(at[name])

    def _values(self, m: ArrayMath, names: Iterable[str]) -> dict[str, Value]:
        given, integers = {**self.inputs, **self.numbers}, self.recipe.integers
        at = {n: given[n] if n in integers else m.value(given[n]) for n in names if n in given}
        if "index" in integers:
            at["index"] = m.words.index(
                self.call.function, self.call.shape, self.call.index_strides
            )
        if pairs := self.pairs:
            at |= {n: pairs.spread(n, at[n]) for n in pairs.rotation.tables if n in at}
            at["turn"] = pairs.turn
        return at

    def _screened(self, v: Value) -> Value:
        """v, with no derivative where the mask is false.

        A step's derivative may be infinite there, which makes NaN even of a gradient of 0. So
        each way from a step back to an input, or to a sum over the slice, goes through a choice.
        """
        return self.recipe.kept(self.m, self.at, v) if self.followed and v is not None else v

    def outputs(self) -> dict[str, Value]:
        m, recipe, at = self.m, self.recipe, self.at
        if (
            self.followed
            and recipe.measuring.weighted
            and recipe.measures
            and not self.call.request.stage
        ):
            return self._weighted()
        outputs = {}
        if recipe.source == "total":
            outputs["total"] = self._total()
            at["total"] = m.value(outputs["total"])
        # Saved statistics would spare little here, where no slice can be treated on its own.
        slice_, by, xhat = self._measured() if recipe.measures else self._given()
        if recipe.backward:
            return self._gradients(xhat, by)
        if "out" in recipe.arrays:
            outputs["out"] = recipe.output(m, at, xhat)
        if recipe.format:
            y = m.xp.broadcast_to(outputs["out"], self.call.shape)
            outputs |= rows.scaled(m, recipe.format, y)
        return {**outputs, **recipe.statistics(m, at, slice_, by)}

    def _weighted(self) -> dict[str, Value]:
        """Only a graph has the derivatives by weights. It is given all but the steps."""
        m, call, recipe, at = self.m, self.call, self.recipe, self.at
        request = call.request._replace(pre=(), post=(), within=None)
        plain = replace(call, request=request, recipe=replace(recipe, pre=None, post=None))
        inputs = {name: at[name] for name in ("where", "weights") if name in self.inputs}
        inputs["x"] = m.spread(recipe.measured(m, at), call.shape)
        found = by_graph(plain, inputs, tuple(self.numbers[n] for n in request.scalars()), True)
        if "out" in found:
            found["out"] = recipe.output(m, at, self._screened(found["out"]))
        return found

    def _total(self) -> Array:
        xp, dtype = self.m.xp, self.call.outputs["total"].dtype
        terms = {name: self.inputs[name] for name in ("x", "residual") if name in self.inputs}
        of_terms = [dtypes.name_of(a.dtype) for a in terms.values()]
        wide = dtypes.widest_arithmetic([self.recipe.arithmetic, dtype, *of_terms])
        m = type(self.m)(xp, wide, self.m.device)
        names = [*self.recipe.added_arrays, *self.numbers]
        total = self.recipe.added(m, self._values(m, names))
        return xp.astype(total, dtype_of(xp, dtype))

    def _given(self) -> tuple[Moments | None, Normalizer, Value]:
        """Statistics that are wider than the arithmetic keep their digits."""
        m, recipe = self.m, self.recipe
        given = {name: self.inputs[name] for name in roles.by_slice(self.inputs)}
        doubles = any(dtypes.name_of(a.dtype) == "float64" for a in given.values())
        wide = ArrayMath(m.xp, "float64", m.device, recipe.arithmetic) if doubles else m
        numbers = {name: self.at[name] for name in recipe.scalars}
        at = {name: wide.value(a) for name, a in (given | numbers).items()}
        if self.followed and "where" in self.at:
            # Those of a slice that is all masked may be anything, and must get a gradient of 0.
            used = m.xp.any(self.at["where"] != 0.0, axis=self.call.reduced, keepdims=True)
            at |= {name: wide.where(used, at[name], constant(m, at[name])) for name in given}
        if self.followed and "count" in given:
            # A score that the summary leaves undefined is NaN whatever x is, and has no gradient.
            scored = formulas.has_scores(at["count"], at["var"], at["correction"])
            at |= {name: wide.where(scored, at[name], constant(m, at[name])) for name in given}
            self.at["x"] = m.where(scored, self.at["x"], constant(m, self.at["x"]))
        slice_ = None if recipe.given else recipe.whole_moments(at)
        by = recipe.normalizer(wide, at, slice_) if slice_ else recipe.given_normalizer(wide, at)
        by = Normalizer(*map(m.value, by))
        return slice_, by, recipe.normalized(m, self.at, by)

    def _measured(self) -> tuple[Moments, Normalizer, Value]:
        m, recipe, at, axes = self.m, self.recipe, self.at, self.call.reduced
        how, spread, shape = recipe.measuring, recipe.rounds[0].reduction, self.call.shape
        element = recipe.rounds[0].element(m, at)
        x, counted = (m.spread(element[0], shape), *element[1:], None)[:2]
        slice_ = Moments(*summary_of(m, spread, [constant(m, v) for v in element], shape, axes))
        if self.followed and roles.outputs(roles.by_slice(recipe.arrays)):
            # The last try once more, for its derivatives. Any scale and pivot would give the same.
            trial = slice_.scale, slice_.pivot
            totals = [
                m.sum(product(term), axes) for term in spread.terms(m, (x, *element[1:]), trial)
            ]
            slice_ = Moments(*spread.summary(m, totals, m.count(shape, axes), trial))
        by = recipe.normalizer(m, at, slice_)
        if recipe.norm is Norm.L2:
            # The norm of a zero vector gets a slope of zero, as in PyTorch.
            slice_ = slice_._replace(m2=m.where(slice_.m2 == 0.0, 0.0, slice_.m2))
        if not (recipe.backward or recipe.stored):
            return slice_, by, None
        if not self.followed:
            return slice_, by, recipe.kept(m, at, formulas.normalized(m, recipe.norm, x, by))
        if how.corrected:
            # Too short a slice is NaN whatever it holds, and so has a gradient of 0.
            x = m.where(slice_.count > at["correction"], x, constant(m, x))
        xhat, by = Differentiable(m, how, axes)(x, counted, slice_.count, by)
        xhat = m.where(x == x, xhat, math.nan) if recipe.skips_nan else xhat
        return slice_, by, self._screened(xhat)

    def _gradients(self, xhat: Value, by: Normalizer) -> dict[str, Value]:
        m, recipe, at = self.m, self.recipe, self.at
        upstream = recipe.upstream(m, at, xhat)
        along, axes = None, self.call.reduced
        if recipe.projects:
            # No saved mean was used, so the third sum has nothing to correct.
            summed = recipe.projection_terms(m, at, xhat, upstream)[:2]
            sums = [m.sum(product(term), axes) for term in summed]
            _, along = recipe.projection(at, by, m.count(xhat.shape, axes), sums)
        if recipe.pre:
            along = along and Projection(*map(self._screened, along))
            by = by._replace(slope=self._screened(by.slope))
        terms = recipe.gradients(m, at, xhat, upstream, along, by)
        outputs = {name: product(term) for name, term in terms.items()}
        outputs |= recipe.of_piece(along) if along else {}
        for name in recipe.summed:
            axes = tuple(a for a, size in enumerate(self.call.summed_shape(name)) if size == 1)
            outputs[name] = m.sum(outputs[name], axes)
            if self.pairs and (table := ROLES[name].gradient_of) in self.pairs.rotation.tables:
                outputs[name] = self.pairs.folded(table, outputs[name])
        return outputs


def by_graph(
    call: Call, inputs: Mapping[str, Array], scalars: Scalars, followed: bool
) -> dict[str, Array]:
    """Return the outputs in their aligned shapes, and not yet rounded."""
    given = {name: Spec(tuple(a.shape), dtypes.name_of(a.dtype)) for name, a in inputs.items()}
    outputs = {name: Spec(call.aligned[name], call.recipe.arithmetic) for name in call.outputs}
    call = replace(call, given=given, outputs=outputs, bits_of={})
    function = process.imported("xnorm._core.call_graph").function_of(call)
    arrays = [inputs[name] for name in function.inputs]
    found = process.imported("xnorm._generic.graphs").evaluate(function, arrays, scalars, followed)
    return dict(zip(function.outputs, found, strict=True))
