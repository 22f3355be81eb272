"""How large a fused function's integers can get. Kernels hold them in floats, which never wrap."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import array_api_compat as compat
import numpy as np

from xnorm._api.fusion.errors import refusal
from xnorm._graph.operations import OPERATIONS
from xnorm._graph.shapes import VIEWS, Description, Line, category

Range: TypeAlias = tuple[Any, Any]

EXACT = {"float32": 2**24, "float64": 2**53}
"""Each arithmetic dtype holds the whole numbers up to here."""
_SAME = (*VIEWS, "slice", "detach", "like", "max", "min", "floor", "ceil", "trunc", "round")


class Integers(NamedTuple):
    """The part of a trace that computes or compares integers."""

    lines: Mapping[str, Line]
    described: Mapping[str, Description]
    limits: Mapping[str, Range]
    """The least and the greatest value that each integer's dtype holds."""

    def arithmetic(self, arrays: Mapping[str, Any], numbers: Mapping[str, Any]) -> str:
        """Return the narrowest dtype that computes them exactly, or refuse the call.

        The arrays' values are read only if their dtypes leave a doubt.
        """
        known = {name: (number, number) for name, number in numbers.items()}
        try:
            largest = self._largest(known)
        except TypeError:
            read = {word for line in self.lines.values() for word in line.words}
            found = {n: _extremes(a) for n, a in arrays.items() if n in read and n in self.limits}
            largest = self._largest(known | {name: one for name, one in found.items() if one})
        return "float32" if largest <= EXACT["float32"] else "float64"

    def _largest(self, known: dict[str, Range]) -> Any:
        ranges, largest, of_floats = {**self.limits, **known}, 0, set[str]()
        for word, (operation, _, words) in self.lines.items():
            given = [ranges.get(one) or _of_constant(one) for one in words]
            if operation in OPERATIONS and OPERATIONS[operation].gives_condition:
                # Rounding keeps the order, if one side is small enough to be left as it is.
                size = min([_magnitude(one) for one in given if one]) + 1
                size = size if all(given) else min(size, EXACT["float64"])  # against floats
            elif (operation == "astype" and not given[0]) or (
                operation in _SAME and operation != "like" and words[0] in of_floats
            ):
                of_floats.add(word)  # A float holds what it was cut from.
                continue
            else:
                (low, high), found = self.limits[word], self._range(word, operation, given)
                fits = found is not None and low <= found[0] and found[1] <= high
                ranges[word], size = found, _magnitude(found) if fits else math.inf
            if size > EXACT["float64"]:
                raise refusal(
                    word,
                    f"{operation} of these integers could wrap around or be rounded, since a "
                    "kernel computes in floats: cast them to a float dtype first",
                )
            largest = max(largest, size)
        return largest

    def _range(self, word: str, operation: str, given: list[Any]) -> Any:
        a, b = given[0], given[-1]
        if operation in ("astype", *_SAME):
            return a
        if operation == "where":
            return min(given[1][0], b[0]), max(given[1][1], b[1])
        if operation == "clip":
            return tuple(min(max(*ends), high) for *ends, high in zip(*given, strict=True))
        if operation in ("maximum", "minimum"):
            return tuple(map(max if operation == "maximum" else min, a, b))
        if operation == "sum":
            own, first = self.described[word], self.described[self.lines[word].words[0]]
            count = math.prod([label.size for label in {*first.labels} - {*own.labels}])
            return min(a[0], 0) * count, max(a[1], 0) * count
        if operation == "multiply":
            return min(products := [p * q for p in a for q in b]), max(products)
        if operation in ("floor_divide", "remainder") and b[0] > 0:
            # Both need the dividend as it is.
            return min(a[0], 0), max(a[1], 0, b[1] * (operation == "remainder"))
        return {
            "add": (a[0] + b[0], a[1] + b[1]),
            "subtract": (a[0] - b[1], a[1] - b[0]),
            "negative": (-a[1], -a[0]),
            "abs": (0, _magnitude(a)),
            "square": (0, _magnitude(a) ** 2),
            "sign": (max(a[0], -1) if a[0] < 0 else 0, 1),
        }.get(operation)


def integers_of(
    lines: Mapping[str, Line], described: Mapping[str, Description], dtypes: Mapping[str, str]
) -> Integers | None:
    """Return the integer part of these lines, or None if they have none."""
    limits: dict[str, Range] = {name: (0, 1) for name, one in dtypes.items() if one == "bool"}
    whole = {name for name, one in dtypes.items() if category(one) == 1}
    limits |= {name: (np.iinfo(dtypes[name]).min, np.iinfo(dtypes[name]).max) for name in whole}

    def compares(line: Line) -> bool:
        found = OPERATIONS.get(line.operation)
        is_order = found and found.gives_condition and not found.conditions and len(line.words) > 1
        return bool(is_order) and not whole.isdisjoint(line.words)

    own = {word: line for word, line in lines.items() if word in whole or compares(line)}
    return Integers(own, described, limits) if own else None


def _of_constant(word: str) -> Range | None:
    is_constant = not word[0].isalpha() or word == "inf"
    return (float(word), float(word)) if is_constant else None


def _magnitude(found: Any) -> Any:
    return max(-found[0], found[1])


def _extremes(array: Any) -> Range | None:
    """Return an array's least and greatest value, unless it is lazy or traced."""
    if compat.is_dask_array(array):
        return None
    if 0 in array.shape:
        return 0, 0
    xp = compat.array_namespace(array)
    try:
        return int(xp.min(array)), int(xp.max(array))
    except (TypeError, RuntimeError):
        return None
