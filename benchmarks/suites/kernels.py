"""The kernels at models' sizes, in bfloat16.

On a GPU such a kernel ends sooner than Python can launch the next. So every contender is timed by
the replay of a CUDA graph of many calls. The suite `calls` measures what a call costs the CPU.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

import xnorm
from xnorm import post

from .. import blocks
from ..cases import GROUPS

ON_GPU = True
Block = partial(blocks.Block, copies=1)


def rms_norm(*shape):
    width = shape[-1:]
    return Block(
        "RMSNorm", [shape, width], xnorm.rms_norm, lambda x, w: torch.rms_norm(x, width, w, 1e-6)
    )


def layer_norm(*shape, axis=-1):
    width = (shape[axis],)
    return Block(
        "LayerNorm" + " axis=1" * (axis == 1),
        [shape, width, width],
        partial(xnorm.layer_norm, axis=axis),
        lambda x, w, b: functional.layer_norm(x.movedim(axis, -1), width, w, b).movedim(-1, axis),
    )


def group_norm(*shape, **options):
    return Block(
        "GroupNorm + SiLU",
        [shape, shape[1:2], shape[1:2]],
        lambda x, w, b: xnorm.group_norm(x, GROUPS, w, b, post="silu"),
        lambda x, w, b: functional.silu(functional.group_norm(x, GROUPS, w, b)),
        **options,
    )


def quantized(x, residual, weight):
    total = x + residual
    v = functional.rms_norm(total.float(), weight.shape, weight.float(), 1e-6)
    scale = v.abs().amax(-1, keepdim=True) / 448
    return (v / scale).to(torch.float8_e4m3fn), total, scale


IMAGES = (
    group_norm(2, 320, 64, 64),
    group_norm(2, 1280, 16, 16),
    group_norm(2, 320, 128, 128),
    group_norm(1, 128, 1024, 1024),
    group_norm(32, 320, 64, 64, passes="backward", copies=1.5),
    Block(
        "Given statistics",
        [(64, 256, 56, 56), *[(256,)] * 4],
        lambda x, w, b, mean, var: xnorm.batch_norm(x, w, b, mean=mean, var=var),
        lambda x, w, b, mean, var: functional.batch_norm(x, mean, var, w, b),
    ),
)
BLOCKS = (
    *(replace(block, channels_last=last) for block in IMAGES for last in (False, True)),
    rms_norm(1, 4096),
    rms_norm(32, 8192),
    rms_norm(2048, 4096),
    rms_norm(8192, 12288),
    Block(
        "RMSNorm of 32 heads",
        [(16384, 48, 128), (128,)],
        lambda x, w: xnorm.rms_norm(x[:, :32], w),
        lambda x, w: torch.rms_norm(x[:, :32], w.shape, w, 1e-6),
        copies=32 / 48,
    ),
    layer_norm(8192, 768),
    layer_norm(16384, 5120),
    layer_norm(65536, 1023),
    layer_norm(128, 192, 56, 56, axis=1),
    Block(
        "adaLN",
        [(64, 1024, 1152), *[(64, 1, 1152)] * 2],
        lambda x, scale, shift: xnorm.layer_norm(x, post=post.modulate(scale, shift)),
        lambda x, scale, shift: functional.layer_norm(x, (1152,)) * (1 + scale) + shift,
    ),
    Block(
        "add + RMSNorm to float8",
        [(8192, 4096), (8192, 4096), (4096,)],
        partial(xnorm.add_rms_norm, dtype=torch.float8_e4m3fn, dynamic_scale=True),
        quantized,
        copies=1.75,
    ),
)


def run(bench):
    return blocks.compare(BLOCKS, bench, in_graphs=bench.device.name == "cuda")
