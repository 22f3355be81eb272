"""A repeated call is one key, one look-up, the allocations and the launches.

Time is for the benchmarks. Here the Python functions that a call enters are counted.
"""

import contextlib
import sys

import numpy as np
import pytest

import xnorm
from tests.support import stand_ins
from xnorm._core import plan

SHAPE = (8, 768)


def entered(call):
    """The Python functions that a call enters, apart from comprehensions, which 3.12 inlines."""
    names = []

    def note(frame, event, _):
        name = frame.f_code.co_qualname
        if event == "call" and "xnorm" in frame.f_globals["__name__"] and "comp>" not in name:
            names.append(name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.fixture(params=["numpy", "cupy", "torch", "torch_cuda"])
def ones(request):
    """Makes arrays of each library, for each backend. On CUDA nothing runs."""
    name, _, device = request.param.partition("_")
    library = pytest.importorskip(name)
    with contextlib.ExitStack() as stack:
        if name == "cupy" or device:
            pytest.importorskip("cupy")
            stack.enter_context(stand_ins.driver_stubbed_out())
        if device:
            stack.enter_context(stand_ins.cpu_tensors_as_cuda())
        make = library.empty if name == "cupy" else library.ones
        yield lambda *shape: make(shape, dtype=library.float32)


def assert_cheap(call, budget):
    call()
    call()
    names = entered(call)
    assert "Plan.run" in names
    assert len(names) <= budget, names


def test_forward(ones):
    x, weight = ones(*SHAPE), ones(768)
    assert_cheap(lambda: xnorm.layer_norm(x, weight, weight), 10)


def test_forward_with_out(ones):
    x, weight, out = ones(*SHAPE), ones(768), ones(*SHAPE)
    assert_cheap(lambda: xnorm.layer_norm(x, weight, out=out), 12)
    assert_cheap(lambda: xnorm.layer_norm(x, weight, out=x), 12)


def test_forward_with_steps_and_statistics(ones):
    x, steps = ones(*SHAPE), ["silu", xnorm.post.multiply(ones(768))]
    assert_cheap(lambda: xnorm.rms_norm(x, post=steps, return_stats=True), 18)


def test_backward(ones):
    x, weight = ones(*SHAPE), ones(768)
    _, stats = xnorm.layer_norm(x, return_stats=True)
    assert_cheap(lambda: xnorm.layer_norm_backward(x, x, weight, weight, stats=stats), 16)


@pytest.mark.parametrize("ones", ["torch", "torch_cuda"], indirect=True)
def test_a_module_in_inference_and_under_autograd(ones):
    import torch

    x, norm = ones(*SHAPE).requires_grad_(), xnorm.torch.LayerNorm(768)
    with torch.no_grad():
        assert_cheap(lambda: norm(x), 13)
    assert_cheap(lambda: norm(x), 15)
    y, dy = norm(x), ones(*SHAPE)
    assert_cheap(lambda: y.backward(dy, retain_graph=True), 13)


def test_a_new_batch_plans_little(ones):
    def step(*batch):
        x = ones(*batch, 768)
        _, stats = xnorm.layer_norm(x, weight, weight, return_stats=True)
        xnorm.layer_norm_backward(x, x, weight, weight, stats=stats)

    weight = ones(768)
    for batch in [(2, 3), (40, 50), (9, 7)]:
        step(*batch)
    for batch in [(1, 11), (33, 61)]:
        names = entered(lambda: step(*batch))  # noqa: B023
        assert names.count("Plan.__init__") == 2
        assert "Blueprint.__init__" not in names


def test_4000_shapes_in_turn_all_keep_their_plans():
    x = np.ones((4000, 16), np.float32)
    for _ in range(2):
        misses = plan.find.cache_info().misses
        for rows in range(1, 4001):
            xnorm.rms_norm(x[:rows])
    assert plan.find.cache_info().misses == misses
