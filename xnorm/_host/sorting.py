"""A counting sort of labels. NumPy's stable sort of them would take longer than the norm itself."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xnorm._host.llvm import cache, compiler
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import Vector, select


def counted_and_sorted(codes: NDArray[Any], count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return how often each code below `count` occurs, and the indices in the codes' order.

    The codes are dense int32 or int64, as the indices then are, and no one else may write them.
    """
    counts, order = np.zeros(count, np.int64), np.empty_like(codes)
    run = _compiled(f"i{8 * codes.itemsize}")
    run(codes.ctypes.data, len(codes), counts.ctypes.data, None)
    places = np.cumsum(counts) - counts
    run(codes.ctypes.data, len(codes), places.ctypes.data, order.ctypes.data)
    return counts, order


@functools.cache
def _compiled(kind: str) -> Callable[..., int]:
    address, _ = cache.load(generate, kind, target=compiler.host())
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(integer, pointer, integer, pointer, pointer)(address)


def generate(kind: str, target: Target) -> str:
    """Count each code. With an `order`, also store each index at its code's count so far."""
    code = Code("xnorm_sort_labels", target, "ptr", "i64", "ptr", "ptr")
    codes, length, counts, order = code.parameters
    itemsize = int(kind[1:]) // 8

    def counted(i: Vector) -> Vector:
        own = code.load(codes + itemsize * i, kind)
        counter = counts + 8 * (own if kind == "i64" else own.cast("zext", "i64"))
        code.store(counter, (so_far := code.load(counter, "i64")) + 1)
        return so_far

    sorts = order.cast("ptrtoint", "i64") != 0
    with code.loop(0, select(sorts, 0, length)) as i:
        counted(i)
    with code.loop(0, select(sorts, length, 0)) as i:
        code.store(order + itemsize * counted(i), i if kind == "i64" else i.cast("trunc", kind))
    return code.returning(code.integer(0))
