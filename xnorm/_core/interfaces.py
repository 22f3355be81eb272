"""What a plan asks of an array library, and of a backend. Neither knows the other."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from xnorm._core.call import Array, Scalars, Shape
from xnorm._core.functions import Function
from xnorm._core.geometry import Problem

Arrays: TypeAlias = tuple[Array, ...]
"""A call's arrays by slot, with None for an absent one."""

Device: TypeAlias = int | None
"""A GPU's number, or None for the host."""

Stream: TypeAlias = int | None
"""A CUDA stream's handle. None is CuPy's current stream, and means nothing on the host."""


class Layout(NamedTuple):
    """An array, apart from its contents and address."""

    shape: Shape
    strides: Shape
    """In bytes."""
    dtype: np.dtype[Any]
    device: Device
    alignment: int
    writable: bool = True


class Program(NamedTuple):
    """The launches that solve one problem."""

    run: Callable[[Sequence[int], Scalars, Stream], None]
    """Takes the address of each array's first element, by slot."""
    scratch_bytes: int = 0
    """If there are any, the library allocates them, and theirs is the last address."""


class Backend(Protocol):
    """A module of kernels for one kind of device."""

    def prepare(self, problem: Problem, /) -> Callable[[int], Program]:
        """Gives the program of `problem.resized(size)`, which must be quick for a new size."""


class Library(Hashable, Protocol):
    """A module that knows one library's arrays.

    One with a setting of its own for host threads also has `num_threads()`.
    """

    def describe(self, arrays: Arrays, /) -> Hashable:
        """The arrays' layouts, in whatever form is quickest to make and to look up."""

    def layouts_of(self, description: Any, /) -> list[Layout | None] | None:
        """Each slot's layout. No list at all if the kernels cannot take an array as it is."""

    def backend(self, device: Device, /) -> Backend: ...

    def allocator(self, layout: Layout, /) -> Callable[[], Array]: ...

    def addresser(
        self, function: Function, slots: Mapping[str, int], layouts: Mapping[str, Layout], /
    ) -> Callable[[Arrays], Sequence[int]]:
        """Gives every slot's address. The layouts are those of the caller's arrays."""

    def streamer(self, device: Device, /) -> Callable[[], Stream] | None:
        """Gives the stream to launch on, if that may be another than None."""

    def copy(self, array: Array, /) -> Array: ...

    def fill(self, array: Array, value: float, /) -> None: ...
