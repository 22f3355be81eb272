"""Markdown tables, and the main benchmark's report."""

import platform
from importlib.metadata import version
from statistics import geometric_mean

import xnorm

from .cases import MIB
from .contenders import COPY, XNORM, XNORM_OUT

OPTIONAL_PEER = "oneDNN"
BEYOND_CACHE = 32 * MIB


def table(rows):
    """Rows, each a dict from heading to cell, as Markdown that is aligned as plain text too."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "–")) for heading in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def microseconds(seconds):
    return f"{seconds * 1e6:.{1 if seconds < 100e-6 else 0}f}"


def times(ratio):
    return "–" if ratio is None else f"{ratio:.2f}×"


def setting(device, peers=()):
    """The hardware and the versions, in one line."""
    versions = [f"xnorm {xnorm.__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("numpy", "llvmlite")]
    versions += [f"{peer.name} {peer.version}" for peer in peers]
    return f"{device.describe()}. {', '.join(versions)}."


def summary_row(outcome):
    ours = outcome.seconds[XNORM_OUT]
    row = {
        "Set": outcome.case.set,
        "Case": outcome.case.name,
        "xnorm, µs": microseconds(outcome.seconds[XNORM]),
        "`out=`, µs": microseconds(ours),
    }
    if outcome.peers:
        fastest = min(outcome.peers, key=outcome.seconds.get)
        closest = min(outcome.peers, key=outcome.ratio_to)
        row["Fastest peer, µs"] = f"{_cell(outcome, fastest)} {fastest}"
        row["Ratio"] = times(outcome.ratio()) + f" ({closest})" * (closest != fastest)
    row["GB/s"] = f"{outcome.case.bandwidth(ours):.1f}"
    row["Floor's GB/s"] = f"{outcome.case.bandwidth(outcome.floor):.1f}"
    row["× floor"] = f"{ours / outcome.floor:.2f}"
    return row


def _cell(outcome, name):
    return microseconds(outcome.seconds[name]) + "†" * (name in outcome.wrong)


def _detail_row(outcome):
    names = [XNORM, XNORM_OUT, COPY, *outcome.peers]
    return {"Case, µs": outcome.case.name} | {name: _cell(outcome, name) for name in names}


def _means_row(name, outcomes):
    def mean(values):
        values = [value for value in values if value is not None]
        return times(geometric_mean(values) if values else None)

    row = {"Geometric mean": name, "Cases": len(outcomes)}
    row["Ratio"] = mean(outcome.ratio() for outcome in outcomes)
    if any(OPTIONAL_PEER in outcome.peers for outcome in outcomes):
        row[f"Without {OPTIONAL_PEER}"] = mean(o.ratio(OPTIONAL_PEER) for o in outcomes)
    large = [outcome for outcome in outcomes if outcome.case.nbytes >= BEYOND_CACHE]
    row[f"× floor, from {BEYOND_CACHE // MIB} MiB"] = mean(
        outcome.seconds[XNORM_OUT] / outcome.floor for outcome in large
    )
    return row


def markdown(outcomes, setting):
    sets = {}
    for outcome in outcomes:
        sets.setdefault(outcome.case.set, []).append(outcome)
    disagreements = [
        f"† {name}, {outcome.case.name}: {result} differs from float64 by {error:.1e} of its"
        " largest value."
        for outcome in outcomes
        for name, errors in outcome.wrong.items()
        for result, error in errors.items()
    ]
    failures = [
        f"{peer} failed on {outcome.case.name}: `{error}`"
        for outcome in outcomes
        for peer, error in outcome.failures.items()
    ]
    sections = [
        setting,
        table([_detail_row(outcome) for outcome in outcomes]),
        table([summary_row(outcome) for outcome in outcomes]),
        "A ratio is the lowest of the peers' times over xnorm's: over `out=` for a peer that reuses"
        " buffers, and over the allocating call for the rest. GB/s and × floor are for `out=`.",
        table([_means_row(*item) for item in (sets | {"all": outcomes}).items()]),
        *(disagreements or ["Every result agrees with float64."]),
        *failures,
    ]
    return "\n\n".join(sections)
