"""The block formats in plain NumPy, and one call that asks any backend for them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support import backends
from tests.support.bounds import rounded
from tests.support.libraries import Tensors

FLOAT4, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"


class Format(NamedTuple):
    dtype: str
    scale_dtype: str
    block: int

    @property
    def largest(self):
        return float(ml_dtypes.finfo(self.dtype).max)

    def blocks(self, v):
        """Zeros fill a short last block."""
        padded = np.pad(v, [(0, 0)] * (v.ndim - 1) + [(0, -v.shape[-1] % self.block)])
        return padded.reshape(*v.shape[:-1], -1, self.block)

    @np.errstate(all="ignore")
    def scales(self, v):
        quotient = abs(self.blocks(v)).max(-1).astype(np.float32) / np.float32(self.largest)
        if self.scale_dtype != E8M0:
            return np.clip(quotient, 2**-6, 448).astype(self.scale_dtype)
        exponent = np.clip(np.ceil(np.log2(quotient.astype(float))) + 127, 0, 254)
        return np.where(np.isfinite(quotient), exponent, 255).astype(np.uint8).view(E8M0)

    def spread(self, scales, width):
        """Each element's scale."""
        return scales.astype(float).repeat(self.block, -1)[..., :width]

    def quantize(self, v):
        """The float32 reciprocal decides which way a tie goes, as it does in torchao."""
        scales = self.scales(v := v.astype(np.float32))
        reciprocals = (1 / self.spread(scales, v.shape[-1])).astype(np.float32)
        return rounded(v * reciprocals, self.dtype).astype(self.dtype), scales

    def call(self, backend, function, x, *args, **options):
        """The results, with an element in each byte, also from a library that packs them."""
        options = self.keywords | options
        is_packed = self.dtype == FLOAT4 and isinstance(backend, Tensors | backends.Cuda)
        if isinstance(backend, backends.Cuda):
            scales = self.scales(np.zeros(x.shape))
            shape = tiled(scales).shape if "scale_layout" in options else scales.shape
            options["scale_out"] = np.full(shape, 77, np.uint8)
            options["out"] = np.full((*x.shape[:-1], x.shape[-1] // (1 + is_packed)), 77, np.uint8)
        elif is_packed:
            options["dtype"] += "_x2"
        y, *others, scales = backend.call(function, x, *args, **options)
        y = unpacked(y) if is_packed else y
        if isinstance(backend, backends.Cuda):
            y, scales = y.view(self.dtype), scales.view(self.scale_dtype)
        return y, *others, scales

    @property
    def keywords(self):
        return {"dtype": self.dtype, "scale_dtype": self.scale_dtype, "dynamic_scale": self.block}


FORMATS = {
    "MXFP8": Format("float8_e4m3fn", E8M0, 32),
    "MXFP4": Format(FLOAT4, E8M0, 32),
    "NVFP4": Format(FLOAT4, "float8_e4m3fn", 16),
}


def unpacked(pairs):
    return np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], -1).view(FLOAT4)


def tiled(scales):
    """The layout "128x4", by the formula for each scale's place."""
    rows = scales.view(np.uint8).reshape(-1, scales.shape[-1])
    down, across = -(-len(rows) // 128), -(-rows.shape[1] // 4)
    r, c = np.indices(rows.shape)
    flat = np.zeros(down * across * 512, np.uint8)
    flat[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = rows
    return flat.view(scales.dtype)


def varied(rng, shape, dtype="float32"):
    """Normal values, whose size changes every 16 elements, over e4m3's range and past it."""
    sizes = 2 ** rng.uniform(-9, 13, (*shape[:-1], -(-shape[-1] // 16)))
    return (rng.normal(size=shape) * sizes.repeat(16, -1)[..., : shape[-1]]).astype(dtype)
