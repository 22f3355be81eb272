"""The standing cases, beside the peers and a memory copy. All are checked against float64."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from .. import agreement, peers, report, timing
from ..cases import MIB, SHORT_ROWS, Case
from ..contenders import FLOOR, XNORM, XNORM_OUT, Contender, xnorm_contenders

ON_GPU = True
OPTIONAL_PEER = peers.OneDnn.name
BEYOND_CACHE = 32 * MIB


@dataclass(frozen=True)
class Outcome:
    case: Case
    seconds: dict[str, float]
    reuse_buffers: set[str]
    wrong: dict[str, dict[str, float]]  # contender -> result -> relative error
    failures: dict[str, str]  # peer -> what it raised

    @property
    def peers(self):
        return [name for name in self.seconds if name not in (XNORM, XNORM_OUT, FLOOR)]

    def ratio_to(self, name):
        """Its time over that of the xnorm call that treats buffers as it does."""
        return self.seconds[name] / self.seconds[XNORM_OUT if name in self.reuse_buffers else XNORM]

    def ratio(self, without=None):
        """The lowest ratio to any peer, even one whose result is wrong. None if there is none."""
        return min((self.ratio_to(peer) for peer in self.peers if peer != without), default=None)


def race(case, device, rivals, seconds):
    """Every contender is checked, and then all are timed together."""
    inputs = device.inputs(case)
    expected = agreement.reference(case, inputs, device)
    wrong, failures = {}, {}

    def checked(contenders):
        for contender in contenders:
            results = contender.results(contender.run())
            if errors := agreement.wrong_results(case, results, expected, device):
                wrong[contender.name] = errors
        return contenders

    contenders = checked(xnorm_contenders(case, inputs, device))
    for peer in rivals:
        try:
            contenders += checked(peer.contenders(case, inputs))
        except Exception as error:  # a peer's fault is reported, and does not cost the whole run
            failures[peer.name] = repr(error)[:300]
    expected.clear()
    contenders += [Contender(FLOOR, run, reuses_buffers=True) for run in device.copies(inputs["x"])]

    best = {}
    runs = {contender: contender.run for contender in contenders}
    for contender, median in timing.medians(runs, device, seconds).items():
        best[contender.name] = min(median, best.get(contender.name, math.inf))
    best[FLOOR] *= case.copies
    reuse_buffers = {contender.name for contender in contenders if contender.reuses_buffers}
    return Outcome(case, best, reuse_buffers, wrong, failures)


def items(outcome):
    """The case's row, and a note for each peer that is wrong or fails."""
    case, seconds = outcome.case, outcome.seconds
    row = {
        "Case": case.name,
        "xnorm, µs": report.microseconds(seconds[XNORM]),
        "`out=`, µs": report.microseconds(seconds[XNORM_OUT]),
        "GB/s": round(case.bandwidth(seconds[XNORM_OUT]), 1),
        "Ratio": report.times(outcome.ratio()),
    }
    for name in (FLOOR, *outcome.peers):
        row[name] = report.times(outcome.ratio_to(name)) + "†" * (name in outcome.wrong)
    yield row
    for name, errors in outcome.wrong.items():
        for result, error in errors.items():
            yield f"† {name}, {case.name}: {result} differs by {error:.1e} of its largest value."
    for peer, error in outcome.failures.items():
        yield f"{peer} failed on {case.name}: `{error}`"


def means_row(name, outcomes):
    def mean(ratios):
        ratios = [ratio for ratio in ratios if ratio is not None]
        return report.times(geometric_mean(ratios) if ratios else None)

    row = {"Geometric mean": name, "Cases": len(outcomes)}
    row["Ratio"] = mean(outcome.ratio() for outcome in outcomes)
    if any(OPTIONAL_PEER in outcome.peers for outcome in outcomes):
        row[f"Without {OPTIONAL_PEER}"] = mean(o.ratio(OPTIONAL_PEER) for o in outcomes)
    large = [outcome for outcome in outcomes if outcome.case.nbytes >= BEYOND_CACHE]
    row[f"{FLOOR}, from {BEYOND_CACHE // MIB} MiB"] = mean(o.ratio_to(FLOOR) for o in large)
    return row


def run(bench):
    cases = (*bench.device.cases, SHORT_ROWS) if bench.only else bench.device.cases
    if not (cases := [case for case in cases if bench.wants(case.name)]):
        return
    rivals, outcomes = peers.load(bench), []
    for case in cases:
        sized = case.resized(1) if bench.small else case
        outcomes.append(race(sized, bench.device, rivals, bench.seconds))
        yield from items(outcomes[-1])
    for name in dict.fromkeys(case.set for case in cases):
        yield means_row(name, [outcome for outcome in outcomes if outcome.case.set == name])
    yield means_row("all", outcomes)
    yield from (f"{peer.name} {peer.version}." for peer in rivals if peer.name == OPTIONAL_PEER)
    if wrong := [o.case.name for o in outcomes if o.wrong.keys() & {XNORM, XNORM_OUT}]:
        raise SystemExit(f"xnorm is wrong on: {'; '.join(wrong)}")
