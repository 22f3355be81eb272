"""`by` with a labelled x, against the `groupby` of pandas, polars and xarray."""

import pickle

import numpy as np
import pytest

import xnorm

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
CLOSE = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture
def table(rng):
    return pd.DataFrame(1e4 + rng.normal(size=(60, 3)), rng.permutation(60) * 2, list("abc"))


@pytest.fixture
def key(table, rng):
    return pd.Series(rng.choice(["UA", "AA", "DL", None], 60), table.index, name="carrier")


@pytest.fixture
def sst(rng):
    coords = {"lat": [5, 6, 7], "time": pd.date_range("2001-01", periods=48, freq="MS")}
    found = xr.DataArray(290 + rng.normal(size=(3, 48, 2)), coords, ("lat", "time", "lon"), "sst")
    return found.assign_coords(step=("time", np.arange(48)), run=3)


def assert_same(found, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, **CLOSE)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(found, expected, **CLOSE)
    else:
        xr.testing.assert_allclose(found, expected, **CLOSE)


def scores(x, key):
    by = x.groupby(key, observed=True)
    return (x - by.transform("mean")) / by.transform("std")


KINDS = {
    "text": lambda key: key,
    "nullable text": lambda key: key.astype("string"),
    "categories": lambda key: key.astype(pd.CategoricalDtype(["UA", "XX", "DL", "AA"])),
    "nullable integers": lambda key: key.map({"UA": -3, "AA": 7, "DL": 0}).astype("Int64"),
    "dates": lambda key: pd.to_datetime(key.map({"UA": "2020-03-01", "AA": "2020-01-01"})),
    "zoned dates": lambda key: KINDS["dates"](key).dt.tz_localize("Asia/Tokyo"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_series_is_matched_by_its_index(table, key, kind):
    key = KINDS[kind](key)
    expected = table.groupby(key, observed=True)
    for by in (key, key.sort_index(), pickle.loads(pickle.dumps(xnorm.Groups(key.sort_index())))):
        z = xnorm.standardize(table, axis="index", correction=1, by=by)
        assert_same(z, scores(table, key))
        mean, var = xnorm.moments(table, axis="index", correction=1, by=by)
        assert_same(mean, expected.mean())
        assert_same(var, expected.var())
    seen = xnorm.summarize(table[:3], axis=0, by=key).merge(
        xnorm.summarize(table[3:], axis=0, by=key)
    )
    seen = pickle.loads(pickle.dumps(seen))
    assert_same(seen.mean, expected.mean())
    assert_same(xnorm.standardize(table, axis=0, correction=1, by=key, using=seen), z)


def test_series_rows_and_plain_labels(table, key):
    assert_same(xnorm.moments(table.a, by=key)[0], table.a.groupby(key).mean())
    assert_same(xnorm.moments(table.T, axis="columns", by=key)[0], table.groupby(key).mean().T)
    assert_same(xnorm.moments(table, axis=0, by=[*key])[0], table.groupby([*key]).mean())
    expected = table.groupby(key).mean().mean(axis=1)
    assert_same(xnorm.moments(table, axis=None, by=key)[0], expected)
    found = xnorm.moments(table, axis=None, keepdims=True, by=xnorm.Groups([*key], "index"))[0]
    assert_same(found, expected.to_frame().rename_axis(None))


def test_a_statistics_gradient_is_matched_by_its_groups(table, key):
    x = table - 1e4
    dy = xnorm.logsumexp(x, axis=0, by=key)
    assert_same(dy, np.log(np.exp(x).groupby(key).sum()))
    expected = xnorm.softmax(x, axis=0, by=key) * dy.reindex(key).to_numpy()
    assert_same(xnorm.logsumexp_backward(dy[::-1], x, axis=0, by=key), expected.fillna(0))


def test_a_summary_applies_to_fewer_groups_and_other_columns(table, key):
    seen, new = xnorm.summarize(table, axis=0, by=key), table[key != "AA"][["c", "a"]]
    for using in (seen, xnorm.Summary(*[field[::-1] for field in seen])):
        z = xnorm.standardize(new, axis=0, correction=1, by=key, using=using)
        assert_same(z, scores(table, key).loc[new.index, new.columns])
    with pytest.raises(
        ValueError, match=r"using must have a group for each label .* none for 'B6'"
    ):
        xnorm.standardize(table, axis=0, by=key.fillna("B6"), using=seen)
    with pytest.raises(ValueError, match="using must be a summary by groups"):
        xnorm.standardize(table, axis=0, by=key, using=xnorm.summarize(table, axis=0))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_tables_without_an_index(table, key, library):
    module = pytest.importorskip(library)
    make = module.DataFrame if library == "polars" else module.table
    labels = [None if pd.isna(label) else label for label in key]
    x, by = make(table.to_dict("list")), make({"key": labels})["key"]
    seen = xnorm.summarize(x[:2], axis=0, by=by[:2]).merge(
        xnorm.summarize(x[2:], axis=0, by=by[2:])
    )
    assert (type(seen.mean), seen.labels.tolist()) == (type(x), ["AA", "DL", "UA"])
    assert_same(seen.mean.to_pandas(), table.groupby(key).mean().reset_index(drop=True))
    for using in (None, seen):
        z = xnorm.standardize(x.select(["c", "a"]), axis=0, correction=1, by=by, using=using)
        assert_same(z.to_pandas(), scores(table, key)[["c", "a"]].reset_index(drop=True))
    mean = xnorm.moments(x, axis=1, by=[7, 2, 7])[0].to_pandas()
    assert_same(mean, table.T.groupby(["7", "2", "7"]).mean().T.reset_index(drop=True))


def test_xarray_names_the_groups(sst):
    month = sst.time.dt.month
    for by in (month, month[::-1], month.rename(None), sst.time.dt.season, sst.time):
        # xarray 2026.12 keeps the other coordinates along time if it is grouped by itself.
        expected = sst.groupby(by.sortby("time")).mean("time")
        expected = expected.drop_vars("step", errors="ignore")
        assert_same(xnorm.moments(sst, axis="time", by=by)[0], expected)
    mean = xnorm.moments(sst, axis=("lon", "time"), by=xnorm.Groups(month))[0]
    assert_same(mean, sst.groupby(month).mean(("time", "lon")))
    assert xnorm.l2_norm(sst, axis="time", by=month.values).dims == ("lat", "group", "lon")


@pytest.mark.parametrize("lazy", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_monthly_anomalies(sst, lazy, as_dataset):
    base, month = sst[:, :36].groupby("time.month"), sst.time.dt.month
    expected = (sst.groupby(month) - base.mean()).groupby(month) / base.std()
    x = sst.chunk(time=7) if lazy else sst
    x = x.to_dataset().assign(height=sst.lat * 2) if as_dataset else x
    first, second = (x.isel(time=part) for part in (slice(7), slice(7, 36)))
    seen = xnorm.summarize(first, axis="time", by=month)
    seen = seen.merge(xnorm.summarize(second.transpose(), axis="time", by=month))
    assert (seen.labels.tolist(), seen.group_axis) == ([*range(1, 13)], "month")
    pairs = [(seen, month.values), (xnorm.Summary(*seen), month)]
    for using, by in [(pickle.loads(pickle.dumps(seen)), month), *pairs]:
        z = xnorm.standardize(x, axis="time", by=by, using=using)
        if as_dataset:
            xr.testing.assert_identical(z.height, x.height)
        z = z.sst if as_dataset else z
        assert (z.chunks is not None) == lazy
        assert_same(z, sst.copy(data=expected))


def test_a_dataset_by_one_of_its_variables(sst):
    x = xr.Dataset({"sst": sst, "row": sst[0, :, 0].drop_vars("lat"), "ship": sst.step % 5})
    expected = x.drop_vars("ship").groupby(x.ship).mean("time").transpose("lat", ...)
    assert_same(xnorm.moments(x, axis="time", by=x.ship)[0], expected)
    z = xnorm.standardize(x, axis=("time", "lon"), by=x.ship)
    xr.testing.assert_identical(z.ship, x.ship)
    assert_same(z.row, xnorm.standardize(x.row, by=x.ship))
    with pytest.raises(ValueError, match="by must have a name that no variable of x has"):
        xnorm.moments(x, axis="time", by=x.ship // 2)


@xnorm.fuse
def centred(x, axis):
    mean = x.mean(axis=axis, keepdims=True)
    return x - mean, mean, x.max(axis=axis)


def test_fused_functions(table, key, sst):
    expected, by = table.groupby(key), key.sort_index()
    y, mean, top = centred(table, 0, by=by)
    assert_same(y, table - expected.transform("mean"))
    assert_same(mean, expected.mean())
    assert_same(top, expected.max())
    dx, _ = centred.backward((None, top[::-1], None), table, 0, by=by)
    shares = expected.transform("max") / expected.transform("count")
    assert_same(dx, shares.fillna(0))
    out = (mean * 0)[::-1].copy()
    assert centred(table, 0, by=by, out=(None, out, None))[1] is out
    assert_same(out[::-1], mean)
    assert_same(centred(table[:1], 0, by=["k"])[2], table[:1].set_axis(["k"]))
    for x in (sst, sst[:1]):
        _, mean, top = centred(x, (1, 2), by=sst.time.dt.month[::-1])
        assert_same(top, x.groupby("time.month").max(("time", "lon")))
        assert_same(mean.squeeze("lon"), x.groupby("time.month").mean(("time", "lon")))


def test_refusals(table, key, sst):
    month = sst.time.dt.month
    for x, axis, by, message in [
        (table, 0, key[1:], "by must have each of x's labels along 'index'"),
        (table, 1, key, "by must have each of x's labels along 'columns'"),
        (table, 0, table, "by must be a vector"),
        (table, None, [*key], "by must say which of the reduced axes"),
        (sst, "lat", month, "by must lie along an axis of x .* that is reduced"),
        (sst, "time", month.rename(time="day"), "by must have dimensions among"),
        (sst, "time", month.rename("lon"), "by must have a name that no other dimension"),
        (sst, None, xnorm.Groups(month, "lat"), "by must lie along its axis 'lat'"),
        (sst, None, xnorm.Groups(month.values, "day"), "by must lie along one of"),
        (sst.to_dataset(), None, month.values, "by must lie along one of the reduced dimensions"),
    ]:
        with pytest.raises(ValueError, match=message):
            xnorm.moments(x, axis=axis, by=by)


def test_a_groupby_is_refused_with_what_to_pass(table, key):
    for by in (table.groupby(key), key.groupby(key)):
        for x in (table, table.to_numpy()):
            with pytest.raises(TypeError, match=r"by must be a vector .*MultiIndex.* pandas\."):
                xnorm.standardize(x, axis=0, by=by)
