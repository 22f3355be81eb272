"""The real CuPy and the real `runtime.py`, on a stand-in for the driver.

That takes a process of its own, so the cases are in on_libcuda.py, and pytest is run on them there.
"""

import pytest

pytest.importorskip("cupy")

from tests.support import libcuda
from tests.support.processes import run


def run_cases(selection, **environment):
    arguments = ["tests/cuda/on_libcuda.py", "-qx", "-pno:cacheprovider", "-k", selection]
    script = f"""
        import contextlib, io, sys, pytest
        with contextlib.redirect_stdout(io.StringIO()) as report:
            failed = pytest.main({arguments})
        sys.exit(report.getvalue() if failed else 0)
    """
    run(script, **libcuda.environment(), **environment)


def test_cupy_arrays_reach_every_line_of_the_runtime():
    """With a default stream for each thread, since CuPy then reads a handle of 0 differently."""
    run_cases("not tensors", CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")


def test_tensors_and_autograd():
    pytest.importorskip("torch")
    run_cases("tensors")
