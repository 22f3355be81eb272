"""The fields of a summary by groups, in the order of other labels."""

import datetime
import sys
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xnorm._api.groups import Groups, reading
from xnorm._api.groups.partition import Vector
from xnorm._api.labels import datasets
from xnorm._api.labels.containers import Container, Xarray, container
from xnorm._core.call import Array, complaint
from xnorm._core.functions import SUMMARIZE, Function
from xnorm._core.summary import Summary, grouped
from xnorm._libraries import identify, tables


class Field(NamedTuple):
    """One of a summary's three, as an array that has a group for each label along its axis."""

    array: Array
    axis: int
    labels: Vector
    own: Container | None
    index_dtype: Any

    def taken(self, positions: Vector) -> Array:
        """Return the groups at these positions. One past the last is an empty group."""
        array, axis, count = self.array, self.axis, len(self.labels)
        if np.array_equal(positions, np.arange(count)):
            return array
        xp = compat.array_namespace(array)
        device = {} if compat.is_lazy_array(array) else {"device": compat.device(array)}
        if (positions == count).any():
            shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
            array = xp.concat([array, xp.zeros(shape, dtype=array.dtype, **device)], axis=axis)
        if compat.is_dask_array(array):
            return array[(*[slice(None)] * axis, positions)]
        return xp.take(array, xp.asarray(positions, **device), axis=axis)


def field(
    function: Function, name: str, value: Any, labels: Vector | None, along: Hashable
) -> Field | None:
    """Return a field with its labels, which are its own if it has an index, or None without any."""
    own = container(function, name, value) if identify.has_labels(value) else None
    if own is None and identify.library_of(function, name, value) == identify.PLAIN:
        value = identify.from_plain(function, name, value)
    shape = tuple((own or value).shape)
    places: Any = own.dims if isinstance(own, Xarray) else range(len(shape))
    axis = places.index(along) if along in places else None
    index = next(iter(own.indexes(axis).values()), None) if own and axis is not None else None
    if (kind := getattr(index, "dtype", None)) is not None:  # The names of columns are only text.
        labels = _distinct(function, name, index)
    if labels is None:
        return None
    if axis is None or shape[axis] != len(labels):
        need = f"have {len(labels)} groups along its axis {along!r}"
        raise ValueError(complaint(function, name, need, f"axes {tuple(places)} of sizes {shape}"))
    return Field(own.array() if own else value, axis, labels, own, kind)


def looked_up(
    function: Function,
    given: dict[str, Any],
    using: Summary[Any] | None,
    groups: Groups,
    place: int,
    like: Container | None = None,
) -> dict[str, Any]:
    """Return the fields among the `given` arguments with a value for each of these groups.

    `using` is their summary, if it knows its groups. x's statistics have the groups along the axis
    `place`. If x has labels, `like` is x with the groups in that place.
    """
    found, title, index = {}, None, groups.labels
    if like and isinstance(groups.axis, int):
        title, index = like.names[groups.axis], [*like.indexes(groups.axis).values(), index][0]
    for name in Summary._fields if "count" in given else ():
        value, is_named = given[name], tables.is_of("xarray", given[name])
        if using is not None:
            one = field(function, name, value, using.labels, using.group_axis)
        else:
            # An index is of groups only where a summary without groups would have none.
            is_whole = like and getattr(value, "ndim", 0) > 0 and value.ndim == len(like.shape)
            along = title if is_named else place if is_whole else None
            one = field(function, name, value, None, along)
        if one is None:
            need = "be a summary by groups, since by is given (see Summary.with_groups)"
            raise ValueError(complaint(function, "using", need, "one without groups"))
        if one.axis != place and not (is_named and isinstance(like, Xarray)):
            need = f"have its groups along axis {place}, as a summary over these axes does"
            raise ValueError(complaint(function, "using", need, f"them along axis {one.axis}"))
        positions = _positions(one.labels, groups.labels)
        is_used = groups._partition.sizes[: len(positions)] > 0
        if len(absent := groups.labels[is_used & (positions == len(one.labels))]):
            need = "have a group for each label in by"
            raise ValueError(complaint(function, "using", need, f"none for {_some(absent)}"))
        found[name] = one.taken(positions)
        if like and one.own:
            found[name] = one.own.by_groups(one.axis, index, title).like(found[name])
    return found


