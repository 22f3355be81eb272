"""The contenders and the sweep of settings on CuPy's arrays, emulated where there is no GPU."""

import numpy as np
import pytest

from benchmarks.cases import Case, make_inputs
from benchmarks.contenders import FLOOR, xnorm_call
from benchmarks.devices import Cuda, Host
from benchmarks.suites.norms import race
from tests.support import backends

pytestmark = pytest.mark.thorough
tuning = pytest.importorskip("tools.tuning")

ROWS = Case("rows", "layer_norm", "float32", (5, 40))


class Emulated(Host):
    """`Cuda`'s place is taken by the host's clock and arithmetic, around CuPy arrays."""

    name = "cuda"
    sample_seconds = 1e-9

    def __init__(self):
        super().__init__()
        self.backend = backends.get("cuda")
        self.put = self.backend.from_numpy

    def empty_like(self, array):
        return self.put(np.full(array.shape, np.nan, array.dtype))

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


def test_cuda_contenders_compute_the_case(cuda):
    assert race(ROWS, cuda, [], 0).wrong == {}


def test_the_cuda_sweep_times_only_what_changes_and_is_right(cuda):
    before = tuning.settings.SETTINGS
    tables = dict(tuning.neighbours(before))
    effective, idle = f"row_lanes={before.row_lanes * 2}", f"column_teams={before.column_teams * 2}"
    chosen = {name: tables[name] for name in (effective, idle)}
    bandwidths, rejected = tuning.sweep(ROWS, chosen, cuda, 0)
    assert (set(bandwidths), rejected) == ({tuning.CURRENT, effective, FLOOR}, {})
    assert tuning.tuning_row(ROWS, bandwidths)["Best changes"].startswith(effective)
    assert tuning.settings.SETTINGS is before


def test_each_plainer_kernel_is_another_than_the_current_one():
    cupy = pytest.importorskip("cupy")
    from tests.support import stand_ins

    def launches(case, table):
        like = make_inputs(case.resized(1))
        shapes = {n: case.stored_shape if a.ndim > 1 else a.shape for n, a in like.items()}
        inputs = {n: cupy.empty(shapes[n], a.dtype) for n, a in like.items()}
        return [each[1:3] for each in tuning.record(xnorm_call(case, inputs), table).launches]

    changed = {
        "no clusters": ["×65536", "×262144", "×96×96"],
        "merges in launches of their own": ["×64×64 channels last"],
        "unbounded registers": ["LayerNorm backward bfloat16 131072×1024"],
    }
    current = tuning.settings.SETTINGS
    with stand_ins.driver_stubbed_out():
        for name, table in tuning.plainer(current):
            cases = [case for case in tuning.CASES if case.name.endswith(tuple(changed[name]))]
            assert cases
            for case in cases:
                assert launches(case, current) != launches(case, table), (case.name, name)


def test_a_plainer_kernel_is_timed(cuda):
    case = Case("rows", "rms_norm", "float32", (2, 40000))
    tables = {"no clusters": dict(tuning.plainer(tuning.settings.SETTINGS))["no clusters"]}
    bandwidths, rejected = tuning.sweep(case, tables, cuda, 0)
    assert (bandwidths["no clusters"] > 0, rejected) == (True, {})


def test_the_sweep_prints_only_the_cases_that_change(cuda, monkeypatch, capsys):
    long = Case("rows", "rms_norm", "float32", (2, 40000))
    monkeypatch.setattr(tuning, "CASES", [ROWS, long])
    monkeypatch.setattr(tuning, "Cuda", lambda: cuda)
    tuning.main(["--plainer", "--settings", "no clusters", "--seconds", "0"])
    printed = capsys.readouterr().out
    assert (long.name in printed, ROWS.name in printed) == (True, False)
