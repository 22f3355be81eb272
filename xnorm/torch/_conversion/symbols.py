"""The trace of a module's `forward`, in which the batch size, the lengths and eps are unknown.

An unknown number is traced as a large prime, so shapes stay plain integers, and a product shows
which unknowns it has. The module's code sees only a `Symbol`, which refuses to be looked into.
"""

import math
from contextlib import suppress
from typing import Any, NoReturn

from xnorm._graph.array_tracing import ArrayTrace
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.shapes import VIEWS, Description, describe

_PRIMES = [10**9 + offset for offset in (7, 9, 21, 33, 87, 93, 97, 103)]
*LENGTHS, EPS = _PRIMES[1:]
WIDTH = _PRIMES[0] * math.lcm(*range(1, 65), 2**16)
"""The unknown number of features or channels, which any usual number of groups divides."""
UNKNOWNS = dict(zip(_PRIMES, (WIDTH, *LENGTHS, EPS), strict=True))
"""Each unknown number, by the prime that marks it."""

OF_NORMS = {
    *VIEWS,
    *"""astype like add subtract multiply divide negative reciprocal square sqrt rsqrt pow clip sum
    mean var norm sigmoid silu gelu gelu_tanh""".split(),  # noqa: SIM905
}
_MISFITS = (IndexError, TypeError, ValueError)
REASONS = {
    **dict.fromkeys(["branching", "reading"], "compares or reads the values of a tensor"),
    **dict.fromkeys(["indexing", "slice"], "picks elements of a tensor"),
    "writing": "writes to its input, its state or a view",
    "running statistics": "keeps running statistics",
}


class Refusal(Exception):
    """The reason why a module is left alone."""


class Unfit(Refusal):
    """A reason that an input of another shape may not have."""


class Symbol:
    """A size that each call decides, or an eps that may change."""

    def __init__(self, trace: "SymbolicTrace", value: int) -> None:
        self._trace, self._value = trace, value

    def __mul__(self, other: Any) -> Any:
        if type(other := _plain(other)) is float:
            self._refuse()
        return Symbol(self._trace, self._value * other) if type(other) is int else NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Symbol":
        if self._value != WIDTH or type(divisor) is not int or WIDTH % divisor:
            self._refuse()
        self._trace.divisors.add(divisor)
        return Symbol(self._trace, WIDTH // divisor)

    def __eq__(self, other: object) -> bool:
        return bool(self._value == _plain(other)) or self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        if all(self._value % length for length in LENGTHS):
            raise Unfit("its forward depends on a width that no attribute gives")
        raise Refusal("its forward depends on the batch size or on a length")

    def __repr__(self) -> str:
        raise Unfit("its forward reports its input's shape")

    __bool__ = __index__ = __float__ = __hash__ = __mod__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __truediv__ = _refuse


class Count:
    """The stand-in for a buffer that counts batches. It can grow, and give a cumulative average."""

    added = 0

    def add_(self, batches: int) -> None:
        if type(batches) is not int:
            raise TypeError("a count grows by an int")
        self.added += batches

    def __rtruediv__(self, one: float) -> "Share":
        return Share(self, self.added) if one == 1 else NotImplemented

    def _refuse(self, *_: object) -> bool:
        raise Refusal(f"its forward {REASONS['reading']}")

    __bool__ = __eq__ = __repr__ = _refuse  # type: ignore[assignment]
    __hash__ = object.__hash__


class Share:
    """The momentum 1 / (count + added)."""

    def __init__(self, count: Count, added: int) -> None:
        self.count, self.added = count, added

    __bool__ = __eq__ = __repr__ = Count._refuse  # type: ignore[assignment]


def _plain(value: Any) -> Any:
    return value._value if type(value) is Symbol else value


def is_unknown(size: int) -> bool:
    return size != 0 and not all(size % prime for prime in UNKNOWNS)


class SymbolicTrace(ArrayTrace):
    """A trace that takes only a norm's operations, and casts only to the dtypes that it is told."""

    def __init__(self, dialect: Any, dtypes: set[Any]) -> None:
        super().__init__(dialect)
        self._dtypes = dtypes
        self.divisors: set[int] = set()
        """The numbers by which the unknown width was divided, as if with no remainder."""

    def line(self, operation: str, words: list[str]) -> str:
        name, _, literal = operation.removesuffix("]").partition("[")
        if name not in OF_NORMS:
            compares = name in OPERATIONS and OPERATIONS[name].gives_condition
            self.refuse("reading" if compares else name)
        if name == "astype" and (dtype := self.dialect.dtype(literal)) not in self._dtypes:
            raise Refusal(f"its forward converts to {dtype}")
        if name == "clip" and words[2] != "inf":
            raise Refusal("its forward clamps values")
        return super().line(operation, words)

    def refuse(self, action: str) -> NoReturn:
        other = f"uses {action}, which no norm of xnorm's needs"
        raise Refusal(f"its forward {REASONS.get(action, other)}")

    def shown(self, name: str) -> str:
        self.refuse("reading")

    def described(self) -> dict[str, Description]:
        try:
            return super().described()
        except _MISFITS:
            raise Unfit("its forward uses its input's axes as no norm of xnorm's does") from None

    def progress(self) -> int:
        """Count the lines before the first whose shapes do not fit."""
        lines, inputs = self.lines, tuple(self.inputs.items())
        for count in range(len(lines), 0, -1):
            with suppress(*_MISFITS):
                describe(lines[:count], inputs, self.dialect)
                return count
        return 0

    def shape(self, value: Any) -> tuple[Any, ...]:
        return tuple([Symbol(self, n) if is_unknown(n) else n for n in super().shape(value)])

    def size(self, given: Any) -> int:
        return super().size(_plain(given))

    def number(self, value: Any) -> float | None:
        return super().number(_plain(value))

    def _outside(self, value: Any) -> str:
        return super()._outside(_plain(value))
