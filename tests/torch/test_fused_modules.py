"""Norms that hold their activation, and norms of other formulas, converted to one fused call."""

import copy
import gc
import pickle
import weakref

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
replace_norms, survey_norms = xnorm.torch.replace_norms, xnorm.torch.survey_norms

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.modules import (  # noqa: E402
    assert_alike,
    converted,
    fused_calls,
    kernel_calls,
    randomized,
    result_and_gradients,
)

thorough = pytest.mark.thorough
C = 8


class BatchNormAct(nn.BatchNorm2d):
    def __init__(self, act=None, **options):
        super().__init__(C, **options)
        self.drop, self.act = nn.Dropout(0.0), act or nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class LayerNormAct(nn.LayerNorm):
    def __init__(self):
        super().__init__(C)
        self.drop, self.act = nn.Dropout(0.0), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x.movedim(1, -1)).movedim(-1, 1)))


class BiasNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.log_scale = nn.Parameter(torch.ones(C, 1, 1)), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * (x - self.bias).square().mean(1, keepdim=True) ** -0.5 * self.log_scale.exp()


class RunningScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("power", torch.ones(C))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.steps.add_(1)
            self.power.copy_(0.9 * self.power + 0.1 * x.detach().square().mean((0, 2, 3)))
        return x * self.power.rsqrt().view(-1, 1, 1)


KINDS = [BatchNormAct, LayerNormAct, BiasNorm, RunningScaleNorm]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, C, 3, 5, requires_grad=True)


def pair(kind, *args, **options):
    theirs = randomized(kind(*args, **options))
    return converted(theirs), theirs


def check(ours, theirs, x, calls=1):
    """Both give the same values, gradients, memory order and buffers."""
    found, exact = result_and_gradients(ours, x), result_and_gradients(theirs, x)
    assert (fused_calls(found[0]), found[0].stride()) == (calls, exact[0].stride())
    assert_alike(found, exact, 2e-5)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [KINDS[0], *[pytest.param(k, marks=thorough) for k in KINDS[1:]]])
def test_both_modes(kind, x):
    ours, theirs = pair(kind)
    for training in (True, False, True):
        check(ours.train(training), theirs.train(training), x)


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_another_shape_and_order(kind, x):
    ours, theirs = pair(kind)
    for one in (x, x[1:], x.contiguous(memory_format=torch.channels_last)):
        check(ours, theirs, one)


@thorough
def test_a_reshape_that_copies_gives_a_contiguous_result(x):
    def forward(self, x):
        rows = x.reshape(len(x), -1)
        return (rows / rows.abs().mean(1, True)).view(x.shape)

    ours, theirs = pair(type("Rows", (nn.Module,), {"forward": forward}))
    check(ours, theirs, x.contiguous(memory_format=torch.channels_last))


def swapped_layer_norm(module, x):
    return F.layer_norm(x.transpose(1, -1), x.shape[1:2]).transpose(1, -1)


@thorough
@pytest.mark.parametrize(
    "forward", [swapped_layer_norm, lambda m, x: swapped_layer_norm(m, x).sin()], ids=["", "fused"]
)
def test_a_result_that_is_contiguous_once_its_axes_are_swapped(forward, x):
    ours, theirs = pair(type("Swapped", (nn.Module,), {"forward": forward}))
    for one in (x, x.flatten(2)):
        check(ours, theirs, one)


@thorough
@pytest.mark.parametrize(
    "options",
    [
        {"momentum": None},
        {"affine": False},
        {"track_running_stats": False},
        {"act": nn.Identity()},
        {"act": nn.LeakyReLU(0.3, inplace=True)},
        {"act": nn.Hardswish(inplace=True)},
    ],
    ids=str,
)
def test_a_batch_norm_s_options(options, x):
    ours, theirs = pair(BatchNormAct, **options)
    for training, scale in [(True, 1), (True, 2), (False, 1)]:
        check(ours.train(training), theirs.train(training), x * scale)


@thorough
def test_a_batch_norm_whose_statistics_alone_give_its_width():
    (record,) = survey_norms(BatchNormAct(affine=False))
    assert record.reason == "batch_norm, with steps; needs detect=True"


