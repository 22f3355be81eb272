"""What a kernel computes, whatever the shapes and the backend: some rounds, and then a last pass.

A *round* reduces each slice, and settles some *fields*, which have one value for each slice. The
last pass computes each element's outputs. Values are looked up by name in a mapping, `at`, which
the backend fills for the element or the slice at hand:

- An element's has the scalars, the arrays that no slice spans, and the earlier rounds' fields.
- A slice's has the scalars, the arrays with a value for each slice, those fields, and `length`.

`_core/roles.py` describes the arrays. `NormRecipe` and `GraphRecipe` are the two kinds of recipe.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass
from typing import Self, TypeAlias

from xnorm._math.formats import Format
from xnorm._math.measuring import Term
from xnorm._math.reductions import Reduction, Together, Values
from xnorm._math.rotation import Rotation
from xnorm._math.values import Math, Value

At: TypeAlias = MutableMapping[str, Value]
Named: TypeAlias = dict[str, Value]


def gradient_name(name: str) -> str:
    return f"d{name}"


@dataclass(frozen=True, eq=False)
class Round:
    """One reading of each slice. With no totals, it reads nothing, and only settles."""

    name: str
    """What kernels and tools call it."""
    settle: Callable[[Math, At, Values], Named]
    """From a whole slice's summary, gives the fields and any outputs with a value for each slice.

    A backend may hold a slice's values in float64, and rounds the fields to the arithmetic dtype.
    """
    fields: tuple[str, ...]
    """A later round may settle one of them again."""
    reduction: Reduction = Together(())  # noqa: RUF009  (it is frozen)
    element: Callable[[Math, At], Values] = lambda m, at: ()
    """Gives what `reduction.terms` takes."""
    reads: tuple[str, ...] = ()
    """The arrays and fields that `element` reads."""
    keeps: tuple[str, ...] = ()
    """Costly values that `element` leaves in `at`, and that later passes need, the dearest first.

    A backend may put any of them into a later `at` of the same element. The rest are found again.
    """
    restored: Callable[[Math, At], tuple[Value, Named]] | None = None
    """Gives a condition, and the fields of a slice for which that spares the round."""
    holds: tuple[str, ...] = ()
    """Values that `element` leaves in `at`, which a backend may hold in place of their inputs."""


@dataclass(frozen=True)
class Recipe(ABC):
    arithmetic: str
    """float32 or float64."""
    arrays: frozenset[str]
    """The names of all inputs and outputs. Any output may be absent, `out` too.

    `index` has no memory. It is an element's place in x in C order, plus `first_index` if there is
    one, and a backend finds it by its strides, as it finds an address.
    """
    scalars: tuple[str, ...]
    """The names of the numbers, in the order in which a call passes them."""
    summed: tuple[str, ...] = ()
    """The outputs that are sums of their terms, along loops other than a slice's."""
    accumulated: tuple[str, ...] = ()
    """Those of `summed` whose sum is added to what they hold, before the one rounding."""
    format: Format | None = None
    """How the terms of `out` become `out` and `scale_out`, if there are dynamic scales."""
    rotation: Rotation | None = None

    @property
    @abstractmethod
    def name(self) -> str:
        """A word for the kind of kernel."""

    @property
    @abstractmethod
    def backward(self) -> bool:
        """Whether it finds gradients, and so reads more than one array of x's size."""

    @property
    @abstractmethod
    def rounds(self) -> tuple[Round, ...]: ...

    @property
    @abstractmethod
    def stored(self) -> tuple[str, ...]:
        """The outputs of the last pass that have a value for each element."""

    @abstractmethod
    def last_pass(self, m: Math, at: At) -> dict[str, Term]:
        """Return an element's term for each of `stored` and `summed`, before it is rounded.

        Store none before all are known: `out` may be the memory of an input.
        """

    @property
    @abstractmethod
    def integers(self) -> tuple[str, ...]:
        """The arrays that are read as integers of 64 bits, and not as floats."""

    @property
    @abstractmethod
    def is_long(self) -> bool:
        """Whether a kernel should hold one copy of a formula, and not one for each element."""

    @property
    @abstractmethod
    def is_light(self) -> bool:
        """Whether an element's arithmetic takes no longer than its loads and stores."""

    @property
    @abstractmethod
    def measured_arrays(self) -> tuple[str, ...]:
        """The arrays whose layouts alone may decide the order of a round that reads no other."""

    @property
    def by_rows(self) -> bool:
        """Whether an element's place along x's last axis matters, so that this is a loop alone."""
        return bool(self.format or self.rotation)

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for one in self.rounds for name in one.fields))

    @property
    def source(self) -> str:
        """The array whose order in memory the loops follow. `total` is stored, and read back."""
        return "total" if "total" in self.arrays else "x"

    @property
    def added_arrays(self) -> tuple[str, ...]:
        """What `added` reads."""
        return ("x",)

    def added(self, m: Math, at: At) -> Value:
        """Return `total`, for values loaded in float64 if x, residual or total is float64."""
        return at["x"]

    def by_slices(self, constant: Collection[str], own: Collection[str]) -> tuple[Self, set[str]]:
        """Return a recipe that moves some work from the elements to the slices, and its arrays.

        No slice spans a `constant` array. Each slice has an element of the `own` sums to itself.
        """
        return self, set()


class Placed(dict[str, Value]):
    """An element's values as the operations see them, who may ask which arrays there are."""

    def __init__(self, at: At, arrays: frozenset[str]) -> None:
        self._at, self._arrays = at, arrays

    def __missing__(self, name: str) -> Value:
        if name == "index" and "first_index" in self._arrays:
            return self._at["index"] + self._at["first_index"]
        return self._at[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays
