"""A result's memory is its library's, and leaves the process when the result is dropped."""

import sys

import numpy as np
import pytest

import xnorm
from tests.support.processes import run

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

RESULTS = """
import re, resource, xnorm, {library} as xp

def result(mib):
    return xnorm.layer_norm(xp.broadcast_to(xp.ones(1024, dtype=xp.float32), (256 * mib, 1024)))

def mib_of(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

result(8)
"""


@pytest.fixture(params=["numpy", "torch"])
def script(request):
    pytest.importorskip(request.param)
    return RESULTS.format(library=request.param)


@on_linux
def test_freed_results_leave_the_process(script):
    script += """
before = mib_of("VmRSS")
results = [result(64) for _ in range(4)]
print(mib_of("VmRSS") - before)
del results
print(mib_of("VmRSS") - before)
"""
    held, left = map(int, run(script).split())
    assert held >= 250
    assert left < 32


@on_linux
def test_results_that_are_dropped_in_turn_fit_a_limit_on_address_space(script):
    script += """
result(33)
resource.setrlimit(resource.RLIMIT_AS, ((mib_of("VmSize") + 700) << 20, resource.RLIM_INFINITY))
print([len(result(mib)) // 256 for mib in (100, 150, 200, 260)])
"""
    assert run(script) == "[100, 150, 200, 260]\n"


@on_linux
@pytest.mark.thorough
def test_a_dask_worker_has_its_memory_back():
    pytest.importorskip("distributed")
    script = """
        import time, dask.array as da, numpy as np, xnorm
        from distributed import Client, wait

        limits = {"memory_limit": "1GiB", "dashboard_address": None, "silence_logs": 50}
        with Client(n_workers=1, threads_per_worker=1, **limits) as client:
            scattered = client.scatter(np.arange(3))
            x = da.ones((7 * 2**14, 1024), dtype="float32", chunks=(2**14, -1))
            wait(y := xnorm.layer_norm(x).persist())
            del y
            while sum(client.run(lambda dask_worker: len(dask_worker.data)).values()) > 1:
                time.sleep(0.05)
            task = client.submit(lambda: (np.ones(450 << 17), time.sleep(1))[0].size)
            print(task.result(60) >> 17, scattered.result(60))
    """
    assert run(script) == "450 [0 1 2]\n"


def test_a_large_array_is_numpys_own():
    y = xnorm.layer_norm(np.broadcast_to(np.float32(1), (8192, 1024)))
    assert np._core.multiarray.get_handler_name(y) == "default_allocator"


@on_linux
def test_a_large_tensor_is_advised_to_use_huge_pages():
    torch = pytest.importorskip("torch")
    y = xnorm.layer_norm(torch.ones(1024).expand(16384, 1024))
    middle, flags = y.data_ptr() + y.nbytes // 2, None
    with open("/proc/self/smaps") as mappings:
        for first, *others in map(str.split, mappings):
            if not first.endswith(":"):
                start, stop = (int(bound, 16) for bound in first.split("-"))
            elif first == "VmFlags:" and start <= middle < stop:
                flags = others
    assert "hg" in flags
