"""pandas and xarray objects are matched by their labels, and the results keep them."""

import functools
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pytest

import xnorm
from tests.support.processes import run
from tests.support.samples import normal
from xnorm import post

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")


@pytest.fixture
def table(rng):
    return pd.DataFrame(normal(rng, (5, 4), "float64"), list("vwxyz"), list("abcd"))


@pytest.fixture
def cube(rng):
    """Its sizes are equal, so that only the names tell its axes apart."""
    coords = {"time": [10, 20, 30, 40], "band": list("abcd"), "site": [0.5, 1.5, 2.5, 3.5]}
    found = xr.DataArray(normal(rng, (4, 4, 4), "float64"), coords, name="light")
    return found.assign_coords(height=("site", [7, 8, 9, 9]), run=3)


def shuffled(value):
    """The same value, with its dimensions and its labels in other orders."""
    if isinstance(value, xr.DataArray):
        return value.roll(dict.fromkeys(value.dims, 1), roll_coords=True).T.copy()
    return value.iloc[tuple(np.roll(np.arange(n), 1) for n in value.shape)].copy()


def assert_labelled(result, like, values):
    """It has these values, and the labels of `like`."""
    assert type(result) is type(like)
    if isinstance(like, xr.DataArray):
        xr.testing.assert_identical(result.copy(data=like.data), like)
    else:
        assert all(a.identical(b) for a, b in zip(result.axes, like.axes, strict=True))
    np.testing.assert_allclose(np.asarray(result), values, 1e-12, 1e-12)


def test_a_mask_lies_along_its_own_dimension():
    x = xr.DataArray([[1, 2], [3, 5]], dims=("time", "x"))
    mean, _ = xnorm.moments(x, axis=0, where=xr.DataArray([True, False], dims="time"))
    assert (mean.dims, mean.values.tolist()) == (("x",), [1, 2])


def test_statistics_follow_their_columns():
    d = pd.DataFrame({"a": [1, 3], "b": [100, 300]})
    y = xnorm.batch_norm(d[["b", "a"]], mean=d.mean(), var=d.var(ddof=0), eps=0)
    assert_labelled(y, d[["b", "a"]], [[-1, -1], [1, 1]])


