"""Statistics that merge."""

from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from xnorm import _plugins

T = TypeVar("T")


class Summary(NamedTuple, Generic[T]):
    """Each slice's count, mean and variance, as `summarize` gives them.

    Attributes
    ----------
    count, mean, var : array
        `var` divides by `count`. An empty slice has zeros.
    """

    count: T  # type: ignore[assignment]  # In place of a tuple's method.
    mean: T
    var: T

    @property
    def labels(self) -> Any:
        """The labels of its groups, or None if it was made without `by`."""
        return None

    @property
    def group_axis(self) -> Hashable:
        """The axis of the fields along which the groups lie, or for xarray its name."""
        return None

    def merge(self, other: "Summary[T]") -> "Summary[T]":
        """Return the summary of the elements of both. Groups are merged by their labels.

        Examples
        --------
        >>> first, second = xnorm.summarize([[1, 2]]), xnorm.summarize([[3, 4, 5]])
        >>> first.merge(second)
        Summary(count=array([5.]), mean=array([3.]), var=array([2.]))
        """
        merged: Summary[T] = _plugins.summaries.merged(self, other)
        return merged

    def with_groups(self, labels: Any, group_axis: Hashable = 0) -> "Summary[T]":
        """Return these fields as a summary by groups, such as one that was stored as arrays.

        Examples
        --------
        >>> xnorm.Summary([2, 2], [0, 50], [1, 25]).with_groups(["cat", "dog"]).labels.tolist()
        ['cat', 'dog']
        """
        grouped: Summary[T] = _plugins.summaries.with_groups(self, labels, group_axis)
        return grouped


class GroupedSummary(Summary[T]):
    """A summary by groups. Each has a subclass of its own, which holds the labels.

    Dask, JAX and PyTorch rebuild a named tuple from its type and its fields, and so keep them.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary(*self).with_groups, (self.labels, self.group_axis)

    def __repr__(self) -> str:
        return f"{Summary(*self)!r}.with_groups({self.labels!r}, {self.group_axis!r})"


def grouped(fields: Summary[T], labels: Any, group_axis: Hashable) -> Summary[T]:
    """Return a summary by groups, whose labels are known to be distinct and to fit."""
    labels = labels.view()
    labels.flags.writeable = False
    attributes = {"__slots__": (), "labels": labels, "group_axis": group_axis}
    found: Summary[T] = type("Summary", (GroupedSummary,), attributes)(*fields)
    return found
