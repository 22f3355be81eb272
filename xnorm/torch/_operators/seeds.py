"""Dropout's seed, from PyTorch's generator."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xnorm.torch._tensors import routes


def drawn_seed(x: Tensor) -> Tensor:
    """Draw a seed as a tensor, so that a graph draws anew and the host waits for no device."""
    seed = torch.randint(2**63 - 1, (), device=x.device)
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        from xnorm.torch._tensors.compile_time import has_memory_budget

        if has_memory_budget():
            # The backward pass may then repeat any operation. Only within a checkpoint does it
            # restore the generator first, and only for a draw that Inductor leaves alone, unlike
            # `randint`. The first seed keeps two such draws from being merged into one.
            seed = checkpoint(torch.ops.aten.random.default, seed, use_reentrant=False)
    if not routes.is_dtensor(x):
        return seed
    # Each rank has a generator of its own. torch.compile can trace this import, and no broadcast.
    from torch.distributed.tensor import DTensor, Partial

    mesh = x.device_mesh  # type: ignore[attr-defined]
    return DTensor.from_local(seed, mesh, [Partial("max")] * mesh.ndim).full_tensor()
