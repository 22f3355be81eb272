"""Each library's error on inputs that are hard for a normalization."""

import argparse
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import xnorm

from . import report
from .cases import DTYPES
from .devices import Host
from .peers.ort import Graph, OnnxRuntime
from .peers.plain import Jax
from .peers.pytorch import Eager, to_array, to_tensor

GROUPS = 2
EPS = {"layer_norm": 1e-5, "group_norm": 1e-5, "rms_norm": 1e-6, "l2_normalize": 1e-12}
GRADIENTS = ("dx", "dweight", "dbias")


@dataclass
class Problem:
    """A call with a weight of ones and a bias of zeros. Given `dy`, a gradient is judged."""

    kind: str
    description: str
    function: str
    x: np.ndarray
    axis: int = -1
    eps: float | None = None
    dy: np.ndarray | None = None
    gradient: str = "dx"
    expected: object = None

    def __post_init__(self):
        if self.eps is None:
            self.eps = EPS[self.function]
        if self.expected is None:
            self.expected = self.exact()

    @property
    def parameters(self):
        if self.function == "l2_normalize":
            return []
        weight = np.ones(self.x.shape[self.axis], self.x.dtype)
        return [weight] if self.function == "rms_norm" else [weight, np.zeros_like(weight)]

    def exact(self):
        x, axis = self.x.astype(np.float64), self.axis
        if self.function == "l2_normalize":
            return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), self.eps)
        if self.function == "group_norm":
            x, axis = x.reshape(len(x), GROUPS, -1), -1
        if self.function != "rms_norm":
            x = x - x.mean(axis, keepdims=True)
        return (x / np.sqrt((x * x).mean(axis, keepdims=True) + self.eps)).reshape(self.x.shape)


