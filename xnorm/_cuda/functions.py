"""A recipe's mathematics, printed as the structs and device functions that the kernels call."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, get_type_hints

from xnorm._core import roles
from xnorm._cuda.symbols import Body, Symbol
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Normalizer, Projection
from xnorm._math.recipe import At, Recipe, product
from xnorm._math.values import Value

Definition: TypeAlias = tuple[str, str]
"""A function's name and text."""


class Projected(NamedTuple):
    """The sums of g, g * xhat and xhat."""

    sum_g: Value
    sum_gx: Value
    sum_xhat: Value


class Slice(NamedTuple):
    """All that y or dx needs to know of a slice."""

    by: Normalizer
    along: Projection


class _Gradients:
    """Stands for the struct with a member for each of a recipe's `stored` and `summed`."""


_STRUCTS = (Moments, Normalizer, Projection, Projected, Slice)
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


def _normalizing(recipe: Recipe) -> Iterator[Definition]:
    """The functions from a slice's values to its `Normalizer`, and to xhat."""
    define, norm = functools.partial(_function, recipe), recipe.norm
    yield define(
        "deviation",
        Value,
        lambda m, *values: formulas.deviation(m, norm, *values),
        x=Value,
        scale=Value,
        pivot=Value,
    )
    yield define(
        "moments_of",
        Moments,
        recipe.measuring.moments,
        **dict.fromkeys(("count", "scale", "pivot", "sum_d", "sum_dd"), Value),
    )
    yield define("scale_for", Value, formulas.scale_for, mean_square=Value)
    yield define("pivot_is_far", bool, lambda _, of: formulas.pivot_is_far(of), of=Moments)
    yield define("recentered", Moments, formulas.recentered, of=Moments)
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


def _forward(recipe: Recipe) -> Iterator[Definition]:
    define = functools.partial(_function, recipe)

    def statistic(name: str, m: Body, at: At, of: Moments, by: Normalizer) -> Value:
        return recipe.statistics(m, at, None if recipe.given else of, by)[name]

    for name in roles.by_slice(roles.outputs(sorted(recipe.arrays))):
        formula = functools.partial(statistic, name)
        yield define(name, Value, formula, at=At, of=Moments, by=Normalizer)
    yield define("total", Value, lambda _, at: recipe.total(at), at=At)
    yield define("output", Value, recipe.output, at=At, xhat=Value)
    if recipe.largest is not None:
        yield define("scale_of", Value, recipe.scale, biggest=Value)
        yield define("scaled", Value, formulas.scaled, v=Value, scale=Value)


def _backward(recipe: Recipe) -> Iterator[Definition]:
    define = functools.partial(_function, recipe)

    def slice_of(_: Body, by: Normalizer, count: Value, sums: Projected) -> Slice:
        along = recipe.measuring.projection(by, count, sums.sum_g, sums.sum_gx)
        if recipe.corrects_mean:
            by, along = formulas.corrected(by, along, sums.sum_xhat)
        return Slice(by, along)

    def gradients(m: Body, at: At, upstream: Value, xhat: Value, of: Slice, sums: At) -> Value:
        """The element's stored gradients, and the sums with its terms added."""
        along = of.along if recipe.projects else None
        terms = recipe.gradients(m, at, xhat, upstream, along, of.by)

        def added(name: str) -> Value:
            term = terms[name]
            return sums[name] + term[0] if len(term) == 1 else m.fma(*term, sums[name])

        return (*(product(terms[name]) for name in recipe.stored), *map(added, recipe.summed))

    yield define("upstream", Value, recipe.upstream, at=At, xhat=Value)
    yield define("weighted", Value, recipe.xhat_gradient, at=At, upstream=Value)
    yield define("slice_of", Slice, slice_of, by=Normalizer, count=Value, sums=Projected)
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
