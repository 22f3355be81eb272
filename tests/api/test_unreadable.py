"""What NumPy would read wrongly, or slowly, is refused at once, wherever it stands in a call."""

import ctypes

import numpy as np
import pytest
from pytest import importorskip

import xnorm
from tests.support.libraries import backend_for, every_way
from xnorm import Summary, post


def assert_refused(value, words):
    """In each role, beside a plain x."""
    x, seen = np.ones(2), Summary(*np.ones((3, 2)))
    for call in (
        lambda: xnorm.moments(value, axis=0),
        lambda: xnorm.moments([value], axis=0),
        lambda: xnorm.rms_norm(x, value),
        lambda: xnorm.elementwise(x, post.multiply(value)),
        lambda: xnorm.standardize([x], axis=0, using=seen._replace(mean=value)),
        lambda: seen.merge(seen._replace(mean=value)),
    ):
        with pytest.raises(TypeError, match=words):
            call()


class Unit:
    def __str__(self):
        return "kilometer"


class WithUnits(np.ndarray):
    """As unyt's arrays do, it has its units on the instance."""

    def __array_finalize__(self, _):
        self.units = Unit()


class WithUnit(np.ndarray):
    """As astropy's quantities do, it has a property."""

    unit = property(lambda self: Unit())


QUANTITIES = {
    "pint": lambda a: importorskip("pint").Quantity(a, "km"),
    "instance": lambda a: a.view(WithUnits),
    "property": lambda a: a.view(WithUnit),
}
HOLDERS = {
    "bare": lambda q: q,
    "list": lambda q: [q[0, ...], q[1, ...]],
    "xarray": lambda q: importorskip("xarray").DataArray(q),
    "column": lambda q: importorskip("pandas").DataFrame({"a": [1, 2], "b": objects(q)}),
    "dask": lambda q: importorskip("dask.array").ones(2).map_blocks(lambda _: q, meta=q[:0]),
}


def objects(quantity):
    found = np.empty(2, object)
    found[0], found[1] = quantity[:1], quantity[1:]
    return found


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", QUANTITIES)
def test_a_quantity_is_refused(kind, holder):
    value = HOLDERS[holder](QUANTITIES[kind](np.array([1.0, 3])))
    assert_refused(value, r"must have no units \(.* magnitudes\), got \w+ in kilometer")


def test_a_column_that_is_a_quantity_is_refused():
    pd, km = importorskip("pandas"), np.array([1.0, 3]).view(WithUnit)
    for value in (pd.Series(km, copy=False), pd.DataFrame({"a": [1, 2], "b": km}, copy=False)):
        assert_refused(value, "must have no units")


@every_way
def test_a_quantity_beside_any_array_is_refused(way):
    x = backend_for(way, 2).from_numpy(np.ones((2, 2), np.float32))
    with pytest.raises(TypeError, match="bias must have no units"):
        xnorm.layer_norm(x, None, QUANTITIES["pint"](np.ones(2)))


def test_what_only_names_a_unit_is_read():
    pd, xr = importorskip("pandas"), importorskip("xarray")
    named = np.array([1.0, 3]).view(WithUnits)
    named.units = "km"
    for x in (named, xr.DataArray([1, 3], {"unit": [7, 8]}), pd.DataFrame({"units": [1, 3]})):
        assert xnorm.moments(x, axis=None) == (2, 1)


def dask_frame():
    return importorskip("dask.dataframe").from_dict({"a": [1, 3]}, npartitions=2)


@pytest.mark.parametrize("pick", [lambda d: d, lambda d: d.a], ids=["frame", "series"])
def test_a_dask_frame_is_refused_before_it_is_computed(pick):
    with importorskip("dask").config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        assert_refused(pick(dask_frame()), r"to_dask_array\(lengths=True\).* got dask\.")


def test_other_tables_that_are_not_read_say_what_to_pass():
    pl, pa = importorskip("polars"), importorskip("pyarrow")
    assert_refused(pl.LazyFrame({"a": [1, 3]}), r"collect\(\).* got polars\.LazyFrame")
    assert_refused(pa.record_batch({"a": [1, 3]}), r"pyarrow\.table.* got pyarrow\.RecordBatch")


class Indexed:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        pytest.fail("it was walked")


UNKNOWN = {
    "Indexed": Indexed,
    "AnnData": lambda: importorskip("anndata").AnnData(np.ones((2, 2))),
    "DataFrameGroupBy": lambda: importorskip("pandas").DataFrame({"axes": [1, 2]}).groupby("axes"),
    "SeriesGroupBy": lambda: importorskip("pandas").Series([1, 2]).groupby([0, 1]),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_object_is_named(name):
    assert_refused(UNKNOWN[name](), f"as an array, a table or a list, got {name}$")


def test_buffers_and_array_interfaces_are_read():
    x = np.array([1.0, 3])
    exposed = type("Exposed", (Indexed,), {"__array_interface__": x.__array_interface__})()
    for value in (memoryview(x), (ctypes.c_double * 2)(1, 3), exposed):
        assert xnorm.moments(value) == (2, 1)
