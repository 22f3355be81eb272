"""Whole blocks of models against PyTorch, and what RoPE and block formats add to a plain call."""

import statistics
from functools import partial

import torch
from torch.nn import functional

import xnorm
from xnorm import post

from .. import report
from ..blocks import Block, compare, inputs
from ..cases import GROUPS
from ..contenders import XNORM
from . import functions

ON_GPU = True
EPS = 1e-6
PACKED_HEADS = 48
DROPOUT = 0.1


def in_a_projection(q, weight, cos, sin):
    """Repeated in place, any other weight or angle would drive some elements to subnormals."""
    packed = q.new_zeros(len(q), PACKED_HEADS, q.shape[-1])
    angles = torch.randint_like(cos, 4).float() * torch.pi / 2
    cos, sin = (table.round().to(q.dtype) for table in (angles.cos(), angles.sin()))
    return [packed[:, : q.shape[1]].copy_(q), torch.ones_like(weight), cos, sin]


def plain_rope(q, weight, cos, sin):
    a, b = functional.rms_norm(q, weight.shape, weight, EPS).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


rope = partial(
    Block, shapes=[(1024, 32, 128), (128,), *[(1024, 1, 64)] * 2], arranged=in_a_projection
)
ROPE_IN_PLACE = rope(
    "QK-norm + RoPE, in place",
    ours=lambda q, w, cos, sin: xnorm.rms_norm(q, w, post=post.rotate(cos, sin), out=q),
    theirs=lambda q, *others: q.copy_(plain_rope(q, *others)),
)
ROPE = rope(
    "QK-norm + RoPE",
    ours=lambda q, w, cos, sin: xnorm.rms_norm(q, w, post=post.rotate(cos, sin)),
    theirs=plain_rope,
    passes="training",
)


def add_rms_norm(x, residual, weight):
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, EPS), total