NORMS = {
    "layer_norm": {"axis": "band"},
    "rms_norm": {"axis": "band"},
    "group_norm": {"num_groups": 2, "channel_axis": "band"},
    "instance_norm": {"channel_axis": "band"},
    "batch_norm": {"channel_axis": "band"},
    "l2_normalize": {"axis": "band"},
    "elementwise": {},
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("kind", ["table", "cube"])
def test_every_argument_is_matched_forward_and_backward(name, kind, request):
    x = request.getfixturevalue(kind)
    is_cube = kind == "cube"
    across = x.mean(("time", "site")).drop_vars("run") if is_cube else x.mean()
    arrays = {} if name == "elementwise" else {"where": x > -1}
    if name not in ("l2_normalize", "elementwise"):
        arrays |= {"weight": across, "bias": across**2}
    dy, gate, steps = x**2, x + 2, "steps" if name == "elementwise" else "post"
    plain = {k: 1 if v == "band" else v for k, v in NORMS[name].items()}
    plain |= {k: v.values for k, v in arrays.items()} | {steps: post.multiply(gate.values)}
    named = {k: "columns" if v == "band" and not is_cube else v for k, v in NORMS[name].items()}
    named |= {k: shuffled(v) for k, v in arrays.items()} | {steps: post.multiply(shuffled(gate))}

    forward, backward = getattr(xnorm, name), getattr(xnorm, f"{name}_backward")
    assert_labelled(forward(x, **named), x, forward(x.values, **plain))
    grads, (dgate,) = backward(shuffled(dy), x, **named, return_operand_grads=True)
    expected, (expected_dgate,) = backward(dy.values, x.values, **plain, return_operand_grads=True)
    pairs = [(dgate, gate, expected_dgate)]
    if "weight" in arrays:
        pairs += [(grads[i], across, expected[i]) for i in (1, 2)]
        grads, expected = grads.dx, expected.dx
    assert_labelled(grads, x, expected)
    for gradient, like, values in pairs:
        assert_labelled(gradient, shuffled(like), shuffled(like * 0 + values).values)


@pytest.mark.parametrize("function", [xnorm.add_layer_norm, xnorm.add_rms_norm])
def test_a_residual_is_matched_and_stats_stay_plain(function, cube):
    y, total, stats = function(cube, shuffled(cube**2), return_stats=True)
    expected = function(cube.values, cube.values**2, return_stats=True)
    assert_labelled(y, cube, expected[0])
    assert_labelled(total, cube, expected[1])
    assert (type(stats), type(stats.rstd)) == (xnorm.Stats, np.ndarray)
    np.testing.assert_array_equal(stats.rstd, expected[2].rstd)


def test_saved_statistics_and_dresidual(table):
    _, stats = xnorm.layer_norm(table, return_stats=True)
    dx = xnorm.layer_norm_backward(table**2, table, stats=stats, dresidual=shuffled(table)).dx
    assert_labelled(dx, table, xnorm.layer_norm_backward(table.values**2, table.values).dx + table)


def test_scales_and_norms_stay_plain(table):
    y, scale = xnorm.rms_norm(table, dtype="int8", dynamic_scale=True)
    assert_labelled(y, table, xnorm.rms_norm(table.values, dtype="int8", dynamic_scale=True)[0])
    assert type(scale) is type(xnorm.l2_normalize(table, return_norm=True)[1]) is np.ndarray


@pytest.mark.parametrize("axis", ["time", ("site", "time"), ("band", -1), None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_statistics_of_a_data_array(cube, axis, keepdims):
    dims = ("band", "site") if axis == ("band", -1) else axis
    mean, var = xnorm.moments(cube, axis=axis, keepdims=keepdims)
    like = cube.mean(dims, keepdims=keepdims)
    assert_labelled(mean, like, like)
    assert_labelled(var, like, cube.var(dims, keepdims=keepdims))
    length = xnorm.l2_norm(cube, axis=axis, keepdims=keepdims)
    assert_labelled(length, like, (cube**2).sum(dims, keepdims=keepdims) ** 0.5)
    y = xnorm.layer_norm(cube, axis=axis or (0, 1, 2), mean=shuffled(mean), var=var, eps=0)
    assert_labelled(y, cube, (cube - cube.mean(dims)) / cube.std(dims))


@pytest.mark.parametrize("axis", ["index", "columns", 0, -1])
def test_statistics_of_a_table(table, axis):
    theirs = 1 if axis == -1 else axis
    mean, var = xnorm.moments(table, axis=axis, correction=1)
    assert_labelled(mean, table.mean(axis=theirs), table.mean(axis=theirs))
    assert_labelled(var, mean, table.var(axis=theirs))
    z = xnorm.standardize(table, axis=axis, correction=1)
    for given in ((mean, var), xnorm.moments(table, axis=axis, correction=1, keepdims=True)):
        mean, var = map(shuffled, given)
        assert_labelled(xnorm.layer_norm(table, axis=axis, mean=mean, var=var, eps=0), table, z)


def test_a_series(table):
    z = xnorm.standardize(table.b, axis="index", correction=1)
    pd.testing.assert_series_equal(z, (table.b - table.b.mean()) / table.b.std())
    np.testing.assert_allclose(xnorm.moments(table.b), (table.b.mean(), table.b.var(ddof=0)))


def test_a_rotations_tables_follow_their_rows(cube, table, rng):
    angles = normal(rng, (5, 2), "float64")
    by_time = xr.DataArray(angles[:4], {"time": cube.time}, ("time", "pair"))[::-1].T
    for x, labelled, plain in [
        (cube, by_time, angles[:4, None]),
        (table, pd.DataFrame(angles, table.index)[::-1], angles),
    ]:
        y = xnorm.rms_norm(x, post=post.rotate(np.cos(labelled), np.sin(labelled)))
        step = post.rotate(np.cos(plain), np.sin(plain))
        assert_labelled(y, x, xnorm.rms_norm(x.values, post=step))


def test_statistics_of_groups(cube):
    y, stats = xnorm.group_norm(cube, 2, return_stats=True)
    mean, var = (xr.DataArray(s, {"time": cube.time}, ("time", "group")) for s in stats[:2])
    assert_labelled(xnorm.group_norm(cube, 2, mean=mean.T, var=var[::-1]), cube, y)


@pytest.mark.parametrize("function", [xnorm.moments, xnorm.standardize, xnorm.summarize])
def test_a_data_frame_needs_axis(function, table):
    with pytest.raises(TypeError, match="axis must be given for a DataFrame"):
        function(table)


@pytest.mark.parametrize(("kind", "axis"), [("table", "index"), ("cube", "time")])
def test_summaries_merge_and_apply_by_label(kind, axis, request):
    x = request.getfixturevalue(kind)
    first, second = (xnorm.summarize(part, axis=axis) for part in (x[:1], shuffled(x[1:])))
    seen = pickle.loads(pickle.dumps(first.merge(second)))
    assert type(seen) is xnorm.Summary
    for field, values in zip(seen, (len(x), x.mean(axis=0), x.var(axis=0, ddof=0)), strict=True):
        assert_labelled(field, x.mean(axis=0), values)
    z = xnorm.standardize(shuffled(x), axis=axis, using=seen)
    assert_labelled(z, shuffled(x), shuffled(xnorm.standardize(x, axis=axis)))

    fewer = xnorm.Summary(*(field[1:] for field in second))
    for call in (first.merge, lambda using: xnorm.standardize(x, axis=axis, using=using)):
        with pytest.raises(ValueError, match="missing"):
            call(fewer)
    with pytest.raises(ValueError, match="must have the same labels"):
        fewer.merge(first)


def test_summaries_with_no_axis_left(table, cube):
    for x in (table.a, cube):
        seen = xnorm.summarize(x[:2], axis=None).merge(xnorm.summarize(x[2:], axis=None))
        z = xnorm.standardize(x, axis=None, using=seen)
        assert_labelled(z, x, xnorm.standardize(x.values, axis=None))


def test_weights_are_matched(table, cube):
    mean, _ = xnorm.moments(table, axis="index", weights=shuffled(table.a**2))
    assert_labelled(mean, table.mean(), np.average(table, 0, table.a**2))
    area = np.cos(cube.site / 4)
    mean, _ = xnorm.moments(cube, axis=("time", "site"), weights=shuffled(area))
    expected = cube.weighted(area).mean(("time", "site"))
    assert_labelled(mean, expected.rename("light"), expected)


def test_a_series_lies_along_the_axis_whose_labels_it_has(table):
    rows, columns = table.a > table.a.min(), table.max()
    y = xnorm.layer_norm(table, where=shuffled(rows), post=post.add(shuffled(columns)))
    plain = {"where": rows.values[:, None], "post": post.add(columns.values)}
    assert_labelled(y, table, xnorm.layer_norm(table.values, **plain))

    numbered = pd.DataFrame(table.values)
    y = xnorm.elementwise(numbered, [post.add(numbered[0]), post.multiply(numbered.max())])
    assert_labelled(y, numbered, (table.values + table.values[:, :1]) * columns.values)
    with pytest.raises(ValueError, match="those of 'index' and 'columns' alike"):
        xnorm.elementwise(numbered[:4], post.add(numbered.max()))


def test_pandas_and_xarray_together(cube, table):
    weight = cube.mean(("time", "site"))
    expected = xnorm.rms_norm(cube, weight, axis="band")
    for series in (weight.to_series(), weight.to_series().rename_axis(None)):
        assert_labelled(xnorm.rms_norm(cube, series[::-1], axis="band"), cube, expected)
    expected = xnorm.rms_norm(table.values, weight.values)
    assert_labelled(xnorm.rms_norm(table, shuffled(weight)), table, expected)


def test_a_weight_over_other_dimensions_broadcasts(cube):
    weight = cube.isel(band=0, site=0, drop=True)
    y = xnorm.rms_norm(cube, weight, axis="band")
    assert_labelled(y, cube, xnorm.rms_norm(cube, axis="band") * weight)


def test_a_gradient_has_its_parameters_labels():
    x = pd.DataFrame([[1.0, 2, 4]], columns=list("aba"))
    step = post.multiply(pd.Series({"c": 1.0, "a": 2, "b": 3}))
    dx, (dstep,) = xnorm.elementwise_backward(x * 0 + 1, x, step, return_operand_grads=True)
    assert_labelled(dx, x, [[2, 3, 2]])
    assert dstep.to_dict() == {"c": 0, "a": 5, "b": 2}


def test_duplicate_labels(table):
    twice = table.set_axis(list("vvxxz")).set_axis(list("aabb"), axis=1)
    y = xnorm.layer_norm(twice, twice.max(), where=twice > -1)
    expected = xnorm.layer_norm(table.values, table.max().values, where=table.values > -1)
    assert_labelled(y, twice, expected)
    with pytest.raises(ValueError, match=r"weight must have each .* got 'b', 'a' again"):
        xnorm.layer_norm(twice, twice.max()[::-1])


def test_labels_of_several_levels(rng):
    columns = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["i", "j"])
    x = pd.DataFrame(normal(rng, (3, 4), "float64"), columns=columns)
    weight, plain = pd.Series([1.0, 2, 3, 4], columns), xnorm.rms_norm(x.values)
    for given in (weight[::-1], weight.swaplevel().sort_index()):
        assert_labelled(xnorm.rms_norm(x, given), x, plain * [1, 2, 3, 4])
    assert_labelled(xnorm.rms_norm(x, weight.xs(0, level="i")), x, plain * [1, 2, 1, 2])
    with pytest.raises(ValueError, match="in 2 levels, got labels in 1"):
        xnorm.rms_norm(x, pd.Series([1.0, 2]))


def test_only_indexes_of_one_name_are_matched():
    def indexed(values, **labels):
        found = xr.DataArray(values, {name: ("d", v) for name, v in labels.items()}, "d")
        return functools.reduce(xr.DataArray.set_xindex, labels.keys() - {"d"}, found)

    gain = indexed([10.0, 20, 30], rank=[2, 0, 1])
    for labels in ({"id": [0, 1, 2]}, {"d": [0, 1, 2]}, {"d": [2, 0, 1], "rank": [0, 1, 2]}):
        x = indexed([1.0, 2, 3], **labels)
        assert_labelled(xnorm.elementwise(x, post.multiply(gain)), x, x * gain)
    with pytest.raises(ValueError, match="along 'd', got indexes that disagree"):
        xnorm.rms_norm(x, indexed([1.0, 2, 3], d=[2, 0, 1], rank=[2, 0, 1]))


def test_stacked_dimensions(cube):
    flat = cube.stack(cell=("band", "site"))
    mean, _ = xnorm.moments(flat, axis="time", where=(flat > -9)[:, ::-1])
    assert_labelled(mean, flat.mean("time"), flat.mean("time"))
    assert_labelled(xnorm.moments(flat, axis="cell")[0], flat.mean("cell"), flat.mean("cell"))


def test_bad_labels_are_named(table, cube):
    unindexed = cube.drop_vars("site")
    for call, message in [
        (lambda: xnorm.layer_norm(table, table.max()[:3]), "weight must .* 'd' missing"),
        (lambda: xnorm.layer_norm(table, table.a), "along 'columns', got 'a', 'b', 'c' and 1 more"),
        (lambda: xnorm.layer_norm(table, where=table.a[1:] > 0), "where must .* missing"),
        (lambda: xnorm.layer_norm_backward(table[1:], table), "dy must .* 'v' missing"),
        (lambda: xnorm.layer_norm(table.a, table), "weight must have dimensions among"),
        (lambda: xnorm.layer_norm(cube, cube[0, 0, 1:]), "along 'site', got 0.5 missing"),
        (lambda: xnorm.layer_norm(cube, xr.DataArray(np.ones(4))), r"got \('dim_0',\)"),
        (lambda: xnorm.layer_norm(cube, unindexed[0, 0, :1]), "size 4 along 'site', got 1"),
        (lambda: xnorm.rms_norm(cube, var=cube[0, 0]), "var must have one value for each slice"),
        (lambda: xnorm.moments(cube, axis="depth"), "axis must be among .* got 'depth'"),
        (lambda: xnorm.moments(cube, axis=("time", 0)), "each once"),
        (lambda: xnorm.batch_norm(table, channel_axis="a"), "channel_axis must be among"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_dataset_beside_a_data_array_is_refused(cube):
    with pytest.raises(TypeError, match=r"must be one DataArray .* got Dataset"):
        xnorm.layer_norm(cube, cube.to_dataset())


def test_columns_of_any_dtype_of_numbers():
    columns = {
        "int": [1, 2, 4],
        "single": np.float32([0.5, 2, 3]),
        "flag": [True, False, True],
        "nullable": pd.array([1, None, 5], "Int64"),
        "maybe": pd.array([True, None, False], "boolean"),
        "objects": pd.array([Decimal("1.5"), None, 2], object),
        "category": pd.Categorical([3, None, 7]),
        "sparse": pd.arrays.SparseArray([0.0, 0, 2]),
    }
    nan = np.nan
    clean = [[1, 0.5, 1, 1, 1, 1.5, 3, 0], [2, 2, 0, *[nan] * 4, 0], [4, 3, 1, 5, 0, 2, 7, 2]]
    expected = xnorm.standardize(clean, axis=0, skip_nan=True)
    for count in (3, 5, 8):
        x = pd.DataFrame(columns).iloc[:, :count]
        assert_labelled(xnorm.standardize(x, axis=0, skip_nan=True), x, expected[:, :count])


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_a_table_is_left_as_it_was_however_it_is_stored(table, columns):
    separate = pd.DataFrame(dict(table), copy=False)
    for x in (table[columns], table[::-1], separate[columns], separate.astype("Float64")):
        before = x.to_numpy(float, copy=True)
        assert_labelled(xnorm.standardize(x, axis=0), x, xnorm.standardize(before, axis=0))
        np.testing.assert_array_equal(x.to_numpy(float), before)


def test_separate_columns_are_gathered_where_the_result_goes(rng):
    x = pd.DataFrame({name: normal(rng, 100_000) for name in "abcdefgh"}, copy=False)
    xnorm.standardize(x, axis=0)
    tracemalloc.start()
    xnorm.standardize(x, axis=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 < peak / x.values.nbytes < 1.5


def test_columns_in_arrow():
    pytest.importorskip("pyarrow")
    x = pd.DataFrame({"a": [1, None, 3], "b": [0.5, 1.5, None]})
    y = xnorm.standardize(x.convert_dtypes(dtype_backend="pyarrow"), axis=0, skip_nan=True)
    assert_labelled(y, x, [[-1, -1], [np.nan, 1], [1, np.nan]])


@pytest.mark.parametrize(
    "column",
    [list("12345"), pd.Categorical(list("aabbc")), pd.date_range("2020", periods=5), [1j] * 5],
    ids=["text", "categories", "dates", "complex"],
)
def test_a_column_without_numbers_is_named(table, column):
    for x in (table.assign(city=column), pd.Series(column, name="city")):
        with pytest.raises(TypeError, match="x must hold real numbers, got column 'city' of dtype"):
            xnorm.standardize(x, axis=0)


def test_no_rows_and_no_columns(table):
    for x in (table[:0], pd.DataFrame(columns=table.columns), table[[]]):
        assert_labelled(xnorm.standardize(x, axis=0), x, np.empty(x.shape))
        assert_labelled(xnorm.layer_norm(x, table.max()), x, np.empty(x.shape))
        assert_labelled(xnorm.moments(x, axis=0)[0], x.mean(), [np.nan] * x.shape[1])


def test_a_result_drops_what_described_the_old_values(cube):
    cube.attrs["units"], cube.encoding["dtype"] = "K", "int16"
    z = xnorm.standardize(cube)
    assert (z.attrs, z.encoding) == ({}, {})
    assert (cube.attrs, cube.encoding) == ({"units": "K"}, {"dtype": "int16"})


@pytest.mark.parametrize("kind", ["table", "cube"])
def test_out_is_written_by_label(kind, request):
    x = request.getfixturevalue(kind)
    expected, out, plain = xnorm.layer_norm(x), shuffled(x), np.empty(x.shape)
    assert xnorm.layer_norm(x, out=out) is out
    assert_labelled(out, shuffled(x), shuffled(expected))
    assert xnorm.layer_norm(x, out=plain) is plain
    assert xnorm.layer_norm(x, out=x) is x
    assert_labelled(x, expected, plain)


def test_out_leaves_a_tables_lazy_copies_alone(table):
    before, other = table.values.copy(), table.reset_index(drop=True)
    xnorm.standardize(table, axis=0, out=table)
    np.testing.assert_array_equal(other, before)


def test_a_buffer_that_cannot_take_the_result_is_left_alone(table):
    for out, error, message in [
        (table.assign(e=1.0), ValueError, "out must have the same labels as x along 'columns'"),
        (table.assign(a=1), TypeError, "out must have one NumPy dtype"),
        (table.astype("int8"), TypeError, "out must hold floats"),
    ]:
        before = out.copy()
        with pytest.raises(error, match=message):
            xnorm.standardize(table, axis=0, out=out)
        pd.testing.assert_frame_equal(out, before)


def test_running_statistics_and_gradients_are_updated_by_label(table):
    mean, var = (pd.Series(1.0, list("dbca")) for _ in range(2))
    xnorm.batch_norm(table, running=(mean, var), momentum=0.5)
    assert_labelled(mean[table.columns], table.mean(), (1 + table.mean()) / 2)
    assert_labelled(var[table.columns], table.mean(), (1 + table.var()) / 2)

    bias, dbias = shuffled(table.max()), pd.Series(1.0, list("dbca"))
    grads = xnorm.batch_norm_backward(
        table, table, None, bias, grads_out=(None, dbias), accumulate=True
    )
    assert grads.dbias is dbias
    assert_labelled(dbias[table.columns], table.sum(), 1 + table.sum())
    with pytest.raises(ValueError, match=r"grads_out\[1\] must have labels"):
        xnorm.batch_norm_backward(table, table, None, bias, grads_out=(None, np.zeros(4)))


def test_dask_stays_lazy(cube):
    dask = pytest.importorskip("dask")
    weight, lazy = shuffled(cube[0, :, 0]), cube.chunk(time=2, band=3)

    def results(x, weight):
        grads = xnorm.layer_norm_backward(shuffled(x**2), x, weight, axis="band")
        seen = xnorm.summarize(x, axis="time").merge(xnorm.summarize(shuffled(x**2), axis="time"))
        seen = xnorm.summarize(cube, axis="time").merge(seen)
        z = xnorm.standardize(x, axis="time", using=seen)
        return z, *seen, *xnorm.moments(x, axis="band"), *grads[:2]

    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        found = results(lazy, weight.chunk())
    assert found[0].chunks == lazy.chunks
    for result, expected in zip(found, results(cube, weight.chunk()), strict=True):
        assert result.chunks
        assert not expected.chunks
        assert_labelled(result.compute(), expected, expected)


@pytest.mark.thorough
def test_neither_library_is_imported_unless_the_caller_has():
    script = """
        import sys, xnorm
        xnorm.moments([1, 2])
        print(*{"pandas", "xarray", "sklearn", "narwhals"} & sys.modules.keys())
        import pandas
        xnorm.moments(pandas.Series([1, 2]))
        print(*{"pandas", "xarray", "sklearn", "narwhals"} & sys.modules.keys())
    """
    assert run(script).splitlines() == ["", "pandas"]


def test_naming_a_results_index_leaves_xs_alone(table):
    mean, var = xnorm.moments(table, axis="index")
    z = xnorm.standardize(table, axis="index")
    mean.index.name, z.index.name = "column", "row"
    assert [table.index.name, table.columns.name, var.index.name] == [None] * 3
