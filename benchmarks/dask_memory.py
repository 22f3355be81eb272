"""Normalize a Zarr array four times the size of the workers' memory, and report their peak.

    python benchmarks/dask_memory.py [--limit-mib 400] [--axis 0]

The array and the result are written to a temporary folder, which is deleted. Linux only.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import xnorm

MIB = 2**20
WORKERS, WIDTH, CHUNK_ROWS = 2, 4096, 512
ROW_BYTES = WIDTH * 4


def write_input(path, rows):
    stored = create(path, rows)
    rng = np.random.default_rng(0)
    for start in range(0, rows, CHUNK_ROWS):
        block = stored[start : start + CHUNK_ROWS]
        stored[start : start + CHUNK_ROWS] = 100 + rng.random(block.shape, np.float32)
    return stored


def create(path, rows):
    shape, chunks = (rows, WIDTH), (CHUNK_ROWS, WIDTH)
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32", compressors=None)


def worker_memory(dask_worker):
    """The process's identity, the kernel's record of its peak resident set, and what it spilled."""
    status = Path("/proc/self/status").read_text()
    pid, peak_kib = (int(re.search(rf"\b{key}:\s+(\d+)", status)[1]) for key in ("Pid", "VmHWM"))
    spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)
    return pid, peak_kib / 1024, spilled / MIB


def largest_error(x, y, axis):
    """Against float64, on eight slices."""
    some = np.s_[:, :8] if axis == 0 else np.s_[-8:]
    wide = x[some].astype(np.float64)
    centered = wide - wide.mean(axis, keepdims=True)
    return abs(y[some] - centered / np.sqrt(wide.var(axis, keepdims=True) + 1e-5)).max()


def main(folder, limit_mib, axis):
    rows = 4 * WORKERS * limit_mib * MIB // ROW_BYTES
    x, y = write_input(folder / "x.zarr", rows), create(folder / "y.zarr", rows)
    print(f"x: {x.shape} float32, {x.nbytes // MIB} MiB; workers: {WORKERS} x {limit_mib} MiB")
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=limit_mib * MIB,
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
    for address, (pid, peak, spilled) in after.items():
        idle = before[address][1]
        print(f"worker {pid}: peak {peak:.0f} MiB ({idle:.0f} idle), spilled {spilled:.0f} MiB")
    print(f"{seconds:.1f} s; largest error on eight slices: {largest_error(x, y, axis):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--limit-mib", type=int, default=400, help="each worker's memory limit")
    parser.add_argument("--axis", type=int, choices=(0, 1), default=1, help="0 splits each slice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), arguments.limit_mib, arguments.axis)
