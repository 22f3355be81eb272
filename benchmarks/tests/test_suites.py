"""Each suite runs on tiny shapes, and yields what it is for."""

import re
from dataclasses import replace

import pytest

from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.devices import Host
from benchmarks.suites import widths

pytestmark = pytest.mark.thorough


def run(suite, only=None, peers=None):
    bench = Bench(Host(), 0, only, peers, small=True)
    return list(pytest.importorskip(f"benchmarks.suites.{suite}").run(bench))


def by_case(rows):
    return {next(iter(row.values())): row for row in rows}


def test_the_width_sweep_names_cliffs():
    row = widths.cliffs_row("float32", {8: 1, 64: 10, 65: 5, 128: 10, 129: 11})
    assert row["Below 60%"] == "65 (50%)"
    last = run("widths", ["LayerNorm float32"])[-1]
    assert len(last["LayerNorm float32 256×1024"].split("/")) == 3


@pytest.mark.parametrize(("suite", "count"), [("kernels", 23), ("training", 23)])
def test_blocks_agree_with_pytorch(suite, count):
    found = run(suite, peers=["PyTorch", "Unfused"])
    assert len(found) == count
    assert all(row["Ratio"] == row["PyTorch"] for row in found)


@pytest.mark.parametrize("passes", ["forward", "backward", "training"])
def test_a_wrong_block_fails_the_run(passes):
    blocks = pytest.importorskip("benchmarks.blocks")
    block = blocks.Block("Scale", [(4, 8)], lambda x: 2 * x, lambda x: x + x, passes=passes)
    bench = Bench(Host(), 0, peers=[])
    assert len(list(blocks.compare([block], bench))) == 1
    with pytest.raises(SystemExit, match="xnorm differs from PyTorch"):
        list(blocks.compare([replace(block, ours=lambda x: 3 * x)], bench))


def test_functions():
    rows = run("functions", peers=["PyTorch", "sigmoid", "exp"])
    assert len(re.findall(r"[\d.]+× +\|", report.markdown(rows))) == 2 * 2 + 2 * 2 + 1


def test_whole_blocks():
    *rows, mean = run("whole_blocks", peers=["PyTorch"])
    assert sum("Ratio" in row for row in rows) == 11
    assert sum("Fused" in row for row in rows) == 3
    assert sum("Fortran order" in row for row in rows) == 2
    assert re.search(r"of 11 .* [\d.]+×", mean)


def test_layouts():
    assert len(re.findall(r"[\d.]+× +\|", report.markdown(run("layouts")))) == 16


def test_startup():
    assert run("startup", ["layer_norm(x, w, w)"])[-1]["First process, ms"] > 0


def test_models():
    *rows, mean = run("models", ["GPT-2", "Llama", "ResNet-50", "convnextv2"], peers=[])
    for case in ("Llama, decoded token", "timm convnextv2_atto, training step"):
        assert "×" in by_case(rows)[case]["Unconverted"]
    assert "2 converted models" in mean


def test_the_error_table():
    found = run("errors")
    assert len(found) == 14
    assert all(float(row["xnorm"]) < 1e-3 for row in found)


def test_calls():
    pytest.importorskip("cupy")
    found = by_case(run("calls"))
    cells = [cell for row in found.values() for cell in [*row.values()][1:]]
    assert "CuPy, launch stubbed" in found
    assert len(cells) == 2 * 3 + 3 * 7
    assert all(float(str(cell).strip("×")) > 0 for cell in cells)


@pytest.mark.filterwarnings("ignore:Numerical issues")
@pytest.mark.parametrize(("suite", "count"), [("data", 37), ("generic", 8), ("results", 5)])
def test_ratios_to_peers(suite, count, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch"), "compile", lambda function, **_: function)
    assert len(re.findall(r"[\d.]+× +\|", report.markdown(run(suite)))) == count


def test_fused():
    rows = [
        row for row in run("fused", peers=["NumPy", "PyTorch", "JAX", "`"]) if type(row) is dict
    ]
    assert sum("Ratio" in row for row in rows) == 20
    assert sum("Built in" in row for row in rows) == 4
    assert sum("Small calls" in row for row in rows) == 10


def test_groups():
    found = run("groups", peers=["pandas", "polars", "flox", "PyTorch", "scikit-learn"])
    assert sum("×" in str([*row.values()][-1]) for row in found if type(row) is dict) == 12
