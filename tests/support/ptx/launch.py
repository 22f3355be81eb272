"""Runs a launch on the interpreter, unless the same code has just run on the same input."""

import hashlib
import math
import re
from functools import lru_cache

import numpy as np

from tests.support.emulator import launch as emulator_launch

from . import memory
from .opcodes import PtxError
from .parser import Kernel
from .threads import Threads

THREADS_AT_ONCE = 8192
"""More would spread Python's time further, but their registers would leave the cache."""
REMEMBERED_LAUNCHES, MOST_REMEMBERED_BYTES = 64, 1 << 24

parsed = lru_cache(maxsize=64)(Kernel)
outcomes = {}
"""The buffers' contents after each recent launch, by all that decides them."""


def run(ptx, name, grid, block, arguments, shared_bytes=0):
    """`arguments` has each parameter's bytes. The kernel may reach the buffers they point into."""
    ptx = essence(ptx)
    kernel = parsed(ptx, name)
    check(kernel, grid, block, arguments, shared_bytes)
    buffers = emulator_launch.reachable(arguments)
    key = ptx, name, grid, block, shared_bytes, fingerprint(arguments, buffers)
    if key in outcomes:
        for buffer, contents in zip(buffers, outcomes[key], strict=True):
            buffer.bytes[:] = contents
        return
    interpret(kernel, grid, block, arguments, shared_bytes, buffers)
    if sum(buffer.size for buffer in buffers) <= MOST_REMEMBERED_BYTES:
        outcomes[key] = [buffer.bytes.copy() for buffer in buffers]
    if len(outcomes) > REMEMBERED_LAUNCHES:
        del outcomes[next(iter(outcomes))]


@lru_cache(maxsize=64)
def essence(ptx):
    """Return the text without its target and unused flags, often all that two targets differ in."""

    def if_used(flag):
        return flag[0] if ptx.count(flag[1]) > 1 else ""

    ptx = re.sub(r"^\.target .*", "", ptx, count=1, flags=re.MULTILINE)
    return re.sub(r"^\.global \.align 1 \.u8 (\w+)( = 1)?;\n", if_used, ptx, flags=re.MULTILINE)


def fingerprint(arguments, buffers):
    """A hash of the arguments and the buffers, whatever addresses these happen to have."""
    digest = hashlib.sha256()
    for argument in arguments:
        words = np.frombuffer(argument + bytes(-len(argument) % 8), np.uint64).copy()
        for number, buffer in enumerate(buffers, 1):
            points_here = words - np.uint64(buffer.address) < buffer.size
            words[points_here] -= np.uint64(buffer.address)
            digest.update(bytes([number]) + points_here.tobytes())
        digest.update(words)
    for buffer in buffers:
        digest.update(hashlib.sha256(buffer.bytes).digest())
    return digest.digest()


def check(kernel, grid, block, arguments, shared_bytes):
    given, taken = list(map(len, arguments)), [each.size for each in kernel.parameters]
    if given != taken:
        raise PtxError(f"the parameters have {taken} bytes, but the arguments {given}")
    static = sum(each.size or 0 for each in kernel.variables if each.space == "shared")
    emulator_launch.check_limits(kernel, grid, block, static, shared_bytes)


def interpret(kernel, grid, block, arguments, shared_bytes, buffers):
    contents = dict(zip(kernel.parameters, arguments, strict=True))
    contents |= {
        each: each.initial.ljust(each.size, b"\0")
        for each in kernel.variables
        if each.space in ("global", "const")
    }
    # Parameters and constants are read-only, so a store to one raises.
    common = [
        memory.Region(*each[:5], np.frombuffer(data, np.uint8)) for each, data in contents.items()
    ]
    common += [
        memory.Region("a buffer", "global", b.address, b.size, memory.WIDEST, b.bytes)
        for b in buffers
    ]

    clusters = max(THREADS_AT_ONCE // (math.prod(block) * kernel.cluster), 1)
    blocks, at_once = range(math.prod(grid)), clusters * kernel.cluster
    for first in blocks[::at_once]:
        threads = Threads(kernel, grid, block, blocks[first : first + at_once])
        private = [
            memory.private(
                each,
                shared_bytes if each.size is None else each.size,
                threads.count,
                threads.per_block if each.space == "shared" else 1,
            )
            for each in kernel.variables
            if each not in contents
        ]
        threads.regions = sorted(common + private, key=lambda region: region.address)
        threads.run()
