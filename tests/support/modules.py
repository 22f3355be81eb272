"""Comparing a converted PyTorch module with its original."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import xnorm.torch


class Operations(TorchDispatchMode):
    """The names of the operators that run inside it. xnorm's kernels show as xnorm's operator."""

    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))

    @property
    def kernels(self):
        return sum(name.startswith("xnorm::") for name in self.names)


def kernel_calls(module, *args, **kwargs):
    with Operations() as operations:
        module(*args, **kwargs)
    return operations.kernels


def fused_calls(y):
    """How many of xnorm's calls made y. Unlike `kernel_calls`, this sees fused functions."""
    seen, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sum(node.name() in ("_NormalizationBackward", "_GraphBackward") for node in seen)


def randomized(module):
    """With tensors that are positive, in case one is a variance."""
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def converted(module, **options):
    """A converted copy."""
    module = copy.deepcopy(module)
    assert xnorm.torch.replace_norms(module, **options or {"detect": True})
    return module


def result_and_gradients(module, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = module(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad((y * dy).sum(), [*inputs, *module.parameters()])


def assert_alike(ours, theirs, tolerance):
    """The same dtypes, and errors within this share of each tensor's largest value."""
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())