def in_blocks(y, size):
    blocks = y.float().unflatten(-1, (-1, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def plain_mxfp8(*arguments):
    y, total = add_rms_norm(*arguments)
    blocks, largest = in_blocks(y, 32)
    exponent = ((largest / 448).view(torch.int32) + 2**23 - 1) >> 23
    elements = blocks / (exponent << 23).view(torch.float32)
    return elements.to(torch.float8_e4m3fn).flatten(-2), total, exponent[..., 0].to(torch.uint8)


def plain_nvfp4(*arguments):
    """PyTorch has no conversion to float4, whose codes count in steps of ½, 1 and then 2."""
    y, total = add_rms_norm(*arguments)
    blocks, largest = in_blocks(y, 16)
    scale = (largest / 6).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    v = (blocks / scale.float()).flatten(-2)
    size = v.abs().clamp(max=6)
    codes = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    codes = (codes + 8 * (v < 0)).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, total, scale[..., 0]


def from_mxfp8(y, total, scale):
    return y.float() * scale.view(torch.float8_e8m0fnu).float().repeat_interleave(32, -1), total


def from_nvfp4(y, total, scale):
    sizes = scale.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    pairs = y.view(torch.uint8).long()
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return torch.cat([sizes, -sizes])[codes] * scale.float().repeat_interleave(16, -1), total


def quantizing(dtype, scale_dtype, size):
    return partial(xnorm.add_rms_norm, dtype=dtype, scale_dtype=scale_dtype, dynamic_scale=size)


quantized = partial(Block, shapes=[(1024, 4096), (1024, 4096), (4096,)], exact=add_rms_norm)
MXFP8 = quantized(
    "add + RMSNorm to MXFP8",
    ours=quantizing(torch.float8_e4m3fn, torch.float8_e8m0fnu, 32),
    theirs=plain_mxfp8,
    decoded=from_mxfp8,
    tolerance=0.07,
)
NVFP4 = quantized(
    "add + RMSNorm to NVFP4",
    ours=quantizing(torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 16),
    theirs=plain_nvfp4,
    decoded=from_nvfp4,
    tolerance=0.2,
)


def plain_gated(x, residual, gate, scale, shift):
    total = residual + gate * x
    return functional.layer_norm(total, x.shape[-1:]) * (1 + scale) + shift, total


GATED = Block(
    "Gated residual + LayerNorm + modulation",
    [*[(8, 256, 1152)] * 2, *[(8, 1, 1152)] * 3],
    lambda x, residual, gate, scale, shift: xnorm.add_layer_norm(
        x, residual, pre=post.multiply(gate), post=post.modulate(scale, shift)
    ),
    plain_gated,
    passes="training",
)


def after(dropout):
    return lambda x, residual, w, b: functional.layer_norm(dropout(x) + residual, w.shape, w, b)


DROPPED = Block(
    "Dropout + add + LayerNorm",
    [*[(16, 128, 768)] * 2, (768,), (768,)],
    lambda *arguments: xnorm.add_layer_norm(*arguments, pre=post.dropout(DROPOUT))[0],
    after(lambda x: functional.dropout(x, DROPOUT)),
    passes="training",
    exact=after(lambda x: x * xnorm.elementwise(torch.ones_like(x), post.dropout(DROPOUT))),
    random=True,
)

DIFFUSION = Block(
    "Time embedding + GroupNorm + SiLU",
    [(8, 128, 32, 32), (128,), (128,), (8, 128, 1, 1)],
    lambda x, w, b, t: xnorm.group_norm(x, GROUPS, w, b, pre=post.add(t), post="silu"),
    lambda x, w, b, t: functional.silu(functional.group_norm(x + t, GROUPS, w, b)),
    "float32",
    "training",
)


def plain_resnet(x, shortcut, w, b):
    return (functional.batch_norm(x, None, None, w, b, training=True) + shortcut).relu()


def away_from_the_kink(x, shortcut, w, b):
    """Where the sum is nearly 0, its rounding would decide the gradient."""
    total = functional.batch_norm(x, None, None, w, b, training=True) + shortcut
    return [x, shortcut.add_(total.abs() < 1e-3), w, b]


resnet = partial(
    Block,
    "BatchNorm + shortcut + ReLU",
    [*[(16, 256, 28, 28)] * 2, (256,), (256,)],
    lambda x, shortcut, w, b: xnorm.batch_norm(x, w, b, post=[post.add(shortcut), "relu"]),
    plain_resnet,
    "float32",
    "training",
    arranged=away_from_the_kink,
)

BLOCKS = [ROPE_IN_PLACE, ROPE, MXFP8, NVFP4, GATED, DROPPED, DIFFUSION]
BLOCKS += [resnet(), resnet(channels_last=True), *functions.BLOCKS]

PLAIN_CALLS = [
    (ROPE_IN_PLACE, lambda q, w, cos, sin: xnorm.rms_norm(q, w, out=q)),
    (MXFP8, xnorm.add_rms_norm),
    (NVFP4, xnorm.add_rms_norm),
]


def over_the_plain_call(bench):
    """Each ratio is the block's time over that of xnorm's norm with no rotation or format."""
    for block, plain in PLAIN_CALLS:
        if bench.wants(block.name):
            _, arguments = inputs(block.small() if bench.small else block, bench.device.torch_name)
            runs = {XNORM: partial(plain, *arguments), "Fused": partial(block.ours, *arguments)}
            yield report.headed("The plain call", report.ratios(block.name, bench.times(runs)))


def scales_across_rows(bench):
    """Each ratio is the time for a Fortran-ordered x over that for the same values in C order."""
    x = torch.randn(8 if bench.small else 1024, 4096, device=bench.device.torch_name).bfloat16()
    orders = {XNORM: x, "Fortran order": x.T.contiguous().T}
    for block in (True, 128):
        if bench.wants(case := f"RMSNorm, `dynamic_scale={block}`, bfloat16 {len(x)}×4096"):
            scaled = partial(xnorm.rms_norm, dtype=torch.float8_e4m3fn, dynamic_scale=block)
            runs = {name: partial(scaled, each) for name, each in orders.items()}
            yield report.headed("In C order", report.ratios(case, bench.times(runs)))


def run(bench):
    ratios = []
    for row in compare(BLOCKS, bench):
        ratios += [float(row["Ratio"].removesuffix("×"))] if "Ratio" in row else []
        yield row
    yield from over_the_plain_call(bench)
    yield from scales_across_rows(bench)
    if ratios:
        mean = report.times(statistics.geometric_mean(ratios))
        yield f"The geometric mean of {len(ratios)} ratios to the faster peer is {mean}."
