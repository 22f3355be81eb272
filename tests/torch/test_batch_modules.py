"""xnorm.torch's BatchNorms beside torch.nn's, in one process."""

import copy
import io
import pickle

import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.modules import converted, kernel_calls, randomized  # noqa: E402

SHAPES = {
    "BatchNorm1d": (7, 4),
    "BatchNorm2d": (3, 4, 5, 6),
    "BatchNorm3d": (2, 4, 3, 2, 5),
    "SyncBatchNorm": (3, 4, 5),
}
OPTIONS = {
    "usual": {},
    "cumulative": {"momentum": None, "eps": 0.1},
    "untracked": {"track_running_stats": False},
    "bare": {"affine": False, "momentum": 0.5},
}
SHAPE = SHAPES["BatchNorm2d"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pair(kind="BatchNorm2d", post=None, dtype=torch.float64, **options):
    theirs = randomized(getattr(nn, kind)(4, dtype=dtype, **options))
    ours = getattr(xnorm.torch, kind)(4, dtype=dtype, post=post, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def outcome(module, *inputs, run=None):
    """The result, the gradients, and the state that is left."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = (module if run is None else run)(*inputs)
    gradients = torch.autograd.grad(y.sin().sum(), [*inputs, *module.parameters()])
    return y, gradients, dict(module.state_dict())


def block(norm):
    return lambda x, shortcut: (norm(x) + shortcut).relu()


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("kind", SHAPES)
def test_matches_torch_nn(device, kind, options):
    ours, theirs = pair(kind, device=device, **options)
    assert isinstance(ours, nn.BatchNorm2d if kind == "SyncBatchNorm" else type(theirs))
    assert repr(ours) == repr(theirs)
    for training in (True, True, False, True):
        x = torch.randn(SHAPES[kind], device=device, dtype=torch.float64) * 2 + 3
        assert_close(outcome(ours.train(training), x), outcome(theirs.train(training), x))
    assert kernel_calls(ours, x) == kernel_calls(ours.eval(), x) == 1


def test_statistics_that_were_frozen_later_stay():
    (ours, theirs), x = pair(), torch.randn(SHAPE).double()
    ours.track_running_stats = theirs.track_running_stats = False
    for training in (True, False):
        assert_close(outcome(ours.train(training), x), outcome(theirs.train(training), x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_shortcut_comes_before_the_steps(device, layout, training):
    ours, theirs = (module.train(training) for module in pair(post="relu", device=device))
    inputs = [torch.randn(SHAPE, device=device).double().to(memory_format=layout) for _ in "xs"]
    assert_close(outcome(ours, *inputs), outcome(theirs, *inputs, run=block(theirs)))
    assert ours(*inputs).stride() == theirs(inputs[0]).stride()
    assert kernel_calls(ours, *inputs) == 1


def test_a_transposed_input_gives_pytorchs_strides():
    (ours, theirs), x = pair("BatchNorm1d"), torch.randn(3, 5, 4).double().transpose(1, 2)
    assert_close(ours(x), theirs(x), check_stride=True)


def test_autocast(device):
    ours, theirs = pair(dtype=torch.float32, device=device)
    x = torch.randn(SHAPE, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert_close(ours(x), theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
        assert ours(x, shortcut=x.float()).dtype == x.dtype


@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_empty_batch(momentum):
    (ours, theirs), x = pair(momentum=momentum), torch.ones(0, 4, 2, 2).double()
    assert_close(outcome(ours, x), outcome(theirs, x))


@pytest.mark.parametrize(
    ("shape", "shortcut", "message"),
    [
        ((3, 4, 5), None, "expected 4D input"),
        ((3, 1, 5, 4), None, "must have 4 channels along axis 1"),
        ((1, 4, 1, 1), None, "more than 1 value per channel"),
        (SHAPE, torch.ones(7), "must broadcast to x"),
    ],
)
def test_a_bad_input_changes_nothing(shape, shortcut, message):
    ours, theirs = pair()
    with pytest.raises(ValueError, match=message):
        ours(torch.ones(shape), shortcut=shortcut)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_second_derivative():
    module, inputs = pair(post="tanh")[0], torch.randn(2, 2, 4, 2, 1).double()
    assert torch.autograd.gradgradcheck(module, [x.clone().requires_grad_() for x in inputs])


@pytest.mark.thorough
@pytest.mark.parametrize("momentum", [0.1, None])
def test_compiles_once_for_each_mode(momentum):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    ours, theirs = pair(post="relu", momentum=momentum)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for training in (True, True, True, False):
        ours.train(training), theirs.train(training)
        inputs = torch.randn(2, *SHAPE).double()
        expected = outcome(theirs, *inputs, run=block(theirs))
        assert_close(outcome(ours, *inputs, run=compiled), expected)
    assert counter.frame_count == 2


def test_fx_follows_the_mode():
    (ours, theirs), x = pair(post="relu"), torch.randn(SHAPE).double()
    traced = torch.fx.symbolic_trace(nn.Sequential(ours))
    for training in (True, False):
        assert_close(traced.train(training)(x), theirs.train(training)(x).relu())


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_exports():
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    module, inputs = pair(post="relu", dtype=torch.float32)[0].eval(), (*torch.randn(2, *SHAPE),)
    torch.onnx.export(module, inputs, file := io.BytesIO(), dynamo=False, input_names=["x", "s"])
    feed = {name: tensor.numpy() for name, tensor in zip("xs", inputs, strict=True)}
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, feed)
    assert_close(torch.from_numpy(y), module(*inputs))
    assert_close(torch.export.export(module, inputs).module()(*inputs), module(*inputs))


@pytest.mark.parametrize("kind", SHAPES)
def test_pickles_and_copies(kind):
    module, x = pair(kind, post="relu")[0], torch.randn(SHAPES[kind]).double()
    data = pickle.dumps(module)
    assert b"xnorm._" not in data
    twins, expected = [pickle.loads(data), copy.deepcopy(module)], outcome(module, x)
    for twin in twins:
        assert (type(twin), twin.post) == (type(module), "relu")
        assert_close(outcome(twin, x), expected)


@pytest.mark.parametrize("kind", SHAPES)
def test_conversion_needs_detect_and_can_be_undone(kind):
    theirs, x = pair(kind)[1], torch.randn(SHAPES[kind]).double()
    with pytest.warns(UserWarning, match="detect=True would convert 1"):
        assert xnorm.torch.replace_norms(theirs) == 0
    ours = converted(theirs)
    assert isinstance(ours, type(theirs))
    assert (repr(ours), kernel_calls(copy.deepcopy(ours), x)) == (repr(theirs), 1)
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)
    assert [xnorm.torch.survey_norms(module)[0][1:] for module in (theirs, ours)] == [
        (type(theirs), "convertible", "batch_norm; needs detect=True"),
        (type(theirs), "converted", "batch_norm"),
    ]
    assert_close(outcome(ours, x), outcome(theirs, x))
    model = nn.Sequential(ours, pair(kind, post="relu")[0])
    assert len(xnorm.torch.survey_norms(model)) == 2
    assert xnorm.torch.restore_norms(model) == 1
    assert [type(model[0]), type(model[1].norm)] == [type(theirs), getattr(xnorm.torch, kind)]


@pytest.mark.parametrize("home", [nn, xnorm.torch], ids=["torch.nn", "xnorm.torch"])
def test_converting_to_sync_batchnorm_keeps_the_steps(home):
    slope = nn.Parameter(torch.randn(4, 1, 1))
    learned = xnorm.torch.BatchNorm2d(4, post=xnorm.post.multiply(slope))
    model = nn.Sequential(xnorm.torch.BatchNorm2d(4, post="relu"), learned, nn.BatchNorm2d(4))
    x, group = torch.randn(SHAPE), object()
    expected = outcome(copy.deepcopy(model), x)
    model = home.SyncBatchNorm.convert_sync_batchnorm(model, group)
    assert {type(one) for one in (model[0].norm, model[1].norm, model[2])} == {home.SyncBatchNorm}
    assert kernel_calls(copy.deepcopy(model[:2]), x) == 2
    assert all(module.process_group is group for module in model)
    assert_close(outcome(model, x), expected)


def test_converting_to_sync_batchnorm_refuses_a_forward_that_it_would_lose():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    model = nn.Sequential(first := nn.BatchNorm2d(4), WithActivation(4))
    with pytest.raises(TypeError, match=r"1 \(WithActivation\) would lose its own forward"):
        xnorm.torch.SyncBatchNorm.convert_sync_batchnorm(model)
    assert model[0] is first


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_pytorchs_fusion_passes_lose_no_steps():
    from torch.ao.quantization import fuse_modules
    from torch.fx.experimental.optimization import fuse

    model = nn.Sequential(nn.Conv2d(4, 4, 1), xnorm.torch.BatchNorm2d(4, post="relu")).eval()
    x = torch.randn(SHAPE)
    assert_close(fuse(model)(x), model(x))
    with pytest.raises(AssertionError, match="did not find fuser method"):
        fuse_modules(model, ["0", "1"])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_counts_each_move_of_the_statistics(use_reentrant):
    modules = pair(momentum=None)
    for x in torch.randn(3, *SHAPE).double():
        for module in modules:
            checkpoint(module, x.requires_grad_(), use_reentrant=use_reentrant).sum().backward()
    assert_close(*(dict(module.state_dict()) for module in modules))


def test_training_may_come_between_an_eval_call_and_its_backward_pass():
    (ours, theirs), x = pair(), torch.randn(SHAPE).double()

    def run(x):
        y = ours.eval()(x)
        ours.train()(3 * x)
        return y

    assert_close(outcome(ours, x, run=run)[:2], outcome(theirs.eval(), x)[:2])


@pytest.mark.parametrize("affine", [True, False])
def test_a_lazy_module_that_has_loaded_its_state(affine):
    theirs, x = nn.LazyBatchNorm2d(affine=affine), torch.randn(SHAPE)
    theirs.load_state_dict(randomized(nn.BatchNorm2d(4, affine=affine)).state_dict())
    theirs(x)
    ours = converted(theirs)
    assert_close(outcome(ours, x), outcome(theirs, x))
    assert kernel_calls(ours, x) == 1


@pytest.mark.parametrize("theirs", [nn.BatchNorm2d(6), nn.GroupNorm(2, 6)], ids=["batch", "group"])
def test_channels_that_were_pruned(theirs):
    theirs, x = copy.deepcopy(theirs), torch.randn(SHAPE)
    for tensor in [*theirs.parameters(), *theirs.buffers()]:
        tensor.data = tensor.data[:4] if tensor.ndim else tensor.data
    assert_close(outcome(converted(theirs), x), outcome(theirs, x))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("post", [None, "relu"])
def test_a_program_exported_in_training_can_move_to_eval_mode(post, strict):
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    (ours, theirs), x = pair(post=post, dtype=torch.float32), torch.randn(SHAPE)
    model = nn.Sequential(ours if post else converted(theirs))
    module = torch.export.export(model, (x,), strict=strict).module()
    pt2e.move_exported_model_to_eval(module)
    assert_close(module(x), theirs.eval()(x).relu() if post else theirs.eval()(x))
