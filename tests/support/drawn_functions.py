"""Whole functions in the array API, drawn from a seed, with arguments in any dtype and layout."""

import math

import numpy as np
from array_api_compat import array_namespace

from tests.support.strategies import Layout

# Each is smooth or has its kink at an unlikely place, and none magnifies an error by much.
OF_ONE = {
    "tanh": lambda xp, v: xp.tanh(v),
    "exp": lambda xp, v: xp.exp(-(v**2) / 8),
    "log1p": lambda xp, v: xp.log1p(v * v),
    "root": lambda xp, v: (v**2.0 + 1) ** 0.5,
    "inverse root": lambda xp, v: (v**2 + 0.5) ** -0.5,
    "abs": lambda xp, v: xp.abs(v - 0.0317),
    "linear": lambda xp, v: 0.75 - 1.25 * v,
    "leaky": lambda xp, v: xp.where(v > 0.0371, v, 0.25 * v + 0.027825),
    "clip": lambda xp, v: xp.clip(v, -1.0713, 1.3179) + v / 8,
}
OF_TWO = {
    "add": lambda xp, a, b: a + b,
    "subtract": lambda xp, a, b: a - b / 2,
    "multiply": lambda xp, a, b: a * xp.tanh(b),
    "divide": lambda xp, a, b: a / (1 + b * b),
    "maximum": lambda xp, a, b: xp.maximum(a, b + 0.1317) + a / 8,
}
REDUCTIONS = {
    "sum": lambda xp, v, n, **k: xp.sum(v, **k) / n,
    "mean": lambda xp, v, n, **k: xp.mean(v, **k),
    "var": lambda xp, v, n, **k: xp.var(v, correction=0.5, **k),
    "std": lambda xp, v, n, **k: xp.std(v, **k) ** 2,
    "max": lambda xp, v, n, **k: xp.max(v, **k),
    "min": lambda xp, v, n, **k: xp.min(v, **k),
    "2-norm": lambda xp, v, n, **k: xp.linalg.vector_norm(v, **k) / n**0.5,
    "1-norm": lambda xp, v, n, **k: xp.linalg.vector_norm(v, ord=1, **k) / n,
    "log-sum-exp": lambda xp, v, n, **k: xp.log(
        xp.sum(xp.exp(v - xp.max(v, axis=k["axis"], keepdims=True)), **k)
    ),
}


