"""What `xnorm.Groups` reads, and that nothing which happens later can change it."""

import copy
import datetime
import pickle

import numpy as np
import pytest

import xnorm
from tests.support import backends
from xnorm import _libraries

need = pytest.importorskip
X = np.array([1.0, 20.0, 3.0, 500.0, 40.0])
DAYS = np.array(["2024-03-01", "2021-01-01", "2024-03-01", "NaT", "2021-01-01"], "M8[D]")
WORDS, NUMBERS = ["b", "a", "b", None, "a"], [7, -2, 7, None, -2]
BACKWARDS = ["a", "b", "a", None, "b"]
HUGE = 2**62 + 1


def categories(pd):
    return pd.Categorical(BACKWARDS, ["unused", "b", "a"])


def dictionary(pa):
    return pa.DictionaryArray.from_arrays([2, 0, 3, None, 0], ["b", "unused", "a", "a"])


def times(pd):
    return pd.Series(DAYS.astype("M8[s]")).dt.tz_localize("Europe/Oslo")


WITH_A_GAP = {
    "list of strings": (lambda: WORDS, ["a", "b"]),
    "list with nan": (lambda: ["b", "a", "b", np.nan, "a"], ["a", "b"]),
    "tuple of ints": (lambda: tuple(NUMBERS), [-2, 7]),
    "beyond int64": (lambda: [2**70 + 1, 2**70, 2**70 + 1, None, 2**70], [2**70, 2**70 + 1]),
    "huge beside a float": (lambda: [HUGE, 0.5, HUGE, None, 0.5], [0.5, HUGE]),
    "pairs": (lambda: [(1, "b"), (1, "a"), (1, "b"), (1, None), (1, "a")], [(1, "a"), (1, "b")]),
    "objects": (lambda: np.array(WORDS, object), ["a", "b"]),
    "whole floats": (lambda: np.array(NUMBERS, "f4"), [-2, 7]),
    "floats": (lambda: np.array([np.inf, -0.0, np.inf, np.nan, 0.0], ">f8"), [0, np.inf]),
    "masked": (lambda: np.ma.masked_equal([7, -2, 7, 0, -2], 0), [-2, 7]),
    "dates": (lambda: DAYS, DAYS[[1, 0]].tolist()),
    "list of dates": (lambda: DAYS.tolist(), DAYS[[1, 0]].tolist()),
    "list of NumPy's dates": (lambda: [*DAYS], DAYS[[1, 0]].tolist()),
    "durations": (lambda: DAYS - DAYS[1], [datetime.timedelta(0), datetime.timedelta(1155)]),
}
OF_PEERS = {
    "pandas": {
        "strings": (lambda pd: pd.Series(WORDS), ["a", "b"]),
        "objects": (lambda pd: pd.Series(["b", "a", "b", pd.NA, "a"], dtype=object), ["a", "b"]),
        "index": (lambda pd: pd.Index(WORDS), ["a", "b"]),
        "floats": (lambda pd: pd.Series(NUMBERS), [-2, 7]),
        "nullable": (
            lambda pd: pd.array([HUGE, HUGE - 1, HUGE, None, HUGE - 1], "Int64"),
            [HUGE - 1, HUGE],
        ),
        "booleans": (lambda pd: pd.array([True, False, True, None, False]), [False, True]),
        "arrow": (lambda pd: pd.Series(NUMBERS, dtype="int8[pyarrow]"), [-2, 7]),
        "categories": (categories, ["b", "a"]),
        "categorical index": (lambda pd: pd.Index(categories(pd)), ["b", "a"]),
        "categorical series": (lambda pd: pd.Series(categories(pd)), ["b", "a"]),
        "arrow categories": (
            lambda pd: pd.arrays.ArrowExtensionArray(dictionary(need("pyarrow"))),
            ["b", "a"],
        ),
        "dates": (lambda pd: pd.Series(DAYS), DAYS[[1, 0]].astype("M8[s]").tolist()),
        "zoned": (times, None),
        "periods": (lambda pd: pd.Series(DAYS).dt.to_period("M"), None),
        "intervals": (lambda pd: pd.cut(np.array(NUMBERS, float), 4), None),
        "levels": (lambda pd: pd.MultiIndex.from_arrays([[1] * 5, WORDS]), [(1, "a"), (1, "b")]),
    },
    "polars": {
        "strings": (lambda pl: pl.Series(WORDS), ["a", "b"]),
        "integers": (
            lambda pl: pl.Series([HUGE, HUGE - 1, HUGE, None, HUGE - 1]),
            [HUGE - 1, HUGE],
        ),
        "nan": (lambda pl: pl.Series([0.5, 0.25, 0.5, np.nan, 0.25]), [0.25, 0.5]),
        "booleans": (lambda pl: pl.Series([True, False, True, None, False]), [False, True]),
        "categorical": (lambda pl: pl.Series(WORDS, dtype=pl.Categorical), ["a", "b"]),
        "enum": (lambda pl: pl.Series(BACKWARDS, dtype=pl.Enum(["c", "b", "a"])), ["b", "a"]),
        "dates": (lambda pl: pl.Series(DAYS.tolist()), DAYS[[1, 0]].tolist()),
        "zoned": (lambda pl: pl.from_pandas(times(need("pandas"))), None),
        "decimals": (lambda pl: pl.Series(NUMBERS).cast(pl.Decimal(5, 1)), [-2, 7]),
    },
    "pyarrow": {
        "strings": (lambda pa: pa.array(WORDS), ["a", "b"]),
        "chunks": (lambda pa: pa.chunked_array([NUMBERS[:2], NUMBERS[2:]]), [-2, 7]),
        "dictionary": (dictionary, ["b", "a"]),
        "dates": (lambda pa: pa.array(DAYS.tolist()), DAYS[[1, 0]].tolist()),
    },
    "xarray": {"vector": (lambda xr: xr.DataArray(np.array(NUMBERS, float)), [-2, 7])},
    "torch": {"floats": (lambda t: t.tensor([7, -2, 7, np.nan, -2]).bfloat16(), [-2, 7])},
    "jax.numpy": {"floats": (lambda jnp: jnp.array([7, -2, 7, np.nan, -2], "bfloat16"), [-2, 7])},
}


