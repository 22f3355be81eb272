"""Fixtures for the tests that look at CUDA launches, which a real GPU would not show them."""

import dataclasses
from contextlib import contextmanager

import cupy
import numpy as np
import pytest

from tests.support import backends
from tests.support.emulator import driver, launch, machine, memory
from xnorm._core import plan
from xnorm._cuda import runtime, settings


@contextmanager
def emulating():
    """The emulator's records. It runs even beside a GPU, and leaves no plan behind."""
    backends.get("cuda")  # which installs the emulator for good, if there is no GPU
    with pytest.MonkeyPatch.context() as patch, cupy.cuda.using_allocator(memory.allocate):
        for name in driver.REPLACED:
            patch.setattr(runtime, name, getattr(driver, name))
        plan.forget_all()
        machine.reset()
        yield machine
        plan.forget_all()


@pytest.fixture
def emulated():
    with emulating() as records:
        yield records


@pytest.fixture
def dry_run(emulated, monkeypatch):
    """The same, but launches are only recorded, and all arrays lie in one small buffer."""
    buffer = memory.allocate(16)
    monkeypatch.setattr(launch, "run", lambda *_, **__: None)

    def allocate(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buffer.ptr, size, buffer, 0), 0)

    with cupy.cuda.using_allocator(allocate):
        yield emulated


@pytest.fixture
def without_clusters(emulated, monkeypatch):
    """An A100's capability, on which long slices are split."""
    monkeypatch.setattr(emulated, "compute_capability", (8, 0))


def with_settings(monkeypatch, **changes):
    monkeypatch.setattr(settings, "SETTINGS", dataclasses.replace(settings.SETTINGS, **changes))
    plan.forget_all()


def empty(shape, dtype="float32"):
    return cupy.empty(shape, np.dtype(dtype))
