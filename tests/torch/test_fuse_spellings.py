"""Fused functions in PyTorch's spelling, against the functions themselves."""

import pytest

import xnorm

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.thorough

SPELLED = {
    "norms": lambda x, w: F.layer_norm(x, (6,), w) + F.rms_norm(x, (6,), w) + F.normalize(x),
    "softmax": lambda x, w: (F.softmax(x * w, -1), x.log_softmax(0), torch.logsumexp(x, 1)),
    "an unbiased variance": lambda x, w: (x - x.mean(0)) / x.var(0).sqrt() * w.to(x.dtype),
    "detach": lambda x, w: x * w / x.abs().amax(-1, keepdim=True).detach(),
    "chunks": lambda x, w: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] * w[:3],
    "a mask": lambda x, w: (
        x.masked_fill(torch.arange(6, device=x.device) > 3, 0) / (x > 0).sum() * w
    ),
    "xnorm's own": lambda x, w: xnorm.rms_norm(x + 1, w, post=xnorm.post.add([1, 2, 3, 4, 5, 6])),
}


def leaves():
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 6), 6)]


def assert_alike(fused, plain, args, trained):
    found = []
    for f in (fused, plain):
        ys = y if type(y := f(*args)) is tuple else (y,)
        found.append((ys, torch.autograd.grad(sum(y.sin().sum() for y in ys), trained)))
    torch.testing.assert_close(*found, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", SPELLED)
def test_values_and_gradients(name):
    args = leaves()
    assert_alike(xnorm.fuse(SPELLED[name]), SPELLED[name], args, args)


class Scaled(torch.nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w = torch.nn.Parameter(w)

    @xnorm.fuse
    def forward(self, x):
        return x * (1 + self.w) * x.pow(2).mean(-1, keepdim=True).rsqrt()


def test_a_modules_parameters_get_their_gradients():
    x, w = leaves()
    module = Scaled(w.detach())
    assert_alike(module, module.forward.__wrapped__, [x], [x, module.w])


def test_within_torch_compile():
    x, w = leaves()
    module, scale = Scaled(w.detach()), [1.0]
    f = xnorm.fuse(lambda x: x * scale[0] / x.std())

    def model(x):
        return module(f(x.cos())).tanh()

    compiled = torch.compile(model, backend="aot_eager")
    for scale[0] in (1.0, -2.0):
        assert_alike(compiled, model, [x], [x, module.w])
    values = x.detach().numpy()
    assert (torch.compile(lambda v: f(v + 1), backend="eager")(values) == f(values + 1)).all()


def test_a_tensor_that_changes_after_its_use_is_refused():
    x, w = (one.detach() for one in leaves())

    def f(v):
        y = v * w
        w.add_(1)
        return y

    with pytest.raises(ValueError, match="may not change an array"):
        xnorm.fuse(f)(x)
    with torch.inference_mode():
        w, before = w.clone(), w.clone()
        torch.testing.assert_close(xnorm.fuse(f)(x), x * before)
        with pytest.raises(ValueError, match="may not change an array"):
            xnorm.fuse(f)(w[:])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


@pytest.mark.parametrize("wrap", [xnorm.fuse, lambda f: lambda x: xnorm.elementwise(x, f)])
def test_a_function_that_only_has_a_gradient_is_refused(wrap):
    with pytest.raises(TypeError, match=r"would ignore .* an autograd\.Function"):
        wrap(lambda x: 2 * Reversed.apply(x))(leaves()[0])


@pytest.mark.parametrize(
    "f", [torch.no_grad()(lambda x: x * 2), torch.autocast("cpu")(lambda x: x * 2)]
)
def test_a_mode_that_would_be_ignored_is_refused(f):
    with pytest.raises(TypeError, match="cannot change PyTorch's mode"):
        xnorm.fuse(lambda x: f(x))(leaves()[0])


def test_numpy_arrays_do_not_go_with_tensors():
    x, w = leaves()
    with pytest.raises(TypeError, match="w must be an array of torch, got numpy"):
        xnorm.fuse(SPELLED["detach"])(x, w.detach().numpy())