def problems(longest):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

    def row(*values, dtype="float32"):
        return np.array([values], dtype)

    half = partial(row, dtype="float16")
    layer, rms, l2 = "layer_norm", "rms_norm", "l2_normalize"
    image = np.moveaxis(normal((2, 64, 64, 8)) + 1000, -1, 1)
    outlier = normal((1, 4096))
    outlier[0, 0] = 1e4
    tall = normal((longest // 40, 4)) + 100
    narrow = normal((4096, 8)).astype(DTYPES["bfloat16"])
    below_eps = {"eps": 1.0, "dy": row(1, 0), "expected": [1, 0]}
    ones = {"dy": np.ones_like(narrow), "gradient": "dbias", "expected": 4096}
    single = {"dy": normal((4096, 1)), "gradient": "dweight", "expected": 0}
    return [
        Problem("Large mean", "[40000, 40001, 40002, 40003]", layer, row(*range(40000, 40004))),
        Problem("Large mean", "normal + 1000, channels last", "group_norm", image, axis=1),
        Problem("Outlier first", "1e4, then 4095 normal values", layer, outlier),
        Problem("Constant slice", "256 copies of 1234.567", layer, row(*[1234.567] * 256)),
        Problem("Overflow", "[1e30, −1e30]", layer, row(1e30, -1e30)),
        Problem("Overflow", "float16 [600, 800]", rms, half(600, 800)),
        Problem("Overflow", "float16 [60000, 60000]", l2, half(60000, 60000)),
        Problem("Underflow", "[3e-30, 4e-30], eps=0", l2, row(3e-30, 4e-30), eps=0.0),
        Problem("Zero vector", "float16 [0, 0]", l2, half(0, 0)),
        Problem("Below eps", "dx at [0.3, 0.4], eps=1", l2, row(0.3, 0.4), **below_eps),
        Problem("Long sums", f"{longest:,} of normal + 100", layer, normal((1, longest)) + 100),
        Problem("Long sums", f"axis 0 of {tall.shape}, normal + 100", layer, tall, axis=0),
        Problem("Parameter sums", "dbias of 4096 bfloat16 ones", layer, narrow, **ones),
        Problem("Slice of one", "dweight, normal + 100", layer, normal((4096, 1)) + 100, **single),
    ]


def with_xnorm(problem):
    grouped = problem.function == "group_norm"
    arguments = [problem.x, *[GROUPS] * grouped, *problem.parameters]
    options = {"eps": problem.eps, "channel_axis" if grouped else "axis": problem.axis}
    if problem.dy is None:
        return getattr(xnorm, problem.function)(*arguments, **options)
    result = getattr(xnorm, f"{problem.function}_backward")(problem.dy, *arguments, **options)
    return getattr(result, problem.gradient) if problem.parameters else result


def with_pytorch(problem):
    leaves = [to_tensor(a).requires_grad_() for a in (problem.x, *problem.parameters)]
    x, *parameters = leaves
    if problem.function == "group_norm":
        y = functional.group_norm(x, GROUPS, *parameters, problem.eps)
    elif problem.function == "l2_normalize":
        y = functional.normalize(x, dim=problem.axis, eps=problem.eps)
    else:
        x, function = x.movedim(problem.axis, -1), getattr(functional, problem.function)
        y = function(x, x.shape[-1:], *parameters, problem.eps).movedim(-1, problem.axis)
    if problem.dy is not None:
        y = torch.autograd.grad(y, leaves, to_tensor(problem.dy))[GRADIENTS.index(problem.gradient)]
    return to_array(np, y)


def with_onnx_runtime(problem):
    if problem.dy is not None:
        return None
    graph, options = Graph(), {"epsilon": problem.eps}
    axis = 1 if problem.function == "group_norm" else -1
    x = np.ascontiguousarray(np.moveaxis(problem.x, problem.axis, axis))
    operator, attributes = {
        "layer_norm": ("LayerNormalization", options),
        "rms_norm": ("RMSNormalization", options),
        "group_norm": ("GroupNormalization", options | {"num_groups": GROUPS}),
        "l2_normalize": ("LpNormalization", {"p": 2}),
    }[problem.function]
    name = graph.add(operator, "x", *problem.parameters, **attributes)
    (y,) = graph.session({"x": x}, {name: x}, xnorm.get_num_threads()).run(None, {"x": x})
    return np.moveaxis(y, axis, problem.axis)


def with_jax(jax, problem):
    jnp, axis, eps = jax.numpy, problem.axis, problem.eps

    def forward(x, weight=None, bias=None):
        if problem.function == "l2_normalize":
            return x / jnp.maximum(jnp.linalg.norm(x, axis=axis, keepdims=True), eps)
        if problem.function == "rms_norm":
            return x * jax.lax.rsqrt((x * x).mean(axis, keepdims=True) + eps)
        if problem.function == "group_norm":
            return jax.nn.standardize(x.reshape(len(x), GROUPS, -1), epsilon=eps).reshape(x.shape)
        y = jax.nn.standardize(x, axis, epsilon=eps)
        return y if weight is None else y * weight + bias

    def backward(dy, *arguments):
        return jax.vjp(forward, *arguments)[1](dy)[GRADIENTS.index(problem.gradient)]

    if problem.dy is None:
        return jax.jit(forward)(problem.x)
    return jax.jit(backward)(problem.dy, problem.x, *problem.parameters)


def cell(result, expected):
    if result is None:
        return "–"
    error = abs(np.asarray(result).astype(np.float64) - expected).max()
    if np.isnan(error):
        return "NaN"
    return f"{error:.0e}" if 0 < error < 0.01 else f"{error:.4g}" if error > 100 else f"{error:.2g}"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.errors", description=__doc__)
    parser.add_argument("--longest", type=int, default=40_000_000, help="the longest slice")
    longest = parser.parse_args(arguments).longest
    host = Host()
    peers = [Eager(host), OnnxRuntime(host), Jax(host)]
    functions = [with_pytorch, with_onnx_runtime, partial(with_jax, peers[-1].jax)]
    libraries = {"xnorm": with_xnorm} | {p.name: f for p, f in zip(peers, functions, strict=True)}
    rows = [
        {"Kind": problem.kind, "Function": f"`{problem.function}`", "Input": problem.description}
        | {name: cell(run(problem), problem.expected) for name, run in libraries.items()}
        for problem in problems(longest)
    ]
    note = (
        "The largest absolute error against float64, for float32 input unless a row says otherwise."
        " ONNX Runtime has no backward pass, and its LpNormalization has no eps. JAX runs"
        " `jax.nn.standardize`, and for RMS and L2 the plain formula in the input's dtype."
    )
    print(report.setting(host, peers), report.table(rows), note, sep="\n\n")


if __name__ == "__main__":
    main()
