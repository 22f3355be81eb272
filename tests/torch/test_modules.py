"""xnorm.torch's modules beside torch.nn's, and `replace_norms` on real models."""

import copy
import importlib
import io
import pickle
import pickletools
import runpy
from pathlib import Path

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
replace_norms, restore_norms = xnorm.torch.replace_norms, xnorm.torch.restore_norms
silu = nn.functional.silu

from tests.support.modules import converted, kernel_calls  # noqa: E402

pytestmark = pytest.mark.thorough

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
    # Until it had a fused operation, PyTorch's RMSNorm kept any memory order.
    same = name != "rms" or hasattr(torch.ops.aten, "_fused_rms_norm")
    assert_close(ours(x), theirs(x), check_stride=same)


@pytest.mark.parametrize("shape", [(4,), [4], torch.Size([4])])
@pytest.mark.parametrize("library", [torch.Tensor.clone, torch.Tensor.numpy])
def test_pytorchs_argument_order_is_refused(shape, library):
    x, weight = library(torch.randn(2, 4)), library(torch.ones(4))
    with pytest.raises(TypeError, match=r"rms_norm: weight .* normalized_shape"):
        xnorm.rms_norm(x, shape, weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weight", [[2], [4.0], (4, 4, 4, 4)])
def test_a_weight_that_is_no_shape_is_taken(weight):
    assert xnorm.rms_norm(torch.ones(2, 4), weight, eps=0).eq(weight[0]).all()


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


FUSED = {
    "layer": lambda **options: xnorm.torch.LayerNorm(8, **options),
    "channels": lambda **options: xnorm.torch.LayerNorm(6, channel_axis=1, **options),
    "rms": lambda **options: xnorm.torch.RMSNorm(8, 1e-3, weight_offset=1, **options),
    "group": lambda **options: xnorm.torch.GroupNorm(2, 6, **options),
}
UNFUSED = {
    "layer": lambda x, weight, bias: torch.layer_norm(x, [8], weight, bias),
    "channels": lambda x, *affine: torch.layer_norm(x.movedim(1, 3), [6], *affine).movedim(3, 1),
    "rms": lambda x, weight: torch.rms_norm(x, [8], weight + 1, 1e-3),
    "group": lambda x, weight, bias: torch.group_norm(x, 2, weight, bias),
}


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, residual, gate):
        if isinstance(self.norm, nn.GroupNorm):
            return self.norm(x + residual, gate=gate), x + residual
        return self.norm(x, residual=residual, gate=gate)


