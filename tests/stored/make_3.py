"""Writes the files of stored format 3. Run it with commit 6482b80 of xnorm installed:

python tests/stored/make_3.py tests/stored/version_3

The results and gradients stored beside modules and programs are from PyTorch's own operations. No
result holds a dropout mask, since a seed's mask is no part of the format.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from make_2 import SHAPE, randomized, save, with_gradients
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import xnorm
import xnorm.torch
from xnorm import post
from xnorm.sklearn import StandardScaler

LEFT_OUT = ("post", "get_spare_memory", "set_spare_memory")
"""A module, which does not pickle, and the two functions that were removed after this release."""


def snake(v, alpha):
    return v + torch.sin(alpha * v) ** 2 / alpha


def values():
    rng = np.random.default_rng(0)
    x, z, dy = rng.standard_normal((3, 2, 4, 8), np.float32)
    outside, whole = z[0] ** 2 + 1, np.arange(8)
    cos, sin = np.cos(z[0, :, :4]), np.sin(z[0, :, :4])
    steps = [
        post.function(lambda v, a: v + np.sin(a * v) ** 2 / a, outside[0]),
        post.function(lambda v, k: np.where(v > 0, k * np.sqrt(abs(v)), v / outside), 3),
        post.function(lambda v, a, n: v * (1 + a) * (n > 2) + n * 0.5, z, whole),
        post.function(lambda v, p: post.gelu()(v) * p + np.clip(v, -1, 0.5), z > 0),
        post.rotate(cos, sin),
        post.rotate(cos[:, :2], sin[:, :2], interleaved=True, width=4),
    ]

    def gradients(step):
        found, operand_grads = xnorm.layer_norm_backward(
            dy, x, post=step, return_operand_grads=True
        )
        return [found.dx, *operand_grads]

    table = rng.normal(1000, 3, (20, 3))
    table[3, 1] = np.nan
    return {
        "x": x,
        "dy": dy,
        "stats": xnorm.layer_norm(x, return_stats=True)[1],
        "gradients": xnorm.rms_norm_backward(x[::-1], x, x[0, 0]),
        "steps": [(s, repr(s), xnorm.layer_norm(x, post=s), gradients(s)) for s in steps],
        "dropout": {
            "by a number": post.dropout(0.25, 2**40 + 7),
            "by an array": post.dropout(0.25, np.array([2**40 + 7])),
            "within a function": post.function(lambda v: post.dropout(0.25, 2**40 + 7)(v * 1)),
        },
        "table": table,
        "summary": xnorm.summarize(table[:12], axis=0, skip_nan=True),
        "functions": {name: getattr(xnorm, name) for name in xnorm.__all__ if name not in LEFT_OUT},
        "step_functions": {name: getattr(post, name) for name in post.__all__},
    }


def modules(x):
    """Each in training mode, with what it computes in eval mode."""
    own = xnorm.torch
    alpha = nn.Parameter(torch.ones(8))
    by_channel = nn.Parameter(torch.ones(4, 1, 1))

    def layer_norm(m, x):
        return torch.layer_norm(x, [8], m.weight, m.bias)

    def batch_norm(m, x):
        return functional.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias)

    def converted(module):
        assert own.replace_norms(module, detect=True) == 1
        return module

    found = {
        "a learned step": (
            own.LayerNorm(8, post=[post.function(snake, alpha), "tanh"]),
            lambda m, x: snake(layer_norm(m, x), m.steps.step0_operand0).tanh(),
        ),
        "a module as a step": (
            own.GroupNorm(2, 4, post=[nn.SiLU(), post.multiply(torch.ones(8))]),
            lambda m, x: (
                functional.silu(torch.group_norm(x, 2, m.weight, m.bias)) * m.steps.step1_operand
            ),
        ),
        "dropout as a step": (
            own.LayerNorm(8, post=["relu", post.dropout(0.5)]),
            lambda m, x: layer_norm(m, x).relu(),
        ),
        "dropout within a step": (
            own.LayerNorm(8, post=post.function(lambda v: post.dropout(0.5)(v * 2))),
            lambda m, x: layer_norm(m, x) * 2,
        ),
        "dropout before the add": (
            own.RMSNorm(8, 0.1, dropout=0.5),
            lambda m, x: torch.rms_norm(x, [8], m.weight, 0.1),
        ),
        "batch norm": (own.BatchNorm2d(4), batch_norm),
        "batch norm with an activation": (
            own.BatchNorm2d(4, post="relu"),
            lambda m, x: batch_norm(m, x).relu(),
        ),
        "batch norm with a learned step": (
            own.BatchNorm2d(4, momentum=None, post=post.function(snake, by_channel)),
            lambda m, x: snake(batch_norm(m, x), m.steps.step0_operand0),
        ),
        "sync batch norm": (own.SyncBatchNorm(4), batch_norm),
        "sync batch norm with an activation": (
            own.SyncBatchNorm(4, post="silu"),
            lambda m, x: functional.silu(batch_norm(m, x)),
        ),
        "converted batch norm": (converted(nn.BatchNorm2d(4)), batch_norm),
        "converted sync batch norm": (converted(nn.SyncBatchNorm(4)), batch_norm),
        "converted layer norm": (converted(nn.LayerNorm(8)), layer_norm),
        "detected": (
            converted(LlamaRMSNorm(8, eps=0.1)),
            lambda m, x: torch.rms_norm(x, [8], m.weight, 0.1),
        ),
    }
    for name, (module, unfused) in found.items():
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor.data = torch.rand(tensor.shape) + 0.5 if tensor.ndim else tensor + 3
        expected = with_gradients(lambda x: unfused(module, x), [x], module.parameters())  # noqa: B023
        names = [name for name, _ in module.named_parameters()]
        yield name, (module, expected[:2], dict(zip(names, expected[2:], strict=True)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = nn.Parameter(torch.ones(8))
        self.register_buffer("cos", torch.ones(3, 4))
        self.register_buffer("sin", torch.ones(3, 4))
        self.norm = xnorm.torch.LayerNorm(8, post=post.function(snake, self.width))

    def forward(self, x):
        """The block's result, and then what is left of it under a given and a drawn seed."""
        h = xnorm.rms_norm(x, self.width, eps=0.1, post=post.rotate(self.cos, self.sin))
        h = self.norm(h)
        return h, *(xnorm.elementwise(h, post.dropout(0.25, seed)) for seed in (7, None))

    def unfused(self, x):
        a, b = torch.rms_norm(x, [8], self.width, 0.1).chunk(2, -1)
        h = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return snake(torch.layer_norm(h, [8], self.norm.weight, self.norm.bias), self.width)


def main(folder):
    torch.manual_seed(0)
    x = torch.randn(SHAPE)
    block = randomized(Block())
    program = torch.export.export(block, (x,))
    save(program, folder / "program.pt2")
    save(program.run_decompositions(), folder / "decomposed.pt2")
    after_program = {"x": x, "expected": with_gradients(block.unfused, [x], [])}

    built = dict(modules(x))
    functions = {name: getattr(xnorm.torch, name) for name in xnorm.torch.__all__}
    states = {name: copy.deepcopy(module.state_dict()) for name, (module, *_) in built.items()}
    stored = values()
    scaler = StandardScaler().fit(stored["table"][:12])
    for name, contents in {
        "values": stored,
        "scaler": scaler,
        "modules": {"x": x, "modules": built, "functions": functions},
        "state_dicts": states,
        "program": after_program,
    }.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(contents))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
