"""Large results on the host lie in blocks, which are kept for the next result when they are freed.

Fresh pages must be zeroed by the system, which takes longer than a kernel does. A block returns
through the function that NumPy or PyTorch calls to free it, so no view of it can be left. That
function is generated code: it may run on any thread, without the GIL, or after the interpreter has
gone, and no signal handler or garbage collection cuts into it.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from xnorm._host.llvm import cache, compiler, objects
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import C_API, Target
from xnorm._host.llvm.vector import Vector, VectorLike
from xnorm._libraries import spare
from xnorm._libraries.spare import BLOCKS, BUSY, COUNT, LIMIT, TOTAL

_HUGE_PAGE = 2 << 20
"""Blocks are made of these. Offering small pages to the system costs much of what reuse gains."""
_START, _SIZE = -16, -8
"""Where the words before a block have the start of its mapping, and its size."""
MADV_FREE, MADV_HUGEPAGE, MADV_NOHUGEPAGE = 8, 14, 15
"""Linux's numbers, which a Python that was built on an old system lacks."""

# A result may be freed after the modules are.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(spare.ledger))


class Ledger:
    """Generates code that works on `spare.ledger`. Addresses are integers here."""

    def __init__(self, code: Code) -> None:
        self.code, self.words = code, objects.Ndarray(code.symbol(spare.__name__, "ledger")).data

    def __getitem__(self, index: VectorLike) -> Vector:
        return self.code.load(self.words + index * 8, "i64")

    def __setitem__(self, index: VectorLike, v: Vector) -> None:
        self.code.store(self.words + index * 8, v)

    def take(self, nbytes: Vector) -> Vector:
        """The newest block that is at most a quarter too large, else a fresh one, else 0."""
        code, size = self.code, (nbytes + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
        block = code.variable(0)
        with self.held():
            index = code.variable(self[COUNT])
            with code.repeat(lambda: (index.get() > 0) & (block.get() == 0)):
                index.add(-1)
                excess = self[BLOCKS + 1 + 2 * index.get()] - size
                with code.when((excess >= 0) & (excess * 4 <= size)):
                    block.set(self._remove(index.get()))
        with code.when(block.get() == 0):
            block.set(_mapped(size))
        return block.get()

    def give_back(self, block: Vector) -> None:
        """Keep the block if the system agrees to take its pages when it needs them, or free it."""
        code, size, unwanted = self.code, size_of(block), self.code.variable(block)
        with (
            code.when((size >= spare.SMALLEST) & (size <= self[LIMIT])),
            code.when(call_c(code, "i32", "madvise", block, size, MADV_FREE) == 0),
            self.held(),
        ):
            end = BLOCKS + 2 * self[COUNT]
            self[end], self[end + 1] = block, size
            self[COUNT] += 1
            self[TOTAL] += size
            unwanted.set(0)
            self.trim()
        with code.when(unwanted.get() != 0):
            _unmap(block)

    def trim(self) -> None:
        """Free the oldest blocks, until the rest are within the limit and leave room for one."""
        code = self.code
        with code.repeat(lambda: (self[TOTAL] > self[LIMIT]) | (self[COUNT] == spare.MOST_BLOCKS)):
            _unmap(self._remove(code.integer(0)))

    @contextmanager
    def held(self) -> Iterator[None]:
        """The body is skipped while another thread holds the ledger, so none ever waits."""
        busy = self.words + BUSY * 8
        with self.code.when(self.code.swap_if(busy, 0, 1)):
            yield
            self.code.swap_if(busy, 1, 0)

    def _remove(self, index: Vector) -> Vector:
        entry = BLOCKS + 2 * index
        block = self[entry]
        self[TOTAL] -= self[entry + 1]
        self[COUNT] -= 1
        with self.code.loop(entry, BLOCKS + 2 * self[COUNT]) as word:
            self[word] = self[word + 2]
        return block


def _mapped(size: Vector) -> Vector:
    """A fresh block, or 0. `malloc` would hand out memory that already has small pages."""
    code, block = size.code, size.code.variable(0)
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = call_c(code, "i64", "mmap", 0, size + _HUGE_PAGE, access, kind, -1, 0)
    with code.when(start != -1):
        block.set((start + _HUGE_PAGE) & -_HUGE_PAGE)
        call_c(code, "i32", "madvise", start, block.get() - start, MADV_NOHUGEPAGE)
        with code.when(size >= spare.SMALLEST):  # NumPy's `resize` may ask for less.
            call_c(code, "i32", "madvise", block.get(), size, MADV_HUGEPAGE)
        for offset, v in (_START, start), (_SIZE, size):
            code.store((block.get() + offset).cast("inttoptr", "ptr"), v)
    return block.get()


def _unmap(block: Vector) -> None:
    start = block.code.load((block + _START).cast("inttoptr", "ptr"), "i64")
    call_c(block.code, "i32", "munmap", start, size_of(block) + _HUGE_PAGE)


def size_of(block: Vector) -> Vector:
    return block.code.load((block + _SIZE).cast("inttoptr", "ptr"), "i64")


def call_c(code: Code, kind: str, name: str, *arguments: VectorLike) -> Vector:
    """Of the C library, which is in the same global scope as CPython's own functions."""
    return code.call_address(kind, code.symbol(C_API, name), *map(code.integer, arguments))


def address_of(generate: cache.Generator, *arguments: int) -> int:
    return cache.load(generate, *arguments, target=compiler.host())[0]


def generate_free(block_at: int, target: Target) -> str:
    """NumPy passes a context before the block, and PyTorch does not."""
    code = Code("xnorm_free", target, *["i64"] * (block_at + 1))
    with code.when((block := code.parameters[block_at]) != 0):
        Ledger(code).give_back(block)
    return code.returning(code.integer(0))


def _generate_trim(target: Target) -> str:
    code = Code("xnorm_trim", target)
    ledger = Ledger(code)
    with ledger.held():
        ledger.trim()
    return code.returning(code.integer(0))


def trim() -> None:
    ctypes.CFUNCTYPE(None)(address_of(_generate_trim))()
