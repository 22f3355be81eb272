"""xnorm in a living process: forks, threads, interrupts, exits and long runs."""

import gc
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import xnorm
from tests.support.bounds import assert_same_bits
from tests.support.processes import run
from tests.support.samples import GEOMETRIES, each, normal
from xnorm._core import plan
from xnorm._host import pool
from xnorm._host.kernel import build

pytestmark = pytest.mark.thorough

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import xnorm
from xnorm._core.process import preparing

xnorm.set_num_threads(4)
x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

def call(dtype=np.float32):
    assert abs(xnorm.layer_norm(x, dtype=dtype) - expected).max() < 0.01

def workers():
    return len(sys.modules["xnorm._host.pool"].workers(1))

def in_background(function):
    threading.Thread(target=function, daemon=True).start()

def call_forever():
    while True:
        xnorm.layer_norm(x)

def start_compiling():
    in_background(lambda: xnorm.layer_norm(x, post="gelu"))
    while preparing.acquire(blocking=False):
        preparing.release()
        time.sleep(0.001)

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(120)
        function()
        if sys.platform == "linux":
            assert len(os.listdir("/proc/self/task")) == 4, "the child has no workers of its own"
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def finishes(script):
    whole = PRELUDE + textwrap.dedent(script) + "\nprint('done')"
    assert run(whole, XNORM_CACHE_DIR="") == "done\n"


def test_fork_and_spawn_after_use():
    finishes("""
        import multiprocessing
        call()
        in_child(call)
        in_child(lambda: (call(np.float16), in_child(call)))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert (pool.apply(xnorm.layer_norm, [x]) == xnorm.layer_norm(x)).all()
    """)


def test_fork_while_another_thread_runs():
    finishes("""
        call()
        in_background(call_forever)
        for _ in range(20):
            time.sleep(0.001)
            in_child(call)
    """)


def test_fork_while_another_thread_compiles():
    finishes("""
        call()
        start_compiling()
        in_child(lambda: call(np.float16))
        call(np.float64)
    """)


def test_ctrl_c_while_a_fork_waits_leaves_a_working_child():
    finishes("""
        call()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        reported, held = [], threading.Event()
        sys.unraisablehook = lambda report: reported.append(report.exc_type)
        def compile_slowly():
            with preparing:
                held.set()
                for _ in range(2):
                    time.sleep(0.5)
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.5)
        in_background(compile_slowly)
        held.wait()
        in_child(lambda: (signal.alarm(30), call(np.float16)))
        assert reported == [KeyboardInterrupt]
        assert not preparing._is_owned()
    """)


def test_fork_while_another_thread_imports_for_the_first_call():
    finishes("""
        import sys
        midway = threading.Event()
        class SlowDisk:
            def find_spec(name, *_):
                if name == "llvmlite.binding" and not midway.is_set():
                    midway.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, SlowDisk)
        in_background(call)
        midway.wait()
        in_child(call)
    """)


@pytest.mark.parametrize(
    ("library", "array"),
    [
        ("numpy", "x"),
        ("array_api_strict", "array_api_strict.asarray(x)"),
        ("dask.array", "dask.array.from_array(x)"),
        pytest.param("torch", "torch.from_numpy(x)", marks=pytest.mark.thorough),
    ],
)
def test_a_fork_would_wait_for_every_import_that_a_call_makes(library, array):
    pytest.importorskip(library)
    finishes(f"""
        import sys, {library}
        from xnorm._core import process
        x, imports = {array}, {{}}
        class Watch:
            def find_spec(name, *_):
                imports[name] = bool(process._importers) or preparing._is_owned()
        sys.meta_path.insert(0, Watch)
        xnorm.layer_norm(x, [1] * 1024, post="gelu", return_stats=True)
        xnorm.layer_norm_backward(x, x, x[0, :], axis=0)
        xnorm.layer_norm([1, 2], dtype="bfloat16", post="silu")
        assert imports and all(imports.values()), [name for name in imports if not imports[name]]
    """)


def test_eight_threads_make_their_first_calls_together():
    finishes("""
        from concurrent.futures import ThreadPoolExecutor
        start = threading.Barrier(8)
        def first_call(dtype):
            start.wait()
            call(dtype)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(first_call, [np.float32, np.float64] * 4))
        assert workers() == 3
    """)


def test_32_threads_make_the_same_first_call_and_compile_it_once():
    finishes("""
        from concurrent.futures import ThreadPoolExecutor
        from unittest import mock
        from xnorm._host.llvm import compiler
        start = threading.Barrier(32)
        def first_call(_):
            start.wait()
            call()
        with mock.patch.object(compiler, "compiled", wraps=compiler.compiled) as compiled:
            with ThreadPoolExecutor(32) as threads:
                list(threads.map(first_call, range(32)))
        sources = [one.args[0] for one in compiled.call_args_list]
        assert len(sources) == len(set(sources)) >= 3
    """)


def test_workers_flush_subnormals_if_and_only_if_their_caller_does(set_threads, rng):
    torch = pytest.importorskip("torch")
    x = normal(rng, (4096, 512), std=1e-39)
    results = {}
    try:
        for flush in (False, True, False):
            assert torch.set_flush_denormal(flush)
            for threads in (1, *[4] * 10):
                set_threads(threads)
                y = xnorm.layer_norm(x, eps=0).tobytes()
                assert hash(y) == results.setdefault(flush, hash(y))
    finally:
        torch.set_flush_denormal(False)
    assert results[True] != results[False]


