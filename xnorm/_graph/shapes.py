"""The shape, dtype and axes of each value in the lines of an `ArrayTrace`.

Views and broadcasts dissolve into *labels*. Each axis of each value, arguments included, is a tuple
of labels, outermost first, and two axes run together just where they have a label in common. With
x of shape (8, 64) and w of shape (64,), `(x * w).reshape(8, 4, 16).sum(-1)` has these axes:

    x: (a), (b, c)     w: (b, c)     the sum: (a), (b)

A view so has the labels of its argument, and a reduction runs over those that it drops. Only
the reshape of an empty array has new labels, since it has no element to follow.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

from xnorm._graph.operations import OPERATIONS

REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "norm")
VIEWS = ("index", "squeeze", "permute", "reshape", "broadcast", "contiguous")
"""The operations that leave each element as it is, and where it is among the labels."""


class Label(NamedTuple):
    """An index that runs along an axis, or along a part of one. Its size is never 1."""

    number: int
    size: int


Axis: TypeAlias = tuple[Label, ...]
Shape: TypeAlias = tuple[int, ...]
Input: TypeAlias = tuple[str, tuple[Shape, Any]]
"""A parameter's name, shape and dtype. A Python number's dtype is `bool`, `int` or `float`."""


class Description(NamedTuple):
    dtype: Any
    shape: Shape
    axes: tuple[Axis, ...]
    labels: Axis
    """The labels of all its axes, in order. None occurs twice."""


class Line(NamedTuple):
    """A line such as `mean[1,2] t0`, whose literals are the texts between the brackets."""

    operation: str
    literals: tuple[str, ...]
    words: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def parsed(line: str) -> Line:
    head, *words = line.split()
    operation, _, literals = head.removesuffix("]").partition("[")
    return Line(operation, tuple(literals.split(",")) if literals else (), tuple(words))


def index_of(literals: Iterable[str]) -> tuple[Any, ...]:
    """Return the Python index that the literals of `index` or `slice` spell."""

    def item(text: str) -> Any:
        if ":" in text:
            return slice(*[int(bound) if bound else None for bound in text.split(":")])
        return None if text == "None" else ... if text == "..." else int(text)

    return tuple(map(item, literals))


@functools.lru_cache(maxsize=1024)
def describe(
    lines: tuple[str, ...], inputs: tuple[Input, ...], dialect: Any
) -> dict[str, Description]:
    """Describe each input, and the result of each line. Callers share the dict, and only read it.

    Shapes that the library would refuse are a ValueError or an IndexError. Those that it would take
    and labels cannot express, as in `x + x.T`, are a TypeError.
    """
    placed = _placed(lines, tuple([(name, shape) for name, (shape, _) in inputs]))
    # Any word that is not here is a constant of xnorm's own, which must decide no dtype.
    operands = {name: (dtype, len(shape)) for name, (shape, dtype) in inputs}
    for i, line in enumerate(lines):
        given = tuple([operands.get(word, (bool, 0)) for word in parsed(line).words])
        operands[f"t{i}"] = _dtype(line, given, dialect), len(placed[f"t{i}"][0])
    return {name: Description(operands[name][0], *rest) for name, rest in placed.items()}


@functools.lru_cache(maxsize=256)
def _placed(
    lines: tuple[str, ...], shapes: tuple[tuple[str, Shape], ...]
) -> dict[str, tuple[Shape, tuple[Axis, ...], Axis]]:
    """Return the part of each description that no dtype decides."""
    labels, found = _Labels(), {}
    axes = {name: labels.new_axes(shape) for name, shape in shapes}
    for i, line in enumerate(map(parsed, lines)):
        axes[f"t{i}"] = labels.of_result(line, [axes.get(word, []) for word in line.words])
    reductions = [
        (f"t{i}", parsed(line).words[0])
        for i, line in enumerate(lines)
        if parsed(line).operation in REDUCTIONS
    ]
    for (a, of_a), (b, of_b) in itertools.combinations(reductions, 2):
        labels.unite_slices(
            (axes[a], axes.get(of_a, [])), (axes[b], axes.get(of_b, [])), axes.values()
        )
    for name, own in axes.items():
        final = tuple(map(labels.current, own))
        if len(set(flat := sum(final, ()))) < len(flat):
            raise TypeError(
                "xnorm cannot follow one axis of an array along two axes of a result, as in "
                "x + x.T: pass each view as an argument of its own"
            )
        found[name] = _shape(own), final, flat
    return found


@functools.lru_cache(maxsize=4096)
def _dtype(text: str, operands: tuple[tuple[Any, int], ...], dialect: Any) -> Any:
    line = parsed(text)
    if line.operation in (*VIEWS, "slice", "detach", "join"):
        return operands[0][0]
    if line.operation in ("astype", "call"):
        return dialect.dtype(line.literals[2 if line.operation == "call" else 0])
    if line.operation != "like":
        return dialect.result_dtype(line.operation, operands)
    (given, _), (wanted, _) = operands
    if category(given) > category(wanted):
        raise TypeError(f"a result of {given} does not fit an array of {wanted}: cast the array")
    return dialect.result_dtype(line.literals[0], operands[1:]) if line.literals else wanted


def category(dtype: Any) -> int:
    """Return 0 for a library's or Python's booleans, 1 for its integers, and 2 for its floats."""
    name = getattr(dtype, "name", None) or str(dtype)
    return 2 if "float" in name else int("bool" not in name)


def _shape(axes: Iterable[Axis]) -> Shape:
    return tuple([math.prod([label.size for label in axis]) for axis in axes])


class _Labels:
    """The labels of one trace. A later line may show that one equals another, or has two parts."""

    def __init__(self) -> None:
        self._count = 0
        self._replaced: dict[Label, Axis] = {}

    def new_axes(self, shape: Iterable[int]) -> list[Axis]:
        axes: list[Axis] = []
        for size in shape:
            axes.append(() if size == 1 else (Label(self._count, size),))
            self._count += 1
        return axes

    def current(self, axis: Axis) -> Axis:
        """Return an axis in labels that have not been replaced."""
        while not self._replaced.keys().isdisjoint(axis):
            axis = tuple([part for label in axis for part in self._replaced.get(label, (label,))])
        return axis

    def of_result(self, line: Line, operands: list[list[Axis]]) -> list[Axis]:
        (operation, literals, _), x = line, operands[0]
        if operation in OPERATIONS:
            reads = OPERATIONS[operation].reads or ("value",) * len(operands)
            values = [one for one, read in zip(operands, reads, strict=True) if read == "value"]
            return functools.reduce(self._broadcast, values, [])
        if operation in ("astype", "contiguous", "detach"):
            return x
        if operation == "call":
            whole = functools.reduce(self._broadcast, operands)
            return [() if str(i) in literals[3:] else axis for i, axis in enumerate(whole)]
        if operation == "join":
            self._join(x[int(literals[0])], operands[1][int(literals[1])])
            return x
        if operation == "like":
            return self._broadcast_to(x, operands[1])
        if operation in ("index", "slice"):
            return self._indexed(x, index_of(literals), is_new=operation == "slice")
        numbers = [int(text) for text in literals]
        if operation == "reshape":
            return self._reshaped(x, numbers)
        if operation == "broadcast":
            return self._broadcast_to(x, self.new_axes(numbers))
        chosen = normalize_axis_tuple(numbers, len(x), operation)
        if operation in REDUCTIONS:
            return [() if i in chosen else axis for i, axis in enumerate(x)]
        if operation == "permute" and len(chosen) == len(x):
            return [x[i] for i in chosen]
        if operation == "squeeze" and not any(x[i] for i in chosen):
            return [axis for i, axis in enumerate(x) if i not in chosen]
        raise ValueError(f"cannot {operation} the axes {tuple(numbers)} of shape {_shape(x)}")

    def unite_slices(
        self,
        first: tuple[list[Axis], list[Axis]],
        second: tuple[list[Axis], list[Axis]],
        values: Iterable[list[Axis]],
    ) -> None:
        """Let two reductions, each a result and its argument, run together if they can.

        Arrays that never meet, as in `std(a) / std(b)`, have no labels in common but those kept.
        """
        (kept, a), (also_kept, b) = (
            [self.current(sum(v, ())) for v in one] for one in (first, second)
        )
        if kept != also_kept or [label.size for label in a] != [label.size for label in b]:
            return
        pairs = [(p, q) for p, q in zip(a, b, strict=True) if p != q]
        own, other = ({pair[side] for pair in pairs} for side in (0, 1))
        if not pairs or (own | other) & {*kept} or own & other:
            return
        labelled = ({*self.current(sum(v, ()))} for v in values)
        if not any(own & labels and other & labels for labels in labelled):
            self._replaced |= {q: (p,) for p, q in pairs}

    def _broadcast(self, a: list[Axis], b: list[Axis]) -> list[Axis]:
        rank = max(len(a), len(b))
        pairs = list(zip([()] * (rank - len(a)) + a, [()] * (rank - len(b)) + b, strict=True))
        for p, q in pairs:
            if p and q and p != q:
                if len(set(_shape((p, q)))) > 1:
                    raise ValueError(f"the shapes {_shape(a)} and {_shape(b)} do not broadcast")
                self._join(p, q)
        return [p or q for p, q in pairs]

    def _broadcast_to(self, x: list[Axis], target: list[Axis]) -> list[Axis]:
        if _shape(self._broadcast(x, target)) != _shape(target):
            raise ValueError(f"the shape {_shape(x)} does not broadcast to {_shape(target)}")
        return target

    def _reshaped(self, x: list[Axis], sizes: Sequence[int]) -> list[Axis]:
        total, known = math.prod(_shape(x)), math.prod([size for size in sizes if size != -1])
        rest = total // known if known and sizes.count(-1) == 1 else -1
        shape = [rest if size == -1 else size for size in sizes]
        if math.prod(shape) != total or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape an array of shape {_shape(x)} to {tuple(sizes)}")
        axes = self.new_axes(shape)
        if total:
            self._join(sum(x, ()), sum(axes, ()))
        return axes

    def _indexed(self, x: list[Axis], index: tuple[Any, ...], is_new: bool) -> list[Axis]:
        index = index if ... in index else (*index, ...)
        at, spare = index.index(...), len(x) - (len(index) - 1 - index.count(None))
        if spare < 0 or index.count(...) > 1:
            raise IndexError(f"too many indices for an array of shape {_shape(x)}")
        axes, rest = list[Axis](), iter(x)
        for item in (*index[:at], *[slice(None)] * spare, *index[at + 1 :]):
            axis = () if item is None else next(rest)
            if item is None or not is_new:
                axes.append(axis)
            elif isinstance(picked := range(*_shape([axis]))[item], range):
                axes += self.new_axes([len(picked)])
        return axes

    def _join(self, a: Axis, b: Axis) -> None:
        """Make two runs of equal length the same, by cutting their labels from the outermost."""
        while (a := self.current(a)) != (b := self.current(b)):
            small, large = sorted((a[0], b[0]), key=lambda label: label[::-1])
            if small == large:
                a, b = a[1:], b[1:]
            elif small.size == large.size:
                self._replaced[large] = (small,)
            elif large.size % small.size == 0:
                self._replaced[large] = (small, *self.new_axes([large.size // small.size])[0])
            else:
                raise TypeError(
                    f"xnorm cannot cut one axis into both {small.size} and {large.size} parts: a "
                    "reshape may only split or join axes"
                )
