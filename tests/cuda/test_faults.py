"""Faults planted in the real kernels do not get past the emulator and the accuracy checks."""

import pytest

pytest.importorskip("cupy")

from tests.support import backends
from tests.support.cuda_tools import emulated  # noqa: F401
from tests.support.emulator import EmulatorError
from tests.support.samples import Case, normal
from xnorm._cuda import source

pytestmark = pytest.mark.usefixtures("emulated")

# Several warps to a row, and the last pack of a lane beyond the row's end.
ROWS = Case("layer_norm", (5, 3000))
COLUMNS = Case("layer_norm", (2, 96, 24), {"axis": 1})
SPLIT = Case("group_norm", (1, 600, 24), {"num_groups": 12, "channel_axis": -1})
CLUSTER = Case("layer_norm", (2, 33000))
# Only its backward pass is a cluster, which steps through the rows.
CLUSTER_STEPS = Case("rms_norm", (3, 8200))

# (case, file, its text, the faulty text, the error, its message)
FAULTS = {
    "barrier_between_warps": (
        ROWS, "reduce.cuh", "__syncthreads();  // all warps have written", "",
        EmulatorError, "race|barrier",  # warps that read different sums may part ways
    ),
    "barrier_between_sums": (
        COLUMNS, "reduce.cuh", "__syncthreads();  // all have read", "//", EmulatorError, "race"
    ),
    "barrier_in_merge": (SPLIT, "slices.cuh", "__syncthreads();", "", EmulatorError, "race"),
    "cluster_not_started": (
        CLUSTER, "reduce.cuh", "    if (last_buffer() == NEITHER)",
        "if (threadIdx.x == 0) __cluster_map_shared_rank(buffers, 0);"
        " if (last_buffer() == NEITHER)",
        EmulatorError, "may not have started",
    ),
    "cluster_not_written": (
        CLUSTER, "reduce.cuh",
        "__cluster_barrier_arrive();  // this block has written\n    __cluster_barrier_wait();", "",
        EmulatorError, "race|barrier|exit",
    ),
    "cluster_overwrites_the_last_sum": (
        CLUSTER, "reduce.cuh", "buffers[last_buffer()]", "buffers[EVEN]",
        EmulatorError, "race|barrier|exit",
    ),
    "cluster_overwrites_the_last_step": (
        CLUSTER_STEPS, "reduce.cuh", "buffers[last_buffer()]", "buffers[EVEN]",
        EmulatorError, "race|barrier|exit",
    ),
    "cluster_exits_early": (
        CLUSTER, "reduce.cuh", ", of_block[m][n][rank]);",
        ", *static_cast<T*>(__cluster_map_shared_rank(&of_block[m][n][rank], rank)));",
        EmulatorError, "exit",
    ),
    "cluster_rank_left_out": (
        CLUSTER, "reduce.cuh", "int rank = 1; rank < CLUSTER", "int rank = 2; rank < CLUSTER",
        AssertionError, "y",
    ),
    "vote_of_one_block": (
        CLUSTER, "reduce.cuh", "teams() == 1) return condition;",
        "teams() == 1) return condition && block_rank() == 0;", EmulatorError, "barrier|exit",
    ),
    "vote_of_one_warp": (
        COLUMNS, "reduce.cuh", "within_warps ?", "threadIdx.y < 4 ?", EmulatorError, "barrier"
    ),
    "shuffle_width": (ROWS, "reduce.cuh", "distance, WARP)", "distance, 16)", AssertionError, "y"),
    "store_out_of_bounds": (
        ROWS, "pack.cuh", "to = address(t, element_of(place, e));",
        "to = address(t, element_of(place, e + PACK));",
        EmulatorError, "out-of-bounds",
    ),
    "load_out_of_bounds": (
        ROWS, "pack.cuh", "if (exists(t, place, e)) {", "{", EmulatorError, "out-of-bounds"
    ),
}  # fmt: skip


def check(case, rng):
    case.check(backends.get("cuda"), rng, normal(rng, case.shape, mean=5))


@pytest.mark.parametrize(
    "case",
    [ROWS, COLUMNS, SPLIT, CLUSTER, CLUSTER_STEPS],
    ids=["rows", "columns", "split", "cluster", "cluster_steps"],
)
def test_the_cases_pass_as_they_are(case, rng):
    check(case, rng)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_planted_fault(fault, rng, monkeypatch):
    case, file, right, wrong, error, message = fault
    read = source.read
    assert right in read(file)
    monkeypatch.setattr(
        source,
        "read",
        lambda name: read(name).replace(right, wrong) if name == file else read(name),
    )
    with pytest.raises(error, match=message):
        check(case, rng)
