"""A recipe's mathematics, printed as the structs and device functions that the kernels call."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, get_type_hints

from xnorm._core import roles
from xnorm._cuda.symbols import Body, Symbol, partner_of
from xnorm._graph.expressions import graph
from xnorm._graph.recipe import At, Recipe
from xnorm._math import formats, formulas
from xnorm._math.formulas import Moments, Normalizer, Projection
from xnorm._math.measuring import Term, merge, plus, product
from xnorm._math.rotation import PASSING
from xnorm._math.values import Value

Definition: TypeAlias = tuple[str, str]
"""A function's name and text."""


class Totals(NamedTuple):
    """The sums of the elements' terms, of which a pass has three at most."""

    first: Value
    second: Value
    third: Value


class Slice(NamedTuple):
    """All that y or dx needs to know of a slice."""

    by: Normalizer
    along: Projection


class _Gradients:
    """Stands for the struct with a member for each of a recipe's `stored` and `summed`."""


_STRUCTS = (Moments, Normalizer, Projection, Totals, Slice)
# An inner loop may load a `Slice` beside each pack, so it is padded to whole 16-byte words.
_ALIGNMENTS = {Slice: 16}


def _type_name(kind: Any) -> str:
    if kind is _Gradients:
        return "Gradients<T>"
    return f"{kind.__name__}<T>" if kind in _STRUCTS else "bool" if kind is bool else "T"


