"""Print the CUDA source of each kernel that a call launches. It needs CuPy, and no GPU.

In the call, an array is written as its dtype and shape:

    python -m tools.source "layer_norm(bfloat16[8, 768], float32[768], post='silu')"

The fused functions of the benchmarks are there too, as `fused["L1"]` and so on.
"""

import argparse
from types import SimpleNamespace
from unittest import mock

import cupy

import xnorm
from benchmarks.functions import FUNCTIONS
from tests.support.stand_ins import driver_stubbed_out
from xnorm._core import dtypes
from xnorm._cuda import runtime


class ArraysOf:
    def __init__(self, name):
        self.dtype = dtypes.numpy_dtype(name)

    def __getitem__(self, shape):
        # Given memory, CuPy takes float8 too.
        return cupy.ndarray(shape, self.dtype, runtime.alloc(1))


def launched(call, capability):
    """The kernel, grid and block of each launch."""
    names = {name: getattr(xnorm, name) for name in xnorm.__all__}
    names |= {name: ArraysOf(name) for name in dtypes.READABLE}
    names["fused"] = {one.name: xnorm.fuse(one.f) for one in FUNCTIONS}
    with (
        driver_stubbed_out(divmod(capability, 10)),
        mock.patch.object(runtime, "kernel", lambda code, name: SimpleNamespace(**locals())),
        mock.patch.object(runtime, "launch") as launch,
    ):
        eval(call, names)
    return [each.args[:3] for each in launch.call_args_list]


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m tools.source",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("call", help="of one of xnorm's functions, in Python")
    parser.add_argument("--sm", type=int, default=90, help="the GPU's capability (default: 90)")
    options = parser.parse_args(arguments)
    for kernel, grid, block in launched(options.call, options.sm):
        print(f"// {kernel.name}: {grid[0]} blocks of {block[0]} x {block[1]} threads")
        print(kernel.code)


if __name__ == "__main__":
    main()
