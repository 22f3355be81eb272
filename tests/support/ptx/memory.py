"""Loads and stores. All state spaces lie in one range of addresses, so `cvta` changes nothing.

Device buffers keep the host's addresses. A kernel's variables lie far apart below 2²⁸, so that an
index past one's end reaches no other. Bits 28 to 31 name a block of the cluster, as its rank + 1.
"""

import bisect
from dataclasses import dataclass

import numpy as np

from .opcodes import FLOAT, INTEGER, TYPES, Operation, PtxError, defines

RANK_SHIFT = 28
WIDEST = 16  # bytes of one access
SPACE = r"(?:\.(global|const|param|local|shared::cluster|shared)(?:::cta|::func|::entry)?)?"
CACHING = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt))*"


@dataclass(eq=False)
class Region:
    """A buffer or a variable. `bytes` holds a copy for each block or thread that has its own."""

    name: str
    space: str
    address: int
    size: int
    alignment: int
    bytes: np.ndarray
    threads_per_copy: int | None = None


def private(variable, size, threads, threads_per_copy):
    """The region of a variable of which each group of so many threads has a copy."""
    poison = np.full(threads // threads_per_copy * padded(size), 0xFF, np.uint8)
    name, space, address, _, alignment, _ = variable
    return Region(name, space, address, size, alignment, poison, threads_per_copy)


def padded(size):
    return size + -size % WIDEST


def region_at(threads, address):
    return threads.regions[bisect.bisect(threads.regions, address, key=lambda r: r.address) - 1]


def accesses(threads, space, who, addresses, size, writes):
    """For each region that these threads reach: its items of this size, the threads, and theirs."""
    owners = who
    if space in (None, "shared::cluster"):
        rank = np.where(addresses >> 32 == 0, addresses >> RANK_SHIFT, 0)
        addresses = addresses - (rank << RANK_SHIFT)
        remote = who - who % threads.per_cluster + (rank - 1) * threads.per_block
        owners = np.where(rank, remote, who)
    while True:
        region = region_at(threads, lowest := int(addresses.min()))
        if not 0 <= lowest - region.address <= region.size - size:
            where = f"byte {lowest - region.address} of {region.name}, which has {region.size}"
            is_near = abs(lowest - region.address) < region.size + (1 << 16)
            raise PtxError(f"out-of-bounds access to {where if is_near else hex(lowest)}")
        if space and not space.startswith(region.space):
            raise PtxError(f"{region.name} is not in the state space {space}")
        offsets = addresses - region.address
        inside = offsets <= region.size - size
        part = slice(None) if inside.all() else inside
        offsets = offsets[part]
        if size > region.alignment or (offsets & size - 1).any():
            raise PtxError(f"misaligned access of {size} bytes to {region.name}")
        if region.threads_per_copy:
            offsets += owners[part] // region.threads_per_copy * padded(region.size)
        if region.space == "shared":
            threads.races.access(region, who[part], offsets // size, size, writes)
        items = region.bytes[: len(region.bytes) // size * size].view(f"V{size}")
        yield items, who[part], offsets // size
        if part is not inside:
            return
        who, owners, addresses = who[~inside], owners[~inside], addresses[~inside]


@defines(rf"ld(?:\.volatile)?{SPACE}{CACHING}(?:\.v(2|4))?\.({INTEGER}|{FLOAT})")
def load(space, count, type):
    count = int(count or 1)
    size = count * TYPES[type].itemsize

    def compute(threads, base, offset):
        addresses = base.view(np.int64) + offset
        if len(addresses) == 1 and not region_at(threads, addresses[0]).threads_per_copy:
            who = np.zeros(1, int)  # one load serves all, and so will the arithmetic on it
            loaded = np.zeros(1, f"V{size}")
        else:
            who = np.flatnonzero(threads.active)
            loaded, addresses = np.zeros(threads.count, f"V{size}"), threads.each(addresses)[who]
        for items, these, theirs in accesses(threads, space, who, addresses, size, False):
            loaded[these] = items.take(theirs)
        values = loaded.view(TYPES[type])
        return tuple(values.reshape(-1, count).T.copy()) if count > 1 else values

    return Operation(compute, [type] * count, ["u64", "s64"], True)


@defines(rf"st(?:\.volatile)?{SPACE}{CACHING}(?:\.v(2|4))?\.({INTEGER}|{FLOAT})")
def store(space, count, type):
    count = int(count or 1)
    size = count * TYPES[type].itemsize

    def compute(threads, base, offset, *values):
        who = np.flatnonzero(threads.active)
        addresses = threads.each(base.view(np.int64) + offset)[who]
        stored = np.stack([threads.each(value) for value in values], axis=1).view(f"V{size}")[:, 0]
        for items, these, theirs in accesses(threads, space, who, addresses, size, True):
            items[theirs] = stored.take(these)

    return Operation(compute, [], ["u64", "s64", *[type] * count], True)


@defines(r"prefetch(?:\.global)?\.L[12]")
def prefetch():
    """It loads nothing, but an address outside the buffers is a fault all the same."""
    return load(None, 1, "b8")._replace(results=[])


@defines(rf"cvta(?:\.to)?{SPACE}\.(u32|u64)")
def convert_address(_, type):
    return Operation(lambda address: address, [type], [type])


@defines(r"mapa(?:\.shared::cluster)?\.(u32|u64)")
def map_to_block(type):
    def compute(threads, address, rank):
        if (threads.active & (rank >= threads.per_cluster // threads.per_block)).any():
            raise PtxError("out-of-bounds rank in a cluster")
        return address % (1 << RANK_SHIFT) | rank + 1 << RANK_SHIFT

    return Operation(compute, [type], [type, "u32"], True)
