"""What a call computes for each element and each slice, whatever the shapes and the backend.

Values are looked up by name in a mapping, `at`, which the backend fills for the element or slice
at hand. The names are the recipe's scalars, and its arrays, which `_core/roles.py` describes.

    forward     x -> pre -> measured -> xhat -> weight, bias -> post -> y
    backward    dy -> post -> upstream -> weight -> g -> projection -> pre -> dx
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xnorm._graph.expressions import Expression, graph
from xnorm._math import formulas
from xnorm._math.formats import Format
from xnorm._math.formulas import Moments, Norm, Normalizer, Projection
from xnorm._math.measuring import Measuring, Term
from xnorm._math.rotation import Rotation
from xnorm._math.special import indicator
from xnorm._math.values import Math, Value

At: TypeAlias = Mapping[str, Value]

_IDENTITY = Normalizer(scale=1.0, pivot=0.0, gain=1.0, shift=0.0, slope=1.0, boost=1.0, share=0.0)


def gradient_name(name: str) -> str:
    return f"d{name}"


@dataclass(frozen=True)
class Recipe:
    norm: Norm
    arithmetic: str
    """float32 or float64."""
    arrays: frozenset[str]
    """The names of all inputs and outputs. Any output may be absent, `out` too.

    `index` has no memory. It is an element's place in x in C order, plus `first_index` if there is
    one, and a backend finds it by its strides, as it finds an address.
    """
    scalars: tuple[str, ...]
    """The names of the numbers, in the order in which a call passes them."""
    post: Expression | None = None
    pre: Expression | None = None
    before_add: Expression | None = None
    """What a function that adds a residual has in place of `pre`."""
    summed: tuple[str, ...] = ()
    """The gradients that are sums of their terms. Any other has x's shape, and is its term."""
    accumulated: tuple[str, ...] = ()
    """Those of `summed` whose sum is added to what they hold, before the one rounding."""
    skips_nan: bool = False
    saved: bool = False
    """Whether saved statistics spare measuring. If not, a saved rstd still stands for eps."""
    saved_dtype: str | None = None
    """If there is a saved rstd, the narrower of its dtype and the arithmetic."""
    format: Format | None = None
    """How the `output`s become `out` and `scale_out`, if there are dynamic scales."""
    rotation: Rotation | None = None
    """That of `post`."""

    @property
    def by_rows(self) -> bool:
        """Whether an element's place along x's last axis matters, so that this is a loop alone."""
        return bool(self.format or self.rotation)

    @functools.cached_property
    def integers(self) -> tuple[str, ...]:
        """The arrays that are read as integers of 64 bits, and not as floats."""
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
    def corrects_mean(self) -> bool:
        """Whether the backward pass must also sum xhat, for `formulas.corrected`."""
        return "saved_mean" in self.arrays

    @property
    def projects(self) -> bool:
        """Whether the call needs each slice's projection, or the correction found with it."""
        wanted = {"out", "piece_mean_g_xhat", *self._wanted(self.pre)} & self.arrays
        return self.backward and not self.given and (self.corrects_mean or bool(wanted))

    @property
    def projection_sums(self) -> int:
        """How many sums over a slice its projection takes. None, if that is given."""
        summed = self.projects and "whole_mean_g_xhat" not in self.arrays
        return 1 + self.norm.centered + self.corrects_mean if summed else 0

    @property
    def source(self) -> str:
        """The array that is normalized. `total` is first stored, and then read back."""
        return "total" if "total" in self.arrays else "x"

    @functools.cached_property
    def measured_arrays(self) -> tuple[str, ...]:
        """What `moment_terms` reads: the source, the arrays of `pre`, the mask and the weights."""
        return self._present(self.source, *_read_by(self.pre), "where", "weights")

    @functools.cached_property
    def added_arrays(self) -> tuple[str, ...]:
        """What `added` reads."""
        return self._present("x", "residual", *_read_by(self.before_add))

    def _present(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.arrays)

    @functools.cached_property
    def stored(self) -> tuple[str, ...]:
        """The outputs of the last pass that have a value for each element."""
        names = ("out", *self._wanted(self.pre), *self._wanted(self.post))
        return tuple(name for name in names if name in self.arrays and name not in self.summed)

    def added(self, m: Math, at: At) -> Value:
        """pre(x) + residual, for values loaded in float64 if x, residual or total is float64."""
        v = _through(self.before_add, m, self._placed(at), at["x"])
        return v + at["residual"] if "residual" in self.arrays else v

    def measured(self, m: Math, at: At) -> Value:
        """The value that the statistics are of."""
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

    def moment_terms(self, m: Math, at: At, scale: Value, pivot: Value) -> list[Term]:
        counted = self.counted(m, at) if self.masked else None
        d = self.measuring.deviation(m, self.measured(m, at), counted, scale, pivot)
        return self.measuring.terms(d, self.frequency(m, at, counted) if self.masked else 1.0)

    def whole_moments(self, at: At) -> Moments:
        return Moments(*(at[f"whole_{field}"] for field in Moments._fields))

    def normalizer(self, m: Math, at: At, slice_: Moments) -> Normalizer:
        """That of a slice which was measured."""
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

    def restored_normalizer(self, m: Math, at: At, count: Value) -> Normalizer:
        mean = at["saved_mean"] if self.norm.centered else None
        return formulas.restored_normalizer(m, mean, at["saved_rstd"], count)

    def statistics(self, m: Math, at: At, slice_: Moments | None, by: Normalizer) -> At:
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
        g = self._weighted(at, upstream)
        # An upstream of 0 would not stop the NaN of a masked weight.
        g = self.kept(m, at, g) if "weight" in self.arrays else g
        terms: list[Term] = [(g, xhat), (g,), (xhat,)]
        return terms[: self.projection_sums]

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
        """An element's term for each of `stored` and `summed`. `along` is None unless `projects`.

        Store none before all are known: `out` may be the memory of an input.
        """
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

    def _placed(self, at: At) -> At:
        return _Placed(at, self.arrays)

    def _correction(self, at: At) -> Value:
        return at["correction"] if self.measuring.corrected else None

    def _weight(self, at: At) -> Value:
        return at["weight"] + at["weight_offset"]

    def _affine(self, m: Math, at: At, xhat: Value) -> Value:
        if "bias" not in self.arrays:
            return self._weighted(at, xhat)
        if "weight" not in self.arrays:
            return xhat + at["bias"]
        return m.fma(xhat, self._weight(at), at["bias"])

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


class _Placed(dict[str, Value]):
    """An element's values as the steps see them, who may ask which arrays there are."""

    def __init__(self, at: At, arrays: frozenset[str]) -> None:
        self._at, self._arrays = at, arrays

    def __missing__(self, name: str) -> Value:
        if name == "index" and "first_index" in self._arrays:
            return self._at["index"] + self._at["first_index"]
        return self._at[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays


def _through(steps: Expression | None, m: Math, at: At, v: Value) -> Value:
    return graph(steps).value(m, at, v) if steps else v
