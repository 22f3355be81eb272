"""Arrays in another order than x, which the host transposes, and those with small strides."""

import itertools
from unittest import mock

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import assert_same_bits, check
from tests.support.formats import FORMATS, varied
from tests.support.host_checks import check_rotation
from tests.support.samples import Case, each, laid_out, normal
from xnorm import post
from xnorm._core import plan
from xnorm._host.kernel import build

HOST = backends.get("host")
thorough = pytest.mark.thorough
fortran = np.asfortranarray


@pytest.fixture
def transposed():
    """Return the names of the arrays that the test's kernels have transposed so far."""
    plan.forget_all()
    with mock.patch.object(build, "compiled", wraps=build.compiled) as compiled:
        yield lambda: {n for call in compiled.call_args_list for n, _ in call.args[0].transposed}


def test_a_residual_and_out_in_fortran_order(transposed, rng):
    x, residual = normal(rng, (2, 75, 43))
    expected = check(HOST, "add_rms_norm", x, residual)
    found = xnorm.add_rms_norm(x, fortran(residual), out=np.empty_like(x, order="F"))
    assert_same_bits(tuple(found), tuple(expected))
    assert transposed() == {"residual", "out"}


def test_images_to_channels_first(rng):
    images, steps = rng.integers(0, 256, (2, 23, 29, 3), np.uint8), [("add", normal(rng, 3))]
    out = np.empty((2, 3, 23, 29), np.float16).transpose(0, 2, 3, 1)
    check(HOST, "elementwise", images, steps=steps, out=out)


CASES = {
    "rows": Case("layer_norm", (5, 19, 37)),
    "columns": Case("layer_norm", (5, 19, 37), {"axis": 1}),
    "groups_first": Case("group_norm", (9, 18, 37), {"num_groups": 6}),
    "groups_last": Case("group_norm", (9, 37, 18), {"num_groups": 6, "channel_axis": -1}),
    "batches": Case("batch_norm", (9, 18, 301)),
}


@thorough
@each(CASES)
def test_dy_in_every_order_and_overwritten(case, transposed, rng):
    (x, dy), options = normal(rng, (2, *case.shape)), case.options(rng)
    dx = check(HOST, case.backward, dy, x, **options).dx
    for order in itertools.permutations(range(3)):
        other = laid_out(dy, order).copy("K")
        found = check(HOST, case.backward, other, x, out=other, **options)
        # Channels last are summed as groups only if every array has them so.
        if case.function == "layer_norm":
            assert_same_bits(found.dx, dx)
    assert transposed() == {"dy", "out"}


@thorough
@pytest.mark.parametrize("shape", [(3, 40_001), (150, 16_500), (40, 9, 700)])
def test_threads_and_the_batch_change_no_bit(shape, transposed, set_threads, rng):
    (x, dy), weight = normal(rng, (2, *shape)), normal(rng, shape[-1])
    # With a gap after each column, the strides are the same for every batch.
    wide = np.empty((shape[0] + 9, *shape[1:]), x.dtype, order="F")[: len(x)]
    wide[...] = dy
    set_threads(1)
    expected = check(HOST, "layer_norm_backward", wide, x, weight)
    assert_same_bits(expected.dx, xnorm.layer_norm_backward(dy, x, weight).dx)
    set_threads(5)
    assert_same_bits(tuple(xnorm.layer_norm_backward(wide, x, weight))[:2], tuple(expected)[:2])
    for size in (1, 2, len(x) - 1):
        found = xnorm.layer_norm_backward(wide[:size], x[:size], weight)
        assert_same_bits(found.dx, expected.dx[:size])
    assert transposed() == {"dy"}


@thorough
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1],
        lambda a: a[..., ::-1],
        lambda a: fortran(np.repeat(a, 2, 0))[::2],
        lambda a: fortran(a[0]),
        lambda a: fortran(a[:, :1]),
        lambda a: a.astype(">f4"),
        lambda a: a > 0,
    ],
    ids=["rows_reversed", "reversed", "gaps", "shared", "shared_within", "swapped", "bool"],
)
def test_views_of_a_fortran_ordered_operand(view, transposed, rng):
    x, gate = normal(rng, (21, 11, 35)), view(fortran(normal(rng, (21, 11, 35))))
    expected = check(HOST, "rms_norm", x, post=[("multiply", np.ascontiguousarray(gate))])
    assert_same_bits(xnorm.rms_norm(x, post=post.multiply(gate)), expected)
    assert transposed() == {"post0_operand"}


@thorough
def test_a_mask_and_a_weight_of_two_axes(transposed, rng):
    x, weight, mask = normal(rng, (3, 21, 35)), normal(rng, (21, 35)), rng.random((3, 21, 35)) < 0.7
    options = {"axis": (1, 2), "where": laid_out(mask, (0, 2, 1))}
    check(HOST, "layer_norm", x, fortran(weight), **options)
    check(HOST, "layer_norm_backward", normal(rng, x.shape), x, fortran(weight), **options)
    assert transposed() == {"where", "weight"}


@thorough
@pytest.mark.parametrize(("shape", "tokens"), [((70, 46), (70,)), ((3, 21, 5, 46), (21, 1))])
def test_rotations_of_a_fortran_ordered_x(shape, tokens, transposed, rng):
    x, dy = (fortran(normal(rng, shape)) for _ in "xy")
    tables = normal(rng, (2, *tokens, 23))
    check_rotation(HOST, x, dy, [("rotate", *tables, {})])
    assert transposed() == {"x", "dy", "out"}


@thorough
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_dynamic_scales_beside_a_transposed_operand(form, transposed, rng):
    x = varied(rng, (19, 3 * 32 + 10))
    found = form.call(HOST, "elementwise", np.ones_like(x), post.multiply(fortran(x)))
    assert_same_bits(found, form.quantize(x))
    assert transposed() == {"post0_operand"}


@thorough
@pytest.mark.parametrize("block", [True, 32])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_dynamic_scales_with_out_in_the_other_order(block, orders, transposed, rng):
    x, options = normal(rng, (75, 3 * 32)), {"dtype": "int8", "dynamic_scale": block}
    out = np.zeros(x.shape, np.int8, order=orders[1])
    found = xnorm.elementwise(x.copy(orders[0]), None, out=out, **options)
    assert_same_bits(tuple(found), tuple(xnorm.elementwise(x, None, **options)))
    assert transposed() == {"out"}


@thorough
def test_a_row_too_long_for_a_buffer_is_read_where_it_lies(transposed, rng):
    x = fortran(normal(rng, (9, 300_000)))
    rotation = post.rotate(*normal(rng, (2, 150_000)))
    expected = xnorm.elementwise(np.ascontiguousarray(x), rotation)
    assert_same_bits(xnorm.elementwise(x, rotation), expected)
    assert not transposed()


@thorough
@pytest.mark.parametrize("width", [2, 3])
def test_the_statistics_of_short_slices_do_not_depend_on_their_neighbours(width, rng):
    x = normal(rng, (1037, width), mean=5) * 10.0 ** rng.integers(-9, 9, (1037, 1))
    count, mean, var = whole = xnorm.summarize(x, axis=1)
    np.testing.assert_array_equal(count, width)
    exact = x.astype(np.longdouble)
    np.testing.assert_allclose([mean, var], [exact.mean(1), exact.var(1)], rtol=1e-12)
    for part in (slice(0, 7), slice(3, 12), slice(500, None)):
        assert_same_bits(tuple(xnorm.summarize(x[part], axis=1)), tuple(v[part] for v in whole))
