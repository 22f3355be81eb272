"""The instructions at which threads wait for each other: shuffles, votes and barriers.

All who take part must come to the same instruction. As in the emulator, a thread that has exited
is waited for in vain.
"""

import numpy as np

from .integers import BINARY
from .opcodes import Operation, PtxError, defines

WARP = 32


def ballot(flags):
    """For each thread, a word with a bit for each lane of its warp."""
    return np.packbits(flags, bitorder="little").view("<u4").repeat(WARP)


def over(function, values, group):
    """For each thread, the reduction of the values of its group of so many neighbours."""
    return function.reduce(values.reshape(-1, group), axis=1).repeat(group)


def members_are_here(threads, *sources):
    members = sources[-1]
    if (threads.active & (members >> threads.lane & 1 == 0)).any():
        raise PtxError("a thread is not in its own mask")
    return ballot(threads.active) & members == members


def block_is_here(threads, *_):
    return over(np.logical_and, threads.active == threads.exists, threads.per_block)


@defines(r"shfl\.sync\.(up|down|bfly|idx)\.b32(\.pair)?")
def shuffle(mode, tells_if_in_range):
    def compute(threads, a, b, c, members):
        lane, b, segment = threads.lane.view(np.int32), b & 31, c >> 8 & 31
        first = lane & segment
        bound = first | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}
        in_range = source[mode] >= bound if mode == "up" else source[mode] <= bound
        source = np.where(in_range, source[mode], lane)
        if (threads.active & (members >> source & 1 == 0)).any():
            raise PtxError("a shuffle reads a lane outside its mask")
        values = threads.each(a)[threads.number - lane + source]
        return (values, in_range) if tells_if_in_range else values

    results = ["b32", "pred"] if tells_if_in_range else ["b32"]
    return Operation(compute, results, ["b32", "s32", "s32", "b32"], True, members_are_here)


@defines(r"vote\.sync\.(any\.pred|all\.pred|ballot\.b32)")
def vote(form):
    kind, type = form.split(".")

    def compute(threads, condition, members):
        votes = ballot(threads.each(condition)) & members
        return {"any": votes != 0, "all": votes == members, "ballot": votes}[kind]

    return Operation(compute, [type], ["pred", "b32"], True, members_are_here)


@defines(r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)")
def reduce_warp(name, type):
    def compute(threads, a, members):
        of_lanes = threads.each(a).reshape(-1, WARP).repeat(WARP, axis=0)
        counts = threads.each(members)[:, None] >> np.arange(WARP) & 1 == 1
        # A lane outside the mask must change nothing.
        neutral = 0 if name in ("add", "xor") else threads.each(a)[:, None]
        return BINARY[name].reduce(np.where(counts, of_lanes, neutral), axis=1)

    return Operation(compute, [type], [type, "b32"], True, members_are_here)


@defines(r"bar\.warp\.sync")
def warp_barrier():
    def compute(threads, members):
        threads.races.order(threads.active, WARP, threads.races.tick())

    return Operation(compute, [], ["b32"], True, members_are_here)


def pass_block_barrier(threads, _):
    threads.races.order(threads.active, threads.per_block, threads.races.tick())


@defines(r"(?:bar|barrier)\.sync")
def block_barrier():
    return Operation(pass_block_barrier, [], ["u32"], True, block_is_here)


@defines(r"(?:bar|barrier)\.red\.(or\.pred|and\.pred|popc\.u32)")
def block_vote(form):
    kind, type = form.split(".")

    def compute(threads, barrier, condition):
        pass_block_barrier(threads, barrier)
        votes = over(np.add, condition & threads.exists, threads.per_block)
        return votes == threads.exists[: threads.per_block].sum() if kind == "and" else votes

    return Operation(compute, [type], ["u32", "pred"], True, block_is_here)


@defines(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def arrive_in_cluster(is_relaxed):
    def compute(threads):
        if (threads.active & (threads.arrivals > threads.waits)).any():
            raise PtxError("a thread arrives at its cluster's barrier twice without waiting")
        threads.arrivals += threads.active
        if not is_relaxed:
            threads.released[threads.active] = threads.races.tick()

    return Operation(compute, [], [], True)


@defines(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def wait_for_cluster():
    def all_have_arrived(threads):
        return over(np.minimum, threads.arrivals, threads.per_cluster) > threads.waits

    def compute(threads):
        threads.waits += threads.active
        released = over(np.maximum, threads.released, threads.per_cluster)
        threads.races.order(threads.active, threads.per_cluster, released)

    return Operation(compute, [], [], True, all_have_arrived)
