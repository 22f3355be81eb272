"""The exact reduction of a large angle, by the method of Payne and Hanek."""

import math

from xnorm._host.llvm.vector import BITS, Vector, select
from xnorm._math.trigonometry import scaled_pi

_TABLE_BYTES = 144
_FRACTION_BITS = 1104
"""Of 1 / 2π in the table: enough for the largest double, with zeros above for the least angle."""


def small_angle(v: Vector, largest: float) -> Vector:
    """As `AngleMath.small_angle`. An angle's sine and cosine share it."""
    return v.code.once(("small_angle", v.name, v.type), lambda: _small_angle(v, largest))


def _small_angle(v: Vector, largest: float) -> Vector:
    code, angles = v.code, v.code.variable(v)
    with code.when((v.intrinsic("fabs") > largest).any(), rarely=True):
        lanes, step = code.stack(v.type), BITS[v.kind] // 8
        code.store(lanes, v)
        with code.loop(0, v.lanes * step, step) as offset:
            angle = code.load(lanes + offset, v.kind).to("double")
            size = angle.intrinsic("fabs")
            with code.when((size > largest) & (size < math.inf)):
                left = _without_turns(size)
                code.store(lanes + offset, select(angle < 0.0, -left, left).to(v.kind))
        angles.set(code.load(lanes, v.kind, v.lanes))
    return angles.get()


def _without_turns(size: Vector) -> Vector:
    """A finite double from 2**16 up, less the nearest multiple of 2π.

    It is a whole number times 256**e. The bytes of 1 / 2π that 256**e lifts above the point add
    only whole turns, so the next 16 are all that matter.
    """
    code, bits = size.code, size.cast("bitcast", "i64")
    exponent = (bits >> 52) - 1075
    whole = ((bits & (2**52 - 1)) | 2**52) << (exponent & 7)
    turns = (1 << 2 * _FRACTION_BITS - 1) // scaled_pi(_FRACTION_BITS)
    table = code.table("turns_per_radian", turns.to_bytes(_TABLE_BYTES, "little"))
    window = code.load(table + (_FRACTION_BITS // 8 - 16 - (exponent >> 3)), "i128")
    fraction = ((window * whole.cast("zext", "i128")) >> 64).cast("trunc", "i64")
    return fraction.to("double") * (math.tau / 2**64)
