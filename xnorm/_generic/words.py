"""`Words`, on whole arrays. They are held in int64, or in uint32 by a JAX that has no 64 bits."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from xnorm._core.call import Array, Shape, complaint
from xnorm._core.functions import Function
from xnorm._math.values import Draw, Value


class ArrayWords:
    def __init__(self, xp: Any, floats: Any, device: Any) -> None:
        self.xp, self._floats, self._device = xp, floats, device
        # Without 64 bits, JAX's default integer is narrower, and it warns of int64.
        self._is_wide = xp.asarray(0, device=device).dtype == xp.int64
        self._dtype = xp.int64 if self._is_wide else xp.uint32

    def index(self, function: Function, shape: Shape, strides: Iterable[int]) -> Array:
        xp = self.xp
        if not self._is_wide and math.prod(shape) > 2**32:
            need = f"have at most 2**32 elements for dropout, as {xp.__name__} has no int64 here"
            raise ValueError(complaint(function, "x", need, f"shape {shape}"))
        index = self._word(0)
        for axis, (size, step) in enumerate(zip(shape, strides, strict=True)):
            along = xp.arange(size, dtype=self._dtype, device=self._device) * self._word(step)
            index = index + xp.reshape(along, (size,) + (1,) * (len(shape) - 1 - axis))
        return index

    def halves(self, integer: Value) -> tuple[Value, Value]:
        whole = self.xp.astype(integer, self._dtype)
        if self._is_wide:
            return self._wrapped(whole), self._wrapped(whole >> 32)
        return whole, self.xp.where(integer < 0, ~self._word(0), self._word(0))

    def of_number(self, v: Value) -> Value:
        return self.xp.astype(v, self._dtype)

    def add(self, a: Value, b: Value) -> Value:
        return self._wrapped(a + b)

    def xor(self, a: Value, b: Value) -> Value:
        return a ^ b

    def rotated(self, a: Value, bits: int) -> Value:
        return self._wrapped(a << bits) | a >> 32 - bits

    def upper_bits(self, a: Value, bits: int) -> Value:
        return self.xp.astype(a >> 32 - bits, self._floats)

    def dealt(self, index: Value, seed: Sequence[Value], draw: Draw) -> Value:
        a, b, c, d = draw(seed, self.halves(index >> 2))
        where, even = self.xp.where, index & 1 == 0
        return where(index & 2 == 0, where(even, a, b), where(even, c, d))

    def _word(self, number: int) -> Value:
        return self.xp.full((), number, dtype=self._dtype, device=self._device)

    def _wrapped(self, v: Value) -> Value:
        return v & 0xFFFFFFFF if self._is_wide else v
