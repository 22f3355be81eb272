"""Time xnorm.torch's modules against torch.nn's, forward and backward, amid other PyTorch work.

Each pass directly follows PyTorch's own kernels, whose threads are then still spinning.
"""

import argparse
import time
from statistics import median

import torch

import xnorm.torch

from . import agreement, report
from .cases import Case
from .devices import Host
from .peers.pytorch import Eager, to_array, to_tensor

MODULES = {"LayerNorm": "layer_norm", "RMSNorm": "rms_norm"}
LIBRARIES = {"xnorm.torch": xnorm.torch, "torch.nn": torch.nn}


def step(module, x, dy, matrix):
    """dx, the seconds of the module's two passes, and those of the whole step."""
    marks = [time.perf_counter()]

    def mark(result):
        marks.append(time.perf_counter())
        return result

    def other_work(tensor):
        matrix @ matrix
        return mark(tensor.clone())

    x = other_work(x).requires_grad_()
    y = mark(module(x))
    dx, *_ = mark(torch.autograd.grad(y, [x, *module.parameters()], other_work(dy)))
    other_work(dx)
    return dx, marks[2] - marks[1] + marks[4] - marks[3], marks[5] - marks[0]


def compare(kind, case, host, seconds):
    inputs = host.inputs(case)
    x, dy, *parameters = map(to_tensor, inputs.values())
    matrix = torch.randn(512, 512)
    expected = agreement.reference(case, inputs, host)[0]
    modules = {}
    for name, library in LIBRARIES.items():
        modules[name] = getattr(library, kind)(case.shape[1], eps=case.eps, dtype=x.dtype)
        modules[name].load_state_dict(dict(zip(case.parameters, parameters, strict=True)))
        dx = to_array(host.xp, step(modules[name], x, dy, matrix)[0])
        if not agreement.error(case, dx, expected, host) <= agreement.tolerance(case):
            raise SystemExit(f"{name}.{kind} gives a wrong dx on {case.name}")

    samples = []
    end = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append([t for module in modules.values() for t in step(module, x, dy, matrix)[1:]])
    ours, our_step, theirs, their_step = map(median, zip(*samples, strict=True))
    return {
        "Forward + backward": f"{kind} {case.dtype} {case.shape[0]}×{case.shape[1]}",
        "xnorm.torch, µs": report.microseconds(ours),
        "torch.nn, µs": report.microseconds(theirs),
        "Ratio": report.times(theirs / ours),
        "Ratio with the other work": report.times(their_step / our_step),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modules", description=__doc__)
    parser.add_argument("--rows", type=int, default=8192, help="of width 1024 (default: 8192)")
    parser.add_argument("--seconds", type=float, default=5, help="for each case (default: 5)")
    options = parser.parse_args(arguments)
    host = Host()
    print(report.setting(host, [Eager(host)]), end="\n\n")
    shape = (options.rows, 1024)
    rows = [
        compare(kind, Case("rows", function, dtype, shape, backward=True), host, options.seconds)
        for kind, function in MODULES.items()
        for dtype in ("float32", "bfloat16")
    ]
    print(report.table(rows))


if __name__ == "__main__":
    main()
