"""The host's NVTX ranges, and Nsight Systems itself."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import run
from xnorm._core.interfaces import Program
from xnorm._host import profiling

ROOT = Path(__file__).parents[2]
SCRIPT = """
import numpy as np, nvtx, xnorm

small, large = np.ones((2, 8), np.float32), np.ones((4096, 1024), np.float32)
with nvtx.annotate("the user's own"):
    for rows in (1, 2, 2):
        xnorm.layer_norm(small[:rows])
    for _ in range(20):
        xnorm.rms_norm_backward(large, large)
    xnorm.add_rms_norm(small, small)
    xnorm.standardize(small)
"""


def test_with_no_profiler_a_call_runs_nothing_more(monkeypatch):
    monkeypatch.delenv("NVTX_INJECTION64_PATH", raising=False)
    program = Program(print)
    assert profiling.in_range(program, "layer_norm") is program
    assert (
        run("import sys, xnorm; xnorm.rms_norm([1.0]); print('nvtx' in sys.modules)") == "False\n"
    )


@pytest.fixture
def profile(tmp_path):
    if not shutil.which("nsys"):
        pytest.skip("needs nsys")

    def profile(*arguments):
        tool = [sys.executable, "-m", "tools.profile", f"--output={tmp_path / 'a.nsys-rep'}"]
        command = [*tool, sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=240)

    return profile


def rows_of(done):
    assert done.returncode == 0, done.stderr
    return [line.replace("|", " ").split() for line in done.stdout.splitlines()[2:]]


@pytest.mark.thorough
def test_nsys_counts_each_function(profile):
    rows = rows_of(profile("-c", SCRIPT))
    calls = {row[0]: int(row[1]) for row in rows}
    assert calls == {"layer_norm": 3, "rms_norm_backward": 20, "add_rms_norm": 1, "standardize": 1}
    totals = [float(row[2]) for row in rows]
    assert totals == sorted(totals, reverse=True)
    assert sum(int(row[4].rstrip("%")) for row in rows) == pytest.approx(100, abs=2)


@pytest.mark.thorough
def test_nsys_runs_the_workload(profile):
    rows = rows_of(profile("-m", "tools.workload", "128x768", "--repeats=4"))
    assert [row[:2] for row in rows] == [["layer_norm", "4"]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("code", "message"),
    [("exit(3)", "ended with status 3"), ("import xnorm", "ran none of xnorm's host kernels")],
)
def test_a_run_with_nothing_to_show_says_why(profile, code, message):
    done = profile("-c", code)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
