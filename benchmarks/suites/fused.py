"""Plain functions under `xnorm.fuse`, against the same functions in each peer.

Forward, xnorm gets NumPy arrays, or CuPy's on a GPU. Training is on tensors, with every gradient.
"""

import statistics
from functools import partial

import jax
import numpy as np
import scipy.special
import torch

import xnorm

from .. import report
from ..functions import FUNCTIONS, LAYER_NORM
from ..peers.pytorch import Compiled, Eager, compiled

ON_GPU = True
JAX = "JAX"


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(theirs, ours):
    for a, b in zip(as_tuple(theirs), as_tuple(ours), strict=True):
        a, b = (torch.from_dlpack(v.detach() if torch.is_tensor(v) else v) for v in (a, b))
        # A peer's float32 sum of a gradient over the whole of x is only this good.
        if not (a - b).abs().max() <= 5e-3 * a.abs().max():
            raise SystemExit("xnorm differs from a peer")


def trained(f, dy, tensors):
    results = as_tuple(f(*tensors))
    return results + torch.autograd.grad(results, tensors, [dy] * len(results))


def trained_by_jax(f, dy, *arrays):
    results, backward = jax.vjp(lambda *given: as_tuple(f(*given)), *arrays)
    return results + backward((dy,) * len(results))


def in_jax(f, arrays):
    run, arrays = jax.jit(f), [*map(jax.numpy.asarray, arrays)]
    return lambda: jax.block_until_ready(run(*arrays))


class Inputs:
    def __init__(self, function, bench, batch=None):
        rng, device = np.random.default_rng(0), bench.device
        self.plain = function.arguments(rng, 4 if bench.small else batch)
        self.dy = rng.standard_normal(self.plain[0].shape, np.float32)
        self.arrays = [*map(device.xp.asarray, self.plain)]
        self.tensors = [torch.tensor(a, device=device.torch_name) for a in self.plain]
        self.leaves = [tensor.detach().requires_grad_() for tensor in self.tensors]
        self._dy = torch.tensor(self.dy, device=device.torch_name)

    def forward(self, f):
        return partial(f, *self.tensors)

    def training(self, f):
        return partial(trained, f, self._dy, self.leaves)


def against_peers(function, passes, bench):
    given, f = Inputs(function, bench), function.f
    on_tensors, peers = getattr(given, passes), {}
    if passes == "forward":
        ours, peers["NumPy"] = (partial(way, *given.arrays) for way in (xnorm.fuse(f), f))
    else:
        ours = on_tensors(xnorm.fuse(f))
    peers[Eager.name] = on_tensors(f)
    if bench.takes(Compiled.name):
        peers[Compiled.name] = on_tensors(compiled(f))
    if bench.device.name == "host" and passes == "forward":
        peers[JAX] = in_jax(f, given.plain)
    elif bench.device.name == "host":
        peers[JAX] = in_jax(partial(trained_by_jax, f), [given.dy, *given.plain])
    return bench.compare(f"{function.name} {passes}", ours, peers, check)


def against_built_ins(bench):
    given = Inputs(FUNCTIONS[0], bench)
    for passes in ("forward", "training"):
        on_tensors = getattr(given, passes)
        peers = {"`torch.softmax`": on_tensors(partial(torch.softmax, dim=-1))}
        if passes == "forward" and bench.device.name == "host":
            peers["SciPy"] = partial(scipy.special.softmax, *given.arrays, axis=-1)
        yield from bench.compare(
            f"`xnorm.softmax` {passes}", on_tensors(xnorm.softmax), peers, check
        )
    given = Inputs(LAYER_NORM, bench)
    for passes in ("forward", "training"):
        on_tensors = getattr(given, passes)
        ours, peers = (
            on_tensors(xnorm.fuse(LAYER_NORM.f)),
            {"`layer_norm`": on_tensors(xnorm.layer_norm)},
        )
        yield from bench.compare(f"LayerNorm, spelled out, {passes}", ours, peers, check)


def small_calls(bench):
    """x has 8×768 elements, or as near as its sample's shape allows."""
    for function in FUNCTIONS:
        if len(function.sample) == 1:
            shapes = tuple(shape and (768,) for shape in function.others)
            function = function._replace(sample=(768,), others=shapes)
        arrays = Inputs(function, bench, 8 if len(function.sample) == 1 else 1).arrays
        ours, peers = (
            partial(xnorm.fuse(function.f), *arrays),
            {"NumPy": partial(function.f, *arrays)},
        )
        yield from bench.compare(f"{function.name}, small", ours, peers, check)


def run(bench):
    Eager(bench.device)  # sets PyTorch's threads
    for passes in ("forward", "training"):
        ratios = []
        for function in FUNCTIONS:
            if bench.wants(f"{function.name} {passes}"):
                (row,) = against_peers(function, passes, bench)
                if found := [float(cell[:-1]) for cell in [*row.values()][2:]]:
                    ratios.append(min(found))
                    row["Ratio"] = report.times(min(found))
                yield row
        if ratios:
            mean = report.times(statistics.geometric_mean(ratios))
            yield f"{passes.title()}, the geometric mean of {len(ratios)} ratios is {mean}."
    yield from (report.headed("Built in", row) for row in against_built_ins(bench))
    yield from (report.headed("Small calls", row) for row in small_calls(bench))
