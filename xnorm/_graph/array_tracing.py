"""The trace of a function of whole arrays. It only records, and `shapes.py` reads the record.

Beside a step's elementwise lines it has these, where `a` and `b` are values:

    sum[AXES] a         also mean, max, min, and norm for the 2-norm. The axes stay, with size 1.
    var[AXES] a b       also std. b is the correction.
    squeeze[AXES] a     also permute[AXES], reshape[SIZES], broadcast[SIZES] and contiguous
    index[:,None] a     a view by `None`, `:` and `...` alone
    slice[0,2:8:2] a    a part of an argument, which counts as a new array
    astype[float32] a
    detach a            a, with no gradient
    call[0,out,float32,AXES] a b ...    an output of one of xnorm's functions, without those axes
    join[0,1] a b       no value: a's axis 0 and b's axis 1 run together, and are as long
    like[] a b          a in the dtype and shape of b, as an operation in place leaves it
    like[NAME] a b      a in the dtype that PyTorch's operator of this name gives for b
"""

import operator
from typing import Any

from xnorm._graph import shapes
from xnorm._graph.array_spellings import ArrayDialect
from xnorm._graph.expressions import OUTSIDE
from xnorm._graph.shapes import Description, Shape
from xnorm._graph.spellings import NO_MAX, NO_MIN
from xnorm._graph.tracing import StandIn, Trace


class ArrayTrace(Trace):
    """The lines of a function of one library's arrays, whose numbers and arrays are parameters."""

    dialect: ArrayDialect

    def __init__(self, dialect: ArrayDialect) -> None:
        self._lines, self.parameters, self.dialect = {}, [], dialect
        self.inputs: dict[str, tuple[Shape, Any]] = {}
        """Each parameter's shape and dtype."""
        self.numbers: dict[str, float] = {}
        self.outside: dict[str, Any] = {}
        """The arrays that the function has used, and was not passed."""

    def argument(self, name: str, shape: Shape, dtype: Any) -> StandIn:
        """Return the stand-in for an array that the function is passed."""
        self.parameters.append(name)
        self.inputs[name], found = (shape, dtype), StandIn(self, name)
        found.holds = "array"
        return found

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(self._lines)

    def described(self) -> dict[str, Description]:
        """Describe every value so far. Only the first call with these lines and inputs is slow."""
        return shapes.describe(tuple(self._lines), tuple(self.inputs.items()), self.dialect)

    def shape(self, value: Any) -> tuple[Any, ...]:
        given = self.inputs.get(word := self.word(value))
        return given[0] if given else self.described()[word].shape

    def dtype(self, value: Any) -> Any:
        given = self.inputs.get(word := self.word(value))
        return given[1] if given else self.described()[word].dtype

    def size(self, given: Any) -> int:
        """Return a size that the function gave as a plain integer."""
        return operator.index(given)

    def example(self) -> Any:
        """Return a real array of the call's library and device."""
        self.refuse("device")

    def is_condition(self, value: Any) -> bool:
        return shapes.category(self.dtype(value)) == 0

    def _outside(self, value: Any) -> str:
        kind = type(value)
        if kind is float or kind is int or kind is bool:
            if value is NO_MIN or value is NO_MAX:
                return repr(value)
            name = f"number{len(self.parameters)}"
            self.inputs[name], self.numbers[name] = ((), kind), value
        elif not hasattr(value := self.dialect.operand(value), "shape"):
            return self._outside(value)
        else:
            for name, known in self.outside.items():
                if known is value:
                    return name
            name = f"{OUTSIDE}{len(self.parameters)}"
            self.inputs[name] = tuple(value.shape), self.dialect.dtype_of(value)
            self._added(name, value)
        self.parameters.append(name)
        return name

    def _added(self, name: str, array: Any) -> None:
        self.outside[name] = array
