"""DTensor and FSDP2 on two gloo ranks. The checks themselves are in tests/support/ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from tests.support import ranks

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The ranks start once, meet through a file, and talk over the loopback interface."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", ranks.__name__, rank, folder] for rank in "01"]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("name", ranks.CHECKS)
def test_on_two_ranks(outcomes, name):
    for rank in range(2):
        if failure := (outcomes / f"{name}.{rank}").read_text():
            pytest.fail(failure, pytrace=False)
