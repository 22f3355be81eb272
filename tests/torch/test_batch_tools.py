"""A BatchNorm with steps, under the tools that replace, fold, freeze, name or load one."""

import copy
import io
import pickle

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from torch.nn.utils import fuse_conv_bn_eval, parametrize  # noqa: E402

from tests.support.models import import_timm  # noqa: E402
from tests.support.modules import kernel_calls, randomized, result_and_gradients  # noqa: E402

SHAPE = (3, 4, 5, 6)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(SHAPE)


def models(post="relu"):
    """A convolution, a BatchNorm and a ReLU: with the last two fused, and as PyTorch has them."""
    theirs = nn.Sequential(nn.Conv2d(4, 4, 1), randomized(nn.BatchNorm2d(4)), nn.ReLU())
    ours = nn.Sequential(nn.Conv2d(4, 4, 1), xnorm.torch.BatchNorm2d(4, post=post))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def replacing(make):
    def tool(model):
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                model.set_submodule(path, make(module))
        return model

    return tool


def folded(model):
    found = next(one for one in model.modules() if isinstance(one, nn.BatchNorm2d))
    model[0] = fuse_conv_bn_eval(model[0].eval(), found.eval())
    return replacing(lambda _: nn.Identity())(model)


def frozen_by_timm(model):
    layers = import_timm().layers.norm_act
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    with pytest.MonkeyPatch.context() as patch:  # It takes this class from torchvision.
        patch.setattr(layers, "FrozenBatchNorm2d", DetrFrozenBatchNorm2d)
        return layers.freeze_batch_norm_2d(model)


def on_each(change):
    def tool(model):
        for module in list(model.modules()):
            if isinstance(module, nn.BatchNorm2d):
                change(module)
        return model

    return tool


def with_new_statistics(model):
    torch.optim.swa_utils.update_bn([torch.linspace(-3, 9, 360).view(SHAPE).double()], model)
    return model.eval()


