"""Look for cliffs: GB/s over widths at a fixed size, and the time of ten times the data."""

import itertools
import math
from dataclasses import replace
from statistics import median

from .. import timing
from ..cases import DTYPES, GPU_BYTES, MIB, Case
from ..contenders import xnorm_call, xnorm_call_with_out

ON_GPU = True
JUDGED_FROM = 64
CLIFF = 0.6  # of the median


def sweep(case, widths, device, seconds):
    """GB/s by width, with `out=`. All widths are views of the same arrays, those of `case`."""
    count = math.prod(case.shape)
    flat = device.inputs(replace(case, shape=(1, count)))
    flat["out"] = device.empty_like(flat["x"])

    runs = {}
    for width in widths:
        rows = count // width
        views = {
            name: a[0, : rows * width].reshape(rows, width) if a.ndim > 1 else a[:width]
            for name, a in flat.items()
        }
        view_case, out = replace(case, shape=(rows, width)), views.pop("out")
        runs[view_case] = xnorm_call(view_case, views, out=out)
    times = timing.medians(runs, device, seconds, rounds=3)
    return {each.shape[1]: each.bandwidth(time) for each, time in times.items()}


def cliffs_row(name, bandwidths):
    typical = median(bandwidths.values())
    shares = {width: b / typical for width, b in bandwidths.items() if width >= JUDGED_FROM}
    slowest = min(shares, key=shares.get)
    cliffs = [f"{width} ({share:.0%})" for width, share in shares.items() if share < CLIFF]
    return {
        "Case": name,
        "Median GB/s": f"{typical:.1f}",
        f"Slowest from {JUDGED_FROM} up": f"{slowest} ({shares[slowest]:.0%})",
        f"Below {CLIFF:.0%}": ", ".join(cliffs) or "none",
    }


def scaling_row(case, bench):
    """The share of its GB/s that a case keeps on ten times the data."""
    rows, width = case.shape
    larger = {"10× the rows": (10 * rows, width), "10× the width": (rows, 10 * width)}
    row, device = {}, bench.device
    for heading, shape in larger.items():
        pair = (case, replace(case, shape=shape))
        runs = {each: xnorm_call_with_out(each, device.inputs(each), device) for each in pair}
        small, large = bench.times(runs).values()
        row[heading] = f"{10 * small / large:.0%}"
    return row


def run(bench):
    """LayerNorm forward, unless other cases are named."""
    nbytes = MIB if bench.small else 64 * MIB if bench.device.name == "host" else GPU_BYTES
    functions = ("layer_norm", "rms_norm", "l2_normalize") if bench.only else ("layer_norm",)
    directions = (False, True) if bench.only else (False,)
    powers = [2**exponent for exponent in range(3, 21) if 2**exponent < nbytes // 8]
    widths = [power + step for power in powers for step in (-1, 0, 1)]
    rows = {w: {"GB/s at w − 1 / w / w + 1": w} for w in powers}
    for function, backward, dtype in itertools.product(functions, directions, DTYPES):
        case = Case("widths", function, dtype, (1, 1024), backward).resized(nbytes)
        if bench.wants(case.name):
            bandwidths = sweep(case, widths, bench.device, 2.5 * bench.seconds)
            for w, row in rows.items():
                row[case.name] = " / ".join(f"{bandwidths[w + step]:.1f}" for step in (-1, 0, 1))
            yield cliffs_row(case.name, bandwidths) | scaling_row(case, bench)
    yield from (row for row in rows.values() if len(row) > 1)
