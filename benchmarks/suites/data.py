"""Statistics, z-scores, the scaler, masks and scales, against what users would otherwise call."""

from functools import partial

import bottleneck
import numpy as np
import pandas as pd
import scipy.stats
import sklearn.preprocessing
import torch
import xarray as xr

import xnorm
from xnorm.sklearn import StandardScaler

from ..peers.pytorch import Compiled, compiled, to_array
from .kernels import quantized

HOMES = {"NumPy": np, "Bottleneck": bottleneck}
# The peers' float32 sums down a million rows are only this good.
close = partial(np.testing.assert_allclose, rtol=2e-2, atol=2e-2)


def moments(home, x, axis):
    return home.nanmean(x, axis=axis), home.nanvar(x, axis=axis)


def z_scores(home, x, axis):
    mean, std = (np.expand_dims(f(x, axis=axis), axis) for f in (home.nanmean, home.nanstd))
    return (x - mean) / std


def norms(x, axis):
    return np.sqrt(np.einsum(f"ij,ij->{'ji'[axis]}", x, x))


def statistics(bench, rng):
    full = rng.standard_normal((300 if bench.small else 10**6, 100), np.float32)
    x = np.where(rng.random(full.shape, np.float32) < 0.1, np.float32(np.nan), full)
    for axis in (0, 1):
        ours = partial(xnorm.moments, x, axis=axis, skip_nan=True)
        peers = {name: partial(moments, home, x, axis) for name, home in HOMES.items()}
        yield from bench.compare(f"`moments`, axis {axis}", ours, peers, close)

        ours = partial(xnorm.standardize, x, axis=axis, skip_nan=True)
        peers = {name: partial(z_scores, home, x, axis) for name, home in HOMES.items()}
        peers["SciPy"] = partial(scipy.stats.zscore, x, axis=axis, nan_policy="omit")
        peers["scikit-learn"] = partial(sklearn.preprocessing.scale, x, axis=axis)
        yield from bench.compare(f"`standardize`, axis {axis}", ours, peers, close)

        ours, einsum = partial(xnorm.l2_norm, full, axis=axis), partial(norms, full, axis)
        yield from bench.compare(f"`l2_norm`, axis {axis}", ours, {"NumPy": einsum}, close)


def fit_in_batches(scaler, x):
    fitted = scaler()
    for batch in np.array_split(x, 50):
        fitted.partial_fit(batch)
    return fitted.scale_


def fit_transform(scaler, x, **options):
    return scaler(**options).fit_transform(x)


def scalers(bench, rng):
    rows = 1000 if bench.small else 10**6
    for dtype in ("float32", "float64"):
        x = rng.standard_normal((rows, 100), dtype)
        for case, call, data in [
            ("`fit_transform`", fit_transform, x),
            ("`fit_transform`, a tenth of the rows", fit_transform, x[: rows // 10]),
            ("50 `partial_fit`", fit_in_batches, x),
            ("`fit_transform`, `copy=False`", partial(fit_transform, copy=False), x),
        ]:
            ours = partial(call, StandardScaler, data)
            peers = {"scikit-learn": partial(call, sklearn.preprocessing.StandardScaler, data)}
            check = None if "copy" in case else close  # both would return x itself
            yield from bench.compare(f"`StandardScaler`, {case}, {dtype}", ours, peers, check)


def by_labels(x):
    return (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)


def labels(bench, rng):
    x = rng.standard_normal((300 if bench.small else 10**6, 100), np.float32)
    frame = pd.DataFrame(x)
    z = partial(xnorm.standardize, correction=1, skip_nan=True)
    for case, labelled, dim, peer in [
        ("a DataFrame", frame, "index", "pandas"),
        (
            "a DataFrame of separate columns",
            pd.DataFrame(dict(frame), copy=False),
            "index",
            "pandas",
        ),
        ("a DataArray", xr.DataArray(x, {"time": frame.index}, ("time", "band")), "time", "xarray"),
    ]:
        plain = partial(z, labelled.values, axis=0)
        peers = {"Plain array": plain, peer: partial(by_labels, labelled)}
        yield from bench.compare(
            f"z-scores of {case}", partial(z, labelled, axis=dim), peers, close
        )


def with_gradient(function, x, dy):
    return torch.autograd.grad(function(x), x, dy)[0]


def gradients(bench):
    x, dy = torch.randn(2, 8 if bench.small else 8192, 1024)
    x.requires_grad_()
    for axis in (1, 0):
        ours, theirs = (
            partial(with_gradient, partial(function, axis=axis), x, dy)
            for function in (xnorm.standardize, partial(xnorm.layer_norm, eps=0))
        )
        case = f"`standardize` with gradients, axis {axis}"
        yield from bench.compare(case, ours, {"`layer_norm`": theirs}, close)


def masks(bench, rng):
    length = 16 if bench.small else 1000
    x = rng.standard_normal((32, 256, length), np.float32)
    padding = np.arange(length) < rng.integers(length // 2, length, (32, 1, 1))
    for case, call, where in [
        ("`layer_norm`, any elements", partial(xnorm.layer_norm, x), rng.random(x.shape) < 0.8),
        ("`group_norm`, padded", partial(xnorm.group_norm, x, 32), padding),
        ("`batch_norm`, padded", partial(xnorm.batch_norm, x), padding),
        ("`layer_norm_backward`, padded", partial(xnorm.layer_norm_backward, x, x), padding),
    ]:
        yield from bench.compare(case, partial(call, where=where), {"Without the option": call})


def dynamic_scales(bench):
    shapes = [(2 if bench.small else 2000, 4096)] * 2 + [4096]
    tensors = [torch.randn(shape).bfloat16() for shape in shapes]
    plain = partial(xnorm.add_rms_norm, *(to_array(np, tensor) for tensor in tensors))
    for block in (True, 128):
        case = f"`add_rms_norm`, `dynamic_scale={block}`"
        ours = partial(plain, dtype="float8_e4m3fn", dynamic_scale=block)
        peers = {"Without the option": plain}
        if block is True and bench.wants(case) and bench.takes(Compiled.name):
            peers[Compiled.name] = partial(compiled(quantized), *tensors)
            np.testing.assert_allclose(peers[Compiled.name]()[2], ours()[2], 2e-2)
        yield from bench.compare(case, ours, peers)


def run(bench):
    rng = np.random.default_rng(0)
    yield from statistics(bench, rng)
    yield from scalers(bench, rng)
    yield from labels(bench, rng)
    yield from gradients(bench)
    yield from masks(bench, rng)
    yield from dynamic_scales(bench)
