"""The slices' moments, in few passes over whole arrays."""

import sys
from collections.abc import Callable

import array_api_compat as compat

from xnorm._core import process
from xnorm._generic.math import ArrayMath
from xnorm._math import formulas
from xnorm._math.formulas import Moments
from xnorm._math.measuring import Measuring
from xnorm._math.values import Value

_FARTHEST_PIVOT = 6.0
"""In standard deviations. From further away, the sum of deviations leaves the mean too rough."""


def constant(m: ArrayMath, v: Value) -> Value:
    """v, with no derivative in a library that has them."""
    if compat.is_jax_namespace(m.xp):
        return sys.modules["jax"].lax.stop_gradient(v)
    return v.detach() if compat.is_torch_namespace(m.xp) else v


def quantized(m: ArrayMath, v: Value) -> Value:
    """v, as a result of `dynamic_scale`. On tensors, the backward pass is refused."""
    if compat.is_jax_namespace(m.xp):
        return process.imported("xnorm._generic.jax").quantized(v)
    return constant(m, v)


def measure(
    m: ArrayMath, how: Measuring, x: Value, axes: tuple[int, ...], counted: Value, weights: Value
) -> Moments:
    """The slices' moments. `counted` has x's shape if `how` is masked, and `weights` if weighted.

    Arrays cannot branch by slice, so every slice takes the steps that only a hard one needs. JAX
    can branch for the whole array, and takes each further step only if some slice needs it.
    """
    x = kept(m, counted, x)
    count = m.count(x.shape, axes) if counted is None else m.count_true(counted, axes)
    count, zero = count if weights is None else m.sum(weights, axes), m.value(0.0)

    def weighted(v: Value) -> Value:
        return v if weights is None else weights * v

    def summed(v: Value) -> Value:
        return m.sum(weighted(v), axes)

    def squares(v: Value) -> Value:
        return m.sum(weighted(v) * v, axes)

    def about(scale: Value, pivot: Value) -> Moments:
        d, offset = how.deviation(m, x, counted, scale, pivot), pivot
        if how.norm.centered:
            offset = how.moments(m, count, scale, pivot, summed(d), zero).offset
            d = kept(m, counted, d - offset)
        m2 = squares(d)
        # A mere broadcast of a number would be a plain tensor among DTensors.
        scale, pivot, offset = (
            v if v.ndim else v + m.xp.zeros_like(m2) for v in (scale, pivot, offset)
        )
        return Moments(count, scale, pivot, offset, m2)

    def carefully() -> Moments:
        scale = how.scale_for(m, count, squares(x))
        if not how.norm.centered:
            return about(scale, zero)
        # From one of its elements, a constant slice deviates by exactly 0.
        element = constant(m, _element(m, x, axes, counted, weights))
        d = how.deviation(m, x, counted, scale, element * scale)
        rough = how.moments(m, count, scale, element * scale, summed(d), zero)
        return about(scale, constant(m, formulas.recentered(m, rough).pivot))

    if not compat.is_jax_namespace(m.xp):
        return carefully()
    either: Callable[..., Moments] = process.imported("xnorm._generic.jax").either
    one = m.value(1.0)

    def about_the_mean() -> Moments:
        quick = about(one, zero)
        near = quick.offset * quick.offset * count <= _FARTHEST_PIVOT**2 * quick.m2
        return either(near & (how.scale_for(m, count, quick.m2) == 1.0), quick, carefully)

    if not how.norm.centered:
        return about_the_mean()
    # As in a kernel's first round. XLA sums x * x much sooner than the squares of a difference.
    sum_dd = squares(x)
    first = how.moments(m, count, one, zero, summed(x), sum_dd)
    again, *_ = how.next_try(m, first, sum_dd, True)
    return either(~again, first, about_the_mean)


def with_weightless(
    m: ArrayMath, slice_: Moments, x: Value, axes: tuple[int, ...], weights: Value, left_out: Value
) -> tuple[Moments, Value]:
    """The same moments, with their derivatives by the weights of 0 that are `left_out`.

    Also which of those elements have one. It does not exist where x is NaN or far too large.
    """
    count, scale, pivot, offset, m2 = slice_
    d = constant(m, x * scale - pivot - offset)
    joins = left_out & m.xp.isfinite(d * d)
    weights, d = kept(m, joins, weights), kept(m, joins, x) * scale - pivot - offset
    d = kept(m, joins, d)
    count, sum_d = count + m.sum(weights, axes), m.sum(weights * d, axes)
    shift = sum_d / m.where(count > 0.0, count, 1.0)
    m2 = m2 + m.sum(weights * d * d, axes) - sum_d * shift
    return Moments(count, scale, pivot, offset + shift, m2), joins


def _element(
    m: ArrayMath, x: Value, axes: tuple[int, ...], counted: Value, weights: Value
) -> Value:
    """One of each slice's counted elements, or else 0."""
    if weights is not None:
        # A light element may lie so far from the mean that the others' deviations lose all digits.
        counted = counted & (weights == m.xp.max(weights, axis=axes, keepdims=True))
    # JAX cannot index an axis that lies along an explicit mesh.
    if counted is None and not compat.is_jax_namespace(m.xp):
        return x[tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(x.ndim))]
    x = x if counted is None else m.where(counted, x, -m.xp.inf)
    largest = m.xp.max(x, axis=axes, keepdims=True)
    return m.where(largest == -m.xp.inf, 0.0, largest)


def kept(m: ArrayMath, counted: Value, v: Value) -> Value:
    return v if counted is None else m.where(counted, v, 0.0)
