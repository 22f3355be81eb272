"""The promised accuracy, and one call that holds a backend to it.

    y = check(backend, "layer_norm", x, weight, bias, post=[("silu",)])

`judge` does the same for results that were obtained in some other way.
"""

import copy
import inspect

import ml_dtypes
import numpy as np

import xnorm
from tests.support import reference
from tests.support.backends import FLOAT8, FLOATS

TOLERANCE = {"float32": 4e-6, "float64": 1e-13}
STEP_TOLERANCE = {"float32": 1e-6, "float64": 1e-14}

MATHEMATICAL = inspect.signature(reference.Forward).parameters


def check(backend, function, *args, **options):
    """Call a function with NumPy arrays, check every result, and return them."""
    # The call may overwrite its inputs.
    kept_args, kept_options = copy.deepcopy((args, options))
    result = backend.call(function, *args, **options)
    judge(result, function, *kept_args, **kept_options)
    return result


@np.errstate(all="ignore")
def judge(result, function, *args, **options):
    """Check the structure, shapes, dtypes and values of a call's results, as NumPy arrays."""
    given = inspect.signature(getattr(xnorm, function)).bind(*args, **options).arguments
    given = {name.removeprefix("fixed_"): v for name, v in given.items() if v is not None}
    asked = given["out"].dtype if "out" in given else given.get("dtype")
    dtype = np.dtype(default_dtype(given["x"]) if asked is None else asked).name
    if function.startswith("elementwise"):
        judge_elementwise(result, given, dtype)
        return
    if function.startswith("add_"):
        y, total, *stats = result
        judge_total(total, given)
        given["x"], result = total, (y, *stats) if stats else y
    forward = reference.Forward(
        function.removeprefix("add_").removesuffix("_backward"),
        **{name: value for name, value in given.items() if name in MATHEMATICAL},
    )
    if function.endswith("_backward"):
        judge_gradients(result, forward, given, dtype)
        return
    if given.get("return_stats") or given.get("return_norm"):
        result, stats = result
        judge_stats(stats, forward)
    assert_within("y", result, forward.y, forward.kept(post_slack(forward)[0]), dtype)


def default_dtype(x):
    dtype = np.asarray(x).dtype
    return dtype.name if dtype.name in FLOATS else reference.arithmetic(dtype)


def judge_elementwise(result, given, dtype):
    f = reference.Elementwise(given["x"], given.get("steps"))
    slack, slope_slack = steps_slack(f, 0)
    if "dy" not in given:
        assert_within("y", result, f.y, slack, dtype)
        return
    dy = given["dy"].astype(np.float64)
    dx = np.asarray(dy * f.slope)
    slack = abs(dy) * slope_slack + abs(dx) * np.finfo(f.arithmetic).eps
    assert_within("dx", result, dx, slack, dtype)


def judge_total(total, given):
    terms = [np.asarray(given[name]) for name in ("x", "residual") if name in given]
    dtypes = set(map(default_dtype, terms))
    wider = "float64" if "float64" in dtypes else "float32" if len(dtypes) > 1 else min(dtypes)
    dtype = given["residual_out"].dtype.name if "residual_out" in given else wider
    slack = 0
    if "pre" in given:
        f = reference.Elementwise(terms[0], given["pre"])
        terms[0], slack = f.y, steps_slack(f, 0)[0]
    exact = sum(term.astype(np.longdouble) for term in terms)
    # The sum may be rounded to the arithmetic dtype on its way to a narrower one.
    slack = slack + abs(exact) * np.finfo(reference.arithmetic(wider)).eps / 2
    assert_within("total", total, exact, slack, dtype)


def judge_stats(stats, f):
    """The statistics must be as accurate as the x̂ that is made of them."""
    if f.l2:
        scales = {"norm": f.norm}
    else:
        assert isinstance(stats, xnorm.Stats)
        assert (stats.mean is not None) == f.centered
        scales = {"mean": f.over_slice(np.max, abs(f.deviation))} if f.centered else {}
        scales |= {"var": 2 * f.var, "rstd": f.rstd}
    for name, scale in scales.items():
        actual = stats if f.l2 else getattr(stats, name)
        slack = TOLERANCE[f.arithmetic] * f.as_stats(scale)
        assert_within(name, actual, f.as_stats(getattr(f, name)), slack, f.arithmetic)


