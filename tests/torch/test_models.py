"""Whole models of transformers, diffusers and timm: converted, stored, compiled and restored."""

import copy
import functools
import io
from types import SimpleNamespace

import pytest

import xnorm
from tests.support.processes import run

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn
replace_norms, restore_norms = xnorm.torch.replace_norms, xnorm.torch.restore_norms

from tests.support import models  # noqa: E402
from tests.support.modules import assert_alike, converted, kernel_calls  # noqa: E402

pytestmark = pytest.mark.thorough

NORMS = {
    "llama": 3,
    "qwen3": 5,
    "gemma": 3,
    "cohere": 4,
    "mamba2": 3,
    "t5": 7,
    "convnext": 5,
    "unet": 19,
    "dit": 3,
    "timm_convnext": 9,
}
"""How many each model has. Each runs once."""


@functools.cache
def built(name):
    pytest.importorskip("diffusers")
    theirs, x = models.build(name)
    return SimpleNamespace(name=name, theirs=theirs, ours=converted(theirs), x=x, y=theirs(x))


@pytest.fixture(params=NORMS)
def case(request):
    return built(request.param)


def assert_same_result(y, case):
    assert_alike([y], [case.y], 1e-4)


def gradient(model, x):
    loss = model(x).sin().sum()
    parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def test_converts_wholly(case):
    survey = xnorm.torch.survey_norms(case.ours)
    assert [record.action for record in survey] == ["converted"] * NORMS[case.name]
    assert kernel_calls(case.ours, case.x) == NORMS[case.name]
    assert_same_result(case.ours(case.x), case)
    assert_alike([gradient(case.ours, case.x)], [gradient(case.theirs, case.x)], 1e-4)
    torch.testing.assert_close(case.ours.state_dict(), case.theirs.state_dict(), rtol=0, atol=0)


def test_deep_copies_and_restores(case):
    model = copy.deepcopy(case.ours)
    assert kernel_calls(model, case.x) == restore_norms(model) == NORMS[case.name]
    for ours, theirs in zip(model.modules(), case.theirs.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert torch.equal(model(case.x), case.y)


def test_pickles_into_a_new_process(tmp_path):
    cases = map(built, NORMS)
    torch.save([(c.ours, c.x, c.ours(c.x)) for c in cases], tmp_path / "models.pt")
    printed = run(
        f"""
        import logging
        logging.disable(logging.WARNING)  # the models' libraries log as they are imported
        import torch
        from tests.support.models import import_timm
        import_timm()
        loaded = torch.load({str(tmp_path / "models.pt")!r}, weights_only=False)
        from tests.support.modules import kernel_calls
        for model, x, y in loaded:
            torch.testing.assert_close(model(x), y)
            print(kernel_calls(model, x))
    """
    )
    assert list(map(int, printed.split())) == list(NORMS.values())


def xnorm_nodes(graph):
    return sum("xnorm" in str(node.target) for node in graph.nodes if node.op == "call_function")


def test_compiles_whole(case):
    counts = []

    def counting(module, inputs):
        counts.append(xnorm_nodes(module.graph))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    torch._dynamo.reset()
    assert_same_result(torch.compile(case.ours, fullgraph=True, backend=counting)(case.x), case)
    assert counts == [NORMS[case.name]]


def test_exports(case):
    program = torch.export.export(case.ours, (case.x,))
    assert xnorm_nodes(program.graph) == 0
    assert_same_result(program.module()(case.x), case)


def run_onnx(data, x):
    session = pytest.importorskip("onnxruntime").InferenceSession(data)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def onnx_model(model, x, dynamo):
    pytest.importorskip("onnxscript")
    if dynamo:
        return torch.onnx.export(model, (x,), optimize=False, verbose=False).model_proto
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
    return pytest.importorskip("onnx").load_from_string(file.getvalue())


def test_exports_to_onnx(case):
    proto = onnx_model(case.ours, case.x, dynamo=True)
    assert_same_result(run_onnx(proto.SerializeToString(), case.x), case)


TRACERS = {
    "onnx": lambda model, x: [node.op_type for node in onnx_model(model, x, True).graph.node],
    "old_onnx": lambda model, x: [node.op_type for node in onnx_model(model, x, False).graph.node],
    "jit": lambda model, x: [n.kind() for n in torch.jit.trace(model, x).inlined_graph.nodes()],
    "fx": lambda model, x: [node.target for node in IntoNorms().trace(model).nodes],
}


class IntoNorms(torch.fx.Tracer):
    """torch.nn's own classes are otherwise leaves, which show no operations to compare."""

    def is_leaf_module(self, module, path):
        return False


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_tracers_see_the_original_s_graph(tracer):
    gemma, convnext = built("gemma").theirs.model, built("convnext").theirs.model
    model = nn.Sequential(convnext.embeddings.layernorm, nn.GroupNorm(2, 8), nn.LayerNorm(32))
    model, x = model.append(gemma.norm), torch.randn(2, 8, 3, 32)
    assert tracer(converted(model), x) == tracer(model, x)


def test_initializers_still_know_the_classes():
    linear = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    config = transformers.Qwen3NextConfig(num_experts=0, head_dim=16, **linear, **models.DECODER)
    with torch.device("meta"):
        model = transformers.Qwen3NextModel(config)
    assert replace_norms(model, detect=True) == 4
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    model.init_weights()
    assert model.norm.weight.eq(0).all()
    assert model.layers[0].linear_attn.norm.weight.eq(1).all()


@pytest.mark.parametrize("name", ["llama", "convnext"])
@pytest.mark.parametrize("dispatched", ["before", "after"])
def test_offloaded_by_accelerate(name, dispatched, tmp_path, monkeypatch):
    accelerate, case = pytest.importorskip("accelerate"), built(name)
    model = copy.deepcopy(case.theirs if dispatched == "before" else case.ours)
    first, *others = [f"model.{path}" for path, _ in model.model.named_children()]
    devices = {first: "cpu"} | dict.fromkeys(others, "disk")
    accelerate.dispatch_model(model, devices, offload_dir=tmp_path)
    if dispatched == "before":
        with monkeypatch.context() as patch:
            loads = []
            patch.setattr(accelerate.utils.OffloadedWeightsLoader, "__getitem__", loads.append)
            assert (replace_norms(model, detect=True), loads) == (NORMS[name], [])

    assert kernel_calls(model, case.x) == NORMS[name]
    assert_same_result(model(case.x), case)
    assert list(model.parameters())[-1].is_meta
    assert (restore_norms(model), kernel_calls(model, case.x)) == (NORMS[name], 0)
    assert replace_norms(model, detect=True) == NORMS[name]
    accelerate.hooks.remove_hook_from_submodules(model)
    assert kernel_calls(model, case.x) == NORMS[name]


def test_converting_loads_nothing_slow_and_draws_nothing():
    printed = run("""
        import sys, torch, xnorm.torch
        model = torch.nn.Sequential(torch.nn.InstanceNorm1d(8), torch.nn.Dropout())
        state, before = torch.get_rng_state(), set(sys.modules)
        print(xnorm.torch.replace_norms(model, detect=True), state.equal(torch.get_rng_state()))
        print(*{"llvmlite", "sympy", "torch._dynamo"} & (sys.modules.keys() - before))
    """)
    assert printed.split() == ["1", "True"]
