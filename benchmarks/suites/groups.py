"""Norms by group, against what users would otherwise call. A time includes reading the labels."""

import statistics
from functools import partial

import dask.array as da
import flox  # noqa: F401  (xarray's groupby then runs on it)
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import sklearn.preprocessing
import torch
import xarray as xr

import xnorm

from .. import report
from ..contenders import XNORM
from ..peers.pytorch import Compiled, Eager, compiled

TABLES = [((1_000_000, 20), 4000), ((5_000_000,), 1000), ((20_000, 2000), 12)]
z_scores = partial(xnorm.standardize, axis=0, correction=1)


def close(theirs, ours):
    theirs, ours = (np.asarray(one).reshape(np.shape(ours)) for one in (theirs, ours))
    np.testing.assert_allclose(theirs, ours, rtol=1e-2, atol=1e-2)


def uneven(rng, rows, groups):
    """Return labels in no order. The nth group's size goes as 1 / n."""
    shares = 1 / np.arange(1, groups + 1)
    return rng.choice(groups, rows, p=shares / shares.sum())


def by_pandas(frame, labels):
    grouped = frame.groupby(labels)
    return (frame - grouped.transform("mean")) / grouped.transform("std")


def by_polars(frame):
    columns = pl.exclude("label")
    return frame.select((columns - columns.mean().over("label")) / columns.std().over("label"))


def tables(bench, rng):
    ratios = []
    for shape, groups in TABLES:
        if not bench.wants(case := f"z-scores of {'×'.join(map(str, shape))} in {groups} groups"):
            continue
        shape, groups = ((400, *shape[1:]), 4) if bench.small else (shape, groups)
        x, labels = rng.standard_normal(shape, np.float32), uneven(rng, shape[0], groups)
        frame = pd.DataFrame(x)
        peers = {
            "pandas": partial(by_pandas, frame, labels),
            "polars": partial(by_polars, pl.DataFrame(x).with_columns(label=labels)),
        }
        (row,) = bench.compare(case, partial(z_scores, x, by=labels), peers, close)
        ratios += [float(row["pandas"][:-1])] if "pandas" in row else []
        yield row
        ours = partial(z_scores, frame, axis="index", by=labels)
        yield from bench.compare(f"{case}, as a DataFrame", ours, peers, close)
    if ratios:
        mean = report.times(statistics.geometric_mean(ratios))
        yield f"On arrays, the geometric mean of {len(ratios)} ratios to pandas is {mean}."


def by_xarray(field):
    months = field.groupby("time.month")
    return ((months - months.mean()).groupby("time.month") / months.std()).compute()


def anomalies(field):
    return xnorm.standardize(field, axis="time", by=field.time.dt.month).compute()


def climate(bench, rng):
    shape = (36, 4, 8) if bench.small else (480, 180, 360)
    x, time = rng.standard_normal(shape, np.float32), pd.date_range("1980", None, shape[0], "MS")
    for place, data in [("in memory", x), ("on Dask", da.from_array(x, (shape[0] // 12, -1, -1)))]:
        field = xr.DataArray(data, {"time": time}, ("time", "lat", "lon"))
        peers = {"xarray with flox": partial(by_xarray, field)}
        yield from bench.compare(
            f"Monthly anomalies, {place}", partial(anomalies, field), peers, close
        )


def scatter_softmax(scores, targets, nodes):
    empty, index = scores.new_zeros(nodes, scores.shape[1]), targets[:, None].expand_as(scores)
    top = empty.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - top[targets]).exp()
    return powers / empty.index_add(0, targets, powers)[targets]


def edges(bench, rng):
    if not bench.wants(case := "Softmax over edges, training"):
        return
    count, nodes = (400, 40) if bench.small else (2_000_000, 200_000)
    targets = torch.from_numpy(uneven(rng, count, nodes))
    scores, dy = torch.randn(2, count, 8)
    scores.requires_grad_()

    def trained(softmax, *arguments, **options):
        return torch.autograd.grad(softmax(scores, *arguments, **options), scores, dy)[0]

    peers = {Eager.name: partial(trained, scatter_softmax, targets, nodes)}
    if bench.takes(Compiled.name):
        peers[Compiled.name] = partial(trained, compiled(scatter_softmax), targets, nodes)
    yield from bench.compare(
        case, partial(trained, xnorm.softmax, axis=0, by=targets), peers, close
    )


def sparse_rows(bench, rng):
    if not bench.wants(case := "`l1_normalize` of a CSR matrix"):
        return
    rows, width = (100, 200) if bench.small else (100_000, 20_000)
    indptr = np.r_[0, rng.binomial(width, 0.05, rows).cumsum()].astype(np.int32)
    # Every row starts at the first column. Neither contender reads the columns, but to check them.
    columns = np.arange(indptr[-1], dtype=np.int32) - np.repeat(indptr[:-1], np.diff(indptr))
    x = scipy.sparse.csr_array((rng.random(indptr[-1], np.float32), columns, indptr), (rows, width))
    peers = {"scikit-learn": partial(sklearn.preprocessing.normalize, x, "l1")}
    ours = partial(xnorm.l1_normalize, x)
    yield from bench.compare(case, ours, peers, lambda a, b: close(a.data, b.data))


def growth(bench, rng):
    """Yield the times of harder inputs, each over that of an easier one."""
    rows = 400 if bench.small else 5_000_000
    x, labels = rng.standard_normal((rows, 4), np.float32), uneven(rng, rows, 4000)
    tiny = rows // 5
    equal = rng.permutation(rows) % tiny
    one_huge = np.minimum(rng.permutation(rows) // 2, tiny - 1)
    for case, easy, hard in [
        ("Ten times the rows", (x[: rows // 10], labels[: rows // 10]), (x, labels)),
        ("One huge group among a million, over equal groups", (x, equal), (x, one_huge)),
    ]:
        if bench.wants(case):
            runs = {XNORM: easy, "The harder one": hard}
            runs = {name: partial(z_scores, own, by=by) for name, (own, by) in runs.items()}
            yield report.headed("Growth", report.ratios(case, bench.times(runs)))


def run(bench):
    Eager(bench.device)  # sets PyTorch's threads
    for cases in (tables, climate, edges, sparse_rows, growth):
        yield from cases(bench, np.random.default_rng(0))
