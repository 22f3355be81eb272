"""That the benchmarks compare the right things and report them truly. Nothing here judges speed."""

import importlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import xnorm
from benchmarks import __main__ as benchmark
from benchmarks import agreement, busy_core, gpu_check, peers, report, startup, timing, widths
from benchmarks.cases import GPU_BYTES, HOST_CASES, Case, gpu_cases, make_inputs
from benchmarks.contenders import COPY, XNORM, XNORM_OUT, Contender, xnorm_call
from benchmarks.devices import Cuda, Host
from benchmarks.peers.plain import Plain
from benchmarks.race import Outcome, race
from tests.support import backends

pytestmark = pytest.mark.thorough

ROWS = Case("rows", "layer_norm", "float32", (5, 40))
KINDS = list(
    dict.fromkeys(
        replace(case, shape=(5, 40) if len(case.shape) == 2 else (2, 64, 3, 5))
        for case in HOST_CASES
    )
)
each_kind = pytest.mark.parametrize("case", KINDS, ids=lambda case: case.name)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(Host, "settle", lambda self: None)


class Emulated(Host):
    """`Cuda`'s place is taken by the host's clock and arithmetic, around CuPy arrays."""

    name = "cuda"
    sample_seconds = 1e-9

    def __init__(self):
        super().__init__()
        self.backend = backends.get("cuda")
        self.put, self.allocate = self.backend.from_numpy, self.backend.cupy.empty

    def widen(self, array):
        return super().widen(self.backend.to_numpy(array))

    def poison(self, array):
        from xnorm._cuda import runtime

        runtime.copy_into(array, self.put(np.full(1, np.nan)))

    def copies(self, x):
        return [x.view]

    def compile(self, kernels):
        pass


@pytest.fixture
def cuda():
    return Cuda() if backends.has_gpu() else Emulated()


def cells(output, first):
    """The first row of a Markdown table that starts with this text."""
    line = next(line for line in output.splitlines() if line.startswith(f"| {first}"))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def need_peers():
    for package in ("torch", "jax", "onnx", "onnxruntime"):
        pytest.importorskip(package)


@each_kind
def test_every_contender_computes_the_case(case):
    need_peers()
    host = Host()
    outcome = race(case, host, [*peers.load(None, host), Plain(host)], 0)
    assert (outcome.wrong, outcome.failures) == ({}, {})
    assert set(outcome.peers) - {"ONNX Runtime"} == {"PyTorch", "JAX", "CuPy"}
    assert ("ONNX Runtime" in outcome.peers) != case.backward


@slow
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
    seconds = {XNORM: 4, XNORM_OUT: 1, COPY: 0.5, "PyTorch": 12, "oneDNN": 2}
    outcome = Outcome(replace(ROWS, backward=True), seconds, [XNORM_OUT, "oneDNN"], {}, {})
    assert (outcome.ratio(), outcome.ratio(without="oneDNN"), outcome.floor) == (2, 3, 0.75)
    other = replace(outcome, seconds=seconds | {"PyTorch": 32, "oneDNN": 9})
    assert report.summary_row(other)["Ratio"] == "8.00× (PyTorch)"
    assert cells(report.markdown([outcome, other], ""), "all")[1:4] == ["2", "4.00×", "4.90×"]


def test_contenders_take_turns_and_each_waits_for_quiet():
    events, host = [], Host()
    host.settle = lambda: events.append("settle")
    host.time = lambda run, calls: run() or 1e-9
    timing.medians({name: lambda name=name: events.append(name) for name in "ab"}, host, 1e-3, 2)
    assert re.sub(r"(a|b)\1+", r"\1", "".join(events)) == "settleasettleb" * 2


def test_a_wrong_or_failing_peer_is_named():
    class Peer:
        def __init__(self, name, run):
            self.name, self.run = name, run

        def contenders(self, case, inputs):
            return [Contender(self.name, self.run, list)]

    rivals = [Peer("Blank", lambda: [np.full(ROWS.shape, np.nan)]), Peer("Broken", lambda: 1 / 0)]
    outcome = race(ROWS, Host(), rivals, 0)
    assert not outcome.xnorm_is_wrong
    assert f"† Blank, {ROWS.name}: y differs" in report.markdown([outcome], "")
    assert f"Broken failed on {ROWS.name}: `ZeroDivision" in report.markdown([outcome], "")


