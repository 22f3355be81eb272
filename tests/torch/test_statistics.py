"""The gradients of `moments`, `summarize`, `l2_norm` and `standardize`, on the kernels."""

from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch.testing import assert_close

import xnorm
from tests.support.ways_torch import compiled
from xnorm import _generic

WHERE = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1], [0, 0, 1, 0, 0], [0] * 5, [1] * 5]).bool()

CALLS = {
    "moments": lambda x, **o: xnorm.moments(x, correction=1, **o),
    "mean alone": lambda x, **o: xnorm.moments(x, correction=1, keepdims=True, **o)[:1],
    "variance alone": lambda x, **o: xnorm.moments(x, dtype=torch.float64, **o)[1:],
    "summarize": lambda x, **o: xnorm.summarize(x, **o)[1:],
    "standardize": lambda x, **o: [xnorm.standardize(x, correction=1, **o)],
    "l2_norm": lambda x, skip_nan=False, **o: [xnorm.l2_norm(x.nan_to_num(), **o)],
}


def arriving(results):
    return [torch.arange(1, y.numel() + 1).cos().view(y.shape).to(y.dtype) for y in results]


def gradient(call, x, create_graph=False, **options):
    results = call(x.requires_grad_(), **options)
    return torch.autograd.grad(results, x, arriving(results), create_graph=create_graph)[0]


def by_pytorch(call, x, **options):
    """Under torch.func, PyTorch differentiates each step of the generic path."""
    results, back = torch.func.vjp(lambda x: [*call(x, **options)], x.detach())
    return back(arriving(results))[0]


def on_kernels(call, x, **options):
    with mock.patch.object(_generic, "evaluate", side_effect=AssertionError):
        return gradient(call, x, **options)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("gaps", [None, "where", "skip_nan"])
@pytest.mark.parametrize("axis", [1, pytest.param(None, marks=pytest.mark.thorough)])
def test_gaps_and_constant_and_short_slices_are_as_on_the_generic_path(name, gaps, axis):
    x = torch.randn(5, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[4] = 0 if name == "l2_norm" else 3
    options = {"where": {"where": WHERE}, "skip_nan": {"skip_nan": True}}.get(gaps, {})
    x = x.where(WHERE, torch.nan) if gaps else x
    found = on_kernels(CALLS[name], x, axis=axis, **options)
    assert found.isfinite().all()
    expected = by_pytorch(CALLS[name], x, axis=axis, **options)
    assert_close(found, expected)
    assert_close(gradient(CALLS[name], x, create_graph=True, axis=axis, **options), expected)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("mean", "std"), [(1e6, 1), (0, 1e18), (0, 1e-25)])
