"""A block of a model, on tensors, against the faster of eager PyTorch and torch.compile."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from . import report
from .contenders import FLOOR, XNORM
from .peers.pytorch import Compiled, Eager, compiled

UNFUSED = "Unfused"
CALLS_IN_A_GRAPH = 20


@dataclass(frozen=True)
class Block:
    """`ours` and `theirs` take tensors of these shapes, x first, and return one or a tuple."""

    title: str
    shapes: list[tuple[int, ...]]
    ours: Callable
    theirs: Callable
    dtype: str = "bfloat16"
    passes: str = "forward"
    """Or "backward", or "training" for both. Every argument gets its gradient."""
    channels_last: bool = False
    unfused: Callable | None = None
    """xnorm's plain norm, with PyTorch's operations around it."""
    copies: float | None = None
    """The memory floor, in copies of x."""
    arranged: Callable | None = None
    """From random arguments to those that the block needs."""
    exact: Callable | None = None
    """What the results are checked against, in place of `theirs`."""
    decoded: Callable | None = None
    """From quantized results to floats."""
    tolerance: float | None = None
    """Of a result's largest value, where its format is coarser than the dtype."""
    random: bool = False
    """PyTorch draws other numbers than xnorm, so its results are not checked."""

    @property
    def name(self):
        shape = "×".join(map(str, self.shapes[0])) + " channels last" * self.channels_last
        return f"{self.title} {self.passes} {self.dtype} {shape}"

    def small(self):
        """With a batch of 2, and images of at most 8×8."""
        batch = self.shapes[0][0]
        shapes = [(2, *s[1:]) if len(s) > 1 and s[0] == batch else s for s in self.shapes]
        shapes = [(*s[:2], min(s[2], 8), min(s[3], 8)) if len(s) == 4 else s for s in shapes]
        return replace(self, shapes=shapes)


def compare(blocks, bench, in_graphs=False):
    """Yield a row for each block that is wanted, with a ratio to each other way to run it."""
    for block in blocks:
        if bench.wants(block.name):
            yield _row(block.small() if bench.small else block, bench, in_graphs)


def _row(block, bench, in_graphs):
    others = {Eager.name: block.theirs, UNFUSED: block.unfused}
    ways = {XNORM: block.ours} | {n: way for n, way in others.items() if way and bench.takes(n)}
    if bench.takes(Compiled.name):
        ways[Compiled.name] = compiled(block.theirs)
    # A backward pass runs on its forward pass's stream, which must be the one that is captured.
    stream = torch.cuda.Stream() if in_graphs else None
    with torch.cuda.stream(stream) if in_graphs else nullcontext():
        dy, arguments = inputs(block, bench.device.torch_name)
        _check(block, ways, dy, arguments)
        runs = {name: _prepared(block, way, dy, arguments) for name, way in ways.items()}
        if block.copies:
            runs[FLOOR] = partial(torch.empty_like(dy).copy_, arguments[0])
    if in_graphs:
        graphs = {name: _captured(run, stream) for name, run in runs.items()}
        times = {name: time / CALLS_IN_A_GRAPH for name, time in bench.times(graphs).items()}
    else:
        times = bench.times(runs)
    if block.copies:
        times[FLOOR] *= block.copies
    row = report.ratios(block.name, times)
    if peers := [times[name] for name in (Eager.name, Compiled.name) if name in times]:
        row["Ratio"] = report.times(min(peers) / times[XNORM])
    return row


def inputs(block, device):
    """dy and the arguments. Those smaller than x are positive, as a variance must be."""
    like = {"dtype": getattr(torch, block.dtype), "device": device}
    layout = torch.channels_last if block.channels_last else torch.contiguous_format

    def random(shape):
        if shape == block.shapes[0]:
            return torch.randn(shape, **like).contiguous(memory_format=layout)
        return torch.rand(shape, **like) + 0.5

    dy, *arguments = map(random, [block.shapes[0], *block.shapes])
    return dy, block.arranged(*arguments) if block.arranged else arguments


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _prepared(block, way, dy, arguments):
    """The block's passes, as a function of no arguments. Each of its results gets `dy`."""
    if block.passes == "forward":
        return partial(way, *arguments)
    leaves = [argument.detach().requires_grad_() for argument in arguments]

    def backward(results, **options):
        return torch.autograd.grad(results, leaves, [dy] * len(results), **options)

    def training():
        results = _as_tuple(way(*leaves))
        return results + backward(results)

    if block.passes == "training":
        return training
    return partial(backward, _as_tuple(way(*leaves)), retain_graph=True)


def _check(block, ways, dy, arguments):
    """Against eager PyTorch in float32. Each way has its own copies, which it may overwrite."""
    wide = [argument.to(torch.float32, copy=True) for argument in arguments]
    torch.manual_seed(0)
    expected = _as_tuple(_prepared(block, block.exact or block.theirs, dy.float(), wide)())
    least = block.tolerance or (1e-4 if block.dtype == "float32" else 0.05)
    checked = ways.keys() if block.exact else ways.keys() - {Eager.name}
    for name in [XNORM] if block.random else checked:
        torch.manual_seed(0)
        found = _prepared(block, ways[name], dy, [argument.clone() for argument in arguments])()
        found = block.decoded(*found) if block.decoded else found
        for actual, wanted in zip(_as_tuple(found), expected, strict=True):
            tolerance = max(torch.finfo(wanted.dtype).eps, least) * wanted.float().abs().max()
            if not (actual.float() - wanted.float()).abs().max() <= tolerance:
                raise SystemExit(f"{block.name}: {name} differs from PyTorch")


def _captured(run, stream):
    with torch.cuda.stream(stream):
        run()  # compiles, which a capture must not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_IN_A_GRAPH):
            run()
    return graph.replay