def test_a_batch_norm_refuses_what_its_class_does(x):
    ours, _ = pair(BatchNormAct)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(x[:1, :, :1, :1])
    with pytest.raises(ValueError, match="expected 4D input"):
        ours(x[0])
    with pytest.raises(RuntimeError, match="should contain 4 elements"):
        ours(x[:, :4])


@thorough
@pytest.mark.parametrize("kind", [BatchNormAct, RunningScaleNorm])
def test_statistics_may_move_before_backward(kind, x):
    def dx(module):
        y = module.eval()(x)
        module.train()(3 * x)
        return torch.autograd.grad(y.square().sum(), x)

    ours, theirs = pair(kind)
    assert_close(dx(ours), torch.autograd.grad(theirs.eval()(x).square().sum(), x))


@thorough
@pytest.mark.parametrize("kind", [BatchNormAct, LayerNormAct])
def test_dropout(kind):
    ours, theirs = pair(kind)
    for module in (ours, theirs):
        module.drop.p = 0.25
    nn.init.constant_(ours.bias, 50)
    x = torch.randn(16, C, 8, 8, requires_grad=True)
    whole = copy.deepcopy(ours)
    whole.drop.eval()
    first, second = ours(x), ours(x)
    assert fused_calls(first) == 1
    assert 0.22 < first.eq(0).float().mean() < 0.28
    assert not torch.equal(first.eq(0), second.eq(0))
    assert_close(first, whole(x) * first.ne(0) / 0.75)
    dbias = first.ne(0).sum((0, 2, 3)) / 0.75
    assert_close(torch.autograd.grad(first.sum(), ours.bias)[0], dbias)


def negated(module, inputs, y):
    return -y


CHANGES = {
    "eps": (lambda m, patch: setattr(m, "eps", 0.5), 1),
    "momentum": (lambda m, patch: setattr(m, "momentum", 0.5), 1),
    "slope": (lambda m, patch: setattr(m.act, "negative_slope", 0.5), 1),
    "no bias": (lambda m, patch: setattr(m, "bias", None), 1),
    "hook": (lambda m, patch: m.act.register_forward_hook(negated), 0),
    "pre-hook": (lambda m, patch: m.drop.register_forward_pre_hook(lambda _, a: -a[0]), 0),
    "backward hook": (lambda m, patch: m.act.register_full_backward_hook(lambda *a: a[2]), 0),
    "replaced": (lambda m, patch: setattr(m, "act", nn.Tanh()), 0),
    "child's forward": (lambda m, patch: setattr(m.act, "forward", torch.tanh), 0),
    "class's forward": (lambda m, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, v: v), 0),
    "function": (lambda m, patch: patch.setattr(F, "leaky_relu", lambda v, *_: -v), 0),
    "parametrized": (lambda m, patch: nn.utils.parametrizations.weight_norm(m), 0),
}


