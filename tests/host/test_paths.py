"""The host kernels' leaner ways: parameters as fields, bands, and dx stored past the caches."""

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.samples import Case, each, normal
from xnorm._core import plan
from xnorm._host import launch
from xnorm._host.kernel.variant import Family

HOST = backends.get("host")
BATCHES = {
    "rows": Case("batch_norm", (3, 5, 14, 14)),
    "groups": Case("batch_norm", (37, 70, 3, 3)),
    "columns": Case("batch_norm", (1100, 43), {"channel_axis": -1}),
}


@pytest.fixture
def variants(monkeypatch):
    """Those that the test's calls are planned with."""
    found, tile = [], launch.tile

    def noted(problem):
        found.append((tiling := tile(problem)).variant)
        return tiling

    monkeypatch.setattr(launch, "tile", noted)
    plan.forget_all()
    return found


@pytest.mark.parametrize("name", BATCHES)
def test_a_channel_s_gradients_come_from_its_projection(name, variants, rng):
    """The saved mean is rounded by a good part of a deviation, and one weight hides dy."""
    case = BATCHES[name]
    x, dy = normal(rng, case.shape, mean=3e6), normal(rng, case.shape, mean=2)
    options = case.options(rng) | {"weight_offset": 0.5}
    options["weight"][1] = -0.5
    _, stats = check(HOST, case.function, x, return_stats=True, **options)
    check(HOST, case.backward, dy, x, stats=stats, **options)
    assert {variant.family for variant in variants} == {Family(name)}
    assert {"weight", "dweight", "dbias"} <= set(variants[-1].by_slice)


@pytest.mark.parametrize("shape", [(600, 70, 3, 3), (9, 3, 90, 90)], ids=["groups", "rows"])
def test_threads_change_no_bit_of_a_channel_s_gradients(shape, set_threads, rng):
    x, dy = normal(rng, (2, *shape))
    weight, bias = normal(rng, (2, shape[1]))
    set_threads(1)
    expected = xnorm.batch_norm_backward(dy, x, weight, bias)
    set_threads(5)
    assert_same_bits(xnorm.batch_norm_backward(dy, x, weight, bias), expected)


def test_a_sample_s_dx_is_the_same_where_its_dweight_is_shared(variants, rng):
    x, dy = normal(rng, (2, 3, 4, 50))
    weight = normal(rng, 4)
    together = xnorm.instance_norm_backward(dy, x, weight).dx
    assert_same_bits(xnorm.instance_norm_backward(dy[:1], x[:1], weight).dx, together[:1])
    assert ["dweight" in variant.by_slice for variant in variants] == [False, True]


def test_a_weight_within_the_slice_is_no_field(variants, rng):
    x, dy = normal(rng, (2, 5, 40))
    check(HOST, "layer_norm_backward", dy, x, normal(rng, 40), normal(rng, (5, 1)))
    assert all("weight" not in variant.by_slice for variant in variants)


@pytest.mark.parametrize("pixels", [5, 6, 7, 8, 35, 1031])
def test_bands_of_every_depth(pixels, variants, rng):
    case = Case("group_norm", (2, pixels, 45), {"num_groups": 3, "channel_axis": -1})
    case.check(HOST, rng, normal(rng, case.shape, "bfloat16", mean=3))
    assert all("x" in variant.descending for variant in variants)


def test_a_band_s_lines_may_each_have_their_own_gradient(rng):
    x, dy = normal(rng, (2, 3, 19, 45), "float16")
    check(HOST, "layer_norm_backward", dy, x, normal(rng, (19, 45), "float16"), axis=1)


KEPT = {
    "short_rows": Case("layer_norm", (67, 24)),
    "groups": Case("group_norm", (2, 6, 45), {"num_groups": 2}),
    "pieces": Case("group_norm", (1, 24, 20_001), {"num_groups": 8}),
}


@each(KEPT)
def test_dy_goes_back_through_post_once(case, variants, rng):
    x, dy = normal(rng, (2, *case.shape))
    check(HOST, case.backward, dy, x, post=[("silu",)], out=dy, **case.options(rng))
    assert variants[-1].kept


def test_no_dy_is_kept_where_threads_may_share_a_slice(variants, set_threads, rng):
    set_threads(2)
    x, dy = normal(rng, (2, 2, 70_001))
    check(HOST, "layer_norm_backward", dy, x, x[0], post=[("silu",)])
    assert not variants[-1].kept


@pytest.mark.parametrize("start", [0, 16])
def test_an_operand_s_gradient_is_stored_as_dx_is(start, request, rng):
    x, dy, shortcut = normal(rng, (3, 3, 5, 200))
    options = {"post": [xnorm.post.add(shortcut), "relu"], "return_operand_grads": True}
    expected = xnorm.batch_norm_backward(dy, x, **options)
    request.getfixturevalue("always_bypassing")
    out = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 16, np.uint8), start)
    assert_same_bits(xnorm.batch_norm_backward(dy, x, out=out, **options), expected)
    assert_same_bits(xnorm.batch_norm_backward(dy, x, **options), expected)


BYPASSED = BATCHES | {
    "layer_rows": Case("layer_norm", (70, 83)),
    "groups_first": Case("group_norm", (2, 6, 83), {"num_groups": 3}),
    "aligned_bands": Case("group_norm", (2, 35, 96), {"num_groups": 3, "channel_axis": -1}),
}


@each(BYPASSED)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def test_how_dx_is_stored_changes_no_bit(case, dtype, request, rng):
    x, dy = normal(rng, (2, *case.shape), dtype)
    backward, options = getattr(xnorm, case.backward), case.options(rng)
    expected = backward(dy, x, **options)
    request.getfixturevalue("always_bypassing")
    memory = np.empty(x.nbytes + 64, np.uint8)
    for start in (0, 1, 4, 16, 32, 48):
        memory[:] = 0xFF
        out = np.ndarray(x.shape, x.dtype, memory, start)
        assert_same_bits(backward(dy, x, out=out, **options), expected)
        assert (np.delete(memory, slice(start, start + x.nbytes)) == 0xFF).all()