def on_same_groups(a: Summary[Any], b: Summary[Any]) -> tuple[list[Any], Vector, Hashable]:
    """Return the six fields of two summaries for the labels of both, those, and their axis."""
    along = (b if a.labels is None else a).group_axis
    if b.labels is not None and b.group_axis != along:
        got = f"{along!r} and {b.group_axis!r}"
        raise ValueError(f"Summary.merge: the groups must lie along the same axis, got {got}")
    parts = [(one.labels, value) for one in (a, b) for value in one]
    fields = [field(SUMMARIZE, "a merged summary", v, labels, along) for labels, v in parts]
    known = [one for one in fields if one is not None]
    if len(known) < len(fields):
        raise ValueError("Summary.merge: both summaries or neither must have groups, got one")
    labels = known[0].labels
    for one in known[1:]:
        labels = _united(labels, one.labels)
    index, kinds = labels, {one.index_dtype for one in known}
    if len(kinds) == 1 and tables.is_of("pandas", kind := kinds.pop()):
        index, order = sys.modules["pandas"].Index(labels, kind).sort_values(return_indexer=True)
        labels = labels[order]
    found = []
    for one in known:
        array, own = one.taken(_positions(one.labels, labels)), one.own
        found += [own.by_groups(one.axis, index, own.names[one.axis]).like(array) if own else array]
    return found, labels, along


def with_groups(fields: Summary[Any], labels: Any, along: Hashable) -> Summary[Any]:
    """Check what `Summary.with_groups` was given, and return its result."""
    labels = _distinct(SUMMARIZE, "the summary's labels", labels)
    for name, value in zip(Summary._fields, fields, strict=True):
        for part in value.values() if datasets.is_dataset(value) else [value]:
            one = field(SUMMARIZE, f"the summary's {name}", part, labels, along)
            if one and not np.array_equal(_positions(one.labels, labels), np.arange(len(labels))):
                need = "be those of its fields' index"
                raise ValueError(complaint(SUMMARIZE, "the summary's labels", need, _some(labels)))
    return grouped(fields, labels, along)


def _distinct(function: Function, name: str, value: Any) -> Vector:
    """Return labels as a `Groups` would hold them, but in the order given."""
    labels, groups = reading.of_labels(f"{function.name}: {name}", value)
    if len(labels) != groups.length:
        got = f"{len(labels)} labels for {groups.length} groups"
        raise ValueError(complaint(function, name, "name each group once", got))
    return labels[groups.codes()]


def _positions(have: Vector, wanted: Vector) -> Vector:
    """Return where each wanted label is among the others, or else one past the last of those."""
    if have is wanted or not len(have):
        return np.arange(len(wanted)) if len(have) else np.zeros(len(wanted), int)
    have, wanted = _with_numpy_dates(have), _with_numpy_dates(wanted)
    if have.dtype.kind == wanted.dtype.kind != "O":
        order = np.argsort(have, kind="stable")
        found = order[np.searchsorted(have[order], wanted).clip(max=len(have) - 1)]
        return np.where(have[found] == wanted, found, len(have))
    places = {label: place for place, label in enumerate(_items(have))}
    return np.array([places.get(label, len(have)) for label in _items(wanted)], int)


def _united(a: Vector, b: Vector) -> Vector:
    """Return the labels of both: sorted, unless they have their own order, as categories do."""
    if not len(new := b[_positions(a, b) == len(a)]):
        return a
    if not len(a):
        return b
    a, b, new = map(_with_numpy_dates, (a, b, new))
    is_alike = a.dtype.kind == new.dtype.kind
    both = np.concatenate([a, new]) if is_alike else np.fromiter([*_items(a), *_items(new)], object)
    if not is_alike or all(_is_sorted(labels) for labels in (a, b)):
        return reading.of_labels("Summary.merge: the labels", both)[0]
    return both


def _is_sorted(labels: Vector) -> bool:
    try:
        return bool((labels[:-1] < labels[1:]).all())
    except TypeError:
        return False


def _with_numpy_dates(labels: Vector) -> Vector:
    """Return Python's dates as NumPy's, so that a day is one label however it is written."""
    are_days = (isinstance(v, datetime.date) and not getattr(v, "tzinfo", None) for v in labels)
    if len(labels) and all(are_days):
        return np.array([np.datetime64(v.isoformat()) for v in labels])
    return labels


def _items(labels: Vector) -> Iterable[Any]:
    # `tolist` would make an integer of a time in nanoseconds.
    return [_Time(str(v)) for v in labels] if labels.dtype.kind in "Mm" else labels.tolist()


class _Time(NamedTuple):
    text: str


def _some(labels: Vector) -> str:
    first = map(str, labels[:3]) if labels.dtype.kind in "Mm" else map(repr, labels[:3].tolist())
    return ", ".join(first) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
