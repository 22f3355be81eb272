"""Dtypes by name, which is what all array libraries agree on."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from xnorm._core import process
from xnorm._math.formats import E8M0, FLOAT4

FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
PAIRS = "float4_e2m1fn_x2"
"""PyTorch's bytes of two float4. In a layout, it is a record of one byte with this name."""
QUANTIZED = ("int8", "uint8", *FLOAT8, FLOAT4, PAIRS)
"""These are computed in float32. A forward function also rounds to them, and saturates."""
OF_ML_DTYPES = ("bfloat16", *FLOAT8, FLOAT4, E8M0)
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool")
OF_X = FLOATS + FLOAT8 + INTEGERS
READABLE = (*OF_X, FLOAT4, E8M0, PAIRS)
"""What the kernels take as it is. `PAIRS` they only write."""

_PAIRS = np.dtype([(PAIRS, np.uint8)])


def name_of(dtype: Any) -> str:
    """`float32` for any library's float32, in either byte order."""
    try:
        return PAIRS if dtype is _PAIRS else str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype).rpartition(".")[2]


cached_name_of = functools.lru_cache(maxsize=64, typed=True)(name_of)
"""For what each call asks, since NumPy takes microseconds to name a dtype."""


def numpy_dtype(name: str) -> Any:
    if name in OF_ML_DTYPES:
        return np.dtype(getattr(process.imported("ml_dtypes"), name))
    return _PAIRS if name == PAIRS else np.dtype(name)


def holds(buffer: str, dtype: str) -> bool:
    """Whether a buffer takes a result of this dtype. Bytes take the bits of a small float."""
    if buffer == "uint8" and dtype in (*FLOAT8, E8M0, FLOAT4, PAIRS):
        return True
    return buffer == dtype or (buffer, dtype) == (PAIRS, FLOAT4)


def is_real(name: str) -> bool:
    return name.startswith(("float", "bfloat", "int", "uint", "bool"))


def default_result(name: str) -> str:
    if name in FLOATS:
        return name
    return "float32" if name in QUANTIZED else "float64"


def arithmetic(name: str) -> str:
    return "float64" if default_result(name) == "float64" else "float32"


def wider(a: str, b: str) -> str:
    """The narrowest float dtype that holds the default results of both."""
    a, b = default_result(a), default_result(b)
    if a == b:
        return a
    return "float64" if "float64" in (a, b) else "float32"


def widest_arithmetic(names: Iterable[str]) -> str:
    """The dtype in which arrays of these dtypes are added."""
    return "float64" if "float64" in [arithmetic(name) for name in names] else "float32"


def is_finite(number: float) -> bool:
    """torch.compile traces this for a number that changes, and does not trace math.isfinite."""
    return abs(number) <= 1.7976931348623157e308  # PyTorch 2.7 misreads `sys.float_info`.
