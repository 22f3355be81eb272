"""`python -m xnorm` on a device: which kernels it reaches, and how it reports their faults."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("cupy")

from tests.support import libcuda
from tests.support.cuda_tools import emulated  # noqa: F401
from tests.support.emulator import launch
from xnorm._check import cuda, families
from xnorm._core import dtypes
from xnorm._cuda import source
from xnorm._math.formats import E8M0

pytestmark = pytest.mark.thorough

# ruff: noqa: F811

ROOT = Path(__file__).parents[2]
CHECK = """
import os
from xnorm import __main__ as self_check
from xnorm._check import families, functions
from xnorm._cuda import source

# The worker runs these lines too.
functions.SHAPE, functions.REPEATS = (2, 64, 48), 1
checks = functions.by_name()
functions.by_name = lambda: {name: checks[name] for name in ("add_rms_norm", "l2_norm")}
%s
if __name__ == "__main__":
    raise SystemExit(self_check.main())
"""
FAULTS = """
good, given = "l2_norm(float32[4, 48])", "rms_norm(float32[4, 8], var=float32[4, 1], eps=9"
families.CALLS = {
    "wrong": ("rms_norm_backward(float32[3001, 8], float32[3001, 8], float32[8])", good),
    "hangs": (good, f"{given}, return_stats=True)", good),
    "faults": (f"{given})", good),
    "aborts": ("moments(float32[30001, 16], axis=0)", good),
    "sound": (good,),
}
starts = {
    "merge_gradients.cu": "if (blockIdx.x == 0) return;",
    "merge_slices.cu": "if (GIVEN) for (volatile int forever = 1; forever;) {}",
    "split_apply.cu": "*reinterpret_cast<volatile int*>(8) = 0;",
}
read = source.read

def spoiled(file):
    if file == "split_round.cu":
        os.abort()
    return read(file).replace("KERNEL {", "KERNEL {" + starts.get(file, ""))

source.read = spoiled
"""


def summary_of(folder, changes, *arguments):
    """The exit status and the summary of the check, under the stand-in for NVIDIA's driver."""
    (script := folder / "check.py").write_text(CHECK % changes)
    done = subprocess.run(
        [sys.executable, script, *arguments],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | libcuda.environment(),
        timeout=1200,
    )
    return done.returncode, done.stdout.partition("bug report:")[2]


def tallies(summary):
    found = re.findall(r"^cuda (.*?) +(\d+) of +(\d+) right$", summary, re.MULTILINE)
    return {family: (int(right), int(cases)) for family, right, cases in found}


@pytest.mark.parametrize("multiprocessors", [8, 132])
def test_the_calls_reach_every_kernel_strategy_and_dtype(emulated, monkeypatch, multiprocessors):
    monkeypatch.setattr(emulated, "multiprocessors", multiprocessors)
    monkeypatch.setattr(launch, "run", lambda *_, **__: None)
    put = mock.Mock(wraps=cuda.upload)
    calls = itertools.chain(*families.CALLS.values())
    results = [array for call in calls for array in families.evaluate(call, put)]
    # Only PyTorch has a dtype for pairs of float4. CuPy gets them as uint8.
    read = {each.args[0].dtype.name for each in put.call_args_list}
    assert read == {*dtypes.READABLE} - {dtypes.PAIRS}
    written = {array.dtype.name for array in results}
    assert written == {*dtypes.FLOATS, *dtypes.QUANTIZED, E8M0} - {dtypes.PAIRS}

    codes = {each.source for each in emulated.launches}
    for file in Path(source.__file__).parent.glob("kernels/*.cu*"):
        is_launched = file.name != "whole_cluster.cu"  # the driver is only asked whether it fits
        assert any(file.read_text("utf-8") in code for code in codes) == is_launched, file.name

    manual = (ROOT / "docs/profiling.md").read_text("utf-8")
    listed = " ".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))  # of both tables
    endings = "norm|normalize|moments|elementwise|summarize|standardize"
    pattern = rf"(?:{endings})(?:_backward)?_(\w+?)_(?:{'|'.join(dtypes.READABLE)})$"
    raw = (each.name for each in emulated.launches if not each.name.startswith("xnorm_"))
    strategies = {re.search(pattern, name)[1] for name in raw}
    assert strategies == set(re.findall(r"`(\w+)`", listed))


def test_every_family_is_right(tmp_path):
    status, summary = summary_of(tmp_path, "", "--limit=300")
    counts = {"functions": 2} | {family: len(calls) for family, calls in families.CALLS.items()}
    assert tallies(summary) == {family: (n, n) for family, n in counts.items()}, summary
    assert re.search(r"cuda: .*, sm_90, 8 multiprocessors, driver for CUDA 13\.\d, NVRTC", summary)
    assert status == 0


def test_a_wrong_kernel_a_hang_and_a_crash_are_reported_and_the_rest_runs(tmp_path):
    status, summary = summary_of(tmp_path, FAULTS, "--limit=30")
    expected = {"functions": (2, 2), "hangs": (1, 3), "sound": (1, 1)}
    assert tallies(summary) == expected | dict.fromkeys(["wrong", "faults", "aborts"], (1, 2))
    assert re.search(r"WRONG rms_norm_backward\(.*: result 1 is wrong in \d of 8 elements", summary)
    assert re.search(r"HUNG rms_norm\(.*return_stats=True\): no result within 30 s", summary)
    assert re.search(r"CRASHED rms_norm\(.*eps=9\): CUDADriverError", summary)
    assert re.search(r"CRASHED moments\(.*: the process ended: Aborted", summary)
    assert summary.endswith("Faults: 4.\n")
    assert status == 1


def test_a_driver_that_crashes_at_once_is_reported(tmp_path):
    changes = "import cupy; cupy.cuda.runtime.getDeviceCount = os.abort"
    status, summary = summary_of(tmp_path, changes)
    assert "cuda: FAILED to start: the process ended: Aborted" in summary
    assert re.search(r"host functions +2 of +2 right", summary)
    assert status == 1
