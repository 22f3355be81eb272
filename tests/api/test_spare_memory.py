"""The memory of a large result serves a later one, and the results are ordinary all the same."""

import ctypes
import gc
import io
import mmap
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import xnorm
from tests.support import processes
from xnorm._libraries import has_kernels, spare

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not has_kernels("numpy"), reason="only Linux keeps memory"
)

MIB = 2**20


@pytest.fixture(autouse=True)
def nothing_kept(monkeypatch):
    monkeypatch.setattr(spare, "KEPT_FROM", spare.SMALLEST)
    before = xnorm.get_spare_memory()
    xnorm.set_spare_memory(0)
    xnorm.set_spare_memory(256 * MIB)
    gc.disable()  # Another test's garbage may hold a block.
    yield
    gc.enable()
    xnorm.set_spare_memory(before)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def xp(request):
    return pytest.importorskip(request.param)


def result(xp, mib=4, value=1.0):
    """Every element is `value`, exactly."""
    x = xp.broadcast_to(xp.zeros(1024, dtype=xp.float32), (256 * mib, 1024))
    return xnorm.layer_norm(x, None, xp.full((1024,), value, dtype=xp.float32))


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def kept():
    return int(spare.ledger[spare.TOTAL]) // MIB


def test_a_loop_touches_no_fresh_pages(xp):
    import resource

    def faults():
        result(xp, 64)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(4):
            result(xp, 64)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    reusing = faults()
    xnorm.set_spare_memory(0)
    assert reusing < 4 * 32 <= faults()


def test_what_is_not_kept_is_unmapped(xp):
    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    xnorm.set_spare_memory(32 * MIB)
    result(xp, 32)
    before = mapped()
    for _ in range(8):
        [result(xp, 32), result(xp, 32)]
    assert abs(mapped() - before) < 8 * MIB
    xnorm.set_spare_memory(0)
    assert before - mapped() > 30 * MIB


def test_zeros_from_the_hook_are_zeros():
    """A finalizer may run, and allocate, while the hook is set."""
    from xnorm._libraries import numpy_blocks

    first = address(result(np))
    zeros = numpy_blocks.in_block(lambda: np.zeros(MIB, np.float32), 4 * MIB)
    assert address(zeros) == first
    assert not zeros.any()


def test_gradients_are_kept_too(xp):
    x = xp.ones((1024, 1024), dtype=xp.float32)
    if xp is np:
        xnorm.layer_norm_backward(x, x)
        assert kept() == 4
    else:
        xnorm.layer_norm(x.requires_grad_()).backward(x.detach())
        assert kept() == 4
        x.grad = None
        assert kept() == 8


def test_only_a_block_of_about_the_size_is_taken(xp):
    first = address(result(xp, 10))
    others = [result(xp, 4), result(xp, 11)]
    assert first not in map(address, others)
    assert address(result(xp, 8)) == first


