"""Count the machine code of the standing GPU cases and the fused kernels. These are no timings.

It needs CuPy, and no GPU. Each case is compiled for each GPU, which takes a few minutes for all.

A thread is taken to issue each instruction of a kernel once, up to the last exit. That includes the
rare branches, and the threads that a slice leaves idle. Of a kernel that loops over x, the loop is
counted, once for each turn. What only saved statistics that cannot be restored would run is left
out, and so are the small kernels that merge.
"""

import argparse
import math
import re
from typing import NamedTuple
from unittest import mock

from benchmarks import cases, report
from benchmarks.functions import FUNCTIONS
from tests.support import nvrtc
from tools import source
from xnorm._cuda.launches import Kernel


class Gpu(NamedTuple):
    architecture: int
    issues: int
    """About so many instructions for each byte that it moves at a copy's speed."""


GPUS = {"A100": Gpu(80, 11), "H200": Gpu(90, 8), "B200": Gpu(100, 5)}

_X, _WEIGHT = "bfloat16[8192, 4096]", "bfloat16[4096]"
_ADD = f"add_rms_norm({_X}, {_X}, {_WEIGHT}"
FUSED = {
    "RMSNorm": f"rms_norm({_X}, {_WEIGHT})",
    "RMSNorm backward": (
        f"rms_norm_backward({_X}, {_X}, {_WEIGHT}, stats=Stats(None, *[float32[8192, 1]] * 2))"
    ),
    "Dropout + add + LayerNorm": (
        f"add_layer_norm({_X}, {_X}, {_WEIGHT}, {_WEIGHT}, pre=post.dropout(0.1, 5))"
    ),
    "add + RMSNorm to NVFP4": (
        f"{_ADD}, post=post.divide(float32[1]), dtype='float4_e2m1fn', out=uint8[8192, 2048],"
        " scale_out=float8_e4m3fn[8192 * 256], dynamic_scale=16, scale_layout='128x4')"
    ),
    "add + RMSNorm to float8, static scale": (
        f"{_ADD}, post=post.divide(float32[1]), out=float8_e4m3fn[8192, 4096])"
    ),
    "add + RMSNorm to float8, a scale for each row": (
        f"{_ADD}, out=float8_e4m3fn[8192, 4096], dynamic_scale=True)"
    ),
    "QK-norm + RoPE": (
        "rms_norm(q := bfloat16[8192, 48, 128][:, :32], bfloat16[128], out=q,"
        " post=post.rotate(bfloat16[8192, 1, 64], bfloat16[8192, 1, 64]))"
    ),
    "BatchNorm 64×2048×7×7": "batch_norm(bfloat16[64, 2048, 7, 7], float32[2048], float32[2048])",
    "GroupNorm + SiLU, channels last": (
        "group_norm(bfloat16[16, 128, 128, 128], 32, bfloat16[128], bfloat16[128],"
        " channel_axis=-1, post='silu')"
    ),
}
"""Calls as `tools.source` reads them. All are in bfloat16, and rows are 4096 wide."""