@functools.cache
def _members(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


@functools.cache
def size(kind: Any, itemsize: int) -> int:
    """The bytes of a struct, or of one number."""
    if kind not in _STRUCTS:
        return itemsize
    filled = sum(size(member, itemsize) for member in _members(kind).values())
    return filled + -filled % _ALIGNMENTS.get(kind, itemsize)


def _struct(kind: Any) -> str:
    members = _members(kind)
    alignment = f"alignas({_ALIGNMENTS[kind]}) " if kind in _ALIGNMENTS else ""
    converted = (
        f"{name}.template as<U>()" if member in _STRUCTS else f"U({name})"
        for name, member in members.items()
    )
    return "\n".join(
        (
            f"template <class T> struct {alignment}{kind.__name__} {{",
            *(f"    {_type_name(member)} {name};" for name, member in members.items()),
            f"    template <class U> DEVICE {kind.__name__}<U> as() const {{",
            f"        return {{{', '.join(converted)}}};",
            "    }",
            "};",
        )
    )


_STRUCT_DEFINITIONS = "\n".join(map(_struct, _STRUCTS))


def _element(recipe: Recipe, body: Body, code: str) -> dict[str, Symbol]:
    return {
        name: Symbol(body, f"{code}.{name}" if name in recipe.integers else f"T({code}.{name})")
        for name in (*recipe.arrays, *recipe.scalars)
    }


def _paired(recipe: Recipe, m: Body, at: At, xhat: Symbol) -> tuple[At, Symbol]:
    """An element as `post` sees it, which for a rotation is a `Paired` of kernels/pairs.cuh."""
    if not recipe.rotation:
        return at, xhat
    partners = _element(recipe, m, "at.partner")
    found: dict[str, Value] = {n: Symbol(m, at[n].code, partners[n]) for n in recipe.arrays}
    passes = Symbol(m, "at.passes")
    is_second = Symbol(m, "at.is_second", Symbol(m, "!at.is_second"))

    def turn(v: Symbol) -> Value:
        other = Symbol(m, partner_of(v).code, Symbol(m, v.code))
        return m.where(passes, -0.0, m.where(is_second, other, -other))

    for name, entry in zip(recipe.rotation.tables, PASSING, strict=True):
        found[name] = m.where(passes, entry, found[name])
    return {**at, **found, "turn": turn}, Symbol(m, xhat.code, Symbol(m, "at.partner_xhat"))


def _function(
    recipe: Recipe,
    shared: frozenset[str],
    name: str,
    result: Any,
    formula: Callable[..., Value],
    /,
    **parameters: Any,
) -> Definition:
    """The function that computes `formula(m, *parameters)`, given each parameter's type."""
    body = Body(int(recipe.arithmetic[-2:]), (f"T(at.{name})" for name in shared))

    def symbols(code: str, kind: Any) -> Any:
        if kind is At:
            return _element(recipe, body, code)
        if kind is _Gradients:
            return {name: Symbol(body, f"{code}.{name}") for name in recipe.summed}
        if kind in _STRUCTS:
            return kind(*(symbols(f"{code}.{n}", k) for n, k in _members(kind).items()))
        return Symbol(body, code)

    value = formula(body, *(symbols(*parameter) for parameter in parameters.items()))
    declared = (f"const {'At' if k is At else _type_name(k)}& {n}" for n, k in parameters.items())
    steps = [graph(one) for one in (recipe.before_add, recipe.pre, recipe.post) if one]
    is_called = At in parameters.values() and any(one.is_long for one in steps)
    qualifiers = "__device__ __noinline__" if is_called else "DEVICE"
    return name, "\n".join(
        (
            f"template <class T{', class At' if At in parameters.values() else ''}>",
            f"{qualifiers} {_type_name(result)} {name}({', '.join(declared)}) {{",
            *(f"    {line}" for line in body.returning(value)),
            "}",
        )
    )


def _added(m: Body, sums: Totals, terms: Sequence[Term]) -> Totals:
    return Totals(*map(functools.partial(plus, m.fma), sums, terms), *sums[len(terms) :])


def _normalizing(recipe: Recipe, shared: frozenset[str]) -> Iterator[Definition]:
    """The functions from a slice's values to its `Normalizer`, and to xhat."""
    define, norm, how = functools.partial(_function, recipe, shared), recipe.norm, recipe.measuring

    def with_moment_terms(m: Body, sums: Totals, x: Value, weight: Value, *trial: Value) -> Totals:
        """For an element that counts."""
        return _added(m, sums, how.terms(formulas.deviation(m, norm, x, *trial), weight))

    def frequency(m: Body, at: At) -> Value:
        return recipe.frequency(m, at, recipe.counted(m, at))

    def moments_of(m: Body, sums: Totals, length: Value, scale: Value, pivot: Value) -> Moments:
        count, sum_d, sum_dd = how.of_sums(sums, length)
        return how.moments(m, count, scale, pivot, sum_d, sum_dd)

    def statistic(name: str, m: Body, at: At, of: Moments, found: Slice) -> Value:
        outputs = recipe.statistics(m, at, None if recipe.given else of, found.by)
        return {**outputs, **recipe.of_piece(found.along)}[name]

    trial = {"scale": Value, "pivot": Value}
    term = {"x": Value, "weight": Value}
    yield define("with_moment_terms", Totals, with_moment_terms, sums=Totals, **term, **trial)
    yield define("moments_of", Moments, moments_of, sums=Totals, length=Value, **trial)
    yield define("merged", Moments, lambda m, a, b: merge(m, how, a, b), a=Moments, b=Moments)
    for name in roles.by_slice(roles.outputs(sorted(recipe.arrays))):
        formula = functools.partial(statistic, name)
        yield define(name, Value, formula, at=At, of=Moments, found=Slice)
    round_ = {"of": Moments, "sum_dd": Value, "is_first": bool}
    yield define("needs_round", bool, lambda *given: how.next_round(*given)[0], **round_)
    yield define("next_scale", Value, lambda *given: how.next_round(*given)[1], **round_)
    yield define("next_pivot", Value, lambda *given: how.next_round(*given)[2], **round_)
    yield define("mean_of", Value, lambda _, of: formulas.mean(of), of=Moments)
    yield define("normalizer", Normalizer, recipe.normalizer, at=At, of=Moments)
    yield define(
        "normalized",
        Value,
        lambda m, at, x, by: recipe.kept(m, at, formulas.normalized(m, norm, x, by)),
        at=At,
        x=Value,
        by=Normalizer,
    )
    yield define("measured", Value, recipe.measured, at=At)
    yield define("can_restore", bool, formulas.can_restore, rstd=Value)
    if recipe.masked:
        yield define("counted", bool, recipe.counted, at=At)
    if how.weighted:
        yield define("frequency", Value, frequency, at=At)
    if recipe.saved:
        yield define(
            "restored_normalizer", Normalizer, recipe.restored_normalizer, at=At, count=Value
        )
    if recipe.given:
        yield define("given_normalizer", Normalizer, recipe.given_normalizer, at=At)
    elif not recipe.measures:
        yield define("whole_moments", Moments, lambda _, at: recipe.whole_moments(at), at=At)


def _forward(recipe: Recipe, shared: frozenset[str], adding: str) -> Iterator[Definition]:
    define = functools.partial(_function, recipe, shared)

    def output(m: Body, at: At, xhat: Symbol) -> Value:
        return recipe.output(m, *_paired(recipe, m, at, xhat))

    def tiled_place(_: Body, *integers: Value) -> Value:
        return formats.tiled_place(*integers)

    yield _function(replace(recipe, arithmetic=adding), shared, "added", Value, recipe.added, at=At)
    yield define("output", Value, output, at=At, xhat=Value)
    if form := recipe.format:
        yield define("scale_of", Value, form.scale_of, biggest=Value)
        yield define("prepared", Value, form.prepared, scale=Value)
        yield define("scaled", Value, form.scaled, v=Value, ready=Value)
        yield define("tiled_place", Value, tiled_place, row=Value, block=Value, blocks=Value)


def _backward(recipe: Recipe, shared: frozenset[str]) -> Iterator[Definition]:
    define = functools.partial(_function, recipe, shared)

    def with_projection_terms(m: Body, sums: Totals, at: At, *element: Value) -> Totals:
        return _added(m, sums, recipe.projection_terms(m, at, *element))

    def slice_of(_: Body, at: At, by: Normalizer, length: Value, sums: Totals) -> Slice:
        if not recipe.projects:
            return Slice(by, Projection(None, None))
        return Slice(*recipe.projection(at, by, length, sums[: recipe.projection_sums]))

    def upstream(m: Body, at: At, xhat: Symbol) -> Value:
        return recipe.upstream(m, *_paired(recipe, m, at, xhat))

    def gradients(m: Body, at: At, upstream: Value, xhat: Value, of: Slice, sums: At) -> Value:
        """The element's stored gradients, and the sums with its terms added."""
        along = of.along if recipe.projects else None
        terms = recipe.gradients(m, *_paired(recipe, m, at, xhat), upstream, along, of.by)
        added = (plus(m.fma, sums[name], terms[name]) for name in recipe.summed)
        return *(product(terms[name]) for name in recipe.stored), *added

    yield define("upstream", Value, upstream, at=At, xhat=Value)
    element = {"at": At, "xhat": Value, "upstream": Value}
    yield define("with_projection_terms", Totals, with_projection_terms, sums=Totals, **element)
    yield define("slice_of", Slice, slice_of, at=At, by=Normalizer, length=Value, sums=Totals)
    parameters = {"at": At, "upstream": Value, "xhat": Value, "of": Slice, "sums": _Gradients}
    yield define("gradients", _Gradients, gradients, **parameters)


@functools.lru_cache(maxsize=256)
def _definitions(recipe: Recipe, adding: str, shared: frozenset[str]) -> tuple[Definition, ...]:
    last = _backward(recipe, shared) if recipe.backward else _forward(recipe, shared, adding)
    return (*_normalizing(recipe, shared), *last)


def printed(recipe: Recipe, caller: str, adding: str, shared: frozenset[str] = frozenset()) -> str:
    """The structs, and the functions that `caller` names. They need `real` and `DEVICE`.

    Each is a template over its number type T, and over the struct `at` that it reads names from.
    `adding` is the dtype in which a residual is added. `shared` names the numbers and the arrays
    that have one value for all of a lane's elements.
    """
    names = set(re.findall(r"(\w+)[<()]", caller))
    called = (text for name, text in _definitions(recipe, adding, shared) if name in names)
    members = "".join(f"T {name}; " for name in (*recipe.stored, *recipe.summed))
    gradients = f"template <class T> struct Gradients {{ {members}}};"
    return "\n".join((_STRUCT_DEFINITIONS, gradients, *called))
