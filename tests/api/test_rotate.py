"""`post.rotate`, by every way in."""

import pickle

import numpy as np
import pytest

import xnorm
from tests.support import backends, reference, reference_post
from tests.support.bounds import TOLERANCE, assert_same_bits, assert_within
from tests.support.float8 import LARGEST
from tests.support.libraries import Chunked, backend_for, every_way_and_jax
from tests.support.samples import Case, laid_out, normal
from tests.support.training import assert_finite_differences
from xnorm import post

thorough = pytest.mark.thorough
FORMS = {
    "halves": (24, 12, {}),
    "interleaved": (24, 12, {"interleaved": True}),
    "partial halves, an entry for each element": (23, 10, {"width": 10}),
    "partial interleaved, an entry for each element": (23, 6, {"width": 6, "interleaved": True}),
}
"""The width of x, that of the tables, and the keywords."""
each_form = pytest.mark.parametrize("form", FORMS)


def rotation(rng, shape, dtype="float32", **keywords):
    """Each entry is drawn alone, so that no mix-up of two goes unseen."""
    cos, sin = rng.uniform(-1, 1, (2, *shape)).astype(dtype)
    return ("rotate", cos, sin, keywords)


def check_rotated(backend, function, x, step, out=None, **options):
    """A result has the errors of two values."""
    if function == "elementwise":
        f = reference.Elementwise(x, [step])
        y = backend.call(function, x, steps=[step], out=out)
    else:
        f = reference.Forward(function, x, post=[step], **options)
        y = backend.call(function, x, post=[step], out=out, **options)
    slack = 2 * TOLERANCE[f.arithmetic] * abs(f.affine).max(-1, keepdims=True)
    assert_within("y", y, f.y, slack, x.dtype.name)
    return y


@pytest.mark.parametrize(
    ("keywords", "y"),
    [
        ({}, [-3, 2, 1, 4]),
        ({"interleaved": True}, [-2, 1, 3, 4]),
        ({"width": 2}, [-2, 2, 3, 4]),
    ],
)
def test_known_values(keywords, y):
    """A quarter turn and none."""
    x, step = np.arange(1.0, 5), ("rotate", [0.0, 1.0], [1.0, 0.0], keywords)
    assert reference_post.apply([step], x)[0].tolist() == y
    assert backends.get("host").call("elementwise", x, steps=[step]).tolist() == y


@thorough
@every_way_and_jax
@each_form
def test_values(way, form, rng):
    width, entries, keywords = FORMS[form]
    backend, x = backend_for(way, 3), normal(rng, (5, 4, width))
    step = rotation(rng, (5, 1, entries), **keywords)
    check_rotated(backend, "rms_norm", x, step, weight=normal(rng, width))
    y = check_rotated(backend, "elementwise", x, step)
    rest = np.s_[..., keywords.get("width", width) :]
    assert_same_bits(y[rest], x[rest])


@thorough
@pytest.mark.parametrize(
    ("way", "form"),
    [
        *((way, form) for way in ("host", "generic") for form in FORMS),
        *((way, form) for way in ("cuda", "dask_split") for form in list(FORMS)[::3]),
    ],
)
def test_every_gradient_with_steps_on_both_sides(way, form, rng):
    width, entries, keywords = FORMS[form]
    steps = [
        ("multiply", normal(rng, (4, width), "float64")),
        rotation(rng, (5, 1, entries), "float64", **keywords),
        ("gate", normal(rng, (5, 4, width), "float64")),
    ]
    case = Case("layer_norm", (5, 4, width))
    assert_finite_differences(backend_for(way, 3), case, rng, [], steps)


@thorough
@every_way_and_jax
def test_the_backward_pass_turns_back(way, rng):
    dy, x = normal(rng, (2, 5, 4, 24))
    _, cos, sin, _ = step = rotation(rng, (5, 1, 12))
    dx = backend_for(way, 3).call("elementwise_backward", dy, x, steps=[step])
    exact = reference.Elementwise(dy, [("rotate", cos, -sin)]).y
    assert_within("dx", dx, exact, TOLERANCE["float32"] * abs(dy).max(), "float32")


@thorough
@backends.on_kernels
@pytest.mark.parametrize("interleaved", [False, True])
def test_in_place_in_a_packed_projection(backend, interleaved, rng):
    qkv, weight = normal(rng, (9, 6, 128), "bfloat16"), normal(rng, 128, "bfloat16")
    step = rotation(rng, (9, 1, 64), interleaved=interleaved)
    expected = qkv.copy()
    expected[:, :4] = check_rotated(backend, "rms_norm", qkv[:, :4], step, weight=weight)
    there = backend.from_numpy(qkv, writable=True)
    q, steps = there[:, :4], reference_post.build([step], backend.from_numpy)
    assert xnorm.rms_norm(q, backend.from_numpy(weight), post=steps, out=q) is q
    assert_same_bits(backend.to_numpy(there), expected)