@thorough
@pytest.mark.parametrize(("change", "calls"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_followed(change, calls, x, monkeypatch):
    ours, theirs = pair(BatchNormAct, nn.LeakyReLU())
    check(ours, theirs, x)
    for module in (ours, theirs):
        change(module, monkeypatch)
    check(ours, theirs, x, calls)
    monkeypatch.undo()
    check(*pair(BatchNormAct, nn.LeakyReLU()), x)


class TwoBuffers(RunningScaleNorm):
    def __init__(self):
        super().__init__()
        self.register_buffer("divisor", torch.ones(C))

    def forward(self, x):
        return super().forward(x) * self.divisor.rsqrt().view(-1, 1, 1)


@thorough
def test_a_buffer_that_is_written_under_another_name(x):
    ours, theirs = pair(TwoBuffers)
    check(ours, theirs, x)
    for module in (ours, theirs):
        module.divisor = module.power[:]
    check(ours, theirs, x, calls=0)


@thorough
def test_a_parametrized_module_is_freed(x):
    module = converted(BatchNormAct())
    nn.utils.parametrize.register_parametrization(module, "weight", nn.Identity())(x)
    module = weakref.ref(module)
    gc.collect()
    assert module() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_says_what_to_do():
    with pytest.raises(TypeError, match="restore_norms"):
        torch.jit.script(converted(BiasNorm()))


def test_a_hook_on_all_modules_sees_the_children(x):
    (ours, _), seen = pair(BatchNormAct), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        ours(x)
    assert seen == [ours.drop, ours.act, ours]


def with_child(forward, act):
    module = type("PlantedNorm", (nn.Module,), {"forward": forward})()
    module.act = act
    return module


def scaled(x):
    return x / x.abs().mean(-1, keepdim=True)


def hooked(module):
    module.register_forward_hook(negated)
    return module


WRITES = "its forward writes to its input, its state or a view"
SKIPPED = {
    "input": (lambda m, x: scaled(m.act(x)), nn.ReLU(True), WRITES),
    "view of the input": (lambda m, x: scaled(m.act(x[...])), nn.ReLU(True), WRITES),
    "base read later": (lambda m, x: m.act((y := scaled(x))[...]) + y, nn.ReLU(True), WRITES),
    "base returned": (lambda m, x: (m.act((y := scaled(x))[...]), y)[1], nn.ReLU(True), WRITES),
    "reduces": (
        lambda m, x: m.act(scaled(x)),
        nn.Softmax(-1),
        "its child act is no activation, dropout or identity",
    ),
    "weights": (lambda m, x: m.act(scaled(x)), nn.PReLU(), "it has children: act"),
    "hook": (lambda m, x: m.act(scaled(x)), hooked(nn.ReLU()), "its child act has a hook"),
    "no norm": (
        lambda m, x: m.act(x).softmax(-1),
        nn.ReLU(),
        "its forward does not divide by a statistic of its input",
    ),
}


@pytest.mark.parametrize(("forward", "act", "reason"), SKIPPED.values(), ids=SKIPPED)
def test_what_is_skipped(forward, act, reason):
    assert [record[2:] for record in survey_norms(with_child(forward, act))] == [
        ("skipped", reason)
    ]


@thorough
def test_an_activation_that_comes_to_work_in_place_changes_the_input_as_before(x):
    theirs = with_child(lambda m, x: scaled(m.act(x) + 1), nn.ReLU())
    ours, given = converted(theirs), x.detach().clone()
    ours.act.inplace = True
    assert_close(ours(given), theirs(x))
    assert torch.equal(given, x.relu())


@thorough
def test_a_child_that_was_set_to_none(x):
    theirs = with_child(lambda m, x: scaled(x) if m.act is None else m.act(scaled(x)), nn.ReLU())
    theirs.act = None
    check(converted(theirs), theirs, x)


def test_a_mode_that_cannot_be_fused_is_named():
    module = with_child(lambda m, x: scaled(x).sort() if m.training else scaled(x), nn.ReLU())
    (record,) = survey_norms(module)
    assert record.action == "convertible"
    assert "not in training mode, where its forward uses Tensor.sort" in record.reason


def test_inspecting_changes_nothing():
    model = nn.Sequential(*[kind() for kind in KINDS])
    model[0].drop.p = model[1].drop.p = 0.5
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert replace_norms(model, detect=True) == len(KINDS)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_restoring(kind, x):
    ours, theirs = pair(kind)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(twin, copy.deepcopy(theirs), x)
    assert (xnorm.torch.restore_norms(ours), type(ours)) == (1, kind)
    assert vars(ours).keys() == vars(theirs).keys()


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind, x):
    ours, theirs = pair(kind)
    with torch.autocast("cpu"):
        found, expected = ours(x.bfloat16()), theirs(x.bfloat16())
    assert fused_calls(found) == 1
    assert_alike([found], [expected], 0.03)


@thorough
@pytest.mark.parametrize("kind", [BatchNormAct, BiasNorm])
def test_checkpoints_and_a_write_to_the_result(kind, x):
    def dx(module):
        y = checkpoint(lambda x: module(x).add_(1).sin(), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)

    ours, theirs = pair(kind)
    assert_alike(dx(ours), dx(theirs), 2e-5)
    assert_close(ours.state_dict(), theirs.state_dict())


@thorough
def test_compilers_and_transforms_get_the_inherited_forward(x):
    theirs = nn.Sequential(BatchNormAct(), LayerNormAct(), BiasNorm())
    ours = converted(theirs)
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(torch.export.export(ours.eval(), (x,)).module()(x), theirs.eval()(x))
    assert_close(*[torch.func.grad(lambda x, m=m: m(x).sin().sum())(x) for m in (ours, theirs)])
    assert kernel_calls(ours, x) == 1
