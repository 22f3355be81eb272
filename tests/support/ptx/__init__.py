"""Interprets the PTX that NVRTC makes of a kernel, in place of its launch.

The emulator builds the kernels' C++ with g++. This runs what the real compiler made of it, with
CUDA's own headers and CuPy's options, on the emulator's device memory::

    with ptx.interpreting(100):
        y = backends.get("cuda").call("rms_norm", x)

`carried` makes a test of the `backend` fixture into one on each architecture, and `plugin` does so
for a whole run.

A launch raises `PtxError` for:

- an instruction, a modifier or a directive that is not known here, even where no thread comes;
- an access outside its buffer or variable, by even a byte, or a misaligned one;
- an uninitialised register that decides a branch, an address, a shuffle or a store, and any read
  of shared memory that was not written;
- two threads' accesses to shared memory, one of them a write, with no barrier between them;
- a barrier, vote or shuffle that some thread never reaches.

To add an instruction, give its pattern to `opcodes.defines`, beside those of its kind.

It does not see what ptxas then makes of the PTX, nor races in global memory, nor speed.
"""

import functools
import inspect
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from tests.support import backends, nvrtc
from tests.support.cuda_tools import emulating
from tests.support.emulator import launch as emulator_launch

from . import launch
from .opcodes import PtxError

__all__ = ["DEVICES", "PtxError", "carried", "each_architecture", "interpreting"]


class Device(NamedTuple):
    """The settings of `emulator.machine`, which allows clusters from sm_90 on."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int


DEVICES = {
    80: Device((8, 0), 108, 163 << 10),  # A100
    90: Device((9, 0), 132, 227 << 10),  # H100
    100: Device((10, 0), 148, 227 << 10),  # B200
    120: Device((12, 0), 170, 99 << 10),  # RTX 5090
}
each_architecture = pytest.mark.parametrize("architecture", DEVICES, ids="sm_{}".format)


@contextmanager
def interpreting(architecture):
    """Calls are planned for this architecture's device, and interpreted. Gives the records."""

    def run(source, name, grid, block, args, shared_bytes):
        arguments = [np.asarray(argument).tobytes() for argument in args]
        launch.run(nvrtc.ptx(source, architecture), name, grid, block, arguments, shared_bytes)

    with (
        emulating() as machine,
        mock.patch.multiple(machine, **DEVICES[architecture]._asdict()),
        mock.patch.object(emulator_launch, "run", run),
    ):
        yield machine


def carried(test, make_backend=backends.Cuda, slow=()):
    """A copy of a test that takes a `backend` or a `way`, which runs on each architecture.

    On those in `slow`, it belongs to the slow tier.
    """
    parameters = inspect.signature(test).parameters
    (name,) = {"backend", "way"} & {*parameters}

    @functools.wraps(test)
    def copy(architecture, **arguments):
        arguments[name] = make_backend()
        with interpreting(architecture):
            test(**arguments)

    kept = [parameter for parameter in parameters.values() if parameter.name != name]
    copy.__signature__ = inspect.Signature([*kept, parameters[name].replace(name="architecture")])
    # The architecture varies fastest, so that `launch` still remembers the one before.
    marks = [mark for mark in getattr(test, "pytestmark", []) if mark.args[:1] != (name,)]
    each = [pytest.param(a, marks=[pytest.mark.slow] * (a in slow), id=f"sm_{a}") for a in DEVICES]
    copy.pytestmark = [*marks, pytest.mark.parametrize("architecture", each).mark]
    return copy
