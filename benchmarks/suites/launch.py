"""What a small CUDA call costs the CPU, beside a bare RawKernel launch plus one cupy.empty.

Without a GPU, the real CuPy runs on a driver that does nothing, and CPU tensors pass for CUDA ones.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import cupy
import numpy as np

import xnorm
from tests.support import libcuda, stand_ins

from .. import report, timing
from ..contenders import XNORM
from ..devices import Host

ON_GPU = True
ROWS, WIDTH = 8, 768
BARE = 'extern "C" __global__ void bare(void* x, void* weight, void* bias, void* y) {}'


def calls(new):
    x, dy, weight, bias = new((ROWS, WIDTH)), new((ROWS, WIDTH)), new(WIDTH), new(WIDTH)
    _, stats = xnorm.layer_norm(x, return_stats=True)
    yield "layer_norm", partial(xnorm.layer_norm, x, weight, bias)
    yield "its backward", partial(xnorm.layer_norm_backward, dy, x, weight, bias, stats=stats)


def measure(bench):
    kernel, x = cupy.RawKernel(BARE, "bare"), cupy.empty((ROWS, WIDTH), np.float32)

    def bare():
        kernel((1,), (128,), (x, x, x, cupy.empty((ROWS, WIDTH), np.float32)))

    libraries = {"CuPy": (partial(cupy.zeros, dtype=np.float32), nullcontext)}
    if importlib.util.find_spec("torch"):
        zeros = partial(importlib.import_module("torch").zeros, device=bench.device.torch_name)
        on_gpu = bench.device.name == "cuda"
        libraries["Tensors"] = zeros, nullcontext if on_gpu else stand_ins.cpu_tensors_as_cuda
    for library, (new, context) in libraries.items():
        with context():
            for name, call in calls(new):
                if bench.wants(case := f"{library}, {name}, {ROWS}×{WIDTH}"):
                    # By the host's clock, since a GPU runs these sooner than Python launches them.
                    runs = {XNORM: call, "Bare launch": bare}
                    yield report.ratios(case, timing.medians(runs, Host(), bench.seconds, 20))


def run(bench):
    if bench.device.name == "cuda" or libcuda.is_loaded():
        yield from measure(bench)
        return
    with tempfile.TemporaryDirectory() as folder:
        # The stand-in imports xnorm as Python starts, before `--xnorm` is read.
        Path(folder, "xnorm").symlink_to(Path(xnorm.__file__).parent)
        environment, saved = libcuda.environment(idle=True), Path(folder, "rows.json")
        environment["PYTHONPATH"] = folder + os.pathsep + environment["PYTHONPATH"]
        command = [sys.executable, "-m", "benchmarks", "launch", "--json", saved]
        command += ["--seconds", str(bench.seconds), "--only", *(bench.only or [""])]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if done.returncode and "No case matches" not in done.stderr:
            raise SystemExit(done.stderr)
        yield from json.loads(saved.read_text())["launch"]
    yield "No GPU: the driver does nothing, so these are the costs of Python, CuPy and xnorm alone."
