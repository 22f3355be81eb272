"""Where a labelled argument lies against x, and the order in which x wants its values."""

import sys
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import array_api_compat as compat
import numpy as np

from xnorm._api.labels.containers import Container, Index, Narwhals, Xarray
from xnorm._core.call import Array, complaint


class Match:
    """An argument's axes and labels, matched to x's."""

    def __init__(
        self,
        own: Container,
        x: Container,
        usual: Sequence[int],
        reduced: Collection[int] = (),
        coarse: int | None = None,
    ) -> None:
        """Match an argument that lies along the `usual` axes of x, unless it names others.

        It has one value along the `reduced` axes. Along the `coarse` one it may have a value for
        each group or pair of x's, and then goes by position, under any name.
        """
        self.own, self._x = own, x
        self.axes = self._axes(usual, coarse)
        """The axis of x along which each axis of the argument lies."""
        self._order = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        self._taken: dict[int, Array] = {}
        for i, (axis, size) in enumerate(zip(self.axes, own.shape, strict=True)):
            if axis in reduced and size != 1:
                self.refuse("have one value for each slice", f"{size} along {self._dim(i)}")
            by_position = axis in reduced or (axis == coarse and size != x.shape[axis])
            if not by_position and (positions := self._positions(i, axis)) is not None:
                self._taken[i] = positions

    @property
    def takes_copy(self) -> bool:
        return bool(self._taken)

    @property
    def moves_values(self) -> bool:
        return self.takes_copy or self._order != sorted(self._order)

    def positions(self, i: int) -> Array | None:
        """Return where x's labels are along the argument's axis, or None if all are in place."""
        return self._taken.get(i)

    def require_same_labels(self) -> None:
        for i, positions in self._taken.items():
            if not np.array_equal(np.sort(positions), np.arange(self.own.shape[i])):
                need = f"have the same labels as {self._x.name} along {self._dim(i)}, each once"
                self.refuse(need, f"{self.own.shape[i]} labels for {len(positions)}")

    def aligned(self, array: Array, axes: Sequence[int]) -> Array:
        """Return the values in x's order, with these axes of x. Any other has a size of 1."""
        for i, positions in self._taken.items():
            array = array[(slice(None),) * i + (positions,)]
        array = _transposed(array, self._order)
        if sorted(self.axes) == list(axes):
            return array
        every = sorted({*axes, *self.axes})
        picks = (None if a not in self.axes else slice(None) if a in axes else 0 for a in every)
        return array[(*picks, ...)]

    def restored(self, array: Array) -> Array:
        """Undo `aligned`, as a gradient needs: a value that x took twice gets the sum."""
        sizes = [
            len(self._taken[i]) if i in self._taken else self.own.shape[i] for i in self._order
        ]
        array = _transposed(array.reshape(sizes), np.argsort(self._order).tolist())
        for i, positions in self._taken.items():
            array = _scattered(array, i, positions, self.own.shape[i])
        return array

    def refuse(self, need: str, got: object) -> NoReturn:
        raise ValueError(complaint(self.own.function, self.own.name, need, got))

    def _dim(self, i: int) -> str:
        return repr(self._x.dims[self.axes[i]])

    def _axes(self, usual: Sequence[int], coarse: int | None) -> tuple[int, ...]:
        own, x, rank = self.own, self._x, len(self.own.shape)
        of_xarray = isinstance(own, Xarray) + isinstance(x, Xarray)
        unknown = coarse if of_xarray == 2 else None
        named = [x.names.index(name) if name in x.names else unknown for name in own.names]
        if not rank or (of_xarray and len(set(named) - {None}) == rank):
            return tuple(axis for axis in named if axis is not None)
        if of_xarray == 2 or rank not in (len(x.shape), len(usual), min(1, len(usual))):
            self.refuse(f"have dimensions among {x.name}'s {x.dims}", own.dims)
        # pandas' axes need have no names.
        if rank == len(x.shape):
            return tuple(range(rank))
        if rank == len(usual):
            return tuple(usual)
        is_column = isinstance(own, Narwhals) and not of_xarray
        return (0 if is_column else self._axis_with_its_labels(usual),)

    def _labels(self, i: int, axis: int) -> list[tuple[Index, Index]]:
        """Return the argument's labels and x's, for each index by which they are matched."""
        own, wanted = self.own.indexes(i), self._x.indexes(axis)
        pairs = [(own[name], wanted[name]) for name in own if name in wanted]
        # As in xarray's own arithmetic, its indexes of different names have nothing in common.
        if not pairs and not (isinstance(self.own, Xarray) and isinstance(self._x, Xarray)):
            pairs = list(zip(own.values(), wanted.values(), strict=False))[:1]
        return [_comparable(*pair) for pair in pairs]

    def _axis_with_its_labels(self, axes: Sequence[int]) -> int:
        fits = {}
        for axis in axes:
            for given, wanted in self._labels(0, axis)[:1]:
                if given.nlevels == wanted.nlevels and wanted.isin(given).all():
                    fits[axis] = len(given) == len(wanted), given.names == wanted.names
        best = [axis for axis, fit in fits.items() if fit == max(fits.values())]
        if len(best) != 1:
            dims = " and ".join(repr(self._x.dims[axis]) for axis in best or axes)
            need = f"have the labels of one of {self._x.name}'s axes"
            if best:
                self.refuse(f"{need} (a plain array goes by position)", f"those of {dims} alike")
            self.refuse(need, f"labels missing from each of {dims}")
        return best[0]

    def _positions(self, i: int, axis: int) -> Array | None:
        """Return where each of x's labels is among the argument's, or None if all are in place."""
        found: list[Any] = [self._positions_in(i, *pair) for pair in self._labels(i, axis)]
        if not found:
            # A table without an index has its statistics in one row, which stands for every row.
            is_row = isinstance(self.own, Narwhals) and self.own.shape[:-1] == (1,)
            if self.own.shape[i] != (size := self._x.shape[axis]) and not (is_row and i == 0):
                need = f"have {self._x.name}'s size {size} along {self._dim(i)}"
                self.refuse(need, self.own.shape[i])
            return None
        if not all(np.array_equal(found[0], other) for other in found[1:]):
            need = f"be in one order against {self._x.name} along {self._dim(i)}"
            self.refuse(need, "indexes that disagree")
        return found[0]

    def _positions_in(self, i: int, own: Index, wanted: Index) -> Array | None:
        x = self._x.name
        need = f"have each of {x}'s labels along {self._dim(i)}"
        if isinstance(own, list):
            places = {label: place for place, label in enumerate(own)}
            if absent := [label for label in wanted if label not in places]:
                self.refuse(need, _some(absent, "missing"))
            return None if own == wanted else np.array([places[label] for label in wanted], int)
        if own.equals(wanted):
            return None
        if own.nlevels != wanted.nlevels:
            self.refuse(f"{need}, in {wanted.nlevels} levels", f"labels in {own.nlevels}")
        if not own.is_unique:
            self.refuse(
                f"{need} once, or all in {x}'s order", _some(own[own.duplicated()], "again")
            )
        positions = own.get_indexer_for(wanted)
        if (missing := positions < 0).any():
            self.refuse(need, _some(wanted[missing], "missing"))
        return positions


