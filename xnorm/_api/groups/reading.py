"""Labels and offsets as users have them. `subject` is what an error calls the argument."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from xnorm import _plugins
from xnorm._api.groups import partition
from xnorm._api.groups.partition import Partition, Vector
from xnorm._core import process
from xnorm._graph.tracing import StandIn
from xnorm._libraries import identify, tables

Coded: TypeAlias = tuple[Vector, Vector]
"""Labels in order, which need not all occur, and a new array of each element's place among them.

The place of a missing label is one past the last.
"""

_FEW = 1 << 16
"""Integers of a range that is within this, or within twice their number, are their own codes."""


def of_labels(subject: str, value: Any) -> tuple[Vector, Partition]:
    """Return the labels that occur, in order, and their groups."""
    labels, codes = _coded(subject, identify.unwrapped(value))
    counts, order = partition.counted_and_sorted(codes, len(labels))
    used = np.flatnonzero(counts[:-1])
    return labels[used], Partition(counts[used], order, int(counts[-1]))


def of_offsets(subject: str, value: Any) -> tuple[Vector, Partition]:
    given = _in_memory(subject, identify.unwrapped(value))
    if not len(given):
        raise ValueError(f"{subject} must begin with 0, got none")
    if given.dtype.kind not in "iu" or np.ma.is_masked(given):
        got = "masked ones" if np.ma.is_masked(given) else f"dtype {given.dtype}"
        raise TypeError(f"{subject} must be integers, got {got}")
    own = np.array(given)
    if own[0] != 0:
        raise ValueError(f"{subject} must begin with 0, got {own[0]}")
    if (falls := own[1:] < own[:-1]).any():
        i = int(falls.argmax()) + 1
        raise ValueError(f"{subject} must never fall, got {own[i]} after {own[i - 1]} at {i}")
    if own[-1] >= 2**62:
        raise ValueError(f"{subject} must end at the length of an axis, got {own[-1]}")
    return np.arange(len(own) - 1), Partition(np.diff(own).astype(np.int64, copy=False), None)


def of_state(subject: str, state: dict[str, Any]) -> tuple[Vector, Partition]:
    """Return what a pickle holds, which is trusted no more than any other argument."""
    labels, codes = np.array(state.get("labels")), np.array(state.get("codes"))
    is_sound = labels.ndim == codes.ndim == 1 and codes.dtype.kind in "iu"
    if not is_sound or not 0 <= codes.min(initial=0) <= codes.max(initial=0) <= len(labels):
        raise ValueError("a stored Groups is damaged: its codes are no places among its labels")
    return labels, partition.of_codes(codes, len(labels))


def _coded(subject: str, value: Any) -> Coded:
    if type(value).__name__.endswith("GroupBy"):
        need = "be a vector of labels (pass the column to group by, or a MultiIndex of several)"
        raise TypeError(f"{subject} must {need}, got {tables.type_name(value)}")
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return _of_objects(subject, value)
    if tables.is_of("pandas", value) and hasattr(value, "factorize"):
        return _of_pandas(subject, value)
    if tables.is_table(value) or tables.is_of("pyarrow", value):
        return _of_column(subject, value)
    array = _in_memory(subject, value)
    if np.ma.is_masked(array):
        return _with_gaps(subject, np.ma.getdata(array), np.ma.getmaskarray(array))
    return _of_array(subject, np.asarray(array))


def _in_memory(subject: str, value: Any) -> Vector:
    """Return a vector of any library as NumPy's."""
    found = _plugins.tensor_tracing.values_of(value) if compat.is_torch_array(value) else value
    is_lazy = type(value) is StandIn or "Tracer" in type(value).__name__
    if is_lazy or compat.is_dask_array(value) or (found is None and value is not None):
        need = "have values in memory: compute them, or make the Groups outside the traced function"
        raise TypeError(f"{subject} must {need}, got {tables.type_name(value)}")
    if compat.is_cupy_array(value):
        found = process.imported("xnorm._cuda.runtime").download(value)
    elif compat.is_array_api_obj(value) and not hasattr(value, "__array__"):
        found = np.from_dlpack(value, device="cpu")
    array: Vector = np.asanyarray(found)
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else tables.type_name(value)
        raise (ValueError if array.ndim else TypeError)(f"{subject} must be a vector, got {got}")
    return array


