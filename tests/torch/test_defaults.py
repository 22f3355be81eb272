"""What tensors follow of the process around them, and what exported programs keep."""

import importlib

import pytest

import xnorm
from tests.support.processes import run

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.thorough

THREADS = """
    import torch, xnorm
    from xnorm._host import pool

    def threads_after(x):
        xnorm.layer_norm(x)
        return 1 + len(pool.workers(1))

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
