"""Statistics that merge."""

from typing import Generic, NamedTuple, TypeVar

from xnorm import _plugins

T = TypeVar("T")


class Summary(NamedTuple, Generic[T]):
    """Each slice's count, mean and variance. `var` divides by `count`. An empty slice has zeros."""

    count: T  # type: ignore[assignment]  # In place of a tuple's method.
    mean: T
    var: T

    def merge(self, other: "Summary[T]") -> "Summary[T]":
        """Return the summary of the elements of both.

        >>> first, second = xnorm.summarize([[1, 2]]), xnorm.summarize([[3, 4, 5]])
        >>> first.merge(second)
        Summary(count=array([5.]), mean=array([3.]), var=array([2.]))
        """
        merged: Summary[T] = _plugins.summaries.merged(self, other)
        return merged
