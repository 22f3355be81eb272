"""The lines that are printed as checks end, and the summary of them all."""

import platform
from collections.abc import Callable, Collection
from importlib.metadata import version

import xnorm
from xnorm import _libraries
from xnorm._check.worker import Failure, Hang
from xnorm._core import process


def _host() -> str:
    if not _libraries.has_kernels("numpy"):
        return "the generic path, since this platform has no kernels"
    cpu = process.imported("xnorm._host.llvm.compiler").host().cpu
    threads = xnorm.get_num_threads()
    return f"tuned kernels for {cpu}, {threads} threads, llvmlite {version('llvmlite')}"


class Report:
    def __init__(self) -> None:
        python = f"Python {platform.python_version()}, NumPy {version('numpy')}"
        self.setting = [f"xnorm {xnorm.__version__}, {python}, {platform.platform()}"]
        self.setting.append(f"host: {_host()}")
        self.tallies: list[str] = []
        self.faults = 0

    def run(self, title: str, cases: Collection[str], fault: Callable[[str], str | None]) -> None:
        """Try each case of a family. A hang ends it, since the others might each take as long."""
        right, faults = 0, []
        for case in cases:
            try:
                if wrong := fault(case):
                    faults.append(f"WRONG {case}: {wrong}")
                else:
                    right += 1
            except Hang as hang:
                faults.append(f"HUNG {case}: {hang}. The rest of this family was not run.")
                break
            except Failure as failure:
                faults.append(f"CRASHED {case}: {failure}")
        self.faults += len(faults)
        self.tallies.append(f"{title:26}{right:2} of {len(cases):2} right")
        self.tallies += [f"    {line}" for line in faults]

    def summary(self) -> str:
        verdict = f"Faults: {self.faults}." if self.faults else "All results are right."
        return "\n".join((*self.setting, "", *self.tallies, "", verdict))
