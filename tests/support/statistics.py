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


def check_steps_on_data(backend, shape, axis, rng):
    """The logarithm makes NaNs, which are skipped, and the last step fills them in."""
    x, weights = rng.normal(2, 2, shape), rng.random(shape[axis])
    along = np.expand_dims(weights, 1 if axis == 0 else 0)
    with np.errstate(invalid="ignore"):
        logs = np.log(x)
    count = np.sum(along * (x > 0), axis, keepdims=True)
    mean = np.nansum(along * logs, axis, keepdims=True) / count
    var = np.nansum(along * (logs - mean) ** 2, axis, keepdims=True) / count
    options = {"axis": axis, "skip_nan": True, "pre": np.log}
    seen = backend.call("summarize", x, weights=weights, **options)
    found = (*seen, *backend.call("moments", x, weights=weights, **options))
    for actual, exact in zip(found, (count, mean, var, mean, var), strict=True):
        np.testing.assert_allclose(actual, exact.squeeze(axis), rtol=1e-12)
    options["post"] = lambda v: np.where(np.isnan(v), 7, 2 * v)
    for statistics in ({"weights": weights}, {"using": seen}):
        z = backend.call("standardize", x, **statistics, **options)
        np.testing.assert_allclose(z, np.where(x > 0, 2 * (logs - mean) / var**0.5, 7), atol=1e-11)
