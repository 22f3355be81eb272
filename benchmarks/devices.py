"""Where a benchmark runs: its arrays, its clock, and its memory copy."""

import importlib.util
import itertools
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import xnorm

from .cases import HOST_CASES, gpu_cases, make_inputs


class Device:
    def inputs(self, case):
        return {name: self.put(array) for name, array in make_inputs(case).items()}

    def empty_like(self, array):
        empty = self.xp.empty(array.shape, array.dtype)
        self.poison(empty)
        return empty

    def poison(self, array):
        """Fill with NaN, so that an element that is never written shows."""
        array.view(np.uint8).fill(0xFF)


class Host(Device):
    name, torch_name = "host", "cpu"
    xp = np
    cases = HOST_CASES
    block_elements = 1 << 16
    sample_seconds = 100e-6

    def __init__(self):
        self.threads = xnorm.get_num_threads()
        self._copiers = ThreadPoolExecutor(self.threads)

    def describe(self):
        cpuinfo = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
        model = re.search(r"model name\s*: (.*)", cpuinfo)
        vectors = [name for name in ("avx512f", "avx2", "asimd") if f" {name} " in cpuinfo][:1]
        name = model[1] if model else platform.machine()
        return ", ".join([name, *vectors, f"{self.threads} threads"])

    def put(self, array):
        return array

    def widen(self, array):
        return array.astype(np.float64)

    def time(self, run, calls):
        """Seconds per call."""
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            run()
        return (time.perf_counter() - start) / calls

    def settle(self):
        """Wait until the threads that the last contender left spinning have gone to sleep."""
        for _ in range(50):
            before = time.process_time()
            time.sleep(0.01)
            if time.process_time() - before < 0.001:
                return

    def copies(self, x):
        """Ways to copy x into an existing array. Which is fastest depends on the size."""
        source, target = (a.reshape(-1).view(np.uint8) for a in (x, self.empty_like(x)))
        split = (np.array_split(array, self.threads) for array in (target, source))
        own, *others = zip(*split, strict=True)

        def on_threads():
            jobs = [self._copiers.submit(np.copyto, *share) for share in others]
            np.copyto(*own)
            for job in jobs:
                job.result()

        ways = [partial(np.copyto, target, source), on_threads]
        if importlib.util.find_spec("torch"):
            import torch

            # OpenMP's threads spin between calls, so they start sooner than Python's.
            torch.set_num_threads(self.threads)
            ways.append(partial(torch.from_numpy(target).copy_, torch.from_numpy(source)))
        return ways


class Cuda(Device):
    name = torch_name = "cuda"
    cases = gpu_cases()
    block_elements = 1 << 25
    # Many calls are queued between two events, which hides the wait for the first launch.
    sample_seconds = 5e-3

    def __init__(self):
        import cupy

        from xnorm._cuda import runtime

        if reason := runtime.absence():
            raise SystemExit(f"This needs a GPU: {reason}")
        self.xp = cupy

    def describe(self):
        runtime = self.xp.cuda.runtime
        device = runtime.getDeviceProperties(runtime.getDevice())
        cache = device["l2CacheSize"] >> 20
        return f"{device['name'].decode()}, {cache} MiB of L2, driver {runtime.driverGetVersion()}"

    def put(self, array):
        return self.xp.asarray(array)

    def widen(self, array):
        return array.astype(np.float32).astype(np.float64)

    def time(self, run, calls):
        """Seconds per call on the default stream, which CuPy and PyTorch share."""
        start, stop = self.xp.cuda.Event(), self.xp.cuda.Event()
        start.record()
        for _ in itertools.repeat(None, calls):
            run()
        stop.record()
        stop.synchronize()
        return self.xp.cuda.get_elapsed_time(start, stop) / 1e3 / calls

    def settle(self):
        self.xp.cuda.Device().synchronize()

    def copies(self, x):
        return [partial(self.xp.copyto, self.empty_like(x), x)]

    def compile(self, kernels):
        """Ahead of their launch, on all cores: NVRTC runs without the GIL."""
        with ThreadPoolExecutor() as pool:
            for kernel in kernels:
                pool.submit(kernel.compile)  # its launch will report a failure


DEVICES = {"host": Host, "cuda": Cuda}
