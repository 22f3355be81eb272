"""`softmax`, `log_softmax`, `logsumexp`, `l1_normalize` and `minmax_scale`, and their gradients."""

import numpy as np
import pytest

import xnorm
from tests.support.backends import on, on_kernels
from tests.support.bounds import assert_same_bits, assert_within
from tests.support.defined import REFERENCES, check_defined, exact
from tests.support.samples import normal
from xnorm import post
from xnorm._api.binding import public
from xnorm._core import call_graph, functions
from xnorm._graph import definitions

inf, nan = np.inf, np.nan
thorough = pytest.mark.thorough
each = pytest.mark.parametrize("name", REFERENCES)
EXPONENTIAL = ["softmax", "log_softmax", "logsumexp"]
SLICINGS = {
    "columns": ((50, 24), 0),
    "two_axes": ((5, 6, 20), (0, 2)),
    "everything": ((7, 30), None),
    "one_element": ((6, 1), 1),
    "long_rows": ((2, 70_000), 1),
}


@on("host", "generic")
@each
def test_rows(backend, name, rng):
    check_defined(backend, name, normal(rng, (6, 40), std=5))


@thorough
@each
@pytest.mark.parametrize(("shape", "axis"), SLICINGS.values(), ids=SLICINGS)
@on("host", "generic")
def test_slicings(backend, name, shape, axis, rng):
    check_defined(backend, name, normal(rng, shape, mean=1000, std=5), axis=axis)


@thorough
@each
@on_kernels
def test_long_columns(backend, name, rng):
    """The generic path's sums along them are only as good as its library's."""
    check_defined(backend, name, normal(rng, (66_000, 3), mean=1000, std=5), axis=0)


@thorough
@each
def test_any_magnitude(backend, name, rng):
    sizes = np.float32([[1e-36], [1e-20], [1], [100], [1e20], [3e38]])
    x = sizes * rng.uniform(-1, 1, (6, 40)).astype("f")
    check_defined(backend, name, x, **({"eps": 0} if name == "l1_normalize" else {}))


@thorough
@each
@on("host")
def test_other_dtypes(backend, name, rng):
    sizes = np.array([[1e-305], [1], [1e308]])
    check_defined(backend, name, sizes * rng.uniform(-1, 1, (3, 40)))
    check_defined(backend, name, normal(rng, (6, 40), "bfloat16"))


@thorough
@each
def test_a_mask_hides_anything(backend, name, rng):
    x, where = normal(rng, (6, 40)), rng.random((6, 40)) < 0.6
    where[0] = False
    x[~where] = rng.choice([nan, inf, -inf, 3e38], np.sum(~where))
    y, dx = check_defined(backend, name, x, where=where)
    assert (y[0] == (-inf if name.startswith("log") else 0)).all()
    assert not dx[~where].any()


