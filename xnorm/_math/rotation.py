"""The rotary embedding: y = v * cos + turned(v) * sin.

A backend gives `at["turn"]`, the function that takes each pair (a, b) of a value to (-b, a). It
reads the tables so that each element has its own entry. Beyond the rotated width, `turn` gives
-0.0 and the entries are `PASSING`, which leaves v as it is.
"""

from collections.abc import Mapping
from typing import NamedTuple

from xnorm._math.values import Math, Value

PASSING = (1.0, 0.0)
"""cos and sin."""


class Rotation(NamedTuple):
    interleaved: bool
    """Whether a pair is (2i, 2i + 1), and not (i, i + width / 2)."""
    width: int
    """How many of a row's first elements are rotated. 0 is all."""
    tables: tuple[str, str]
    """The names of cos and sin."""
    by_pair: tuple[str, ...] = ()
    """The tables that have an entry for each pair, and not for each rotated element."""


def turned(m: Math, at: Mapping[str, Value], v: Value) -> Value:
    """A masked element gives its partner nothing."""
    return at["turn"](m.where(at["where"] != 0.0, v, 0.0) if "where" in at else v)


def rotated(m: Math, at: Mapping[str, Value], v: Value, cos: Value, sin: Value, _: Value) -> Value:
    return m.fma(v, cos, turned(m, at, v) * sin)


def rotated_back(m: Math, at: Mapping[str, Value], g: Value, cos: Value, sin: Value) -> Value:
    """The gradient of v, from that of y."""
    return m.fma(g, cos, -turned(m, at, g * sin))
