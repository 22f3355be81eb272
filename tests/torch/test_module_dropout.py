"""Dropout in a module follows the mode, and the trainers that turn each `nn.Dropout` off."""

import copy
import pickle

import pytest

import xnorm
from xnorm import post

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from tests.support.modules import kernel_calls  # noqa: E402


def dropping(v):
    return post.dropout(0.5)(v.exp())


def by_pytorch(v):
    return nn.functional.dropout(v.exp(), 0.5)


def twice(v, gain):
    return post.dropout(1 - 0.5**0.5, 7)(post.dropout(1 - 0.5**0.5)(v.exp()) * gain)


class Dropping(nn.Module):
    def forward(self, v):
        return dropping(v)


STEPS = {
    "a step": lambda: ["exp", post.dropout(0.5)],
    "a step with a seed": lambda: ["exp", post.dropout(0.5, torch.tensor(7))],
    "a function": lambda: dropping,
    "a kept function": lambda: post.function(dropping),
    "twice with an operand": lambda: post.function(twice, nn.Parameter(torch.ones(8))),
    "a module": Dropping,
    "PyTorch's module": lambda: ["exp", nn.Dropout(0.5)],
    "PyTorch's function": lambda: by_pytorch,
}
"""Each drops half of exp(v)."""


@pytest.fixture(params=["LayerNorm", "BatchNorm1d"])
def kind(request):
    torch.manual_seed(0)
    return getattr(xnorm.torch, request.param)


@pytest.fixture(params=STEPS)
def model(request, kind):
    options = {"track_running_stats": False} if kind is xnorm.torch.BatchNorm1d else {}
    return nn.Sequential(kind(8, post=STEPS[request.param](), **options))


@pytest.fixture
def x():
    return torch.randn(200, 8)


@pytest.fixture
def y(kind, x):
    return kind(8)(x).exp()


def assert_drops(found, y, p=0.5):
    assert (found == 0).double().mean() == pytest.approx(p, abs=0.05)
    assert_close(found, (y / (1 - p)).where(found != 0, 0))


def dropouts(model):
    return [module for module in model.modules() if isinstance(module, nn.Dropout)]


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


WAYS = {
    "eager": lambda model: model,
    "pickled": lambda model: pickle.loads(pickle.dumps(copy.deepcopy(model))),
    "fx": torch.fx.symbolic_trace,
    "compiled": pytest.param(compiled, marks=pytest.mark.thorough),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_follows_the_mode_and_the_trainer(model, way, x, y):
    run = way(model)
    assert_drops(run(x), y)
    assert_close(run.eval()(x), y)
    assert_drops(run.train()(x), y)
    for module in dropouts(run):
        module.p = 0
    assert_close(run(x), y)


def test_eval_mode_draws_nothing_and_is_one_kernel(model, x):
    state = torch.get_rng_state()
    assert kernel_calls(model.eval(), x) == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_monte_carlo_dropout(model, x, y):
    for module in dropouts(model.eval()):
        module.train()
    assert_drops(model(x), y)


def test_a_tool_that_removes_each_dropout(model, x, y):
    paths = [path for path, one in model.named_modules() if isinstance(one, nn.Dropout)]
    for path in paths:
        model.set_submodule(path, nn.Identity())
    assert_close(model(x), y)
    model.set_submodule(paths[0], nn.AlphaDropout())
    with pytest.raises(TypeError, match="AlphaDropout cannot replace"):
        model(x)


@pytest.mark.thorough
@pytest.mark.parametrize("training", [True, False])
def test_exported(model, training, x, y):
    torch.compiler.reset()
    found = torch.export.export(model.train(training), (x,)).module()(x)
    assert_drops(found, y, 0.5 * training)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a step", "a function"])
def test_an_exported_program_can_move_to_eval_mode(name, x):
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    model = nn.Sequential(xnorm.torch.LayerNorm(8, post=STEPS[name]()))
    module = torch.export.export(model, (x,)).module()
    pt2e.move_exported_model_to_eval(module)
    assert_close(module(x), model.eval()(x))


def test_dropout_of_an_operand(kind, x, y):
    def scaled(v, gain):
        return v.exp() * post.dropout(0.5)(gain)

    for gain in (torch.ones(8), torch.ones(8).double()):
        module = kind(8, post=post.function(scaled, gain))
        module.steps.eval()
        assert_close(module(x), y)
    with pytest.raises(TypeError, match="dropout must apply to v or to an array"):
        kind(8, post=post.function(scaled, 1.0)).eval()(x)


def test_a_step_takes_a_new_p(kind, x, y):
    module = kind(8, post=["exp", post.dropout(0.1)])
    (child,) = dropouts(module)
    assert child.p == 0.1
    child.p = 0.75
    assert_drops(module(x), y, 0.75)


@pytest.mark.parametrize("way", [WAYS["eager"], WAYS["compiled"]], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_dropout_before_the_residual(name, way):
    torch.manual_seed(0)
    module, x = getattr(xnorm.torch, name)(8, dropout=0.5), torch.ones(200, 8)
    run, (child,) = way(module), dropouts(module)
    for child.p in (0.5, 0.25, 0):
        assert_drops(run(x, residual=0 * x)[1], x, child.p)
        assert module.dropout == child.p
    module.dropout = 0.75
    assert_drops(run(x, residual=0 * x)[1], x, 0.75)
