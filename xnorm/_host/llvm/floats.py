"""The few operations on vectors of floats that all others are built of."""

from xnorm._host.llvm.vector import BITS, Vector, VectorLike, matched, select

FLOAT_OF_BITS = {32: "float", 64: "double"}


def to_bits(v: Vector) -> Vector:
    return v.cast("bitcast", f"i{BITS[v.kind]}")


def from_bits(bits: Vector) -> Vector:
    return bits.cast("bitcast", FLOAT_OF_BITS[BITS[bits.kind]])


def absolute(v: Vector) -> Vector:
    return v.intrinsic("fabs")


def round_to_even(v: Vector) -> Vector:
    if v.code.target.has("sse4.1"):
        return v.intrinsic("roundeven")
    # From here up every float is whole, so adding it rounds.
    whole = 2.0 ** (23 if v.kind == "float" else 52)
    size = absolute(v)
    return select(size < whole, (size + whole - whole).intrinsic("copysign", v), v)


def fma(a: Vector, b: VectorLike, c: VectorLike) -> Vector:
    if not a.code.target.has("fma"):
        return a * b + c
    a, b, c = matched(a, b, c)
    return a.intrinsic("fma", b, c)
