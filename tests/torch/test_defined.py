"""The defined functions, and steps on the data functions, beside PyTorch's own operations."""

import pytest

import xnorm
from xnorm import _generic, post

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.thorough
assert_close = torch.testing.assert_close


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y.nan_to_num().sin().sum(), inputs)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_both_passes_run_on_kernels(name, monkeypatch):
    monkeypatch.setattr(_generic, "evaluate", None)
    x = torch.randn(5, 3, 20).transpose(0, 1).requires_grad_()
    ours = with_gradients(lambda x: getattr(xnorm, name)(x, axis=1), x)
    assert_close(ours, with_gradients(lambda x: getattr(torch, name)(x, 1), x))


def test_one_compiled_graph_serves_any_batch():
    def function(x):
        return xnorm.softmax(x) * xnorm.logsumexp(x, keepdims=True)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, stance in [(3, "default"), (9, "fail_on_recompile")]:
        x = torch.randn(batch, 20, requires_grad=True)
        with torch.compiler.set_stance(stance):
            ours = with_gradients(compiled, x)
        assert_close(ours, with_gradients(lambda x: x.softmax(1) * x.logsumexp(1, True), x))


def test_a_transform_within_a_compiled_function():
    x, ours = torch.randn(3, 5), torch.func.grad(lambda x: xnorm.logsumexp(x).sum())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(compiled(x), x.softmax(1))


@pytest.mark.parametrize("statistics", ["own", "weighted", "using"])
def test_scores_that_are_nan_leave_the_operands_their_gradients(statistics):
    """The first row has one value, and so no variance. The second has a gap."""
    x, a, b = torch.randn(3, 4, 6, dtype=torch.float64)
    x[0, 1:], x[1, 2], counted = torch.nan, torch.nan, torch.ones(4, 6, dtype=torch.bool)
    counted[0], counted[1, 2] = False, False
    seen = xnorm.summarize(x.where(counted, torch.nan) * a[0], skip_nan=True)
    options = {"weighted": {"weights": torch.ones(6)}, "using": {"using": seen}}.get(statistics, {})

    def ours(x, a, b):
        steps = {"pre": post.multiply(a), "post": post.multiply(b)}
        return xnorm.standardize(x, correction=1, skip_nan=True, **steps, **options)

    def theirs(x, a, b):
        v, count = x.where(counted, 0) * a, counted.sum(1, True).clamp(min=2)
        mean = v.sum(1, True) / count
        std = ((v - mean).where(counted, 0).square().sum(1, True) / (count - 1) + 1e-30).sqrt()
        mean, std = (mean.detach(), std.detach()) if statistics == "using" else (mean, std)
        return ((v - mean) / std * b).where(counted, torch.nan)

    inputs = [t.clone().requires_grad_() for t in (x, a[0], b[0])]
    assert_close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs), equal_nan=True)
