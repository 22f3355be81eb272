"""Writes the files of stored format 2. Run it with commit f33f90f of xnorm installed:

python tests/stored/make_2.py tests/stored/version_2

The results and gradients stored beside modules and programs are from PyTorch's own operations.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers.models.bamba.modeling_bamba import BambaRMSNormGated
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import xnorm
import xnorm.torch
from xnorm import post

SHAPE = (2, 4, 3, 8)


def randomized(module):
    for tensor in [*module.parameters(), *module.buffers()]:
        nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def with_gradients(function, inputs, parameters):
    """The result, and the gradients of the sum of its sines."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), [*inputs, *parameters])]


def values():
    x, z, dy = np.random.default_rng(0).standard_normal((3, 2, 4, 8), np.float32)
    operands = [post.add(z, scale=0.5), post.subtract(z), post.multiply(z[0, 0]), post.divide(4)]
    operands += [post.maximum(z), post.minimum(0.5), post.greater(z), post.less_equal(0.25)]
    operands += [post.where(z > 0, z), post.where(z > 0, -1), post.modulate(z[:, :1], z[0])]
    gates = [post.gate(z), post.gate(z, "gelu_tanh"), post.gate(z[0], post.relu(0.25))]
    gates += [post.gate(1.5, post.hardswish(0.25, 0.4)), post.gate(z, post.silu(2))]
    numbers = [post.elu(2), post.softplus(3), post.clip(None, 0.5), post.linear(2, 3), post.pow(3)]
    steps = [*operands, *gates, *numbers, post.mish(), post.hardsigmoid(), post.gelu()]

    def gradients(step):
        found, operand_grads = xnorm.layer_norm_backward(
            dy, x, post=step, return_operand_grads=True
        )
        return [found.dx, *operand_grads]

    return {
        "x": x,
        "dy": dy,
        "stats": xnorm.layer_norm(x, return_stats=True)[1],
        "gradients": xnorm.rms_norm_backward(x[::-1], x, x[0, 0]),
        "steps": [(s, repr(s), xnorm.layer_norm(x, post=s), gradients(s)) for s in steps],
        "functions": {name: getattr(xnorm, name) for name in xnorm.__all__ if name != "post"},
        "step_functions": {name: getattr(post, name) for name in post.__all__},
    }


def converted_modules(x, z):
    originals = {
        "plain": (nn.LayerNorm(8), [x]),
        "detected": (LlamaRMSNorm(8, eps=0.1), [x]),
        "detected with an offset": (GemmaRMSNorm(8), [x]),
        "detected over channels": (ConvNextLayerNorm(4, data_format="channels_first"), [x]),
        "detected with fixed statistics": (DetrFrozenBatchNorm2d(4), [x]),
        "detected instance norm": (nn.InstanceNorm2d(4, affine=True), [x]),
        "detected with a gate before": (BambaRMSNormGated(8, group_size=4), [x, z]),
        "detected with a gate after": (Qwen3NextRMSNormGated(8), [x, z]),
        "rms_types": (LlamaRMSNorm(8, eps=0.1), [x]),
        "rms_types with an offset": (GemmaRMSNorm(8), [x]),
    }
    for name, (original, inputs) in originals.items():
        module = copy.deepcopy(randomized(original))
        how = {"rms_types": [type(module)]} if "rms_types" in name else {"detect": True}
        assert xnorm.torch.replace_norms(module, **how) == 1, name
        yield name, (module, inputs, with_gradients(original, inputs, original.parameters()))


def fused_modules(x):
    layer = xnorm.torch.LayerNorm(4, post="gelu", channel_axis=1)
    rms = xnorm.torch.RMSNorm(8, 0.1, post=post.relu(0.25), weight_offset=1)
    group = xnorm.torch.GroupNorm(2, 4, post=post.silu(2))
    # Setting the offset made an `xnorm.torch.RMSNorm` of it.
    shifted = LlamaRMSNorm(8, eps=0.1)
    xnorm.torch.replace_norms(shifted, rms_types=[LlamaRMSNorm])
    shifted.weight_offset = 1.0

    def over_channels(x):
        y = torch.layer_norm(x.movedim(1, 3), [4], *layer.parameters())
        return functional.gelu(y).movedim(3, 1)

    def in_groups(x):
        y = torch.group_norm(x, 2, *group.parameters())
        return y * (2 * y).sigmoid()

    def offset(module, x):
        return torch.rms_norm(x, [8], module.weight + 1, 0.1)

    unfused = {
        "fused layer norm": (layer, over_channels),
        "fused rms norm": (rms, lambda x: functional.leaky_relu(offset(rms, x), 0.25)),
        "fused group norm": (group, in_groups),
        "rms_types with a new offset": (shifted, lambda x: offset(shifted, x)),
    }
    for name, (module, function) in unfused.items():
        yield name, (randomized(module), [x], with_gradients(function, [x], module.parameters()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.channels = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.ones(4))
        self.register_buffer("var", torch.ones(4))

    def forward(self, x, z):
        h = xnorm.rms_norm(x, self.width, eps=0.1, pre=post.gate(z, "gelu"))
        h = xnorm.layer_norm(h, where=z > -1, eps=0.1, post=post.modulate(z, self.width))
        h = xnorm.batch_norm(h, self.channels, running=(self.mean, self.var), momentum=0.25)
        return x + xnorm.batch_norm(h, mean=self.mean.clone(), var=self.var.clone(), post="tanh")

    def unfused(self, x, z):
        h, mask = torch.rms_norm(x * functional.gelu(z), [8], self.width, 0.1), z > -1
        count = mask.sum(-1, keepdim=True)
        h = (h - (h * mask).sum(-1, keepdim=True) / count) * mask
        h = h * (h.square().sum(-1, keepdim=True) / count + 0.1).rsqrt()
        h = (h * (1 + z) + self.width) * mask
        h = functional.batch_norm(h, self.mean, self.var, self.channels, None, True, 0.25)
        return x + functional.batch_norm(h, self.mean.clone(), self.var.clone()).tanh()


def save(program, path):
    for node in program.graph.nodes:
        for key in ("stack_trace", "from_node"):  # which hold paths
            node.meta.pop(key, None)
    torch.export.save(program, path)


def main(folder):
    torch.manual_seed(0)
    x, z = (torch.randn(SHAPE) for _ in range(2))
    block = randomized(Block())
    program = torch.export.export(block, (x, z))
    save(program, folder / "program.pt2")
    save(program.run_decompositions(), folder / "decomposed.pt2")
    expected = with_gradients(block.unfused, [x, z], block.parameters())
    after_program = {"inputs": [x, z], "expected": expected, "running": [block.mean, block.var]}

    modules = dict([*converted_modules(x, z), *fused_modules(x)])
    survey = xnorm.torch.survey_norms(nn.Sequential(modules["detected"][0], nn.LayerNorm(8)))
    functions = {name: getattr(xnorm.torch, name) for name in xnorm.torch.__all__}
    stored = {"modules": modules, "survey": survey, "functions": functions}
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    (folder / "modules.pickle").write_bytes(pickle.dumps(stored))
    (folder / "program.pickle").write_bytes(pickle.dumps(after_program))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
