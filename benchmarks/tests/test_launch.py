"""The launch suite runs through the real CuPy, and says that no GPU took part."""

import pytest

from benchmarks.bench import Bench
from benchmarks.devices import Host


def test_a_call_is_timed_beside_a_bare_launch():
    pytest.importorskip("cupy")
    from benchmarks.suites import launch

    row, note = launch.run(Bench(Host(), seconds=0, only=["CuPy, layer_norm"]))
    assert row["xnorm, µs"] > 0
    assert float(row["Bare launch"].removesuffix("×")) > 0
    assert note.startswith("No GPU")
