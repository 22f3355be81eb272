"""Cells, rows and Markdown tables."""

import platform
import sys
from importlib.metadata import version

PACKAGES = "xnorm numpy llvmlite torch onnxruntime jax cupy liger_kernel transformers"


def microseconds(seconds):
    return round(seconds * 1e6, 1 if seconds < 100e-6 else None)


def times(ratio):
    return "–" if ratio is None else f"{ratio:.2f}×"


def ratios(case, seconds):
    """A row of the first time, which is xnorm's, and each other time over it."""
    (_, ours), *others = seconds.items()
    row = {"Case": case, "xnorm, µs": microseconds(ours)}
    return row | {name: times(theirs / ours) for name, theirs in others}


def headed(heading, row):
    """The row, in a table of its own."""
    return {heading: row.pop("Case"), **row}


def table(rows):
    """Rows, each a dict from heading to cell, as Markdown that is aligned as plain text too."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "–")) for heading in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def markdown(items):
    """What a suite yielded: its tables, and then its notes."""
    tables, notes = {}, []
    for item in items:
        if isinstance(item, str):
            notes.append(item)
        else:
            tables.setdefault(next(iter(item)), []).append(item)
    return "\n\n".join([*map(table, tables.values()), *notes])


def setting(device):
    """The hardware, and the versions of what has been imported, in one line."""
    versions = [
        f"{name} {getattr(sys.modules[name], '__version__', None) or version(name)}"
        for name in PACKAGES.split()
        if name in sys.modules
    ]
    return f"{device.describe()}. Python {platform.python_version()}, {', '.join(versions)}."
