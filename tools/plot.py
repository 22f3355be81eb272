"""Draw each standing case's ratio to its fastest peer, from runs of `python -m benchmarks --json`.

python -m tools.plot first.json second.json third.json > docs/performance.svg
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from html import escape
from pathlib import Path
from statistics import median

LABELS, DOUBLING, ROW = 420, 90, 20  # pixels for the cases' names, a factor of two, and a case
TICKS = (0.5, 1, 2, 4, 8, 16)
AHEAD, BEHIND = "#2a6fb0", "#c8442b"


def ratios(paths):
    found = defaultdict(list)
    for path in paths:
        for row in json.loads(path.read_text("utf-8"))["norms"]:
            if isinstance(row, dict) and "Case" in row:
                found[row["Case"]].append(float(row["Ratio"].removesuffix("×")))
    return found


def place(ratio):
    return round(LABELS + DOUBLING * math.log2(ratio / TICKS[0]))


def text(x, y, anchor, words):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def drawn(found):
    """A bar from 1× to the median, and a line from the lowest run to the highest."""
    bottom, parts = ROW * (len(found) + 1), []
    for tick in TICKS:
        parts.append(f'<path d="M{place(tick)} 10V{bottom}" stroke="#ccc"/>')
        parts.append(text(place(tick), bottom + 15, "middle", f"{tick}×"))
    for row, (case, runs) in enumerate(found.items(), 1):
        y, colour = ROW * row, AHEAD if median(runs) >= 1 else BEHIND
        bar = f"M{place(1)} {y}H{place(median(runs))}"
        parts.append(f'<path d="{bar}" stroke="{colour}" stroke-width="12"/>')
        parts.append(f'<path d="M{place(min(runs))} {y}H{place(max(runs))}" stroke="#000"/>')
        parts.append(text(LABELS - 20, y + 4, "end", case))
    middle = (place(TICKS[0]) + place(TICKS[-1])) // 2
    parts.append(text(middle, bottom + 35, "middle", "The fastest peer's time over xnorm's"))
    size = f'width="{place(TICKS[-1]) + 30}" height="{bottom + 45}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 12px sans-serif">'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tools.plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="saved runs of the suite `norms`")
    sys.stdout.buffer.write(drawn(ratios(parser.parse_args(argv).runs)).encode())


if __name__ == "__main__":
    main()
