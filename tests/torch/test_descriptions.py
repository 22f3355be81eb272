"""The description by which a call finds its plan never serves tensors that it does not fit."""

import contextlib
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import xnorm  # noqa: E402
from tests.support.processes import run  # noqa: E402
from xnorm.torch._tensors.library import describe  # noqa: E402


class Subclass(torch.Tensor):
    pass


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


CHANGES = {
    "dtype": lambda t: t.view(torch.int32),
    "strides": lambda t: t.T,
    "shape": lambda t: t[:2],
    "rank": lambda t: t[None],
    "alignment": lambda t: torch.ones(17)[1:].view(4, 4),
    "device": lambda t: t.to("meta"),
    "negated": torch._neg_view,
    "subclass": lambda t: t.as_subclass(Subclass),
    "requires_grad": lambda t: t.requires_grad_(),
    "in_place": lambda t: t.t_(),
    "new_data": lambda t: setattr(t, "data", t.double()) or t,
    "freed": freed,
    "zeros_with_no_memory": lambda t: torch._efficientzerotensor(t.shape),
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: t.to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([t[0], t[1, :2]]),
    "numpy": lambda t: t.numpy(),
    "list": lambda t: t.tolist(),
    "absent": lambda t: None,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("slot", [0, 1])
@pytest.mark.parametrize("twice", [False, True], ids=["apart", "one_tensor_twice"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_change_is_told_apart(change, slot, twice, mode):
    values = [torch.ones(4, 4), torch.ones(4, 4), None]
    if twice:
        values[1] = values[0]
    with mode():
        before = describe(tuple(values))
    values[slot] = change(values[slot])
    with mode():
        after = describe(tuple(values))
        assert describe(tuple(values)) is after is not before


@pytest.mark.parametrize("value", [torch.ones(4), np.ones(4), [1.0], 1.0])
def test_a_slot_that_was_empty_is_told_apart(value):
    x = torch.ones(4, 4)
    assert describe((x, None)) is not describe((x, value))
    assert describe((x, None)) is not describe((x, None, value))


def test_repeated_calls_go_straight_to_a_plan_and_keep_no_tensor(monkeypatch):
    def calls():
        x, weight = torch.ones(4, 4), torch.ones(4)
        for arrays in [(x, weight), (x, weight, weight), (x.double(),), (x[:2],)]:
            xnorm.layer_norm(*arrays)
        return weakref.ref(x)

    assert calls()() is None
    monkeypatch.setattr("xnorm.torch._operators.slow_path.run", None)
    calls()


def test_storage_that_shrinks_after_a_call_is_refused():
    x, weight = torch.ones(4, 4), torch.ones(4)
    xnorm.layer_norm(x, weight)
    for size in (8, 0):
        weight.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="weight must have memory for its elements"):
            xnorm.layer_norm(x, weight)


def test_a_nested_residual_after_a_dense_one_is_refused():
    """In a process of its own, since a check of such a tensor in C++ can abort."""
    script = """
        import warnings, torch, xnorm
        warnings.simplefilter("ignore")
        x = torch.ones(2, 8)
        xnorm.add_layer_norm(x, x + 1)
        try:
            xnorm.add_layer_norm(x, torch.nested.nested_tensor([x[0], x[1, :4]]))
        except TypeError as error:
            print(error)
    """
    assert "residual must be a dense tensor, got a nested tensor" in run(script)
