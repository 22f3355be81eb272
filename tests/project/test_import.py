"""What a fresh interpreter loads, and what it reads from its environment."""

import os
import sys

import pytest

import xnorm
from tests.support.processes import run
from xnorm._core import cores, threads

pytestmark = pytest.mark.thorough

HEAVY = {"cupy", "llvmlite", "torch", "jax", "dask", "xnorm._generic"}


def test_libraries_are_loaded_only_when_needed():
    output = run(f"""
        import sys, xnorm
        print(*{HEAVY} & sys.modules.keys())
        xnorm.layer_norm([1, 2], post=xnorm.post.silu())
        print(*{HEAVY} & sys.modules.keys())
    """)
    assert output.splitlines() == ["", "llvmlite"]


def test_numpy_calls_beside_cupy_without_a_device():
    pytest.importorskip("cupy")
    script = "import cupy, xnorm; print(xnorm.layer_norm([1, 3], eps=0).tolist())"
    assert run(script, CUDA_VISIBLE_DEVICES="") == "[-1.0, 1.0]\n"


@pytest.fixture
def default_threads(monkeypatch, tmp_path):
    """The thread count of a process that starts with these values of the two variables.

    It may use 17 cores, and `tmp_path` stands for what Linux tells of it and its control groups.
    """
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(0, 34, 2)), raising=False)
    monkeypatch.setattr(cores, "_SELF", str(tmp_path))
    monkeypatch.setattr(cores, "_CGROUPS", str(tmp_path))

    def default(own, openmp):
        monkeypatch.setattr(threads, "_count", None)
        for name, value in (("XNORM_NUM_THREADS", own), ("OMP_NUM_THREADS", openmp)):
            monkeypatch.delenv(name, raising=False)
            if value is not None:
                monkeypatch.setenv(name, value)
        return xnorm.get_num_threads()

    return default


@pytest.mark.parametrize(
    ("own", "openmp", "expected"),
    [("13", None, 13), ("13", "11", 13), (None, "11", 11), ("", "11", 11), (None, "11,2", 11)],
)
def test_threads_from_the_environment(default_threads, own, openmp, expected):
    assert default_threads(own, openmp) == expected


@pytest.mark.parametrize("openmp", [None, "", "0", "many"])
def test_threads_default_to_the_cores_that_may_be_used(default_threads, openmp):
    assert default_threads(None, openmp) == 17


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 17),
        ("0::/", {"cpu.max": "max 100000"}, 17),
        ("0::/a/b", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/c/cpu.max": "100000 100000"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1("cpu", "200000"), 2),
        ("2:cpu:/a", version_1("cpu", "-1") | version_1("cpu/a", "300000"), 3),
        ("2:cpu:/\n1:cpuset:/a", version_1("cpu", "-1") | version_1("cpu/a", "300000"), 17),
    ],
)
def test_threads_keep_to_a_cpu_quota(default_threads, tmp_path, cgroup, files, expected):
    for name, text in (files | {"cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_threads(None, None) == expected
    assert default_threads("5", None) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_all_cores_work_though_openmp_has_pinned_the_main_thread(monkeypatch):
    pytest.importorskip("torch")
    script = f"""
        import os, numpy as np, torch, xnorm
        assert len(os.sched_getaffinity(0)) == 1
        assert xnorm.get_num_threads() == {cores.count()}
        xnorm.set_num_threads(2)
        others = set(os.listdir("/proc/self/task"))
        xnorm.layer_norm(np.ones((1024, 1024), np.float32))
        (worker,) = set(os.listdir("/proc/self/task")) - others
        print(sorted(os.sched_getaffinity(int(worker))), len(os.sched_getaffinity(0)))
    """
    for name in ("XNORM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    output = run(script, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert output == f"{sorted(os.sched_getaffinity(0))} 1\n"


@pytest.mark.parametrize("own", ["0", "-1", "2.5", "many"])
def test_a_wrong_thread_count_in_the_environment(default_threads, own):
    with pytest.raises(ValueError, match=f"XNORM_NUM_THREADS must be .* got '{own}'"):
        default_threads(own, "2")


def test_the_first_call_of_a_process_may_be_compiled_whole():
    pytest.importorskip("torch")
    script = """
        import torch, xnorm
        f = torch.compile(lambda x: xnorm.layer_norm(x, eps=0), fullgraph=True, backend="eager")
        print(f(torch.tensor([1.0, 3.0])).tolist())
    """
    assert run(script) == "[-1.0, 1.0]\n"
