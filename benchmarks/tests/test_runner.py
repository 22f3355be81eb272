"""That the benchmarks compare the right things and report them truly. Nothing here judges speed."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import xnorm
from benchmarks import agreement, peers, report, timing
from benchmarks.__main__ import main
from benchmarks.bench import Bench
from benchmarks.cases import GPU_BYTES, HOST_CASES, Case, gpu_cases, make_inputs
from benchmarks.contenders import FLOOR, XNORM, XNORM_OUT, Contender
from benchmarks.devices import Host
from benchmarks.peers.plain import Plain
from benchmarks.suites.norms import Outcome, items, means_row, race
from tools import plot

pytestmark = pytest.mark.thorough

ROWS = Case("rows", "layer_norm", "float32", (5, 40))
KINDS = list(
    dict.fromkeys(
        replace(case, shape=(5, 40) if len(case.shape) == 2 else (2, 64, 3, 5))
        for case in HOST_CASES
    )
)


@pytest.mark.parametrize("case", KINDS, ids=lambda case: case.name)
def test_every_contender_computes_the_case(case):
    for package in ("torch", "jax", "onnx", "onnxruntime"):
        pytest.importorskip(package)
    host = Host()
    outcome = race(case, host, [*peers.load(Bench(host, 0)), Plain(host)], 0)
    assert (outcome.wrong, outcome.failures) == ({}, {})
    assert set(outcome.peers) - {"ONNX Runtime"} == {"PyTorch", "JAX", "CuPy"}
    assert ("ONNX Runtime" in outcome.peers) != case.backward


@pytest.mark.slow
def test_compiled_pytorch_computes_the_case():
    from benchmarks.peers.pytorch import Compiled

    outcome = race(replace(ROWS, backward=True), Host(), [Compiled(Host())], 0)
    assert (outcome.peers, outcome.wrong) == (["torch.compile"], {})


def test_the_reference_is_the_same_in_blocks():
    case, host = replace(ROWS, backward=True), Host()
    whole = agreement.reference(case, make_inputs(case), host)
    host.block_elements = 80
    blocks = agreement.reference(case, make_inputs(case), host)
    assert len(blocks[0]) == 3
    for (one,), parts in zip(whole, blocks, strict=True):
        np.testing.assert_allclose(np.concatenate(parts), one, rtol=1e-12)


def test_the_ratio_compares_like_with_like():
    seconds = {XNORM: 4, XNORM_OUT: 1, FLOOR: 0.75, "PyTorch": 12, "oneDNN": 2}
    outcome = Outcome(ROWS, seconds, {XNORM_OUT, FLOOR, "oneDNN"}, {}, {})
    assert (outcome.ratio(), outcome.ratio(without="oneDNN")) == (2, 3)
    other = replace(outcome, seconds=seconds | {"PyTorch": 32, "oneDNN": 9})
    (row,) = items(other)
    assert [row[name] for name in ("Ratio", "oneDNN", FLOOR)] == ["8.00×", "9.00×", "0.75×"]
    assert [*means_row("all", [outcome, other]).values()][1:4] == [2, "4.00×", "4.90×"]
    assert report.ratios("", {XNORM: 2, "PyTorch": 3})["PyTorch"] == "1.50×"


def test_the_floor_counts_the_arrays_that_are_moved(monkeypatch):
    monkeypatch.setattr(Host, "time", lambda *_: 0.5)
    assert race(replace(ROWS, backward=True), Host(), [], 0).seconds[FLOOR] == 0.75


def test_contenders_take_turns_and_each_waits_for_quiet():
    events, host = [], Host()
    host.settle = lambda: events.append("settle")
    host.time = lambda run, calls: run() or 1e-9
    timing.medians({name: lambda name=name: events.append(name) for name in "ab"}, host, 1e-3, 2)
    assert re.sub(r"(a|b)\1+", r"\1", "".join(events)) == "ab" + "settleasettleb" * 2


def test_only_a_straggler_loses_its_turns():
    host = Host()
    host.time = lambda run, calls: run()
    taken = timing.turns({"quick": lambda: 1, "slow": lambda: 5, "straggler": lambda: 20}, host, 0)
    assert [len(turns) for turns in taken.values()] == [timing.ROUNDS, timing.ROUNDS, 1]


def test_a_wrong_or_failing_peer_is_named():
    class Peer:
        def __init__(self, name, run):
            self.name, self.run = name, run

        def contenders(self, case, inputs):
            return [Contender(self.name, self.run, list)]

    rivals = [Peer("Blank", lambda: [np.full(ROWS.shape, np.nan)]), Peer("Broken", lambda: 1 / 0)]
    outcome = race(ROWS, Host(), rivals, 0)
    assert set(outcome.wrong) == {"Blank"}
    assert f"† Blank, {ROWS.name}: y differs" in report.markdown(items(outcome))
    assert f"Broken failed on {ROWS.name}: `ZeroDivision" in report.markdown(items(outcome))


def test_a_wrong_xnorm_fails_the_run(monkeypatch):
    right = xnorm.layer_norm
    monkeypatch.setattr(xnorm, "layer_norm", lambda x, w, b, **out: right(x, w, b, eps=1e-2, **out))
    with pytest.raises(SystemExit, match="xnorm is wrong on: LayerNorm float32 1×768"):
        main(["--only", " 1x768", "--seconds", "0", "--peers"])


def test_json(tmp_path, capsys):
    main(["--only", "128x768", "--seconds", "0", "--json", str(tmp_path / "a.json"), "--peers"])
    row = json.loads((tmp_path / "a.json").read_text())["norms"][0]
    assert f"| LayerNorm float32 128×768 | {row['xnorm, µs']} " in capsys.readouterr().out


def test_the_plot_draws_the_median_and_range_of_saved_runs(tmp_path, capsys):
    main(["--only", "128x768", "--seconds", "0", "--json", str(tmp_path / "a.json")])
    saved, paths = json.loads((tmp_path / "a.json").read_text()), []
    for ratio in ("4.00×", "0.50×", "2.00×"):
        saved["norms"][0]["Ratio"] = ratio
        paths.append(tmp_path / f"{len(paths)}.json")
        paths[-1].write_text(json.dumps(saved))
    capsys.readouterr()
    plot.main([*map(str, paths)])
    picture = ElementTree.fromstring(capsys.readouterr().out)
    at = {each.text: each.get("x") for each in picture}
    assert "LayerNorm float32 128×768" in at
    bar, line = (re.split("[M H]", each.get("d"))[1::2] for each in picture.findall("{*}path")[-2:])
    assert (bar, line) == ([at["1×"], at["2×"]], [at["0.5×"], at["4×"]])


def test_another_checkout_is_timed(tmp_path):
    (tmp_path / "xnorm").mkdir()
    (tmp_path / "xnorm/__init__.py").write_text("raise SystemExit('the other xnorm')")
    command = [sys.executable, "-m", "benchmarks", "--small", "--xnorm", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stderr == "the other xnorm\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "BatchNorm"], "No case matches"),
        (["--json", "nowhere/a.json"], "no folder nowhere"),
        (["--xnorm", "nowhere"], "no folder xnorm in nowhere"),
        (["--peers", "liger"], "No peer on host matches 'liger'"),
        (["BatchNorm"], "no suite BatchNorm"),
        (["startup", "--device", "cuda"], "only on the host"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, message, capsys, monkeypatch):
    monkeypatch.delattr(timing, "turns")
    with pytest.raises(SystemExit) as refusal:
        main(arguments)
    assert message in f"{refusal.value} {capsys.readouterr().err}"


def test_large_cases_outgrow_any_l2_cache():
    single_row, *others = gpu_cases()
    assert single_row.shape == (1, 768)
    assert all(GPU_BYTES <= case.nbytes < 1.5 * GPU_BYTES for case in others)
