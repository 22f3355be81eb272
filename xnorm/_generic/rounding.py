"""From the floats of the arithmetic to a result's dtype."""

import numpy as np

from xnorm._core import dtypes
from xnorm._core.call import Array
from xnorm._generic.math import ArrayMath, dtype_of
from xnorm._math import formulas, special
from xnorm._math.formats import E8M0, FLOAT4, LARGEST
from xnorm._math.values import Value


def rounded(m: ArrayMath, v: Value, dtype: str, holder: str) -> Array:
    """v, rounded to `dtype`, in an array of `holder`: the same dtype, or bytes for its bits."""
    xp = m.xp
    if dtype == E8M0:
        exponents = xp.astype(v, xp.float32).view(xp.int32) >> 23 & 0xFF
        return xp.astype(exponents, xp.uint8).view(dtype_of(xp, holder))
    if dtype == FLOAT4 and holder != FLOAT4:
        codes = _float4_codes(m, v)
        return (codes[..., 0::2] | codes[..., 1::2] << 4).view(dtype_of(xp, holder))
    if dtype in (*dtypes.FLOAT8, FLOAT4):
        v = special.clip(m, v, -LARGEST[dtype], LARGEST[dtype])
        if m.bits == 64:
            # A library may go by way of float32, which must not bring v onto a tie.
            near = formulas.upper_bits(m, v, 12)
            v = m.where(v == near, v, near + xp.sign(v - near) * m.abs(near) * 2.0**-20)
    elif dtype in dtypes.QUANTIZED:
        limits = np.iinfo(dtype)
        v = m.where(xp.isnan(v), 0.0, m.round(m.value(v)))
        v = special.clip(m, v, float(limits.min), float(limits.max))
    found = xp.astype(v, dtype_of(xp, dtype))
    return found if holder == dtype else found.view(xp.uint8)


def _float4_codes(m: ArrayMath, v: Value) -> Array:
    """Its magnitudes go by halves up to 2, by ones up to 4, and then to 6."""
    size = m.abs(v)
    code = m.where(size < 4.0, m.round(size) + 2.0, m.where(size <= 5.0, 6.0, 7.0))
    code = m.where(size < 2.0, m.round(2.0 * size), code)
    return m.xp.astype(m.where(m.xp.signbit(v), code + 8.0, code), m.xp.uint8)
