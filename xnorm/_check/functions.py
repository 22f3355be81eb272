"""Each public function on one backend: its error against float64, and its time."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import xnorm
from xnorm._core.call import Array

SHAPE = (8, 128, 1024)
GROUPS = 32
TOLERANCE = 1e-5  # of a result's largest value
REPEATS = 3


class Backend(NamedTuple):
    put: Callable[[Array], Array] = np.asarray
    get: Callable[[Array], Array] = np.asarray
    wait: Callable[[Array], object] = lambda array: None


class Check(NamedTuple):
    function: str
    arguments: dict[str, Any]
    expected: list[Array]


class Figures(NamedTuple):
    error: float
    seconds: float
    bytes_moved: int


def _exact(function: str, x: Array, dy: Array, weight: Array, bias: Array) -> list[Array]:
    """y, dx, dweight and dbias in float64, from formulas that share nothing with the kernels."""
    batch, channels, width = SHAPE
    groups = {"group_norm": GROUPS, "instance_norm": channels}.get(function)
    on_rows = not groups and function != "batch_norm"
    others = (0, 1) if on_rows else (0, 2)
    slices = (batch * groups, -1) if groups else (-1, width) if on_rows else SHAPE
    over = others if slices is SHAPE else 1
    weight, bias = np.expand_dims(weight, others), np.expand_dims(bias, others)
    eps = {"l2_normalize": 0.0, "rms_norm": 1e-6}.get(function, 1e-5)
    average = np.sum if function == "l2_normalize" else np.mean

    def centred(values: Array) -> Array:
        values = values.astype(np.float64).reshape(slices)
        if function in ("rms_norm", "l2_normalize"):
            return values
        return values - values.mean(axis=over, keepdims=True)

    deviation, g = centred(x), centred(dy * weight.astype(np.float64))
    std = np.sqrt(average(deviation**2, axis=over, keepdims=True) + eps)
    xhat = deviation / std
    dx = (g - xhat * average(g * xhat, axis=over, keepdims=True)) / std
    xhat, dx = xhat.reshape(SHAPE), dx.reshape(SHAPE)
    return [xhat * weight + bias, dx, (dy * xhat).sum(others), dy.sum(others, np.float64)]


def _defined(x: Array, dy: Array) -> dict[str, tuple[Array, Array]]:
    """Return y and dx of the functions that are only a definition."""
    total = functools.partial(np.sum, axis=-1, keepdims=True)
    log, length = np.log(total(np.exp(x))), total(abs(x))
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    p, unit, scaled = np.exp(x - log), x / length, (x - low) / (high - low)
    ends = ((x == high, scaled), (x == low, 1 - scaled))
    to_ends = sum(ties / total(ties) * total(dy * part) for ties, part in ends)
    return {
        "softmax": (p, p * (dy - total(dy * p))),
        "log_softmax": (x - log, dy - p * total(dy)),
        "logsumexp": (log[..., 0], p * dy[..., :1]),
        "l1_normalize": (unit, (dy - np.sign(x) * total(dy * unit)) / length),
        "minmax_scale": (scaled, (dy - to_ends) / (high - low)),
    }


def _checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    normal: Callable[..., Array] = functools.partial(rng.standard_normal, dtype=np.float32)
    term, residual, dy = normal((3, *SHAPE))
    x = term + residual
    for function in ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm"):
        on_rows = function in ("layer_norm", "rms_norm")
        weight, bias = normal((2, SHAPE[2] if on_rows else SHAPE[1]))
        arguments: dict[str, Any] = {"x": x, "weight": weight, "bias": bias}
        if function == "group_norm":
            arguments["num_groups"] = GROUPS
        y, *gradients = _exact(function, x, dy, weight, bias)
        yield Check(function, arguments, [y])
        if on_rows:
            yield Check(f"add_{function}", arguments | {"x": term, "residual": residual}, [y, x])
        yield Check(f"{function}_backward", arguments | {"dy": dy}, gradients)
    wide = x.astype(np.float64)
    mean, var = wide.mean(-1), wide.var(-1)
    yield Check("moments", {"x": x}, [mean, var])
    yield Check("summarize", {"x": x}, [np.full_like(mean, SHAPE[-1]), mean, var])
    yield Check("standardize", {"x": x}, [(wide - mean[..., None]) / np.sqrt(var)[..., None]])
    yield Check("l2_norm", {"x": x}, [np.linalg.norm(wide, axis=-1)])
    y, dx, _, _ = _exact("l2_normalize", x, dy, np.ones(1), np.zeros(1))
    yield Check("l2_normalize", {"x": x}, [y])
    yield Check("l2_normalize_backward", {"x": x, "dy": dy}, [dx])
    yield Check("elementwise", {"x": x, "steps": "tanh"}, [np.tanh(wide)])
    dx = dy / np.cosh(wide) ** 2
    yield Check("elementwise_backward", {"x": x, "dy": dy, "steps": "tanh"}, [dx])
    for function, (y, dx) in _defined(wide, dy.astype(np.float64)).items():
        yield Check(function, {"x": x}, [y])
        yield Check(f"{function}_backward", {"x": x, "dy": dy if y.ndim == 3 else dy[..., 0]}, [dx])


@functools.cache
def by_name() -> dict[str, Check]:
    return {check.function: check for check in _checks()}


def measure(function: str, backend: Backend) -> Figures:
    check = by_name()[function]
    arrays = {name: a for name, a in check.arguments.items() if isinstance(a, np.ndarray)}
    arguments = check.arguments | {name: backend.put(array) for name, array in arrays.items()}
    seconds = np.inf
    for _ in range(REPEATS):
        start = time.perf_counter()
        returned = getattr(xnorm, function)(**arguments)
        backend.wait(arguments["x"])
        seconds = min(seconds, time.perf_counter() - start)

    results = [backend.get(a) for a in (returned if isinstance(returned, tuple) else (returned,))]
    pairs = zip(results, check.expected, strict=True)
    error = np.max([abs(result - wanted).max() / abs(wanted).max() for result, wanted in pairs])
    return Figures(error, seconds, sum(array.nbytes for array in (*arrays.values(), *results)))
