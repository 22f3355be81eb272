"""What lets the CUDA way in run where there is no GPU."""

import itertools
import math
import re
from contextlib import contextmanager
from unittest import mock

from xnorm._core import plan

SHARED_BYTES = {(8, 0): 163 << 10, (9, 0): 227 << 10}
"""That a block can have on an A100 and an H100. Every GPU from sm_75 has 64 KiB."""


@contextmanager
def patched(*patches):
    """Plans keep what they were made with, so none crosses the border."""
    plan.forget_all()
    try:
        for patch in patches:
            patch.start()
        yield
    finally:
        for patch in patches:
            patch.stop()
        plan.forget_all()


def cpu_tensors_as_cuda():
    """CPU tensors are taken to lie on GPU 0, whose current stream is the default one."""
    from xnorm.torch import _internals
    from xnorm.torch._tensors import library

    layout = library._layout
    return patched(
        mock.patch.object(
            library, "_layout", lambda *a: layout(*a) and layout(*a)._replace(device=0)
        ),
        mock.patch.multiple(
            _internals,
            empty_on_cuda=_internals.empty_on_cpu,
            current_device=int,
            current_stream=abs,
        ),
    )


@contextmanager
def driver_stubbed_out(capability=(9, 0)):
    """A kernel does nothing, and CuPy's arrays lie at addresses that nothing reads."""
    import cupy

    from xnorm._cuda import runtime

    # Far apart, so that no array seems to overlap a recent one.
    memory = cupy.cuda.UnownedMemory(1 << 40, 1 << 50, None, 0)
    pointers = itertools.cycle([cupy.cuda.MemoryPointer(memory, i << 40) for i in range(1024)])
    limits = runtime.Limits(132, SHARED_BYTES.get(capability, 64 << 10), capability)

    def kernel(source="", name=""):
        def launch(*_, **__):
            pass

        launch.code = source
        return launch

    def occupancy(kernel, block, shared_bytes, cluster, device):
        """As if the kernel took all the registers that its launch bounds allow."""
        if cluster > 1 and capability < (9, 0):
            return 0
        bounds = re.findall(r"#define (?:MAX_THREADS|MIN_BLOCKS) (\d+)", kernel.code)
        blocks = math.prod(map(int, bounds)) // math.prod(block)
        blocks = min(blocks, limits.shared_bytes // max(shared_bytes, 1), 32)
        return limits.multiprocessors * blocks // cluster

    stubs = {
        "kernel": kernel,
        "occupancy": occupancy,
        "launch": lambda *_: None,
        "launch_elementwise": lambda *_: None,
        "current_device": int,
        "limits": lambda _: limits,
    }
    with (
        cupy.cuda.using_allocator(lambda size: next(pointers)),
        patched(mock.patch.multiple(runtime, **stubs)),
    ):
        yield
