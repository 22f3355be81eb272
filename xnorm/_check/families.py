"""Small calls that between them launch every CUDA kernel, and the test of their results.

A call is Python, in which `float32[8, 768]` is a random array. `python -m tools.source` reads the
same text, so a line of a bug report leads to its kernels' source.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import xnorm
from xnorm._core import dtypes
from xnorm._core.call import Array, Shape
from xnorm._math.formats import E8M0

# Odd sizes leave ragged edges. A random variance may be negative, so it comes with a large eps.
CALLS = {
    "rows": (
        "layer_norm(float32[67, 24], float32[24], float32[24], return_stats=True)",
        "layer_norm(float16[37, 769], float16[769], float16[769], post='gelu')",
        "add_rms_norm(bfloat16[3, 32768], bfloat16[3, 32768], bfloat16[32768])",
        "group_norm(float32[2, 64, 1600], 32, float32[64], float32[64], post='silu')",
        "rms_norm(bfloat16[9, 2051][::-1, 1:2049], bfloat16[2048])",
    ),
    "rows backward": (
        "layer_norm_backward(float32[3001, 24], float32[3001, 24], float32[24], float32[24])",
        "rms_norm_backward(bfloat16[9, 8192], bfloat16[9, 8192], bfloat16[8192])",
        "l2_normalize_backward(float64[9, 1001], float64[9, 1001])",
        "layer_norm_backward(float16[37, 769], float16[37, 769], float16[769], float16[769])",
        "rms_norm_backward(bfloat16[9, 4096], x := bfloat16[9, 4096], bfloat16[4096],"
        " stats=rms_norm(x, return_stats=True)[1], dresidual=bfloat16[9, 4096])",
        "group_norm_backward(float32[2, 64, 1600], float32[2, 64, 1600], 32, float32[64])",
    ),
    "columns": (
        "layer_norm(float32[2, 96, 63], float32[96], float32[96], axis=1)",
        "layer_norm_backward(float32[2, 96, 63], float32[2, 96, 63], float32[96], axis=1)",
    ),
    # A device that cannot run a cluster splits these.
    "clusters": (
        "rms_norm(bfloat16[2, 262144], bfloat16[262144])",
        "layer_norm(float32[3, 40008], float32[40008], float32[40008])",
        "layer_norm_backward(bfloat16[9, 40008], bfloat16[9, 40008], bfloat16[40008])",
        "group_norm_backward(float32[1, 8, 18496], float32[1, 8, 18496], 4, float32[8])",
    ),
    "split rows": (
        "layer_norm(float32[2, 300001], float32[300001], float32[300001])",
        "l2_normalize(float64[1, 150001])",
        "layer_norm_backward(float32[2, 300000], float32[2, 300000], float32[300000])",
    ),
    "split columns": (
        "group_norm(bfloat16[2, 529, 96], 32, bfloat16[96], channel_axis=-1, post='silu')",
        "layer_norm_backward(float16[21000, 61], float16[21000, 61], float16[21000], axis=0)",
        "group_norm_backward(bfloat16[2, 1024, 64], bfloat16[2, 1024, 64], 32, float32[64],"
        " float32[64], channel_axis=-1, post='silu')",
        "moments(float32[3001, 96], axis=0, skip_nan=True)",
    ),
    "given statistics": (
        "layer_norm(float16[37, 769], mean=float32[37, 1], var=float32[37, 1], eps=9,"
        " return_stats=True)",
        "batch_norm_backward(float32[50, 64], float32[50, 64], float32[64],"
        " fixed_mean=float32[64], fixed_var=float32[64], eps=9)",
    ),
    "masks and operands": (
        "batch_norm(float32[301, 96], float32[96], where=bool[301, 1], return_stats=True)",
        "rms_norm_backward(float32[301, 96], float32[301, 96], float32[96], where=bool[96],"
        " pre=post.gate(float32[301, 96]), post=post.multiply(float32[96]),"
        " return_operand_grads=True)",
    ),
    "quantized": (
        "layer_norm(int8[9, 256], post=post.multiply(40), dtype='int8')",
        "layer_norm(uint8[9, 256], post=[post.multiply(40), post.add(128)], dtype='uint8')",
        # Without a weight, many of these values would be exact ties, which may round either way.
        "rms_norm(float8_e4m3fn[9, 99], float32[99], out=float8_e5m2[9, 99], dynamic_scale=True)",
        "rms_norm(float8_e5m2[9, 256], float32[256], out=float8_e4m3fn[9, 256], dynamic_scale=32)",
        "rms_norm(float32[2, 8192], dtype='int8', dynamic_scale=4096)",
    ),
    # A uint8 result is the bits of a small float.
    "block formats": (
        "add_rms_norm(bfloat16[9, 1000], bfloat16[9, 1000], bfloat16[1000], dynamic_scale=32,"
        " out=float8_e4m3fn[9, 1000], scale_out=float8_e8m0fnu[9, 32])",
        "elementwise(bfloat16[130, 104], None, dtype='float4_e2m1fn', out=uint8[130, 52],"
        " dynamic_scale=16, scale_dtype='float8_e4m3fn', scale_layout='128x4',"
        " scale_out=uint8[2048])",
        "layer_norm(float32[9, 100], float8_e8m0fnu[100], float4_e2m1fn[100],"
        " out=float4_e2m1fn[9, 100], dynamic_scale=True)",
    ),
    "rotations": (
        "rms_norm(bfloat16[9, 6, 128][:, :4], bfloat16[128],"
        " post=post.rotate(bfloat16[9, 1, 64], bfloat16[9, 1, 64]))",
        "layer_norm_backward(float32[9, 4, 23], float32[9, 4, 23], float32[23],"
        " post=post.rotate(float32[9, 1, 5], float32[9, 1, 5], interleaved=True, width=10),"
        " return_operand_grads=True)",
        "elementwise(float32[9, 96], post.rotate(float32[9, 16], float32[9, 16], width=32),"
        " dtype='int8', dynamic_scale=32)",
    ),
    "dropout and gates": (
        "add_layer_norm(bfloat16[9, 768], bfloat16[9, 768], pre=post.dropout(0.1, 2**63 + 5))",
        "add_layer_norm(float32[2, 9, 1152], float32[2, 9, 1152],"
        " pre=post.multiply(float32[2, 1, 1152]))",
        "elementwise(float32[96, 63].T, post.dropout(0.5, int64[1]))",
    ),
    "summaries": (
        "summarize(float32[3001, 24], axis=0, weights=uint8[3001])",
        "standardize(x := float32[37, 100], using=summarize(x), correction=1)",
    ),
    "groups": (
        "standardize(float32[9001], by=Groups.from_offsets([0, 0, 1, 40, 700, 9001, 9001]))",
        "layer_norm(bfloat16[1301, 61], axis=0, by=[i.bit_length() for i in range(1301, 0, -1)])",
        "layer_norm_backward(float32[99, 24], float32[99, 24], axis=(0, 1),"
        " by=Groups([i * i % 7 for i in range(99)], axis=0))",
    ),
    # CuPy's ElementwiseKernel takes the first four.
    "elementwise": (
        "elementwise(float32[9, 256], lambda v: (xp := v.__array_namespace__()).sin(v * 2**20)"
        " + xp.cos(v) + xp.log(2 + v * v) + xp.atan(v))",
        "elementwise(float16[37, 769], [post.multiply(float32[769]), 'tanh'])",
        "elementwise(float32[96, 63].T[::-1], ['gelu', post.multiply(40)], dtype='int8')",
        "elementwise_backward(bfloat16[9, 999], bfloat16[9, 999], post.gate(bfloat16[9, 999]),"
        " return_operand_grads=True)",
        "elementwise_backward(float32[301, 96], float32[301, 96], [post.multiply(float32[1]),"
        " 'tanh', post.multiply(float32[96])], return_operand_grads=True)",
        "elementwise(float32[9, 256], post.gate(float32[9, 256]), dtype='int8', dynamic_scale=32)",
    ),
    "integers": (
        "layer_norm(int16[9, 100], uint16[100], int32[100])",
        "layer_norm(int64[9, 100], uint32[100], uint64[100])",
    ),
}

TOLERANCES = {4: 1e-5, 8: 1e-12}
"""Of a result's largest value, by the bytes of its arithmetic."""
MOST_ROUNDED_APART = 0.05
"""The share of a narrow result's elements that may round the other way. Few lie so near a tie."""