def test_threads_share_a_plan_and_no_scratch(set_threads, rng):
    set_threads(3)
    weight = normal(rng, 512)
    inputs = [normal(rng, (2, 600, 512)) for _ in range(8)]

    def gradients(dy_and_x):
        return xnorm.layer_norm_backward(*dy_and_x, weight, weight)

    expected = list(map(gradients, inputs))
    with ThreadPoolExecutor(8) as threads:
        for actual, alone in zip(threads.map(gradients, inputs * 10), expected * 10, strict=True):
            assert_same_bits(actual, alone)


def test_ctrl_c_during_calls():
    """The arrays are so large that they are unmapped when freed, where a late write would crash."""
    finishes("""
        call()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        large = np.tile(x, (10, 1))
        for delay in np.geomspace(1e-5, 0.03, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    xnorm.layer_norm(large)
            except KeyboardInterrupt:
                call()
        assert workers() == 3
    """)


def test_no_thread_can_be_started():
    finishes("""
        threading.stack_size(2**60)
        call()
        assert workers() == 0
    """)


@pytest.mark.parametrize("first", ["pass", "import xnorm"])
def test_workers_are_threads_under_gevent(first):
    pytest.importorskip("gevent")
    patch = f"{first}; import gevent.monkey; gevent.monkey.patch_all()"
    script = """
        signal.alarm(60)
        gevent.joinall([gevent.spawn(call) for _ in range(3)], raise_error=True)
        print(workers())
    """
    assert run(patch + PRELUDE + textwrap.dedent(script)) == "3\n"


def test_exit_while_a_daemon_thread_runs():
    finishes("call(); in_background(call_forever); time.sleep(0.05)")


def test_exit_waits_for_a_compilation_and_allows_another():
    """An exit destroys LLVM's globals. `Late` is dropped after the last handler has run."""
    finishes("""
        import atexit
        class Late:
            def __del__(self):
                assert preparing.acquire(blocking=False), "another thread is compiling"
                call(np.float16)
        call()
        atexit.register(id, Late())
        start_compiling()
    """)


def test_an_exit_handler_joins_a_thread_that_needs_a_new_kernel():
    """Handlers run in reverse, so this one runs after any of xnorm's."""
    script = """
        import atexit, threading
        exiting = threading.Event()
        atexit.register(lambda: (exiting.set(), thread.join()))
        import xnorm
        xnorm.layer_norm([1, 3])
        def last_call():
            exiting.wait()
            print(xnorm.rms_norm([2, -2], eps=0))
        thread = threading.Thread(target=last_call, daemon=True)
        thread.start()
    """
    assert run(script) == "[ 1. -1.]\n"


def test_dropping_the_exit_handlers_is_no_exit():
    """From Python 3.13, each child of multiprocessing does so."""
    finishes("""
        import atexit
        call()
        atexit._clear()
        thread = threading.Thread(target=call, args=[np.float16])
        thread.start()
        thread.join()
    """)


def test_a_call_keeps_no_array_alive(set_threads, rng):
    set_threads(4)
    x = normal(rng, (1024, 1024))
    arrays = [weakref.ref(x), weakref.ref(xnorm.layer_norm(x))]
    del x
    assert all(array() is None for array in arrays)


def test_nothing_grows_over_100_000_calls(set_threads, rng):
    set_threads(3)
    small, large = normal(rng, 20_000), normal(rng, (1000, 512))
    widths = iter(range(16, len(small)))

    def footprint_after(shapes, calls_each):
        for _, width in zip(range(shapes), widths, strict=False):
            x = small[:width]
            for call in range(calls_each):
                xnorm.rms_norm(x, eps=call / width)
            if width % 10 == 0:
                xnorm.rms_norm(large[width % 500 :])
        gc.collect()
        return sys.getallocatedblocks(), len(pool.workers(1))

    capacity = plan.find.cache_info().maxsize
    blocks, threads = footprint_after(capacity + 100, 1)
    later_blocks, later_threads = footprint_after(2500, 40)
    # A leak of one object for each shape would be 2,500.
    assert later_blocks - blocks < 1500
    assert later_threads == threads


@each(GEOMETRIES)
def test_new_shapes_and_numbers_compile_nothing(case, set_threads, rng):
    def forward_and_backward(shape, number):
        x = normal(rng, shape)
        options = case._replace(shape=shape).options(rng) | {"eps": number, "weight_offset": number}
        getattr(xnorm, case.function)(x, **options)
        getattr(xnorm, case.backward)(x, x, **options)

    forward_and_backward((*case.shape[:-2], 48, 48), 0.0)
    before = build.compiled.cache_info()
    for threads, (height, width) in enumerate([(18, 18), (33, 129), (300, 51), (90, 600)], 1):
        set_threads(threads)
        forward_and_backward((threads, *case.shape[1:-2], height, width), 1 / width)
    after = build.compiled.cache_info()
    assert after.misses == before.misses
    assert after.hits > before.hits


def test_daemon_threads_may_be_in_small_calls_at_exit():
    script = """
        import threading, time, numpy as np, xnorm
        x = np.ones((8, 768), np.float32)
        xnorm.layer_norm(x)
        def spin():
            while True:
                xnorm.layer_norm(x)
        for _ in range(4):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert run(script) == "done\n"