def _comparable(own: Index, wanted: Index) -> tuple[Index, Index]:
    """Return both sets of labels as lists, which need no pandas, or else as indexes.

    Levels that have names are matched by them, and an argument may lack some of x's.
    """
    if isinstance(own, list) and isinstance(wanted, list):
        return own, wanted
    own, wanted = (sys.modules["pandas"].Index(v) if type(v) is list else v for v in (own, wanted))
    names = list(own.names)
    named = None not in names and all(list(wanted.names).count(name) == 1 for name in names)
    if named and names != wanted.names and len(set(names)) == len(names):
        wanted = wanted.droplevel([i for i, name in enumerate(wanted.names) if name not in names])
        own = own.reorder_levels(wanted.names) if len(names) > 1 else own
    return own, wanted


def _some(labels: Index, state: str) -> str:
    labels = labels if isinstance(labels, list) else labels.unique().tolist()
    more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    return f"{', '.join(map(repr, labels[:3]))}{more} {state}"


def _transposed(array: Array, order: Sequence[int]) -> Array:
    if order == sorted(order):
        return array
    return compat.array_namespace(array).permute_dims(array, tuple(order))


def _scattered(array: Array, axis: int, positions: Array, size: int) -> Array:
    if compat.is_dask_array(array):
        whole = array.rechunk({axis: -1})
        chunks = (*whole.chunks[:axis], (size,), *whole.chunks[axis + 1 :])
        return whole.map_blocks(_scattered, axis, positions, size, chunks=chunks, meta=array._meta)
    array = array if compat.is_cupy_array(array) else np.asarray(array)
    total = np.zeros_like(array, shape=(*array.shape[:axis], size, *array.shape[axis + 1 :]))
    np.add.at(total.swapaxes(0, axis), positions, array.swapaxes(0, axis))
    return total
