"""A wrong buffer or chain is refused before anything is written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import xnorm
from tests.support.backends import on, on_kernels
from xnorm import post

UNTOUCHED = 77
X = np.ones((4, 6), np.float32)


def new(*shape, dtype="float32"):
    return np.full(shape, UNTOUCHED, dtype)


def assert_refused(backend, function, options, error, message):
    out = new(*options.get("x", X).shape)
    arguments = {"dy": X, "weight": X[0], "bias": X[0]} if "backward" in function else {}
    with pytest.raises(error, match=f"^{function}: {message}"):
        backend.call(function, **{"x": X, "out": out} | arguments | options)
    buffers = [options.get(name) for name in ("stats_out", "grads_out", "running")]
    for array in (out, *(a for each in buffers if isinstance(each, tuple) for a in each)):
        assert not isinstance(array, np.ndarray) or (array == UNTOUCHED).all()


FORWARD, BACKWARD, BATCH = "layer_norm", "layer_norm_backward", "batch_norm"
WRONG = [
    (
        FORWARD,
        {"stats_out": (new(4), None, None)},
        ValueError,
        r"stats_out.mean must have shape \(4, 1\)",
    ),
    (
        FORWARD,
        {"stats_out": (None, new(1, 1), new(4, 1))},
        ValueError,
        "stats_out.var must have shape",
    ),
    (
        FORWARD,
        {"stats_out": (None, None, new(4, 1, dtype="int32"))},
        TypeError,
        "stats_out.rstd must have a dtype",
    ),
    (
        FORWARD,
        {"stats_out": (None, None, [[0.0]] * 4)},
        TypeError,
        "stats_out.rstd must be an array",
    ),
    (FORWARD, {"stats_out": new(4, 1)}, TypeError, "stats_out must be Stats"),
    ("rms_norm", {"stats_out": (new(4, 1), None, None)}, ValueError, "stats_out.mean must be None"),
    (
        BACKWARD,
        {"grads_out": (new(6), new(1, 6))},
        ValueError,
        r"grads_out\[1\] must have shape \(6,\)",
    ),
    (BACKWARD, {"grads_out": (new(6),)}, TypeError, "grads_out must be a pair"),
    (
        BACKWARD,
        {"grads_out": (new(6), None), "weight": None},
        ValueError,
        r"grads_out\[0\] must be None",
    ),
    (
        BACKWARD,
        {"grads_out": (new(6), None), "param_grads": False},
        ValueError,
        r"grads_out\[0\] must be None",
    ),
    (
        BACKWARD,
        {"grads_out": (new(6),) * 2},
        ValueError,
        r"grads_out\[0\] must not overlap grads_out\[1\]",
    ),
    (BACKWARD, {"accumulate": True}, ValueError, "accumulate must come with grads_out"),
    (
        BACKWARD,
        {"accumulate": True, "grads_out": (None, None)},
        ValueError,
        "accumulate must come with",
    ),
    (BATCH, {"running": (new(6), new(1))}, ValueError, r"running\[1\] must have shape \(6,\)"),
    (BATCH, {"running": (new(6), None)}, TypeError, "running must be a pair"),
    (
        BATCH,
        {"running": (new(6, dtype="int64"), new(6))},
        TypeError,
        r"running\[0\] must have a dtype",
    ),
    (BATCH, {"running": (new(6),) * 2}, ValueError, r"running\[0\] must not overlap running\[1\]"),
    (BATCH, {"running": (new(6), new(6)), "momentum": 1.5}, ValueError, "momentum must lie in"),
    (
        BATCH,
        {"running": (new(6), new(6)), "momentum": None},
        TypeError,
        "momentum must be a finite",
    ),
    (
        BATCH,
        {"running": (new(6), new(6)), "x": X[:1]},
        ValueError,
        "x must have two or more values",
    ),
    (
        BATCH,
        {"running": (new(6), new(6)), "mean": X[0], "var": X[0]},
        ValueError,
        "running must be None",
    ),
    (FORWARD, {"pre": "swoosh"}, ValueError, "pre must name an activation"),
    (FORWARD, {"pre": [("gate", new(5))]}, ValueError, r"pre\[0\]'s operand must broadcast"),
    (
        FORWARD,
        {"pre": ("relu",) * 20, "post": ("relu",) * 13},
        ValueError,
        "post must have at most 32 .* 33",
    ),
]


@pytest.mark.parametrize(
    ("function", "options", "error", "message"), WRONG, ids=[row[3] for row in WRONG]
)
def test_wrong_argument(backend, function, options, error, message):
    assert_refused(backend, function, options, error, message)


def in_each_role(buffer):
    yield FORWARD, {"x": X.T, "stats_out": (new(6, 1), None, buffer[:, None])}, "stats_out.rstd"
    yield BACKWARD, {"grads_out": (new(6), buffer)}, r"grads_out\[1\]"
    yield BATCH, {"running": (new(6), buffer)}, r"running\[1\]"


@on("host", "generic")
def test_a_read_only_buffer(backend):
    buffer = new(6)
    buffer.flags.writeable = False
    for function, options, name in in_each_role(buffer):
        assert_refused(backend, function, options, ValueError, f"{name} must be writable")


def test_a_buffer_that_overlaps_itself(backend):
    for function, options, name in in_each_role(as_strided(new(6), (6,), (0,))):
        assert_refused(backend, function, options, ValueError, f"{name} must not overlap itself")


@on_kernels
def test_a_buffer_within_another_output(backend):
    x, out = backend.from_numpy(X), backend.from_numpy(new(4, 6), writable=True)
    for call in (
        lambda: xnorm.layer_norm(x, out=out, stats_out=(out[:, 2:3], None, None)),
        lambda: xnorm.rms_norm_backward(x, x, x[0], out=out, grads_out=(out[3], None)),
        lambda: xnorm.batch_norm(x, running=(out[0], out[1]), stats_out=(None, out[1, ::-1], None)),
    ):
        with pytest.raises(ValueError, match="must not overlap"):
            call()
    assert (backend.to_numpy(out) == UNTOUCHED).all()


def test_a_library_that_refuses_out_refuses_buffers():
    for x in (
        pytest.importorskip("jax.numpy").ones((4, 6)),
        pytest.importorskip("dask.array").ones((4, 6)),
    ):
        for name, call in {
            "stats_out.var": lambda x: xnorm.rms_norm(x, stats_out=(None, x[:, :1], None)),
            "grads_out": lambda x: xnorm.rms_norm_backward(x, x, x[0], grads_out=(x[1], None)),
            "running": lambda x: xnorm.batch_norm(x, running=(x[0], x[1])),
        }.items():
            with pytest.raises(TypeError, match=f"{name}.* must be None"):
                call(x)


@pytest.mark.parametrize(
    ("activation", "error"), [("clip", ValueError), (post.add(1), ValueError), (np.tanh, TypeError)]
)
def test_a_gate_needs_an_activation(activation, error):
    with pytest.raises(error, match=r"post\.gate: activation must be one of .*silu"):
        post.gate(X, activation)
