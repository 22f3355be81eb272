"""Formulas as sums of products, in which two spellings of one norm come out equal.

Whatever is no sum or product is a factor that is never opened: an input, a mean, a root.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from xnorm._graph import shapes
from xnorm._graph.shapes import Description, Label
from xnorm.torch._conversion.symbols import UNKNOWNS, Refusal

Labels: TypeAlias = frozenset[Label]


class Factor(NamedTuple):
    name: str
    labels: Labels
    """The labels along which it varies."""
    arguments: tuple[Hashable, ...]


Product: TypeAlias = frozenset[tuple[Factor, float]]
"""Factors, with their exponents."""


class Formula(frozenset[tuple[Product, float]]):
    """Products, with their coefficients."""

    def __add__(self, other: "Formula") -> "Formula":
        return Formula(_collected([*self, *other]))

    def __neg__(self) -> "Formula":
        return Formula((product, -coefficient) for product, coefficient in self)

    def __sub__(self, other: "Formula") -> "Formula":  # type: ignore[override]
        return self + -other

    def __mul__(self, other: "Formula") -> "Formula":
        if len(self) * len(other) > 256:
            raise OverflowError("the formula is too long for a norm")
        return Formula(_collected((_times(p, q), c * d) for p, c in self for q, d in other))

    def __truediv__(self, other: "Formula") -> "Formula":
        ((product, divisor),) = other if len(other) == 1 else applied("base", other)
        inverse = frozenset((factor, -exponent) for factor, exponent in product)
        return Formula((_times(p, inverse), coefficient / divisor) for p, coefficient in self)

    def __pow__(self, exponent: float) -> "Formula":
        if exponent == 2:
            return self * self
        # The base stays whole, since the root of x² is not x.
        return _factor(Factor("base", _labels(*self), (self,)), exponent)

    def mean(self, labels: Labels) -> "Formula":
        """Average each product apart, and take out the factors that are constant on the way."""
        total = Formula()
        for product, coefficient in self:
            inner = frozenset(pair for pair in product if pair[0].labels & labels)
            averaged = symbol("mean", _labels((inner, 1)) - labels, inner, labels) if inner else ONE
            total += Formula([(product - inner, coefficient)]) * averaged
        return total

    def sum(self, labels: Labels) -> "Formula":
        return self.mean(labels) * constant(math.prod(label.size for label in labels))

    def centered(self, labels: Labels) -> "Formula":
        return self - self.mean(labels)


@functools.lru_cache(256, typed=True)
def constant(number: float) -> Formula:
    """Return a number's formula, in which an integer shows the unknowns that it has as factors."""
    if type(number) is float or number == 0:
        return Formula(_collected([(frozenset(), number)]))
    product, rest = [], Fraction(number)
    for prime, unknown in UNKNOWNS.items():
        while rest.numerator % prime == 0:
            product.append((Factor("unknown", frozenset(), (prime,)), 1))
            rest /= unknown
    return Formula([(_collected(product), float(rest))])


def symbol(name: str, labels: Iterable[Label], *arguments: Hashable) -> Formula:
    return _factor(Factor(name, frozenset(labels), arguments), 1)


def applied(function: str, *arguments: Formula) -> Formula:
    return symbol(function, _labels(*[term for one in arguments for term in one]), *arguments)


def _factor(factor: Factor, exponent: float) -> Formula:
    return Formula([(frozenset([(factor, exponent)]), 1)])


def _times(p: Product, q: Product) -> Product:
    return _collected([*p, *q])


def _labels(*terms: tuple[Product, float]) -> Labels:
    return frozenset(label for product, _ in terms for f, _ in product for label in f.labels)


def _collected(pairs: Iterable[tuple[Any, float]]) -> frozenset[tuple[Any, float]]:
    totals: dict[Any, float] = defaultdict(int)
    for key, number in pairs:
        totals[key] += number
    return frozenset(pair for pair in totals.items() if pair[1])


ONE = constant(1)


def _power(base: Formula, exponent: Formula) -> Formula:
    if any(product for product, _ in exponent):
        return applied("pow", base, exponent)
    return base ** sum(coefficient for _, coefficient in exponent)


def _variance(labels: Labels, x: Formula, correction: Formula) -> Formula:
    if correction:
        raise Refusal("its forward takes an unbiased variance")
    return (x.centered(labels) ** 2).mean(labels)


_ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": _power,
    **dict.fromkeys([*shapes.VIEWS, "astype", "like"], lambda a, *_: a),
    "reciprocal": lambda a: ONE / a,
    "square": lambda a: a**2,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
    "silu": lambda a, beta: a * applied("sigmoid", a * beta),
    "clip": lambda a, low, _: applied("clamp_min", a, low),
}
_REDUCTIONS: dict[str, Callable[..., Formula]] = {
    "mean": lambda labels, a: a.mean(labels),
    "sum": lambda labels, a: a.sum(labels),
    "norm": lambda labels, a: (a**2).sum(labels) ** 0.5,
    "var": _variance,
}


def formulas(
    lines: Iterable[str], inputs: Mapping[str, Formula], described: Mapping[str, Description]
) -> dict[str, Formula]:
    """Return the formula of each value of a trace. Only reductions need to be `described`."""
    found = dict(inputs)
    for i, (operation, _, words) in enumerate(map(shapes.parsed, lines)):
        arguments = [found[word] if word in found else constant(float(word)) for word in words]
        if operation in _REDUCTIONS:
            dropped = frozenset(described[words[0]].labels) - {*described[f"t{i}"].labels}
            found[f"t{i}"] = _REDUCTIONS[operation](dropped, *arguments)
        else:
            function = _ELEMENTWISE.get(operation, functools.partial(applied, operation))
            found[f"t{i}"] = function(*arguments)
    return found
