"""NumPy arrays' layouts and addresses, read from their structs by generated code.

A description is one string of bytes. Each argument has a word for its number of dimensions, or for
what else it is. An array goes on with its dtype's number, its byte order and whether it is
writable, and then each axis's size and stride.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xnorm._core import dtypes
from xnorm._core.interfaces import Arrays, Layout
from xnorm._host.llvm import cache, compiler, objects
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.objects import Ndarray
from xnorm._host.llvm.vector import Vector, VectorLike, select

_WRITABLE = 0x400
"""NumPy's own flag."""
_NONE, _FOREIGN = -1, -2
_SWAPPED = np.dtype(float).newbyteorder().byteorder


def layouts_of(description: bytes) -> list[Layout | None] | None:
    words, found, at = tuple(memoryview(description).cast("q")), list[Layout | None](), 0
    while at < len(words):
        ndim = words[at]
        if ndim == _NONE:
            found.append(None)
            at += 1
            continue
        if ndim == _FOREIGN or (dtype := _readable(words[at + 1], words[at + 2])) is None:
            return None
        writable, axes, at = words[at + 3] != 0, at + 4, at + 4 + 2 * ndim
        shape, strides = words[axes:at:2], words[axes + 1 : at : 2]
        found.append(Layout(shape, strides, dtype, None, 1, writable))
    return found


@functools.cache
def _readable(number: int, order: int) -> np.dtype[Any] | None:
    # NumPy numbers other packages' dtypes from 256 up.
    known = map(dtypes.numpy_dtype, dtypes.OF_ML_DTYPES if number >= 256 else "?bBhHiIlLqQefd")
    dtype: np.dtype[Any] | None = next((dtype for dtype in known if dtype.num == number), None)
    # A float8 dtype can have a byte order, which means nothing.
    if dtype is not None and dtype.itemsize > 1 and chr(order) == _SWAPPED:
        return dtype.newbyteorder()
    return dtype


def _generate_describe(target: compiler.Target) -> str:
    code = Code("xnorm_describe", target, "ptr", "ptr")
    _, arguments = code.parameters
    words = code.variable(objects.length(arguments))
    with _each(arguments) as (_, some), code.when(_is_array(some)):
        words.add(3 + 2 * Ndarray(some).ndim)
    result = objects.new_bytes(words.get() * 8)
    end = code.variable(objects.contents(result))

    def write(*values: VectorLike) -> None:
        for v in values:
            code.store(end.get(), code.integer(v))
            end.add(8)

    with code.when(result.cast("ptrtoint", "i64") != 0), _each(arguments) as (_, some):
        with code.when(~_is_array(some)):
            write(select(objects.is_same(some, None), code.integer(_NONE), _FOREIGN))
        with code.when(_is_array(some)):
            array = Ndarray(some)
            write(array.ndim, array.dtype_number, array.byte_order, array.flags & _WRITABLE)
            with code.loop(0, array.ndim) as axis:
                write(array.size(axis), array.stride(axis))
    return code.returning(result.cast("ptrtoint", "i64"))


def _generate_addresses(target: compiler.Target) -> str:
    code = Code("xnorm_addresses", target, "ptr", "ptr")
    _, arguments = code.parameters
    result = objects.new_tuple(objects.length(arguments))
    with code.when(result.cast("ptrtoint", "i64") != 0), _each(arguments) as (index, some):
        address = code.variable(0)
        with code.when(_is_array(some)):
            address.set(Ndarray(some).data.cast("ptrtoint", "i64"))
        objects.set_integer(result, index, address.get())
    return code.returning(result.cast("ptrtoint", "i64"))


def _is_array(some: Vector) -> Vector:
    return objects.is_same(objects.type_of(some), np.ndarray)


@contextmanager
def _each(arguments: Vector) -> Iterator[tuple[Vector, Vector]]:
    with arguments.code.loop(0, objects.length(arguments)) as index:
        yield index, objects.item(arguments, index)


describe: Callable[[Arrays], bytes] = cache.builtin(_generate_describe)
addresses: Callable[[Arrays], tuple[int, ...]] = cache.builtin(_generate_addresses)
