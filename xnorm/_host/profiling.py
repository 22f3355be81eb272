"""NVTX ranges around the host's calls, for a profiler that is attached."""

import os
from collections.abc import Sequence

from xnorm._core import process
from xnorm._core.call import Scalars
from xnorm._core.interfaces import Program, Stream


def in_range(program: Program, name: str) -> Program:
    """The program inside a range of this name. With no profiler it is the program itself."""
    # NVTX finds a profiler by this variable, which Nsight sets before it starts the process.
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return program
    nvtx = process.imported("nvtx")

    def run(addresses: Sequence[int], scalars: Scalars, stream: Stream) -> None:
        nvtx.push_range(name)
        try:
            program.run(addresses, scalars, stream)
        finally:
            nvtx.pop_range()

    return program._replace(run=run)
