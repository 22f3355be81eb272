"""`replace_norms(detect=True)`: what it finds, what it leaves, and what a converted module does."""

import copy
import inspect
import pickle
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import xnorm

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
replace_norms, survey_norms = xnorm.torch.replace_norms, xnorm.torch.survey_norms

from tests.support.modules import (  # noqa: E402
    assert_alike,
    converted,
    fused_calls,
    kernel_calls,
    result_and_gradients,
)

pytestmark = pytest.mark.thorough

WIDTH = 32
LAST, FIRST = (2, 5, WIDTH), (2, WIDTH, 3, 5)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def planted(forward, width=WIDTH, tensors=("g",), **attributes):
    """A module of a new class, whose names say nothing."""
    module = type("Planted", (nn.Module,), {"forward": forward})()
    for name in tensors:
        module.register_parameter(name, nn.Parameter(torch.rand(width) + 0.5))
    vars(module).update({"e": 1e-6} | attributes)
    return module


class ClippedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: dy.clamp(-1e3, 1e3))


def centered(x):
    return x - x.mean(-1, keepdim=True)


def noting(m, x):
    m.seen.append(x.shape)
    return rms(x, m.e) * m.g


NEAR_MISSES = {
    "unbiased": lambda m, x: centered(x) * (x.var(-1, keepdim=True) + m.e).rsqrt() * m.g,
    "eps_outside": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.e) * m.g,
    "eps_per_slice": lambda m, x: rms(x, m.e / x.shape[-1]) * m.g / x.shape[-1] ** 0.5,
    "extra_scale": lambda m, x: rms(x, m.e) * m.g * 1.0001,
    "clamped_result": lambda m, x: (rms(x, m.e) * m.g).clamp(-65504, 65504),
    "clamped_input": lambda m, x: rms(x.clamp_min(-1e9), m.e) * m.g,
    "soft_cap": lambda m, x: 1e4 * torch.tanh(rms(x, m.e) * m.g / 1e4),
    "training_scale": lambda m, x: rms(x, m.e) * m.g * (0.9 if m.training else 1),
    "eval_scale": lambda m, x: rms(x, m.e) * m.g * (1 if m.training else 0.9),
    "dropout": lambda m, x: F.dropout(rms(x, m.e) * m.g, 1e-9, m.training),
    "branch_on_values": lambda m, x: x if x.sum() > 1e9 else rms(x, m.e) * m.g,
    "detached": lambda m, x: x * (x.detach().square().mean(-1, keepdim=True) + m.e).rsqrt() * m.g,
    "clipped_gradient": lambda m, x: ClippedGradient.apply(rms(x, m.e) * m.g),
    "in_place": lambda m, x: x.copy_(rms(x.clone(), m.e) * m.g),
    "in_place_product": lambda m, x: rms(x.float().mul_(1), m.e) * m.g,
    "rounded": lambda m, x: (rms(x, m.e) * m.g).half().type_as(x),
    "tiny_term": lambda m, x: rms(x, m.e) * m.g + 1e-12 * x**4,
    "root_of_square": lambda m, x: rms(x.square().sqrt(), m.e) * m.g,
    "rows_of_another_length": lambda m, x: rms(x.reshape(x.shape[-1], -1), m.e).view_as(x) * m.g,
    "in_place_on_plus": lambda m, x: rms((+x).mul_(1), m.e) * m.g,
    "in_place_under_a_view": lambda m, x: ((y := rms(x, m.e) * m.g)[...], y.mul_(2))[0],
    "whole_tensor": lambda m, x: x * (x.square().mean() + m.e).rsqrt() * m.g,
    "shuffled_weight": lambda m, x: rms(x, m.e) * m.g.view(4, -1).mT.flatten(),
    "huge_number": lambda m, x: rms(x, m.e) * m.g * 10**400,
    "keeps_notes": noting,
    "returns_more": lambda m, x: (rms(x, m.e) * m.g, x),
    "raises": lambda m, x: 1 / 0,
}


LEFT_ALONE = """branch_on_values clipped_gradient in_place in_place_product in_place_on_plus
in_place_under_a_view huge_number keeps_notes returns_more raises""".split()  # noqa: SIM905