TOOLS = {
    "group norm": replacing(lambda old: nn.GroupNorm(2, old.num_features)),
    "another batch norm": replacing(lambda old: nn.BatchNorm2d(old.num_features, 0.5)),
    "folded": folded,
    "frozen by timm": pytest.param(frozen_by_timm, marks=pytest.mark.thorough),
    "frozen by mode": on_each(lambda one: one.eval().bias.requires_grad_()),
    "synchronized": nn.SyncBatchNorm.convert_sync_batchnorm,
    "update_bn": with_new_statistics,
    "without running statistics": torch.func.replace_all_batch_norm_modules_,
    "hook": on_each(lambda one: one.register_forward_hook(lambda _, __, y: -y)),
    "pre-hook": on_each(lambda one: one.register_forward_pre_hook(lambda _, x: x[0] ** 2)),
    "backward hook": on_each(
        lambda one: one.register_full_backward_hook(lambda _, dx, __: (2 * dx[0],))
    ),
    "forward": on_each(
        lambda one: setattr(one, "forward", lambda x: x * one.weight[0] + one.bias[0])
    ),
    "parametrized": on_each(
        lambda one: parametrize.register_parametrization(one, "bias", nn.Tanh())
    ),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_a_tool_keeps_the_steps(tool, x):
    (ours, theirs), x = (tool(model.double()).double() for model in models()), x.double()
    assert_close(result_and_gradients(ours, x), result_and_gradients(theirs, x))
    y = ours[0](x)
    assert_close(ours[1](y, shortcut=x), (theirs[1](y) + x).relu())
    ours.load_state_dict(ours.state_dict())
    assert_close(*(list(model.state_dict().values()) for model in (ours, theirs)))


def test_a_tool_that_takes_it_for_a_batch_norm_fails():
    model = models()[0].eval()
    for tool in (fuse_conv_bn_eval, lambda _, norm: getattr(norm, "eps", 1e-5)):
        with pytest.raises(TypeError, match="cannot be folded or replaced whole"):
            tool(*model)
    model[1].post = None
    assert model[1].eps == 1e-5


@pytest.mark.thorough
def test_timm_freezes_a_sync_batch_norm(x):
    model = frozen_by_timm(nn.Sequential(xnorm.torch.SyncBatchNorm(4, post="relu")))
    assert_close(model(x), nn.BatchNorm2d(4).eval()(x).relu())


def test_a_replaced_batch_norm_cannot_drop_its_shortcut(x):
    model = replacing(lambda _: nn.Identity())(nn.Sequential(xnorm.torch.BatchNorm2d(4)))
    with pytest.raises(TypeError, match="shortcut"):
        model[0](x, shortcut=x)


@pytest.mark.parametrize("was_converted", [False, True])
def test_steps_that_are_assigned_later(was_converted, x):
    ours, theirs = models(post=None)
    if was_converted:
        ours[1] = copy.deepcopy(theirs[1])
        xnorm.torch.replace_norms(ours, detect=True)
    norm, parameters, seen = ours[1], list(ours.parameters()), []
    norm.register_forward_hook(lambda _, __, y: seen.append(y.min()))
    with pytest.raises(ValueError, match="must be an activation"):
        norm.post = "swish"
    assert isinstance(norm, nn.BatchNorm2d)
    norm.post = "relu"
    assert not isinstance(norm, nn.BatchNorm2d)
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert_close(ours(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert (seen, xnorm.torch.restore_norms(ours), kernel_calls(ours, x)) == ([0, 0], 0, 1)


def test_a_stored_subclass_keeps_its_steps(x):
    class Doubled(xnorm.torch.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x) - 1

    plain, opened = nn.BatchNorm2d(x.shape[1]), object.__new__(Doubled)
    steps = xnorm.torch._Steps("Doubled", "relu")
    opened.__setstate__({**vars(plain), "post": steps, "_modules": {"steps": steps}})
    for run in (opened, torch.jit.trace(opened, x, check_trace=False)):
        torch.testing.assert_close(run(x), 2 * plain(x).relu() - 1)


def test_a_subclass_is_held_explicitly(x):
    class Doubled(xnorm.torch.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match=r"Doubled: .* Use xnorm.torch.NormWithSteps"):
        Doubled(4, post="tanh")
    assert_close(xnorm.torch.NormWithSteps(Doubled(4), "tanh")(x), Doubled(4)(x).tanh())


def test_its_attributes_are_the_child_s(x):
    ours, theirs = models()
    for norm in (ours[1], theirs[1]):
        norm.reset_running_stats()
        norm.weight, norm.running_var = nn.Parameter(torch.arange(4.0)), torch.full([4], 3.0)
        norm.eps, norm.momentum, norm.training = 0.5, 0.25, False
        nn.init.constant_(norm.bias, 0.1)
    assert_close(ours(x), theirs(x))
    assert_close(ours.train()(x), theirs.train()(x))
    assert_close(ours[1].running_mean, theirs[1].running_mean)
    assert (ours[1].num_features, len([*ours.parameters()])) == (4, 4)
    assert repr(ours[1]).startswith("NormWithSteps(\n  post='relu'\n  (norm): BatchNorm2d(4,")


@pytest.mark.parametrize("assign", [False, True])
def test_its_state_dict_is_the_plain_one_s(assign):
    (ours, theirs), (other, _) = models(), models()
    state = ours.state_dict()
    assert list(state) == list(theirs.state_dict())
    assert ours[1].state_dict(keep_vars=True)["weight"] is ours[1].weight
    other.load_state_dict(state, assign=assign)
    assert list(state) == list(theirs.state_dict())
    assert_close(other.state_dict(), state)
    assert (other[1].weight.data_ptr() == ours[1].weight.data_ptr()) == assign
    del state["1.bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*bias"):
        other.load_state_dict(state)


def by_names(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("tensors_of", [nn.Module.state_dict, by_names])
def test_either_name_reaches_a_tensor(tensors_of, x):
    (ours, _), (other, theirs) = models(), models()
    tensors, before = tensors_of(other.eval()), copy.deepcopy(ours.eval().state_dict())
    held = list(map(id, by_names(ours).values()))
    assert_close(torch.func.functional_call(ours, tensors, x), theirs.eval()(x))
    assert list(map(id, by_names(ours).values())) == held
    assert_close(ours.state_dict(), before)
    ours.load_state_dict(tensors)
    assert_close(ours(x), theirs(x))


def exported_and_stored(model):
    torch.export.save(torch.export.export(model, (torch.ones(SHAPE),)), file := io.BytesIO())
    return torch.export.load(file).module()


WAYS = {
    "copied": copy.deepcopy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
    "fx": torch.fx.symbolic_trace,
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "exported": exported_and_stored,
}


@pytest.mark.thorough
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("tool", ["synchronized", "group norm"])
def test_with_a_new_child_it_is_still_copied_and_recorded(tool, way, x):
    torch.compiler.reset()
    ours, theirs = map(TOOLS[tool], models())
    assert_close(way(ours)(x), theirs(x))
