"""The machine code of sin and cos, whose exact reduction must stay out of the way."""

import re

import numpy as np
import pytest

pytest.importorskip("cupy")

import xnorm
from tests.support import nvrtc
from tests.support.cuda_tools import cupy, dry_run, empty, emulated  # noqa: F401

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_only_a_huge_angle_touches_local_memory(dry_run, dtype):  # noqa: F811
    x = empty((64, 1024), dtype)
    xnorm.layer_norm_backward(x, x, post=lambda v: np.sin(v) ** 2)
    launch = dry_run.launches[0]
    kernel = nvrtc.compile_kernels(launch.source, 90)[launch.name]
    # The functions that a kernel calls follow its last exit.
    inline, _, called = kernel.sass.rpartition("EXIT")
    assert "STL" in called
    assert not re.search("STL|LDL", inline)