def test_a_wrong_xnorm_fails_the_run(monkeypatch):
    right = xnorm.layer_norm
    monkeypatch.setattr(xnorm, "layer_norm", lambda x, w, b, **out: right(x, w, b, eps=1e-2, **out))
    with pytest.raises(SystemExit, match="xnorm is wrong on: LayerNorm float32 1×768"):
        benchmark.main(benchmark.parse([" 1x768", "--seconds", "0", "--peers"]))


def test_json_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg")]
    benchmark.main(benchmark.parse(["128x768", "--seconds", "0", *files, "--peers"]))
    (saved,) = json.loads((tmp_path / "a.json").read_text())["outcomes"]
    assert cells(capsys.readouterr().out, "rows")[2] == report.microseconds(saved["seconds"][XNORM])
    assert "LayerNorm float32 128×768" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("arguments", [["BatchNorm"], ["--json", "nowhere/a.json"]])
def test_bad_options_are_refused_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit):
        benchmark.parse(arguments)
    assert re.search("no case matches|no folder nowhere", capsys.readouterr().err)


def test_large_cases_outgrow_any_l2_cache():
    single_row, *others = gpu_cases()
    assert single_row.shape == (1, 768)
    assert all(GPU_BYTES <= case.nbytes < 1.5 * GPU_BYTES for case in others)


def test_the_width_sweep_names_cliffs(capsys):
    row = widths.cliffs_row("float32", {8: 1, 64: 10, 65: 5, 128: 10, 129: 11})
    assert row["Below 60%"] == "65 (50%)"
    widths.main(["--dtypes", "float32", "--mib", "1", "--seconds", "0"])
    assert len(cells(capsys.readouterr().out, "131072")[1].split("/")) == 3


def test_busy_core(capsys, set_threads):
    set_threads(2)
    busy_core.main(["--seconds", "0"])
    assert cells(capsys.readouterr().out, "2")[-1].endswith("×")


def test_stores(capsys):
    importlib.import_module("benchmarks.stores").main(["2048x768", "--seconds", "0"])
    assert cells(capsys.readouterr().out, "LayerNorm float32 2048×768")[-1].endswith("×")


def test_training(capsys):
    pytest.importorskip("torch")
    training = importlib.import_module("benchmarks.training")
    training.main(["--batch", "2", "--seconds", "0", "--no-compile"])
    output = capsys.readouterr().out
    assert cells(output, "RMSNorm, gate")[-1].endswith("×")
    assert cells(output, "BatchNorm backward")[-1].endswith("×")


def test_startup(monkeypatch, capsys):
    monkeypatch.setattr(startup, "CALLS", startup.CALLS[:1])
    startup.main(["--repeats", "1"])
    assert float(cells(capsys.readouterr().out, "`layer_norm")[1]) > 0


def test_modules(capsys):
    need_peers()
    importlib.import_module("benchmarks.modules").main(["--rows", "4", "--seconds", "0"])
    assert cells(capsys.readouterr().out, "RMSNorm bfloat16")[-1].endswith("×")


def test_models(capsys):
    pytest.importorskip("transformers")
    main = importlib.import_module("benchmarks.models").main
    main(["--layers", "1", "--tokens", "4", "--seconds", "0", "--turns", "2"])
    printed = capsys.readouterr().out
    for case in ("GPT-2, training step", "Llama, decoded token"):
        assert "×" in cells(printed, case)[-1]


def test_the_error_table(capsys):
    need_peers()
    importlib.import_module("benchmarks.errors").main(["--longest", "4000"])
    rows = [cells(line, "") for line in capsys.readouterr().out.splitlines() if "| `" in line]
    assert len(rows) == 14
    assert all(float(row[3]) < 1e-3 for row in rows)


def test_the_stubbed_launch_path(capsys):
    pytest.importorskip("cupy")
    importlib.import_module("benchmarks.launch").main(["--stub", "--seconds", "0"])
    output = capsys.readouterr().out
    assert "No GPU" in output
    assert float(cells(output, "RMSNorm")[1]) > 0


def test_cuda_contenders_compute_the_case(cuda):
    assert race(ROWS, cuda, [], 0).wrong == {}


