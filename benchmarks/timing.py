"""Interleaved timing."""

import math
import statistics
import time

ROUNDS = 5


def medians(runs, device, seconds, rounds=ROUNDS):
    """The median time of each function in `runs`, a dict, which take turns for about `seconds`.

    A drift in the machine's speed then reaches all of them alike. Call each once beforehand, so
    that whatever it compiles has been compiled.
    """
    share = seconds / len(runs)
    samples = {key: [] for key in runs}
    for _ in range(rounds):
        for key, run in runs.items():
            # A straggler whose every call overruns its whole share is timed in one round only.
            if not samples[key] or min(samples[key]) < share:
                device.settle()
                samples[key] += _turn(run, device, share / rounds)
    return {key: statistics.median(times) for key, times in samples.items()}


def _turn(run, device, seconds):
    """Samples, after a fifth of the turn has woken the threads and filled the caches."""
    start = time.perf_counter()
    estimate = device.time(run, 1)
    while time.perf_counter() < start + seconds / 5:
        estimate = device.time(run, 1)
    calls = math.ceil(device.sample_seconds / estimate)
    samples = [device.time(run, calls)]
    while time.perf_counter() < start + seconds:
        samples.append(device.time(run, calls))
    return samples
