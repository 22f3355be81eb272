"""Tables of polars and Arrow follow the rules for pandas', without an index."""

import datetime
import pickle
from decimal import Decimal

import narwhals.stable.v2 as nw
import numpy as np
import pytest

import xnorm
from tests.support.processes import run
from xnorm import post


@pytest.fixture(params=["polars", "pyarrow"])
def make(request):
    """Builds a table from its columns."""
    library = pytest.importorskip(request.param)
    build = library.DataFrame if request.param == "polars" else library.table
    return lambda **columns: build(columns)


def assert_table(found, like, **columns):
    assert type(found) is type(like)
    assert nw.from_native(found).columns == list(columns)
    np.testing.assert_allclose(nw.from_native(found).to_numpy().T, [*columns.values()], atol=1e-12)


def test_a_summary_is_applied_by_the_columns_names(make):
    train = make(age=[20, 40], pay=[100, 300])
    seen = pickle.loads(pickle.dumps(xnorm.summarize(train, axis="index")))
    assert_table(seen.mean, train, age=[30], pay=[200])
    for rows in (1, 2, 3):
        z = xnorm.standardize(make(pay=[400] * rows, age=[10] * rows), axis=0, using=seen)
        assert_table(z, train, pay=[2] * rows, age=[-2] * rows)
    assert_table(xnorm.standardize(make(pay=[400]), axis=0, using=seen), train, pay=[2])
    assert xnorm.standardize([[10, 400]], axis=0, using=seen).tolist() == [[-2, 2]]
    with pytest.raises(ValueError, match="along 'columns', got 'rent' missing"):
        xnorm.standardize(make(age=[1], rent=[2]), axis=0, using=seen)


def test_summaries_merge_by_the_columns_names(make):
    first, second, fewer = (
        xnorm.summarize(x, axis=0) for x in (make(a=[1], b=[10]), make(b=[30], a=[3]), make(a=[1]))
    )
    assert_table(first.merge(second).var, first.var, a=[1], b=[100])
    with pytest.raises(ValueError, match="must have the same labels"):
        fewer.merge(first)


def test_beside_pandas(make):
    pd = pytest.importorskip("pandas")
    train, test = {"age": [20, 40], "pay": [100, 300]}, {"pay": [400], "age": [10]}
    for a, b in [(make(**train), pd.DataFrame(test)), (pd.DataFrame(train), make(**test))]:
        z = xnorm.standardize(b, axis=0, using=xnorm.summarize(a, axis=0))
        assert_table(z, b, pay=[2], age=[-2])


@pytest.mark.parametrize("function", [xnorm.moments, xnorm.standardize, xnorm.summarize])
def test_the_axis_is_not_guessed(make, function):
    with pytest.raises(TypeError, match="axis must be given for a DataFrame"):
        function(make(a=[1, 2], b=[3, 4]))


def test_a_series_is_a_column(make):
    x = make(a=[1, 3], b=[3, 7])
    column = x["a"]
    for found, expected in [
        (xnorm.standardize(column), [-1, 1]),
        (xnorm.moments(x, axis="columns")[0], [2, 5]),
    ]:
        assert type(found) is type(column)
        assert np.asarray(found).tolist() == expected
    assert xnorm.moments(column) == (2, 1)
    assert_table(xnorm.moments(x, axis=1, keepdims=True)[0], x, **{"": [2, 5]})
    assert_table(xnorm.elementwise(x, post.add(column)), x, a=[2, 6], b=[4, 10])
    assert_table(xnorm.moments(x, axis=0, weights=column)[0], x, a=[2.5], b=[6])
    assert_table(xnorm.moments(x, axis=0, where=make(c=[True, False])["c"])[0], x, a=[1], b=[3])
    seen = xnorm.summarize(x, axis=1)
    assert_table(xnorm.standardize(x, axis=1, using=seen.merge(seen)), x, a=[-1, -1], b=[1, 1])


