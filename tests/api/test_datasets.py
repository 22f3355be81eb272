"""An xarray Dataset gives a Dataset, whose variables are those that each would give alone."""

import pickle

import numpy as np
import pytest

import xnorm

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
NUMERIC, OTHERS = ["heat", "rain", "flow"], ["depth", "note", "stamp", "run"]


@pytest.fixture
def data(rng):
    time = pd.date_range("2001-01-01", periods=30, freq="23D")
    variables = {
        "heat": (("time", "site"), 1e4 + rng.normal(size=(30, 4)), {"units": "K"}),
        "depth": ("site", [3.0, 1, 4, 1], {"units": "m"}),
        "rain": (("site", "time"), rng.integers(0, 99, (4, 30))),
        "note": ("time", list("abc") * 10),
        "flow": ("time", rng.normal(size=30)),
        "stamp": ("time", time),
        "run": 7,
    }
    return xr.Dataset(variables, {"time": time, "site": list("wxyz")}, {"title": "gauges"})


def assert_close(found, expected):
    assert list(found.data_vars) == list(expected.data_vars)
    xr.testing.assert_allclose(found, expected, 1e-9, 1e-9, check_dim_order=False)


def scores(x, of):
    return (x - of.mean("time")) / of.std("time")


def test_z_scores_pass_the_other_variables_through(data):
    before = data.copy(deep=True)
    z = xnorm.standardize(data, axis="time")
    assert_close(z[NUMERIC], scores(data[NUMERIC], data[NUMERIC]))
    xr.testing.assert_identical(z[OTHERS], data[OTHERS])
    assert [(k, v.dims) for k, v in z.items()] == [(k, v.dims) for k, v in data.items()]
    assert (z.attrs, z.heat.attrs) == (data.attrs, {})
    xr.testing.assert_identical(data, before)


def test_statistics_leave_the_other_variables_out(data):
    mean, var = xnorm.moments(data, axis="time", correction=1)
    assert_close(mean, data[NUMERIC].mean("time"))
    assert_close(var, data[NUMERIC].var("time", ddof=1))
    assert_close(xnorm.l2_norm(data, axis="time"), (data[NUMERIC] ** 2).sum("time") ** 0.5)
    for axis in (None, ("site", "time")):
        assert_close(xnorm.moments(data, axis=axis)[0], data.drop_vars(OTHERS[1:]).mean())
    assert not xnorm.moments(data[OTHERS], axis="time")[0].data_vars


def test_masks_and_weights(data, rng):
    x, weights = data[NUMERIC], data.flow.copy(data=rng.uniform(size=30))
    for given in (weights[::-1], weights.values):
        assert_close(
            xnorm.moments(x, axis="time", weights=given)[1], x.weighted(weights).var("time")
        )
    for mask in (data.flow > 0, x > x.mean("time")):
        assert_close(xnorm.moments(x, axis="time", where=mask)[0], x.where(mask).mean("time"))


@pytest.mark.parametrize("lazy", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_summaries_merge_pickle_and_apply(data, lazy):
    x = data.chunk(time=7) if lazy else data
    first, second = x.isel(time=slice(9)), x.isel(time=slice(9, 20), site=[3, 1, 0, 2])
    seen = xnorm.summarize(first, axis="time").merge(xnorm.summarize(second, axis="time"))
    z = xnorm.standardize(x, axis="time", using=pickle.loads(pickle.dumps(seen)))
    assert (z.heat.chunks is not None) == (seen.var.heat.chunks is not None) == lazy
    assert_close(z[NUMERIC], scores(data[NUMERIC], data[NUMERIC].isel(time=slice(20))))


def test_labels_may_repeat(data):
    x = data.assign_coords(site=list("wwyy"))
    assert_close(xnorm.standardize(x, axis="time")[NUMERIC], scores(x[NUMERIC], x[NUMERIC]))


def test_refusals(data):
    fewer = xnorm.summarize(data[["heat"]], axis="time")
    for options, error, message in [
        ({"axis": 0}, TypeError, "axis must name dimensions of a Dataset"),
        ({"axis": "tim"}, ValueError, "axis must be among x's .* got 'tim'"),
        ({"using": fewer}, ValueError, "using.count must have the variable 'rain'"),
        ({"where": np.ones(4, bool)}, TypeError, "where must be a DataArray"),
        ({"where": data.depth > 1}, ValueError, "(?s)where must have dimensions.*variable 'flow'"),
        ({"out": data}, TypeError, "x must be one DataArray, for gradients, buffers"),
    ]:
        with pytest.raises(error, match=message):
            xnorm.standardize(data, **{"axis": "time"} | options)
    with pytest.raises(ValueError, match="Datasets with the same variables"):
        fewer.merge(xnorm.summarize(data, axis="time"))
