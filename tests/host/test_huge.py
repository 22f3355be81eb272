"""More than 2³² elements on the host. Each test needs 4.3 GB: run them with `-m slow`."""

import numpy as np
import pytest

import xnorm
from tests.support import reference
from tests.support.bounds import assert_within, post_slack

pytestmark = pytest.mark.slow

PERIOD = 4099
"""A prime, so that an offset which wraps at a power of two meets other values."""
GAIN = 50.0


@pytest.mark.parametrize("axis", [1, 0, (0, 1)], ids=["rows", "columns", "one_slice"])
def test_int8_in_place(axis, rng):
    """x repeats a few rows, which alone have the statistics of all."""
    rows = rng.integers(-128, 128, (3, PERIOD), np.int8)
    x = np.empty((2**32 // rows.size + 1000, *rows.shape), np.int8)
    x[...] = rows
    flat = x.reshape(-1, PERIOD)
    assert flat.size > 2**32

    xnorm.layer_norm(flat, GAIN, axis=axis, out=flat)

    exact = reference.Forward("layer_norm", rows, weight=GAIN, axis=axis)
    for extreme in (x.min(axis=0), x.max(axis=0)):
        assert_within("y", extreme, exact.y, post_slack(exact)[0], "int8")
