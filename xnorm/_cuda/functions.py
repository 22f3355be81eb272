"""A recipe's mathematics, printed as the structs and device functions that the kernels call."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, get_type_hints

from xnorm._core import roles
from xnorm._cuda.symbols import Body, Symbol
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Normalizer, Projection
from xnorm._math.measuring import Term, merge, plus, product
from xnorm._math.recipe import At, Recipe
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


def _function(
    recipe: Recipe, name: str, result: Any, formula: Callable[..., Value], /, **parameters: Any
) -> Definition:
    """The function that computes `formula(m, *parameters)`, given each parameter's type."""
    body = Body(int(recipe.arithmetic[-2:]))

    def symbols(code: str, kind: Any) -> Any:
        if kind is At:
            return {n: Symbol(body, f"T({code}.{n})") for n in (*recipe.arrays, *recipe.scalars)}
        if kind is _Gradients:
            return {name: Symbol(body, f"{code}.{name}") for name in recipe.summed}
        if kind in _STRUCTS:
            return kind(*(symbols(f"{code}.{n}", k) for n, k in _members(kind).items()))
        return Symbol(body, code)

    value = formula(body, *(symbols(*parameter) for parameter in parameters.items()))
    declared = (f"const {'At' if k is At else _type_name(k)}& {n}" for n, k in parameters.items())
    return name, "\n".join(
        (
            f"template <class T{', class At' if At in parameters.values() else ''}>",
            f"DEVICE {_type_name(result)} {name}({', '.join(declared)}) {{",
            *(f"    {line}" for line in body.returning(value)),
            "}",
        )
    )


def _added(m: Body, sums: Totals, terms: Sequence[Term]) -> Totals:
    return Totals(*map(functools.partial(plus, m.fma), sums, terms), *sums[len(terms) :])


def _normalizing(recipe: Recipe) -> Iterator[Definition]:
    """The functions from a slice's values to its `Normalizer`, and to xhat."""
    define, norm, how = functools.partial(_function, recipe), recipe.norm, recipe.measuring

    def with_moment_terms(m: Body, sums: Totals, x: Value, scale: Value, pivot: Value) -> Totals:
        """For an element that counts."""
        return _added(m, sums, how.terms(formulas.deviation(m, norm, x, scale, pivot), 1.0))

    def moments_of(m: Body, sums: Totals, length: Value, scale: Value, pivot: Value) -> Moments:
        count, sum_d, sum_dd = how.of_sums(sums, length)
        return how.moments(m, count, scale, pivot, sum_d, sum_dd)

    def statistic(name: str, m: Body, at: At, of: Moments, found: Slice) -> Value:
        outputs = recipe.statistics(m, at, None if recipe.given else of, found.by)
        return {**outputs, **recipe.of_piece(found.along)}[name]

    trial = {"scale": Value, "pivot": Value}
    yield define("with_moment_terms", Totals, with_moment_terms, sums=Totals, x=Value, **trial)
    yield define("moments_of", Moments, moments_of, sums=Totals, length=Value, **trial)
    yield define("merged", Moments, lambda m, a, b: merge(m, norm, a, b), a=Moments, b=Moments)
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
    if recipe.saved:
        yield define(
            "restored_normalizer", Normalizer, recipe.restored_normalizer, at=At, count=Value
        )
    if recipe.given:
        yield define("given_normalizer", Normalizer, recipe.given_normalizer, at=At)
    elif not recipe.measures:
        yield define("whole_moments", Moments, lambda _, at: recipe.whole_moments(at), at=At)


def _forward(recipe: Recipe) -> Iterator[Definition]:
    define = functools.partial(_function, recipe)
    yield define("total", Value, lambda _, at: recipe.total(at), at=At)
    yield define("output", Value, recipe.output, at=At, xhat=Value)
    if recipe.largest is not None:
        yield define("scale_of", Value, recipe.scale, biggest=Value)
        yield define("scaled", Value, formulas.scaled, v=Value, scale=Value)


def _backward(recipe: Recipe) -> Iterator[Definition]:
    define = functools.partial(_function, recipe)

    def with_projection_terms(m: Body, sums: Totals, at: At, *element: Value) -> Totals:
        return _added(m, sums, recipe.projection_terms(m, at, *element))

    def slice_of(_: Body, at: At, by: Normalizer, length: Value, sums: Totals) -> Slice:
        if not recipe.projects:
            return Slice(by, Projection(None, None))
        return Slice(*recipe.projection(at, by, length, sums[: recipe.projection_sums]))

    def gradients(m: Body, at: At, upstream: Value, xhat: Value, of: Slice, sums: At) -> Value:
        """The element's stored gradients, and the sums with its terms added."""
        along = of.along if recipe.projects else None
        terms = recipe.gradients(m, at, xhat, upstream, along, of.by)
        added = (plus(m.fma, sums[name], terms[name]) for name in recipe.summed)
        return *(product(terms[name]) for name in recipe.stored), *added

    yield define("upstream", Value, recipe.upstream, at=At, xhat=Value)
    element = {"at": At, "xhat": Value, "upstream": Value}
    yield define("with_projection_terms", Totals, with_projection_terms, sums=Totals, **element)
    yield define("slice_of", Slice, slice_of, at=At, by=Normalizer, length=Value, sums=Totals)
    parameters = {"at": At, "upstream": Value, "xhat": Value, "of": Slice, "sums": _Gradients}
    yield define("gradients", _Gradients, gradients, **parameters)


@functools.lru_cache(maxsize=256)
def _definitions(recipe: Recipe) -> tuple[Definition, ...]:
    return (*_normalizing(recipe), *(_backward if recipe.backward else _forward)(recipe))


def printed(recipe: Recipe, caller: str) -> str:
    """The structs, and the functions that `caller` names. They need `real` and `DEVICE`.

    Each is a template over its number type T, and over the struct `at` that it reads names from.
    """
    names = set(re.findall(r"(\w+)[<()]", caller))
    called = (text for name, text in _definitions(recipe) if name in names)
    members = "".join(f"T {name}; " for name in (*recipe.stored, *recipe.summed))
    gradients = f"template <class T> struct Gradients {{ {members}}};"
    return "\n".join((_STRUCT_DEFINITIONS, gradients, *called))
