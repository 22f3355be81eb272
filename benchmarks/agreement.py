"""How far each contender's results lie from float64."""

import math

import ml_dtypes
import numpy as np

from . import expressions
from .cases import DTYPES


def tolerance(case):
    """Of a result's largest value. It leaves room for a peer that rounds between operations."""
    return 2 * float(ml_dtypes.finfo(DTYPES[case.dtype]).eps) + 2e-5


def _blocks(case, device):
    """Runs of samples, short enough that the float64 temporaries stay in the cache."""
    step = max(1, device.block_elements // math.prod(case.shape[1:]))
    return [slice(start, start + step) for start in range(0, case.shape[0], step)]


def reference(case, inputs, device):
    """Each result in float64: a list of blocks, or one array for a parameter's gradient."""
    by_block = []
    for block in _blocks(case, device):
        wide = {name: device.widen(a[block] if a.ndim > 1 else a) for name, a in inputs.items()}
        if case.backward:
            stats = expressions.statistics(device.xp, case, wide["x"], "float64")
            by_block.append(expressions.backward(device.xp, case, "float64", stats, **wide))
        else:
            by_block.append(expressions.forward(device.xp, case, "float64", **wide))
    return [parts if parts[0].ndim > 1 else [sum(parts)] for parts in zip(*by_block, strict=True)]


def error(case, result, parts, device):
    """The greatest distance from one of `reference`'s results, relative to its largest value."""
    pieces = [result[block] for block in _blocks(case, device)] if result.ndim > 1 else [result]
    pairs = zip(pieces, parts, strict=True)
    distances = [float(abs(device.widen(piece) - part).max()) for piece, part in pairs]
    return float(np.max(distances)) / max(float(abs(part).max()) for part in parts)


def wrong_results(case, results, expected, device):
    """The error of each result that is beyond the tolerance or NaN, by the result's name."""
    errors = {
        name: error(case, result, parts, device)
        for name, result, parts in zip(case.results, results, expected, strict=True)
    }
    return {name: size for name, size in errors.items() if not size <= tolerance(case)}
