"""One case: every contender is checked, then all are timed together."""

import math
from dataclasses import dataclass

from . import agreement, timing
from .cases import Case
from .contenders import COPY, XNORM, XNORM_OUT, Contender, xnorm_contenders


@dataclass(frozen=True)
class Outcome:
    case: Case
    seconds: dict[str, float]
    reuse_buffers: list[str]
    wrong: dict[str, dict[str, float]]  # contender -> result -> relative error
    failures: dict[str, str]  # peer -> what it raised

    @property
    def xnorm_is_wrong(self):
        return XNORM in self.wrong or XNORM_OUT in self.wrong

    @property
    def floor(self):
        return self.seconds[COPY] * self.case.copies

    @property
    def peers(self):
        return [name for name in self.seconds if name not in (XNORM, XNORM_OUT, COPY)]

    def ratio_to(self, peer):
        """The peer's time over that of the xnorm call that treats buffers as the peer does."""
        return self.seconds[peer] / self.seconds[XNORM_OUT if peer in self.reuse_buffers else XNORM]

    def ratio(self, without=None):
        """The lowest ratio to any peer, even one whose result is wrong. None if there is none."""
        return min((self.ratio_to(peer) for peer in self.peers if peer != without), default=None)


def race(case, device, peers, seconds):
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
    for peer in peers:
        try:
            contenders += checked(peer.contenders(case, inputs))
        except Exception as error:  # a peer's fault is reported, and does not cost the whole run
            failures[peer.name] = repr(error)[:300]
    expected.clear()
    contenders += [Contender(COPY, run) for run in device.copies(inputs["x"])]

    best = {}
    runs = {contender: contender.run for contender in contenders}
    for contender, median in timing.medians(runs, device, seconds).items():
        best[contender.name] = min(median, best.get(contender.name, math.inf))
    reuse_buffers = {contender.name for contender in contenders if contender.reuses_buffers}
    return Outcome(case, best, sorted(reuse_buffers), wrong, failures)
