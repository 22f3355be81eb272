"""The formulas' functions, on whole arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from xnorm._core import dtypes
from xnorm._generic.words import ArrayWords
from xnorm._math.values import QUICK_EXP_LIMIT, Value


class ArrayMath:
    """`Math` over one library's arrays of one dtype, on one device."""

    def __init__(self, xp: Any, dtype: str, device: Any, narrow: str | None = None) -> None:
        """`narrow` is the arithmetic dtype, if the arrays are wider than that."""
        self.bits = int((narrow or dtype)[-2:])
        self.xp = xp
        self.dtype, self._narrow = getattr(xp, dtype), getattr(xp, narrow or dtype)
        self.device = device
        self.sqrt, self.round, self.remainder = xp.sqrt, xp.round, xp.remainder
        self.exp, self.expm1, self.log, self.log1p = xp.exp, xp.expm1, xp.log, xp.log1p
        self.log2, self.log10 = xp.log2, xp.log10
        self.sin, self.cos, self.atan = xp.sin, xp.cos, xp.atan

    @functools.cached_property
    def words(self) -> ArrayWords:
        return ArrayWords(self.xp, self.dtype, self.device)

    def value(self, v: Value) -> Value:
        """A number or an array, in the dtype of the values."""
        if isinstance(v, float):
            return self.xp.asarray(v, dtype=self.dtype, device=self.device)
        if type(v) is np.ndarray and v.dtype == self.dtype:  # in a tenth of the time
            return v
        return self.xp.astype(v, self.dtype, copy=False)

    def subroutine(self, formula: Callable[..., Value], *arguments: Value) -> Value:
        return formula(self, *arguments)

    def narrow(self, v: Value) -> Value:
        return self.value(self.xp.astype(v, self._narrow, copy=False))

    def rounded_to(self, v: Value, dtype: str) -> Value:
        return self.value(self.xp.astype(v, dtype_of(self.xp, dtype), copy=False))

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.xp.where(condition, self.value(yes), self.value(no))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def power_below(self, v: Value) -> Value:
        """Only libraries with 8-bit floats come here, and each can view an array's bits."""
        wide = self.dtype != self.xp.float32
        integers, mask = (self.xp.int64, 0x7FF << 52) if wide else (self.xp.int32, 0xFF << 23)
        return (v.view(integers) & mask).view(self.dtype)

    def quick_divide(self, a: Value, b: Value) -> Value:
        return a / b

    def quick_exp(self, v: Value) -> Value:
        # An overflow would warn, and give autograd a NaN even where the result is not used.
        return self.exp(self.where(v > QUICK_EXP_LIMIT[self.bits], 0.0, v))

    def abs(self, v: Value) -> Value:
        # JAX's own abs has a slope of 1 at zero.
        return self.where(v == 0.0, 0.0, self.xp.abs(v))

    def maximum(self, a: Value, b: Value) -> Value:
        return self.xp.maximum(a, self.value(b))

    def minimum(self, a: Value, b: Value) -> Value:
        return self.xp.minimum(a, self.value(b))

    def pow(self, v: Value, exponent: Value) -> Value:
        return self.xp.pow(v, self.value(exponent))

    def sum(self, v: Value, axes: tuple[int, ...]) -> Value:
        if not axes:
            return v  # PyTorch takes no axes to mean all of them.
        return self.value(self.xp.sum(v, axis=axes, dtype=self._summing, keepdims=True))

    @functools.cached_property
    def _summing(self) -> Any:
        """NumPy, and what is built on it, adds one term after another along any axis but the last.

        float32 cannot bear that. The libraries for accelerators add in a tree.
        """
        xp = self.xp
        trees = compat.is_jax_namespace, compat.is_torch_namespace, compat.is_cupy_namespace
        is_narrow = any(is_one(xp) for is_one in trees) or not has_float64(xp, self.device)
        return self.dtype if is_narrow else xp.float64

    def max(self, v: Value, axes: tuple[int, ...]) -> Value:
        if any(type(v.shape[axis]) is int and v.shape[axis] == 0 for axis in axes):
            return self.sum(v, axes) - math.inf
        return self.xp.max(v, axis=axes, keepdims=True) if axes else v

    def total(self, how: str, v: Value, axes: tuple[int, ...]) -> Value:
        return self.sum(v, axes) if how == "sum" else self.max(v, axes)

    def spread(self, v: Value, shape: tuple[int, ...]) -> Value:
        return v if v.shape == shape else self.xp.broadcast_to(v, shape)

    def count(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> Value:
        """How many elements `sum` adds, which may be a tracer's symbol."""
        size = math.prod(shape[axis] for axis in axes)
        return self.xp.full((), size, dtype=self.dtype, device=self.device)


def has_float64(xp: Any, device: Any) -> bool:
    if compat.is_numpy_namespace(xp):
        return True
    if xp.__array_api_version__ < "2023.12":
        return hasattr(xp, "float64")
    return "float64" in xp.__array_namespace_info__().dtypes(device=device)


def has_numpy_dtypes(xp: Any) -> bool:
    """NumPy and CuPy come here on a platform that has no kernels."""
    return bool(compat.is_numpy_namespace(xp) or compat.is_cupy_namespace(xp))


def dtype_of(xp: Any, name: str) -> Any:
    return dtypes.numpy_dtype(name) if has_numpy_dtypes(xp) else getattr(xp, name)
