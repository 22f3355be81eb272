"""Running a module's `CHECKS` on two gloo ranks, which meet through a file and talk by loopback."""

import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def start(module, folder):
    """Runs the module as two programs, and waits for them."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", module.__name__, rank, folder] for rank in "01"]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


def serve(checks):
    """One rank's program. It leaves a file for each check, which is empty or holds its failure."""
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store, patience = (folder / "store").as_uri(), timedelta(seconds=100)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            outcome = check() or ""
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()


def report(folder, name):
    for rank in range(2):
        if failure := (folder / f"{name}.{rank}").read_text():
            pytest.fail(failure, pytrace=False)