@pytest.mark.parametrize("width", [WIDTH, 16384])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_taken_for_no_classic_norm(name, width):
    module = planted(NEAR_MISSES[name], width, e=1e-12, seen=[])
    weight, random_state = module.g.clone(), torch.get_rng_state()
    count = replace_norms(nn.Sequential(module, nn.LayerNorm(2)), detect=True)
    reasons = [record.reason for record in survey_norms(module) if record.action == "converted"]
    assert (count, reasons) == ((1, []) if name in LEFT_ALONE else (2, ["a fused function"]))
    assert (module.seen, module.training) == ([], True)
    assert torch.equal(module.g, weight)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["unbiased", "training_scale", "detached", "shuffled_weight"])
def test_near_misses_keep_their_own_formulas(name):
    theirs, x = planted(NEAR_MISSES[name]), torch.randn(LAST)
    found = result_and_gradients(converted(theirs), x)
    assert fused_calls(found[0]) == 1
    assert_alike(found, result_and_gradients(theirs, x), 2e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_that_cannot_be_tried():
    scripted, traced = torch.jit.script(nn.LayerNorm(2)), torch.fx.symbolic_trace(nn.Tanh())
    listed = nn.ParameterList([torch.ones(2)])
    model = nn.ModuleList([nn.LazyBatchNorm1d(), scripted, traced, listed, nn.LSTM(2, 2)])
    assert replace_norms(model.append(plain_rms()), detect=True) == 1
    assert [(r.path, r.action) for r in survey_norms(model)] == [
        ("0", "skipped"),
        ("5", "converted"),
    ]


def in_groups(m, x, z=None):
    x = x if z is None else x * F.silu(z)
    return rms(x.unflatten(-1, (m.n, -1)), m.e).flatten(-2) * m.g


NORMS = {
    "rms_norm": (lambda m, x: rms(x, m.e) * m.g, {}, [LAST]),
    "rms_norm, 1 + weight": (lambda m, x: rms(x, 1e-5) * (1 + m.g), {}, [LAST]),
    "layer_norm": (lambda m, x: rms(centered(x), m.e) * m.g + m.a, {"tensors": "ag"}, [LAST]),
    "l2_normalize": (lambda m, x: F.normalize(x, dim=-1), {"tensors": ""}, [LAST]),
    "rms_norm over axis 1": (
        lambda m, x: rms(x.transpose(1, -1), m.e).transpose(1, -1) * m.g,
        {"width": (WIDTH, 1, 1)},
        [FIRST],
    ),
    "rms_norm in groups": (
        lambda m, x: (rms(x.view(-1, m.n), m.e).view(x.shape) * 1).mul_(m.g),
        {"n": 8},
        [LAST],
    ),
    "layer_norm over axis 1": (
        lambda m, x: (
            (x - x.mean(1, True))
            / ((x * x).sum(1, True) / x.size(1) - x.mean(1, True) ** 2 + m.e).sqrt()
        ),
        {"tensors": "", "e": 0.1},
        [FIRST],
    ),
    "batch_norm, fixed statistics": (
        lambda m, x: F.batch_norm(x, m.a, m.b, m.g, eps=m.e),
        {"a": torch.linspace(-1, 1, WIDTH), "b": torch.linspace(1, 2, WIDTH)},
        [FIRST],
    ),
    "group_norm": (lambda m, x: F.group_norm(x, m.n, m.g, None, m.e), {"n": 4}, [FIRST]),
    "instance_norm": (lambda m, x: F.instance_norm(x, eps=m.e), {"tensors": ""}, [FIRST]),
    "rms_norm, sigmoid gate after": (
        lambda m, x, z: rms(x, m.e) * m.g * z.sigmoid(),
        {},
        [LAST, LAST],
    ),
    "rms_norm in groups, silu gate before": (in_groups, {"n": 4}, [LAST, LAST]),
}


@pytest.mark.parametrize("reason", NORMS)
def test_norms_are_found_by_behaviour(reason):
    forward, options, shapes = NORMS[reason]
    theirs, inputs = planted(forward, **options), [torch.randn(shape) for shape in shapes]
    inputs[0][0] *= 1e-3
    ours = converted(theirs)
    assert tuple(survey_norms(ours)) == (("", type(theirs), "converted", reason),)
    assert kernel_calls(ours, *inputs) == 1
    assert_alike(result_and_gradients(ours, *inputs), result_and_gradients(theirs, *inputs), 2e-5)


def plain_rms(**options):
    return planted(NORMS["rms_norm"][0], **options)


@pytest.mark.parametrize("left", [0, 5], ids=["empty", "shard"])
def test_weights_that_are_away_between_calls(left):
    theirs, x = planted(in_groups, n=4), torch.randn(LAST)
    ours = copy.deepcopy(theirs)
    ours.g.data = torch.full([left], torch.nan)
    assert replace_norms(ours, detect=True) == 1
    ours.g.data = theirs.g.data
    assert kernel_calls(ours, x, x) == 1
    assert_close(ours(x, x), theirs(x, x))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x, z: F.rms_norm(x, (4, 4), m.g) * z.sigmoid(), "rms_norm"),
        (lambda m, x, z: F.rms_norm(x, (4, 4), m.g.mT) * z.sigmoid(), "a fused function"),
        (lambda m, x, z: F.rms_norm(x, (4, 4), m.g) * z.mT.sigmoid(), "a fused function"),
        (lambda m, x, z: F.rms_norm(x.mT, (4, 4), m.g) * z.sigmoid(), "a fused function"),
    ],
)
def test_axes_of_equal_size_are_told_apart(forward, reason):
    assert survey_norms(planted(forward, (4, 4)))[0].reason.startswith(reason)


