"""The recipe of a built-in norm: one round of moments and, backward, one of sums.

    forward     x -> pre -> measured -> xhat -> weight, bias -> post -> y
    backward    dy -> post -> upstream -> weight -> g -> projection -> pre -> dx

Its formulas are those that `definitions.py` builds graphs of. This schedule of them also takes
saved and given statistics, a residual, rotations and dynamic scales.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from xnorm._graph.expressions import Expression, graph
from xnorm._graph.recipe import At, Named, Placed, Recipe, Round, gradient_name
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.measuring import Measuring, Term
from xnorm._math.reductions import Spread, Together, Total, Values
from xnorm._math.special import indicator
from xnorm._math.values import Math, Value

_IDENTITY = Normalizer(scale=1.0, pivot=0.0, gain=1.0, shift=0.0, slope=1.0, boost=1.0, share=0.0)
_XHAT_FIELDS = ("scale", "pivot", "gain", "shift")


@dataclass(frozen=True, kw_only=True)
class NormRecipe(Recipe):
    """With `Norm.NONE` it has no round, and is the recipe of `elementwise`."""

    norm: Norm = Norm.NONE
    post: Expression | None = None
    pre: Expression | None = None
    before_add: Expression | None = None
    """What a function that adds a residual has in place of `pre`."""
    skips_nan: bool = False
    saved: bool = False
    """Whether saved statistics spare measuring. If not, a saved rstd still stands for eps."""
    saved_dtype: str | None = None
    """If there is a saved rstd, the narrower of its dtype and the arithmetic."""
    folded: tuple[str, ...] = ()
    """The parameters that become fields, and the gradients that a projection's sums give."""

    @property
    def name(self) -> str:
        return self.norm.value

    @functools.cached_property
    def rounds(self) -> tuple[Round, ...]:
        if self.norm is Norm.NONE:
            return ()
        parameters = [f"slice_{name}" for name in ("weight", "bias") if name in self.folded]
        fields = (*(Normalizer._fields if self.backward else _XHAT_FIELDS), *parameters)
        restored = self._restored if self.saved else None
        holds = ("measured",) if self.pre else ()
        first = Round("measure", self._settle_moments, fields, restored=restored, holds=holds)
        if self.measures:
            reduction, reads = Spread(self.measuring), self.measured_arrays
            first = replace(first, reduction=reduction, element=self._measured_element, reads=reads)
        if not self.projects:
            return (first,)
        found = ("mean_g",) * self.norm.centered + ("mean_g_xhat",)
        keeps = self.post and not (self.rotation or self._wanted(self.post) or self.given)
        inputs = (*self.measured_arrays, "dy", "weight", "bias", *_read_by(self.post))
        unfolded = [name for name in dict.fromkeys(inputs) if name not in self.folded]
        return first, Round(
            "project",
            self._settle_projection,
            found + ("shift",) * self._corrects_mean,
            Together((Total(),) * self._projection_sums),
            self._projected_element,
            (*self._present(*unfolded), *_XHAT_FIELDS, *parameters),
            ("upstream",) if keeps and self._projection_sums else (),
        )

    def last_pass(self, m: Math, at: At) -> dict[str, Term]:
        by = self._settled(at)
        xhat = self.normalized(m, at, by)
        if not self.backward:
            return {"out": (self.output(m, at, xhat),)}
        upstream = at["upstream"] if "upstream" in at else self.upstream(m, at, xhat)
        along = None
        if self.projects:
            along = Projection(at["mean_g"] if self.norm.centered else None, at["mean_g_xhat"])
        return self.gradients(m, at, xhat, upstream, along, by)

    def by_slices(self, constant: Collection[str], own: Collection[str]) -> tuple[Self, set[str]]:
        if self.norm is Norm.NONE:
            return self, set()
        folded = [name for name in self._present("weight", "bias") if name in constant]
        # Gradients that no two slices share are sums which a projection takes anyway.
        weighted = "weight" in self.arrays and "weight" not in folded
        summed_anyway = () if weighted else ("dweight", "dbias")[: self._projection_sums]
        if all(name in summed_anyway and name in own for name in self.summed):
            folded += self.summed
        summed = tuple(name for name in self.summed if name not in folded)
        return replace(self, folded=tuple(folded), summed=summed), {*folded}

    @property
    def is_long(self) -> bool:
        return any(graph(one).is_long for one in (self.before_add, self.pre, self.post) if one)

    @property
    def is_light(self) -> bool:
        return all(graph(one).is_light for one in (self.before_add, self.pre, self.post) if one)

    @functools.cached_property
    def integers(self) -> tuple[str, ...]:
        graphs = [graph(steps) for steps in (self.before_add, self.pre, self.post) if steps]
        names = ("index", "first_index", *(name for one in graphs for name in one.read_as["seed"]))
        return tuple(name for name in dict.fromkeys(names) if name in self.arrays)

    @property
    def masked(self) -> bool:
        """Whether some elements may not count, so that measuring must also sum `counted`."""
        return self.skips_nan or "where" in self.arrays or "weights" in self.arrays

    @functools.cached_property
    def measuring(self) -> Measuring:
        corrected, weighted = "correction" in self.scalars, "weights" in self.arrays
        return Measuring(self.norm, self.masked, corrected, weighted, self.backward)

    @property
    def backward(self) -> bool:
        return "dy" in self.arrays

    @property
    def given(self) -> bool:
        """Whether no slice is measured: the statistics are the caller's, or there are none."""
        return "var" in self.arrays or self.norm is Norm.NONE

    @property
    def measures(self) -> bool:
        """Not if the statistics are given, or the moments of whole slices."""
        return not self.given and "whole_m2" not in self.arrays

    @property
    def _corrects_mean(self) -> bool:
        """Whether the backward pass must also sum xhat, for `formulas.corrected`."""
        return "saved_mean" in self.arrays

    @property
    def projects(self) -> bool:
        """Whether the call needs each slice's projection, or the correction found with it."""
        wanted = {"out", "piece_mean_g_xhat", *self._wanted(self.pre)} & self.arrays
        return self.backward and not self.given and (self._corrects_mean or bool(wanted))

    @property
    def _projection_sums(self) -> int:
        """How many sums over a slice its projection takes. None, if that is given."""
        summed = self.projects and "whole_mean_g_xhat" not in self.arrays
        return 1 + self.norm.centered + self._corrects_mean if summed else 0

    @functools.cached_property
    def measured_arrays(self) -> tuple[str, ...]:
        return self._present(self.source, *_read_by(self.pre), "where", "weights")

    @functools.cached_property
    def added_arrays(self) -> tuple[str, ...]:
        return self._present("x", "residual", *_read_by(self.before_add))

    def _present(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.arrays)

    @functools.cached_property
    def stored(self) -> tuple[str, ...]:
        names = ("out", *self._wanted(self.pre), *self._wanted(self.post))
        return tuple(name for name in self._present(*names) if name not in self.summed)

    def added(self, m: Math, at: At) -> Value:
        v = _through(self.before_add, m, self._placed(at), at["x"])
        return v + at["residual"] if "residual" in self.arrays else v

    def measured(self, m: Math, at: At) -> Value:
        """The value that the statistics are of."""
        if "measured" in at:
            return at["measured"]
        return _through(self.pre, m, self._placed(at), at[self.source])

    def counted(self, m: Math, at: At) -> Value:
        """If `masked`, the condition that an element is in the statistics."""
        conditions = [at[name] != 0.0 for name in self._present("where", "weights")]
        if self.skips_nan:
            v = self.measured(m, at)
            conditions.insert(0, v == v)
        return functools.reduce(operator.and_, conditions)

    def frequency(self, m: Math, at: At, counted: Value) -> Value:
        """How many times an element counts. A negative weight makes its slice NaN."""
        if "weights" not in self.arrays:
            return indicator(m, counted)
        return m.where(counted, m.where(at["weights"] < 0.0, math.nan, at["weights"]), 0.0)

    def whole_moments(self, at: At) -> Moments:
        return Moments(*(at[f"whole_{field}"] for field in Moments._fields))

    def normalizer(self, m: Math, at: At, slice_: Moments) -> Normalizer:
        """Return the normalizer of a slice that was measured."""
        if self.saved_dtype is None:
            return self.measuring.normalizer(m, slice_, at["eps"], self._correction(at))
        saved = at["saved_rstd"], self.saved_dtype
        by = self.measuring.normalizer(m, slice_, formulas.saved_eps(m, at["eps"], *saved), None)
        return formulas.with_saved_rstd(m, by, slice_, *saved)

    def given_normalizer(self, m: Math, at: At) -> Normalizer:
        if self.norm is Norm.NONE:
            return _IDENTITY
        mean, var = at["mean"] if self.norm.centered else None, at["var"]
        if "count" in self.arrays:
            summary = at["count"], var, at["correction"]
            # An undefined score depends on no element. An infinite variance gives it a slope of 0.
            undefined = math.inf if self.backward else math.nan
            var = formulas.summarized_variance(m, *summary)
            var = m.where(formulas.has_scores(*summary), var, undefined)
        return formulas.given_normalizer(m, mean, var, at["eps"])

    def statistics(self, m: Math, at: At, slice_: Moments | None, by: Normalizer) -> Named:
        """The slice outputs that the call asks for. `slice_` is None with given statistics."""
        values: dict[str, Callable[[], Value]] = {"rstd_out": lambda: by.rstd}
        if slice_ is None:
            values |= {"mean_out": lambda: at["mean"], "var_out": lambda: at["var"]}
        else:
            of = self.measuring
            momentum = "momentum_array" if "momentum_array" in self.arrays else "momentum"
            values |= {
                "count_out": lambda: slice_.count,
                "mean_out": lambda: of.mean(m, slice_),
                "var_out": lambda: of.variance(m, slice_, self._correction(at)),
                "norm_out": lambda: formulas.length(m, slice_),
                "new_running_mean": lambda: of.running_mean(
                    m, slice_, at["running_mean"], at[momentum]
                ),
                "new_running_var": lambda: of.running_variance(
                    m, slice_, at["running_var"], at[momentum]
                ),
            }
        found = {name: value() for name, value in values.items() if name in self.arrays}
        return found if slice_ is None else found | self.of_piece(slice_)

    def of_piece(self, part: Moments | Projection) -> dict[str, Value]:
        """The outputs of a stage, if the call is that stage."""
        named = {f"piece_{field}": v for field, v in part._asdict().items()}
        return {name: v for name, v in named.items() if name in self.arrays}

    def normalized(self, m: Math, at: At, by: Normalizer) -> Value:
        """xhat."""
        return self.kept(m, at, formulas.normalized(m, self.norm, self.measured(m, at), by))

    def output(self, m: Math, at: At, xhat: Value) -> Value:
        """y, before it is rounded to its dtype."""
        y = _through(self.post, m, self._placed(at), self._affine(m, at, xhat))
        return self.kept(m, at, y)

    def upstream(self, m: Math, at: At, xhat: Value) -> Value:
        """dy, carried back through `post`."""
        return self.kept(m, at, self._after_weight(m, at, xhat, wanted=())[0])

    def projection_terms(self, m: Math, at: At, xhat: Value, upstream: Value) -> list[Term]:
        """What an element adds to its slice's sums."""
        g = upstream
        # A folded weight multiplies the finished sums. 0 would not stop the NaN of a masked one.
        if "weight" in self.arrays and "weight" not in self.folded:
            g = self.kept(m, at, self._weighted(at, upstream))
        terms: list[Term] = [(g, xhat), (g,), (xhat,)]
        return terms[: self._projection_sums]

    def projection(
        self, at: At, by: Normalizer, length: Value, sums: Sequence[Value]
    ) -> tuple[Normalizer, Projection]:
        """From the sums of those terms. Over a piece, it is the piece's share of the projection."""
        centered = self.norm.centered
        if not sums:
            return by, Projection(at["whole_mean_g"] if centered else None, at["whole_mean_g_xhat"])
        count = length if self.measures else at["whole_count"]
        if self.measures and self.masked and self.measuring.corrected:
            count = 1.0 / by.share + at["correction"]
        along = self.measuring.projection(by, count, sums[centered], sums[0])
        return formulas.corrected(by, along, sums[2]) if sums[2:] else (by, along)

    def _weighted(self, at: At, v: Value) -> Value:
        return v * self._weight(at) if "weight" in self.arrays else v

    def gradients(
        self,
        m: Math,
        at: At,
        xhat: Value,
        upstream: Value,
        along: Projection | None,
        by: Normalizer,
    ) -> dict[str, Term]:
        """The terms of `last_pass`. `along` is None unless `projects`."""
        terms: dict[str, Term] = {"dweight": (upstream, xhat), "dbias": (upstream,)}
        if wanted := self._wanted(self.post):
            terms |= self._after_weight(m, at, xhat, wanted)[1]
        if (wanted := self._wanted(self.pre)) or "out" in self.arrays:
            g = self._weighted(at, upstream)
            arriving = formulas.input_gradient(m, self.norm, g, xhat, along, by)
            x = at["x"] if self.pre else None
            dx, of_operands = self._back_through(self.pre, m, at, x, arriving, wanted)
            terms |= of_operands
            dx = self.kept(m, at, dx)
            terms["out"] = (dx + at["dresidual"] if "dresidual" in self.arrays else dx,)
        return {name: terms[name] for name in (*self.stored, *self.summed)}

    def kept(self, m: Math, at: At, v: Value) -> Value:
        """0 where the mask is false, whatever v is there. A skipped NaN has no gradient either."""
        if self.skips_nan and self.backward:
            return m.where(self.counted(m, at), v, 0.0)
        return m.where(at["where"] != 0.0, v, 0.0) if "where" in self.arrays else v

    def _measured_element(self, m: Math, at: At) -> Values:
        at["measured"] = v = self.measured(m, at)
        if not self.masked:
            return (v,)
        counted = self.counted(m, at)
        return v, counted, self.frequency(m, at, counted)

    def _settle_moments(self, m: Math, at: At, summary: Values) -> Named:
        slice_ = None if self.given else Moments(*summary) if summary else self.whole_moments(at)
        by = self.given_normalizer(m, at) if slice_ is None else self.normalizer(m, at, slice_)
        return {**self._fields_of(at, by), **self.statistics(m, at, slice_, by)}

    def _restored(self, m: Math, at: At) -> tuple[Value, Named]:
        mean = at["saved_mean"] if self.norm.centered else None
        by = formulas.restored_normalizer(m, mean, at["saved_rstd"], at["length"])
        return formulas.can_restore(m, at["saved_rstd"]), self._fields_of(at, by)

    def _fields_of(self, at: At, by: Normalizer) -> Named:
        parameters = {f"slice_{n}": at[n] for n in ("weight", "bias") if n in self.folded}
        return {name: v for name, v in by._asdict().items() if name in self.fields} | parameters

    def _settled(self, at: At, names: Collection[str] = Normalizer._fields) -> Normalizer:
        known = [name for name in self.fields if name in names]
        return Normalizer(*(at[name] if name in known else None for name in Normalizer._fields))

    def _projected_element(self, m: Math, at: At) -> Values:
        xhat = self.normalized(m, at, self._settled(at, _XHAT_FIELDS))
        at["upstream"] = upstream = self.upstream(m, at, xhat)
        return self.projection_terms(m, at, xhat, upstream)

    def _settle_projection(self, m: Math, at: At, summary: Values) -> Named:
        by, sums = self._settled(at), [*summary]
        # Where a slice has its own dweight and dbias, they are its unweighted sums.
        own = dict(zip(("dweight", "dbias"), sums, strict=False))
        if self._corrects_mean and sums:
            _, totals = formulas.corrected(by, Projection(sums[1], sums[0]), sums[2])
            own["dweight"] = totals.mean_g_xhat
        found = {
            n: at[n] + v if n in self.accumulated else v for n, v in own.items() if n in self.folded
        }
        if "weight" in self.folded:
            weight = m.narrow(at["slice_weight"] + m.narrow(at["weight_offset"]))
            of_g = 1 + self.norm.centered
            # Where all is masked, the weight may be NaN.
            sums[:of_g] = [m.where(v == 0.0, v, v * weight) for v in sums[:of_g]]
        by, along = self.projection(at, by, at["length"], sums)
        found |= {"shift": by.shift} if self._corrects_mean else {}
        found |= {name: v for name, v in along._asdict().items() if v is not None}
        return found | self.of_piece(along)

    def _placed(self, at: At) -> At:
        return Placed(at, self.arrays)

    def _correction(self, at: At) -> Value:
        return at["correction"] if self.measuring.corrected else None

    def _weight(self, at: At) -> Value:
        return self._parameter(at, "weight") + at["weight_offset"]

    def _parameter(self, at: At, name: str) -> Value:
        return at[f"slice_{name}" if name in self.folded else name]

    def _affine(self, m: Math, at: At, xhat: Value) -> Value:
        if "bias" not in self.arrays:
            return self._weighted(at, xhat)
        if "weight" not in self.arrays:
            return xhat + self._parameter(at, "bias")
        return m.fma(xhat, self._weight(at), self._parameter(at, "bias"))

    def _wanted(self, steps: Expression | None) -> tuple[str, ...]:
        """The gradients of these steps' operands that the call asks for."""
        return tuple(n for n in map(gradient_name, _parameters(steps)) if n in self.arrays)

    def _after_weight(
        self, m: Math, at: At, xhat: Value, wanted: tuple[str, ...]
    ) -> tuple[Value, dict[str, Term]]:
        v = self._affine(m, at, xhat) if self.post else None
        return self._back_through(self.post, m, at, v, at["dy"], wanted)

    def _back_through(
        self,
        steps: Expression | None,
        m: Math,
        at: At,
        v: Value,
        gradient: Value,
        wanted: tuple[str, ...],
    ) -> tuple[Value, dict[str, Term]]:
        """From the gradient of the steps' result, that of v and the wanted ones of the operands."""
        if steps is None:
            return gradient, {}
        operands = [name for name in _parameters(steps) if gradient_name(name) in wanted]
        found = graph(steps).gradients(m, self._placed(at), v, gradient, ["v", *operands])
        return found["v"], {gradient_name(n): (self.kept(m, at, found[n]),) for n in operands}


def _parameters(steps: Expression | None) -> list[str]:
    return graph(steps).parameters if steps else []


def _read_by(steps: Expression | None) -> list[str]:
    is_random = steps and graph(steps).is_random
    return _parameters(steps) + (["index", "first_index"] if is_random else [])


def _through(steps: Expression | None, m: Math, at: At, v: Value) -> Value:
    return graph(steps).value(m, at, v) if steps else v
