"""Time `import xnorm`, after NumPy, and first calls, with the disk cache empty and filled."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import xnorm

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
{}
print(imported - start, perf_counter() - imported)
"""


def in_fresh_process(calls, cache):
    """Seconds for the import and for the calls."""
    program = PROGRAM.format("\n".join(f"xnorm.{call}" for call in calls))
    environment = os.environ | {"XNORM_CACHE_DIR": cache}
    checkout = Path(xnorm.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=checkout)
    return tuple(map(float, output.split()))


def run(bench):
    scripts = {f"`{call}`": [call] for call in CALLS} | {"All of them": CALLS}
    wanted = [(name, calls) for name, calls in scripts.items() if bench.wants(name)]
    samples = {}
    for name, calls in wanted * (1 if bench.small else 5):
        with tempfile.TemporaryDirectory() as cache:
            first, second = in_fresh_process(calls, cache), in_fresh_process(calls, cache)
        importing, calling = zip(first, second, strict=True)
        samples.setdefault("`import xnorm`", []).append(importing)
        samples.setdefault(name, []).append(calling)
    for name, pairs in samples.items():
        first, second = (round(1e3 * median(times)) for times in zip(*pairs, strict=True))
        yield {"Code": name, "First process, ms": first, "Second, ms": second}
