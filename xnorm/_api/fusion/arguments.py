"""Which arguments of a fused function are arrays, and of what library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xnorm._api.fusion.libraries import check_library
from xnorm._core import process
from xnorm._core.call import complaint
from xnorm._core.functions import Function
from xnorm._graph.tracing import StandIn
from xnorm._libraries import identify, tables

_PLAIN = frozenset([float, int, bool, str, tuple, list, dict, type(None)])
_LIBRARIES: dict[type, str] = {np.ndarray: "numpy"}
"""The types whose arrays need no check, as far as calls have met them."""


class Arguments:
    """A call's values, first the positional ones, with labelled ones and lists as arrays."""

    labels: Any = None
    """The `Labels` of a call whose first array has some."""
    is_traced = False
    """Whether another fused function is calling, with its stand-ins."""
    library = "numpy"
    like: Any = None

    def __init__(
        self,
        function: Function,
        parameters: Sequence[str],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        self._function, self._named = function, (parameters, len(args), keywords)
        self.values = values = [*args, *keywords.values()]
        self.places: list[int] = []
        places = self.places
        libraries, labelled = [], []
        for place, value in enumerate(values):
            if library := _LIBRARIES.get(kind := type(value)):
                places.append(place)
                libraries.append(library)
            elif kind is StandIn:
                self.is_traced = True
                return
            elif kind in _PLAIN or isinstance(value, np.generic):
                continue
            elif identify.has_labels(value):
                places.append(place)
                labelled.append(place)
            elif (library := self._library_of(place)) != identify.PLAIN:
                places.append(place)
                libraries.append("")
                if library in ("cupy", "torch"):
                    _LIBRARIES[kind] = library
        if labelled or (values and type(values[0]) is list):
            self._convert(labelled)
        elif len(set(libraries)) == 1 and libraries[0]:
            self.library, self.like = libraries[0], values[places[0]]
            return
        self._choose_library()

    def name(self, place: int) -> str:
        parameters, count, keywords = self._named
        if place >= count:
            return [*keywords][place - count]
        return parameters[place] if count <= len(parameters) else f"argument {place}"

    def _library_of(self, place: int) -> str:
        return identify.library_of(self._function, self.name(place), self.values[place])

    def _convert(self, labelled: list[int]) -> None:
        """Make arrays of labelled values, and of a first argument that is a list of data."""
        leaf = first = self.values[0]
        for _ in range(64):  # NumPy's most dimensions, which a list that holds itself would pass
            leaf = leaf[0] if isinstance(leaf, list | tuple) and leaf else leaf
        is_data = isinstance(leaf, float) or (isinstance(leaf, int) and not self.places)
        if type(first) is list and is_data:
            self.values[0] = identify.from_plain(self._function, "x", first)
            self.places.insert(0, 0)
        if labelled and labelled[0] == self.places[0]:
            labels = process.imported("xnorm._api.fusion.labelled").Labels
            self.labels = labels(self._function, self.values, {p: self.name(p) for p in labelled})
            return
        for place in labelled:
            value = self.values[place] = identify.unwrapped(self.values[place])
            if self._library_of(place) == identify.PLAIN:
                self.values[place] = identify.from_plain(self._function, self.name(place), value)

    def _choose_library(self) -> None:
        libraries = {place: self._library_of(place) for place in self.places}
        for place, library in libraries.items():
            if self.like is None or library == "dask" or (library, self.library) == _JAX_LATER:
                self.library, self.like = library, self.values[place]
        for place, library in libraries.items():
            name, value = self.name(place), self.values[place]
            if self.library == "cupy" and library == "numpy" and value.ndim:
                need = "be an array of cupy"
                raise TypeError(complaint(self._function, name, need, tables.type_name(value)))
            check_library(self._function, name, value, self.library)


_JAX_LATER = ("jax.numpy", "numpy")
