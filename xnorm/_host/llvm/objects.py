"""Python's and NumPy's objects, as generated code reads them.

Asking for an array's address or shape from Python takes longer than a small kernel does.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import C_API
from xnorm._host.llvm.vector import Vector, VectorLike

_HEADER = object.__basicsize__


def length(container: Vector) -> Vector:
    """Of a tuple."""
    return container.code.load_invariant(container + _HEADER, "i64")


def item(container: Vector, index: VectorLike) -> Vector:
    """Of a tuple."""
    return container.code.load_invariant(container + tuple.__basicsize__ + index * 8, "ptr")


def contents(text: Vector) -> Vector:
    """The address of the first of these bytes. An empty object has room for a final zero."""
    return text + (bytes.__basicsize__ - 1)


def new_bytes(size: Vector) -> Vector:
    """A bytes object to fill in, or null with an exception set. It needs the GIL."""
    return _call("ptr", "PyBytes_FromStringAndSize", size.code.integer(0), size)


def new_tuple(length: Vector) -> Vector:
    """A tuple to fill in, or null with an exception set. It needs the GIL."""
    return _call("ptr", "PyTuple_New", length)


def integer(number: Vector) -> Vector:
    """The value of an int that is not negative. It needs the GIL."""
    return _call("i64", "PyLong_AsSize_t", number)


def real(number: Vector) -> Vector:
    """The value of a float. It needs the GIL."""
    return _call("double", "PyFloat_AsDouble", number)


def new_integer(number: Vector) -> Vector:
    return _call("ptr", "PyLong_FromSize_t", number)


def set_integer(container: Vector, index: Vector, number: Vector) -> None:
    """Fill in an item of a new tuple."""
    _call("i32", "PyTuple_SetItem", container, index, new_integer(number))


@contextmanager
def memory(size: Vector) -> Iterator[Vector]:
    """So many bytes for the body. Without them it is skipped, and a MemoryError is set."""
    code, start = size.code, _call("ptr", "PyMem_Malloc", size)
    with code.when(start.cast("ptrtoint", "i64") == 0):
        code.call_address("ptr", code.symbol(C_API, "PyErr_NoMemory"))
    with code.when(start.cast("ptrtoint", "i64") != 0):
        yield start
        _call("i32", "PyMem_Free", start)


@contextmanager
def without_gil(code: Code) -> Iterator[None]:
    state = code.call_address("ptr", code.symbol(C_API, "PyEval_SaveThread"))
    yield
    _call("i32", "PyEval_RestoreThread", state)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(name: str, address: int) -> Callable[[Any], Any]:
    """A function of (self, argument) as a built-in, which is called far quicker than by ctypes."""
    takes_one_object = 0x8
    definition = _MethodDefinition(name.encode(), address, takes_one_object)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    # As its `self`, the definition lives as long as the built-in does.
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[[Any], Any] = new(ctypes.addressof(definition), definition, None)
    return function


def start_thread(address: int, argument: object) -> bool:
    """Run a function of one object on a new thread without the GIL, if one can be started.

    `threading` would give a greenlet once gevent has patched it, and such code never yields.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.py_object)
    start = signature(("PyThread_start_new_thread", ctypes.pythonapi))
    # The thread outlives the interpreter, and so must its argument.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    if start(address, argument) != -1:
        return True
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(argument))
    return False


def held_lock() -> int:
    """The address of a new lock of CPython's, which generated code may use without the GIL."""
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi["PyThread_acquire_lock"](ctypes.c_void_p(lock), 0)
    return lock


def acquire(lock: Vector, microseconds: int) -> None:
    """Sleep until it is released, or for this long if that is not negative."""
    timeout, interruptible = lock.code.integer(microseconds), lock.code.constant("i32", 0)
    _call("i32", "PyThread_acquire_lock_timed", lock, timeout, interruptible)


def release(lock: Vector) -> None:
    _call("i32", "PyThread_release_lock", lock)


def _call(kind: str, name: str, *arguments: Vector) -> Vector:
    code = arguments[0].code
    return code.call_address(kind, code.symbol(C_API, name), *arguments)


def is_same(some: Vector, known: type | None) -> Vector:
    """`some is known`."""
    path = ("builtins", "None") if known is None else (known.__module__, known.__name__)
    return some.cast("ptrtoint", "i64") == some.code.symbol(*path).cast("ptrtoint", "i64")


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
