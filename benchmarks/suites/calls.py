"""What a small call costs the CPU: against PyTorch's own, and over many shapes.

Without a GPU, the CUDA way in runs with its driver stubbed out, which leaves only Python's share.
"""

import importlib.util
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import numpy as np
import torch

import xnorm
import xnorm.torch
from xnorm._core import plan

from .. import report, timing
from ..contenders import XNORM
from ..devices import Host

ON_GPU = True
ROWS, WIDTH = 8, 768
STUBBED = "launch stubbed"


def rounds(bench):
    return max(1, round(5 * bench.seconds))


def medians(runs, bench, contexts=None):
    """By the host's clock, since a GPU runs these kernels sooner than Python can launch them."""
    return timing.medians(runs, Host(), bench.seconds, rounds(bench), contexts)


@contextmanager
def as_cuda():
    from tests.support import stand_ins

    with stand_ins.driver_stubbed_out(), stand_ins.cpu_tensors_as_cuda():
        yield


def step(module, leaves, dy):
    y = module(leaves[0])
    return torch.autograd.grad(y, leaves, dy) if y.requires_grad else y


def modules(bench, stubs):
    x = torch.randn(ROWS, WIDTH, device=bench.device.torch_name)
    ours, theirs = (home.LayerNorm(WIDTH, device=x.device) for home in (xnorm.torch, torch.nn))
    torch.testing.assert_close(ours(x), theirs(x))
    ways = {XNORM: ours, "torch.nn": theirs} | ({STUBBED: ours} if stubs else {})
    for label, trains in {"inference": False, "training": True}.items():
        if bench.wants(case := f"LayerNorm module, {label}, {ROWS}×{WIDTH}"):
            leaf = x.detach().requires_grad_(trains)
            runs = {name: partial(step, m, [leaf, *m.parameters()], x) for name, m in ways.items()}
            with torch.set_grad_enabled(trains):
                times = medians(runs, bench, {STUBBED: as_cuda})
            stubbed = times.pop(STUBBED, None)
            extra = {f"As CUDA, {STUBBED}, µs": report.microseconds(stubbed)} if stubbed else {}
            yield report.ratios(case, times) | extra


def each_in_turn(arrays):
    for x in arrays:
        xnorm.layer_norm(x)


def first_calls(new):
    """The whole first call, each way, at each batch and sequence length that no plan is for."""
    plan.forget_all()
    weight = new(64)
    for x in (new((batch, length, 64)) for batch in range(1, 5) for length in range(2, 40)):
        start = time.perf_counter()
        _, stats = xnorm.layer_norm(x, weight, weight, return_stats=True)
        middle = time.perf_counter()
        xnorm.layer_norm_backward(x, x, weight, weight, stats=stats)
        yield middle - start, time.perf_counter() - middle


def functions(new, bench):
    """The seconds of each kind of call. Tiny shapes leave the kernels nothing to hide."""
    x, out, weight = new((ROWS, WIDTH)), new((ROWS, WIDTH)), new(WIDTH)
    _, stats = xnorm.layer_norm(x, return_stats=True)
    runs = {
        "Forward": partial(xnorm.layer_norm, x, weight, weight),
        "With `out=`": partial(xnorm.layer_norm, x, weight, weight, out=out),
        "Backward": partial(xnorm.layer_norm_backward, x, x, weight, weight, stats=stats),
    }
    times = medians(runs, bench)

    count = 40 if bench.small else 4000
    many = [new((1 + i % 20, 16 + i // 20)) for i in range(count)]
    middle = [new((10, 16 + count // 40)) for _ in many]
    runs = {"One tiny shape": middle, f"{count} in turn": many}
    runs = {name: partial(each_in_turn, arrays) for name, arrays in runs.items()}
    times |= {name: seconds / count for name, seconds in medians(runs, bench).items()}

    firsts = [pair for _ in range(rounds(bench)) for pair in first_calls(new)]
    times["A new batch size"], times["Its backward"] = map(median, zip(*firsts, strict=True))
    return times


def run(bench):
    on_gpu = bench.device.name == "cuda"
    # The stubs know the insides of this checkout's xnorm alone.
    stubs = not on_gpu and not bench.xnorm and importlib.util.find_spec("cupy")
    yield from modules(bench, stubs)
    libraries = {
        "NumPy": (partial(np.ones, dtype=np.float32), nullcontext),
        "Tensors": (partial(torch.ones, device=bench.device.torch_name), nullcontext),
    }
    if on_gpu:
        libraries["CuPy"] = partial(bench.device.xp.ones, dtype=np.float32), nullcontext
    elif stubs:
        empty = partial(importlib.import_module("cupy").empty, dtype=np.float32)
        libraries[f"CuPy, {STUBBED}"] = empty, as_cuda
    for name, (new, context) in libraries.items():
        if bench.wants(name):
            with context():
                cells = {kind: report.microseconds(t) for kind, t in functions(new, bench).items()}
            yield {"`layer_norm`, µs": name} | cells
