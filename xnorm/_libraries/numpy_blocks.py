"""Arrays that own a block, through NumPy's hook for allocators (NEP 49)."""

import contextvars
import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from xnorm._core.call import Array
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import select
from xnorm._libraries import blocks, spare

_multiarray: Any = np._core.multiarray  # type: ignore[attr-defined]
_SET_HANDLER = 304
"""The place of `PyDataMem_SetHandler` in the table of NumPy's C API, which its ABI fixes."""


def in_block(allocate: Callable[[], Array], nbytes: int) -> Array:
    """An allocator that the user has installed, as for pinned memory, is left in charge."""
    if not spare.keeps(nbytes) or _multiarray.get_handler_name() != "default_allocator":
        return allocate()
    # The handler is a context variable. Set in a copy, it stays set for no one, whatever is raised.
    context = contextvars.copy_context()
    context.run(_set_handler, _capsule)
    return context.run(allocate)


def _generate_malloc(target: Target) -> str:
    code = Code("xnorm_malloc", target, "ptr", "i64")
    return code.returning(blocks.Ledger(code).take(code.parameters[1]))


def _generate_calloc(target: Target) -> str:
    code = Code("xnorm_calloc", target, "ptr", "i64", "i64")
    size = code.parameters[1] * code.parameters[2]
    block = blocks.Ledger(code).take(size)
    with code.when(block != 0):
        blocks.call_c(code, "i64", "memset", block, 0, size)
    return code.returning(block)


def _generate_realloc(target: Target) -> str:
    code = Code("xnorm_realloc", target, "ptr", "i64", "i64")
    (_, old, size), ledger = code.parameters, blocks.Ledger(code)
    block = ledger.take(size)
    with code.when((block != 0) & (old != 0)):
        old_size = blocks.size_of(old)
        blocks.call_c(code, "i64", "memcpy", block, old, select(size < old_size, size, old_size))
        ledger.give_back(old)
    return code.returning(block)


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _new_capsule() -> object:
    handler = _Handler(
        name=b"xnorm",
        version=1,
        malloc=blocks.address_of(_generate_malloc),
        calloc=blocks.address_of(_generate_calloc),
        realloc=blocks.address_of(_generate_realloc),
        free=blocks.address_of(blocks.generate_free, 1),
    )
    name = b"mem_handler"
    # The capsule holds neither, and an array may outlive this module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, name)))
    new = _python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    return new(ctypes.addressof(handler), name, None)


_capsule = _new_capsule()
_api = _python_function(
    "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p
)(_multiarray._ARRAY_API, None)
_set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_api[_SET_HANDLER])