def _of_array(subject: str, array: Vector) -> Coded:
    kind = array.dtype.kind
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if kind in "OT":
        return _of_objects(subject, array.tolist())
    if kind in "iub":
        return _of_integers(array)
    if kind in "SU":
        return _of_ordered(array)
    if kind not in "fMm" and "float" not in array.dtype.name:
        need = "be integers, floats, strings, dates or categories"
        raise TypeError(f"{subject} must {need}, got dtype {array.dtype}")
    if (missing := array != array).any():
        return _with_gaps(subject, array, missing)
    with np.errstate(invalid="ignore"):
        whole = array.view(np.int64) if kind in "Mm" else array.astype(np.int64)
    if kind in "Mm" or (whole == array).all():
        labels, codes = _of_integers(whole)
        return labels.astype(array.dtype), codes
    return _of_ordered(array)


def _with_gaps(subject: str, array: Vector, missing: Vector) -> Coded:
    labels, present = _of_array(subject, array[~missing])
    return labels, _spread(present, missing, labels)


def _spread(present: Vector, missing: Vector, labels: Vector) -> Vector:
    codes = np.full(len(missing), len(labels), present.dtype)
    codes[~missing] = present
    return codes


def _of_integers(array: Vector) -> Coded:
    if not len(array):
        return _of_ordered(array)
    # Most labels are small and not negative, which one pass shows.
    low, high = array.dtype.type(0), array.view(f"u{array.itemsize}").max()
    if int(high) >= min(len(array) // 64, 1 << 8 * array.itemsize - 1):
        low, high = array.min(), array.max()
    if (count := int(high) - int(low) + 1) > max(_FEW, 2 * len(array)):
        return _of_ordered(array)
    # A narrower dtype wraps, which leaves the differences as they are.
    codes: Vector = array.astype(partition.code_dtype(count))
    if low:
        codes -= np.asarray(low).astype(codes.dtype)
    labels = np.arange(count).astype(array.dtype)
    return labels + low, codes


def _of_ordered(array: Vector) -> Coded:
    is_numeric = array.dtype.kind in "iuf" and array.itemsize in (4, 8) and len(array) > _FEW
    if is_numeric:  # A sort in vectors is several times as fast as the hashing of `np.unique`.
        labels = np.sort(array)
        labels = labels[np.append(True, labels[1:] != labels[:-1])]
    else:
        labels = np.unique(array)
    if len(labels) > _FEW:  # A search would miss the cache at each step.
        return np.unique(array, return_inverse=True)
    if not is_numeric:
        return labels, np.searchsorted(labels, array)
    # A table by hashes finds most, in a tenth of a search's time.
    bits = len(labels).bit_length() + 5
    table = np.zeros(1 << bits, np.int32)
    table[_hashes(labels, bits)] = np.arange(len(labels))
    codes = table.take(_hashes(array, bits))
    collided = np.flatnonzero(labels.take(codes) != array)
    codes[collided] = np.searchsorted(labels, array[collided])
    return labels, codes


def _hashes(array: Vector, bits: int) -> Vector:
    found: Vector = array.view(f"u{array.itemsize}") * np.uint64(0x9E3779B97F4A7C15)
    found >>= np.uint64(64 - bits)
    return found.view(np.int64)


def _of_objects(subject: str, items: Sequence[Any]) -> Coded:
    try:
        places = dict.fromkeys(items, -1)
    except TypeError as error:
        raise TypeError(f"{subject} must be a vector of single labels, got {error}") from None
    distinct = [label for label in places if not _is_missing(subject, label)]
    places.update(zip(distinct, range(len(distinct)), strict=True))
    codes = np.fromiter(map(places.__getitem__, items), np.int64, len(items))
    return _in_order(subject, _as_vector(distinct), codes)


def _is_missing(subject: str, label: Any) -> bool:
    if type(label) in (str, int):
        return False
    if compat.is_torch_array(label):  # Equal ones have different hashes.
        raise TypeError(f"{subject} must be a vector of single labels, got tensors: stack them")
    if type(label) is tuple:
        return any(_is_missing(subject, part) for part in label)
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def _as_vector(labels: Iterable[Any]) -> Vector:
    """Return objects in a dtype of NumPy's own, if one holds them all unchanged."""
    objects = np.fromiter(labels, object)
    kinds = set(map(type, objects))
    if all(issubclass(kind, str | int | float | np.generic) for kind in kinds):
        plain = np.array(objects.tolist())
        if all(a == b for a, b in zip(objects, plain.tolist(), strict=True)) or (
            kinds <= {np.datetime64} or kinds <= {np.timedelta64}
        ):
            return plain
    return objects


def _in_order(subject: str, distinct: Vector, codes: Vector) -> Coded:
    """Sort distinct labels, and renumber the codes, of which -1 stands for a missing label."""
    try:
        order = np.argsort(distinct)
    except TypeError as error:
        raise TypeError(f"{subject} must have an order, got labels for which {error}") from None
    return distinct[order], _renumbered(order, codes)


def _renumbered(order: Vector, codes: Vector) -> Vector:
    places: Vector = np.full(len(order) + 1, len(order), partition.code_dtype(len(order)))
    places[order] = np.arange(len(order))
    return places.take(codes)


def _of_pandas(subject: str, column: Any) -> Coded:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind not in "fMmO":
        return _of_array(subject, np.asarray(column))
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _of_column(subject, getattr(column, "array", column).__arrow_array__())
    if hasattr(column.dtype, "categories"):
        categorical = getattr(column, "array", column)
        labels = np.asarray(categorical.categories)
        return labels, _renumbered(np.arange(len(labels)), categorical.codes)
    try:
        codes, distinct = column.factorize()
    except TypeError as error:
        raise TypeError(f"{subject} must be a vector of single labels, got {error}") from None
    # The few distinct ones may still hold a NaN, or be tuples that do.
    labels, places = _of_array(subject, np.asarray(distinct))
    return labels, np.append(places, places.dtype.type(len(labels))).take(codes)


def _of_column(subject: str, value: Any) -> Coded:
    nw, is_arrow = tables.narwhals(), tables.is_of("pyarrow", value)
    if is_arrow and hasattr(value, "buffers"):  # narwhals takes only a chunked array.
        value = process.imported("pyarrow").chunked_array([value])
    column = nw.from_native(value, pass_through=True, eager_only=True, allow_series=True)
    if not isinstance(column, nw.Series) or column.dtype.is_nested():
        got = tables.type_name(value)
        raise TypeError(f"{subject} must be a vector of single labels in memory, got {got}")
    dtype, has_gaps = column.dtype, column.null_count()
    if has_gaps == len(column):
        return np.empty(0), np.zeros(len(column), np.int32)
    if is_arrow and dtype == nw.Categorical:
        return _of_dictionary(subject, value.unify_dictionaries().combine_chunks())
    if _is_numpy_dtype(dtype):
        whole = column.drop_nulls() if has_gaps else column
        labels, codes = _of_array(subject, whole.to_numpy())
        return labels, _spread(codes, column.is_null().to_numpy(), labels) if has_gaps else codes
    if dtype not in (nw.String, nw.Enum, nw.Categorical):
        labels = _as_vector(column.drop_nulls().unique().sort().to_list())
        ranks = column.rank("dense").cast(nw.Int64).fill_null(len(labels) + 1)
        return labels, ranks.to_numpy() - 1
    column = column.cast(nw.String)
    if dtype == nw.Enum:
        distinct = [*dtype.categories]
        labels, places = _as_vector(distinct), np.arange(len(distinct))
    else:
        labels, places = _of_objects(subject, distinct := column.unique().drop_nulls().to_list())
    found = column.replace_strict(distinct, places.tolist(), return_dtype=nw.Int64)
    return labels, found.fill_null(len(labels)).to_numpy().astype(partition.code_dtype(len(labels)))


def _of_dictionary(subject: str, array: Any) -> Coded:
    """Read Arrow's categories, which may repeat or be missing."""
    entries = array.dictionary.to_pylist()
    distinct = dict.fromkeys(label for label in entries if not _is_missing(subject, label))
    places = {label: place for place, label in enumerate(distinct)}
    codes = np.array([places.get(label, len(places)) for label in (*entries, None)])
    indices = array.indices.cast("int64").fill_null(len(entries)).to_numpy()
    return _as_vector(distinct), codes.take(indices)


def _is_numpy_dtype(dtype: Any) -> bool:
    nw = tables.narwhals()
    if dtype == nw.Datetime:
        return dtype.time_zone is None
    is_number = dtype.is_float() or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128))
    return is_number or dtype in (nw.Boolean, nw.Date, nw.Duration)
