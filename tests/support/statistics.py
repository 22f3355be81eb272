"""The check of `moments` and `standardize`, against NumPy's functions in long double."""

import warnings

import numpy as np

from tests.support import reference
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within


def check_statistics(backend, x, axis=-1, correction=0, where=True, skip_nan=False):
    counted = np.broadcast_to(where, x.shape) & ~(np.isnan(x.astype(float)) & skip_nan)
    arithmetic, wide = reference.arithmetic(x.dtype), x.astype(float).astype(np.longdouble)
    over = {"axis": axis, "where": counted, "keepdims": True}
    with warnings.catch_warnings(action="ignore"):
        pivot = np.nan_to_num(np.max(wide, initial=-np.inf, **over), neginf=0)
        offset = np.mean(wide - pivot, **over)
        deviation, divisor = wide - pivot - offset, counted.sum(axis, keepdims=True) - correction
        var = np.where(divisor > 0, np.sum(deviation**2, **over) / divisor, np.nan)
        z = np.where(where, deviation * reference.reciprocal(np.sqrt(var)), 0)
    tolerance = TOLERANCE[arithmetic]
    options = {"axis": axis, "correction": correction, "skip_nan": skip_nan}
    options |= {} if where is True else {"where": where}

    actual = backend.call("moments", x, keepdims=True, **options)
    spread = np.max(abs(deviation), initial=0, **over)
    assert_within("mean", actual[0], pivot + offset, tolerance * spread, arithmetic)
    assert_within("var", actual[1], var, 2 * tolerance * var, arithmetic)
    slack = np.where(counted, tolerance * np.max(abs(z), initial=0, **over), 0)
    assert_within(
        "z", backend.call("standardize", x, dtype=arithmetic, **options), z, slack, arithmetic
    )
    assert_same_bits(backend.call("moments", x, **options), tuple(a.squeeze(axis) for a in actual))
