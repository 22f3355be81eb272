"""Look for cliffs: GB/s over widths at a fixed size, and the time of ten times the data."""

import argparse
import math
from dataclasses import replace
from statistics import median

from . import report, timing
from .cases import DTYPES, GPU_BYTES, MIB, Case
from .contenders import xnorm_call, xnorm_call_with_out
from .devices import DEVICES

JUDGED_FROM = 64
CLIFF = 0.6  # of the median


def sweep(case, widths, device, seconds):
    """GB/s by width, with `out=`. All widths are views of the same arrays, those of `case`."""
    count = math.prod(case.shape)
    flat = device.inputs(replace(case, shape=(1, count)))
    for name in ("out", "residual_out") if case.adds else ("out",):
        flat[name] = device.empty_like(flat["x"])

    runs = {}
    for width in widths:
        rows = count // width
        views = {
            name: a[0, : rows * width].reshape(rows, width) if a.ndim > 1 else a[:width]
            for name, a in flat.items()
        }
        outputs = {name: views.pop(name) for name in flat if name.endswith("out")}
        view_case = replace(case, shape=(rows, width))
        runs[view_case] = xnorm_call(view_case, views, **outputs)
        runs[view_case]()
    times = timing.medians(runs, device, seconds, rounds=3)
    return {each.shape[1]: each.bandwidth(time) for each, time in times.items()}


def cliffs_row(dtype, bandwidths):
    typical = median(bandwidths.values())
    shares = {width: b / typical for width, b in bandwidths.items() if width >= JUDGED_FROM}
    slowest = min(shares, key=shares.get)
    cliffs = [f"{width} ({share:.0%})" for width, share in shares.items() if share < CLIFF]
    return {
        "Dtype": dtype,
        "Median GB/s": f"{typical:.1f}",
        f"Slowest from {JUDGED_FROM} up": f"{slowest} ({shares[slowest]:.0%})",
        f"Below {CLIFF:.0%}": ", ".join(cliffs) or "none",
    }


def scaling_row(case, device, seconds):
    rows, width = case.shape
    larger = {"10× the rows": (10 * rows, width), "10× the width": (rows, 10 * width)}
    row = {"Case": case.name}
    for heading, shape in larger.items():
        pair = (case, replace(case, shape=shape))
        runs = {each: xnorm_call_with_out(each, device.inputs(each), device) for each in pair}
        small, large = timing.medians(runs, device, seconds).values()
        row[heading] = report.times(large / small)
    return row


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths", description=__doc__)
    add = parser.add_argument
    functions = ("layer_norm", "rms_norm", "l2_normalize")
    add("--function", choices=functions, default="layer_norm")
    add("--backward", action="store_true")
    add("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--device", choices=DEVICES, default="host")
    add("--mib", type=int, help="the size of x (default: 64 on the host, 256 on a GPU)")
    add("--seconds", type=float, default=10, help="timing budget of each dtype (default: 10)")
    options = parser.parse_args(arguments)
    device = DEVICES[options.device]()
    nbytes = MIB * options.mib if options.mib else 64 * MIB if device.name == "host" else GPU_BYTES

    cases = [
        Case("widths", options.function, dtype, (1, 1024), options.backward).resized(nbytes)
        for dtype in options.dtypes
    ]
    fewest = min(math.prod(case.shape) for case in cases)
    powers = [2**exponent for exponent in range(3, 21) if 2**exponent < fewest]
    widths = [power + step for power in powers for step in (-1, 0, 1)]
    swept = {case.dtype: sweep(case, widths, device, options.seconds) for case in cases}

    def cell(bandwidths, power):
        return " / ".join(f"{bandwidths[power + step]:.1f}" for step in (-1, 0, 1))

    print(report.setting(device), end="\n\n")
    print(f"GB/s with `out=` for {nbytes // MIB} MiB, at widths w − 1 / w / w + 1.\n")
    rows = [{"w": w} | {dtype: cell(b, w) for dtype, b in swept.items()} for w in powers]
    print(report.table(rows), end="\n\n")
    print(report.table([cliffs_row(*item) for item in swept.items()]), end="\n\n")
    print(report.table([scaling_row(case, device, options.seconds / 5) for case in cases]))


if __name__ == "__main__":
    main()
