"""`xnorm.Groups`. The rest of this package is imported when it is first needed."""

import numbers
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xnorm import _plugins
from xnorm._core import process

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from xnorm._api.groups.partition import Partition

_MODULES = sys.modules


class Groups:
    """The groups of an axis's elements, sorted once, to pass as `by=` to any number of calls.

    Parameters
    ----------
    labels : vector
        One for each element: integers, strings, dates or categories, in a list, an array or a
        column. An element whose label is missing is in no group. Later changes have no effect.
    axis : int or str, optional
        The axis of x that they lie along. A call that reduces several axes needs it.

    Examples
    --------
    >>> groups = xnorm.Groups(["b", "a", "b", "a"])
    >>> groups.labels
    array(['a', 'b'], dtype='<U1')
    >>> xnorm.moments([1, 10, 3, 30], by=groups)
    (array([20.,  2.]), array([100.,   1.]))
    """

    __slots__ = ("_axis", "_labels", "_partition", "_source")

    _axis: int | str | None
    _labels: "NDArray[Any]"
    _partition: "Partition"
    _source: Any
    """A copy of the vector that they were made from, if its index or dimension is to match x's."""

    def __init__(self, labels: Any, axis: int | str | None = None) -> None:
        uncompiled(self._read, "of_labels", labels, axis)

    @classmethod
    def from_offsets(cls, offsets: Any, axis: int | str | None = None) -> "Groups":
        """Return groups that lie one after another, with the labels 0, 1, 2 and so on.

        Group i has the elements from `offsets[i]` up to `offsets[i + 1]`, and may be empty. The
        offsets rise from 0 to the length of the axis.

        Examples
        --------
        >>> xnorm.l2_norm([3, 4, 2], by=xnorm.Groups.from_offsets([0, 2, 2, 3]))
        array([5., 0., 2.])
        """
        groups = cls.__new__(cls)
        uncompiled(groups._read, "of_offsets", offsets, axis)
        return groups

    @property
    def labels(self) -> "NDArray[Any]":
        """The distinct labels in order, which is that of a statistic's values. It is read-only."""
        view = self._labels.view()
        view.flags.writeable = False
        return view

    @property
    def axis(self) -> int | str | None:
        """The axis of x that the groups lie along, if one was given."""
        return self._axis

    def _read(self, reader: str, value: Any, axis: Any) -> None:
        is_number = isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
        if not (is_number or axis is None or isinstance(axis, str)):
            raise TypeError(f"Groups: axis must be an int, a name or None, got {axis!r}")
        read = getattr(process.imported("xnorm._api.groups.reading"), reader)
        self._labels, self._partition = read("Groups: " + reader.removeprefix("of_"), value)
        self._axis = int(axis) if is_number else axis
        source = value.get("source") if reader == "of_state" else value
        is_labelled = reader != "of_offsets" and any(
            hasattr(type(source), name) for name in ("iloc", "isel")
        )
        self._source = source.copy() if is_labelled else None

    def __getstate__(self) -> dict[str, Any]:
        state = {"labels": self._labels, "codes": self._partition.codes(), "axis": self._axis}
        return state if self._source is None else state | {"source": self._source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._read("of_state", state, state.get("axis"))

    def __repr__(self) -> str:
        along = "" if self._axis is None else f" along axis {self._axis!r}"
        return f"<xnorm.Groups: {self._partition.length} elements in {len(self._labels)}{along}>"


def assembled(labels: "NDArray[Any]", partition: "Partition", axis: int | str | None) -> Groups:
    """Return the groups with these parts. There is a label for each of `partition.count`."""
    groups = Groups.__new__(Groups)
    groups._labels, groups._partition, groups._axis = labels, partition, axis
    groups._source = None
    return groups


def uncompiled(call: Callable[..., Any], *arguments: Any) -> Any:
    """Make a call that torch.compile is not to follow."""
    if (compiler := _MODULES.get("torch.compiler")) and compiler.is_dynamo_compiling():
        return _plugins.tensor_tracing.eagerly(call, *arguments)
    return call(*arguments)
