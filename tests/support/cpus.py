"""CPUs to compile for, and a plugin that runs any tests with this CPU's features forced down:

python -m pytest -p tests.support.cpus --cpu sse2
"""

from contextlib import contextmanager
from unittest import mock

import llvmlite.binding as llvm
import pytest

from xnorm._core import plan
from xnorm._host.llvm import compiler
from xnorm._host.llvm.compiler import Target

NATIVE = compiler.host()
X86 = NATIVE.triple if NATIVE.is_x86 else "x86_64-unknown-linux-gnu"
AVX2 = "+sse2,+sse4.1,+avx,+avx2,+fma,+f16c"

TARGETS = {
    "sse2": Target(X86, "x86-64", "+sse2"),
    "avx2": Target(X86, "x86-64", AVX2),
    "avx512": Target(X86, "x86-64", f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
RUNNABLE = [name for name in ("sse2", "avx2") if NATIVE.has(name)] if NATIVE.is_x86 else ["native"]


@contextmanager
def forced(name):
    plan.forget_all()
    try:
        with mock.patch.object(compiler, "host", lambda: TARGETS.get(name, NATIVE)):
            yield
    finally:
        plan.forget_all()


def assembly(source, target):
    """The machine code of LLVM text, for any CPU."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with compiler._machine(target) as machine, compiler._optimized(source, target, machine) as ir:
        return str(machine.emit_assembly(ir))


def pytest_addoption(parser):
    parser.addoption("--cpu", choices=RUNNABLE, required=True, help="the host kernels' features")


@pytest.fixture(scope="session", autouse=True)
def _forced_for_the_run(pytestconfig):
    with forced(pytestconfig.option.cpu):
        yield
