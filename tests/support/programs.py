"""Random functions of v and two operands, and what NumPy in float64 says of them."""

import math
from types import SimpleNamespace

import numpy as np

NUMPY = SimpleNamespace(
    **vars(np),
    rsqrt=lambda v: v**-0.5,
    erf=np.vectorize(math.erf, otypes=[float]),
    sigmoid=lambda v: (1 + np.tanh(v / 2)) / 2,
)
"""NumPy's functions, and the three that it lacks."""


def _of_one(name, within=lambda xp, a: a):
    return lambda xp, a, b, k: getattr(xp, name)(within(xp, a))


_ANYWHERE = "abs sign sin cos atan tanh asinh erf sigmoid floor ceil round trunc"
_POSITIVE = "sqrt rsqrt reciprocal log log1p log2 log10"

# Each takes two earlier values and a positive number. None grows quickly.
LINES = [
    *(_of_one(name) for name in _ANYWHERE.split()),
    *(_of_one(name, lambda xp, a: 0.5 + abs(a)) for name in _POSITIVE.split()),
    *(
        _of_one(name, lambda xp, a: xp.atan(a))
        for name in ("exp", "expm1", "sinh", "cosh", "square")
    ),
    lambda xp, a, b, k: a + b,
    lambda xp, a, b, k: k - a * xp.tanh(b),
    lambda xp, a, b, k: -a / (k + b**2),
    lambda xp, a, b, k: (1 + abs(a)) ** xp.sin(b),
    lambda xp, a, b, k: k ** xp.cos(a) + xp.tanh(b) ** 3 + (k + abs(a)) ** -2,
    lambda xp, a, b, k: a % k + b // -k,
    lambda xp, a, b, k: xp.logaddexp(a, b),
    lambda xp, a, b, k: xp.maximum(a, k * b) + xp.minimum(k, b),
    lambda xp, a, b, k: xp.clip(a, -k, 1 + abs(b)),
    lambda xp, a, b, k: xp.where(a > k / 4, xp.log(a), b),
    lambda xp, a, b, k: xp.where((a < -0.25) & (b < k), xp.sqrt(-a), xp.where(a > 1, a**0.7, k)),
    lambda xp, a, b, k: xp.where(xp.isfinite(xp.log(a)) | ~(b <= k), a, b) * (a != k),
]


class Program:
    """Eight lines, of which each five seeds in a row hold every kind."""

    SHAPES = ((6, 37), (37,), (6, 1))

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        order = np.random.default_rng(seed // 5).permutation(40).reshape(5, 8)[seed % 5]
        self.lines = [
            (LINES[kind % len(LINES)], *rng.choice(3 + i, 2, replace=False), rng.uniform(0.5, 2))
            for i, kind in enumerate(order)
        ]
        self.inputs = [rng.standard_normal(s, np.float32).astype(float) for s in self.SHAPES]

    def __call__(self, v, *operands, xp=None, errors=None):
        xp, values = xp or v.__array_namespace__(), [v, *operands]
        for i, (line, a, b, k) in enumerate(self.lines):
            value = line(xp, values[a], values[b], k)
            values.append(value if errors is None else value + errors[i] * (1 + abs(value)))
        return v * operands[0] + operands[1] + sum(values[3:])

    def _results(self, errors=None, step=2e-6):
        """The value, and each element's derivative by each input."""

        def moved(place, by):
            inputs = [np.broadcast_to(one, self.SHAPES[0]) for one in self.inputs]
            inputs[place] = inputs[place] + by
            return self(*inputs, xp=NUMPY, errors=errors)

        with np.errstate(all="ignore"):
            slopes = [(moved(i, step) - moved(i, -step)) / (2 * step) for i in range(3)]
            return np.array([moved(0, 0), *slopes])

    def check(self, y, *gradients):
        """The value, and the gradients of its sum.

        An element may be off by as much as errors of the accuracy bound in each line can move it.
        """
        bound = 1e-6 if y.dtype == np.float32 else 1e-14
        rng, exact = np.random.default_rng(0), self._results()
        trials = [self._results(rng.choice([-bound, bound], 8)) for _ in range(12)]
        spread = abs(np.array([*trials, self._results(step=1e-6)]) - exact).max(axis=0)
        least = np.reshape([bound, *[max(bound, 1e-8)] * 3], (4, 1, 1))  # differences are rougher
        slack = 4 * (spread + least * (1 + abs(exact)))
        assert np.median(slack[1:]) < 1e4 * least[1].item()
        for actual, wanted, room in zip((y, *gradients), exact, slack, strict=True):
            axes = {(6, 37): (), (37,): 0, (6, 1): 1}[actual.shape]
            wanted, room = (np.sum(one, axes).reshape(actual.shape) for one in (wanted, room))
            assert (abs(actual - wanted) <= room).all(), np.max(abs(actual - wanted) / room)
