"""Steps in plain Python: against the built-in step, against PyTorch, and the cost of making one."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import xnorm
from xnorm import post

from .. import report, timing
from ..blocks import Block, compare
from ..devices import Host

ON_GPU = True
SHAPE, WIDTH = (2048, 768), (768,)

SILUS = {
    "v * sigmoid(v)": lambda v: v * v.__array_namespace__().sigmoid(v),
    "v / (1 + exp(-v))": lambda v: v / (1 + np.exp(-v)),
}


def snake(v, alpha):
    return v + torch.sin(alpha * v) ** 2 / alpha


def dynamic_tanh(v, alpha, weight, bias):
    return torch.tanh(alpha * v) * weight + bias


def ten_operations(v):
    return 0.5 * v * (1 + np.tanh(0.8 * (v + 0.045 * v * v * v))) + 1


BLOCKS = [
    Block(
        "LayerNorm + Snake",
        [SHAPE, WIDTH, WIDTH, WIDTH],
        lambda x, w, b, alpha: xnorm.layer_norm(x, w, b, post=post.function(snake, alpha)),
        lambda x, w, b, alpha: snake(functional.layer_norm(x, WIDTH, w, b), alpha),
        "float32",
        "training",
    ),
    Block(
        "Dynamic Tanh",
        [SHAPE, (1,), WIDTH, WIDTH],
        lambda x, *operands: xnorm.elementwise(x, post.function(dynamic_tanh, *operands)),
        dynamic_tanh,
        "float32",
        "training",
    ),
]


def spelled_out(bench):
    """Each ratio is the user's function's time over the built-in step's."""
    shape = (2, *WIDTH) if bench.small else SHAPE
    x, w = (torch.randn(one, device=bench.device.torch_name) for one in (shape, WIDTH))
    calls = {
        "forward": partial(xnorm.layer_norm, x, w, w),
        "backward": partial(xnorm.layer_norm_backward, torch.randn_like(x), x, w, w),
    }
    for passes, call in calls.items():
        rows = bench.compare(
            f"LayerNorm {passes} float32 {shape[0]}×{shape[1]}",
            partial(call, post="silu"),
            {name: partial(call, post=post.function(f)) for name, f in SILUS.items()},
            partial(torch.testing.assert_close, rtol=1e-4, atol=1e-3),
        )
        yield from (report.headed("The built-in SiLU", row) for row in rows)


def making(bench):
    x, w = np.ones((8, *WIDTH), np.float32), np.ones(WIDTH, np.float32)
    runs = {
        "call": partial(xnorm.layer_norm, x, w, w),
        "Making a step of ten operations": partial(post.function, ten_operations),
    }
    if bench.wants(case := f"LayerNorm float32 8×{WIDTH[0]}"):
        times = timing.medians(runs, Host(), bench.seconds)
        yield report.headed("A small call", report.ratios(case, times))


def run(bench):
    yield from spelled_out(bench)
    yield from compare(BLOCKS, bench)
    yield from making(bench)