def test_arguments_and_gradients_go_by_name(make):
    x, weight = make(a=[1, 3, 0], b=[-1, 3, 2]), make(b=[10.0], a=[2.0])
    y = xnorm.rms_norm(x, weight, eps=0)
    assert_table(y, x, a=[2, 2, 0], b=[-10, 10, 10 * 2**0.5])
    dx, dweight, _ = xnorm.rms_norm_backward(make(b=[0, 0, 1], a=[1, 1, 1]), x, weight, eps=0)
    assert_table(dweight, x, b=[2**0.5], a=[2])
    plain = np.array([[[1, 0], [1, 0], [1, 1]], [[1, -1], [3, 3], [0, 2]]])
    a, b = xnorm.rms_norm_backward(*plain, [2.0, 10], eps=0).dx.T
    assert_table(dx, x, a=a, b=b)
    with pytest.raises(ValueError, match="dy must have x's shape"):
        xnorm.rms_norm_backward(weight, x)
    with pytest.raises(ValueError, match="weight must have x's size 3 along 'index', got 2"):
        xnorm.rms_norm(x, make(a=[1, 2], b=[1, 2]))


def test_columns_of_any_dtype_of_numbers(make):
    nan = np.nan
    x = make(
        big=[2**60 + 1, None, 0],
        single=np.float32([0.5, 2, 3]),
        gaps=[0.5, None, nan],
        flag=[True, False, True],
        maybe=[True, None, False],
        money=[Decimal("1.5"), None, Decimal("2.0")],
        nothing=[None] * 3,
    )
    expected = [2.0**60, nan, 0], [0.5, 2, 3], [0.5, nan, nan], [1, 0, 1], [1, nan, 0]
    expected += [1.5, nan, 2], [nan] * 3
    assert_table(
        xnorm.elementwise(x, []), x, **dict(zip(nw.from_native(x).columns, expected, strict=True))
    )
    singles = make(a=np.float32([1, 2]), b=np.float32([1, 3]))
    assert nw.from_native(xnorm.standardize(singles, axis=0)).schema.dtypes() == [nw.Float32] * 2
    assert_table(singles, x, a=[1, 2], b=[1, 3])


def test_no_rows(make):
    x = make(a=np.empty(0), b=np.empty(0))
    assert_table(xnorm.standardize(x, axis=0), x, a=[], b=[])
    assert_table(xnorm.summarize(x, axis=0).count, x, a=[0], b=[0])


@pytest.mark.parametrize("value", ["1", datetime.date(2020, 1, 1), datetime.timedelta(1), [1]])
def test_a_column_without_numbers_is_named(make, value):
    x = make(a=[1], when=[value])
    with pytest.raises(TypeError, match="x must hold real numbers, got column 'when' of dtype"):
        xnorm.moments(x, axis=0)
    with pytest.raises(TypeError, match="weights must hold real numbers, got column 'when'"):
        xnorm.moments(np.ones((1, 2)), weights=x)


def test_what_a_table_cannot_take_is_refused(make):
    x = make(a=[1.0, 3], b=[2.0, 6])
    with pytest.raises(TypeError, match="out must be an array or a table of pandas, to be written"):
        xnorm.standardize(x, axis=0, out=x)
    with pytest.raises(TypeError, match=r"dtype must be one that a .* can hold, got bfloat16"):
        xnorm.standardize(x, axis=0, dtype="bfloat16")
    assert_table(x, x, a=[1, 3], b=[2, 6])


@pytest.mark.thorough
def test_polars_needs_neither_pandas_nor_arrow():
    pytest.importorskip("polars")
    script = """
        import sys
        sys.modules["pandas"] = sys.modules["pyarrow"] = None
        import polars as pl, xnorm
        seen = xnorm.summarize(pl.DataFrame({"a": [1, 3], "b": [10, 30]}), axis=0)
        print(xnorm.standardize(pl.DataFrame({"b": [40], "a": [1]}), axis=0, using=seen).rows())
    """
    assert run(script) == "[(2.0, -1.0)]\n"
