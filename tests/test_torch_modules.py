"""xnorm.torch's modules beside torch.nn's, and `replace_norms` on real models."""

import copy
import importlib
import pickle
import runpy
from pathlib import Path

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
replace_norms = xnorm.torch.replace_norms

MODULES = {
    "layer": ("LayerNorm", [8], {}),
    "layer_2d": ("LayerNorm", [(5, 8)], {"bias": False, "eps": 0.1}),
    "layer_bare": ("LayerNorm", [8], {"elementwise_affine": False}),
    "rms": ("RMSNorm", [8], {}),
    "rms_bare": ("RMSNorm", [8, 0.1, False], {}),
    "group": ("GroupNorm", [2, 6], {}),
    "group_bare": ("GroupNorm", [2, 6], {"affine": False}),
}
SHAPE = (2, 6, 5, 8)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def pair(name, **more):
    """xnorm's module and PyTorch's, with the same random parameters."""
    kind, args, options = MODULES[name]
    ours, theirs = (getattr(home, kind)(*args, **options, **more) for home in (xnorm.torch, nn))
    ours.load_state_dict(randomized(theirs).state_dict())
    return ours, theirs


def result_and_gradients(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


@pytest.mark.parametrize("name", MODULES)
def test_matches_torch_nn(device, name):
    ours, theirs = pair(name, device=device, dtype=torch.float64)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    assert_close(result_and_gradients(ours, x), result_and_gradients(theirs, x))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", ["layer", "rms", "group"])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 2, 3)], ids=["channels_last", "other"])
def test_result_has_pytorchs_strides(name, order):
    ours, theirs = pair(name)
    x = torch.empty_permuted(SHAPE, order).normal_()
    assert_close(ours(x), theirs(x), check_stride=True)


def test_eps_none(dtype):
    dtype = getattr(torch, dtype)
    x = torch.full((2, 8), 1e-8 if dtype == torch.float64 else 3e-4, dtype=dtype)
    ours, theirs = pair("rms", dtype=dtype)
    assert_close(ours(x), theirs(x))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["layer", "rms", "group"])
def test_autocast(device, name):
    ours, theirs = pair(name, device=device)
    x = torch.randn(SHAPE, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert_close(ours(x), theirs(x), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("name", ["layer_bare", "rms_bare", "group"])
def test_wrong_shape(name):
    with pytest.raises(ValueError, match=r"Norm: input.* must .*\(2, 4, 6\)"):
        pair(name)[0](torch.ones(2, 4, 6))


def test_compile_and_export():
    model, x = nn.Sequential(*(pair(n)[0] for n in ["layer", "rms", "group"])), torch.randn(SHAPE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(result_and_gradients(compiled, x), result_and_gradients(model, x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_replacing_keeps_parameters_hooks_modes_and_sharing():
    shared, calls = nn.LayerNorm(8), []
    shared.register_forward_hook(lambda module, *_: calls.append(type(module)))
    inner = nn.Sequential(nn.GroupNorm(2, 6).eval(), shared)
    model = randomized(nn.Sequential(shared, nn.RMSNorm(8), inner)).double()
    x = torch.randn(SHAPE, dtype=torch.float64)
    expected, before = model(x), model.state_dict(keep_vars=True)

    assert replace_norms(model) == 3
    assert_close(model(x), expected)
    assert calls == [nn.LayerNorm] * 2 + [xnorm.torch.LayerNorm] * 2
    assert (type(model[1]), type(inner[0])) == (xnorm.torch.RMSNorm, xnorm.torch.GroupNorm)
    assert (model[1].training, inner[0].training) == (True, False)
    assert model[0] is inner[1]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert replace_norms(model) == 0


def test_model_that_is_itself_a_norm():
    model = nn.LayerNorm(8)
    assert replace_norms(model) == 1
    assert type(pickle.loads(pickle.dumps(model))) is xnorm.torch.LayerNorm


def test_customized_norms_are_left_alone():
    class ChannelsFirst(nn.LayerNorm):
        pass

    patched = nn.LayerNorm(8)
    patched.forward = torch.neg
    assert replace_norms(nn.Sequential(ChannelsFirst(8), patched)) == 0


def transformers_class(name):
    pytest.importorskip("transformers")
    family = name.removesuffix("RMSNorm").removesuffix("LayerNorm").lower()
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


@pytest.mark.parametrize("name", ["LlamaRMSNorm", "T5LayerNorm", "GemmaRMSNorm"])
def test_transformers_classes(name):
    kind = transformers_class(name)
    theirs, x = randomized(kind(8, eps=0.01)), torch.randn(3, 8)
    ours, random_state = copy.deepcopy(theirs), torch.get_rng_state()
    assert replace_norms(ours) == 0
    assert replace_norms(ours, rms_types=[kind]) == 1
    assert type(ours) is xnorm.torch.RMSNorm
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(result_and_gradients(ours, x), result_and_gradients(theirs, x))
    # With mixed dtypes, each class has a rule of its own for the result's.
    assert_close(ours(x.bfloat16()), theirs(x.bfloat16()), rtol=0.02, atol=0.02)
    assert_close(ours.bfloat16()(x), theirs.bfloat16()(x), rtol=0.02, atol=0.02)
    ours.reset_parameters()
    assert torch.equal(ours.weight, kind(8).weight.bfloat16())


def test_model_on_the_meta_device():
    kind = transformers_class("GemmaRMSNorm")
    with torch.device("meta"):
        model = kind(8)
        assert replace_norms(model, rms_types=[kind]) == 1
    assert (model.weight_offset, model.weight.device.type) == (1, "meta")


IMPOSTORS = {
    "centers": (lambda m, x: torch.layer_norm(x, [8], m.weight, eps=m.eps), "compute an RMSNorm"),
    "eps_outside": (
        lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps),
        "compute an RMSNorm",
    ),
    "ignores_weight": (lambda m, x: torch.rms_norm(x, [8], eps=m.eps), "compute an RMSNorm"),
    "gated": (lambda m, x, gate=None: torch.rms_norm(x, [8], m.weight, m.eps), "take one input"),
    "channels_first": (lambda m, x: x * m.weight[:, None], "accept an input of shape"),
}


@pytest.mark.parametrize(("forward", "need"), IMPOSTORS.values(), ids=IMPOSTORS)
def test_mismatch_leaves_the_model_unchanged(forward, need):
    kind = type("Impostor", (nn.Module,), {"forward": forward, "eps": 1e-6})
    model = nn.Sequential(nn.LayerNorm(8), kind())
    model[1].weight = nn.Parameter(torch.ones(8))
    with pytest.raises(ValueError, match=rf"replace_norms: 1 \(Impostor\) must {need}"):
        replace_norms(model, rms_types=[kind])
    assert [type(module) for module in model] == [nn.LayerNorm, kind]
    assert model[1].weight.eq(1).all()


@pytest.mark.parametrize("rms_types", [nn.Linear, "LlamaRMSNorm", [int]])
def test_rms_types_must_be_classes(rms_types):
    with pytest.raises(TypeError, match="rms_types must be a sequence of module classes"):
        replace_norms(nn.LayerNorm(8), rms_types=rms_types)


def test_distilgpt2_example():
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/replace_norms_gpt2.py"))
    replaced, original, swapped = example["main"]()
    assert replaced == 13
    assert_close(swapped.logits, original.logits, rtol=0, atol=1e-3)
    assert_close(swapped.losses, original.losses, rtol=0, atol=1e-4)
    assert original.losses[-1] < original.losses[0] - 0.1
