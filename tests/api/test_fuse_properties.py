"""Drawn functions give, fused, the values and gradients that they give themselves in float64.

XNORM_FUSE_SEEDS=0:2000 tries other seeds.
"""

import os

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import TOLERANCE, assert_within
from tests.support.drawn_functions import Drawn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough

SEEDS = os.environ.get("XNORM_FUSE_SEEDS")
USUAL = {"host": [*range(40), 74], "cuda": range(40, 43), "generic": range(50, 80)}


def exact_results(f, arriving):
    """Return f's values, and the gradients that PyTorch's autograd finds, all in float64."""
    leaves = [torch.tensor(a.astype("f8", order="C"), requires_grad=True) for a in f.arguments]
    ys = f(*leaves)
    terms = (
        y * torch.tensor(dy.astype("f8", order="C"))
        for y, dy in zip(ys, arriving, strict=True)
        if dy is not None
    )
    gradients = torch.autograd.grad(sum(t.sum() for t in terms), leaves, materialize_grads=True)
    return [[tensor.detach().numpy() for tensor in each] for each in (ys, gradients)]


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        (name, seed)
        for name, usual in USUAL.items()
        for seed in (range(*map(int, SEEDS.split(":"))) if SEEDS else usual)
    ],
    indirect=["backend"],
)
def test_a_drawn_function(backend, seed):
    is_host = backend.name == "host"
    f = Drawn(
        seed,
        300_000 if is_host and seed % 4 == 0 else 2000,
        backend.floats[-2:] + backend.floats[:1] * (seed % 3 == 0),
        is_host,
    )
    print("\n".join(f.text))
    with np.errstate(all="ignore"):
        plain = f(*[a.astype(a.dtype.name) for a in f.arguments])
    arriving = [
        f.laid_out(np.asarray(f.rng.standard_normal(y.shape), y.dtype.name))
        if not i or f.rng.random() < 0.7
        else None
        for i, y in enumerate(plain)
    ]
    values, gradients = exact_results(f, arriving)

    fused, given = xnorm.fuse(f), [backend.from_numpy(a) for a in f.arguments]
    ys = backend.results(fused(*given))
    found = backend.results(
        fused.backward(backends.mapped(backend.from_numpy, (*arriving,)), *given)
    )

    # A dozen operations follow each other, and each errs against the largest value that it meets.
    is_wide = all(a.dtype.name == "float64" for a in f.arguments)
    tolerance = 12 * TOLERANCE["float64" if is_wide else "float32"]
    for y, own, exact in zip(ys, plain, values, strict=True):
        assert_within("y", y, exact, tolerance * max(1, abs(exact).max()), own.dtype.name)
    terms = sum(dy.size for dy in arriving if dy is not None)
    for gradient, argument, exact, line in zip(found, f.arguments, gradients, f.text, strict=False):
        size = max(abs(exact).max(), (terms / exact.size) ** 0.5, 1)
        # The gradients of slices that meet are each rounded before they are added.
        rounding = np.finfo(argument.dtype.name).eps.item() * line.startswith("parts", 5)
        assert_within(
            "a gradient", gradient, exact, (tolerance + rounding) * size, argument.dtype.name
        )
