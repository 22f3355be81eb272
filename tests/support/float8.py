"""The roundings to float8, and the check of a call with a dynamic scale."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.backends import FLOAT8
from tests.support.bounds import assert_within, judge_total, post_slack

LARGEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344}
float8 = pytest.mark.parametrize("narrow", FLOAT8)


def assert_same_numbers(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def roundings(narrow, wide):
    """Each value, each tie and its neighbours, and all that lies beyond; and their roundings."""
    every = np.arange(128, dtype=np.uint8).view(narrow).astype(wide)
    exact = every[np.isfinite(every)]
    ties = (exact[:-1] + exact[1:]) / 2
    below, above = exact[:-1], exact[1:]
    even = np.where(np.arange(len(ties)) % 2, above, below)
    beyond = np.array([exact[-1] * 1.03, exact[-1] * 1.2, 1e38, np.inf], wide)
    values = [
        exact,
        np.nextafter(ties, 0),
        ties,
        np.nextafter(ties, np.inf),
        beyond,
        [1e-30, np.nan],
    ]
    nearest = [exact, below, even, above, [exact[-1]] * len(beyond), [0, np.nan]]
    values, nearest = (np.concatenate(each).astype(wide) for each in (values, nearest))
    return np.append(values, -values), np.append(nearest, -nearest)


def check_scaled(backend, function, x, *args, dtype="float8_e4m3fn", block=True, **options):
    y, *others, scale = backend.call(
        function, x, *args, dtype=dtype, dynamic_scale=block, **options
    )
    if function.startswith("add_"):
        judge_total(others[0], {"x": x, "residual": args[0]})
        x = others[0]
    options.pop("return_stats", None)
    f = reference.Forward(function.removeprefix("add_"), x, **options)
    blocks = (*x.shape[:-1], -1, x.shape[-1] if block is True else block)
    v, slack = (
        np.broadcast_to(a, x.shape).reshape(blocks) for a in (f.y, f.kept(post_slack(f)[0]))
    )
    exact = abs(v).max(-1) / LARGEST[dtype]
    assert_within(
        "scale",
        scale,
        np.where(exact == 0, 1, exact),
        (slack.max(-1) / LARGEST[dtype] + 2e-7 * exact) * (exact != 0),
        "float32",
    )
    divisor = scale[..., None].astype(float)
    assert_within("y", y.reshape(blocks), v / divisor, (slack + 2e-7 * abs(v)) / divisor, dtype)
    return y, *others, scale