def test_the_small_cuda_workload_reaches_every_kernel(cuda, monkeypatch):
    from benchmarks import workload
    from xnorm._cuda import runtime, source

    monkeypatch.setattr(
        "tests.support.emulator.launch.run", lambda *_, **__: None
    )  # spares the builds
    calls, launched = workload.small_calls(cuda), {}
    monkeypatch.setattr(runtime, "launch", lambda k, *_: launched.update({k.name: k.code}))
    for call in calls:
        call()
    for file in Path(source.__file__).parent.glob("kernels/*.cu"):
        assert any(file.read_text() in code for code in launched.values()), file.name

    manual = (gpu_check.ROOT / "docs/profiling.md").read_text()
    listed = manual.partition("| Strategy")[2].partition("\n\n")[0]
    pattern = r"(?:norm|normalize|moments)(?:_backward)?_(\w+)_b?float\d+"
    strategies = {re.search(pattern, name)[1] for name in launched}
    assert strategies == set(re.findall(r"`(\w+)`", listed))


@slow
def test_the_small_cuda_workload_runs(cuda):
    from benchmarks import workload

    for case in workload.SMALL_CASES:
        assert race(case, cuda, [], 0).wrong == {}
    for call in workload.small_calls(cuda):
        call()


def test_the_cuda_sweep_times_only_what_changes_and_is_right(cuda):
    from benchmarks import tuning
    from xnorm._cuda import settings

    before = settings.SETTINGS
    tables = dict(tuning.neighbours(before))
    effective, idle = f"row_lanes={before.row_lanes * 2}", f"column_teams={before.column_teams * 2}"
    chosen = {name: tables[name] for name in (effective, idle)}
    bandwidths, rejected = tuning.sweep(ROWS, chosen, cuda, 0)
    assert (set(bandwidths), rejected) == ({tuning.CURRENT, effective, COPY}, {})
    assert tuning.tuning_row(ROWS, bandwidths)["Best changes"].startswith(effective)
    assert settings.SETTINGS is before


def test_each_replaced_kernel_is_another_than_the_current_one():
    pytest.importorskip("cupy")
    from benchmarks import launch, replaced, stand_ins, tuning
    from xnorm._cuda import settings

    with stand_ins.driver_stubbed_out():
        for case, name, change in replaced.comparisons():
            like = make_inputs(case.resized(1))
            shapes = {n: case.stored_shape if a.ndim > 1 else a.shape for n, a in like.items()}
            inputs = {n: launch.cupy.empty(shapes[n], a.dtype) for n, a in like.items()}
            now, before = (
                [each[1:3] for each in tuning.record(xnorm_call(case, inputs), table).launches]
                for table in (settings.SETTINGS, change(settings.SETTINGS))
            )
            assert now != before, (case.name, name)


def test_a_replaced_kernel_is_timed(cuda):
    from benchmarks import replaced

    case = Case("rows", "rms_norm", "float32", (2, 40000))
    assert replaced.compare(case, "split", replaced.without_clusters, cuda, 0)["Ratio"].endswith(
        "×"
    )


def test_the_kernels_at_models_sizes_agree_with_pytorch(monkeypatch):
    kernels = pytest.importorskip("benchmarks.kernels")
    monkeypatch.setattr(kernels, "CALLS", 1)
    for kernel in {(k.title, k.backward, k.layout): k for k in kernels.KERNELS}.values():
        batch = kernel.shapes[0][0]
        shapes = [(2, *s[1:]) if len(s) > 1 and s[0] == batch else s for s in kernel.shapes]
        small = kernel._replace(shapes=[(*s[:2], 8, 8) if len(s) == 4 else s for s in shapes])
        assert kernels.row(small, Host(), 0, compiles=False)["Ratio"].endswith("×")


def test_the_printed_source_is_whole(capsys):
    nvrtc = pytest.importorskip("tests.support.nvrtc")
    main = importlib.import_module("benchmarks.source").main
    main(["rms_norm(bfloat16[4, 65536], float32[65536], post=post.gate(bfloat16[4, 1]))"])
    printed = capsys.readouterr().out
    assert printed.startswith("// rms_norm_cluster_rows_bfloat16: 8 blocks of 512 x 1 threads")
    assert list(nvrtc.compile_kernels(printed, 90)) == ["rms_norm_cluster_rows_bfloat16"]
    main(["rms_norm(bfloat16[4, 65536])", "--sm", "80"])
    assert "// rms_norm_split_rows_apply_bfloat16" in capsys.readouterr().out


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