VIEWS = {
    "slice": lambda y: y[5:, ::2],
    "numpy": np.asarray,
    "memoryview": lambda y: memoryview(np.asarray(y)),
    "dlpack": np.from_dlpack,
    "detached": lambda y: y.data if isinstance(y, np.ndarray) else y.detach(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_keeps_the_memory_to_itself(xp, name):
    view = VIEWS[name](result(xp, value=1.0))
    assert kept() == 0
    assert (result(xp, value=2.0) == 2).all()
    assert (np.asarray(view) == 1).all()
    del view
    assert kept() == 8


def test_the_oldest_go_beyond_the_limit(xp):
    xnorm.set_spare_memory(9 * MIB)
    results = [result(xp) for _ in range(4)]
    newest = [address(y) for y in results[:1:-1]]
    while results:
        del results[0]
    assert kept() == 8
    result(xp, 10)
    assert [address(y) for y in [result(xp), result(xp)]] == newest
    xnorm.set_spare_memory(4 * MIB)
    assert kept() == 4
    y = result(xp)
    xnorm.set_spare_memory(0)
    del y
    assert kept() == 0


def test_more_blocks_than_the_ledger_has_entries():
    from xnorm._libraries import numpy_blocks

    xnorm.set_spare_memory(2**40)
    untouched = [
        numpy_blocks.in_block(lambda: np.empty(4 * MIB, np.uint8), 4 * MIB)
        for _ in range(spare.MOST_BLOCKS + 5)
    ]
    del untouched
    assert spare.ledger[spare.COUNT] == spare.MOST_BLOCKS - 1


def test_the_system_may_take_kept_memory_back(xp):
    def offered():
        rollup = Path("/proc/self/smaps_rollup").read_text()
        return int(rollup.split("LazyFree:")[1].split()[0]) * 1024

    y = result(xp, 32)
    start, before = address(y), offered()
    del y
    assert offered() - before > 30 * MIB
    block = ctypes.c_void_p(start), ctypes.c_size_t(32 * MIB)
    assert ctypes.CDLL(None).madvise(*block, mmap.MADV_DONTNEED) == 0  # as the system would
    y = result(xp, 32, 3.0)
    assert address(y) == start
    assert (y == 3).all()
    assert offered() - before < MIB


def test_an_array_is_ordinary():
    y = result(np)
    assert type(y) is np.ndarray
    assert (y.flags.owndata, y.flags.writeable, y.base) == (True, True, None)
    assert (pickle.loads(pickle.dumps(y)) == 1).all()
    assert np._core.multiarray.get_handler_name(y + y) == "default_allocator"
    fortran = xnorm.layer_norm(np.asfortranarray(y))
    assert (fortran.flags.owndata, fortran.flags.f_contiguous) == (True, True)
    del fortran
    assert kept() == 4


@pytest.mark.parametrize("rows", [0, 1, 1025, 4096])
def test_an_array_can_be_resized(rows):
    y = result(np)
    y.resize((rows, 1024), refcheck=False)
    assert (y[:1024] == 1).all()
    assert (y[1024:] == 0).all()
    del y
    assert (result(np, 16, 2.0) == 2).all()


def test_tracemalloc_sees_an_array_come_and_go():
    result(np)
    tracemalloc.start()
    try:
        y = result(np)
        assert tracemalloc.get_traced_memory()[0] // MIB == 4
        del y
        assert tracemalloc.get_traced_memory()[0] // MIB == 0
    finally:
        tracemalloc.stop()


def test_a_users_allocator_stays_in_charge(monkeypatch):
    monkeypatch.setattr(np._core.multiarray, "get_handler_name", lambda: "pinned")
    result(np)
    assert kept() == 0


def test_too_large_a_result_is_a_memory_error(xp):
    xnorm.set_spare_memory(2**70)
    with pytest.raises((MemoryError, RuntimeError), match="allocate"):
        result(xp, 2**38)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_tensor_is_ordinary(torch):
    y = result(torch, 5)
    assert (y._base, y._version, y.is_inference()) == (None, 0, False)
    assert y.untyped_storage().nbytes() == y.nbytes
    torch.save(y, saved := io.BytesIO())
    assert (torch.load(io.BytesIO(saved.getvalue())) == 1).all()
    assert (torch._lazy_clone(y).add_(1) == 2).all()
    assert (y == 1).all()
    with torch.inference_mode():
        assert result(torch).is_inference()


@pytest.mark.parametrize(
    "move", [lambda y: y.resize_(2048, 1024)[:1024], lambda y: y.share_memory_()]
)
def test_a_tensor_can_move_out_of_its_block(torch, move):
    y = move(result(torch))
    assert kept() == 4
    assert (result(torch, value=2.0) == 2).all()
    assert (y == 1).all()
    y = result(torch)
    y.untyped_storage().resize_(0)
    assert kept() == 4


def test_a_tensor_that_autograd_saved_keeps_its_memory(torch):
    factor = torch.ones(1024, requires_grad=True)
    loss = (result(torch, value=3.0) * factor).sum()
    result(torch, value=5.0)
    loss.backward()
    assert (factor.grad == 3 * 1024).all()


@pytest.mark.thorough
def test_pytorchs_profiler_sees_the_memory(torch):
    result(torch)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = result(torch)
    events = profile.profiler.kineto_results.events()
    assert y.nbytes in [event.nbytes() for event in events]
    with torch.profiler.profile():
        y = result(torch)
    assert kept() == 0


def test_threads_never_share_a_block(xp):
    def work(value):
        for turn in range(30):
            pair = result(xp, 4, value), result(xp, 4 + turn % 3, -value)
            assert (np.asarray(pair[0]) == value).all()
            assert (np.asarray(pair[1]) == -value).all()
            xnorm.set_spare_memory((8 + turn % 4 * 8) * MIB)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, 2.0, 3.0, 4.0]))
    sizes = spare.ledger[spare.BLOCKS + 1 :: 2][: spare.ledger[spare.COUNT]]
    assert sizes.sum() == spare.ledger[spare.TOTAL] <= 16 * MIB


