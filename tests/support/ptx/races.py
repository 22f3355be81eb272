"""Finds accesses to shared memory that no barrier orders. Threads in step would hide them."""

import numpy as np

from .opcodes import PtxError


class Races:
    """Each byte has a stamp of its last write and one of its last read: a time and a thread.

    Time moves at barriers. A stamp of 0 says that there was no such access.
    """

    def __init__(self):
        self.time = 1
        self.ordered_before = {}
        """By a group's size, the time before which each thread sees its group's accesses."""
        self.stamps = {}

    def tick(self):
        self.time += 1
        return self.time

    def order(self, who, group, time):
        self.ordered_before[group] = np.where(who, time, self.ordered_before.get(group, 0))

    def access(self, region, who, items, size, writes):
        """Check and note that each of these threads reads or writes an item of so many bytes."""
        if region not in self.stamps:
            self.stamps[region] = np.zeros((2, len(region.bytes)), np.int64)
        written, read = (stamps.reshape(-1, size) for stamps in self.stamps[region])
        ours = self.time << 32 | who[:, None]
        last_write = written.take(items, axis=0)
        self.check(last_write, who, "wrote")
        if writes:
            self.check(read.take(items, axis=0), who, "read")
            written[items] = ours
            self.check(written[items, :1], who, "wrote")
        elif last_write.all():
            read[items] = ours
        else:
            raise PtxError(f"a read of uninitialised shared memory in {region.name}")

    def check(self, stamps, who, verb):
        if (stamps == stamps[:, :1]).all():  # as they are unless accesses differ in size
            stamps = stamps[:, :1]
        time, other, who = stamps >> 32, stamps & 0xFFFFFFFF, who[:, None]
        races = (stamps != 0) & (other != who)
        for group, before in self.ordered_before.items():
            races &= (other // group != who // group) | (time >= before[who])
        if races.any():
            row, column = np.argwhere(races)[0]
            raise PtxError(
                f"race: thread {who[row, 0]} touches shared memory that thread"
                f" {other[row, column]} {verb}, with no barrier between them"
            )