class Drawn:
    """A function whose values all broadcast to one shape. Its `text` lists its operations."""

    def __init__(self, seed, most_elements=2000, dtypes=("float32", "float64"), odd_memory=True):
        self.rng = rng = np.random.default_rng(seed)
        self._odd_memory, self.text, self._steps = odd_memory, [], []
        sizes = [1, 2, 3, 4, 6, 8, 12, 17, 32, 70, 256, 1030, 9000, 70000]
        self.shape = ()
        for _ in range(rng.integers(1, 5)):
            room = most_elements // math.prod(self.shape)
            self.shape += (self._one_of([size for size in sizes if size <= room]),)
        self.shape = tuple(rng.permutation(self.shape).tolist())
        self.dtype = self._one_of(dtypes)
        self._shapes, self.arguments, self._readers = [], [], []
        for i in range(rng.integers(1, 5)):
            self._add_argument(i, self._one_of(dtypes) if rng.random() < 0.1 else self.dtype)
        self._usual_axes = self._axes()
        for _ in range(rng.integers(2, 12)):
            self._one_of(
                [self._of_one, self._of_two, self._of_two, self._reduction] * 2 + [self._groups]
            )()
        last = len(self._shapes) - 1
        places = [last, *rng.integers(0, last + 1, self._one_of([0, 0, 1, 2])).tolist()]
        self._results = [(place, self._final_view(self._shapes[place])) for place in places]

    def __call__(self, *arrays):
        xp = array_namespace(*arrays)
        values = [read(xp, array) for read, array in zip(self._readers, arrays, strict=True)]
        for step in self._steps:
            values.append(step(xp, values))
        return tuple(view(xp, values[place]) for place, view in self._results)

    def laid_out(self, values):
        rng, ndim, odd = self.rng, values.ndim, self._odd_memory
        if rng.random() < 0.5:
            return values
        steps = [self._one_of([1, 1, 1, -1, 2]) for _ in range(ndim)]
        swapped, offset = (odd and rng.random() < 0.15 for _ in range(2))
        return Layout(tuple(rng.permutation(ndim)), steps, None, swapped, offset).parent(values)

    def _one_of(self, choices):
        return [*choices][self.rng.integers(len(choices))]

    def _recent(self):
        return max(self.rng.integers(0, len(self._shapes), 3).tolist())

    def _axes(self):
        axes = [a for a in range(len(self.shape)) if self.rng.random() < 0.5]
        return tuple(axes or [len(self.shape) - 1])

    def _add(self, text, shape, step):
        self.text.append(f"v{len(self._shapes)} = {text}")
        self._shapes.append(shape)
        self._steps.append(step)

    def _add_argument(self, i, dtype):
        rng = self.rng
        shape = tuple(size if not i or rng.random() < 0.6 else 1 for size in self.shape)
        order, kept = rng.permutation(len(shape)).tolist(), [n for n in shape if n != 1]
        spread = (*[slice(None) if size != 1 else None for size in shape], ...)
        forms = {
            "plain": (shape, lambda xp, a: a),
            "bare": (kept, lambda xp, a: a[spread]),
            "flat": ([math.prod(shape)], lambda xp, a: xp.reshape(a, shape)),
            "permuted": (
                np.take(shape, np.argsort(order)),
                lambda xp, a: xp.permute_dims(a, tuple(order)),
            ),
            "parts": (
                (*shape[:-1], 2 * shape[-1]),
                lambda xp, a: a[..., ::2] - a[..., shape[-1] :] / 3,
            ),
        }
        form = self._one_of(["plain", "plain", *forms])
        stored, reader = forms[form]
        self.text.append(f"v{i} = {form} {dtype} {shape}")
        self.arguments.append(self.laid_out(np.asarray(rng.standard_normal(stored), dtype)))
        self._shapes.append(shape)
        self._readers.append(reader)

    def _of_one(self):
        name, a = self._one_of(OF_ONE), self._recent()
        self._add(f"{name} v{a}", self._shapes[a], lambda xp, v: OF_ONE[name](xp, v[a]))

    def _of_two(self):
        name, a, b = self._one_of(OF_TWO), self._recent(), self.rng.integers(len(self._shapes))
        shape = np.broadcast_shapes(self._shapes[a], self._shapes[b])
        self._add(f"{name} v{a} v{b}", shape, lambda xp, v: OF_TWO[name](xp, v[a], v[b]))

    def _reduction(self):
        name, a, keeps = self._one_of(REDUCTIONS), self._recent(), self.rng.random() < 0.7
        axes = self._usual_axes if self.rng.random() < 0.7 else self._axes()
        count = math.prod(self._shapes[a][axis] for axis in axes)
        shape = tuple(1 if i in axes else size for i, size in enumerate(self._shapes[a]))

        def step(xp, v):
            y = REDUCTIONS[name](xp, v[a], count, axis=axes, keepdims=keeps)
            return y if keeps else xp.reshape(y, shape)

        self._add(f"{name} v{a} over {axes}", shape, step)
        if self.rng.random() < 0.7:
            joined, b = self._one_of(OF_TWO), len(self._shapes) - 1
            self._add(
                f"{joined} v{a} v{b}", self._shapes[a], lambda xp, v: OF_TWO[joined](xp, v[a], v[b])
            )

    def _groups(self):
        """Cut an axis in two, and take a statistic from each half."""
        name, a = self._one_of(REDUCTIONS), self._recent()
        shape, axis = self._shapes[a], self.rng.integers(len(self.shape)).item()
        if shape[axis] % 2 == 0:
            cut = (*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :])

            def step(xp, v):
                halves = xp.reshape(v[a], cut)
                y = REDUCTIONS[name](xp, halves, cut[axis + 1], axis=axis + 1, keepdims=True)
                return xp.reshape(halves - y / 2, shape)

            self._add(f"v{a} less the {name} of its halves along {axis}", shape, step)

    def _final_view(self, shape):
        order = tuple(self.rng.permutation(len(shape)).tolist())
        views = {
            "as it is": lambda xp, v: v,
            "flat": lambda xp, v: xp.reshape(v, (-1,)),
            "permuted": lambda xp, v: xp.permute_dims(v, order),
            "broadcast": lambda xp, v: xp.broadcast_to(v, (2, *self.shape)),
        }
        self.text.append(f"a result is {(name := self._one_of(['as it is'] * 3 + [*views]))}")
        return views[name]