def test_a_norm_at_one_width_only():
    theirs = planted(lambda m, x: rms(x, 0) * (x.shape[-1] / m.n) ** 0.5, tensors="", n=WIDTH)
    ours, x, other = converted(theirs), torch.randn(LAST), torch.randn(2, 5, 7)
    assert (kernel_calls(ours, x), kernel_calls(ours, other)) == (1, 0)
    assert_close((ours(x), ours(other)), (theirs(x), theirs(other)))


def test_a_rank_or_dtype_with_other_behaviour_keeps_it():
    def forward(m, x):
        y = rms(x, m.e) * (2 if x.ndim == 2 else 1)
        return y.clamp(max=100) if x.dtype == torch.float16 else y

    ours, x = converted(planted(forward, tensors="")), torch.randn(LAST)
    assert [kernel_calls(ours, one) for one in (x, x[0], x.half())] == [1, 0, 0]


def test_further_arguments_go_to_the_class():
    theirs = planted(lambda m, h, mask=None: rms(h, m.e) * m.g + (0 if mask is None else mask))
    ours, x = converted(theirs), torch.randn(LAST)
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert kernel_calls(ours, h=x) == kernel_calls(ours, x, mask=None) == 1
    assert_close(ours(x, x), theirs(x, x))
    for arguments in ({"h": x}, {"other": None}):
        with pytest.raises(TypeError, match="argument"):
            ours(x, **arguments)


def test_a_gate_that_broadcasts():
    theirs, x = planted(in_groups, n=4), torch.randn(LAST)
    assert_close(converted(theirs)(x, x[..., :1]), theirs(x, x[..., :1]))


class Scaled(nn.Module):
    scale = 1

    def __init__(self):
        super().__init__()
        self.g, self.e = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-6
        self.register_parameter("b", None)

    def normalized(self, x):
        return rms(x, self.e)

    def forward(self, x):
        y = self.normalized(x) * self.g * self.scale
        return y if self.b is None else y + self.b