def test_a_large_mean_and_extreme_scales(name, mean, std):
    x = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * std + mean
    exact = by_pytorch(CALLS[name], x.double(), axis=0)
    found = on_kernels(CALLS[name], x, axis=0)
    assert_close(found.double(), exact, rtol=0, atol=1e-6 * exact.abs().max())


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("skip_nan", [False, True])
def test_second_derivatives(name, skip_nan):
    x = torch.randn(2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def call(x):
        if not skip_nan:
            return tuple(CALLS[name](x, where=WHERE[:2]))
        results = CALLS[name](x.where(WHERE[:2], torch.nan), skip_nan=True)
        return tuple(y.nan_to_num() for y in results)

    assert torch.autograd.gradcheck(call, x.requires_grad_(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, x)


def test_weights_and_a_summary_get_their_gradients():
    torch.manual_seed(0)
    x, weights, *using = (torch.rand(s).double().add(2) for s in [(4, 3), 4, 3, 3, 3])
    inputs = [t.requires_grad_() for t in (x, weights, *using)]

    def call(x, weights, *using):
        options = {"axis": 0, "correction": 1}
        return (
            *xnorm.summarize(x, axis=0, weights=weights),
            xnorm.standardize(x, weights=weights, **options),
            xnorm.standardize(x, using=using, **options),
        )

    assert torch.autograd.gradcheck(call, inputs)


def test_no_slices_and_slices_of_nothing():
    for shape in [(0, 3), (3, 0)]:
        for call in CALLS.values():
            assert gradient(call, torch.ones(shape)).shape == shape


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_weight_of_zero_has_the_gradient_of_the_plain_formula(order):
    torch.manual_seed(0)
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([1.0, 0, 2, 0, 3], dtype=torch.float64, requires_grad=True)
    mean = x @ weights / weights.sum()
    var = (x - mean[:, None]) ** 2 @ weights / weights.sum()
    plain = weights.sum().expand(3), mean, var, (x - mean[:, None]) / var[:, None].sqrt()

    def derivatives(results):
        for _ in range(order):
            loss = sum(result.sin().sum() for result in results)
            results = torch.autograd.grad(loss, (x, weights), create_graph=True)
        return results

    ours = *xnorm.summarize(x, weights=weights), xnorm.standardize(x, weights=weights)
    assert_close(derivatives(ours), derivatives(plain))


def test_what_a_weight_of_zero_hides_spoils_no_gradient():
    x = torch.tensor([1, 3, torch.nan, torch.inf, 1e300, 7], dtype=torch.float64)
    weights = torch.tensor([1.0, 1, 0, 0, 0, 0], requires_grad=True)
    seen = xnorm.summarize(x.requires_grad_(), weights=weights, where=x != 7)
    assert [field.item() for field in seen] == [2, 2, 1]
    dx, dweights = torch.autograd.grad(sum(seen), (x, weights))
    assert (dx.tolist(), dweights.tolist()) == ([-0.5, 1.5, 0, 0, 0, 0], [0.5, 1.5, 0, 0, 0, 0])


def test_a_slice_that_is_empty_in_both_summaries_spoils_no_gradient():
    x = torch.tensor([[1, torch.nan], [3, torch.nan]], requires_grad=True)
    weights = torch.ones(2, requires_grad=True)
    options = {"axis": 0, "skip_nan": True}
    first, second = (xnorm.summarize(x[[i]], weights=weights[[i]], **options) for i in range(2))
    whole = xnorm.summarize(x, weights=weights, **options)
    merged = first.merge(second)
    assert_close(*(torch.autograd.grad(sum(s).sum(), (x, weights)) for s in (merged, whole)))


def test_summaries_of_no_weight_merge_with_the_count_s_gradient():
    weights = torch.zeros(2, requires_grad=True)
    seen = xnorm.summarize(torch.tensor([1.0, 3.0]), weights=weights)
    assert torch.autograd.grad(seen.merge(seen).count, weights)[0].tolist() == [2, 2]


@pytest.mark.thorough
def test_summaries_merge_in_one_compiled_graph():
    def scores(x):
        seen = xnorm.summarize(x[:2], axis=0).merge(xnorm.summarize(x[2:], axis=0))
        return [xnorm.standardize(x, axis=0, using=seen)]

    x = torch.arange(15.0).view(5, 3).sin()
    assert_close(
        gradient(compiled(scores), x), gradient(CALLS["standardize"], x, axis=0) * 1.25**0.5
    )


def test_a_momentum_may_change_before_the_backward_pass():
    x, momentum = torch.arange(15.0).view(5, 3).sin().requires_grad_(), torch.tensor(0.5)
    y = xnorm.batch_norm(x, running=(torch.zeros(3), torch.ones(3)), momentum=momentum)
    momentum /= 2
    plain = xnorm.batch_norm(x)
    assert_close(*(torch.autograd.grad(each.exp().sum(), x) for each in (y, plain)))


@pytest.mark.thorough
def test_a_constant_slice_has_the_derivatives_of_the_plain_formula():
    x = torch.tensor([2.0, 2, 5], dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([1.0, 3, 0], dtype=torch.float64, requires_grad=True)
    mean = x @ weights / weights.sum()
    plain = mean + (x - mean) ** 2 @ weights / weights.sum() + x[:2].var(correction=0)
    ours = sum(xnorm.moments(x, weights=weights)) + xnorm.moments(x[:2])[1]
    for _ in range(2):
        found = [torch.autograd.grad(y, (x, weights), create_graph=True) for y in (ours, plain)]
        assert_close(*found)
        ours, plain = (dx[0] + dweights[2] for dx, dweights in found)
