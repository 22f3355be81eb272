"""xhat for a library that differentiates it.

The derivatives of the scales and the special cases are wrong, or overflow. So all that is held
constant, and the derivative is put back in the way that the library takes best.
"""

import sys
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat

from xnorm._generic.math import ArrayMath
from xnorm._generic.measuring import constant, kept
from xnorm._math import formulas
from xnorm._math.formulas import Norm, Normalizer
from xnorm._math.measuring import Measuring
from xnorm._math.values import Value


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


def weighted_scores(
    m: ArrayMath,
    axes: tuple[int, ...],
    x: Value,
    counted: Value,
    weights: Value,
    correction: Value,
    by: Normalizer,
) -> Value:
    """z-scores with their derivatives by x and the weights: as they are, standardized once more.

    That changes no value, since their mean and variance enter as changes from themselves.
    """
    by = Normalizer(*(constant(m, field) for field in by))
    z = formulas.normalized(m, Norm.STANDARD, constant(m, x), by)
    finite = m.xp.isfinite(z) & m.xp.isfinite(by.rstd)
    u = m.where(finite, z + (x - constant(m, x)) * m.where(finite, by.rstd, 0.0), 0.0)
    count = m.sum(weights, axes)
    enough = count > correction
    mean = m.sum(weights * kept(m, counted, u), axes) / m.where(enough, count, 1.0)
    d = kept(m, counted, u - mean)
    var = m.sum(weights * d * d, axes) / m.where(enough, count - correction, 1.0)
    again = (u - (mean - constant(m, mean))) / m.sqrt(1.0 + (var - constant(m, var)))
    return m.where(finite, again, z)