CHANGES = {
    "class": lambda m, patch: patch.setattr(Scaled, "scale", 2),
    "vars": lambda m, patch: vars(m).update(scale=2),
    "parameter": lambda m, patch: m.register_parameter("b", nn.Parameter(torch.ones(WIDTH))),
    "learnt_eps": lambda m, patch: setattr(m, "e", nn.Parameter(torch.tensor(0.5))),
    "shape": lambda m, patch: setattr(m, "g", nn.Parameter(torch.arange(5.0)[:, None])),
    "method": lambda m, patch: setattr(m, "normalized", torch.tanh),
    "forward_of_class": lambda m, patch: patch.setattr(Scaled, "forward", lambda m, x: x * m.g),
    "method_of_class": lambda m, patch: patch.setattr(Scaled, "normalized", lambda m, x: -x),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_followed_however_it_is_made(change, monkeypatch):
    theirs, x = Scaled(), torch.randn(LAST)
    ours = converted(theirs)
    for module in (ours, theirs):
        change(module, monkeypatch)
    assert_close(result_and_gradients(ours, x), result_and_gradients(theirs, x))


def test_a_pickle_is_detected_again(monkeypatch):
    ours, x = converted(Scaled()), torch.randn(LAST)
    data = pickle.dumps(ours)
    monkeypatch.setattr(Scaled, "forward", lambda m, x: x * m.g)
    assert_close(pickle.loads(data)(x), x * ours.g)


def test_attributes_stay_live():
    theirs = planted(lambda m, x: rms(x, m.e) * m.g * m.scale, scale=1.0)
    ours, x = converted(theirs), torch.randn(LAST)
    for name, value, kernels in [("e", 0.5, 1), ("scale", 1.0, 1), ("scale", 2.0, 0)]:
        for module in (ours, theirs):
            setattr(module, name, value)
        assert kernel_calls(ours, x) == kernels
        assert_close(ours(x), theirs(x))


def test_one_search_for_each_configuration(monkeypatch):
    searches, search = [], xnorm.torch._conversion.detection._Search
    monkeypatch.setattr(
        xnorm.torch._conversion.detection, "_Search", lambda m: searches.append(m) or search(m)
    )
    model = nn.ModuleList(Scaled() for _ in range(200))
    for index, module in enumerate(model):
        module.index = index
    model[7].scale = 2
    assert (replace_norms(model, detect=True), len(searches)) == (200, 2)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(map(type, twin)) == list(map(type, model))
    assert len(searches) == 4


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_the_class_s_dtype(compiled):
    theirs = planted(lambda m, x: rms(x.float(), m.e).type_as(x) * m.g * m.scale, scale=1.0)
    ours, x = converted(theirs), torch.randn(LAST).bfloat16()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    with torch.autocast("cpu"):
        assert_close(run(x), theirs(x), rtol=0.01, atol=0)
        assert kernel_calls(ours, x) == 1


UNDER_AUTOCAST = {
    **NORMS,
    "product": (lambda m, x: x / ((x * x).mean(-1, True) + m.e).sqrt() * m.g, {}, [LAST]),
    "var": (lambda m, x: centered(x) / (x.var(-1, False, True) + m.e).sqrt() * m.g, {}, [LAST]),
    "vector_norm": (
        lambda m, x: x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp(min=m.e),
        {"tensors": ""},
        [LAST],
    ),
    "inverse": (lambda m, x: x * (1 / ((x * x).mean(-1, True) + m.e).sqrt()) * m.g, {}, [LAST]),
    "F.layer_norm": (lambda m, x: F.layer_norm(x, m.g.shape, m.g), {}, [LAST]),
    "F.rms_norm": (lambda m, x: F.rms_norm(x, m.g.shape, m.g), {}, [LAST]),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_the_dtype_that_autocast_gives_on_each_device(name, device):
    """On fake tensors, which need no GPU."""
    forward, options, shapes = UNDER_AUTOCAST[name]
    theirs = planted(forward, **options)
    ours = converted(theirs)
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        fake = {"dtype": torch.bfloat16, "device": device}
        for held in (ours._parameters, theirs._parameters, vars(ours), vars(theirs)):
            held |= {n: torch.empty(t.shape, **fake) for n, t in held.items() if torch.is_tensor(t)}
        inputs = [torch.empty(shape, **fake) for shape in shapes]
        torch.set_autocast_enabled(device, True)
        try:
            assert kernel_calls(ours, *inputs) == 1
            assert ours(*inputs).dtype == theirs(*inputs).dtype
        finally:
            torch.set_autocast_enabled(device, False)


def test_the_first_call_under_autocast_in_a_selective_checkpoint():
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def dx(module):
        x = torch.linspace(-1, 2, WIDTH)[None].requires_grad_()
        with torch.autocast("cpu"):
            y = checkpoint(
                lambda x: (module(x) * x).sin(),
                x,
                use_reentrant=False,
                context_fn=lambda: create_selective_checkpoint_contexts(
                    [torch.ops.aten.mul.Tensor]
                ),
            )
        return torch.autograd.grad(y.sum(), x)

    theirs = plain_rms()
    assert_close(dx(converted(theirs)), dx(theirs))


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch._subclasses.FakeTensorMode,
    ],
    ids=["inference", "no_grad", "meta", "autocast", "fake"],
)
def test_the_caller_s_modes_do_not_reach_detection(mode):
    module = plain_rms()
    with mode():
        assert replace_norms(module, detect=True) == 1
    assert kernel_calls(module, torch.randn(LAST)) == 1


