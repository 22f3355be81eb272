"""Halve, double or flip each CUDA launch setting in turn, and time the cases that it changes.

Copy the gains into xnorm/_cuda/settings.py, run the tests, and sweep again. With --plainer, the
kernels that are meant to be quicker are set against those that serve other GPUs and shapes.
"""

import argparse
import re
import sys
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from benchmarks import agreement, report, timing
from benchmarks.cases import GPU_BYTES, Case, select
from benchmarks.contenders import FLOOR, stored_results, xnorm_call_with_out
from benchmarks.devices import Cuda
from xnorm._core import plan
from xnorm._cuda import runtime, settings

CURRENT = "current"
IMAGES = Case("fused", "group_norm", "bfloat16", (2, 320, 64, 64), channels_last=True, silu=True)
LARGE = (
    *(Case("widths", "rms_norm", "bfloat16", (1, 2**n)) for n in (8, 10, 12, 15, 16, 18)),
    Case("widths", "layer_norm", "bfloat16", (1, 1024)),
    Case("widths", "layer_norm", "float32", (1, 8192)),
    Case("layouts", "layer_norm", "float32", (1, 96, 56, 56)),
    Case("layouts", "group_norm", "float32", (1, 320, 96, 96)),
    Case("layouts", "group_norm", "float32", (1, 320, 96, 96), channels_last=True),
    IMAGES,
)
CASES = [
    replace(case, backward=backward)
    for case in (*(large.resized(GPU_BYTES) for large in LARGE), IMAGES)
    for backward in (False, True)
]


def plainer(table):
    """Each copy of the settings that does without one refinement, by its name."""

    def alone(choice):
        return replace(choice, blocks=tuple(b for b in choice.blocks if b.cluster == 1))

    names = ("rows", "rows_backward", "rows_backward_16_bit")
    yield "no clusters", replace(table, **{n: tuple(map(alone, getattr(table, n))) for n in names})
    yield "merges in launches of their own", replace(table, block_summaries=0)
    tiny, _, _, wide, *long = table.rows_backward_16_bit
    free = replace(wide, blocks=table.rows_backward[1].blocks)
    yield "unbounded registers", replace(table, rows_backward_16_bit=(tiny, free, *long))


