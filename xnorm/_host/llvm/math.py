"""The formulas' functions, on LLVM vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xnorm._core import dtypes
from xnorm._host.llvm import angles, conversions, elementary
from xnorm._host.llvm.floats import FLOAT_OF_BITS, absolute, fma, from_bits, round_to_even, to_bits
from xnorm._host.llvm.vector import BITS, Vector, VectorLike, matched, select
from xnorm._math import standard, trigonometry
from xnorm._math.values import Draw, Value


def remainder(a: Vector, b: Vector) -> Vector:
    """By long division, in which every step is exact."""
    code, (a, b) = a.code, matched(a, b)
    defined = (a < math.inf) & (b > 0.0)
    left, step = code.variable(select(defined, a, math.nan)), code.variable(b)

    def doubled_fits() -> Vector:
        return 2.0 * step.get() <= left.get()

    with code.repeat(lambda: doubled_fits().any()):
        step.set(select(doubled_fits(), 2.0 * step.get(), step.get()))
    with code.repeat(lambda: (left.get() >= b).any()):
        fits = (left.get() >= step.get()) & (left.get() >= b)
        left.set(select(fits, left.get() - step.get(), left.get()))
        step.set(0.5 * step.get())
    return left.get()


class VectorWords:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    @staticmethod
    def halves(integer: Vector) -> tuple[Vector, Vector]:
        return integer.cast("trunc", "i32"), integer.shifted_down(32).cast("trunc", "i32")

    def of_number(self, v: Vector) -> Vector:
        return v.cast("fptosi", "i32")

    def add(self, a: Vector, b: VectorLike) -> Vector:
        return a + b

    def xor(self, a: Vector, b: VectorLike) -> Vector:
        return a ^ b

    def rotated(self, a: Vector, bits: int) -> Vector:
        return a.intrinsic("fshl", *matched(a, bits))

    def upper_bits(self, a: Vector, bits: int) -> Vector:
        return a.shifted_down(32 - bits).to(self._kind)

    def dealt(self, index: Value, seed: Sequence[Vector], draw: Draw) -> Value:
        return index.dealt(seed, draw)


def _at_own_width(formula: Any) -> Callable[..., Value]:
    """Return a formula that also serves a slice's values, which are always float64."""
    return lambda m, v, *more: formula(m if v.kind == m.kind else VectorMath("float64"), v, *more)


class VectorMath:
    """`Math`, and what `elementary` and `trigonometry` build on."""

    where = staticmethod(select)
    fma = staticmethod(fma)
    abs = staticmethod(absolute)
    maximum, minimum = standard.maximum, standard.minimum
    round = staticmethod(round_to_even)
    remainder = staticmethod(remainder)
    to_bits = staticmethod(to_bits)
    from_bits = staticmethod(from_bits)
    exp, expm1, pow = map(_at_own_width, (elementary.exp, elementary.expm1, elementary.pow))
    log, log1p = map(_at_own_width, (elementary.log, elementary.log1p))
    log2, log10 = map(_at_own_width, (elementary.log2, elementary.log10))
    sin, cos, atan = map(_at_own_width, (trigonometry.sin, trigonometry.cos, elementary.atan))
    small_angle = staticmethod(angles.small_angle)

    def __init__(self, arithmetic: str) -> None:
        self.bits = int(arithmetic[-2:])
        self.kind = FLOAT_OF_BITS[self.bits]
        self.words = VectorWords(self.kind)

    def subroutine(self, formula: Callable[..., Value], *arguments: VectorLike) -> Vector:
        def body(*parameters: Vector) -> Vector:
            return matched(parameters[0], formula(self, *parameters))[1]

        vectors = matched(*arguments)
        return vectors[0].code.subroutine(formula, body, *vectors)

    def narrow(self, v: Vector) -> Vector:
        return v.to(self.kind).to(v.kind)

    def rounded_to(self, v: Vector, dtype: str) -> Vector:
        narrow = dtypes.numpy_dtype(dtype)
        return conversions.decode(conversions.encode(v, narrow), narrow, v.kind)

    def power_below(self, v: Vector) -> Vector:
        return from_bits(to_bits(v) & to_bits(v.code.constant(v.kind, math.inf, v.lanes)))

    def quick_exp(self, v: Vector) -> Value:
        return elementary.exp(self, v, may_overflow=False) if v.kind == self.kind else self.exp(v)

    def quick_divide(self, a: VectorLike, b: Vector) -> Vector:
        # The divider works beside the multipliers, which a refined reciprocal would add to.
        return a / b

    def negated_if_odd(self, v: Vector, by: Vector) -> Vector:
        return from_bits(to_bits(v) ^ (to_bits(by) << BITS[by.kind] - 1))

    def sqrt(self, v: Vector) -> Vector:
        return v.intrinsic("sqrt")
