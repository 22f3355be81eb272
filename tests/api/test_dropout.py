"""`post.dropout`: one mask, which a published generator decides, by every way in."""

import pickle

import numpy as np
import pytest

import xnorm
from tests.support import backends
from tests.support.bounds import check
from tests.support.libraries import Chunked, backend_for, every_way_and_jax
from tests.support.reference_post import dropped, threefry
from tests.support.samples import GEOMETRIES, each, laid_out, normal
from tests.support.training import assert_finite_differences
from xnorm import post

thorough = pytest.mark.thorough
SEED = 0xFEDCBA98_76543211
STEPS = [("dropout", 0.3, SEED)]


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        (0, 0, (0x6B200159, 0x99BA4EFE)),
        (2**64 - 1, 2**64 - 1, (0x1CB996FC, 0xBB002BE7)),
        (0x85A308D3_243F6A88, 0x03707344_13198A2E, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_reference_gives_the_known_answers(counter, key, words):
    """They are the lines for threefry2x32 with 20 rounds in Random123's `kat_vectors`."""
    assert tuple(word.item() for word in threefry(key, [counter])) == words


def assert_mask(y, p=0.3, seed=SEED, start=0):
    np.testing.assert_array_equal(y == 0, dropped(y.shape, p, seed, start))


@thorough
@every_way_and_jax
def test_the_mask_is_the_generator_s(way, rng):
    backend, (dy, x) = backend_for(way, 3), normal(rng, (2, 4, 5, 7))
    assert_mask(check(backend, "elementwise", x, steps=STEPS))
    assert_mask(check(backend, "elementwise_backward", dy, x, steps=STEPS))
    check(backend, "add_layer_norm", x, dy, pre=STEPS)


@thorough
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_first_known_answer_has_the_first_four_thresholds(backend, dtype):
    x = np.ones(4, dtype)
    for i, bits in enumerate([0x6B2001, 0x01596B, 0x99BA4E, 0x4EFE99]):
        for p, is_kept in [(bits * 2.0**-24, True), (bits * 2.0**-24 + 2.0**-40, False), (0, True)]:
            assert bool(backend.call("elementwise", x, steps=[("dropout", p, 0)])[i]) == is_kept


@pytest.mark.parametrize("p", [0.5, 0.1])
def test_the_neighbours_that_share_a_draw_are_dropped_independently(p):
    y = xnorm.elementwise(np.ones((2**18, 4), np.float32), post.dropout(p, SEED))
    found = np.bincount((y == 0) @ [1, 2, 4, 8], minlength=16)
    drops = np.array([pattern.bit_count() for pattern in range(16)])
    expected = len(y) * p**drops * (1 - p) ** (4 - drops)
    # With 15 degrees of freedom, chi-squared exceeds this one time in 1,000.
    assert ((found - expected) ** 2 / expected).sum() < 37.7


@thorough
@backends.on_kernels
def test_rows_that_start_at_each_place_of_a_draw(backend):
    for shape in [(5, 1), (5, 7), (5, 18), (5, 107), (4, 2, 13)]:
        padded = np.ones((*shape[:-1], shape[-1] + 1), np.float32)
        for x in (np.ones(shape, np.float32), padded[..., 1:]):
            assert_mask(backend.call("rms_norm", x, post=STEPS))
    assert_mask(backend.call("elementwise", np.ones((5, 54), np.float32)[:, ::2], steps=STEPS))


@thorough
@backends.on_kernels
@pytest.mark.parametrize("interleaved", [False, True])
def test_after_a_rotation(backend, interleaved):
    tables = np.ones(21, np.float32), np.zeros(21, np.float32)
    steps = [("rotate", *tables, {"width": 42, "interleaved": interleaved}), *STEPS]
    for width in (42, 51, 64):
        assert_mask(backend.call("elementwise", np.ones((5, width), np.float32), steps=steps))


def test_the_share_that_is_dropped_and_the_mean():
    y = xnorm.elementwise(np.ones(100_000, np.float32), post.dropout(0.1, 1))
    assert (y == 0).mean() == pytest.approx(0.1, abs=0.004)
    assert y.mean() == pytest.approx(1, abs=0.004)


@thorough
def test_a_dropped_element_is_zero_whatever_it_held(backend):
    x = np.tile(np.array([np.nan, np.inf, -np.inf], np.float32), 20)
    assert_mask(backend.call("elementwise", x, steps=STEPS))


@thorough
@backends.on_kernels
def test_any_layout(backend, rng):
    x = normal(rng, (6, 5, 8))
    strided = normal(rng, (12, 5, 9))[::-2, :, 1:]
    for view in (laid_out(x, (2, 0, 1)), strided, np.broadcast_to(x[0], x.shape)):
        assert_mask(backend.call("elementwise", view, steps=STEPS))
    assert_mask(backend.call("elementwise", x, steps=STEPS, out=laid_out(x, (1, 2, 0))))


@thorough
@backends.on("host")
@pytest.mark.parametrize("shape", [(300_001,), (100_001, 3), (3, 100_001), (401, 768)], ids=str)
def test_any_thread_count_and_batch(backend, shape, rng, set_threads):
    x = normal(rng, shape, mean=9)
    for threads, rows in [(1, x), (3, x), (3, x[:2])]:
        set_threads(threads)
        assert_mask(backend.call("elementwise", rows, steps=STEPS))
        assert_mask(backend.call("rms_norm", rows, post=STEPS))
        assert_mask(backend.call("add_rms_norm", rows, 0 * rows, pre=STEPS)[1])


@thorough
@backends.on("host", "generic")
@each(GEOMETRIES)
def test_gradients_in_each_geometry(backend, case, rng):
    after = [("dropout", 0.5, 1), ("multiply", normal(rng, case.shape[-1], "float64"))]
    assert_finite_differences(backend, case, rng, STEPS, after)


@thorough
@backends.on("cuda")
@each(GEOMETRIES, "rows", "groups_last")
def test_after_a_norm_on_cuda(backend, case, rng):
    y, _ = case.check(backend, rng, normal(rng, case.shape), post=STEPS)
    assert_mask(y)


@thorough
@pytest.mark.parametrize("chunks", [((1, 4, 1), (7, 1, 32)), (5, -1), (1, 39)], ids=str)
def test_any_chunks(chunks, rng):
    case = GEOMETRIES["rows"]
    assert_finite_differences(Chunked(chunks), case, rng, STEPS, [("dropout", 0.5, 1)])


@thorough
@pytest.mark.parametrize("start", [2**24 - 10, 2**32 - 9, 2**34 - 11, 2**40])
def test_an_index_that_needs_both_words(start):
    """Only the last chunk is computed."""
    x = pytest.importorskip("dask.array").ones(start + 99, chunks=((start, 99),), dtype="float32")
    assert_mask(xnorm.elementwise(x, post.dropout(0.3, SEED)).blocks[1].compute(), start=start)


@thorough
@every_way_and_jax
def test_the_seed_may_be_an_array(way):
    x = np.ones((4, 30), np.float32)
    seed = np.array([2**31 - 1], "int32") if way == "jax" else np.array([2**62 + 12345])
    y = backend_for(way, 2).call("elementwise", x, steps=[("dropout", 0.3, seed)])
    assert_mask(y, seed=seed)


@thorough
@pytest.mark.parametrize("wide", [False, True], ids=["32_bits", "64_bits"])
def test_a_numpy_seed_beside_a_jax_x(wide):
    jax, x = pytest.importorskip("jax"), np.ones(99, np.float32)
    seeds = [(2**32 - 1, "int64"), (7, ">u8"), (-5, "int64"), (2**32, "int64"), (SEED, "uint64")]
    with jax.enable_x64(wide):
        for seed, dtype in seeds:
            step = post.dropout(0.3, np.array([seed], dtype))
            if wide or seed < 2**32:
                y = xnorm.elementwise(jax.numpy.asarray(x), step)
                assert_mask(np.asarray(y), seed=seed % 2**64)
            else:
                with pytest.raises(ValueError, match=f"seed must fit 32 bits.* got {seed}"):
                    xnorm.elementwise(jax.numpy.asarray(x), step)


def test_a_kept_step_reads_its_seed_at_each_call():
    x, seed = np.ones(99, np.float32), np.array(SEED, np.uint64)
    step = post.dropout(0.3, seed)
    assert_mask(xnorm.elementwise(x, step))
    seed += 1
    assert_mask(xnorm.elementwise(x, step), seed=SEED + 1)
    assert_mask(xnorm.elementwise(x, pickle.loads(pickle.dumps(post.dropout(0.3, SEED)))))


@pytest.mark.parametrize(
    ("p", "seed", "error", "words"),
    [
        *((p, 0, ValueError, r"\bp must") for p in (-0.1, 1, 1.5, np.nan)),
        ("0.1", 0, TypeError, r"\bp must"),
        *((0.1, seed, ValueError, "seed") for seed in (-1, 2**64, np.array([1, 2]))),
        *((0.1, seed, TypeError, "seed") for seed in (1.0, np.array([1.0]))),
        (0.1, None, (TypeError, ValueError), "seed"),
    ],
)
def test_errors(p, seed, error, words):
    x = np.full((2, 8), 77, np.float32)
    with pytest.raises(error, match=words):
        xnorm.add_rms_norm(x, x.copy(), pre=post.dropout(p, seed), out=x)
    assert (x == 77).all()


def test_a_stored_step_with_a_damaged_seed_is_refused():
    stored = pickle.dumps(post.dropout(0.5, 1))
    with pytest.raises(ValueError, match=r"damaged.*a seed among the parameters"):
        pickle.loads(stored.replace(b"seed3;", b"1e+30;"))
