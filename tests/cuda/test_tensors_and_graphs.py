"""A training step on a GPU's tensors, and as a CUDA graph that is replayed.

These are an early stage of the GPU check. Without a GPU, on_libcuda.py runs them on the stand-in.
"""

import numpy as np
import pytest

pytest.importorskip("cupy")

import cupy

import xnorm
from tests.support.bounds import judge
from tests.support.samples import normal

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 96, 768
"""Enough for the parameters' gradients to be merged from a temporary."""
on_cuda = pytest.mark.parametrize("device", ["cuda"])


def batch(seed):
    """dy, x, weight and bias."""
    rng = np.random.default_rng(seed)
    return [*normal(rng, (2, ROWS, WIDTH), mean=seed), *normal(rng, (2, WIDTH))]


def judge_step(results, seed):
    (y, *gradients), (dy, *inputs) = results, batch(seed)
    judge(y, "layer_norm", *inputs, post="silu")
    judge(xnorm.Gradients(*gradients), "layer_norm_backward", dy, *inputs, post="silu")


def step_on_tensors(device):
    """The step's tensors, and a function that runs it under autograd."""
    torch = pytest.importorskip("torch")
    dy, *inputs = tensors = [torch.tensor(a, device=device, requires_grad=True) for a in batch(0)]

    def step():
        y = xnorm.layer_norm(*inputs, post="silu")
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return tensors, step


def captured_by_torch(step):
    """The step's results, and the function that replays it. PyTorch warms up on a side stream."""
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return results, graph.replay


@on_cuda
def test_tensors_forward_and_backward(device):
    _, step = step_on_tensors(device)
    judge_step([result.cpu().numpy() for result in step()], 0)


@on_cuda
def test_a_pytorch_graph_is_replayed_on_new_values(device):
    tensors, step = step_on_tensors(device)
    results, replay = captured_by_torch(step)
    for seed in (1, 2):
        for tensor, values in zip(tensors, batch(seed), strict=True):
            tensor.detach().copy_(tensor.new_tensor(values))
        replay()
        judge_step([result.cpu().numpy() for result in results], seed)


def test_a_cupy_graph_is_replayed_on_new_values():
    """With an `elementwise` call too, which CuPy launches."""

    def step():
        y = xnorm.layer_norm(*inputs, post="silu")
        gradients = xnorm.layer_norm_backward(dy, *inputs, post="silu")
        return xnorm.elementwise(y, "relu"), y, *gradients

    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        dy, *inputs = arrays = [cupy.asarray(values) for values in batch(0)]
        step()
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            results = step()
            graph = stream.end_capture()
        for seed in (1, 2):
            for array, values in zip(arrays, batch(seed), strict=True):
                array.set(values)
            graph.launch()
            rectified, *found = (result.get() for result in results)
            judge_step(found, seed)
            np.testing.assert_array_equal(rectified, np.maximum(found[0], 0))