@pytest.mark.parametrize(
    "how", ["eager", "fx", pytest.param("compile", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", FUSED)
def test_activation_residual_and_gate(device, name, how):
    block = Block(randomized(FUSED[name](post="gelu", device=device, dtype=torch.float64)))
    inputs = [torch.randn(SHAPE, device=device).double().requires_grad_() for _ in range(3)]
    total = inputs[0] + inputs[1]
    y = nn.functional.gelu(UNFUSED[name](total, *block.parameters())) * silu(inputs[2])

    def with_gradients(y, total):
        loss = y.sin().sum() + total.cos().sum()
        return y, total, torch.autograd.grad(loss, [*inputs, *block.parameters()])

    assert kernel_calls(block, *inputs) == 1
    run = torch.fx.symbolic_trace(block) if how == "fx" else block
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if how == "compile" else run
    assert_close(with_gradients(*run(*inputs)), with_gradients(y, total))


@pytest.mark.parametrize("name", FUSED)
def test_a_gate_alone(name):
    module, (x, z) = randomized(FUSED[name]()), torch.randn(2, *SHAPE)
    assert_close(module(x, gate=z), UNFUSED[name](x, *module.parameters()) * silu(z))


def test_every_activation_has_pytorchs_operations():
    post, x = xnorm.post, torch.randn(16, 8, dtype=torch.float64)
    steps = [post.relu(0.1), post.silu(2), post.elu(2), post.softplus(2), post.clip(None, 0.5)]
    for step in [*post.ACTIVATIONS, *steps, post.linear(2, 3), post.pow(3)]:
        model = nn.Sequential(xnorm.torch.RMSNorm(8, post=step, dtype=x.dtype))
        assert_close(torch.fx.symbolic_trace(model)(x), model(x), equal_nan=True)


def test_options_show_and_start_as_the_identity():
    layer, rms = FUSED["channels"](post="silu"), FUSED["rms"](post=xnorm.post.relu(0.5))
    assert layer.extra_repr().endswith(", post='silu', channel_axis=1")
    assert repr(rms).endswith(", post=post.relu(0.5), weight_offset=1.0)")
    assert rms.weight.eq(0).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: FUSED["layer"](post="swish"), ValueError, "post must be an activation"),
        (lambda: FUSED["group"](post=nn.SiLU), TypeError, "SiLU without its parentheses"),
        (lambda: FUSED["rms"](post=xnorm.post.relu), TypeError, "relu without its parentheses"),
        (lambda: FUSED["rms"](post=["relu", 1]), TypeError, "post must hold steps.* got int"),
        (lambda: xnorm.torch.RMSNorm(8, weight_offset="1"), TypeError, "must be a number"),
        (lambda: FUSED["layer"](channel_axis=1.0), TypeError, "channel_axis must be an int"),
        (lambda: xnorm.torch.LayerNorm([2, 3], channel_axis=1), ValueError, "be one number"),
        (lambda: FUSED["channels"]()(torch.ones(2, 8, 6)), ValueError, "6 channels along axis 1"),
    ],
)
def test_bad_options(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["layer", "channels", "group"])
def test_a_bare_module_exports_to_onnx_by_tracing(name):
    """This exporter has no translation of PyTorch's own RMSNorm."""
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    module, x = randomized(FUSED[name](post="relu")), torch.randn(SHAPE)
    torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"])
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["built", "assigned", "unpickled"])
def test_an_encoder_layer_applies_the_activation_in_inference(how):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True).eval()
    x = torch.randn(2, 3, 4)
    expected = layer(x).relu()
    layer.norm2 = xnorm.torch.LayerNorm(4, post="relu" if how == "built" else None).eval()
    if how == "assigned":
        layer.norm2.post = "relu"
    elif how == "unpickled":
        vars(layer.norm2)["post"] = "relu"  # as an earlier release stored it
        layer = pickle.loads(pickle.dumps(layer))
    with torch.no_grad():
        assert_close(layer(x), expected)
    assert list(layer.norm2.state_dict()) == ["weight", "bias"]


class Detected(nn.LayerNorm):
    pass


NORMS = {
    "layer": lambda: nn.LayerNorm(8),
    "group": lambda: nn.GroupNorm(2, 6),
    "instance": lambda: nn.InstanceNorm2d(6, affine=True),
    "detected": lambda: Detected(8),
}


@pytest.mark.parametrize("name", NORMS)
def test_per_sample_gradients(name):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    theirs, x = randomized(NORMS[name]()), torch.randn(SHAPE)
    ours = converted(theirs)
    for module in (ours, theirs):
        call_for_per_sample_grads(module)(x).sin().sum().backward()
    assert_close(*([p.grad_sample for p in module.parameters()] for module in (ours, theirs)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*NORMS, "batch"])
def test_quantization_needs_the_norms_restored(name):
    from torch.ao import quantization

    def quantized(model):
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model.eval())
        prepared(x)
        return quantization.convert(prepared)(x)

    norm, x = NORMS.get(name, lambda: nn.BatchNorm2d(6))(), torch.randn(SHAPE)
    theirs = nn.Sequential(quantization.QuantStub(), norm, quantization.DeQuantStub())
    ours = converted(theirs)
    with pytest.raises(TypeError, match=r"quantized tensor.*restore_norms"):
        quantized(ours)
    if name != "detected":  # PyTorch quantizes no subclass
        restore_norms(ours)
        assert_close(quantized(ours), quantized(theirs))


@pytest.mark.parametrize("name", [*NORMS, "rms"])
def test_a_complex_tensor_goes_to_pytorch(name):
    theirs, x = NORMS.get(name, lambda: nn.RMSNorm(8))(), torch.randn(SHAPE) * 1j

    def outcome(module):
        try:
            return repr(module(x))
        except RuntimeError as error:
            return str(error)

    assert outcome(converted(theirs)) == outcome(theirs)