def check_two_groups_and_a_gap(labels, distinct):
    groups = xnorm.Groups(labels)
    assert type(groups.labels) is np.ndarray
    assert groups.labels.tolist() == (distinct or [labels[1], labels[0]])
    np.testing.assert_array_equal(xnorm.moments(X, by=groups)[0], [30, 2])
    np.testing.assert_array_equal(xnorm.standardize(X, by=labels), [-1, -1, 1, np.nan, 1])


@pytest.mark.parametrize("kind", WITH_A_GAP)
def test_lists_and_arrays(kind):
    make, distinct = WITH_A_GAP[kind]
    check_two_groups_and_a_gap(make(), distinct)


@pytest.mark.thorough
@pytest.mark.parametrize(("peer", "kind"), [(p, kind) for p in OF_PEERS for kind in OF_PEERS[p]])
def test_other_libraries(peer, kind):
    make, distinct = OF_PEERS[peer][kind]
    check_two_groups_and_a_gap(make(need(peer)), distinct)


def test_labels_and_offsets_of_any_backend(backend):
    groups = xnorm.Groups(backend.from_numpy(np.array([7, -2, 7, 9, -2])))
    np.testing.assert_array_equal(xnorm.moments(X, by=groups)[0], [30, 2, 500])
    groups = xnorm.Groups.from_offsets(backend.from_numpy(np.array([0, 2, 5], "i4")))
    np.testing.assert_array_equal(xnorm.moments(X, by=groups)[0], [10.5, 181])


def check_against_unique(labels):
    distinct, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    groups, x = xnorm.Groups(labels), np.arange(len(labels), dtype=float)
    np.testing.assert_array_equal(groups.labels, distinct)
    np.testing.assert_allclose(xnorm.moments(x, by=groups)[0], np.bincount(codes, x) / counts)


@pytest.mark.parametrize("kind", ["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", ">i8", "u8"])
def test_integers_at_the_ends_of_their_range(rng, kind):
    low, high = (0, 1) if kind == "?" else (np.iinfo(kind).min, np.iinfo(kind).max)
    for choice in ([low, low + 1], [high - 1, high], [low, 0, high]):
        labels = np.array(choice, kind)[rng.integers(0, len(choice), 300)]
        check_against_unique(labels)
        check_against_unique(np.sort(labels))


@pytest.mark.thorough
@pytest.mark.parametrize("count", [3000, 90_000])
@pytest.mark.parametrize("kind", ["i8", "f4", "M8[ns]", "U12"])
def test_many_sparse_labels(rng, count, kind):
    distinct = (
        rng.standard_normal(count) if kind == "f4" else rng.integers(-(10**10), 10**10, count)
    )
    check_against_unique(rng.choice(distinct.astype(kind), 400_000)[::2])


