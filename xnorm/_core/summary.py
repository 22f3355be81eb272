"""Statistics that merge."""

from typing import Any, Generic, NamedTuple, TypeVar

from xnorm._core import lazy, process

T = TypeVar("T")


class Summary(NamedTuple, Generic[T]):
    """Each slice's count, mean and variance. `var` divides by `count`. An empty slice has zeros."""

    count: T  # type: ignore[assignment]  # In place of a tuple's method.
    mean: T
    var: T

    def merge(self, other: "Summary[T]") -> "Summary[T]":
        """The summary of the elements of both.

        >>> first, second = xnorm.summarize([[1, 2]]), xnorm.summarize([[3, 4, 5]])
        >>> first.merge(second)
        Summary(count=array([5.]), mean=array([3.]), var=array([2.]))
        """
        fields: tuple[Any, ...] = (*self, *other) if isinstance(other, Summary) else ()
        # torch.compile can follow only this way.
        if fields and all(hasattr(type(field), "untyped_storage") for field in fields):
            return lazy.tensor_summaries.merged(fields)
        merged: Summary[T] = process.imported("xnorm._api.summary").merged(self, other)
        return merged
