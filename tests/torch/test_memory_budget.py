"""Dropout where torch.compile recomputes parts of the forward pass, to save memory."""

import pytest

import xnorm

torch = pytest.importorskip("torch")

from torch._functorch import config  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.thorough

SIZE = 64


def dropping(x):
    return xnorm.elementwise(x, xnorm.post.dropout(0.5))


def between_products(x):
    return dropping(dropping(x @ torch.eye(SIZE))) @ torch.eye(SIZE)


FUNCTIONS = {
    "alone": (dropping, 0.5),
    "twice": (between_products, 0.25),
    "checkpointed": (lambda x: checkpoint(between_products, x, use_reentrant=False), 0.25),
}


def assert_one_mask_for_each_call(function, kept, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled, masks = torch.compile(function, fullgraph=True, backend=backend), []
    for _ in range(2):
        x = torch.ones(SIZE, SIZE, requires_grad=True)
        masks.append(compiled(x))
        assert torch.equal(*torch.autograd.grad(masks[-1].sum(), x), masks[-1])
        assert (masks[-1] != 0).double().mean() == pytest.approx(kept, abs=0.04)
    assert not torch.equal(*masks)


@pytest.mark.parametrize(("function", "kept"), FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("budget", [0.9, 0])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_backward_pass_has_the_same_mask(backend, budget, function, kept):
    with config.patch(activation_memory_budget=budget):
        assert_one_mask_for_each_call(function, kept, backend)


def test_a_budget_for_a_region():
    if not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this PyTorch has one budget for all code")

    def function(x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return dropping(x)

    assert_one_mask_for_each_call(function, 0.5, "aot_eager")


def test_without_gradients():
    torch.compiler.reset()
    with config.patch(activation_memory_budget=0.5), torch.no_grad():
        y = torch.compile(dropping, fullgraph=True, backend="aot_eager")(torch.ones(100))
    assert y.unique().tolist() == [0, 2]


def test_vmap_draws_as_its_randomness_says():
    with config.patch(activation_memory_budget=0.5):
        mapped = torch.vmap(dropping, randomness="different")
        y = torch.compile(mapped, backend="aot_eager")(torch.ones(2, 100, requires_grad=True))
    assert not torch.equal(*y)
