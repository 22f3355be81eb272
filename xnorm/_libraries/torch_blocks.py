"""Tensors on the host whose storage owns a block.

PyTorch has no hook for this in Python, and a storage over foreign memory cannot be resized. So the
storage of a tensor of one element has its memory exchanged for a block. All else of it is
PyTorch's, including the allocator with which it grows.
"""

import ctypes
import mmap
from typing import Any, cast

import torch
from torch import Tensor

from xnorm._core.call import Shape
from xnorm._host.llvm import cache, objects
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._libraries import blocks, spare

_quick: Any = torch._C._dynamo.guards


def in_block(shape: Shape, strides: Shape, dtype: torch.dtype, nbytes: int) -> Tensor:
    if spare.keeps(nbytes) and not _profiles_memory():
        seed = _quick._empty_strided_cpu((1,), (1,), dtype)
        if _exchange((seed.untyped_storage()._cdata, seed.data_ptr(), seed.nbytes, nbytes, _free)):
            # Autograd does not take this for a view. PyTorch's own compiled code returns such.
            return cast(Tensor, _quick._reinterpret_tensor(seed, shape, strides, 0))
    tensor = cast(Tensor, _quick._empty_strided_cpu(shape, strides, dtype))
    # As in NumPy: a fresh result this large would otherwise spend its time in page faults.
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(tensor.data_ptr() + skipped, nbytes - skipped, blocks.MADV_HUGEPAGE)
    return tensor


def _profiles_memory() -> bool:
    """`c10::memoryProfilingEnabled`. The profiler sees only what PyTorch's allocator gives."""
    if not torch._C._autograd._profiler_enabled():
        return False
    is_enabled = ctypes.CFUNCTYPE(ctypes.c_bool)
    return bool(is_enabled(("_ZN3c1022memoryProfilingEnabledEv", ctypes.CDLL(torch._C.__file__)))())


def _generate_exchange(target: Target) -> str:
    """It returns the block's address, or 0 if it has changed nothing."""
    code = Code("xnorm_exchange", target, "ptr", "ptr")
    storage, data, old_size, size, free = (
        objects.integer(objects.item(code.parameters[1], i)) for i in range(5)
    )
    # After its virtual table and its counts, a `c10::StorageImpl` has its data, a deleter, the
    # deleter's argument, a device and a size. One that does not show these is left alone.
    fields = [storage.cast("inttoptr", "ptr") + offset for offset in (16, 24, 32, 48)]
    its_data, deleter, argument, its_size = (code.load(field, "i64") for field in fields)
    block = code.variable(0)
    with code.when((its_data == data) & (argument == data) & (its_size == old_size)):
        block.set(blocks.Ledger(code).take(size))
    with code.when(block.get() != 0):
        code.call_address("i32", deleter.cast("inttoptr", "ptr"), data)
        for field, v in zip(fields, (block.get(), free, block.get(), size), strict=True):
            code.store(field, v)
    return code.returning(objects.new_integer(block.get()).cast("ptrtoint", "i64"))


_exchange = cache.builtin(_generate_exchange)
_free = blocks.address_of(blocks.generate_free, 0)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.pythonapi)
)
