"""A few calls that between them take every strategy of both backends, and are right."""

import re
from pathlib import Path

import pytest

from tests.support import backends
from tests.support.bounds import check
from tests.support.samples import Case, normal
from xnorm._core import plan
from xnorm._host.kernel.variant import Family, Stage
from xnorm._host.planning.schedule import Scheduler

STAGES = [Stage.ADD, Stage.APPLY, Stage.MERGE_GRADIENTS]
STAGES += [stage(number) for number in (0, 1) for stage in (Stage.summarize, Stage.settle)]
CASES = [
    Case("layer_norm", (300, 136)),
    Case("layer_norm", (2, 24, 40), {"axis": 1}),
    Case("layer_norm", (1, 4200, 24), {"axis": 1}),
    Case("rms_norm", (2, 40_000)),
    Case("rms_norm", (1, 300_000)),
    Case("group_norm", (2, 35, 12), {"num_groups": 3, "channel_axis": -1}),
    Case("group_norm", (1, 4200, 24), {"num_groups": 2, "channel_axis": -1}),
]


def check_all(backend, rng):
    for case in CASES:
        case.check(backend, rng, normal(rng, case.shape, mean=3))
    for case in CASES[:2]:
        x = normal(rng, case.shape)
        _, stats = check(backend, case.function, x, return_stats=True, **case.slicing)
        given = {"mean": stats.mean, "var": stats.var, **case.slicing}
        check(backend, case.function, x, return_stats=True, **given)
    backend.call("add_rms_norm", x, x)


def test_the_host_s(rng, set_threads, monkeypatch):
    taken, schedule = set(), Scheduler.schedule

    def noted(self, tiling, *others):
        found = schedule(self, tiling, *others)
        stages = [memoryview(launch.counts).cast("q")[0] for launch in found.launches]
        taken.add((tiling.variant.family, Stage.summarize(0) in stages))
        taken.update(stage for each in stages for stage in STAGES if each & stage)
        return found

    monkeypatch.setattr(Scheduler, "schedule", noted)
    plan.forget_all()
    set_threads(2)
    check_all(backends.get("host"), rng)
    assert taken == {*STAGES, *((family, split) for family in Family for split in (False, True))}


def test_cuda_s(rng, monkeypatch):
    pytest.importorskip("cupy")
    from tests.support.cuda_tools import emulating, with_settings

    with emulating() as machine:
        with_settings(monkeypatch, block_summaries=32)
        check_all(backends.get("cuda"), rng)
        names = [launch.name for launch in machine.launches]
    taken = {re.search(r"norm(?:_backward)?_(\w+)_float32", name)[1] for name in names}
    manual = (Path(__file__).parents[2] / "docs/profiling.md").read_text("utf-8")
    listed = manual.partition("| Strategy")[2].partition("\n\n")[0]
    assert taken == set(re.findall(r"`(\w+)`", listed))