def test_survey():
    block = type("AdaLayerNorm", (nn.Sequential,), {})(nn.Linear(2, 2), nn.LayerNorm(2))
    writes, patched, found = planted(NEAR_MISSES["in_place"]), nn.RMSNorm(2), plain_rms()
    patched.forward = torch.neg
    others = [nn.GELU(), nn.Embedding(2, 2), nn.Softmax(-1), nn.Dropout()]
    model = nn.Sequential(block, nn.LayerNorm(2), found, writes, patched, *others)
    kinds = [type(module) for module in model.modules()]
    assert str(survey_norms(model)).splitlines() == [
        "class      count  first  action       reason",
        "LayerNorm  2      0.1    convertible  layer_norm",
        "Planted    1      2      convertible  rms_norm; needs detect=True",
        "Planted    1      3      skipped      its forward writes to its input, its state "
        "or a view",
        "RMSNorm    1      4      skipped      its forward was reassigned",
    ]
    assert [type(module) for module in model.modules()] == kinds
    assert replace_norms(model) == 2
    assert survey_norms(model)[0] == ("0.1", nn.LayerNorm, "converted", "layer_norm")
    with pytest.warns(UserWarning, match=r"none of 3 norms \(Planted, RMSNorm\): detect=True"):
        assert replace_norms(model) == 0


@pytest.mark.filterwarnings("error")
def test_no_warning_when_nothing_remains():
    model = nn.Sequential(nn.Linear(2, 2), plain_rms())
    assert [replace_norms(model, detect=True) for _ in range(2)] == [1, 0]
    assert replace_norms(nn.ReLU()) == 0


def test_a_subclass_of_batch_norm_updates_its_statistics():
    theirs, x = type("Own", (nn.BatchNorm2d,), {})(WIDTH).eval(), torch.randn(FIRST)
    ours = converted(theirs)
    assert kernel_calls(ours.train(), x) == 1
    theirs.train()(x)
    assert_close(ours.state_dict(), theirs.state_dict())


BY_SIZES = {
    "batch": lambda m, x: x if len(x) == 1 else rms(x, m.e) * m.g,
    "length": lambda m, x: rms(x, m.e) * m.g * (1 + (x.shape[-2] > 5)),
    "squeezed": lambda m, x: (rms(x, m.e) * m.g).squeeze(0),
}


@pytest.mark.parametrize("forward", BY_SIZES.values(), ids=BY_SIZES)
def test_a_forward_that_depends_on_sizes_is_followed(forward):
    theirs = planted(forward)
    ours = converted(theirs)
    for x in map(torch.randn, [LAST, (1, 5, WIDTH), (2, 6, WIDTH)]):
        assert_close(ours(x), theirs(x))


CALLS, SCALE, ACTIVATION = [], 1.0, F.silu


def storing(m, x):
    m.last = rms(x, m.e) * m.g
    return m.last


def counting(m, x):
    global SCALE
    SCALE += 1
    return rms(x, m.e) * m.g


def forgiving(m, x):
    try:
        return rms(x, m.e) * m.g * (2 if x.shape[0] == 1 else 1)
    except Exception:
        return rms(x, m.e) * m.g


def times(factor):
    return lambda m, x: rms(x, m.e) * m.g * factor


