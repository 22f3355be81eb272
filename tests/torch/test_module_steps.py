"""Modules whose `post` holds several steps, tensors, functions or other modules."""

import copy
import functools
import pickle

import pytest

import xnorm
from xnorm import post

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from tests.support.modules import kernel_calls, result_and_gradients  # noqa: E402

KINDS = {
    "layer": lambda **options: xnorm.torch.LayerNorm(8, **options),
    "rms": lambda **options: xnorm.torch.RMSNorm(8, 1e-5, **options),
    "group": lambda **options: xnorm.torch.GroupNorm(2, 8, **options),
    "batch": lambda **options: xnorm.torch.BatchNorm1d(8, **options),
}


@pytest.fixture(params=KINDS)
def kind(request):
    torch.manual_seed(0)
    return KINDS[request.param]


def snake(v, alpha):
    return v + torch.sin(alpha * v) ** 2 / alpha


def with_operands(kind):
    """A module with a learned operand and a fixed one, and the same in PyTorch's operations."""
    alpha, shift = nn.Parameter(torch.rand(8) + 1), torch.randn(8)
    module = kind(post=[post.function(snake, alpha), post.add(shift, 2), "tanh"]).double()
    plain = Unfused(kind(), lambda v, a: (snake(v, a) + 2 * shift).tanh(), alpha)
    return module, plain.double()


