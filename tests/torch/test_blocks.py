"""Gated residuals, dropout, RoPE and block formats on tensors, and against others' code."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import xnorm.torch
from tests.support.formats import FORMATS, varied
from tests.support.ways_torch import Calling, Tagged, compiled
from xnorm import _generic, post

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(results, inputs):
    loss = sum(result.double().sin().sum() for result in results)
    return *results, *torch.autograd.grad(loss, inputs)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["y", "total", "both"])
@pytest.mark.parametrize("trained", [[0], [1], [2], [0, 1, 2]], ids=["x", "r", "gate", "all"])
def test_the_gradients_of_a_gated_residual(used, trained):
    x, residual, gate = inputs = [t.detach() for t in leaves((3, 5, 8), (3, 5, 8), (3, 1, 8))]
    inputs = [inputs[i].requires_grad_() for i in trained]
    ours = xnorm.add_layer_norm(x, residual, pre=[post.tanh(), post.multiply(gate)])
    total = x.tanh() * gate + residual
    theirs = functional.layer_norm(total, (8,)), total
    assert_close(*(with_gradients([each[i] for i in used], inputs) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("steps", "trains_gate", "keeps_x"),
    [
        (lambda gate: [post.dropout(0.5, 1), post.multiply(gate)], False, False),
        (lambda gate: [post.dropout(0.5, 1), post.add(gate)], True, False),
        (lambda gate: [post.dropout(0.5, 1), post.multiply(gate)], True, True),
        (lambda gate: lambda v: v * torch.tanh(gate), True, True),
        (lambda gate: lambda v: (v + gate) * v, False, True),
        (lambda gate: lambda v: torch.where(v > gate, v, 0.0), False, True),
    ],
)
def test_x_is_kept_only_if_a_slope_reads_it(steps, trains_gate, keeps_x):
    (x, gate), (residual,) = leaves((3, 8), (8,), dtype=torch.float32), leaves((3, 8))
    inputs, kept = [x, residual, gate][: 2 + trains_gate], []
    pre = steps(gate.requires_grad_(trains_gate))
    with mock.patch.object(_generic, "evaluate", side_effect=AssertionError):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            results = xnorm.add_rms_norm(x, residual, pre=pre)
        found = with_gradients(results, inputs)
    assert any(t is x for t in kept) == keeps_x
    apart = xnorm.add_rms_norm(xnorm.elementwise(x.double(), pre), residual)
    assert_close(found, with_gradients(apart, inputs), rtol=1e-5, atol=1e-5, check_dtype=False)


def dropping(x):
    """The total is the dropped x."""
    return xnorm.add_rms_norm(x, torch.zeros_like(x), pre=post.dropout(0.5))[1]


def test_manual_seed_decides_the_masks():
    x, step, runs = torch.ones(200), post.dropout(0.5), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([xnorm.elementwise(x, step) for _ in range(2)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(*runs[0])


WRAPPERS = {
    "eager": lambda f: f,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
    "compile": compiled,
    "export": lambda f: torch.export.export(Calling(f), (torch.ones(3, 4, 50),)).module(),
    "compiled checkpoint": lambda f: compiled(lambda x: checkpoint(f, x, use_reentrant=False)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_call_draws_a_mask_that_its_backward_pass_keeps(wrapper):
    run = WRAPPERS[wrapper](lambda x: torch.stack([dropping(x[0]), dropping(x[0])]) * x[1:])
    x, masks = torch.ones(3, 4, 50, requires_grad=True), []
    for _ in range(2):
        y, x.grad = run(x), None
        y.sum().backward()
        assert_close(x.grad, torch.cat([y.sum(0, keepdim=True), y]))
        masks += map(str, y.tolist())
    assert len(set(masks)) == 4


def test_a_step_that_a_function_uses_twice_draws_two_masks():
    step = post.dropout(0.5)
    y = xnorm.elementwise(torch.ones(200), lambda v: step(v) - step(v))
    assert y.unique().tolist() == [-2, 0, 2]


def test_steps_before_a_float64_residual_are_differentiated_in_float64():
    (x,), (residual, gate) = leaves((3, 8), dtype=torch.float32), leaves((3, 8), (8,))
    _, total = xnorm.add_rms_norm(x, residual, pre=post.multiply(gate))
    ours, theirs = (with_gradients([t], [gate]) for t in (total, x * gate + residual))
    assert_close(ours, theirs, rtol=1e-13, atol=1e-13)


def test_vmap_draws_as_its_randomness_says():
    x = torch.ones(2, 100)
    assert torch.equal(*torch.vmap(dropping, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropping, randomness="different")(x))


def test_a_dtype_that_pytorch_lacks_is_refused():
    with pytest.raises(TypeError, match=r"has no dtype float4_e2m1fn\. .* uint8 tensor as out"):
        xnorm.rms_norm(torch.ones(2, 16), dtype="float4_e2m1fn", dynamic_scale=16)


@pytest.mark.parametrize("kind", [xnorm.torch.LayerNorm, xnorm.torch.RMSNorm])
def test_a_module_drops_x_in_training_beside_a_residual(kind):
    module, plain = kind(64, dropout=0.25), kind(64)
    x, residual = torch.ones(50, 64, requires_grad=True), torch.randn(50, 64)
    y, total = module(x, residual=residual)
    (mask,) = torch.autograd.grad(total.sum(), x)
    assert_close(mask.unique(), torch.tensor([0, 4 / 3]))
    assert (mask == 0).double().mean() == pytest.approx(0.25, abs=0.03)
    assert_close((y, total), plain(mask, residual=residual))
    assert_close(module(residual), plain(residual))
    assert_close(module.eval()(x, residual=residual), plain(x, residual=residual))
    assert "dropout=0.25" in repr(copy.deepcopy(module))
    with pytest.raises(ValueError, match="must"):
        kind(64, dropout=1.0)


@pytest.mark.parametrize("kind", [xnorm.torch.LayerNorm, xnorm.torch.RMSNorm])
def test_a_module_takes_any_steps(kind):
    x, alpha, z = inputs = leaves((3, 8), (8,), (3, 8))
    y = (kind(8, dtype=x.dtype)(x) * alpha).tanh() * functional.silu(z)
    expected = with_gradients([y], inputs)
    for steps in ([post.multiply(alpha), "tanh"], lambda v: torch.tanh(v * alpha)):
        y = kind(8, post=steps, dtype=x.dtype)(x, gate=z)
        assert_close(with_gradients([y], inputs), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 6])
def test_the_rotation_is_that_of_onnx(interleaved, width):
    x, (cos, sin) = torch.randn(2, 3, 5, 16), torch.randn(2, 2, 5, width // 2)
    step = post.rotate(cos[:, None], sin[:, None], interleaved=interleaved, width=width)
    expected = pytest.importorskip("torch.onnx.ops").rotary_embedding(
        x, cos, sin, interleaved=interleaved, rotary_embedding_dim=width
    )
    assert_close(xnorm.elementwise(x, step), expected)


def tiny(name):
    """Norms with weights of 1, or small projections, would hide most mistakes."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 99}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, initializer_range=0.3, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def test_qk_norm_and_rope_train_as_in_qwen3():
    decoder = tiny("qwen3").model
    attention, (x,) = decoder.layers[0].self_attn, leaves((2, 7, 32), dtype=torch.float32)
    tables = [t.requires_grad_() for t in decoder.rotary_emb(x, torch.arange(7)[None])]
    step = post.rotate(*(table[:, :, None] for table in tables))
    q, k, v = (getattr(attention, f"{name}_proj")(x).unflatten(-1, (-1, 16)) for name in "qkv")
    q = xnorm.rms_norm(q, attention.q_norm.weight, post=step)
    k = xnorm.rms_norm(k, attention.k_norm.weight, post=step)
    heads = (t.transpose(1, 2) for t in (q, k, v))
    heads = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    ours, theirs = attention.o_proj(heads.transpose(1, 2).flatten(2)), attention(x, tables, None)[0]
    inputs = [x, *tables, *attention.parameters()]
    assert_close(*(with_gradients([y], inputs) for y in (ours, theirs)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_the_fused_model_generates_the_original_s_tokens(name, capsys):
    model, prompt = tiny(name), torch.randint(99, (2, 6))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/fuse_llama.py"))
    tokens = example["compare"](model, prompt, 12)
    expected = model.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=None)
    assert torch.equal(tokens, expected[:, 6:])
    assert len(tokens.unique()) > 5
    printed = capsys.readouterr().out
    assert printed.count("12 tokens in") == 2
    assert float(printed.split()[-1]) < 1e-3


def keywords(name):
    dtype, scale_dtype, block = FORMATS[name]
    if (dtype := getattr(torch, dtype + "_x2" * ("4" in name), None)) is None:
        pytest.skip("float4 came with PyTorch 2.8")
    return {"dtype": dtype, "scale_dtype": getattr(torch, scale_dtype), "dynamic_scale": block}


def assert_same_bytes(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.view(torch.uint8), theirs.view(torch.uint8))


def torchao(module):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{module}")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def x(request):
    return torch.from_numpy(varied(np.random.default_rng(0), (130, 160))).to(request.param)


@pytest.mark.parametrize("name", ["MXFP8", "MXFP4"])
def test_the_bits_of_mx_are_torchao_s(name, x):
    mx, options = torchao("mx_tensor"), keywords(name)
    scales, y = mx.to_mx(x, options["dtype"], 32, mx.ScaleCalculationMode.RCEIL)
    assert_same_bytes(xnorm.elementwise(x, None, **options), (y, scales))
    tiled = xnorm.elementwise(x, None, scale_layout="128x4", **options)
    assert_same_bytes(tiled, (y, torchao("utils").to_blocked(scales.view(torch.uint8))))


@pytest.mark.parametrize("overall", [None, 8.0])
def test_the_bits_of_nvfp4_are_torchao_s(overall, x):
    steps, overall = (
        (None, None) if overall is None else (post.divide(overall), torch.tensor(overall))
    )
    scales, y = torchao("nvfp4_tensor").nvfp4_quantize(x, 16, overall)
    assert_same_bytes(xnorm.elementwise(x, steps, **keywords("NVFP4")), (y, scales))


@pytest.mark.parametrize("name", ["MXFP8", "NVFP4"])
def test_a_compiled_call_gives_the_same_bytes_and_the_total_s_gradient(name):
    def block(x, residual):
        return xnorm.add_rms_norm(x, residual, scale_layout="128x4", **options)

    options, run = keywords(name), compiled(block, dynamic=True)
    for rows in (3, 130):
        inputs = leaves((rows, 104), (rows, 104), dtype=torch.float32)
        y, total, scales = run(*inputs)
        assert_same_bytes((y, total, scales), block(*inputs))
        assert_close(torch.autograd.grad(total, inputs, total), (total, total))


@pytest.mark.parametrize("name", ["MXFP8", "NVFP4"])
@pytest.mark.parametrize("way", ["eager", "compiled", "subclass"])
def test_a_gradient_through_small_scales_is_refused(name, way):
    def scales(x):
        return xnorm.rms_norm(x, **options)[1].float()

    options, (x,) = keywords(name), leaves((3, 64), dtype=torch.float32)
    run = compiled(scales) if way == "compiled" else scales
    found = run(x.as_subclass(Tagged) if way == "subclass" else x)
    assert_close(found.as_subclass(torch.Tensor), scales(x.detach()))
    with pytest.raises(RuntimeError, match="no derivative with dynamic_scale"):
        found.sum().backward()


@pytest.mark.parametrize("dtype", ["uint8", "float4_e2m1fn_x2"])
def test_a_compiled_call_fills_the_caller_s_bytes(dtype):
    def block(x, out, scale_out):
        xnorm.rms_norm(x, out=out, scale_out=scale_out, **options)

    x, options = torch.randn(3, 64), keywords("NVFP4")
    buffers = torch.zeros(3, 32, dtype=torch.uint8), torch.zeros(4, 3, dtype=torch.uint8).T
    compiled(block)(x, buffers[0].view(getattr(torch, dtype)), buffers[1])
    assert_same_bytes([b.contiguous() for b in buffers], xnorm.rms_norm(x, **options))
