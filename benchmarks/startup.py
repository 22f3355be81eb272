"""Time `import xnorm`, after NumPy's import, and a first call, each in fresh processes."""

import argparse
import subprocess
import sys
from statistics import median

from . import report
from .devices import Host

CALLS = (
    "layer_norm(x, w, w)",
    "layer_norm_backward(x, x, w, w)",
    "layer_norm(x, w, w, axis=1)",
    "group_norm(x, 32, w, w, post='silu')",
    "group_norm_backward(x, x, 32, w, w, channel_axis=-1)",
)
PROGRAM = """
from time import perf_counter
import numpy as np
x = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
w = x[0, 0]
start = perf_counter()
import xnorm
imported = perf_counter()
xnorm.{}
print(imported - start, perf_counter() - imported)
"""


def in_fresh_process(call):
    """Seconds for the import and for the call."""
    output = subprocess.check_output([sys.executable, "-c", PROGRAM.format(call)])
    return tuple(map(float, output.split()))


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="processes a call (default: 5)")
    repeats = parser.parse_args(arguments).repeats
    samples = {"import xnorm": []} | {call: [] for call in CALLS}
    for call in CALLS * repeats:
        importing, calling = in_fresh_process(call)
        samples["import xnorm"].append(importing)
        samples[call].append(calling)
    rows = [
        {"In a fresh process": f"`{code}`", "Median, ms": f"{median(seconds) * 1e3:.0f}"}
        for code, seconds in samples.items()
    ]
    print(report.setting(Host()), report.table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