def test_compile_and_export():
    model, x = nn.Sequential(*(pair(n)[0] for n in ["layer", "rms", "group"])), torch.randn(SHAPE)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(result_and_gradients(compiled, x), result_and_gradients(model, x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


class ThenFunction(nn.Sequential):
    def forward(self, x):
        return xnorm.l2_normalize(super().forward(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_originals_and_compile_the_kernels(strict):
    norms = [make() for make in NORMS.values()]
    theirs, x = ThenFunction(*norms, nn.RMSNorm(8), nn.BatchNorm2d(6)), torch.randn(SHAPE)
    ours = converted(theirs)
    programs = [torch.export.export(model, (x,), strict=strict) for model in (ours, theirs)]
    assert programs[0].state_dict.keys() == programs[1].state_dict.keys()
    graphs = [program.graph for program in programs]
    found, expected = ([str(n.target) for n in g.nodes if n.op != "placeholder"] for g in graphs)
    assert found == expected
    assert found.count("xnorm.norm.default") == 1

    torch.compiler.reset()
    torch.compile(ours, fullgraph=True, backend=lambda one, _: graphs.append(one.graph) or one)(x)
    assert sum("xnorm" in str(node.target) for node in graphs[-1].nodes) == 7


@pytest.mark.parametrize("detected", [False, True])
def test_a_converted_group_norm_has_pytorchs_strides_on_cuda(detected, monkeypatch):
    """On fake tensors, which need no GPU, except in `contiguous`."""
    standard = torch.contiguous_format
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda t: t.clone(memory_format=standard))
    theirs = (type("Own", (nn.GroupNorm,), {}) if detected else nn.GroupNorm)(2, 6, affine=False)
    ours = converted(theirs)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(SHAPE, device="cuda", memory_format=torch.channels_last)
        assert kernel_calls(ours, x) == 1
        assert ours(x).stride() == theirs(x).stride()


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm1d"])
def test_fx_refuses_a_bare_module(name):
    with pytest.raises(TypeError, match="Put it in a Sequential"):
        torch.fx.symbolic_trace(converted(getattr(nn, name)(8)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_needs_the_norms_restored():
    model, x = converted(nn.Sequential(nn.LayerNorm(8), nn.BatchNorm2d(6))), torch.randn(SHAPE)
    with pytest.raises(TypeError, match="restore_norms"):
        torch.jit.script(model)
    restore_norms(model)
    assert_close(torch.jit.script(model)(x), model(x))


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


def test_restoring_leaves_modules_that_were_built_as_xnorms():
    model = nn.Sequential(nn.LayerNorm(8), xnorm.torch.LayerNorm(8), nn.GroupNorm(2, 6))
    assert (replace_norms(model), restore_norms(model), restore_norms(model)) == (2, 2, 0)
    assert list(map(type, model)) == [nn.LayerNorm, xnorm.torch.LayerNorm, nn.GroupNorm]


def test_restoring_under_a_parametrization():
    module = converted(nn.LayerNorm(8))
    nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
    x = torch.randn(SHAPE)
    y = module(x)
    assert (kernel_calls(module, x), restore_norms(module), kernel_calls(module, x)) == (1, 1, 0)
    assert_close(module(x), y)


@pytest.mark.filterwarnings("ignore:replace_norms converted none")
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
    with pytest.warns(UserWarning, match="detect=True would convert 1"):
        assert replace_norms(ours) == 0
    assert replace_norms(ours, rms_types=[kind]) == 1
    assert isinstance(ours, kind)
    assert type(ours) is type(converted(theirs))
    assert kernel_calls(ours, x) == 1
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(result_and_gradients(ours, x), result_and_gradients(theirs, x))
    # With mixed dtypes, each class has a rule of its own for the result's.
    assert_close(ours(x.bfloat16()), theirs(x.bfloat16()), rtol=0.02, atol=0.02)
    assert_close(ours.bfloat16()(x), theirs.bfloat16()(x), rtol=0.02, atol=0.02)


def released_gemma(size):
    """A GemmaRMSNorm as stored format 1 has it."""
    module = transformers_class("GemmaRMSNorm")(size)
    module.__class__ = xnorm.torch.RMSNorm
    vars(module).update(normalized_shape=(size,), elementwise_affine=True)
    vars(module).update(weight_offset=1.0, result_dtype="input")
    return module


@pytest.mark.parametrize("how", ["detect", "rms_types", "released", "built"])
def test_jagged_batch_keeps_the_weight_offset(how):
    kind = transformers_class("GemmaRMSNorm")
    module = {
        "detect": lambda: converted(kind(2)),
        "rms_types": lambda: converted(kind(2), rms_types=[kind]),
        "released": lambda: released_gemma(2),
        "built": lambda: xnorm.torch.RMSNorm(2, weight_offset=1),
    }[how]()
    nn.init.constant_(module.weight, 0.25)
    row, expected = torch.tensor([[3.0, 4.0]]), torch.tensor([[1.0607, 1.4142]])
    batch = torch.nested.nested_tensor([row, torch.ones(3, 2)], layout=torch.jagged)
    assert_close([module(batch)[0], module(row)], [expected] * 2, rtol=0, atol=1e-4)


def test_pickles_name_only_public_modules():
    kind = transformers_class("LlamaRMSNorm")
    fused = xnorm.torch.GroupNorm(2, 6, post=xnorm.post.relu(0.1))
    model = nn.Sequential(fused, converted(kind(8)), xnorm.torch.LayerNorm(8, post="relu"))
    data, x = pickle.dumps(model), torch.randn(SHAPE)
    words = [str(argument) for _, argument, _ in pickletools.genops(data)]
    assert {word for word in words if word.startswith("xnorm")} == {"xnorm.torch", "xnorm.post"}
    assert list(map(type, pickle.loads(data))) == list(map(type, model))
    assert torch.equal(pickle.loads(data)(x), model(x))


def test_model_on_the_meta_device():
    kind = transformers_class("GemmaRMSNorm")
    with torch.device("meta"):
        model = kind(8)
        assert replace_norms(model, rms_types=[kind]) == 1
    assert (xnorm.torch.survey_norms(model)[0].reason, model.weight.is_meta) == (
        "rms_norm, 1 + weight",
        True,
    )


IMPOSTORS = {
    "centers": (lambda m, x: torch.layer_norm(x, [8], m.weight, eps=m.eps), "computes layer_norm"),
    "eps_outside": (
        lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps),
        "none of xnorm's norms",
    ),
    "clamps": (lambda m, x: torch.rms_norm(x, [8], m.weight, m.eps).clamp(-99, 99), "clamps"),
}


@pytest.mark.parametrize(("forward", "need"), IMPOSTORS.values(), ids=IMPOSTORS)
def test_mismatch_leaves_the_model_unchanged(forward, need):
    kind = type("Impostor", (nn.Module,), {"forward": forward, "eps": 1e-6})
    model = nn.Sequential(nn.LayerNorm(8), kind())
    model[1].weight = nn.Parameter(torch.ones(8))
    with pytest.raises(
        ValueError, match=rf"replace_norms: 1 \(Impostor\) must be an RMSNorm, but .*{need}"
    ):
        replace_norms(model, rms_types=[kind])
    assert [type(module) for module in model] == [nn.LayerNorm, kind]
    assert model[1].weight.eq(1).all()


@pytest.mark.parametrize("rms_types", [nn.Linear, "LlamaRMSNorm", [int]])
def test_rms_types_must_be_classes(rms_types):
    with pytest.raises(TypeError, match="rms_types must be a sequence of module classes"):
        replace_norms(nn.LayerNorm(8), rms_types=rms_types)


def test_distilgpt2_example():
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/replace_norms_gpt2.py"))
    replaced, original, swapped = example["main"]()
    assert replaced == 13
    assert_close(swapped.logits, original.logits, rtol=0, atol=1e-3)
    assert_close(swapped.losses, original.losses, rtol=0, atol=1e-4)
    assert original.losses[-1] < original.losses[0] - 0.1
