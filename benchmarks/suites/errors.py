"""Each library's largest error against float64, on inputs that are hard for a normalization."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .. import expressions
from ..cases import DTYPES, GROUPS, Case
from ..contenders import xnorm_contenders
from ..peers.ort import OnnxRuntime
from ..peers.pytorch import Eager


class Problem(NamedTuple):
    """A call with a weight of ones and a bias of zeros. x has a case's stored shape."""

    kind: str
    description: str
    function: str
    x: np.ndarray
    eps: float | None = None
    dy: np.ndarray | None = None
    result: str = "y"
    expected: object = None
    """Of a gradient. That of y is found in float64."""


def problems(longest):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

    def row(*values, dtype="float32"):
        return np.array([values], dtype)

    half = partial(row, dtype="float16")
    layer, rms, l2 = "layer_norm", "rms_norm", "l2_normalize"
    image = normal((2, 64, 64, 4 * GROUPS)) + 1000
    outlier = normal((1, 4096))
    outlier[0, 0] = 1e4
    tall = normal((1, longest // 40, 4, 1)) + 100
    narrow = normal((4096, 8)).astype(DTYPES["bfloat16"])
    below_eps = {"eps": 1.0, "dy": row(1, 0), "result": "dx", "expected": [1, 0]}
    ones = {"dy": np.ones_like(narrow), "result": "dbias", "expected": 4096}
    single = {"dy": normal((4096, 1)), "result": "dweight", "expected": 0}
    return [
        Problem("Large mean", "[40000, 40001, 40002, 40003]", layer, row(*range(40000, 40004))),
        Problem("Large mean", "normal + 1000, channels last", "group_norm", image),
        Problem("Outlier first", "1e4, then 4095 normal values", layer, outlier),
        Problem("Constant slice", "256 copies of 1234.567", layer, row(*[1234.567] * 256)),
        Problem("Overflow", "[1e30, −1e30]", layer, row(1e30, -1e30)),
        Problem("Overflow", "float16 [600, 800]", rms, half(600, 800)),
        Problem("Overflow", "float16 [60000, 60000]", l2, half(60000, 60000)),
        Problem("Underflow", "[3e-30, 4e-30], eps=0", l2, row(3e-30, 4e-30), eps=0.0),
        Problem("Zero vector", "float16 [0, 0]", l2, half(0, 0)),
        Problem("Below eps", "dx at [0.3, 0.4], eps=1", l2, row(0.3, 0.4), **below_eps),
        Problem("Long sums", f"{longest:,} of normal + 100", layer, normal((1, longest)) + 100),
        Problem("Long sums", f"axis 0 of {tall.shape[1:3]}, normal + 100", layer, tall),
        Problem("Parameter sums", "dbias of 4096 bfloat16 ones", layer, narrow, **ones),
        Problem("Slice of one", "dweight, normal + 100", layer, normal((4096, 1)) + 100, **single),
    ]


def as_case(problem):
    """The case and its inputs. GroupNorm's x is channels last."""
    x, backward, last = problem.x, problem.dy is not None, problem.function == "group_norm"
    shape = np.moveaxis(x, -1, 1).shape if last else x.shape
    case = Case("", problem.function, x.dtype.name, shape, backward, last, given_eps=problem.eps)
    parameters = {"weight": np.ones(shape[1], x.dtype), "bias": np.zeros(shape[1], x.dtype)}
    inputs = {"x": x, "dy": problem.dy} if backward else {"x": x}
    return case, inputs | {name: parameters[name] for name in case.parameters}


def with_jax(case, inputs):
    """JAX's own `standardize`. The formula that is timed is a more careful one."""

    def forward(x, weight=1, bias=0):
        if case.function == "l2_normalize":
            return x / jax.numpy.maximum(jax.numpy.linalg.norm(x, axis=1, keepdims=True), case.eps)
        if case.function == "rms_norm":
            return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + case.eps)
        if case.grouped:
            groups = case.as_nchw(x).reshape(len(x), GROUPS, -1)
            return case.as_stored(jax.nn.standardize(groups, epsilon=case.eps).reshape(case.shape))
        return jax.nn.standardize(x, 1, epsilon=case.eps) * weight + bias

    if not case.backward:
        return [jax.jit(forward)(inputs["x"])]
    backward = jax.jit(lambda x, dy, *parameters: jax.vjp(forward, x, *parameters)[1](dy))
    return backward(*inputs.values())


def cell(result, expected):
    error = abs(np.asarray(result).astype(np.float64) - expected).max()
    if np.isnan(error):
        return "NaN"
    return f"{error:.0e}" if 0 < error < 0.01 else f"{error:.4g}" if error > 100 else f"{error:.2g}"


def row(problem, peers, bench):
    case, inputs = as_case(problem)
    expected = problem.expected
    if expected is None:
        (expected,) = expressions.forward(np, case, "float64", problem.x.astype(np.float64))
    contenders = xnorm_contenders(case, inputs, bench.device)[:1]
    contenders += [each for peer in peers for each in peer.contenders(case, inputs)]
    results = {each.name: each.results(each.run()) for each in contenders}
    if bench.takes("JAX"):
        results["JAX"] = with_jax(case, inputs)
    index = case.results.index(problem.result)
    cells = {"Kind": problem.kind, "Function": f"`{case.function}`", "Input": problem.description}
    return cells | {name: cell(found[index], expected) for name, found in results.items()}


def run(bench):
    peers = [peer(bench.device) for peer in (Eager, OnnxRuntime) if bench.takes(peer.name)]
    for problem in problems(4000 if bench.small else 40_000_000):
        if bench.wants(problem.kind):
            yield row(problem, peers, bench)
