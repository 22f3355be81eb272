"""Check and time every function on every backend found here, and on a GPU every kernel."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence

from xnorm._check import cuda, families, functions
from xnorm._check.report import Report
from xnorm._check.worker import Failure, Worker


def check_functions(
    report: Report, backend: str, measure: Callable[[str], functions.Figures]
) -> None:
    def fault(function: str) -> str | None:
        error, seconds, bytes_moved = measure(function)
        right = error <= functions.TOLERANCE
        figures = f"{error:9.1e}{seconds * 1e3:9.3f}{bytes_moved / seconds / 1e9:8.1f}"
        print(f"{function:24}{backend:8}{figures}  {'ok' if right else 'WRONG'}", flush=True)
        return None if right else f"the error is {error:.1e}"

    report.run(f"{backend} functions", functions.by_name(), fault)


def check_generic(report: Report) -> None:
    if not importlib.util.find_spec("array_api_strict"):
        report.setting.append("generic: not checked, since array-api-strict is not installed")
        return
    report.setting.append("generic: array-api-strict")
    backend = functions.Backend(importlib.import_module("array_api_strict").asarray)
    check_functions(report, "generic", functools.partial(functions.measure, backend=backend))


def check_cuda(report: Report, worker: Worker) -> None:
    try:
        if absence := worker.run(cuda.absence):
            report.setting.append(f"cuda: absent. {absence}")
            return
        report.setting.append(f"cuda: {worker.run(cuda.description)}")
    except Failure as failure:
        report.setting.append(f"cuda: FAILED to start: {failure}")
        report.faults += 1
        return
    check_functions(report, "cuda", functools.partial(worker.run, cuda.measure))

    def fault(call: str) -> str | None:
        worker.start(cuda.evaluate, call)
        expected = families.evaluate(call)  # while NVRTC compiles
        return families.disagreement(worker.result(), expected)

    print()
    for family, calls in families.CALLS.items():
        print(f"Comparing CUDA with the host: {family}", flush=True)
        report.run(f"cuda {family}", calls, fault)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m xnorm", description=__doc__)
    limit = "seconds after which a CUDA call counts as hung (default: %(default)s)"
    parser.add_argument("--limit", type=float, default=60, help=limit)
    options = parser.parse_args(arguments)
    if not 0 < options.limit <= 86400:
        parser.error(f"--limit must be above 0 and at most a day, got {options.limit:g}")

    report, worker = Report(), Worker(options.limit)
    print(f"x is float32 {functions.SHAPE}.", end=" ")
    print("Errors are against float64, relative to the largest value.")
    print(f"{'function':24}{'backend':8}{'error':>9}{'ms':>9}{'GB/s':>8}")
    host = functools.partial(functions.measure, backend=functions.Backend())
    check_functions(report, "host", host)
    check_generic(report)
    try:
        check_cuda(report, worker)
    finally:
        worker.stop()
    print(f"\nSummary, to paste into a bug report:\n\n{report.summary()}", flush=True)
    return 1 if report.faults else 0


if __name__ == "__main__":
    sys.exit(main())
