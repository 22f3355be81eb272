"""Run a command under Nsight Systems, and print the time that each of xnorm's functions took."""

import argparse
import csv
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import xnorm
from benchmarks import report


class Source(NamedTuple):
    """What nsys traces, the report to read, and that report's headings."""

    trace: str
    report: str
    calls: str
    total: str
    median: str


SOURCES = {
    "host": Source("nvtx", "nvtx_sum", "Instances", "Total Time (ns)", "Med (ns)"),
    # Launches are asynchronous, so a range counts for as long as its kernels ran.
    "cuda": Source(
        "cuda,nvtx", "nvtx_gpu_proj_sum", "Range Instances", "Total Proj Time (ns)", "Proj Med (ns)"
    ),
}


def record(command, source, path):
    # Sampling needs rights that containers lack, and adds nothing to the ranges.
    options = [f"--trace={source.trace}", "--sample=none", "--cpuctxsw=none"]
    subprocess.run(
        ["nsys", "profile", *options, f"--output={path}", "--force-overwrite=true", *command],
        stdout=sys.stderr,
        check=True,
    )


def by_function(source, path):
    """The table's rows, with the longest total first."""
    options = ["--quiet", "--force-export=true", "--format=csv", f"--report={source.report}"]
    lines = subprocess.check_output(["nsys", "stats", *options, path], text=True).splitlines()
    # A range is written as domain:name, and xnorm's have no domain.
    ranges = {row["Range"].removeprefix(":"): row for row in csv.DictReader(lines)}
    totals = {n: float(row[source.total]) for n, row in ranges.items() if n in xnorm.__all__}
    return [
        {
            "Function": name,
            "Calls": ranges[name][source.calls],
            "Total, ms": f"{totals[name] / 1e6:.2f}",
            "Median, µs": report.microseconds(float(ranges[name][source.median]) / 1e9),
            "Share": f"{totals[name] / sum(totals.values()):.0%}",
        }
        for name in sorted(totals, key=totals.get, reverse=True)
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tools.profile", description=__doc__)
    add = parser.add_argument
    add("--device", choices=SOURCES, default="host", help="whose time counts (default: host)")
    add("--output", type=Path, default="xnorm.nsys-rep", help="the timeline (default: %(default)s)")
    add("command", nargs=argparse.REMAINDER, help="default: python -m tools.workload")
    options = parser.parse_args(arguments)
    if not shutil.which("nsys"):
        parser.error("nsys is not on the PATH: docs/profiling.md says where to get it")
    if options.output.suffix != ".nsys-rep":
        parser.error(f"--output must end in .nsys-rep, got {options.output}")

    source = SOURCES[options.device]
    workload = [sys.executable, "-m", "tools.workload", f"--device={options.device}"]
    try:
        record(options.command or workload, source, options.output)
        rows = by_function(source, options.output)
    except subprocess.CalledProcessError as error:
        sys.exit(f"nsys {error.cmd[1]} ended with status {error.returncode}")
    if not rows:
        sys.exit(f"The command ran none of xnorm's {options.device} kernels.")
    print(report.table(rows))


if __name__ == "__main__":
    main()
