"""What the runner hands to a suite."""

from dataclasses import dataclass
from pathlib import Path

from . import report, timing
from .cases import matches
from .contenders import XNORM
from .devices import Device


@dataclass(frozen=True)
class Bench:
    """The command line's options, and the timing of a case under them."""

    device: Device
    seconds: float
    only: list[str] | None = None
    peers: list[str] | None = None
    small: bool = False
    onednn: Path | None = None
    xnorm: Path | None = None

    def wants(self, case):
        return self.only is None or matches(case, self.only)

    def takes(self, peer):
        return self.peers is None or matches(peer, self.peers)

    def times(self, runs):
        return timing.medians(runs, self.device, self.seconds)

    def compare(self, case, ours, peers, check=None):
        """Yield the case's row, if it is wanted. `check` is given a peer's result, then xnorm's."""
        if not self.wants(case):
            return
        peers = {name: run for name, run in peers.items() if self.takes(name)}
        if check:
            for run in peers.values():
                check(run(), ours())
        yield report.ratios(case, self.times({XNORM: ours} | peers))
