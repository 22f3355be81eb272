"""Run everything that needs a GPU in under ten minutes, with no network, and write a report."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.devices import Cuda

ROOT = Path(__file__).parent.parent
NEVER_ON_DEVICE = "test_compile.py or test_faults.py or test_launch.py or test_emulator.py"
LOG_TAIL = 40  # lines


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]
    prints_markdown: bool = False


class Result(NamedTuple):
    failure: str | None
    seconds: float
    excerpt: str


def stages(folder):
    python = [sys.executable, "-u", "-m"]
    pytest = [*python, "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    # Under CI, a test that lacks PyTorch fails where it would skip.
    graphs = ["env", "CI=true", *pytest, "tests/cuda/test_tensors_and_graphs.py"]
    tests = [*pytest, "-m", "gpu or not thorough"]
    tests += ["-k", f"gpu or (cuda and not ({NEVER_ON_DEVICE}))", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", "auto", "--maxprocesses", "12"]
    # CuPy checks the calls of CUDA's API itself, and some of its probes fail by design.
    sanitize = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    workload = [*python, "tools.workload", "--small"]
    suites = {"launch": 10, "calls": 25, "models": 40, "kernels": 75, "training": 55}

    def benchmark(suite, seconds, *options):
        command = [*python, "benchmarks", suite, "--device=cuda", "--seconds=0.4", *options]
        return Stage(suite, seconds, command, True)

    return [
        Stage("xnorm", 60, [*python, "xnorm"]),
        Stage("graphs", 20, graphs),
        Stage("tests", 90, tests),
        Stage("memcheck", 35, [*sanitize, "memcheck", *workload]),
        Stage("racecheck", 30, [*sanitize, "racecheck", *workload]),
        Stage("plainer", 25, [*python, "tools.tuning", "--plainer"], True),
        *(benchmark(suite, seconds) for suite, seconds in suites.items()),
        benchmark("norms", 90, "--json", str(folder / "norms.json"), "--peers=compile"),
        Stage("tuning", 20, [*python, "tools.tuning", "--settings=column_pack"], True),
    ]


def run(stage, seconds, log_path):
    """Run a stage with its output in a log. The excerpt is its Markdown, or the log's end."""
    start = time.monotonic()
    with log_path.open("w+") as log, tempfile.TemporaryFile("w+") as markdown:
        failure = _execute(stage.command, seconds, markdown if stage.prints_markdown else log, log)
        markdown.seek(0)
        excerpt = markdown.read()
        log.write(excerpt)
    if failure or not excerpt:
        tail = log_path.read_text(errors="replace").removesuffix(excerpt).splitlines()[-LOG_TAIL:]
        excerpt += "\n".join(("```", *tail, "```"))
    return Result(failure, time.monotonic() - start, excerpt)


def _execute(command, seconds, stdout, stderr):
    """How the command failed, or None."""
    try:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=stdout, stderr=stderr, start_new_session=True
        )
    except FileNotFoundError:
        return f"{command[0]} is not on the PATH"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"stopped at its limit of {seconds:.0f} s"
    finally:
        # Its workers too, which would disturb the next stage's timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"exit status {status}" if status else None


def summary(results):
    def verdict(result):
        return f"FAILED: {result.failure}" if result.failure else "passed"

    return report.table(
        [{"Stage": n, "Result": verdict(r), "s": f"{r.seconds:.0f}"} for n, r in results.items()]
    )


def run_all(chosen, folder, setting):
    """Whether all stages passed. Each may also use the time that earlier ones left over."""
    folder.mkdir(parents=True, exist_ok=True)
    results = {}
    deadline = time.monotonic()
    for stage in chosen:
        deadline += stage.seconds
        print(f"{stage.name}...", flush=True)
        results[stage.name] = run(stage, deadline - time.monotonic(), folder / f"{stage.name}.log")
        sections = [f"## {name}\n\n{result.excerpt.strip()}" for name, result in results.items()]
        text = "\n\n".join(("# GPU check", setting, summary(results), *sections))
        (folder / "report.md").write_text(text + "\n")
    print(summary(results), f"The report is {folder / 'report.md'}", sep="\n\n")
    return not any(result.failure for result in results.values())


def main(arguments=None):
    names = [stage.name for stage in stages(Path())]
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the report and the logs go")
    add("--stages", nargs="+", choices=names, default=names, help="these share the whole time")
    options = parser.parse_args(arguments)
    # Without a GPU this exits, where the tests would pass on the emulator.
    setting = report.setting(Cuda())

    every = stages(options.folder.resolve())
    chosen = [stage for stage in every if stage.name in options.stages]
    stretch = sum(stage.seconds for stage in every) / sum(stage.seconds for stage in chosen)
    chosen = [stage._replace(seconds=stage.seconds * stretch) for stage in chosen]
    return 0 if run_all(chosen, options.folder, setting) else 1


if __name__ == "__main__":
    sys.exit(main())
