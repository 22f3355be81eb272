"""The commands of tools/."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import processes
from tools import gpu_check

pytestmark = pytest.mark.thorough


def cells(output, first):
    """The first row of a Markdown table that starts with this text."""
    line = next(line for line in output.splitlines() if line.startswith(f"| {first}"))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_the_printed_source_is_whole(capsys):
    nvrtc = pytest.importorskip("tests.support.nvrtc")
    main = importlib.import_module("tools.source").main
    main(["rms_norm(bfloat16[4, 65536], float32[65536], post=post.gate(bfloat16[4, 1]))"])
    printed = capsys.readouterr().out
    assert printed.startswith("// rms_norm_cluster_rows_bfloat16: 8 blocks of 512 x 1 threads")
    assert list(nvrtc.compile_kernels(printed, 90)) == ["rms_norm_cluster_rows_bfloat16"]
    main(["rms_norm(bfloat16[4, 65536])", "--sm", "80"])
    assert "// rms_norm_split_rows_apply_bfloat16" in capsys.readouterr().out


def test_instructions_are_counted_for_each_gpu(capsys):
    pytest.importorskip("cupy")
    importlib.import_module("tools.instructions").main(["RMSNorm float32 16384x4096"])
    printed = capsys.readouterr().out
    assert all(f"| {gpu} |" in printed for gpu in ("A100", "H200", "B200"))
    *_, spilled, for_each_element, for_each_byte, bound = cells(printed, "RMSNorm float32")
    assert (spilled, bound) == ("0", "memory")
    assert float(for_each_element) / 8 == pytest.approx(float(for_each_byte), abs=0.06)
    assert "no timings" in printed


def test_the_check_goes_on_past_failing_stages(tmp_path):
    def stage(name, code, seconds):
        return gpu_check.Stage(name, seconds, [sys.executable, "-uc", code], True)

    stages = [
        stage("hangs", "import time; time.sleep(60)", 0.3),
        gpu_check.Stage("absent", 30, [str(tmp_path / "sanitizer")]),
        stage("fails", "raise SystemExit('the reason')", 30),
        stage("passes", "print('| a table |')", 30),
    ]
    assert not gpu_check.run_all(stages, tmp_path / "out", "")
    text = (tmp_path / "out/report.md").read_text()
    assert cells(text, "hangs")[1].startswith("FAILED: stopped at its limit")
    assert cells(text, "absent")[1].endswith("is not on the PATH")
    assert cells(text, "fails")[1] == "FAILED: exit status 1"
    assert "the reason" in text
    assert "## passes\n\n| a table |" in text
    assert gpu_check.run_all(stages[-1:], tmp_path / "out", "")


def test_the_check_fits_ten_minutes():
    assert sum(stage.seconds for stage in gpu_check.stages(Path())) < 580


@pytest.mark.parametrize(
    "stage", [s for s in gpu_check.stages(Path()) if s.prints_markdown], ids=lambda s: s.name
)
def test_each_stage_that_times_gets_as_far_as_the_gpu(stage):
    pytest.importorskip("cupy")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        stage.command, cwd=gpu_check.ROOT, env=hidden, capture_output=True, text=True
    )
    assert "This needs a GPU" in done.stderr


def test_the_small_workload_launches_its_kernels_outside_the_pool():
    pytest.importorskip("cupy")
    from tests.support import libcuda

    script = """
        import cupy
        from tests.support.emulator import machine
        from tools import workload
        from xnorm._check import families

        families.CALLS = {"some": ["rms_norm(float16[2, 8])", "moments(int8[2, 8])"]}
        workload.main(["--small"])
        print(*(each.name for each in machine.launches))
        print(cupy.get_default_memory_pool().total_bytes())
    """
    printed = processes.run(script, **libcuda.environment())
    assert printed.split() == ["rms_norm_rows_float16", "moments_rows_int8", "0"]