def test_no_one_waits_for_a_busy_ledger(xp):
    first = address(result(xp))
    spare.ledger[spare.BUSY] = 1
    try:
        assert address(result(xp)) != first
    finally:
        spare.ledger[spare.BUSY] = 0
    assert kept() == 4


@pytest.mark.thorough
def test_fork_signals_and_exit(xp):
    script = f"""
        import atexit, gc, os, signal, sys
        import numpy as np, {xp.__name__} as xp, xnorm
        from xnorm._libraries import spare
        spare.KEPT_FROM = spare.SMALLEST

        x = xp.asarray(np.zeros((1024, 1024), np.float32))
        def result(value):
            return xnorm.layer_norm(x, None, xp.asarray(np.full(1024, value, np.float32)))
        def check(value):
            y = result(value)
            assert (np.asarray(y) == value).all()
            return y

        held = check(1)
        check(2)
        for busy in (0, 1):
            spare.ledger[spare.BUSY] = busy
            if (child := os.fork()) == 0:
                np.asarray(held)[...] = 9
                del held
                check(3), check(4)
                os._exit(int(spare.ledger[spare.COUNT]))
            spare.ledger[spare.BUSY] = 0
            assert (kept := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 2, (busy, kept)
        assert (np.asarray(held) == 1).all()

        handled = []
        def interrupt(*_):
            cycle = [check(5)]
            cycle.append(cycle)
            handled.append(gc.collect(0))
            signal.setitimer(signal.ITIMER_REAL, 3e-4 * (len(handled) < 50))
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        while len(handled) < 50:
            check(6)

        sys.outlives_xnorm = check(7)
        atexit.register(lambda: print(float(check(8)[0, 0])))
    """
    assert processes.run(script) == "8.0\n"


def test_the_setting(monkeypatch):
    for text, nbytes in {"": 2**30, " 0 ": 0, "1000": 1000}.items():
        monkeypatch.setattr(spare, "_is_set", False)
        monkeypatch.setenv("XNORM_SPARE_MEMORY", text)
        assert xnorm.get_spare_memory() == nbytes
    monkeypatch.setattr(spare, "_is_set", False)
    monkeypatch.setenv("XNORM_SPARE_MEMORY", "1G")
    with pytest.raises(ValueError, match="XNORM_SPARE_MEMORY must be a whole number of bytes"):
        result(np)
    with pytest.raises(ValueError, match="nbytes must be 0 or more, got -1"):
        xnorm.set_spare_memory(-1)
    for wrong in (1e9, True, None):
        with pytest.raises(TypeError, match="nbytes must be an int"):
            xnorm.set_spare_memory(wrong)


@pytest.mark.parametrize(("mib", "expected"), [(30, 0), (32, 32)])
def test_by_default_a_smaller_result_is_left_to_the_c_library(mib, expected, monkeypatch):
    monkeypatch.undo()
    xnorm.rms_norm(np.ones((mib * 256, 1024), np.float32))
    assert spare.ledger[spare.TOTAL] == expected * MIB