def judge_gradients(result, f, given, dtype):
    b = reference.Backward(f, given["dy"], given.get("dresidual"))
    tolerance = TOLERANCE[f.arithmetic]
    doubt = f.kept(abs(b.dy) * post_slack(f)[1])
    size = np.maximum(1, abs(f.xhat))

    slack = tolerance * f.over_slice(np.max, abs(b.g)) * f.over_slice(np.max, size)
    if f.post:
        e = doubt * abs(f.weight)
        slack = slack + e + f.over_slice(np.mean, e) + abs(f.xhat) * f.along_xhat(e * abs(f.xhat))
    slack = f.kept(slack * f.rstd) + abs(b.dresidual) * np.finfo(f.arithmetic).eps
    assert isinstance(result, np.ndarray if f.l2 else xnorm.Gradients)
    assert_within("dx", result if f.l2 else result.dx, b.dx, slack, dtype)

    for name in () if f.l2 else ("weight", "bias"):
        actual, exact = getattr(result, f"d{name}"), getattr(b, f"d{name}")
        if name not in given or not given.get("param_grads", True):
            assert actual is None, f"d{name} was not asked for"
            continue
        parameter = np.asarray(given[name])
        own = parameter.dtype.name if parameter.dtype.name in FLOATS else f.arithmetic
        slack = reference.sum_to((tolerance * abs(b.upstream) + doubt) * size, exact.shape)
        shape = parameter.shape
        assert_within(f"d{name}", actual, exact.reshape(shape), slack.reshape(shape), own)


def post_slack(f):
    """How far y and the chain's derivative may err, before the rounding."""
    xhat, weight, bias = (f.over_slice(np.max, abs(v)) for v in (f.xhat, f.weight, f.bias))
    return steps_slack(f, TOLERANCE[f.arithmetic] * (xhat * weight + bias))


def steps_slack(f, slack):
    """Each step may receive any value within the slack so far, and adds an error of its own."""
    v, slope, slope_slack = f.affine, 1, 0
    for step in f.post:
        below, middle, above = (reference.apply_steps([step], v + k * slack) for k in (-1, 0, 1))
        slack, doubt = (
            np.fmax(abs(low - exact), abs(high - exact))
            + STEP_TOLERANCE[f.arithmetic] * np.maximum(1, abs(exact))
            for low, exact, high in zip(below, middle, above, strict=True)
        )
        v, derivative = middle
        slope_slack = slope_slack * (abs(derivative) + doubt) + abs(slope) * doubt
        slope = slope * derivative
    return slack, slope_slack


def rounded(values, dtype):
    if dtype in FLOATS:
        # ml_dtypes does not convert from long double.
        return values.astype(np.float64).astype(dtype).astype(np.float64)
    if dtype in (*FLOAT8, "float4_e2m1fn"):
        largest = float(ml_dtypes.finfo(dtype).max)
        return (
            np.clip(values.astype(np.float64), -largest, largest).astype(dtype).astype(np.float64)
        )
    return np.clip(np.rint(np.nan_to_num(values)), np.iinfo(dtype).min, np.iinfo(dtype).max)


@np.errstate(all="ignore")
def assert_within(name, actual, exact, slack, dtype):
    """`actual` must be the rounding to `dtype` of a value within `slack` of `exact`."""
    assert actual.dtype.name == dtype, f"{name} has dtype {actual.dtype}, not {dtype}"
    assert actual.shape == exact.shape, f"{name} has shape {actual.shape}, not {exact.shape}"
    actual = actual.astype(np.float64)
    slack = np.broadcast_to(np.where(np.isfinite(exact), slack, 0), exact.shape)
    low, high = rounded(exact - slack, dtype), rounded(exact + slack, dtype)
    good = (low <= actual) & (actual <= high) | np.isnan(low) & np.isnan(actual)
    if dtype in FLOATS:
        flushed = abs(exact) - slack < float(ml_dtypes.finfo(dtype).tiny)
        good |= flushed & (actual == 0)
    if not good.all():
        excess = np.nan_to_num(abs(actual - exact) / slack, nan=np.inf)
        worst = np.unravel_index(np.where(good, -1, excess).argmax(), exact.shape)
        raise AssertionError(
            f"{name}: {np.sum(~good)} of {good.size} values miss the bound. At "
            f"{tuple(map(int, worst))}, {actual[worst]} is not {exact[worst]} ± {slack[worst]:.3g}"
        )


def assert_same_bits(actual, expected):
    """For two arrays, or two results of the same structure."""
    if isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same_bits(one, other)
    elif expected is None:
        assert actual is None
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        bits = f"u{expected.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
