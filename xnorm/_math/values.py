"""What a backend offers to the formulas."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

Value: TypeAlias = Any
"""An array, an LLVM vector or a C expression.

Values have `+ - * /`, negation and the six comparisons, with each other and with Python floats on
either side. The conditions that comparisons give have `&`, `|` and `~`.
"""

Draw: TypeAlias = Callable[[Sequence[Value], tuple[Value, Value]], Sequence[Value]]
"""Gives four random words, from a seed and the `halves` of a counter."""

QUICK_EXP_LIMIT = {32: 80.0, 64: 700.0}
"""exp is finite up to here, and its reciprocal a normal number."""


class Words(Protocol):
    """Unsigned integers of 32 bits. A Python int may stand for a second argument."""

    def halves(self, integer: Value) -> tuple[Value, Value]:
        """The low and the high word of one of `Recipe.integers`, extended to 64 bits."""

    def of_number(self, v: Value) -> Value:
        """From a float that is whole and below 2**16."""

    def add(self, a: Value, b: Value) -> Value: ...

    def xor(self, a: Value, b: Value) -> Value: ...

    def rotated(self, a: Value, bits: int) -> Value:
        """To the left."""

    def upper_bits(self, a: Value, bits: int) -> Value:
        """The whole number that so many make, as a float."""

    def dealt(self, index: Value, seed: Sequence[Value], draw: Draw) -> Value:
        """draw(seed, index // 4)[index % 4]. A kernel draws once for the neighbours it has."""


class Math(Protocol):
    """The functions of values. A Python float may stand for any argument but the first.

    They keep the precision of their arguments and follow IEEE 754 at infinities and NaN. Beyond
    `fma`, no backend fuses or reorders operations.
    """

    bits: int
    """The width of the arithmetic dtype, 32 or 64. A slice's statistics may be held wider."""

    @property
    def words(self) -> Words: ...

    def subroutine(self, formula: Callable[..., Value], *arguments: Value) -> Value:
        """`formula(self, *arguments)`, which a compiler is to translate once, and then call."""

    def narrow(self, v: Value) -> Value:
        """v rounded to the arithmetic dtype, in its own dtype."""

    def rounded_to(self, v: Value, dtype: str) -> Value:
        """v rounded to float16, bfloat16 or float32, in its own dtype."""

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        """A choice by element. Between two Python floats, it has the dtype that was compared."""

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a * b + c, with one rounding where the hardware can, else two."""

    def abs(self, v: Value) -> Value: ...

    def maximum(self, a: Value, b: Value) -> Value:
        """NaN if either is. A library that differentiates it gives each half the slope at a tie."""

    def minimum(self, a: Value, b: Value) -> Value: ...

    def sqrt(self, v: Value) -> Value: ...

    def round(self, v: Value) -> Value:
        """The nearest whole number, half to even."""

    def power_below(self, v: Value) -> Value:
        """v with its exponent's bits alone: for a normal number, a power of two up to |v|."""

    def remainder(self, a: Value, b: Value) -> Value:
        """a % b exactly, where neither is negative."""

    def exp(self, v: Value) -> Value: ...

    def expm1(self, v: Value) -> Value: ...

    def log(self, v: Value) -> Value: ...

    def log1p(self, v: Value) -> Value: ...

    def log2(self, v: Value) -> Value: ...

    def log10(self, v: Value) -> Value: ...

    def sin(self, v: Value) -> Value: ...

    def cos(self, v: Value) -> Value: ...

    def atan(self, v: Value) -> Value: ...

    def pow(self, v: Value, exponent: Value) -> Value: ...

    # For the steps, whose bound leaves room for the hardware's approximations. A slice's
    # statistics never use them. a / 1, exp(0) and exp(-inf) are exact.

    def quick_divide(self, a: Value, b: Value) -> Value:
        """a / b to 2 ulp, for b from 2**-126 to 2**126, inf or NaN. a may be a Python float."""

    def quick_exp(self, v: Value) -> Value:
        """exp(v) to 3 ulp, and |v| / 8 more below 0. Past `QUICK_EXP_LIMIT`, anything."""
