"""Between an array's bits and the floats that the kernels compute with."""

from typing import Any

import numpy as np

from xnorm._host.llvm.floats import absolute, fma, from_bits, round_to_even, to_bits
from xnorm._host.llvm.vector import Vector, maximum, minimum, select, type_name
from xnorm._math.formats import LARGEST


def decode(bits: Vector, dtype: np.dtype[Any], kind: str) -> Vector:
    """Elements of this dtype, given as integers of its width, as floats of this kind."""
    if not dtype.isnative:
        bits = bits.intrinsic("bswap")
    match dtype.name:
        case "float32" | "float64":
            return from_bits(bits).to(kind)
        case "bfloat16":
            return from_bits(bits.cast("zext", "i32") << 16).to(kind)
        case "float16":
            return _from_float16(bits).to(kind)
        case "float8_e5m2":
            return _from_float16(bits.cast("zext", "i16") << 8).to(kind)
        case "float8_e4m3fn":
            return _from_float8_e4m3(bits).to(kind)
        case "float8_e8m0fnu":
            exponent = bits.cast("zext", "i32")
            # Its least is a subnormal float32, and its greatest is NaN.
            is_end = (exponent == 0) | (exponent == 255)
            return from_bits(exponent << 23 | select(is_end, 1 << 22, 0)).to(kind)
        case "float4_e2m1fn":
            # As the lower ones of a float16, its fields make a number 2**14 times too small.
            wide = bits.cast("zext", "i16")
            return (_from_float16((wide & 7) << 9 | (wide & 8) << 12) * 2.0**14).to(kind)
        case "bool":
            return (bits != 0).cast("uitofp", kind)
    return bits.cast("uitofp" if dtype.kind == "u" else "sitofp", kind)


def encode(v: Vector, dtype: np.dtype[Any]) -> Vector:
    """The bits of the nearest elements of this dtype, with ties to even."""
    match dtype.name:
        case "float32" | "float64":
            bits = to_bits(v.to("float" if dtype.itemsize == 4 else "double"))
        case "bfloat16":
            bits = _to_bfloat16(_to_odd_float32(v))
        case "float16":
            bits = _to_float16(_to_odd_float32(v))
        case "float8_e4m3fn" | "float8_e5m2":
            bits = _to_float8(_to_odd_float32(v), dtype)
        case "float8_e8m0fnu":  # Only scales come here. See `Format.scale_of`.
            bits = to_bits(v.to("float")).shifted_down(23).cast("trunc", "i8")
        case "float4_e2m1fn":
            bits = _to_float4(_to_odd_float32(v))
        case _:
            limits = np.iinfo(dtype)
            v = minimum(maximum(select(v == v, v, 0.0), limits.min), limits.max)
            bits = round_to_even(v).cast("fptosi", "i32").cast("trunc", "i8")
    return bits if dtype.isnative else bits.intrinsic("bswap")


def packed(codes: Vector) -> Vector:
    """Bytes of two float4 each, with the even one in the low bits."""
    lanes = codes.lanes // 2
    both = codes.code.value("i16", lanes, f"bitcast {codes} to {type_name('i16', lanes)}")
    return (both | both.shifted_down(4)).cast("trunc", "i8")


def _to_odd_float32(v: Vector) -> Vector:
    """Rounded to odd, so that rounding once more gives what rounding v directly would."""
    if v.kind == "float":
        return v
    nearest = v.to("float")
    bits, back = to_bits(nearest), nearest.to("double")
    truncated = select(absolute(back) > absolute(v), bits - 1, bits)
    return from_bits(select(back == v, bits, truncated | 1))


def _rounded(bits: Vector, places: int) -> Vector:
    """The bits above so many places, rounded to even."""
    odd = bits.shifted_down(places) & 1
    return bits + ((1 << places - 1) - 1) + odd


def _to_bfloat16(v: Vector) -> Vector:
    target = v.code.target
    if target.has_masks and target.has("avx512bf16"):
        if v.lanes != 32:
            return v.cast("fptrunc", "bfloat").cast("bitcast", "i16")
        name, halves = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", (v.part(16, 16), v.part(0, 16))
        both = v.code.value("bfloat", 32, v.code.call("<32 x bfloat>", name, *halves))
        return both.cast("bitcast", "i16")
    return _upper_halves(select(v == v, _rounded(to_bits(v), 16), 0x7FC00000))


def _upper_halves(words: Vector) -> Vector:
    """One shuffle, where AVX-512 would shift, narrow and join."""
    if words.lanes != 32 or not words.code.target.has_masks:
        return words.shifted_down(16).cast("trunc", "i16")
    halves = words.code.value("i16", 64, f"bitcast {words} to <64 x i16>")
    return halves.shuffled(halves, range(1, 64, 2))


def _from_float8_e4m3(bits: Vector) -> Vector:
    """Its fields, as the lower ones of a float16, make a number 256 times too small."""
    wide = bits.cast("zext", "i16")
    size = wide & 0x7F
    return _from_float16(select(size == 0x7F, 0x7E00, (size << 7) | ((wide ^ size) << 8))) * 256.0


def _to_float8(v: Vector, dtype: np.dtype[Any]) -> Vector:
    fraction_bits, least_exponent = (3, -6) if dtype.name == "float8_e4m3fn" else (2, -14)
    dropped, least = 23 - fraction_bits, (127 + least_exponent) << 23
    size = minimum(absolute(v), LARGEST[dtype.name])
    exponent = maximum(to_bits(size) & 0x7F800000, least)
    # One ulp of this sum is one of the result, so its lowest bits count those, rounded to even.
    ulps = to_bits(size + from_bits(exponent + (dropped << 23)))
    first = least >> dropped
    code = select(v == v, ulps + exponent.shifted_down(dropped), first + 0x7F).cast("trunc", "i8")
    # The rest is done on bytes, four times as many at once. A saturating pack keeps the sign.
    sign = minimum(maximum(to_bits(v), -128), 127).cast("trunc", "i8") & -128
    return (code + -first % 256) | sign


def _to_float4(v: Vector) -> Vector:
    """Its codes count halves up to 2, ones up to 4, and twos up to 6: the least of three lines."""
    size, whole = absolute(v), 2.0**23  # Beside this, a sum's lowest bits are a rounded count.
    code = minimum(fma(size, 2.0, whole), size + (whole + 2))
    code = minimum(code, minimum(fma(size, 0.5, whole + 4), whole + 7))
    return (to_bits(code) | to_bits(v).shifted_down(28) & 8).cast("trunc", "i8")


def _from_float16(bits: Vector) -> Vector:
    if bits.code.target.has("f16c"):
        return bits.cast("bitcast", "half").to("float")
    wide = bits.cast("zext", "i32")
    size = wide & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, (255 - 31) << 23, (127 - 15) << 23)
    subnormal = to_bits(size.to("float") * 2.0**-24)
    return from_bits(select(size < 0x400, subnormal, normal) | ((wide ^ size) << 16))


def _to_float16(v: Vector) -> Vector:
    if v.code.target.has("f16c"):
        return to_bits(v.to("half"))
    size = absolute(v)
    normal = minimum(_rounded(to_bits(size), 13).shifted_down(13) - ((127 - 15) << 10), 0x7C00)
    # One ulp of 0.5 is float16's smallest step.
    subnormal = to_bits(size + 0.5) & 0x7FF
    bits = select(v == v, select(size < 2.0**-14, subnormal, normal), 0x7E00)
    return (bits | (to_bits(v).shifted_down(16) & 0x8000)).cast("trunc", "i16")
