"""Device memory that is really the host's: poisoned, and fenced by canaries and guard pages."""

import ctypes
import itertools
import mmap
import weakref

import cupy
import numpy as np

from .state import EmulatorError, machine

ALIGNMENT = 16  # the widest access; any more would move the guard page away from the end
POISON = 0xFF  # NaN in every floating-point format
POISON_LIMIT = 1 << 28  # leaves the rest of a huge allocation untouched, and so free
GUARD = 16 * mmap.PAGESIZE
PROT_NONE = 0

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

live = weakref.WeakValueDictionary()
# Allocations differ in their canaries, so that copying one over another shows.
canaries = itertools.cycle(range(0x71, 0x80))


def round_up(size, multiple):
    return -(-size // multiple) * multiple


class Allocation:
    def __init__(self, size):
        self.size = size
        self.device = machine.thread.device
        machine.allocated += size
        machine.peak = max(machine.peak, machine.allocated)

        accessible = round_up(size, mmap.PAGESIZE)
        mapping = mmap.mmap(-1, GUARD + accessible + GUARD, flags=mmap.MAP_PRIVATE)
        pages = np.frombuffer(mapping, np.uint8)
        end = GUARD + accessible
        start = end - round_up(size, ALIGNMENT)
        for guard in (0, end):
            if mprotect(pages.ctypes.data + guard, GUARD, PROT_NONE):
                raise MemoryError("cannot protect a guard page")

        self.address = pages.ctypes.data + start
        self.bytes = pages[start : start + size]
        self.bytes[:POISON_LIMIT] = POISON
        self.canary = next(canaries)
        self.margins = {"before": pages[GUARD:start], "after": pages[start + size : end]}
        for margin in self.margins.values():
            margin[:] = self.canary
        live[self.address] = self

    def __del__(self):
        machine.allocated -= self.size

    def check_margins(self):
        for side, margin in self.margins.items():
            if margin.tobytes().count(self.canary) != margin.size:
                margin[:] = self.canary
                raise EmulatorError(f"out-of-bounds store {side} a buffer of {self.size} bytes")


def allocate(size):
    """A CuPy allocator."""
    owner = Allocation(size) if size else None
    memory = cupy.cuda.UnownedMemory(
        owner.address if size else 0, size, owner, machine.thread.device
    )
    return cupy.cuda.MemoryPointer(memory, 0)


def allocations_at(addresses):
    """The live allocations that any of the addresses points into."""
    allocations = [reference() for reference in live.valuerefs()]
    return [
        allocation
        for allocation in filter(None, allocations)
        if any(0 <= address - allocation.address < allocation.size for address in addresses)
    ]


def host_view(array):
    """A NumPy array over the memory of an emulated CuPy array."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    allocation = live[array.data.mem.ptr]
    offset = array.data.ptr - allocation.address
    return np.ndarray(array.shape, array.dtype, allocation.bytes, offset, array.strides)
