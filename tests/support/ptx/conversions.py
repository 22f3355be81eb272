"""`cvt` from and to floats, with the narrow formats that come in pairs."""

import ml_dtypes
import numpy as np

from .floats import canonical, flushed
from .opcodes import INTEGER, TYPES, Operation, defines

TO_WHOLE = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}
FORMATS = {
    **{name: TYPES[name] for name in ("f16", "bf16", "f32", "f64")},
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
}
ANY_FLOAT = "f16|bf16|f32|f64"
BYTE_OR_LESS = "e4m3|e5m2|e2m1"


def exactly(values):
    """The values in a float that holds them all. Linux's long double has 64 bits or more."""
    is_long = values.dtype.kind in "iu" and values.itemsize == 8
    return values.astype(np.longdouble if is_long else np.float64)


def rounded(values, to, mode, saturates=False):
    """The values in a format, rounded once. A `mode` of None says that they all fit."""
    dtype, values = FORMATS[to], exactly(values)
    limits = ml_dtypes.finfo(dtype)
    largest = float(limits.max)
    if mode:
        last_place = np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant
        stays_finite = {"n": False, "z": True, "m": values > 0, "p": values < 0}[mode]
        saturates |= stays_finite & np.isfinite(values)
        values = np.ldexp(TO_WHOLE[mode](np.ldexp(values, -last_place)), last_place)
        values = np.where(saturates, values.clip(-largest, largest), values)
    if to == "e2m1":
        return np.where(values != values, largest, values).astype(dtype)  # it has no NaN
    return canonical(values.astype(np.float64).astype(dtype))


@defines(rf"cvt(?:\.r([nzmp])(i)?)?(\.ftz)?(\.sat)?\.({ANY_FLOAT})\.({ANY_FLOAT}|{INTEGER})")
def to_float(mode, to_whole, ftz, clamps, to, type):
    def compute(a):
        a = flushed(a, ftz)
        a = rounded(TO_WHOLE[mode](a), to, None) if to_whole else rounded(a, to, mode)
        return flushed(np.where(a > 0, np.minimum(a, 1), 0).astype(a.dtype) if clamps else a, ftz)

    return Operation(compute, [to], [type])


@defines(rf"cvt\.r([nzmp])i(\.ftz)?(?:\.sat)?\.({INTEGER})\.({ANY_FLOAT})")
def to_integer(mode, ftz, to, type):
    limits = np.iinfo(TYPES[to])
    top_bit = limits.min or limits.max // 2 + 1
    for_nan = top_bit if type == "f64" or limits.bits == 64 else 0

    def compute(a):
        whole = TO_WHOLE[mode](exactly(flushed(a, ftz))).astype(np.longdouble)
        return np.where(a != a, np.longdouble(for_nan), whole.clip(limits.min, limits.max))

    return Operation(compute, [to], [type])


def pair_type(name):
    return f"b{2 * ml_dtypes.finfo(FORMATS[name]).bits}"


def paired(high, low):
    width = ml_dtypes.finfo(high.dtype).bits
    high, low = (half.view(f"u{half.itemsize}").astype(np.uint32) for half in (high, low))
    return high << width | low


def unpaired(pair, name):
    dtype = FORMATS[name]
    halves = np.divmod(pair.astype(np.uint32), 1 << ml_dtypes.finfo(dtype).bits)
    return [half.astype(f"u{dtype.itemsize}").view(dtype) for half in halves]


@defines(r"cvt\.r([nz])(\.satfinite)?\.(f16|bf16)x2\.(f32)")
@defines(rf"cvt\.r(n)(\.satfinite)\.({BYTE_OR_LESS})x2\.(f32|f16x2|bf16x2)")
@defines(rf"cvt\.r(n)()\.(f16)x2\.((?:{BYTE_OR_LESS})x2)")
def to_pair(mode, saturates, to, type):
    """From two float32, of which the first goes to the upper half, or from another pair."""
    half = type.removesuffix("x2")

    def compute(*sources):
        halves = sources if type == "f32" else unpaired(*sources, half)
        return paired(*(rounded(a, to, mode, bool(saturates)) for a in halves))

    return Operation(compute, [pair_type(to)], ["f32"] * 2 if type == "f32" else [pair_type(half)])