SKIPPED = {
    "values": (lambda m, x: rms(x, m.e) * m.g * (1 + ("nan" in f"{x}")), "reads the values"),
    "device": (lambda m, x: x if x.is_cuda else rms(x, m.e) * m.g, "uses Tensor.is_cuda"),
    "layout": (lambda m, x: rms(x, m.e) * m.g * (x.contiguous() is x), "by identity"),
    "grad_mode": (lambda m, x: rms(x, m.e) * torch.is_grad_enabled(), "uses torch.is_grad_enabled"),
    "global": (lambda m, x: rms(x, m.e) * m.g if SCALE else x, "uses SCALE"),
    "global_function": (lambda m, x, z: rms(x, m.e) * m.g * ACTIVATION(z), "uses ACTIVATION"),
    "closure": (times(1.0), "uses factor"),
    "config": (lambda m, x: rms(x, m.config.eps) * m.g, "reads config, a SimpleNamespace"),
    "vars": (lambda m, x: rms(x, m.__dict__["e"]) * m.g, "uses __dict__"),
    "stores": (storing, "changes the attribute last"),
    "counts": (counting, "changes the global SCALE"),
    "catches": (forgiving, "has a try"),
    "deque": (lambda m, x: m.recent.append(x) or rms(x, m.e), "reads recent, a deque"),
    "dict": (lambda m, x: rms(x, m.e) + 0 * m.state["n"].add_(1), "reads state, a dict"),
    "list": (lambda m, x: CALLS.append(x) or rms(x, m.e), "uses CALLS"),
    "random": (lambda m, x: rms(x, m.e) + 0 * random.random(), "uses random.random"),
    "numpy": (lambda m, x: rms(x, m.e) + 0 * np.random.rand(), "uses numpy.random.rand"),
    "generator": (lambda m, x: rms(x, m.e) + 0 * m.source.random(), "reads source, a Random"),
}


@pytest.mark.parametrize(("forward", "reason"), SKIPPED.values(), ids=SKIPPED)
def test_what_xnorm_cannot_follow_is_skipped_and_never_run(forward, reason):
    state = {"recent": deque(), "state": {"n": torch.zeros(())}, "source": random.Random(0)}
    module = planted(forward, config=SimpleNamespace(eps=1e-6), **state)

    module.__class__.__name__ = "PlantedNorm"

    def world():
        draws = random.getstate(), module.source.getstate(), np.random.get_state()[1:3]
        held = len(module.recent), module.state["n"].item(), list(vars(module))
        return pickle.dumps([draws, held, len(CALLS), SCALE, len(type(module).__subclasses__())])

    before = world()
    assert replace_norms(nn.Sequential(module, nn.LayerNorm(2)), detect=True) == 1
    records = survey_norms(module)
    assert world() == before
    assert [record.action for record in records] == ["skipped"]
    assert reason in records[0].reason


def test_a_registry_of_classes_is_unchanged():
    registry = {}

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Registering(type):
        def __init__(cls, *arguments):
            registry[cls.__name__] = cls

    class One(Scaled, Registered):
        pass

    class OtherNorm(Scaled, metaclass=Registering):
        pass

    model = nn.Sequential(One(), OtherNorm())
    assert [record.action for record in survey_norms(model)] == ["convertible", "skipped"]
    assert replace_norms(model, detect=True) == kernel_calls(model, torch.randn(LAST)) == 1
    assert registry == {"One": One, "OtherNorm": OtherNorm}


def frozen(shape):
    module = planted(lambda m, x: (x - m.a) * (m.v + m.e).rsqrt() * m.g + m.b, shape, "gb")
    for name in "av":
        module.register_buffer(name, torch.rand(shape) + 0.5)
    return module


@pytest.mark.parametrize(
    ("held", "shape"),
    [((4, 1), (4, 4, 4)), ((4, 1, 1), (4, 4, 3, 2)), ((1, 4, 1, 1), (2, 4, 3, 2))],
)
def test_a_frozen_batch_norm_whose_statistics_have_axes_of_1(held, shape):
    theirs, x = frozen(held), torch.randn(shape)
    ours = converted(theirs)
    assert kernel_calls(ours, x) == 1
    for one in (x, x[0]):
        assert_close(result_and_gradients(ours, one), result_and_gradients(theirs, one))


def test_statistics_that_are_learnt_keep_their_gradients():
    theirs, x = frozen((4, 1)), torch.randn(2, 4, 3)
    ours = converted(theirs)
    ours.v.requires_grad_(), theirs.v.requires_grad_()
    assert_close(*[torch.autograd.grad(m(x).sum(), m.v) for m in (ours, theirs)])
