"""Time a call on all threads and on one, with and without a process that spins on one core."""

import argparse
import os
import subprocess
import sys
from contextlib import contextmanager

import xnorm

from . import report, timing
from .cases import Case
from .contenders import xnorm_call_with_out
from .devices import Host

CASE = Case("rows", "layer_norm", "float32", (2048, 768))
SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    for _ in range(100_000): pass
"""


@contextmanager
def one_core_busy():
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, [max(os.sched_getaffinity(0))])
            spinner.stdout.readline()
            yield
        finally:
            spinner.kill()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.busy_core", description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="timing budget (default: 4)")
    seconds = parser.parse_args(arguments).seconds / 2
    host = Host()
    call = xnorm_call_with_out(CASE, host.inputs(CASE), host)
    call()

    def on_threads(count):
        return lambda: (xnorm.set_num_threads(count), call())

    runs = {count: on_threads(count) for count in (1, host.threads)}
    quiet = timing.medians(runs, host, seconds)
    with one_core_busy():
        busy = timing.medians(runs, host, seconds)
    xnorm.set_num_threads(host.threads)

    rows = [
        {
            "Threads": count,
            "Quiet, µs": report.microseconds(quiet[count]),
            "One core busy, µs": report.microseconds(busy[count]),
            "Over one quiet thread": report.times(busy[count] / quiet[1]),
        }
        for count in runs
    ]
    print(report.setting(host), f"{CASE.name}, with `out=`.", report.table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
