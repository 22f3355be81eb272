"""Fused functions on tensors. Each is judged by what PyTorch gives for the plain function."""

import gc
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, grad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import xnorm
from xnorm._generic import nodes

thorough = pytest.mark.thorough


def bias_norm(x, bias, log_scale):
    return x * log_scale.exp() / (x - bias).square().mean(-1, keepdim=True).sqrt()


def two_results(x, z, w):
    return x * w / x.abs().amax(0), (z * z).sum(-1)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def derivatives(f, inputs, order):
    """Return the result, and its derivatives up to this order."""
    found = [(f(*inputs),)]
    for _ in range(order):
        loss = sum(y.sin().sum() for y in found[-1])
        found.append(grad(loss, inputs, create_graph=True))
    return found


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.delattr(nodes, "_Evaluation")


@pytest.mark.parametrize("order", [1, pytest.param(3, marks=thorough)])
def test_derivatives_of_any_order_run_on_the_kernels(kernels_only, order):
    inputs = leaves((3, 5), 5, ())
    assert_close(*(derivatives(f, inputs, order) for f in (xnorm.fuse(bias_norm), bias_norm)))


@thorough
def test_only_what_a_gradient_reaches_gets_one(kernels_only):
    x, z, w = inputs = leaves((3, 5), (3, 5), 5)
    for place in range(2):
        ys = [f(*inputs)[place].sum() for f in (xnorm.fuse(two_results), two_results)]
        assert_close(*(grad(y, inputs, allow_unused=True) for y in ys))
    assert [y.requires_grad for y in xnorm.fuse(two_results)(x, z.detach(), w)] == [True, False]


@thorough
def test_one_tensor_may_be_two_arguments_and_a_result_may_be_changed(kernels_only):
    def changed(f):
        return lambda x, s: f(x, s, s).mul_(2) + f(x, x.flip(1), s)

    inputs = leaves((3, 4), ())
    found = [derivatives(changed(f), inputs, 1) for f in (xnorm.fuse(bias_norm), bias_norm)]
    assert_close(*found)


@pytest.mark.parametrize("negated", [False, pytest.param(True, marks=thorough)])
def test_out_needs_no_grad_and_counts_as_a_change(negated):
    fused, (x, bias, s) = xnorm.fuse(bias_norm), leaves((3, 5), 5, ())
    x, bias = x.detach(), bias._neg_view() if negated else bias
    y = fused(x, bias, s)
    with pytest.raises(ValueError, match="out must be None while an argument requires grad"):
        fused(x, bias, s, out=x)
    with torch.no_grad():
        assert fused(x, bias, s, out=x) is x
        assert_close(x, y)
        with pytest.raises(ValueError, match="out must not overlap itself"):
            fused(x, bias, s, out=x[0].expand(3, 5))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_inference_tensor_is_written_only_in_inference_mode():
    fused, inputs = xnorm.fuse(bias_norm), leaves((3, 5), 5, ())
    with torch.inference_mode():
        out = fused(*inputs, out=torch.empty_like(inputs[0]))
        assert_close(out, bias_norm(*inputs))
    with torch.no_grad(), pytest.raises(ValueError, match="out must be writable"):
        fused(*inputs, out=out)


def test_hooks_see_all_that_is_saved():
    x, *others = inputs = leaves((3, 5), 5, ())
    h = x * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        y = xnorm.fuse(bias_norm)(h, *others)
    h = weakref.ref(h.untyped_storage())
    gc.collect()
    assert h() is None
    assert_close(grad(y.sin().sum(), inputs), derivatives(bias_norm, inputs, 1)[1])


NESTED = {
    "hessian": func.hessian,
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "per sample": lambda f: func.vmap(func.grad(f)),
    "vectorized": lambda f: lambda x: torch.autograd.functional.hessian(f, x, vectorize=True),
}


@thorough
@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize("defined", [False, True])
def test_nested_transforms(name, defined):
    x, bias, s = (t.detach() for t in leaves((2, 3), 3, ()))
    pair = [lambda x, f=f: f(x, bias, s) for f in (xnorm.fuse(bias_norm), bias_norm)]
    pair = [xnorm.softmax, lambda x: x.softmax(-1)] if defined else pair
    assert_close(*(NESTED[name](lambda x, f=f: f(x).sin().sum())(x) for f in pair))


@thorough
def test_a_tangent_has_a_gradient():
    x, bias, s = inputs = leaves((2, 3), 3, ())

    def tangent(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), bias, s)).tangent

    assert_close(*(grad(tangent(f).sum(), inputs) for f in (xnorm.fuse(bias_norm), bias_norm)))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_tensors(shape):
    def centered(x, w):
        return (x - x.sum(-1, keepdim=True)) * w

    inputs = leaves(shape, shape[1])
    assert_close(*(derivatives(f, inputs, 2) for f in (xnorm.fuse(centered), centered)))


@pytest.mark.parametrize("kind", ["meta", pytest.param("fake", marks=thorough)])
def test_tensors_without_values(kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        inputs = leaves((3, 5), 5, ())
        (y,), gradients = derivatives(xnorm.fuse(bias_norm), inputs, 1)
    for found, like in zip([y, *gradients], [inputs[0], *inputs], strict=True):
        assert (found.shape, found.dtype, found.device) == (like.shape, like.dtype, like.device)


def exported(model, x, strict):
    return torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("n")}], strict=strict).module()


RECORDERS = {
    "export": lambda model, x: exported(model, x, strict=False),
    "strict export": lambda model, x: exported(model, x, strict=True),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "jit.trace": torch.jit.trace,
}


@thorough
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", RECORDERS)
def test_a_recorded_model_trains_even_on_a_constant_row(name):
    def scaled(x, w):
        x = x * w.exp()
        if name == "jit.trace":  # It does not know xnorm's own functions.
            return w * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
        return w * xnorm.layer_norm(x)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.full((5,), 0.5, dtype=torch.float64))

        def forward(self, x):
            return x + fused(x, self.w)

    fused, model, (x,) = xnorm.fuse(scaled), Model(), leaves((3, 5))
    program = RECORDERS[name](model, x.detach().cos())
    x.data[1] = 2
    assert_close(*(derivatives(f, [x], 1) for f in (program, lambda x: x + scaled(x, model.w))))


def test_what_is_refused():
    fused, (x, bias, s) = xnorm.fuse(bias_norm), leaves((3, 5), 5, ())
    with pytest.raises(TypeError, match="must be a dense tensor"):
        fused(x.to_sparse(), bias, s)
    with pytest.raises(ValueError, match="device"):
        fused(x, bias.to("meta"), s)
    with pytest.raises(TypeError, match="complex128"):
        fused(torch.complex(x, x).conj(), bias, s)