def test_labels_that_are_sorted_only_at_first(rng):
    check_against_unique(np.r_[np.arange(5000) // 7, 3])


def test_labels_are_sorted_without_kernels_too(rng, monkeypatch):
    labels = rng.integers(-5, 5, 100)
    with monkeypatch.context() as patch:
        patch.setattr(_libraries, "has_kernels", lambda name: False)
        plain = xnorm.Groups(labels)
    x = rng.standard_normal(100)
    np.testing.assert_array_equal(xnorm.moments(x, by=plain), xnorm.moments(x, by=labels))


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        (3, TypeError, "a vector, got int"),
        ("month", TypeError, "a vector, got str"),
        ({1, 2}, TypeError, "a vector, got set"),
        (np.ones((2, 2)), ValueError, r"a vector, got shape \(2, 2\)"),
        ([[1], [2]], TypeError, "single labels"),
        ([1, "a"], TypeError, "have an order"),
        ([1j, 2j], TypeError, "have an order"),
        (np.array([1j]), TypeError, "got dtype complex128"),
    ],
)
def test_bad_labels(labels, kind, message):
    with pytest.raises(kind, match=f"Groups: labels must .*{message}"):
        xnorm.Groups(labels)


@pytest.mark.thorough
def test_tables_and_lazy_arrays_are_no_labels():
    frames = [need(peer).DataFrame({"a": [1, 2]}) for peer in ("pandas", "polars")]
    for labels in (*frames, need("dask.array").ones(2), [*need("torch").ones(2)]):
        with pytest.raises(TypeError, match="Groups: labels must"):
            xnorm.Groups(labels)


@pytest.mark.parametrize(
    ("offsets", "kind", "message"),
    [
        ([], ValueError, "begin with 0"),
        ([1, 2], ValueError, "begin with 0, got 1"),
        ([0, 3, 2, 5], ValueError, "never fall, got 2 after 3"),
        (np.array([0, 3, 2], "u1"), ValueError, "never fall"),
        ([0, -1], ValueError, "never fall"),
        (np.array([0, 2**63 + 5], "u8"), ValueError, "end at the length"),
        ([0.0, 2.0], TypeError, "be integers"),
        ([[0, 2]], ValueError, "be a vector"),
    ],
)
def test_bad_offsets(offsets, kind, message):
    with pytest.raises(kind, match=f"Groups: offsets must {message}"):
        xnorm.Groups.from_offsets(offsets)


@pytest.mark.parametrize("axis", [1.0, True, (0,)])
def test_a_bad_axis(axis):
    with pytest.raises(TypeError, match="axis must be an int"):
        xnorm.Groups([1], axis)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_later_changes_have_no_effect(dtype):
    labels, offsets = np.array([0, 0, 1, 1, 1], dtype), np.array([0, 2, 5], dtype)
    for groups in (xnorm.Groups(labels), xnorm.Groups.from_offsets(offsets)):
        labels[:], offsets[:] = 10**9, -(10**9)
        with pytest.raises(ValueError, match="read-only"):
            groups.labels[0] = 10**9
        np.testing.assert_array_equal(groups.labels, [0, 1])
        np.testing.assert_array_equal(xnorm.moments(X, by=groups)[0], [10.5, 181])


@pytest.mark.parametrize(
    "groups",
    [xnorm.Groups(WORDS, axis=-1), xnorm.Groups.from_offsets([0, 0, 2, 5, 5]), xnorm.Groups(X)],
)
def test_pickles_and_copies(groups):
    stored = pickle.dumps(groups)
    assert b"xnorm._" not in stored
    for other in (pickle.loads(stored), copy.deepcopy(groups)):
        assert (other.axis, other.labels.tolist()) == (groups.axis, groups.labels.tolist())
        np.testing.assert_array_equal(xnorm.moments(X, by=other), xnorm.moments(X, by=groups))


def test_a_stored_groups_opens():
    groups = xnorm.Groups.__new__(xnorm.Groups)
    groups.__setstate__(
        {"labels": np.array(["a", "b"]), "codes": np.uint8([1, 0, 1, 2, 0]), "axis": 0}
    )
    np.testing.assert_array_equal(xnorm.moments(X, by=groups)[0], [30, 2])


@pytest.mark.parametrize("codes", [[0, 3], [-1, 0], [0, 2**32], [0.0], [[0]], None])
def test_a_damaged_pickle_is_refused(codes):
    state = xnorm.Groups([1, 2]).__getstate__() | {"codes": np.array(codes)}
    with pytest.raises(ValueError, match="damaged"):
        xnorm.Groups.__new__(xnorm.Groups).__setstate__(state)


@backends.on("cuda")
def test_a_device_is_sent_the_groups_once(backend, monkeypatch):
    groups, x = xnorm.Groups(WORDS), backend.from_numpy(X)
    first = backend.results(xnorm.standardize(x, by=groups))
    monkeypatch.setattr("xnorm._cuda.runtime.upload", None)
    np.testing.assert_array_equal(backend.results(xnorm.standardize(x, by=groups)), first)
