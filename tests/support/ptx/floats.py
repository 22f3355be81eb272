"""The instructions that compute on float32 and float64."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from tests.support.emulator import build

from .integers import COMPARISONS
from .opcodes import FLOAT, TYPES, Operation, defines

TINY = np.finfo(np.float32).tiny
APPROXIMATED = {
    # With a divisor above 2¹²⁶, the reciprocal is taken to be 0.
    "div.approx": lambda a, b: np.where(abs(b) > 2.0**126, a * np.copysign(0, b), a / b),
    "div.full": np.divide,
    "rcp.approx": np.reciprocal,
    "sqrt.approx": np.sqrt,
    "rsqrt.approx": lambda a: 1 / np.sqrt(a),
    "ex2.approx": np.exp2,
    "lg2.approx": np.log2,
}


def flushed(values, ftz):
    """Under `.ftz`, a subnormal float32 is a zero of its sign."""
    if not ftz or values.dtype != np.float32:
        return values
    return np.where(abs(values) < TINY, values * 0, values)


def canonical(values):
    """The NaN that a GPU makes, in each format but float64, has all bits set except the sign."""
    if values.itemsize == 8:
        return values
    bits = values.view(f"i{values.itemsize}")
    return np.where(values != values, np.iinfo(bits.dtype).max, bits).view(values.dtype)


@cache
def ieee():
    source = Path(__file__).with_name("ieee.cpp")
    flags = [*build.COMMON, "-O3", "-frounding-math", "-fno-math-errno", "-shared"]
    name = f"ieee-{build.digest(source.read_text(), *flags)}.so"
    return ctypes.CDLL(build.cached(name, lambda path: build.gxx(*flags, source, "-o", path)))


@defines(rf"(add|sub|mul|div|fma|rcp|sqrt)(?:\.r([nzmp]))?(\.ftz)?\.({FLOAT})")
def exact(name, mode, ftz, type):
    function = getattr(ieee(), f"{name}_{type}")
    function.argtypes = (ctypes.c_void_p, ctypes.c_long, ctypes.c_char, ctypes.c_bool)
    mode = (mode or "n").encode()

    def compute(*operands):
        rows = np.empty((len(operands), max(map(len, operands))), TYPES[type])
        for i, operand in enumerate(operands):
            rows[i] = operand
        function(rows.ctypes.data, rows.shape[1], mode, ftz)
        return rows[0].copy()

    return Operation(compute, [type], [type] * {"fma": 3, "rcp": 1, "sqrt": 1}.get(name, 2))


@defines(rf"({'|'.join(APPROXIMATED)})(\.ftz)?\.f32")
def approximate(name, ftz):
    """The ISA gives only bounds. This takes the farther of the two floats around the exact value.

    That is within each bound, and shows wherever an exact instruction was needed.
    """

    def compute(*operands):
        value = APPROXIMATED[name](*(flushed(a, ftz).astype(np.float64) for a in operands))
        nearest = value.astype(np.float32)
        farther = np.nextafter(nearest, np.copysign(np.inf, value - nearest).astype(np.float32))
        errs = (value != nearest) & (abs(nearest) > TINY) & np.isfinite(nearest + 0 * farther)
        return canonical(flushed(np.where(errs, farther, nearest), ftz))

    return Operation(compute, ["f32"], ["f32"] * (1 + name.startswith("div")))


@defines(r"(rcp|rsqrt)\.approx\.ftz\.f64")
def approximate_high_word(name):
    """These start an iteration. They read and write only the upper 32 bits."""

    def high_word(values):
        values = np.where(abs(values) < np.finfo(float).tiny, values * 0, values)
        return (values.view(np.uint64) >> 32 << 32).view(float)

    function = APPROXIMATED[f"{name}.approx"]
    return Operation(lambda a: high_word(function(high_word(a))), ["f64"], ["f64"])


@defines(r"rsqrt\.approx\.f64")
def reciprocal_root():
    return Operation(APPROXIMATED["rsqrt.approx"], ["f64"], ["f64"])


@defines(rf"(abs|neg)(\.ftz)?\.({FLOAT})")
def change_sign(name, ftz, type):
    function = np.abs if name == "abs" else np.negative
    return Operation(lambda a: function(flushed(a, ftz)), [type], [type])


@defines(rf"copysign\.({FLOAT})")
def copy_sign(type):
    return Operation(lambda sign, size: np.copysign(size, sign), [type], [type, type])


@defines(rf"(min|max)(\.ftz)?(\.NaN)?\.({FLOAT})")
def extreme(name, ftz, keeps_nan, type):
    """A number wins over a NaN, unless `.NaN` is given, and −0 is less than +0."""

    def compute(a, b):
        a, b = flushed(a, ftz), flushed(b, ftz)
        is_less = (a < b) | (a == b) & np.signbit(a)
        is_unordered = (a != a) | (b != b)
        takes_a = np.where(is_unordered, (a != a) == bool(keeps_nan), is_less == (name == "min"))
        return canonical(np.where(takes_a, a, b))

    return Operation(compute, [type], [type, type])


@defines(rf"setp\.(?:(eq|ne|lt|le|gt|ge)(u)?|(num|nan))(\.ftz)?\.({FLOAT})")
def compare(name, if_unordered, kind, ftz, type):
    def compute(a, b):
        is_unordered = (a != a) | (b != b)
        if kind:
            return is_unordered == (kind == "nan")
        holds = COMPARISONS[name](flushed(a, ftz), flushed(b, ftz))
        return holds | is_unordered if if_unordered else holds & ~is_unordered

    return Operation(compute, ["pred"], [type, type])
