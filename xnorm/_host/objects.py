"""Python's and NumPy's objects, as generated code reads them.

Asking for an array's address or shape from Python takes longer than a small kernel does.
"""

import ctypes
from typing import NamedTuple

from xnorm._host.vector import Operand, Vector

_HEADER = object.__basicsize__


def length(container: Vector) -> Vector:
    """Of a tuple."""
    return container.code.load_invariant(container + _HEADER, "i64")


def item(container: Vector, index: Operand) -> Vector:
    """Of a tuple."""
    return container.code.load_invariant(container + tuple.__basicsize__ + index * 8, "ptr")


def contents(text: Vector) -> Vector:
    """The address of the first of these bytes. An empty object has room for a final zero."""
    return text + (bytes.__basicsize__ - 1)


def new_bytes(size: Vector) -> Vector:
    """A bytes object to fill in, or null with an exception set. It needs the GIL."""
    code = size.code
    address = ctypes.cast(ctypes.pythonapi.PyBytes_FromStringAndSize, ctypes.c_void_p).value
    function = code.integer(address or 0).cast("inttoptr", "ptr")
    return code.value("ptr", 1, f"call ptr {function.name}(ptr null, {size})")


def is_same(some: Vector, known: object) -> Vector:
    """`some is known`, for an object that outlives the code."""
    return some.cast("ptrtoint", "i64") == id(known)


def type_of(some: Vector) -> Vector:
    return some.code.load_invariant(some + (_HEADER - 8), "ptr")


class Ndarray(NamedTuple):
    """The fields of NumPy 2's `PyArrayObject` and `PyArray_Descr`, which its ABI fixes."""

    address: Vector

    @property
    def data(self) -> Vector:
        return _field(self.address, 0, "ptr")

    @property
    def ndim(self) -> Vector:
        return _field(self.address, 8, "i32")

    def size(self, axis: Vector) -> Vector:
        return axis.code.load(_field(self.address, 16, "ptr") + axis * 8, "i64")

    def stride(self, axis: Vector) -> Vector:
        return axis.code.load(_field(self.address, 24, "ptr") + axis * 8, "i64")

    @property
    def flags(self) -> Vector:
        return _field(self.address, 48, "i32")

    @property
    def byte_order(self) -> Vector:
        return _field(self._dtype, 10, "i8")

    @property
    def dtype_number(self) -> Vector:
        return _field(self._dtype, 12, "i32")

    @property
    def itemsize(self) -> Vector:
        return _field(self._dtype, 24, "i64")

    @property
    def _dtype(self) -> Vector:
        return _field(self.address, 40, "ptr")


def _field(some: Vector, offset: int, kind: str) -> Vector:
    v = some.code.load_invariant(some + (_HEADER + offset), kind)
    return v if kind in ("ptr", "i64") else v.cast("sext", "i64")
