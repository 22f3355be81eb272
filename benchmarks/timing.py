"""The timing loop. Contenders take turns, so a drift in the machine's speed reaches all alike."""

import itertools
import math
import time
from contextlib import nullcontext
from statistics import median

ROUNDS = 5
STRAGGLER = 10  # times the quickest contender's time


def turns(runs, device, seconds, rounds=ROUNDS, contexts=None, alternating=False):
    """For each function in `runs`, a dict, the samples of each turn. All take about `seconds`.

    `contexts` holds, for the functions that need one, what makes the context to run them in.
    With `alternating`, every other round has the opposite order.
    """
    contexts = dict.fromkeys(runs, nullcontext) | (contexts or {})
    for key, run in runs.items():
        with contexts[key]():
            run()  # compiles
    share = seconds / len(runs)
    taken = {key: [] for key in runs}
    for index in range(rounds):
        for key, run in [*runs.items()][:: -1 if alternating and index % 2 else 1]:
            device.settle()
            with contexts[key]():
                taken[key].append(_turn(run, device, share / rounds))
        # One that is far behind, and whose single call overruns its share, has no more turns.
        latest = {key: min(taken[key][-1]) for key in runs}
        limit = max(share, STRAGGLER * min(latest.values()))
        runs = {key: run for key, run in runs.items() if latest[key] <= limit}
    return taken


def medians(runs, device, seconds, rounds=ROUNDS, contexts=None):
    """The median time of each function, over all its turns."""
    taken = turns(runs, device, seconds, rounds, contexts)
    return {key: median(itertools.chain(*samples)) for key, samples in taken.items()}


def _turn(run, device, seconds):
    """Samples, after a fifth of the turn has woken the threads and filled the caches."""
    start = time.perf_counter()
    estimate = device.time(run, 1)
    if estimate > max(seconds, 0.1):  # beside so long a call, waking costs nothing
        return [estimate]
    while time.perf_counter() < start + seconds / 5:
        estimate = device.time(run, 1)
    calls = math.ceil(device.sample_seconds / estimate)
    samples = [device.time(run, calls)]
    while time.perf_counter() < start + seconds:
        samples.append(device.time(run, calls))
    return samples
