"""Counts the bytes that kernels load from and store to device memory. No cache is modelled."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np

from . import build, launch, memory

INSTRUMENTED = (
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fno-sanitize-recover=all",
)


def counter_path():
    source = build.HERE / "traffic.cpp"
    return build.cached(
        f"traffic-{build.digest(source.read_text())}.so",
        lambda path: build.gxx(*build.COMMON, "-O2", "-shared", source, "-o", path),
    )


@contextmanager
def counting():
    """Gives (loaded, stored): the bytes that launches move, by allocation (`x.data.mem.ptr`)."""
    loaded, stored = Counter(), Counter()
    watched = ctypes.c_void_p.in_dll(ctypes.CDLL(counter_path()), "emulator_watched")
    run = launch.run

    def counted(*args):
        spans = [(each.address, each.address + each.size, 0, 0) for each in memory.live.values()]
        ranges = np.array([*spans, (0, 0, 0, 0)], np.uint64)
        watched.value = ranges.ctypes.data
        try:
            run(*args, compare=False)
        finally:
            watched.value = None
        for address, _, loads, stores in ranges[:-1].tolist():
            loaded[address] += loads
            stored[address] += stores

    load = partial(build.load, flags=INSTRUMENTED, libraries=(counter_path(),))
    with patch.object(build, "load", load), patch.object(launch, "run", counted):
        yield loaded, stored