@thorough
@pytest.mark.parametrize("name", EXPONENTIAL)
@pytest.mark.parametrize("length", [40, 70_000])
@on("host", "generic")
def test_infinities_and_nans_as_in_scipy(backend, name, length, rng):
    special = pytest.importorskip("scipy.special")
    x = normal(rng, (6, length))
    x[0, 3], x[1, 1:-1], x[2, -1], x[3, :2], x[4, :2] = inf, -inf, nan, (inf, -inf), (inf, nan)
    x[5, length // 2 :] -= 1e4
    with np.errstate(all="ignore"):
        wanted = getattr(special, name)(x.astype(float), axis=-1)
    np.testing.assert_allclose(backend.call(name, x), wanted, rtol=4e-6, atol=1e-30)


@thorough
@pytest.mark.parametrize("name", EXPONENTIAL)
def test_a_slice_of_minus_infinity(backend, name, rng):
    x = normal(rng, (6, 40))
    x[0], x[1, 1:] = -inf, -inf
    y, _ = check_defined(backend, name, x)
    assert (y[0] == (0 if name == "softmax" else -inf)).all()
    assert not backend.call(f"{name}_backward", np.full_like(y, nan), x)[0].any()


@thorough
def test_exact_results(backend, rng):
    x = normal(rng, (6, 40), mean=7)
    x[0], x[1], x[2, 1:], x[3, :5], x[3, 5:8] = 0, 0.1, 0, 20, -20
    y, dx = check_defined(backend, "minmax_scale", x)
    assert not y[:2].any()
    assert not dx[:2].any()
    assert (y[2:].min(1).tolist(), y[2:].max(1).tolist()) == ([0] * 4, [1] * 4)
    for eps in (0, 1e-12, 300):
        y, _ = check_defined(backend, "l1_normalize", x, eps=eps)
        assert not y[0].any()
        assert eps > 1 or y[2, 0] == 1


@thorough
def test_nans_are_skipped_and_kept(backend, rng):
    x, where = normal(rng, (6, 40)), rng.random(40) < 0.8
    x[rng.random(x.shape) < 0.2], x[0] = nan, nan
    check_defined(backend, "minmax_scale", x, skip_nan=True, where=where)
    assert np.isnan(backend.call("minmax_scale", x)).all()


@each
@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_empty(backend, name, shape):
    y, dx = check_defined(backend, name, np.empty(shape, np.float32))
    assert (y.shape, dx.shape) == (shape[:1] if name == "logsumexp" else shape, shape)


@thorough
@each
@on("host", "generic")
def test_steps_and_their_operands(backend, name, rng):
    x, dy = rng.standard_normal((2, 5, 8))
    scale, shift, where = rng.standard_normal(8), rng.standard_normal((5, 1)), np.arange(8) != 2
    x[:, 2], dy = nan, dy[:, 0] if name == "logsumexp" else dy * where
    steps = {"pre": [("multiply", scale), ("tanh",)], "where": where}
    steps |= {} if name == "logsumexp" else {"post": [("add", shift), ("tanh",)]}

    def y(x, scale, shift):
        found = exact(name, np.tanh(x * scale), where=where)[0]
        return found if name == "logsumexp" else np.where(where, np.tanh(found + shift), found)

    assert_within("y", backend.call(name, x, **steps), y(x, scale, shift), 1e-13, "float64")
    dx, of_operands = backend.call(f"{name}_backward", dy, x, **steps, return_operand_grads=True)
    assert len(of_operands) == len(steps) - 1
    for i, gradient in enumerate((dx, *of_operands)):
        direction, inputs = rng.standard_normal(gradient.shape), [x, scale, shift]
        ends = [y(*inputs[:i], inputs[i] + h * direction, *inputs[i + 1 :]) for h in (1e-6, -1e-6)]
        change = np.subtract(*np.nan_to_num(ends, neginf=0)) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(np.vdot(dy, change), abs=1e-7)


@thorough
def test_dropout_and_quantized_results(backend, rng):
    x, steps = normal(rng, (3, 6, 40)), [post.dropout(0.5, 7), post.multiply(2000.0)]
    wanted = backend.call("elementwise", backend.call("softmax", x), tuple(steps), dtype="int8")
    assert_same_bits(backend.call("softmax", x, post=tuple(steps), dtype="int8"), wanted)


@thorough
@on_kernels
def test_buffers(backend, rng):
    x, dy = normal(rng, (2, 6, 40))
    y, dx = backend.call("softmax", x), backend.call("softmax_backward", dy, x)
    bits = backend.call("softmax", x, dtype="float8_e4m3fn", out=np.empty(x.shape, np.uint8))
    assert_same_bits(bits, y.astype("float8_e4m3fn").view(np.uint8))
    total = backend.call("logsumexp", x, keepdims=True)
    assert backend.call("softmax_backward", dy, x, out=dy) is dy
    assert backend.call("softmax", x, out=x) is x
    assert_same_bits((x, dy), (y, dx))
    assert total.shape == (6, 1)


@thorough
def test_a_buffer_within_x(rng):
    x = normal(rng, (40, 40))
    wanted = xnorm.logsumexp(x)
    assert_same_bits(xnorm.logsumexp(x, out=x[-1]), wanted)


def test_a_new_batch_builds_no_graph(rng, monkeypatch):
    def run(batch):
        x = normal(rng, (batch, 3, 40))
        return xnorm.logsumexp_backward(xnorm.logsumexp(x), x), x

    run(2)
    monkeypatch.setattr(call_graph, "function_of", None)
    dx, x = run(9)
    wanted, size = exact("logsumexp", x, exact("logsumexp", x)[0])
    assert_within("dx", dx, wanted, 4e-6 * size, "float32")


def test_refusals(backend):
    x, table = np.ones((5, 4), np.float32), np.ones(2, np.float32)
    with pytest.raises(ValueError, match="softmax: post must hold no rotation"):
        backend.call("softmax", x, post=[("rotate", table, table)])
    with pytest.raises(ValueError, match="standardize: post must hold no rotation"):
        backend.call("standardize", x, skip_nan=True, post=[("rotate", table, table)])
    with pytest.raises(ValueError, match="dtype must hold floats, unless a step in post scales"):
        backend.call("minmax_scale", x, dtype="uint8")
    with pytest.raises(ValueError, match=r"dy must have shape \(5,\), got \(2,\)"):
        backend.call("logsumexp_backward", table, x)
    with pytest.raises(ValueError, match=r"out must have shape \(5, 1\), got \(5, 4\)"):
        backend.call("logsumexp", x, keepdims=True, out=x)


@on("host", "generic")
def test_a_further_function_is_a_definition_and_a_signature(backend, rng, monkeypatch):
    monkeypatch.setattr(functions, "FUNCTIONS", {})
    monkeypatch.setattr(functions, "BACKWARD_OF", {})
    monkeypatch.setattr(definitions, "center", lambda slices, v: v - slices.mean(v), raising=False)
    forward, backward = functions.defined("center")
    x = normal(rng, (6, 40))
    there = backend.from_numpy(x)
    y, dx = public(forward)(lambda x: ...)(there), public(backward)(lambda dy, x: ...)(there, there)
    for found in (y, dx):
        np.testing.assert_allclose(backend.to_numpy(found), x - x.mean(1, keepdims=True), atol=1e-6)


@thorough
def test_labels(rng):
    pandas, xarray = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    table = pandas.DataFrame(normal(rng, (6, 3)), columns=list("abc"))
    wanted = (table - table.min()) / (table.max() - table.min())
    pandas.testing.assert_frame_equal(xnorm.minmax_scale(table, axis="index"), wanted)
    with pytest.raises(TypeError, match="axis must be given for a DataFrame"):
        xnorm.minmax_scale(table)
    x = xarray.DataArray(table, dims=("time", "kind"))
    total = xnorm.logsumexp(x, axis="time")
    xarray.testing.assert_allclose(total, np.log(np.exp(x).sum("time")))
    dx = xnorm.logsumexp_backward(total[::-1], x, axis="time")
    xarray.testing.assert_allclose(dx, xnorm.softmax(x, axis="time") * total)
