"""What tensors follow of the process around them, and what exported programs keep."""

import importlib
import sys

import pytest

import xnorm
from tests.support.processes import run

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.thorough

THREADS = """
    import torch, xnorm
    from xnorm._host import pool

    asked, workers = [], pool.workers
    pool.workers = lambda threads, *more: asked.append(threads) or workers(threads, *more)

    def threads_after(x):
        xnorm.layer_norm(x)
        return asked[-1]

    x = torch.ones(2048, 1024)
    for count in 1, 3:
        torch.set_num_threads(count)
        print(threads_after(x))
    print(threads_after(x.numpy()))
    xnorm.set_num_threads(6)
    print(threads_after(x))
"""


@pytest.mark.parametrize(("own", "expected"), [("", "1 3 4 6"), ("2", "2 2 2 6")])
def test_tensors_follow_pytorch_s_threads_unless_xnorm_s_were_set(own, expected):
    assert run(THREADS, XNORM_NUM_THREADS=own, OMP_NUM_THREADS="4").split() == expected.split()


@pytest.mark.skipif(sys.platform != "linux", reason="only there does xnorm find PyTorch's OpenMP")
def test_tensors_run_on_pytorch_s_own_threads():
    """They give the same bits, keep their floating-point mode, and are not awaited after a fork."""
    run(
        """
        import os, signal, torch, xnorm

        def in_child():
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(xnorm.layer_norm(x, eps=0).numpy().tobytes() != bits(1))
            assert os.waitpid(child, 0)[1] == 0

        def bits(threads):
            torch.set_num_threads(threads)
            return xnorm.layer_norm(x, eps=0).numpy().tobytes()

        torch.set_num_threads(3)
        x = torch.randn(4096, 512) * 1e-39
        in_child()  # before xnorm has loaded its own pool
        before, found = len(os.listdir("/proc/self/task")), {}
        for flush in (False, True, False):
            assert torch.set_flush_denormal(flush)
            for threads in (1, 3, 3):
                assert bits(threads) == found.setdefault(flush, bits(threads))
            torch.set_flush_denormal(False)
            assert (x * 1).numpy().tobytes() == x.numpy().tobytes()
        assert found[True] != found[False]
        assert len(os.listdir("/proc/self/task")) == before
        in_child()
        """,
        XNORM_NUM_THREADS="",
    )


def test_compiling_after_cupy_is_imported():
    pytest.importorskip("cupy")
    run("""
        import torch, xnorm.torch

        x = torch.randn(4, 8)
        for module in xnorm.torch.LayerNorm(8), xnorm.torch.RMSNorm(8):
            assert torch.compile(module, fullgraph=True, backend="eager")(x).equal(module(x))
            import cupy
    """)


@pytest.mark.parametrize("operator", ["call", "kernel"])
def test_a_program_of_stored_format_2_keeps_its_rules(operator):
    """Its operators have no flags. It rounds into any `out`, and may broadcast a weight."""
    x, weight = torch.tensor([[1.0, 8, 3], [3, 4, 5]]), torch.tensor([10.0, 20, 30])
    tensors = [x, weight, None, None, None, torch.empty(2, 3, dtype=torch.int8)]
    importlib.import_module("xnorm.torch")  # which defines the operators
    stored = getattr(torch.ops.xnorm, operator)
    (y,) = stored(tensors, "layer_norm", [0], None, None, False, "", [0.0, 0.0])
    assert y.tolist() == [[-10, 20, -30], [10, -20, 30]]


def test_a_compiled_call_is_refused_as_an_eager_one_is():
    x = torch.ones(2, 3, dtype=torch.int8)
    for call, words in [
        (lambda: xnorm.standardize(x, out=x), "out must hold floats"),
        (lambda: xnorm.layer_norm(x, x[0], axis=0), "to lie along axis 0"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            torch.compile(call, backend="eager")()
