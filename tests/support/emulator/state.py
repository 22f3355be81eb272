"""The emulated machine: its settings, and its record of what was asked of it."""

import math
import re
import threading
from collections import deque
from typing import NamedTuple

RECORD_LENGTH = 4096
MAX_BLOCKS = 32  # on a multiprocessor


class EmulatorError(Exception):
    """A kernel or its launch did what a GPU would refuse, or would get wrong."""


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    device: int
    source: str


class Thread(threading.local):
    device = 0


class Machine:
    def __init__(self):
        # Just enough for the largest cluster, so that persistent kernels loop over small inputs.
        self.multiprocessors = 8
        self.shared_bytes = 227 * 1024
        self.compute_capability = (9, 0)
        self.largest_cluster = 8  # less on a GPU that is small, or partitioned
        # Launches of at most this many threads run in both orders, and must agree.
        self.compare_up_to = 4096
        self.thread = Thread()
        self.allocated = 0
        self.reset()

    def allows_cluster(self, blocks):
        most = min(self.largest_cluster, self.multiprocessors)
        return blocks <= (most if self.compute_capability >= (9, 0) else 1)

    def occupancy(self, source, block, shared_bytes, cluster):
        """The clusters that run at once, if a kernel takes all the registers its bounds allow."""
        if not self.allows_cluster(cluster):
            return 0
        threads, blocks = (
            int(re.search(rf"#define {name} (\d+)", source)[1])
            for name in ("MAX_THREADS", "MIN_BLOCKS")
        )
        by_registers = threads * blocks // math.prod(block)
        by_memory = self.shared_bytes // max(shared_bytes, 1)
        return self.multiprocessors * min(by_registers, by_memory, MAX_BLOCKS) // cluster

    def reset(self):
        """Forget the records, and measure the peak from what is allocated now."""
        self.peak = self.allocated
        self.launches = deque(maxlen=RECORD_LENGTH)
        self.copies = deque(maxlen=RECORD_LENGTH)  # the bytes that each copy_into wrote
        self.streams = deque(maxlen=RECORD_LENGTH)  # of each launch
        self.ranges = deque(maxlen=RECORD_LENGTH)
        self.devices_entered = deque(maxlen=RECORD_LENGTH)
        self.open_ranges = []


machine = Machine()