def neighbours(value, path=""):
    """Each copy of a setting, record or tuple that is one step away, with the step's name."""
    if isinstance(value, bool):
        yield f"{path}={not value}", not value
    elif isinstance(value, int):
        yield from ((f"{path}={new}", new) for new in (value // 2, value * 2) if new)
    elif isinstance(value, settings.Block):
        # Its lanes follow from the slice, and the packs.
        for name, teams in neighbours(value.teams, f"{path}.teams"):
            yield name, value._replace(teams=teams)
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            for name, new in neighbours(item, f"{path}[{index}]"):
                yield name, (*value[:index], new, *value[index + 1 :])
    else:
        for field, old in vars(value).items():
            for name, new in neighbours(old, f"{path}.{field}".lstrip(".")):
                changes = {field: new}
                if field == "packs" and isinstance(value, settings.Resident):
                    changes["registers"] = value.registers * new // old  # which cap the packs
                    name += f", registers={changes['registers']}"
                if can_launch(record := replace(value, **changes)):
                    yield name, record


def can_launch(record):
    if not isinstance(record, settings.Bounds):
        return True
    return record.max_threads <= 1024 and record.max_threads * record.min_blocks <= 2048


class Recording(NamedTuple):
    """A call's launches under one set of settings. They fill `returned` when they are replayed."""

    launches: list
    returned: object
    memory: list
    """What the call allocated, which the launches know only by address."""

    def replay(self):
        for launch in self.launches:
            runtime.launch(*launch)

    def identity(self):
        """All but the addresses, which come first in a kernel's parameter."""

        def table(kernel, parameter):
            addresses = int(re.search(r"#define ADDRESSES (\d+)", kernel.code)[1]) + 1
            return parameter[8 * addresses :]

        return tuple(
            (id(k), grid, block, table(k, args)) for k, grid, block, args, *_ in self.launches
        )


def record(call, table):
    launches, memory, alloc = [], [], runtime.alloc
    with (
        mock.patch.object(runtime, "alloc", lambda n: memory.append(alloc(n)) or memory[-1]),
        mock.patch.object(settings, "SETTINGS", table),
        mock.patch.object(runtime, "launch", lambda *launch: launches.append(launch)),
    ):
        plan.forget_all()
        try:
            return Recording(launches, call(), memory)
        finally:
            plan.forget_all()


def sweep(case, tables, device, seconds):
    """GB/s of the floor and of each table, if any changes the launches; and why some failed."""
    inputs = device.inputs(case)
    call = xnorm_call_with_out(case, inputs, device)
    distinct, runs, rejected = {}, {}, {}
    for name, table in ({CURRENT: settings.SETTINGS} | tables).items():
        try:
            recording = record(call, table)
        except Exception as error:  # the compiler or the driver refuses its shared memory
            rejected[name] = repr(error)[:100]
            continue
        distinct.setdefault(recording.identity(), (name, recording))
    if len(distinct) == 1 and not rejected:
        return {}, {}
    expected = agreement.reference(case, inputs, device)
    device.compile({launch[0] for _, each in distinct.values() for launch in each.launches})

    for name, recording in distinct.values():
        results = stored_results(case, recording.returned)
        for result in results:
            device.poison(result)
        try:
            recording.replay()
        except Exception as error:  # the compiler or the driver refuses this table
            rejected[name] = repr(error)[:100]
            continue
        if errors := agreement.wrong_results(case, results, expected, device):
            rejected[name] = f"wrong {', '.join(errors)}"
        else:
            runs[name] = recording.replay
    if CURRENT in rejected:
        raise SystemExit(f"The current settings fail on {case.name}: {rejected[CURRENT]}")
    (runs[FLOOR],) = device.copies(inputs["x"])
    times = timing.medians(runs, device, seconds, rounds=2)
    times[FLOOR] *= case.copies
    return {name: case.bandwidth(time) for name, time in times.items()}, rejected


def tuning_row(case, bandwidths):
    copy, current = bandwidths[FLOOR], bandwidths[CURRENT]
    changes = sorted(bandwidths.keys() - {FLOOR, CURRENT}, key=bandwidths.get, reverse=True)
    best = [f"{name} ({bandwidths[name] / current - 1:+.1%})" for name in changes[:3]]
    return {
        "Case": case.name,
        "GB/s": f"{current:.0f}",
        "Of a copy": f"{current / copy:.0%}",
        "Tried": len(changes),
        "Best changes": "; ".join(best),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tools.tuning", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="sweep only the cases whose name holds any of these")
    add("--settings", default="", metavar="TEXT", help="try only changes whose name holds this")
    add("--plainer", action="store_true", help="try the plainer kernels instead")
    add("--seconds", type=float, default=0.5, help="timing budget of each case (default: 0.5)")
    options = parser.parse_args(arguments)
    cases = select(CASES, options.words)
    changes = (plainer if options.plainer else neighbours)(settings.SETTINGS)
    tables = {name: table for name, table in changes if options.settings in name}
    if not cases or not tables:
        parser.error(f"no case matches {options.words}, or no setting {options.settings!r}")
    device = Cuda()

    rows = []
    for case in cases:
        bandwidths, rejected = sweep(case, tables, device, options.seconds)
        if rejected and options.plainer:  # other GPUs rely on those kernels
            raise SystemExit(f"{case.name} fails with {rejected}")
        if bandwidths:
            rows.append(tuning_row(case, bandwidths))
        rounded = {name: round(bandwidth) for name, bandwidth in bandwidths.items()}
        print(f"{case.name}\n  GB/s: {rounded}\n  rejected: {rejected}", file=sys.stderr)
    print(report.setting(device), report.table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
