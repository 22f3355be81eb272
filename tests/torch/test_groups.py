"""`by` on tensors: derivatives of any order, PyTorch's modes, and torch.compile."""

import numpy as np
import pytest

import xnorm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough

LABELS = [4, 1, 4, None, 1, 4, 4]
LABELLED = [label is not None for label in LABELS]
GROUPS = xnorm.Groups(LABELS, axis=0)


@xnorm.fuse
def graph_norm(x, weight):
    centred = x - weight * x.mean(0, keepdim=True)
    flat = centred.view(x.size(0), -1)
    return flat * torch.rsqrt(flat.square().mean(0) + 0.1)


CALLS = {
    "layer_norm": lambda x, w: xnorm.layer_norm(x, w[None], axis=0, by=GROUPS)[LABELLED],
    "softmax": lambda x, w: xnorm.softmax(x, axis=0, by=GROUPS, pre=lambda v: v * w)[LABELLED],
    "moments": lambda x, w: xnorm.moments(x * w, axis=0, by=GROUPS),
    "logsumexp": lambda x, w: xnorm.logsumexp(x * w, axis=None, by=GROUPS),
    "fused": lambda x, w: graph_norm(x, w, by=GROUPS)[LABELLED],
}


def leaves():
    generator = torch.Generator().manual_seed(0)
    options = {"dtype": torch.float64, "generator": generator, "requires_grad": True}
    return torch.randn(7, 3, **options), torch.randn(3, **options)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    assert torch.autograd.gradcheck(CALLS[name], leaves())
    assert torch.autograd.gradgradcheck(CALLS[name], leaves(), fast_mode=True)


def test_a_fused_function_is_itself_on_each_group():
    x, weight = leaves()
    y = graph_norm(x, weight, by=LABELS)
    for rows in ([1, 4], [0, 2, 5, 6]):
        torch.testing.assert_close(y[rows], graph_norm.__wrapped__(x[rows], weight))
    with pytest.raises(TypeError, match="each group has its own length"):
        xnorm.fuse(lambda x: x.sum(0) / x.size(0))(x, by=LABELS)


@pytest.mark.parametrize("name", ["softmax", "fused"])
def test_torch_func(name):
    def loss(x, weight):
        return CALLS[name](x, weight).square().sum()

    wanted = torch.autograd.grad(loss(*(given := leaves())), given)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(*leaves()), wanted)


@pytest.mark.parametrize("kind", ["labels", "groups", "offsets"])
def test_compiled_calls_follow_their_labels(kind):
    def step(x, weight, labels):
        by = {"labels": lambda a: a, "groups": xnorm.Groups, "offsets": xnorm.Groups.from_offsets}
        groups = by[kind](labels)
        y = xnorm.softmax(x * 2, axis=0, by=groups) + graph_norm(x, weight, by=groups)
        return y.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    offsets, unsorted = ([0, 2, 7], [0, 4, 7]), ([1, 2, 1, 2, 1, 1, 1], [5, 5, 3, 3, 4, 4, 5])
    for labels in map(torch.tensor, offsets if kind == "offsets" else unsorted):
        given = leaves()
        found, wanted = (
            (y := f(*given, labels), *torch.autograd.grad(y, given)) for f in (compiled, step)
        )
        torch.testing.assert_close(found, wanted)


def test_groups_first_used_for_inference_can_train():
    groups, (x, _) = xnorm.Groups([1, 2, 1, 2, 1, 1, 1]), leaves()
    with torch.inference_mode():
        first = xnorm.softmax(x.detach(), axis=0, by=groups)
    y = xnorm.softmax(x, axis=0, by=groups)
    y[0, 0].backward()
    assert torch.equal(y, first)
    assert x.grad[:, 0].ne(0).tolist() == [True, False, True, False, True, True, True]


def test_plain_arguments_a_buffer_and_bfloat16():
    x = leaves()[0].detach().bfloat16()
    wanted = xnorm.rms_norm(x.double().numpy(), [[1.0, 2.0, 3.0]], axis=0, by=GROUPS)
    assert xnorm.rms_norm(x, [[1.0, 2.0, 3.0]], axis=0, by=GROUPS, out=x) is x
    np.testing.assert_allclose(x.double(), wanted, rtol=2**-8)


@pytest.mark.xfail(
    torch.__version__ < "2.8", raises=TypeError, reason="no tensor's values can be read there"
)
def test_a_tensor_of_labels_is_read_under_torch_func():
    labels, x = torch.tensor([1, 2, 1, 2, 1, 1, 1]), leaves()[0]
    wanted = torch.autograd.grad(xnorm.softmax(x, axis=0, by=labels)[0, 0], x)[0]
    found = torch.func.grad(lambda x: xnorm.softmax(x, axis=0, by=labels)[0, 0])(x)
    torch.testing.assert_close(found, wanted)


class Softmax(torch.nn.Module):
    def forward(self, x, by=GROUPS):
        return xnorm.softmax(x, axis=0, by=by)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda *given: torch.export.export(Softmax(), given, strict=False).module(),
        lambda *given: torch.jit.trace(Softmax(), given, check_trace=False),
        lambda *given: torch.vmap(Softmax(), 1)(*[one.reshape(7, -1)[:, :1] for one in given]),
    ],
    ids=["export", "trace", "vmap"],
)
def test_no_program_takes_traced_labels_for_constants(record):
    with pytest.raises(TypeError, match="make the Groups outside the traced function"):
        record(torch.ones(7, 3), torch.arange(7))


def test_labels_without_values_are_refused():
    with torch._subclasses.FakeTensorMode():
        fake = torch.arange(3)
    for labels in (fake, torch.arange(3, device="meta")):
        with pytest.raises(TypeError, match="have values in memory"):
            xnorm.Groups(labels)


def test_an_exported_program_keeps_its_groups():
    program, x = (
        torch.export.export(Softmax(), (torch.ones(7, 3),), strict=False).module(),
        leaves()[0].float(),
    )
    torch.testing.assert_close(program(x), Softmax()(x), equal_nan=True)


def test_a_hook_on_saved_tensors_cannot_change_the_indices():
    x, dy = torch.randn(2, 300, 3, dtype=torch.float64)
    x.requires_grad_()
    labels = np.arange(300) % 7
    expected = torch.autograd.grad(xnorm.softmax(x, axis=0, by=labels), x, dy)

    def compressed(tensor):
        return tensor if tensor.is_floating_point() else tensor.to(torch.uint8).to(tensor.dtype)

    with torch.autograd.graph.saved_tensors_hooks(compressed, lambda tensor: tensor):
        y = xnorm.softmax(x, axis=0, by=labels)
    torch.testing.assert_close(torch.autograd.grad(y, x, dy), expected)
