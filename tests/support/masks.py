"""Masks, and arrays that hold rubbish wherever one is false."""

import numpy as np

from tests.support.samples import normal


def spoiled(array, where, rng):
    rubbish = rng.choice([np.nan, np.inf, -np.inf, 1e30], array.shape)
    with np.errstate(over="ignore"):
        return np.where(where, array, rubbish.astype(array.dtype))


def check_masked(backend, case, rng, where, x, **options):
    dy = spoiled(normal(rng, case.shape, x.dtype), where, rng)
    return case.check(backend, rng, spoiled(x, where, rng), dy=dy, where=where, **options)


def padding(case, rng):
    """A mask along the longest axis, with a gap at each end. The first sample has nothing left."""
    axis = int(np.argmax(case.shape[1:])) + 1
    length, shape = case.shape[axis], [1] * len(case.shape)
    shape[0], shape[axis] = case.shape[0], length
    start, stop = (
        rng.integers(int(a * length), int(b * length) + 1, (shape[0], 1))
        for a, b in [(0.3, 0.4), (0.5, 0.7)]
    )
    where = (start <= np.arange(length)) & (np.arange(length) <= stop)
    where[0] = False
    return where.reshape(shape)
