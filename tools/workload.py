"""Run xnorm's kernels and no others, for a profiler or compute-sanitizer to watch."""

import argparse

import nvtx

from benchmarks.cases import select
from benchmarks.contenders import xnorm_call
from benchmarks.devices import DEVICES
from xnorm._check import cuda, families


def each_kernel_once(device):
    # Inside the pool's large blocks, an access beyond an array would go unseen.
    device.xp.cuda.set_allocator(None)
    for calls in families.CALLS.values():
        for call in calls:
            families.evaluate(call, cuda.upload)
            device.settle()


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tools.workload", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run only the benchmark's cases whose name holds any of these")
    add("--device", choices=DEVICES, default="host", help="default: host")
    add("--repeats", type=int, default=10, help="calls of each case (default: 10)")
    add("--small", action="store_true", help="instead, each CUDA kernel once on little data")
    options = parser.parse_args(arguments)
    if options.small:
        each_kernel_once(DEVICES["cuda"]())
        return
    device = DEVICES[options.device]()
    if not (cases := select(device.cases, options.words)):
        parser.error(f"no case matches {options.words}")
    for case in cases:
        call = xnorm_call(case, device.inputs(case))
        with nvtx.annotate(case.name.replace("×", "x")):
            for _ in range(options.repeats):
                call()
            device.settle()


if __name__ == "__main__":
    main()
