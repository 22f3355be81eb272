"""Run xnorm's CUDA kernels and no others, for a profiler or compute-sanitizer to watch."""

import argparse
from dataclasses import replace
from functools import partial

import cupy
import cupyx.profiler
import numpy as np

import xnorm
from benchmarks.cases import Case, select
from benchmarks.contenders import xnorm_call
from benchmarks.devices import Cuda

# Between them, forward and backward, these reach every kernel. Odd sizes leave ragged edges.
SMALL_FORWARD = (
    Case("rows", "layer_norm", "float32", (67, 24)),
    Case("rows", "layer_norm", "float16", (37, 769)),
    Case("rows", "rms_norm", "bfloat16", (9, 4096)),
    Case("rows", "l2_normalize", "float64", (2, 70001)),
    Case("rows", "layer_norm", "bfloat16", (9, 40008)),
    Case("rows", "rms_norm", "bfloat16", (2, 262144)),
    Case("rows", "rms_norm", "float32", (2, 300000)),
    Case("layouts", "layer_norm", "float32", (2, 96, 7, 9)),
    Case("layouts", "group_norm", "float32", (2, 64, 40, 40)),
    Case("layouts", "group_norm", "float32", (2, 96, 23, 23), channels_last=True),
    Case("layouts", "group_norm", "float32", (1, 64, 136, 136)),
    Case("layouts", "layer_norm", "float16", (1, 21000, 2, 61)),
    Case("fused", "group_norm", "bfloat16", (1, 64, 18, 18), channels_last=True, silu=True),
)
SMALL_CASES = (
    *SMALL_FORWARD,
    *(replace(case, backward=True) for case in SMALL_FORWARD),
    Case("fused", "add_rms_norm", "bfloat16", (3, 32768)),
)
GIVEN_CASES = (
    Case("fused", "layer_norm", "float16", (37, 769)),
    Case("fused", "group_norm", "float32", (2, 64, 17, 17)),
)
OPTION_CASES = (
    Case("fused", "add_rms_norm", "bfloat16", (3001, 96)),
    Case("fused", "add_rms_norm", "float32", (3, 40032)),
)


def small_calls(device):
    calls = [xnorm_call(case, device.inputs(case)) for case in SMALL_CASES]
    for case in GIVEN_CASES:
        forward = xnorm_call(case, device.inputs(case))
        mean, var, _ = forward(return_stats=True)[1]
        calls.append(partial(forward, mean=mean, var=var, return_stats=True))
        backward = getattr(xnorm, f"{case.function}_backward")
        calls.append(partial(backward, forward(), *forward.args, mean=mean, var=var))
    for case in OPTION_CASES:
        x, z, weight = device.inputs(case).values()
        where = device.put(np.arange(case.shape[1]) % 3 > 0)
        steps = {"pre": xnorm.post.gate(z), "post": xnorm.post.gate(x), "where": where}
        calls += [
            partial(xnorm.rms_norm_backward, z, x, weight, **steps, return_operand_grads=True),
            partial(xnorm.moments, x, axis=0, skip_nan=True),
            partial(xnorm.batch_norm, x, weight, where=where),
            *(partial(xnorm.rms_norm, x, dtype="int8", dynamic_scale=n) for n in (True, 32)),
        ]
    return calls


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tools.workload", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run only the benchmark's cases whose name holds any of these")
    add("--repeats", type=int, default=3, help="calls of each case (default: 3)")
    add("--small", action="store_true", help="instead, each kernel once on little data")
    options = parser.parse_args(arguments)
    if not (cases := select(Cuda.cases, options.words)):
        parser.error(f"no case matches {options.words}")
    device = Cuda()

    if options.small:
        # Inside the pool's large blocks, an access beyond an array would go unseen.
        cupy.cuda.set_allocator(None)
        for call in small_calls(device):
            call()
            device.settle()
        return
    calls = {case.name: xnorm_call(case, device.inputs(case)) for case in cases}
    for call in calls.values():
        call()  # compiles, and fills the memory pool
    device.settle()
    with cupyx.profiler.profile():
        for name, call in calls.items():
            with cupyx.profiler.time_range(name.replace("×", "x")):
                for _ in range(options.repeats):
                    call()
        device.settle()


if __name__ == "__main__":
    main()