class _RandomArrays:
    def __init__(self, name: str, rng: np.random.Generator, put: Callable[[Array], Array]) -> None:
        self.name, self.rng, self.put = name, rng, put

    def __getitem__(self, shape: int | Shape) -> Array:
        if self.name == "bool":
            return self.put(self.rng.random(shape) < 0.7)
        if self.name in dtypes.INTEGERS:
            limits = np.iinfo(self.name)
            return self.put(self.rng.integers(limits.min, limits.max, shape, np.dtype(self.name)))
        values = self.rng.normal(0.5, 1, shape)
        values = abs(values) if self.name == E8M0 else values  # which has no sign
        return self.put(values.astype(dtypes.numpy_dtype(self.name)))


def evaluate(call: str, put: Callable[[Array], Array] = np.asarray) -> list[Array]:
    """The arrays that a call returns. Its inputs have the same values wherever they are put."""
    rng = np.random.default_rng(list(call.encode()))
    names: dict[str, Any] = {name: getattr(xnorm, name) for name in xnorm.__all__}
    names |= {name: _RandomArrays(name, rng, put) for name in dtypes.READABLE}
    return list(_arrays_in(eval(call, names)))


def _arrays_in(returned: Any) -> Iterator[Array]:
    if isinstance(returned, tuple):
        for part in returned:
            yield from _arrays_in(part)
    elif returned is not None:
        yield returned


def disagreement(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """How a device's results differ from the host's by more than rounding, if they do."""
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
            return f"result {number} is {result.dtype} {result.shape}, unlike the host's"
        if (wrong := _wrong_elements(result, wanted)).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"result {number} is wrong in {wrong.sum()} of {wrong.size} elements:"
                f" {result[first]} at {first}, where the host has {wanted[first]}"
            )
    return None


@np.errstate(invalid="ignore")
def _wrong_elements(result: Array, wanted: Array) -> Array:
    dtype = wanted.dtype
    result, wanted = result.astype(np.float64), wanted.astype(np.float64)
    error = abs(result - wanted)
    tolerance = TOLERANCES[max(4, dtype.itemsize)] * abs(wanted).max()
    apart = ~(error <= tolerance)
    if dtype.itemsize >= 4 or apart.mean() > MOST_ROUNDED_APART:
        return apart
    if dtype.name in dtypes.INTEGERS:
        return error > 1
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    step = float(limits.eps) * np.maximum(abs(wanted), float(limits.tiny))
    return ~(error <= tolerance + step)
