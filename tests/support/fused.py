"""Judging a fused function by the function itself, in float64."""

import numpy as np

import xnorm
from tests.support.bounds import TOLERANCE, assert_within


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def moved(backend, values):
    return [backend.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values]


def widened(values):
    is_float = [isinstance(v, np.ndarray) and "float" in v.dtype.name for v in values]
    return [v.astype("f8") if wide else v for v, wide in zip(values, is_float, strict=True)]


@np.errstate(all="ignore")
def check_values(backend, f, *args):
    """Check each result's shape, dtype and values, and return them as NumPy arrays."""
    found = as_tuple(backend.results(xnorm.fuse(f)(*moved(backend, args))))
    for y, plain, exact in zip(found, as_tuple(f(*args)), as_tuple(f(*widened(args))), strict=True):
        if "float" not in plain.dtype.name:
            np.testing.assert_array_equal(y, plain, strict=True)
            continue
        exact, is_wide = (
            np.asarray(exact, "f8"),
            "float32" not in [str(np.asarray(a).dtype) for a in args],
        )
        size = abs(exact[np.isfinite(exact)]).max(initial=0)
        tolerance = TOLERANCE["float64" if is_wide and plain.dtype == "f8" else "float32"]
        assert_within("y", y, exact, tolerance * size, plain.dtype.name)
    return found


def check_gradients(backend, f, *args, dy=None):
    """Check each gradient of float64 arguments against a central difference in some direction."""
    rng, step = np.random.default_rng(1), 1e-6
    dy = dy or tuple(np.asarray(rng.standard_normal(y.shape)) for y in as_tuple(f(*args)))
    arriving = tuple(moved(backend, dy)) if isinstance(f(*args), tuple) else backend.from_numpy(*dy)
    found = backend.results(xnorm.fuse(f).backward(arriving, *moved(backend, args)))
    for i, (argument, gradient) in enumerate(zip(args, found, strict=True)):
        if not isinstance(argument, np.ndarray) or argument.dtype.kind != "f":
            assert gradient is None
            continue
        assert (gradient.shape, gradient.dtype) == (argument.shape, np.float64)
        direction = rng.standard_normal(argument.shape)
        above, below = (
            sum(map(np.vdot, dy, as_tuple(f(*args[:i], argument + t * direction, *args[i + 1 :]))))
            for t in (step, -step)
        )
        slack = 1e-6 * max(1, abs(gradient * direction).sum())
        assert abs(np.vdot(gradient, direction) - (above - below) / (2 * step)) <= slack, i
    return found
