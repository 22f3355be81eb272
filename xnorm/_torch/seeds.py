"""Dropout's seed, from PyTorch's generator."""

import torch
from torch import Tensor

from xnorm._torch import routes


def drawn_seed(x: Tensor) -> Tensor:
    """A tensor, so that a graph draws anew at each run, and the host need not wait for a device."""
    seed = torch.randint(2**63 - 1, (), device=x.device)
    if not routes.is_dtensor(x):
        return seed
    # Each rank has a generator of its own. torch.compile can trace this import, and no broadcast.
    from torch.distributed.tensor import DTensor, Partial

    mesh = x.device_mesh  # type: ignore[attr-defined]
    return DTensor.from_local(seed, mesh, [Partial("max")] * mesh.ndim).full_tensor()
