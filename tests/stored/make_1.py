"""Writes the files of stored format 1. Run it with commit 509684c of xnorm installed:

python tests/stored/make_1.py tests/stored/version_1
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import xnorm
import xnorm.torch
from xnorm import post


class Fused(torch.nn.Module):
    def __init__(self, norms):
        super().__init__()
        self.norms = norms

    def forward(self, x):
        steps = ["silu", post.multiply(x), post.add(0.5, scale=2)]
        y, total, stats = xnorm.add_rms_norm(x, self.norms(x), post=steps, return_stats=True)
        return xnorm.l2_normalize(y, axis=(1, 2)), total, stats.rstd


def main(folder):
    torch.manual_seed(0)
    norms = torch.nn.Sequential(
        xnorm.torch.LayerNorm(8, eps=0.1),
        xnorm.torch.RMSNorm(8),
        xnorm.torch.GroupNorm(2, 4),
        torch.nn.LayerNorm(8, bias=False),
        GemmaRMSNorm(8),
    )
    for parameter in norms.parameters():
        torch.nn.init.normal_(parameter)
    xnorm.torch.replace_norms(norms, rms_types=[GemmaRMSNorm])
    tensor = torch.randn(2, 4, 8)
    program = torch.export.export(Fused(norms), (tensor,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds paths
    torch.export.save(program, folder / "program.pt2")

    x = tensor.numpy()
    steps = [post.relu(0.25), post.multiply(x), post.where(x > -1, 7), post.clip(None, 5)]
    with torch.no_grad():
        stored = {
            "x": x,
            "stats": xnorm.layer_norm(x, return_stats=True)[1],
            "gradients": xnorm.rms_norm_backward(x[::-1], x, x[0, 0]),
            "steps": steps,
            "after_steps": xnorm.layer_norm(x, post=steps),
            "functions": {name: getattr(xnorm, name) for name in xnorm.__all__ if name != "post"},
            "step_functions": {name: getattr(post, name) for name in post.__all__},
            "after_norms": norms(tensor).numpy(),
            "after_program": [np.array(t) for t in Fused(norms)(tensor)],
        }
    (folder / "values.pickle").write_bytes(pickle.dumps(stored))
    (folder / "modules.pickle").write_bytes(pickle.dumps((norms, xnorm.torch.replace_norms)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
