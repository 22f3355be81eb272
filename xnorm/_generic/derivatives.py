"""xhat for a library that differentiates it.

The derivatives of the scales and the special cases are wrong, or overflow. So all that is held
constant, and the derivative is put back in the way that the library takes best.
"""

import sys
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat

from xnorm._core import process
from xnorm._generic.math import ArrayMath
from xnorm._math import formulas
from xnorm._math.formulas import Normalizer
from xnorm._math.measuring import Measuring
from xnorm._math.values import Value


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


def kept(m: ArrayMath, counted: Value, v: Value) -> Value:
    return v if counted is None else m.where(counted, v, 0.0)


@dataclass(frozen=True)
class Differentiable:
    m: ArrayMath
    how: Measuring
    axes: tuple[int, ...]

    def __call__(
        self, x: Value, counted: Value, count: Value, by: Normalizer
    ) -> tuple[Value, Normalizer]:
        """xhat and the normalizer, both with their derivatives by x, of any order."""
        m = self.m
        by = Normalizer(*(constant(m, field) for field in by))
        xhat = kept(m, counted, formulas.normalized(m, self.how.norm, constant(m, x), by))
        attach = self._by_rule if compat.is_jax_namespace(m.xp) else self._by_change
        xhat, slope = attach(x, xhat, by, counted, m.where(count > 0.0, count, 1.0))
        return xhat, by._replace(slope=slope)

    def _by_change(
        self, x: Value, xhat: Value, by: Normalizer, counted: Value, count: Value
    ) -> Any:
        """x enters again as a change from itself: zero, but with a slope."""
        m, axes = self.m, self.axes
        finite = m.xp.isfinite(x) & m.xp.isfinite(by.rstd)
        change = kept(m, counted, m.where(finite, (x - constant(m, x)) * by.rstd, 0.0))
        if self.how.norm.centered:
            change = kept(m, counted, change - m.sum(change, axes) / count)
        growth = m.sum(change * (2.0 * xhat + change), axes)
        stretch = m.sqrt(1.0 + m.where(m.xp.isnan(growth), 0.0, growth) * by.share)
        return (xhat + change) / stretch, by.slope / stretch

    def _by_rule(self, *arguments: Any) -> Any:
        """xhat's Jacobian is symmetric, so the formula of dx also carries a tangent forward."""
        m, axes = self.m, self.axes
        held = sys.modules["jax"].custom_jvp(lambda x, xhat, by, *_: (xhat, by.slope))

        def rule(primals: Any, tangents: Any) -> Any:
            xhat, slope = held(*primals)
            by, counted, count = primals[2:]
            # Scaled first, and so last in a gradient, where a tiny rstd would flush the sums.
            t = kept(m, counted, tangents[0]) * by.boost * slope
            by = by._replace(slope=1.0, boost=1.0)
            along = self.how.projection(by, count, m.sum(t, axes), m.sum(t * xhat, axes))
            of_xhat = formulas.input_gradient(m, self.how.norm, t, xhat, along, by)
            return (xhat, slope), (kept(m, counted, of_xhat), -along.mean_g_xhat * slope)

        held.defjvp(rule)
        return held(*arguments)
