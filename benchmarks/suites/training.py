"""Training through fused steps, plain norms and BatchNorm."""

import itertools
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

import xnorm
from xnorm import post

from ..blocks import Block, compare
from ..cases import GROUPS
from .kernels import layer_norm, rms_norm
from .whole_blocks import resnet

ON_GPU = True


def fusions(block, batch):
    rows, width, channels = (batch, 256, 1024), (1024,), (256,)
    yield block(
        "RMSNorm + gate",
        [rows, width, rows],
        lambda x, w, z: xnorm.rms_norm(x, w, post=post.gate(z)),
        lambda x, w, z: functional.rms_norm(x, width, w, 1e-6) * functional.silu(z),
        unfused=lambda x, w, z: xnorm.rms_norm(x, w) * functional.silu(z),
    )
    yield block(
        "LayerNorm + modulation",
        [rows, *[(batch, 1, *width)] * 2],
        lambda x, scale, shift: xnorm.layer_norm(x, post=post.modulate(scale, shift)),
        lambda x, scale, shift: functional.layer_norm(x, width) * (1 + scale) + shift,
        unfused=lambda x, scale, shift: xnorm.layer_norm(x) * (1 + scale) + shift,
    )
    yield block(
        "Time embedding + GroupNorm + SiLU",
        [(batch, *channels, 32, 32), channels, channels, (batch, *channels, 1, 1)],
        lambda x, w, b, t: xnorm.group_norm(x, GROUPS, w, b, pre=post.add(t), post="silu"),
        lambda x, w, b, t: functional.silu(functional.group_norm(x + t, GROUPS, w, b)),
        unfused=lambda x, w, b, t: functional.silu(xnorm.group_norm(x + t, GROUPS, w, b)),
    )


def batch_norm(shape, **options):
    def running(weight):
        """New in each call, or one contender's update would spoil another's saved graph."""
        return torch.ones_like(weight), torch.ones_like(weight)

    return Block(
        "BatchNorm",
        [shape, shape[1:2], shape[1:2]],
        lambda x, w, b: xnorm.batch_norm(x, w, b, running=running(w)),
        lambda x, w, b: functional.batch_norm(x, *running(w), w, b, training=True),
        **options,
    )


def run(bench):
    batch, dtype = (8, "float32") if bench.device.name == "host" else (64, "bfloat16")
    chosen = list(fusions(partial(Block, dtype=dtype, passes="training"), batch))
    for norm, each in itertools.product((layer_norm, rms_norm), ("float32", "bfloat16")):
        chosen.append(replace(norm(8192, 1024), dtype=each, passes="training", copies=2.5))
    shapes = (batch, 256, 32, 32), (4 * batch, 64, 56, 56)
    for shape, last, passes in itertools.product(shapes, (False, True), ("forward", "backward")):
        chosen.append(batch_norm(shape, dtype=dtype, passes=passes, channels_last=last))
    for side, passes in itertools.product((2, 3), ("forward", "backward")):
        chosen.append(batch_norm((16 * batch, 512, side, side), dtype=dtype, passes=passes))
    shapes = (2 * batch, 1024, 14, 14), (2 * batch, 2048, 7, 7)
    for shape, last in itertools.product(shapes, (False, True)):
        chosen.append(replace(resnet(channels_last=last), shapes=[*[shape] * 2, *[shape[1:2]] * 2]))
    return compare(chosen, bench)
