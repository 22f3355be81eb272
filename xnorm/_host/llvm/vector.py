"""Typed LLVM values, scalar or vector, with Python's operators."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from xnorm._host.llvm.code import Code

VectorLike: TypeAlias = "Vector | float"

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
FLOAT_KINDS = ("half", "float", "double")


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def literal(kind: str, number: float) -> str:
    if kind not in FLOAT_KINDS:
        return str(int(number))
    # LLVM spells every float as the bits of a double, which must be exact in the narrower type.
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if kind == "float" else number
    return "0x" + struct.pack(">d", exact).hex()


def _binary(
    on_ints: str, on_floats: str = "", *, swap: bool = False
) -> Callable[[Vector, VectorLike], Vector]:
    def method(self: Vector, other: VectorLike) -> Vector:
        a, b = matched(other, self) if swap else matched(self, other)
        instruction = on_floats if a.is_float else on_ints
        result = a.code.value(a.kind, a.lanes, f"{instruction} {a}, {b.name}")
        if "cmp" in instruction:
            result.kind = "i1"
        result.compared = a.compared if a.kind == "i1" else a.kind
        return result

    return method


class Vector:
    """The result of an instruction. With one lane it is a scalar, which meets vectors as a splat.

    Integers are signed. No operation has a fast-math flag.
    """

    __slots__ = ("code", "compared", "kind", "lanes", "name")

    def __init__(self, code: Code, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.compared = kind
        """For a condition, the kind of the values that it came from."""

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_KINDS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value of generated code is not known while the code is being written")

    def __add__(self, other: VectorLike) -> Vector:
        if self.kind == "ptr":
            offset = other if isinstance(other, Vector) else f"i64 {other}"
            return self.code.value("ptr", 1, f"getelementptr i8, {self}, {offset}")
        return _add(self, other)

    __radd__ = _binary("add", "fadd", swap=True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rshift__, shifted_down = _binary("shl"), _binary("ashr"), _binary("lshr")
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    __eq__ = _binary("icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__ = _binary("icmp ne", "fcmp une")  # type: ignore[assignment]

    def __neg__(self) -> Vector:
        return self.code.value(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Vector:
        return self ^ -1

    def cast(self, instruction: str, kind: str) -> Vector:
        target = type_name(kind, self.lanes)
        return self.code.value(kind, self.lanes, f"{instruction} {self} to {target}")

    def to(self, kind: str) -> Vector:
        """The same number, as a float of this kind."""
        if kind == self.kind:
            return self
        if not self.is_float:
            return self.cast("sitofp", kind)
        return self.cast("fpext" if BITS[kind] > BITS[self.kind] else "fptrunc", kind)

    def intrinsic(self, name: str, *others: Vector) -> Vector:
        """An overloaded LLVM function whose arguments and result all have this type."""
        element = f"f{BITS[self.kind]}" if self.is_float else self.kind
        suffix = element if self.lanes == 1 else f"v{self.lanes}{element}"
        call = self.code.call(self.type, f"llvm.{name}.{suffix}", self, *others)
        return self.code.value(self.kind, self.lanes, call)

    def splat(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        first = f"insertelement {type_name(self.kind, lanes)} poison, {self}, i32 0"
        one = self.code.value(self.kind, lanes, first)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.code.value(self.kind, lanes, f"shufflevector {one}, {one}, {mask}")

    def part(self, start: int, lanes: int) -> Vector:
        """These adjacent lanes."""
        if lanes == self.lanes:
            return self
        if lanes == 1:
            return self.code.value(self.kind, 1, f"extractelement {self}, i32 {start}")
        return self.shuffled(self, range(start, start + lanes))

    def shuffled(self, other: Vector, picks: Sequence[int]) -> Vector:
        """These lanes, counting on through the other's."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.code.value(self.kind, len(picks), f"shufflevector {self}, {other}, {mask}")

    def folded(
        self, lanes: int, combine: Callable[[Vector, Vector], Vector] = operator.add
    ) -> Vector:
        """Halves combined until this many lanes are left: by default, a sum in a fixed order."""
        v = self
        while v.lanes > lanes:
            half = v.lanes // 2
            v = combine(v.part(0, half), v.part(half, half))
        return v

    def any(self) -> Vector:
        """Whether a condition holds in some lane."""
        if self.lanes == 1:
            return self
        kind = f"i{self.lanes}"
        return self.code.value(kind, 1, f"bitcast {self} to {kind}") != 0


_add = _binary("add", "fadd")


def matched(*operands: VectorLike) -> list[Vector]:
    """The operands as vectors of one type."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    code, kind, lanes = vectors[0].code, vectors[0].kind, max(v.lanes for v in vectors)
    return [
        operand.splat(lanes) if isinstance(operand, Vector) else code.constant(kind, operand, lanes)
        for operand in operands
    ]


def select(condition: Vector, yes: VectorLike, no: VectorLike) -> Vector:
    if not isinstance(yes, Vector) and not isinstance(no, Vector):
        yes = condition.code.constant(condition.compared, yes, condition.lanes)
    a, b = matched(yes, no)
    lanes = max(a.lanes, condition.lanes)
    return a.code.value(a.kind, lanes, f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}")


def minimum(a: Vector, b: VectorLike) -> Vector:
    """b where either is NaN."""
    return select(a < b, a, b)


def maximum(a: Vector, b: VectorLike) -> Vector:
    """b where either is NaN."""
    return select(a > b, a, b)


def totals(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """The vector of the totals of four vectors of 8 lanes. All are combined in the same order."""
    a, b, c, d = vectors

    def added(u: Vector, v: Vector, lanes: Sequence[int], distance: int) -> Vector:
        return combine(u.shuffled(v, lanes), u.shuffled(v, [lane + distance for lane in lanes]))

    # x86's quickest shuffles, which stay within each half of a vector.
    singles, pairs = (0, 8, 1, 9, 4, 12, 5, 13), (0, 1, 8, 9, 4, 5, 12, 13)
    return added(added(a, b, singles, 2), added(c, d, singles, 2), pairs, 2).folded(4, combine)


def interleaved(a: Vector, b: Vector) -> Vector:
    if a.lanes == 1:
        return gathered([a, b])
    return a.shuffled(b, [i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)])


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Return the columns of these rows, whose number is a power of two."""
    count = len(rows)
    while half := len(rows) // 2:
        rows = [*map(interleaved, rows[:half], rows[half:])]
    return [rows[0].part(start, count) for start in range(0, rows[0].lanes, count)]


def gathered(scalars: Sequence[Vector]) -> Vector:
    """The vector of these lanes."""
    v = scalars[0].splat(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        v = v.code.value(v.kind, v.lanes, f"insertelement {v}, {scalar}, i32 {lane}")
    return v
