"""Every function, forward and backward, in plain wide arithmetic. Shares no code with xnorm.

The arithmetic is float64, or long double where x itself is computed in float64. Its range leaves
no square to overflow.
"""

import numpy as np

DEFAULT_EPS = {"rms_norm": 1e-6, "l2_normalize": 1e-12}


def arithmetic(dtype):
    """The name of the dtype that xnorm computes in."""
    narrow = ("float16", "bfloat16", "float32", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")
    return "float32" if np.dtype(dtype).name in narrow else "float64"


def apply_steps(steps, v):
    """The value and the derivative of a chain."""
    if not steps:
        return v, np.ones_like(v)
    from tests.support import reference_post

    return reference_post.apply(steps, v.astype(np.float64))


def sum_to(values, shape):
    """Undo a broadcast from `shape`, which has as many dimensions."""
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def reciprocal(values):
    """1 / values, and 0 at 0."""
    return np.divide(1, values, out=np.zeros_like(values), where=values != 0)


class Forward:
    """One call of a forward function other than `add_*`.

    `xhat`, `weight`, `bias`, `affine` (the value before `post`) and `y` broadcast to x, and so do
    `mean`, `var`, `rstd` and `norm`, which `as_stats` brings to the shape of `Stats`.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        function,
        x,
        *,
        num_groups=None,
        weight=None,
        bias=None,
        axis=-1,
        channel_axis=1,
        eps=None,
        weight_offset=0.0,
        mean=None,
        var=None,
        post=None,
        where=None,
    ):
        x = np.asarray(x)
        self.where = np.broadcast_to(True if where is None else where, x.shape)
        self.arithmetic = arithmetic(x.dtype)
        self.wide = np.longdouble if self.arithmetic == "float64" else np.float64
        self.x = x = self.kept(x.astype(self.wide))
        self.l2 = function == "l2_normalize"
        self.centered = function not in ("rms_norm", "l2_normalize")
        self.grouped = function in ("group_norm", "instance_norm")
        self.given = var is not None
        self.eps = self.wide(DEFAULT_EPS.get(function, 1e-5) if eps is None else eps)
        self.post = [(post,)] if isinstance(post, str) else post or []
        self.batched = function == "batch_norm"
        axis = channel_axis if self.grouped or self.batched else axis
        self.axes = tuple(sorted(np.atleast_1d(axis) % x.ndim))
        self.reduced = tuple(a for a in range(x.ndim) if (a in self.axes) != self.batched)
        if self.grouped:
            self.groups = num_groups or x.shape[channel_axis]

        if self.given:
            self.mean = self.from_stats(mean if self.centered else 0)
            self.var = self.from_stats(var)
            self.deviation = self.kept(x - self.mean)
        else:
            # Differences from an element are exact, even where the mean has too many digits.
            pivot = self.over_slice(np.max, x) if self.centered else 0
            offset = self.over_slice(np.mean, x - pivot) if self.centered else 0
            self.mean, self.deviation = pivot + offset, self.kept(x - pivot - offset)
            self.var = self.over_slice(np.mean, self.deviation**2)
        if self.l2:
            self.norm = np.sqrt(self.over_slice(np.sum, x**2))
        self.rstd = reciprocal(
            np.maximum(self.norm, self.eps) if self.l2 else np.sqrt(self.var + self.eps)
        )
        if not self.given:
            self.rstd = self.rstd * self.over_slice(np.max, 1.0)
        self.xhat = self.deviation * self.rstd
        self.weight = self.placed(1) if weight is None else self.placed(weight) + weight_offset
        self.bias = self.placed(0 if bias is None else bias)
        self.affine = self.xhat * self.weight + self.bias
        self.y, self.slope = map(self.kept, apply_steps(self.post, self.affine))

    def kept(self, values):
        return np.where(self.where, values, 0)

    def placed(self, parameter):
        """A weight or bias with as many dimensions as x."""
        parameter, shape = np.asarray(parameter).astype(self.wide), self.x.shape
        if parameter.ndim == len(self.axes):
            return np.expand_dims(parameter, [a for a in range(len(shape)) if a not in self.axes])
        return parameter.reshape((1,) * (len(shape) - parameter.ndim) + parameter.shape)

    def over_slice(self, reduce, values):
        """For each element, the max, sum or mean of the values that count in its slice, or 0."""
        if self.where.all():
            return self._over_all(reduce, values)
        count = self._over_all(np.sum, self.where)
        if reduce is np.max:
            found = self._over_all(np.max, np.where(self.where, values, -np.inf))
        else:
            found = self._over_all(np.sum, self.kept(values)) / (count if reduce is np.mean else 1)
        return np.where(count > 0, found, 0)

    def _over_all(self, reduce, values):
        values = np.broadcast_to(values, self.x.shape)
        if not self.grouped:
            return reduce(values, axis=self.reduced, keepdims=True)
        by_group = np.moveaxis(values, self.axes[0], 1).reshape(len(values), self.groups, -1)
        return self.from_stats(reduce(by_group, axis=-1))

    def from_stats(self, stats):
        stats = np.asarray(stats).astype(self.wide)
        if self.batched:
            return self.placed(np.broadcast_to(stats, self.x.shape[self.axes[0]]))
        if not self.grouped:
            return stats
        batch, channels = len(self.x), self.x.shape[self.axes[0]]
        stats = np.broadcast_to(stats, (batch, self.groups)).repeat(channels // self.groups, axis=1)
        return np.moveaxis(stats.reshape(stats.shape + (1,) * (self.x.ndim - 2)), 1, self.axes[0])

    def as_stats(self, values):
        values = np.broadcast_to(values, self.x.shape)
        if self.batched:
            return values[tuple(slice(None) if a in self.axes else 0 for a in range(values.ndim))]
        if not self.grouped:
            return values[tuple(slice(1 if a in self.axes else None) for a in range(values.ndim))]
        values = np.moveaxis(values, self.axes[0], 1)
        return values[:, :: values.shape[1] // self.groups, *[0] * (values.ndim - 2)]

    def along_xhat(self, values):
        """The coefficient of x̂ that the change in a slice's own scale takes out of dx."""
        if self.l2:
            return self.over_slice(np.sum, values) * (self.norm >= self.eps)
        return self.over_slice(np.mean, values)


class Elementwise:
    """One call of `elementwise`, with the names of `Forward` that do not speak of slices."""

    def __init__(self, x, steps):
        x = np.asarray(x)
        self.arithmetic, self.affine = arithmetic(x.dtype), x.astype(np.float64)
        self.post = [(steps,)] if isinstance(steps, str) else steps or []
        self.y, self.slope = map(np.asarray, apply_steps(self.post, self.affine))


class Backward:
    """The gradients of a forward call. `dweight` and `dbias` have as many dimensions as x."""

    @np.errstate(all="ignore")
    def __init__(self, forward, dy, dresidual=None):
        f = forward
        self.dy = f.kept(np.asarray(dy).astype(f.wide))
        self.dresidual = np.asarray(0 if dresidual is None else dresidual).astype(f.wide)
        self.upstream = self.dy * f.slope
        self.g = g = self.upstream * f.weight
        if not f.given:
            mean_g = f.over_slice(np.mean, g) if f.centered else 0
            g = g - mean_g - f.xhat * f.along_xhat(g * f.xhat)
        self.dx = f.kept(g * f.rstd) + self.dresidual
        self.dweight = sum_to(self.upstream * f.xhat, f.weight.shape)
        self.dbias = sum_to(self.upstream, f.bias.shape)
