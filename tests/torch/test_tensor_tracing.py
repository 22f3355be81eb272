"""Tracing functions of whole tensors: their lines give what the tensors themselves give."""

import itertools

import numpy as np
import pytest
from array_api_compat import array_namespace

from tests.support.traces import WHOLE_NORMS, assert_traced_alike, traced

torch = pytest.importorskip("torch")
F = torch.nn.functional

from xnorm.torch._tracing.dialect import tensor_dialect, widened_by_autocast  # noqa: E402

pytestmark = pytest.mark.thorough

TENSORS = tensor_dialect(torch.float32, frozenset())
X = torch.rand(2, 6, 4, generator=torch.Generator().manual_seed(0)) + 0.5
W = torch.linspace(1, 2, 6)


@pytest.mark.parametrize("name", WHOLE_NORMS)
def test_the_norms_of_papers(name):
    f, *sizes = WHOLE_NORMS[name]
    assert_traced_alike(f, TENSORS, *[torch.rand(size) + 0.5 for size in sizes])


SPELLINGS = [
    lambda x, w: (x.sum(), x.mean(1, True), x.amax((0, -1)), x.amin(dim=1), x.sum([]), x.max()),
    lambda x, w: (x.var(1), x.var(1, False, True), x.std(False), torch.var(x, 1, correction=2)),
    lambda x, w: (array_namespace(x).var(x, axis=1), x.mean(axis=1, keepdims=True)),
    lambda x, w: (x.max(1).values, torch.min(x, dim=1, keepdim=True)[0], x.max(w[:, None])),
    lambda x, w: (x.norm(), x.norm(1, 1), torch.norm(x, dim=(1, 2), keepdim=True)),
    lambda x, w: (torch.linalg.vector_norm(x, np.inf, 1), torch.linalg.norm(x, dim=-1)),
    lambda x, w: (x.sum(1, dtype=torch.float64), x.norm(dim=1, dtype=torch.float64), (x > 1).sum()),
    lambda x, w: (x * w.unsqueeze(-1), x.transpose(1, -1) * w, x.movedim(1, 2) * w, x.mT),
    lambda x, w: (x.permute(2, 0, 1).contiguous().view(-1, 6), torch.permute(x, dims=(1, 0, 2))),
    lambda x, w: x.unflatten(1, (3, -1)).flatten(2).sum(-1) + w.view(3, 2).sum(1),
    lambda x, w: (x.flatten(0, 1).view_as(x), x[None, :, None].squeeze((0, 1)), x[None].squeeze()),
    lambda x, w: (w[:, None].expand(2, -1, 4), x.sum(0).expand_as(x), W[:, None].expand_as(x)),
    lambda x, w: x / x.size(1) + x.size()[0] + x.dim() + x.numel() + np.sqrt(2) * x[..., 1:2],
    lambda x, w: (x.double(), x.to(torch.float64).type_as(w), W.double().to(x), x.bool().float()),
    lambda x, w: (x * w.double().sum(), x.clone().mul_(w.double()[:, None]), x.addcmul(x, x)),
    lambda x, w: (F.layer_norm(x.mT, (6,), w, w), F.layer_norm(x, x.shape[1:], eps=0.1)),
    lambda x, w: (F.rms_norm(x.mT, [6], w), torch.rms_norm(x, [4], None, 0.1)),
    lambda x, w: (F.group_norm(x, 3, w, w), F.instance_norm(x, weight=w), F.normalize(x, 1)),
    lambda x, w: (F.batch_norm(x, w, w * 2, w), F.batch_norm(x, None, None, training=True)),
    lambda x, w: F.silu(x) + x.sigmoid() + F.relu(x - 1) + F.normalize(x, dim=-1),
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_a_stand_in_means_what_a_tensor_does(f):
    assert_traced_alike(f, TENSORS, X, W)


def calls_of(name):
    function = getattr(torch, name, None) or getattr(F, name)
    return [
        lambda a, b: function(a),
        lambda a, b: function(a, 2),
        lambda a, b: function(a, 2.0),
        lambda a, b: function(a, b),
        lambda a, b: function(a, b.max()),
        lambda a, b: function(a, (3,)),
        lambda a, b: function(a > 0, a, b),
        lambda a, b: 1 / a,
    ]


def compared_dtypes(dialect, dtypes, **options):
    """Yield each call that both PyTorch and the trace take, with the two dtypes."""
    names = [n for n in dialect.torch if callable(getattr(torch, n, None) or getattr(F, n, None))]
    for name, *pair in itertools.product(names, dtypes, dtypes):
        tensors = [torch.ones(3, 3, dtype=dtype, **options) for dtype in pair]
        for i, f in enumerate(calls_of(name)):
            try:
                (found,) = traced(f, dialect, *tensors)[1]
                yield (name, i, *pair), found.dtype, f(*tensors).dtype
            except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):
                continue


@pytest.mark.filterwarnings("ignore")
def test_each_dtype_is_pytorchs_or_is_refused():
    dtypes = [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    compared = list(compared_dtypes(TENSORS, dtypes))
    assert len(compared) > 5000
    assert [one for one in compared if one[1] != one[2]] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_dtype_is_that_of_autocast(device):
    """On fake tensors, which need no GPU."""
    dialect = tensor_dialect(torch.float32, widened_by_autocast(device))
    with torch._subclasses.FakeTensorMode():
        torch.set_autocast_enabled(device, True)
        try:
            compared = list(compared_dtypes(dialect, [torch.bfloat16], device=device))
        finally:
            torch.set_autocast_enabled(device, False)
    assert len(compared) > 200
    assert [one for one in compared if one[1] != one[2]] == []


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: x.max(1).indices == 0, TypeError, "indices of max and min are not traced"),
        (lambda x: x * x.max(1)[1], TypeError, "expected a real number or a tensor"),
        (lambda x: x.to("cpu"), TypeError, "expected a dtype"),
        (lambda x: torch.cumsum(x, 0), TypeError, "cannot fuse cumsum"),
        (lambda x: np.mean(x), TypeError, "cannot fuse mean"),
        (lambda x: F.layer_norm(x, (6,)), ValueError, "normalized_shape"),
        (lambda x: F.batch_norm(x, W, W, training=True), TypeError, "running statistics"),
        (lambda x: x.float().mul_(2), ValueError, "may not write"),
        (lambda x: (+x).mul_(2), ValueError, "may not write"),
    ],
)
def test_a_refusal_names_its_cause(f, error, words):
    with pytest.raises(error, match=words):
        traced(f, TENSORS, X)
