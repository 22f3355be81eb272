"""The benchmarks of whole calls run, and print what they are for."""

import re

import pytest


@pytest.mark.thorough
def test_calls(capsys):
    pytest.importorskip("cupy")
    pytest.importorskip("benchmarks.calls").main(["--seconds", "0", "--shapes", "40"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "|" in line]
    timed = [row for row in rows if "µs" not in row[0] and "--" not in row[0]]
    assert len(timed) == 8
    assert all(float(cell.strip(" ×")) > 0 for row in timed for cell in row[1:])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Numerical issues")
@pytest.mark.parametrize(
    ("name", "more", "count"), [("data", ["--compiler", "eager"], 21), ("generic", [], 2)]
)
def test_ratios_to_peers(name, more, count, capsys):
    pytest.importorskip(f"benchmarks.{name}").main(["--seconds", "0", "--rows", "300", *more])
    ratios = re.findall(r"([\d.]+)× +\|", capsys.readouterr().out)
    assert len(ratios) == count
