"""What is measured, and the inputs for it."""

import math
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import numpy as np

MIB = 1 << 20
GROUPS = 32
DTYPES = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
TITLES = {
    "layer_norm": "LayerNorm",
    "rms_norm": "RMSNorm",
    "l2_normalize": "L2",
    "group_norm": "GroupNorm",
    "add_rms_norm": "add + RMSNorm",
}
GPU_BYTES = 256 * MIB  # several times any GPU's L2 cache
GPU_WIDTHS = (256, 1024, 4096, 8192, 32768, 65536, 262144)


@dataclass(frozen=True)
class Case:
    """One call. The shape is (rows, width) or NCHW, and axis 1 is normalized or grouped."""

    set: str
    function: str
    dtype: str
    shape: tuple[int, ...]
    backward: bool = False
    channels_last: bool = False
    silu: bool = False
    given_eps: float | None = None

    @property
    def name(self):
        words = [
            TITLES[self.function],
            "+ SiLU" * self.silu,
            "axis=1" * (len(self.shape) > 2 and not self.grouped),
            "backward" * self.backward,
            self.dtype,
            "×".join(map(str, self.shape)),
            "channels last" * self.channels_last,
        ]
        return " ".join(filter(None, words))

    @property
    def grouped(self):
        return self.function == "group_norm"

    @property
    def centred(self):
        return self.function in ("layer_norm", "group_norm")

    @property
    def adds(self):
        return self.function == "add_rms_norm"

    @property
    def eps(self):
        if self.given_eps is not None:
            return self.given_eps
        return 1e-12 if self.function == "l2_normalize" else 1e-5 if self.centred else 1e-6

    @property
    def parameters(self):
        if self.function == "l2_normalize":
            return ()
        return ("weight", "bias") if self.centred else ("weight",)

    @property
    def results(self):
        if self.backward:
            return ("dx", *(f"d{name}" for name in self.parameters))
        return ("y", "total") if self.adds else ("y",)

    @property
    def nbytes(self):
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def copies(self):
        """The memory floor, in copies of x."""
        return 1.5 if self.backward else 2 if self.adds else 1

    def bandwidth(self, seconds):
        """GB/s, counting each input and result of x's size once."""
        return 2 * self.copies * self.nbytes / seconds / 1e9

    def resized(self, nbytes):
        """The same case with the smallest batch that gives x at least this many bytes."""
        batch = math.ceil(nbytes * self.shape[0] / self.nbytes)
        return replace(self, shape=(batch, *self.shape[1:]))

    @property
    def stored_shape(self):
        batch, channels, *pixels = self.shape
        return (batch, *pixels, channels) if self.channels_last else self.shape

    def as_nchw(self, stored):
        return stored.swapaxes(1, 3).swapaxes(2, 3) if self.channels_last else stored

    def as_stored(self, nchw):
        moved = self.channels_last and nchw.ndim == 4
        return nchw.swapaxes(2, 3).swapaxes(1, 3) if moved else nchw


HOST_CASES = (
    Case("rows", "layer_norm", "float32", (1, 768)),
    Case("rows", "layer_norm", "float32", (128, 768)),
    Case("rows", "layer_norm", "float32", (2048, 768)),
    Case("rows", "layer_norm", "float32", (25088, 128)),
    Case("rows", "layer_norm", "float32", (8192, 4096)),
    Case("rows", "layer_norm", "float16", (24576, 1024)),
    Case("rows", "layer_norm", "bfloat16", (16384, 1024)),
    Case("rows", "layer_norm", "float32", (8192, 1024), backward=True),
    Case("rows", "layer_norm", "bfloat16", (16384, 1024), backward=True),
    Case("rows", "rms_norm", "float32", (2048, 4096)),
    Case("rows", "rms_norm", "bfloat16", (2048, 4096)),
    Case("rows", "rms_norm", "float32", (2048, 4096), backward=True),
    Case("rows", "l2_normalize", "float32", (100000, 384)),
    Case("rows", "l2_normalize", "float32", (100000, 384), backward=True),
    Case("layouts", "layer_norm", "float32", (32, 96, 56, 56)),
    Case("layouts", "group_norm", "float32", (2, 320, 96, 96)),
    Case("layouts", "group_norm", "float32", (2, 320, 96, 96), backward=True),
    Case("layouts", "group_norm", "float32", (2, 320, 96, 96), channels_last=True),
    Case("layouts", "group_norm", "float32", (2, 320, 96, 96), backward=True, channels_last=True),
    Case("fused", "group_norm", "float32", (1, 512, 192, 192), silu=True),
    Case("fused", "group_norm", "bfloat16", (2, 640, 48, 48), channels_last=True, silu=True),
    Case("fused", "add_rms_norm", "bfloat16", (2048, 4096)),
)
SHORT_ROWS = Case("widths", "layer_norm", "float32", (400000, 24))
"""Run only when it is named."""


def gpu_cases():
    """The host's cases with larger batches, but for the single row, and RMSNorm at many widths."""
    single_row, *others = HOST_CASES
    others += [
        Case("widths", "rms_norm", "bfloat16", (1, width), backward=backward)
        for backward in (False, True)
        for width in GPU_WIDTHS
    ]
    return (single_row, *dict.fromkeys(case.resized(GPU_BYTES) for case in others))


def matches(name, words):
    """Whether the name holds any of the words. An x may stand for ×."""
    return any(word.lower().replace("×", "x") in name.lower().replace("×", "x") for word in words)


def select(cases, words):
    return [case for case in cases if not words or matches(case.name, words)]


def make_inputs(case):
    """Dense, random normal NumPy arrays by name. Those of x's size have the stored shape."""
    large = ["x", *["dy"] * case.backward, *["residual"] * case.adds]
    shapes = dict.fromkeys(large, case.stored_shape) | dict.fromkeys(case.parameters, case.shape[1])
    inputs = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        inputs[name] = np.empty(shape, DTYPES[case.dtype])
        flat, values = inputs[name].reshape(-1), _normal_values(seed, case.dtype)
        for start in range(0, flat.size, values.size):
            flat[start : start + values.size] = values[: flat.size - start]
    return inputs


@cache
def _normal_values(seed, dtype):
    # Repeating these is far quicker than drawing more. Their count is prime, so no row repeats.
    return np.random.default_rng(seed).standard_normal(1_000_003).astype(DTYPES[dtype])