class Unfused(nn.Module):
    def __init__(self, norm, function, operand):
        super().__init__()
        self.norm, self.function = norm, function
        self.operands = nn.ParameterList([operand.detach().clone()])

    def forward(self, x):
        return self.function(self.norm(x), *self.operands)


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(lambda module: module, id="eager"),
        pytest.param(copy.deepcopy, id="copied"),
        pytest.param(lambda module: pickle.loads(pickle.dumps(module)), id="pickled"),
        pytest.param(lambda module: torch.fx.symbolic_trace(nn.Sequential(module)), id="fx"),
        pytest.param(
            lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
            id="compiled",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_operands_belong_to_the_module(kind, way):
    (module, plain), x = with_operands(kind), torch.randn(5, 8).double()
    assert_close(result_and_gradients(way(module), x), result_and_gradients(plain, x))
    assert kernel_calls(module, x) == 1


def test_operands_move_and_are_saved(kind):
    (module, _), x = with_operands(kind), torch.randn(5, 8).double()
    state = module.state_dict()
    added = {name: t.dtype for name, t in state.items() if name not in kind().state_dict()}
    assert added == dict.fromkeys(["steps.step0_operand0", "steps.step1_operand"], torch.float64)
    assert b"xnorm._" not in pickle.dumps(module)
    assert "post.add(step1_operand), 'tanh'" in repr(module)

    other = with_operands(kind)[0].to("meta")
    assert other(x.to("meta")).is_meta
    other.to_empty(device="cpu").load_state_dict(state)
    assert_close(other(x), module(x))


def test_a_functional_call_replaces_an_operand(kind):
    module, x, scale = kind(post=post.multiply([1.0] * 8)), torch.randn(5, 8), torch.randn(8)
    y = torch.func.functional_call(module, {"steps.step0_operand": scale}, x)
    assert_close(y, module(x) * scale)


def test_a_function_is_never_stale(kind):
    outside, x = {}, torch.randn(5, 8)
    module = kind(post=lambda v: outside["cap"] * torch.tanh(v))
    for outside["cap"] in (2.0, torch.randn(8)):
        assert_close(module(x), outside["cap"] * kind()(x).tanh())


@pytest.mark.parametrize("derive", [lambda w: 1 + w, lambda w: w.view(1, 8)], ids=["sum", "view"])
def test_an_operand_that_would_not_follow_its_parameter_is_refused(kind, derive):
    with pytest.raises(ValueError, match="computed from a parameter"):
        kind(post=post.multiply(derive(nn.Parameter(torch.zeros(8)))))


def test_a_kept_function_that_computed_from_a_parameter_is_refused(kind):
    weight = nn.Parameter(torch.zeros(8))
    with torch.no_grad(), pytest.raises(ValueError, match="computed from a parameter"):
        kind(post=post.function(lambda v: v * (1 + weight)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_pytorchs_operations_keep_operands_exact(kind, dtype):
    now, then = torch.tensor([[1_700_000_010], [1_700_000_000]], dtype=dtype)
    module, x = kind(post=post.function(lambda v, a, b: v * (a - b), now, then)), torch.randn(5, 8)
    assert_close(torch.export.export(module, (x,)).module()(x), 10 * kind()(x))


def test_a_function_that_holds_a_parameter_is_refused(kind):
    alpha = nn.Parameter(torch.ones(8))
    for function in (
        lambda v: snake(v, alpha),
        lambda v, alpha=alpha: snake(v, alpha),
        functools.partial(snake, alpha=alpha),
    ):
        with pytest.raises(ValueError, match=r"Use post.function\(f, alpha\)"):
            kind(post=["relu", function])


def test_a_function_may_read_what_is_made_later(kind):
    module, x = kind(post=[lambda v: v * gain, functools.partial(torch.tanh)]), torch.randn(5, 8)
    gain = 2.0
    assert_close(module(x), (kind()(x) * gain).tanh())


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(8) + 1)

    def forward(self, v):
        return snake(v, self.alpha)


@pytest.mark.parametrize("traced", [False, True])
def test_a_module_as_a_step(kind, traced):
    steps, x = [Snake(), nn.ReLU(inplace=True)], torch.randn(5, 8).double()
    plain = nn.Sequential(kind(), *copy.deepcopy(steps)).double()
    module = nn.Sequential(kind(post=steps)).double()
    assert kernel_calls(module, x) == 1
    module = torch.fx.symbolic_trace(module) if traced else module
    assert_close(result_and_gradients(module, x), result_and_gradients(plain, x))


@pytest.mark.thorough
@pytest.mark.parametrize("strict", [False, True])
def test_steps_are_exported_with_their_gradients(kind, strict):
    step, x = Snake(), torch.randn(5, 8).double()
    plain = nn.Sequential(kind(), copy.deepcopy(step), nn.Tanh()).double()
    module = nn.Sequential(kind(post=[step, lambda v: v.tanh()])).double()
    exported = torch.export.export(module, (x,), strict=strict).module()
    assert_close(result_and_gradients(exported, x), result_and_gradients(plain, x))


def test_assigning_post_replaces_its_operands(kind):
    module, x = kind(), torch.randn(5, 8)
    y, names = module(x), list(module.state_dict())
    module.post = post.multiply(scale := nn.Parameter(torch.randn(8)))
    assert any(parameter is scale for parameter in module.parameters())
    assert_close(module(x), y * scale)
    for module.post, expected in [(["relu", "sqrt"], y.relu().sqrt()), (None, y)]:
        assert_close(module(x), expected)
        assert list(module.state_dict()) == names


def test_steps_are_no_norms():
    model = nn.Sequential(*(with_operands(kind)[0] for kind in KINDS.values()))
    found = [model.get_submodule(record.path) for record in xnorm.torch.survey_norms(model)]
    assert found == [*model[:3], model[3].norm]
    assert xnorm.torch.replace_norms(model, detect=True) == xnorm.torch.restore_norms(model) == 0


def as_traced(module):
    return torch.fx.symbolic_trace(nn.Sequential(module))


@pytest.mark.parametrize("way", [copy.deepcopy, as_traced])
def test_only_training_has_a_dropout_step(kind, way):
    plain, x = kind(post="exp"), torch.randn(200, 8)
    module = way(pickle.loads(pickle.dumps(kind(post=["exp", post.dropout(0.25)]))))
    masks = [module(x) / plain(x) for _ in range(2)]
    assert not torch.equal(*masks)
    assert_close(masks[0], (masks[0] > 0) / 0.75)
    assert (masks[0] == 0).double().mean() == pytest.approx(0.25, abs=0.04)
    for _ in range(2):  # so that a BatchNorm's running statistics agree
        module(x), plain(x)
    assert_close(module.eval()(x), plain.eval()(x))


def test_a_rotation_s_tables_are_buffers():
    kind = KINDS["rms"]
    x, step = torch.randn(5, 8), post.rotate(*torch.randn(2, 5, 4))
    module = kind(post=step)
    for run in (module, as_traced(module)):
        assert_close(run(x), xnorm.elementwise(kind()(x), step))
    assert module.to("meta")(x.to("meta")).shape == x.shape


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, residual):
        y, total = self.norm(x, residual=residual)
        return y, total


def as_compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "way", [torch.fx.symbolic_trace, pytest.param(as_compiled, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_recorded_dropout_follows_the_mode(name, way):
    torch.manual_seed(0)
    model, x = way(Residual(KINDS[name](dropout=0.5))), torch.ones(200, 8)
    first, second = (model(x, x)[1] for _ in range(2))
    assert not torch.equal(first, second)
    assert first.unique().tolist() == [1, 3]
    assert model.eval()(x, x)[1].eq(2).all()


def test_dropout_in_pytorchs_operations():
    rows = torch.nested.nested_tensor([torch.ones(50, 8), torch.ones(9, 8)], layout=torch.jagged)
    module = xnorm.torch.LayerNorm(8, dropout=0.5)
    assert module(rows, residual=rows)[1].values().unique().tolist() == [1, 3]
    assert module.eval()(rows, residual=rows)[1].values().eq(2).all()


@pytest.mark.parametrize("kind", ["LayerNorm", "BatchNorm1d"])
def test_a_copy_never_reads_the_original(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(2.0))
            self.norm = getattr(xnorm.torch, kind)(2, eps=1e-12, post=lambda v: v * self.gain)

        def scaled(self, v):
            return v * self.gain

    model, x = Model(), torch.eye(2)
    torch.testing.assert_close(model.norm(x), 4 * x - 2)
    with pytest.raises(TypeError, match="reads the module self, and in a copy would still read"):
        copy.deepcopy(model)
    model.norm.post = model.scaled
    twin = copy.deepcopy(model)
    twin.gain.data.fill_(3)
    torch.testing.assert_close(twin.norm(x), 6 * x - 3)
