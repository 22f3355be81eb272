"""Normalize a Zarr array four times the size of the workers' memory, and report their peak.

The array and the result are written to a temporary folder, which is deleted. Linux only.
"""

import re
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import xnorm

from ..cases import MIB

WORKERS, WIDTH, CHUNK_ROWS = 2, 4096, 512
LIMIT = 400 * MIB  # of each worker


def worker_memory(dask_worker):
    """In MiB: the kernel's record of the process's peak resident set, and what it spilled."""
    peak_kib = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)
    return peak_kib // 1024, spilled // MIB


def largest_error(x, y, axis):
    """Against float64, on eight slices."""
    some = np.s_[:, :8] if axis == 0 else np.s_[-8:]
    wide = x[some].astype(np.float64)
    centered = wide - wide.mean(axis, keepdims=True)
    return abs(y[some] - centered / np.sqrt(wide.var(axis, keepdims=True) + 1e-5)).max()


def row(folder, rows, axis):
    like = {"shape": (rows, WIDTH), "chunks": (CHUNK_ROWS, WIDTH), "dtype": "float32"}
    x, y = (zarr.create_array(folder / name, compressors=None, **like) for name in "xy")
    rng = np.random.default_rng(0)
    for start in range(0, rows, CHUNK_ROWS):
        x[start : start + CHUNK_ROWS] = 100 + rng.random((CHUNK_ROWS, WIDTH), np.float32)
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=LIMIT,
        local_directory=folder / "spill",
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        dashboard_address=None,
    )
    with cluster, Client(cluster) as client:
        before, start = client.run(worker_memory), time.perf_counter()
        da.store(xnorm.layer_norm(da.from_zarr(x), axis=axis), y, lock=False)
        seconds, after = time.perf_counter() - start, client.run(worker_memory)
    if before.keys() != after.keys():
        raise SystemExit("a worker outgrew its limit and was restarted")
    peaks, spills = zip(*after.values(), strict=True)
    return {
        "Case": f"axis {axis} of {rows}×{WIDTH}",
        "Idle, MiB": max(peak for peak, _ in before.values()),
        "A worker's peak, MiB": max(peaks),
        "Spilled, MiB": sum(spills),
        "s": round(seconds, 1),
        "Largest error on eight slices": f"{largest_error(x, y, axis):.1e}",
    }


def run(bench):
    rows = 2 * CHUNK_ROWS if bench.small else 4 * WORKERS * LIMIT // (4 * WIDTH)
    for axis in (1, 0):  # axis 0 splits each slice
        if bench.wants(f"axis {axis}"):
            with tempfile.TemporaryDirectory() as folder:
                yield row(Path(folder), rows, axis)
