"""A cached plan never serves a call that it does not fit.

Each test makes one call, and then another that differs from it in one respect.
"""

from unittest import mock

import numpy as np
import pytest

import xnorm
from tests.support.backends import on_kernels
from tests.support.bounds import assert_same_bits, check, judge
from tests.support.samples import normal
from xnorm import post
from xnorm._core import plan

pytestmark = pytest.mark.thorough

SHAPE = (40, 40)


@pytest.fixture(autouse=True)
def _empty_cache():
    plan.forget_all()
    yield
    plan.forget_all()


def at_offset(array, offset):
    """A copy that lies this many bytes past a cache line."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def layer_norm(**arguments):
    kept = {name: np.array(value) for name, value in arguments.items()}
    result = xnorm.layer_norm(**arguments)
    judge(np.asarray(result), "layer_norm", **kept)
    return result


@pytest.fixture
def arrays(rng):
    shapes = {"x": SHAPE, "weight": SHAPE[-1], "out": SHAPE}
    return {name: at_offset(normal(rng, shape), 0) for name, shape in shapes.items()}


def test_a_repeated_call_finds_its_plan(arrays):
    xnorm.layer_norm(**arrays)
    before = plan.find.cache_info()
    xnorm.layer_norm(**{name: at_offset(a, 0) for name, a in arrays.items()}, eps=0.25)
    assert plan.find.cache_info().misses == before.misses > 0


@on_kernels
@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.usefixtures("always_bypassing")
def test_alignment(backend, arrays, name):
    # Streaming stores are the only host instructions that need an alignment.
    expected = check(backend, "layer_norm", **arrays).copy()
    for offset in (16, 8, 4, *[1] * (backend.name == "host")):
        arrays[name] = at_offset(arrays[name], offset)
        arrays["out"][...] = np.nan
        assert_same_bits(backend.call("layer_norm", **arrays), expected)


@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.parametrize(
    "changed",
    [
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a[::-1],
        lambda a: a.view(type("Subclass", (np.ndarray,), {})),
    ],
    ids=["byte_order", "direction", "subclass"],
)
def test_another_kind_of_array(arrays, name, changed):
    layer_norm(**arrays)
    arrays[name] = changed(arrays[name])
    assert layer_norm(**arrays) is arrays["out"]


@pytest.mark.parametrize("dtypes", [("float16", "bfloat16", "int16"), ("int8", "uint8", "bool")])
def test_dtypes_of_one_size(dtypes, rng):
    for dtype in dtypes:
        layer_norm(x=rng.integers(-3, 3, SHAPE).astype(dtype))


def test_writability(arrays):
    out = layer_norm(**arrays)
    out[...] = 7
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        xnorm.layer_norm(**arrays)
    assert (out == 7).all()


@pytest.mark.parametrize("name", ["x", "weight", "out"])
def test_a_mask(arrays, name):
    layer_norm(**arrays)
    with pytest.raises(TypeError, match=f"{name} must be a dense array with no mask"):
        xnorm.layer_norm(**arrays | {name: np.ma.masked_array(arrays[name])})


def test_an_array_reshaped_in_place(rng):
    x = normal(rng, SHAPE)
    layer_norm(x=x)
    x.resize((20, 80))
    layer_norm(x=x)


def test_overlap_after_separate_arrays(rng):
    both = normal(rng, (41, 40))
    layer_norm(x=both[:-1].copy(), out=both[1:].copy())
    layer_norm(x=both[:-1], out=both.copy()[1:])
    layer_norm(x=both[:-1], out=both[1:])


def test_one_array_for_both_outputs_after_two(rng):
    x, y, total = (normal(rng, SHAPE) for _ in range(3))
    xnorm.add_rms_norm(x, x, out=y, residual_out=total)
    with pytest.raises(ValueError, match="out must not overlap residual_out"):
        xnorm.add_rms_norm(x, x, out=y, residual_out=y)


@pytest.mark.parametrize(
    ("function", "name", "valid", "equal"),
    [
        ("layer_norm", "axis", 1, True),
        ("layer_norm", "axis", 1, 1.0),
        ("layer_norm", "axis", (0, 1), (False, True)),
        ("layer_norm", "eps", 1, True),
        ("layer_norm", "weight_offset", 0.0, False),
        ("group_norm", "num_groups", 1, True),
        ("group_norm", "num_groups", 2, 2.0),
        ("instance_norm", "channel_axis", 1, np.True_),
    ],
)
def test_a_wrong_option_that_equals_a_valid_one(function, name, valid, equal, rng):
    x = normal(rng, SHAPE)
    getattr(xnorm, function)(x, **{name: valid})
    with pytest.raises(TypeError, match=f"{name} must be"):
        getattr(xnorm, function)(x, **{name: equal})


def test_a_number_and_an_array_trade_places(rng):
    x, array = normal(rng, SHAPE), normal(rng, SHAPE)
    y = xnorm.layer_norm(x)
    for condition, other in [(array > 0, 2.0), (0.0, array > 0)]:
        actual = xnorm.layer_norm(x, post=post.where(condition, other))
        np.testing.assert_array_equal(actual, np.where(condition, y, other))


BATCHED = {
    "rows": ("layer_norm", (24,), {}, 2),
    "columns": ("layer_norm", (6, 10), {"axis": -2}, 2),
    "groups": ("group_norm", (6, 20), {"num_groups": 2}, 1),
    "instances": ("instance_norm", (20, 6), {"channel_axis": -1}, 1),
}


@on_kernels
@pytest.mark.parametrize(("function", "tail", "options", "rank"), BATCHED.values(), ids=BATCHED)
def test_a_shared_blueprint_gives_the_bits_of_one_made_for_the_call(
    backend, function, tail, options, rank, rng, monkeypatch
):
    def results():
        found = []
        for batch, (x, dy) in arrays.items():
            weight = np.ones(6 if len(tail) > 1 else 24, np.float32)
            per_sample = [("multiply", dy[(slice(None), *(slice(1),) * (x.ndim - 1))])]
            steps = per_sample if batch[0] == 5 else None
            y, stats = backend.call(function, x, weight=weight, return_stats=True, **options)
            gradients = backend.call(
                f"{function}_backward", dy, x, weight=weight, stats=stats, post=steps, **options
            )
            found.append((y, stats, gradients))
        return tuple(found)

    batches = [(3, 4), (1, 7), (7, 1), (1, 1), (5, 2), (5, 3), (300, 2), (2, 2)]
    arrays = {batch: normal(rng, (2, *batch[:rank], *tail)) for batch in batches}
    shared = results()
    assert plan._shared_blueprint.cache_info().hits
    plan.forget_all()
    monkeypatch.setattr("xnorm._core.batches.split", lambda *_: None)
    assert_same_bits(shared, results())


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-1, ::-1],
        lambda a: a[:, ::2],
        lambda a: a[..., :5],
        lambda a: a.transpose(1, 0, 2),
        lambda a: a.transpose(1, 2, 0),
        lambda a: np.broadcast_to(a[:1, :1], a.shape),
        lambda a: np.broadcast_to(a[..., :1], a.shape),
    ],
)
def test_batches_that_are_not_dense(view, rng):
    for shape in [(3, 4, 20), (5, 2, 20), (2, 2, 20), (20, 20, 20)]:
        x = view(normal(rng, shape))
        y = layer_norm(x=x, weight=normal(rng, x.shape[-1]))
        assert y.strides == np.empty_like(x).strides or 0 in x.strides


def test_an_error_names_the_calls_own_batch(rng):
    x = normal(rng, (7, 9, 8))
    xnorm.layer_norm(x, x[0, 0])
    with pytest.raises(ValueError, match=r"broadcast to x \(7, 9, 8\), got \(5,\)"):
        xnorm.layer_norm(x, x[0, 0, :5])
    with pytest.raises(ValueError, match=r"x's shape \(7, 9, 8\), got \(1, 2, 8\)"):
        xnorm.layer_norm(x, out=x[:1, :2].copy())


def test_out_whose_rows_meet_only_in_a_longer_batch():
    memory, x = np.zeros(1000, np.float32), np.ones((3, 2, 4), np.float32)
    out = np.lib.stride_tricks.as_strided(memory, x.shape, (16, 32, 4))
    xnorm.layer_norm(x[:2], out=out[:2])
    with pytest.raises(ValueError, match="out must not overlap itself"):
        xnorm.layer_norm(x, out=out)


def test_a_backends_error_for_the_stand_in_batch_is_not_swallowed(monkeypatch):
    plan.forget_all()
    prepare = mock.Mock(side_effect=[ValueError("a fault in planning"), mock.DEFAULT])
    monkeypatch.setattr("xnorm._host.prepare", prepare)
    with pytest.raises(ValueError, match="a fault in planning"):
        xnorm.layer_norm(np.ones((5, 8)))
