"""One short use of each way into xnorm from PyTorch, each checked against PyTorch's own result."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch._functorch import config
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import xnorm
import xnorm.torch

warnings.simplefilter("ignore")
X, W = torch.randn(3, 8, dtype=torch.float64), torch.randn(8, dtype=torch.float64)


def ours(x):
    return xnorm.layer_norm(x, W, post="tanh")


def theirs(x):
    return functional.layer_norm(x, (8,), W).tanh()


def trained(f, **options):
    x = X.clone().requires_grad_()
    y = f(x)
    return y, torch.autograd.grad(y.sin().sum(), x, **options)[0], x


def assert_alike(use):
    assert_close(use(ours), use(theirs))


def call():
    assert_alike(lambda f: f(X))
    out = torch.empty_like(X)
    xnorm.layer_norm(X, W, post="tanh", out=out)
    assert_close(out, theirs(X))
    with torch.inference_mode():
        assert_alike(lambda f: f(X))


def gradients():
    def second(f):
        _, dx, x = trained(f, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    assert_alike(trained)
    assert_alike(second)
    assert_alike(lambda f: torch.autograd.functional.jacobian(f, X, vectorize=True))


def transforms():
    def tangent(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(X, X.cos()))).tangent

    assert_alike(tangent)
    assert_alike(lambda f: torch.vmap(torch.func.jacrev(f))(X))
    assert_alike(lambda f: torch.func.jvp(f, (X,), (X.cos(),)))


def out_under_vmap():
    def into(x):
        return xnorm.layer_norm(x, W, post="tanh", out=torch.empty_like(x))

    assert_close(torch.vmap(into)(X), theirs(X))


def dispatch_mode():
    with FlopCounterMode(display=False):
        assert_alike(trained)


def modules():
    model = nn.Sequential(nn.LayerNorm(8), nn.BatchNorm1d(8), nn.InstanceNorm1d(3)).double()
    converted = copy.deepcopy(model)
    assert xnorm.torch.replace_norms(converted, detect=True) >= 2
    assert_close(trained(converted), trained(model))
    assert_close(converted.state_dict(), model.state_dict())
    assert_close(torch.jit.trace(converted[0], X)(X.cos()), model[0](X.cos()))
    with torch.autocast("cpu"):
        half = X.bfloat16()
        assert_close(converted[0].bfloat16()(half), model[0].bfloat16()(half))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def steps():
    factor = W.clone()
    assert_close(xnorm.elementwise(X, xnorm.post.function(lambda v: v * factor)), X * W)
    with pytest.raises(ValueError, match="may not change an array"):
        xnorm.post.function(lambda v: v * factor + v * factor.mul_(2))
    with torch.no_grad():
        assert_close(xnorm.elementwise(X, lambda v: v * W), X * W)
        with pytest.raises(TypeError, match="would ignore"):
            xnorm.post.function(lambda v: Rounded.apply(v))


def whole(f):
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def compiled():
    norm = xnorm.torch.LayerNorm(8, dtype=X.dtype)
    expected = trained(lambda x: functional.layer_norm(theirs(x), (8,)))
    assert_close(trained(whole(lambda x: norm(ours(x)))), expected)


def scaled():
    def quantized(x):
        return xnorm.elementwise(x, None, dtype=torch.int8, dynamic_scale=True)

    y, scale = whole(quantized)(X.clone().requires_grad_())
    assert_close((y * scale).double(), X, rtol=0, atol=X.abs().max().item() / 250)
    with pytest.raises(RuntimeError, match="no derivative"):
        scale.sum().backward()


def dropout():
    x = torch.ones(1000, requires_grad=True)
    with config.patch(activation_memory_budget=0):
        y = whole(lambda x: xnorm.elementwise(x, xnorm.post.dropout(0.5)))(x)
    assert_close(*torch.autograd.grad(y.sum(), x), y)


def function():
    assert_close(whole(lambda x: xnorm.elementwise(x, lambda v: v * W))(X), X * W)


def exported():
    class Model(nn.Module):
        def forward(self, x):
            return norm(xnorm.layer_norm(x, post="tanh"))

    norm = xnorm.torch.RMSNorm(8, elementwise_affine=False)
    expected = trained(lambda x: torch.rms_norm(torch.layer_norm(x, (8,)).tanh(), (8,)))
    assert_close(trained(torch.export.export(Model(), (X,)).module()), expected)


ALL = [call, gradients, transforms, out_under_vmap, dispatch_mode, modules, steps]
ALL += [compiled, scaled, dropout, function, exported]
