"""Formulas as sums of products, in which two spellings of one norm come out equal.

Whatever is no sum or product is a factor that is never opened: an input, a mean, a root.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

_Key = TypeVar("_Key")

Axes: TypeAlias = frozenset[int | str]


class Factor(NamedTuple):
    name: str
    axes: Axes
    """Those of x along which it varies."""
    arguments: tuple[Hashable, ...]


Product: TypeAlias = frozenset[tuple[Factor, float]]
"""Factors, with their exponents."""

Formula: TypeAlias = frozenset[tuple[Product, float]]
"""Products, with their coefficients."""


def constant(number: float) -> Formula:
    return _collected([(frozenset(), number)])


def symbol(name: str, axes: Iterable[int | str] = (), *arguments: Hashable) -> Formula:
    return frozenset([(frozenset([(Factor(name, frozenset(axes), arguments), 1)]), 1)])


def applied(function: str, a: Formula, *others: Formula) -> Formula:
    axes = [axis for one in (a, *others) for product, _ in one for axis in _axes(product)]
    return symbol(function, axes, a, *others)


def add(a: Formula, b: Formula) -> Formula:
    return _collected([*a, *b])


def subtract(a: Formula, b: Formula) -> Formula:
    return _collected([*a, *((product, -coefficient) for product, coefficient in b)])


@lru_cache(256)
def multiply(a: Formula, b: Formula) -> Formula:
    if len(a) * len(b) > 256:
        raise OverflowError("the formula is too long for a norm")
    return _collected((_collected([*p, *q]), c * d) for p, c in a for q, d in b)


def divide(a: Formula, b: Formula) -> Formula:
    ((product, divisor),) = b if len(b) == 1 else applied("base", b)
    quotient = frozenset((p, coefficient / divisor) for p, coefficient in a)
    return multiply(quotient, frozenset([(frozenset((f, -e) for f, e in product), 1)]))


def power(a: Formula, exponent: float) -> Formula:
    if exponent == 2:
        return multiply(a, a)
    # The base stays whole, since the root of x² is not x.
    (((factor, _),), _), *_ = applied("base", a)
    return frozenset([(frozenset([(factor, exponent)]), 1)])


@lru_cache(256)
def mean(a: Formula, axes: Axes) -> Formula:
    """Of each product apart, and with the factors taken out that are constant along these axes."""
    total: Formula = frozenset()
    for product, coefficient in a:
        inner = frozenset(pair for pair in product if pair[0].axes & axes)
        averaged = symbol("mean", _axes(inner) - axes, inner, axes) if inner else constant(1)
        total = add(total, multiply(frozenset([(product - inner, coefficient)]), averaged))
    return total


def _axes(product: Product) -> Axes:
    return frozenset(axis for factor, _ in product for axis in factor.axes)


def _collected(pairs: Iterable[tuple[_Key, float]]) -> frozenset[tuple[_Key, float]]:
    totals: dict[_Key, float] = defaultdict(int)
    for key, number in pairs:
        totals[key] += number
    return frozenset(pair for pair in totals.items() if pair[1])