@thorough
@backends.on_kernels
@pytest.mark.parametrize("function", ["layer_norm", "elementwise"])
@pytest.mark.parametrize("width", [2, 1002, 140_002])
def test_in_place_at_any_width(backend, function, width, rng):
    x = normal(rng, (3, width))
    check_rotated(backend, function, x, rotation(rng, (width // 2,)), out=x)


@thorough
@backends.on("host")
def test_any_layout_and_several_axes(backend, rng):
    x, step = normal(rng, (6, 5, 8)), rotation(rng, (6, 1, 4))
    for view in (laid_out(x, (2, 0, 1)), normal(rng, (12, 5, 16))[::-2, :, ::-2]):
        check_rotated(backend, "rms_norm", view, step)
        check_rotated(backend, "elementwise", view, step, out=view)
    check_rotated(backend, "rms_norm", x, step, axis=(1, 2))


@thorough
@backends.on("host")
def test_any_thread_count_and_batch(backend, rng, set_threads):
    x, (_, cos, sin, _) = normal(rng, (301, 8, 128)), rotation(rng, (301, 1, 64))
    set_threads(1)
    y = check_rotated(backend, "rms_norm", x, ("rotate", cos, sin))
    set_threads(3)
    for rows in (301, 7, 1):
        steps = [("rotate", cos[:rows], sin[:rows])]
        assert_same_bits(backend.call("rms_norm", x[:rows], post=steps), y[:rows])


@thorough
@backends.on_kernels
def test_after_an_add_and_before_a_dynamic_scale(backend, rng):
    (x, residual), steps = normal(rng, (2, 3, 64)), [rotation(rng, (3, 32))]
    y, total, scale = backend.call(
        "add_rms_norm", x, residual, post=steps, dtype="int8", dynamic_scale=32
    )
    v = reference.Forward("rms_norm", total, post=steps).y.reshape(3, 2, 32)
    exact = abs(v).max(-1) / LARGEST["int8"]
    assert_within("scale", scale, exact, 2 * TOLERANCE["float32"] * exact, "float32")
    assert_within("y", y.reshape(v.shape), v / exact[..., None], 1e-3, "int8")


@thorough
def test_chunks_that_part_the_pairs(rng):
    x, backend = normal(rng, (6, 24)), Chunked(((1, 5), (5, 1, 18)))
    check_rotated(backend, "layer_norm", x, rotation(rng, (6, 12), interleaved=True))


def test_a_step_pickles():
    step = post.rotate([0.0], [1.0], interleaved=True, width=2)
    y = xnorm.elementwise([1.0, 2.0, 3.0], pickle.loads(pickle.dumps(step)))
    assert y.tolist() == [-2, 1, 3]
    assert repr(step) == "post.rotate([0.0], [1.0], interleaved=True, width=2)"


def test_a_function_may_not_take_one_table_for_both():
    table = np.ones(1)
    with pytest.raises(ValueError, match="rotate by two tables, got one as cos and sin"):
        xnorm.elementwise(
            np.ones(4), post.function(lambda v: post.rotate(table, table, width=2)(v))
        )


@pytest.mark.parametrize("width", [b"101", b"2.5", b"-20", b"cos"])
def test_a_stored_step_with_a_damaged_width_is_refused(width):
    stored = pickle.dumps(post.rotate([0.0], [1.0], width=100))
    with pytest.raises(ValueError, match=r"damaged.*an even width"):
        pickle.loads(stored.replace(b"sin 100", b"sin " + width))


def tables(*shape):
    return ("rotate", *np.ones((2, *shape), np.float32))


@pytest.mark.parametrize(
    ("width", "options", "words"),
    [
        (7, {"post": [tables(7)]}, "even"),
        (8, {"post": [(*tables(5), {"width": 5})]}, "even"),
        (8, {"post": [(*tables(5), {"width": 10})]}, "width"),
        (8, {"post": [(*tables(1), {"width": -2})]}, "width"),
        (8, {"post": [tables(3)]}, "cos"),
        (8, {"post": [tables(1)]}, "cos"),
        (8, {"post": [tables(3, 4)]}, "cos"),
        (8, {"post": [(*tables(4)[:2], np.ones(5, np.float32))]}, "sin"),
        (8, {"post": [tables(4)] * 2}, "rotat"),
        (8, {"pre": [tables(4)]}, "rotat"),
        (8, {"post": [tables(4)], "axis": 0}, "last"),
    ],
)
def test_errors(backend, width, options, words):
    x = np.full((2, width), 77, np.float32)
    with pytest.raises(ValueError, match=words):
        backend.call("rms_norm", x, out=x, **options)
    assert (x == 77).all()


@thorough
@backends.on("host", "generic", "cuda")
def test_a_masked_element_gives_its_partner_nothing(backend, rng):
    (x, dy), step = normal(rng, (2, 3, 40), "float64"), rotation(rng, (3, 20), "float64")
    where = rng.random(x.shape) < 0.6
    masking = [("where", where, 0.0), step, ("where", where, 0.0)]
    weight, bias = normal(rng, (2, 40), "float64")
    x, dy = np.where(where, x, np.nan), np.where(where, dy, np.nan)
    plain = backend.call("rms_norm", x, weight, bias, where=where)
    y = backend.call("rms_norm", x, weight, bias, where=where, post=[step])
    np.testing.assert_allclose(y, backend.call("elementwise", plain, steps=masking), atol=1e-13)
    upstream = backend.call("elementwise_backward", dy, plain, steps=masking)
    expected = backend.call("rms_norm_backward", upstream, x, weight, bias, where=where)
    found = backend.call("rms_norm_backward", dy, x, weight, bias, where=where, post=[step])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, equal_nan=False)


def test_within_a_function_of_one_s_own(rng):
    x, (_, cos, sin, _) = normal(rng, (3, 8)), rotation(rng, (4,))
    y = xnorm.elementwise(x, lambda v: post.rotate(cos, sin)(2 * v))
    assert_same_bits(y, xnorm.elementwise(x, [post.multiply(2), post.rotate(cos, sin)]))
    for misuse in (
        lambda v, c: post.rotate(2 * c, sin)(v),
        lambda v, c: post.rotate(c, sin)(v * c),
    ):
        with pytest.raises(ValueError, match="tables that are passed as arrays"):
            xnorm.elementwise(x, post.function(misuse, cos))
