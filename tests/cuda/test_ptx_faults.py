"""Faults planted in the real kernels' PTX or source do not get past the interpreter."""

import re

import pytest

pytest.importorskip("cupy")

from tests.support import backends, nvrtc, ptx
from tests.support.bounds import assert_same_bits
from tests.support.emulator import EmulatorError
from tests.support.samples import Case, normal
from xnorm._cuda import source

pytestmark = pytest.mark.thorough

# Several warps to a row, and the last pack of a lane beyond the row's end.
ROWS = Case("layer_norm", (5, 3000))
CLUSTER = Case("layer_norm", (2, 33000))


def judged(case):
    return lambda rng: case.check(backends.get("cuda"), rng, normal(rng, case.shape, mean=5))


def quotients(rng):
    a, b = normal(rng, (2, 256))
    assert_same_bits(backends.get("cuda").call("elementwise", a, steps=[("divide", b)]), a / b)


rows, cluster = judged(ROWS), judged(CLUSTER)

# (the check, a pattern of the PTX, what replaces it wherever it is found, the error's message)
FAULTS = {
    "wrong_shuffle": (rows, r"shfl\.sync\.bfly", "shfl.sync.idx", None),
    "shuffle_of_half_a_warp": (
        rows, r"(shfl.*), \S+;", r"\1, 65535;", "a thread is not in its own mask"
    ),
    "barrier_after_writing": (rows, r"bar\.sync\s+0;((?s:.*?)bar\.sync)", r"\1", "race.* wrote"),
    "barrier_after_reading": (rows, r"(bar\.sync(?s:.*?))bar\.sync\s+0;", r"\1", "race.* read"),
    "barrier_of_some_threads": (
        rows, r"bar\.sync\s+0;",
        "{ .reg .pred p; setp.eq.u32 p, %tid.x, 9; @p ret; } bar.sync 0;", "never reaches",
    ),
    "cluster_barrier_publishes_nothing": (
        cluster, r"barrier\.cluster\.arrive;", "barrier.cluster.arrive.relaxed;", "race"
    ),
    "cluster_waits_in_vain": (cluster, r"barrier\.cluster\.arrive;", "", "never reaches"),
    "rank_beyond_the_cluster": (cluster, r"(mapa.*), \S+;", r"\1, 8;", "out-of-bounds rank"),
    "load_past_the_end": (rows, r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+16]", "out-of-bounds"),
    "store_before_the_start": (rows, r"(st\.global.*\[%rd\d+)\]", r"\1+-16]", "out-of-bounds"),
    "shared_past_the_end": (rows, r"(\.shared .*)\[\d+\];", r"\1[4];", "out-of-bounds"),
    "misaligned_load": (rows, r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+4]", "misaligned"),
    "approximate_division": (quotients, r"div\.rn(\.ftz)?\.f32", "div.approx.ftz.f32", None),
    "unknown_instruction": (rows, r"\bret;", "ret; cbrt.f32 %r1, %r1;", "unknown instruction"),
    "unknown_modifier": (rows, r"fma\.rn\.ftz", "fma.rn.ftz.relu", "unknown instruction fma"),
    "uninitialised_register": (rows, r"sqrt\.rn.*;", "", r"uninitialised, or comes of"),
    "uninitialised_shared_memory": (rows, r"st\.shared.*;", "", "uninitialised shared memory"),
}  # fmt: skip


@pytest.fixture(params=[90, 100], ids="sm_{}".format)
def interpreted(request):
    """NVRTC has another compiler from sm_100 on, whose PTX reads differently."""
    with ptx.interpreting(request.param):
        yield


@pytest.mark.parametrize("check", [rows, cluster, quotients], ids=["rows", "cluster", "quotients"])
def test_the_checks_pass_as_they_are(interpreted, check, rng):
    check(rng)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_ptx(interpreted, fault, rng, monkeypatch):
    """Where there is no message, the result is wrong."""
    check, pattern, replacement, message = fault
    compile, planted = nvrtc.ptx, []

    def spoiled(*arguments):
        text, count = re.subn(pattern, replacement, compile(*arguments))
        planted.append(count)
        return text

    monkeypatch.setattr(nvrtc, "ptx", spoiled)
    with pytest.raises(EmulatorError if message else AssertionError, match=message):
        check(rng)
    assert any(planted)


def test_a_fault_that_only_the_real_compiler_sees(interpreted, rng, monkeypatch):
    read, fault = source.read, "\n#ifdef __CUDA_ARCH__\n#define __syncthreads()\n#endif\n"
    monkeypatch.setattr(source, "read", lambda name: fault * (name == "reduce.cuh") + read(name))
    with pytest.raises(EmulatorError, match="race"):
        rows(rng)
