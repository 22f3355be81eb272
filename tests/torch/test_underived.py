"""Where PyTorch keeps only a graph's plain operations, a derivative is right or refused."""

import io

import pytest

import xnorm

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

GROUPS = xnorm.Groups([1, 0, 1, 2, 0, None])
X, OTHER, DY = torch.randn(3, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
OTHER[:, 0] = 3


@xnorm.fuse
def centred(x):
    return (x - x.mean(0, keepdim=True).detach()) / (1 + x.square().sum(0, keepdim=True))


REFUSED = {
    "layer_norm by": lambda x: xnorm.layer_norm(x, axis=0, by=GROUPS),
    "fused by": lambda x: centred(x, by=GROUPS),
    "backward": lambda x: centred.backward(x * x, x)[0],
}


class Calling(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def stored(f):
    program, file = torch.export.export(Calling(f), (X,), strict=False), io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    file.seek(0)
    return torch.export.load(file).module()


WAYS = {
    "export": stored,
    "make_fx": lambda f: make_fx(Calling(f))(X),
    "make_fx with grad": lambda f: make_fx(Calling(f))(X.clone().requires_grad_()),
    "jit.trace": lambda f: torch.jit.trace(Calling(f), X),
    "functionalize": torch.func.functionalize,
}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "way"),
    [("fused by", way) for way in WAYS]
    + [
        (name, way)
        for name in ("layer_norm by", "backward")
        for way in ("make_fx", "functionalize")
    ],
)
def test_the_result_is_right_and_its_gradient_refused(name, way):
    y = WAYS[way](f := REFUSED[name])(OTHER.clone().requires_grad_())
    assert_close(y, f(OTHER))
    with pytest.raises(RuntimeError, match="has no derivative in a recorded program"):
        y.backward(DY)


def test_a_recorded_program_under_transforms():
    program = WAYS["make_fx"](f := REFUSED["fused by"])
    assert_close(torch.vmap(program)(torch.stack([X, OTHER])), torch.stack([f(X), f(OTHER)]))
    for derivative in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(RuntimeError, match="has no derivative in a recorded program"):
            derivative(program)(X)


def test_a_gradient_can_be_recorded():
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(REFUSED["layer_norm by"](x), x, DY)[0]

    assert_close(make_fx(gradient)(X)(OTHER), gradient(OTHER))


@pytest.mark.parametrize("way", ["export", "make_fx", "jit.trace", "functionalize"])
def test_out_is_written(way):
    def f(x):
        centred(y := x.clone(), out=y)
        return y

    assert_close(WAYS[way](f)(OTHER), centred(OTHER))


def test_a_fused_function_has_gradients_under_functionalize():
    gradient = torch.func.grad(lambda x: (centred(x) * DY).sum())
    assert_close(torch.func.functionalize(centred)(OTHER), centred(OTHER))
    assert_close(torch.func.functionalize(gradient)(OTHER), gradient(OTHER))


@pytest.mark.parametrize("name", ["softmax", "minmax_scale", "standardize"])
def test_a_built_in_graph_under_functionalize(name):
    def f(x):
        options = {"weights": DY.abs()} if name == "standardize" else {}
        return getattr(xnorm, name)(x, axis=0, **options)

    assert_close(torch.func.functionalize(f)(OTHER), f(OTHER))
    with pytest.raises(RuntimeError, match="has no derivative"):
        torch.func.functionalize(torch.func.grad(lambda x: f(x).sum()))(OTHER)