def _of_function(function, backward):
    shape = [(4 << 20) // math.prod(function.sample), *function.sample]
    x = f"float32{shape}"
    others = [x if one is None else f"float32[{one}]" for one in function.others]
    dy = f"({x}, {x})" if function.name == "sandwich" else x
    arguments = ", ".join([dy] * backward + [x, *others])
    return f"fused[{function.name!r}]{'.backward' * backward}({arguments})"


GRAPHS = {
    f"fuse: {function.name}{' backward' * backward}": _of_function(function, backward)
    for function in FUNCTIONS
    for backward in (False, True)
}
"""The benchmarks' fused functions, on 16 MiB of float32."""


def written(case):
    """A case of the benchmarks, as such a call."""
    x, parameter = f"{case.dtype}{list(case.stored_shape)}", f"{case.dtype}[{case.shape[1]}]"
    arguments = [x] * (1 + case.backward + case.adds) + [str(cases.GROUPS)] * case.grouped
    arguments += [parameter] * len(case.parameters)
    arguments += ["axis=1"] * (len(case.shape) > 2 and not case.grouped)
    arguments += ["channel_axis=-1"] * case.channels_last + ["post='silu'"] * case.silu
    if case.backward and case.parameters:
        saved = f"float32[{case.shape[0]}, {cases.GROUPS if case.grouped else 1}]"
        arguments.append(f"stats=Stats({saved if case.centred else None}, {saved}, {saved})")
    return f"{case.function}{'_backward' * case.backward}({', '.join(arguments)})"


class Counts(NamedTuple):
    """A call's costs. Its instructions and bytes are for each element of x, over all passes."""

    registers: int
    spill_bytes: int
    instructions: float
    bytes: float


def counts(call, architecture, among=""):
    """Count a call's instructions, or only those that match the pattern `among`."""
    with mock.patch.object(Kernel, "launch", autospec=True, side_effect=Kernel.launch) as planned:
        launches = source.launched(call, architecture)
    sizes = [math.prod(each.args[0].walk.extent(each.args[1])) for each in planned.call_args_list]
    passes = []
    for (raw, _, _), each in zip(launches, planned.call_args_list, strict=True):
        kernel, size, grid, _ = each.args
        only_measures_again = _restores(kernel) and "_measure_" in kernel.name
        if kernel.file.startswith("merge") or only_measures_again:
            continue
        compiled = nvrtc.compile_kernels(raw.code, architecture)[raw.name]
        code, turns = _issued(kernel, grid, listing(compiled.sass))
        threads = grid.tiles * grid.pieces * grid.cluster * grid.lanes * grid.teams
        issued = sum(bool(re.search(among, line)) for line in code) * turns * threads
        moved = [
            array.itemsize / (2 if array.c_type == "Float4Pair" else 1)
            for name, array in kernel.arrays.items()
            if all(array.strides) and name not in ("index", "scale_out")
        ]
        share = math.prod(kernel.walk.extent(size)) / max(sizes)
        costs = issued / max(sizes), sum(moved) * share
        passes.append(Counts(compiled.registers, compiled.spill_bytes, *costs))
    registers, spill_bytes, *sums = zip(*passes, strict=True)
    return Counts(max(registers), max(spill_bytes), *map(math.fsum, sums))


def _restores(kernel):
    return any(one.restored for one in kernel.job.recipe.rounds)


def listing(sass):
    """A kernel's instructions, up to its last exit."""
    code = re.findall(r"\*/\s+([^;/]*);", sass)
    return code[: max(i for i, line in enumerate(code) if "EXIT" in line) + 1]


def _issued(kernel, grid, code):
    """The instructions that count, and how many times a thread issues them."""
    jumps = [
        (i, int(target[1], 16) // 16)
        for i, line in enumerate(code)
        if (target := re.search(r"\bBRA\b.* 0x(\w+)", line))
    ]
    loops = [range(to, i + 1) for i, to in jumps if to <= i]
    if kernel.file.startswith("resident"):
        own, turns = range(len(code)), 1
    else:
        # Of those that load packs, the last to end is the one over x, unless it only repeats one.
        packs = kernel.bounds.packs
        loading = [one for one in loops if sum("LDG" in code[i] for i in one) >= packs]
        own = max(loading, key=lambda one: (one.start, -one.stop))
        turns = grid.steps / (packs if kernel.file.startswith("split") else 1)
    rare = ()
    if _restores(kernel) and not kernel.file.startswith("split"):
        rounds = max((one for one in loops if one.start > own.start), key=len)
        skips = (range(i + 1, to) for i, to in jumps if i < rounds.start and rounds.stop <= to)
        rare = min(skips, key=len)
    return [code[i] for i in own if i not in rare], turns


def row(name, call, gpu):
    found = counts(call, GPUS[gpu].architecture)
    for_each_byte = found.instructions / found.bytes
    return {
        "Case": name,
        "GPU": gpu,
        "Registers": found.registers,
        "Spilled bytes": found.spill_bytes,
        "Instructions for each element": f"{found.instructions:.1f}",
        "For each byte": f"{for_each_byte:.1f}",
        "Bound by": "instructions" if for_each_byte > GPUS[gpu].issues else "memory",
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m tools.instructions",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help="only the cases whose name holds any of these")
    parser.add_argument("--gpu", nargs="+", choices=GPUS, default=list(GPUS), help="default: all")
    options = parser.parse_args(arguments)
    calls = {case.name: written(case) for case in cases.gpu_cases()} | FUSED | GRAPHS
    names = [name for name in calls if not options.words or cases.matches(name, options.words)]
    if not names:
        parser.error(f"no case matches {options.words}")
    print(report.table([row(name, calls[name], gpu) for name in names for gpu in options.gpu]))
    rates = ", ".join(f"{gpu.issues} on {name}" for name, gpu in GPUS.items())
    print(
        "\nThese are counts of machine code, and no timings. Instructions are taken to bound a case"
        f" that has\nmore for each byte than the GPU can issue at a copy's speed: about {rates}."
    )


if __name__ == "__main__":
    main()
