"""The cost of a result that xnorm allocates: the call's time, as a multiple of that with `out=`."""

import itertools
from functools import partial

import numpy as np
import torch

import xnorm

ALIVE = 8  # results at once, as the layers of a network leave them for its backward pass


def row(case, call, outs, bench):
    runs = {"out=": lambda: [call(out=out) for out in outs], "new": lambda: [call() for _ in outs]}
    times = bench.times(runs)
    return {
        "Case": case,
        "With out=, ms": f"{1e3 * times['out='] / len(outs):.2f}",
        "Allocating": f"{times['new'] / times['out=']:.2f}×",
    }


def run(bench):
    sizes = [4] if bench.small else [1, 4, 16, 32, 64, 256]
    for library, mib in itertools.product((np, torch), sizes):
        x = library.asarray(np.random.default_rng(0).random((256 * mib, 1024), np.float32))
        weight = library.ones(1024, dtype=x.dtype)
        forward = partial(xnorm.layer_norm, x, weight)
        cases = {"forward": (forward, 1)}
        if library is np:
            cases["backward"] = partial(xnorm.layer_norm_backward, x.copy(), x, weight), 1
        if mib <= 64:
            cases[f"forward, {ALIVE} alive"] = forward, ALIVE
        for name, (call, count) in cases.items():
            if bench.wants(case := f"{library.__name__} LayerNorm {name}, {mib} MiB"):
                yield row(case, call, [library.empty_like(x) for _ in range(count)], bench)
