"""The trace of a fused function's call with `by`.

The function is traced on whole arrays, and must do the same for a group of any length. So if it
looks at a shape, it is traced again with a `Length` in place of each size along the cut axis.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from xnorm._api.fusion.built_ins import record
from xnorm._api.fusion.tracing import FusedTrace, TensorTrace
from xnorm._core.call import Scalars
from xnorm._core.functions import Function
from xnorm._core.interfaces import Arrays
from xnorm._core.request import Options
from xnorm._graph import shapes

HIDDEN = "+"
"""The sign, in a line, of a size that came from a `Length`."""


class Length:
    """A multiple of the cut axis's length, which can only be part of a new shape."""

    def __init__(self, whole: int) -> None:
        self.whole = whole

    def __mul__(self, other: Any) -> "Length":
        return Length(self.whole * other) if type(other) is int else self.refuse()

    def __eq__(self, other: object) -> bool:
        return self.whole == other.whole if isinstance(other, Length) else self.refuse()

    def __repr__(self) -> str:
        return "<a group's length>"

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "with by, each group has its own length, so the cut axis's size can only be part of a "
            "shape: write a mean, or count with xp.sum(xp.ones_like(x), axis=...)"
        )

    __rmul__ = __mul__
    __index__ = __int__ = __float__ = __bool__ = __array__ = __hash__ = __neg__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __pow__ = refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rpow__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = refuse


class _Signed(int):
    def __str__(self) -> str:
        return f"{HIDDEN}{int(self)}"


class GroupedTrace(FusedTrace):
    length: int
    """The length of the cut axis, as the function is shown it."""
    x: tuple[str, int] | None = None
    """In the second trace, x's word and its cut axis."""
    cut_axes: Mapping[str, Mapping[int, bool]] = {}
    """In the second trace, what `programs.cut_axes` found in the first."""
    has_shown_shape = False
    of_built_ins: frozenset[str] = frozenset()
    """The lines that xnorm's own functions recorded. They take any length."""
    _is_in_built_in = False

    def join(self, word: str, axis: int, other: str, other_axis: int) -> None:
        """Record that two axes run together."""
        self.line(f"join[{axis},{other_axis}]", [word, other])

    def line(self, operation: str, words: list[str]) -> str:
        if self.x and not self._lines:
            self._join_arguments(*self.x)
        name = super().line(operation, words)
        if self._is_in_built_in:
            self.of_built_ins |= {name}
        elif operation.startswith("slice["):
            shape = self.inputs[words[0]][0]
            for axis, place in whole_axes(shapes.parsed(operation).literals, len(shape)).items():
                if shape[axis] == self.length:
                    self.join(name, place, words[0], axis)
        elif self.x and operation.startswith(("reshape[", "broadcast[")):
            for axis, size in enumerate(shapes.parsed(operation).literals):
                if size == f"{HIDDEN}{self.length}":
                    self.join(name, axis, *self.x)
        return name

    def shape(self, value: Any) -> tuple[Any, ...]:
        shape = super().shape(value)
        if self._is_in_built_in:
            return shape
        self.has_shown_shape = True
        if self.x is None:
            return shape
        cut: Collection[int] | None = self.cut_axes.get(word := self.word(value))
        if cut is None:
            described = self.described()
            element = {*described[self.x[0]].axes[self.x[1]]}
            cut = [i for i, axis in enumerate(described[word].axes) if element & {*axis}]
        return tuple([Length(size) if i in cut else size for i, size in enumerate(shape)])

    def size(self, given: Any) -> int:
        return _Signed(given.whole) if type(given) is Length else super().size(given)

    def call(self, function: Function, options: Options, arrays: Arrays, scalars: Scalars) -> Any:
        self._is_in_built_in = True
        try:
            found = record(self, function, options, arrays, scalars)
        finally:
            self._is_in_built_in = False
        if type(found) is str:
            raise TypeError(f"by cannot go with {function.name} with {found}: call that afterwards")
        return found

    def _outside(self, value: Any) -> str:
        return value.refuse() if type(value) is Length else super()._outside(value)

    def _join_arguments(self, x: str, cut: int) -> None:
        for word, axes in self.cut_axes.items():
            for axis, is_known in axes.items():
                if is_known and self.inputs[word][0][axis] == self.length:
                    super().line(f"join[{axis},{cut}]", [word, x])


class GroupedTensorTrace(GroupedTrace, TensorTrace):
    pass


def whole_axes(literals: Sequence[str], rank: int) -> dict[int, int]:
    """Return the axes that a slice takes whole, each with its place in the result."""
    items = [*literals] if "..." in literals else [*literals, "..."]
    at = items.index("...")
    items[at : at + 1] = [":"] * (rank - sum(item not in ("None", "...") for item in items))
    found, axis, place = {}, 0, 0
    for item in items:
        if item in (":", "0:", "::1"):
            found[axis] = place
        axis, place = axis + (item != "None"), place + (item == "None" or ":" in item)
    return found
