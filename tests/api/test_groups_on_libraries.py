"""Groups without the kernels: on JAX, under torch.func, and on any other library."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xnorm
from tests.support import backends
from tests.support.grouped_checks import (
    check_defined,
    check_empty_groups,
    check_layer_norm,
    members,
)
from tests.support.groups import uneven_labels
from tests.support.libraries import Jax
from tests.support.samples import normal
from xnorm import _libraries

jax = pytest.importorskip("jax")
torch = pytest.importorskip("torch")

pytestmark = pytest.mark.thorough


@pytest.fixture(params=["strict", "numpy", "jax"])
def plain(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(_libraries, "has_kernels", lambda _: False)
        return backends.get("host")
    return Jax() if request.param == "jax" else backends.get("generic")


def test_hard_groups_keep_the_promise(plain, rng):
    labels, x = uneven_labels(rng, 150, missing=True), normal(rng, (150, 3))
    x[members(labels)[0]] += 1e6
    x[members(labels)[1]] *= 1e15
    x[labels != labels] = np.inf
    check_layer_norm(plain, x, labels)


def test_a_nan_stays_in_its_group(plain, rng):
    labels, x = uneven_labels(rng, 40, missing=True), normal(rng, (40, 2), std=100)
    x[np.flatnonzero(members(labels)[0])[1], 0] = np.nan
    check_defined(plain, "logsumexp", x, labels)


def test_sums_do_not_drift_in_one_huge_group(plain, rng):
    labels = rng.permutation(np.maximum(np.arange(300_000) - 299_990, 0))
    x = np.where(rng.random(len(labels)) < 0.5, 0.1, -0.3).astype("f")
    check_layer_norm(plain, x, labels, backward=False)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 16, 17, 33])
def test_groups_of_any_sizes(length, rng):
    x = rng.standard_normal(length)
    for labels in np.zeros(length), np.arange(length), *(np.arange(length) // n for n in (3, 5)):
        check_layer_norm(backends.get("generic"), x, labels[::-1], backward=False)


def test_empty_groups(plain, rng):
    with jax.enable_x64():
        check_empty_groups(plain, rng)


@xnorm.fuse
def scaled(x, weight):
    d = x * weight - x.mean(0)
    return d / (1 + (d * d).mean(0) + (d * d).mean(1)[:, None])


WAYS = {
    "grad": lambda t, f: t.grad(lambda x, w: (f(x, w) ** 3).sum(), 1),
    "vmap": lambda t, f: lambda x, w: t.vmap(f, (None, 0))(x, x[:2] * w),
    "jvp": lambda t, f: lambda x, w: t.jvp(f, (x, w), (x * x, w + 1))[1],
    "hessian": lambda t, f: t.jacfwd(t.grad(lambda x, w: (f(x, w) ** 3).sum()), 1),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_transforms(library, way, rng):
    labels, x, weight = (
        uneven_labels(rng, 24, 3, missing=True),
        normal(rng, (24, 3), "d"),
        normal(rng, 3, "d"),
    )
    each, by = [np.flatnonzero(own) for own in members(labels)], xnorm.Groups(labels, 0)
    xp, transforms = (jax.numpy, jax) if library == "jax" else (torch, torch.func)
    compiled = jax.jit if library == "jax" else lambda f: f

    def together(x, w):
        return scaled(x, w, by=by)[np.concatenate(each)]

    def apart(x, w):
        return xp.concatenate([scaled.__wrapped__(x[own], w) for own in each])

    with jax.enable_x64():
        arrays = xp.asarray(x), xp.asarray(weight)
        found, wanted = (compiled(WAYS[way](transforms, f))(*arrays) for f in (together, apart))
    assert_allclose(found, wanted, atol=1e-9)


def test_a_device_without_values(rng):
    x = torch.empty(30, 4, device="meta", requires_grad=True)
    y = xnorm.logsumexp(x, axis=0, by=uneven_labels(rng, 30, 3, missing=True))
    y.sum().backward()
    assert (y.shape, y.device, x.grad.shape) == ((3, 4), x.device, x.shape)
