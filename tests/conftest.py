"""The fixtures that carry one test to every backend, the markers, and the rule on skips."""

import gc
import getpass
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import xnorm
from tests.support import backends
from xnorm._core import plan
from xnorm._host.kernel.variant import CachePolicy
from xnorm._host.planning import caching

NEEDS_GPU = "needs a GPU"


@pytest.fixture(params=list(backends.BY_NAME))
def backend(request):
    """Each backend in turn. `backends.on` narrows the choice."""
    return backends.get(request.param)


@pytest.fixture(params=backends.FLOATS)
def dtype(request):
    """The name of each float dtype that the test's backend has."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    """`xnorm.set_num_threads`, undone after the test."""
    before = xnorm.get_num_threads()
    yield xnorm.set_num_threads
    xnorm.set_num_threads(before)


@pytest.fixture
def always_bypassing(monkeypatch):
    """Host outputs are stored past the caches, at any size and on any CPU."""
    monkeypatch.setattr(caching, "BYPASS_BYTES", 0)
    monkeypatch.setattr(caching.Trial, "policy", lambda self: CachePolicy.BYPASSING)
    plan.forget_all()


@pytest.fixture
def tensors_as_cuda():
    """CPU tensors stand in for CUDA ones, as the emulator's device memory is the host's."""
    pytest.importorskip("cupy")
    from tests.support.cuda_tools import emulating
    from tests.support.stand_ins import cpu_tensors_as_cuda

    with emulating() as machine, cpu_tensors_as_cuda():
        yield machine


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """The peers hold millions of objects, which a full collection takes a second to visit."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What importing the tests creates is there to stay."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        # The collector spaces full collections by the heap's size, and now sees a tiny heap.
        gc.set_threshold(*gc.get_threshold()[:2], 100)
        gc.enable()


def pytest_addoption(parser):
    purpose = "a file of tests that have passed: they are left out, and those that pass are added"
    parser.addoption("--passed", type=Path, help=purpose)


def pytest_configure(config):
    # Runs share their kernels, apart from the user's. A test that patches how code is generated
    # must set this to "", since the cache knows only the source on disk.
    kernels = f"xnorm-test-kernels-{getpass.getuser()}"
    os.environ["XNORM_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), kernels)
    config.addinivalue_line("markers", "thorough: runs only when -m names it, or its file is named")
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "slow: runs only when -m names it")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not lacks_dtype(item)]
    files_named = config.args_source is pytest.Config.ArgsSource.ARGS
    for tier in ["slow"] if files_named else ["slow", "thorough"]:
        if tier not in config.option.markexpr:
            deselect(config, items, [item for item in items if item.get_closest_marker(tier)])
    if config.option.passed and config.option.passed.exists():
        passed = set(config.option.passed.read_text("utf-8").splitlines())
        deselect(config, items, [item for item in items if item.nodeid in passed])


def deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    unwanted = set(unwanted)
    items[:] = [item for item in items if item not in unwanted]


def pytest_terminal_summary(terminalreporter, config):
    is_worker = hasattr(config, "workerinput")
    if config.option.passed and not is_worker:
        with config.option.passed.open("a", encoding="utf-8") as file:
            file.writelines(
                f"{report.nodeid}\n" for report in terminalreporter.getreports("passed")
            )


def lacks_dtype(item):
    """Whether the test has a parameter that names a dtype which its backend does not have."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    name = parameters.get("backend")
    if not isinstance(name, str) or name not in backends.BY_NAME:
        return False
    lacking = set(backends.FLOATS) - set(backends.BY_NAME[name].floats)
    return any(isinstance(value, str) and value in lacking for value in parameters.values())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backends.has_gpu():
        pytest.skip(NEEDS_GPU)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return without_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return without_skip((yield))


def without_skip(report):
    """Under CI a skip is a failure, lest a missing package hide tests."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in (NEEDS_GPU, "needs a second GPU"):
            report.outcome = "failed"
            report.longrepr = f"skipped under CI: {reason}"
    return report
