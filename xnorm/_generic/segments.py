"""Groups, on whole arrays. A value runs along the groups' axis or the elements', never both."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import array_api_compat as compat
import numpy as np

from xnorm._core.call import Array, Shape
from xnorm._generic.math import ArrayMath
from xnorm._math.reductions import START, Combining, combined
from xnorm._math.values import Value


class _Pairs(NamedTuple):
    """One level of a tree: the places of each pair's values in the level below."""

    first: Array
    second: Array
    has_second: Array


@dataclass(frozen=True, eq=False)
class Segments:
    """The array API cannot scatter, so each group's terms are gathered and combined in pairs.

    No shape depends on the groups' sizes, and so nothing is read back from a device.
    """

    m: ArrayMath
    group_axis: int
    element_axis: int
    elements: int
    offsets: Array
    order: Array | None

    @functools.cached_property
    def sizes(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @functools.cached_property
    def codes(self) -> Array:
        """Each element's group."""
        return self._by_element(self._owners(self.offsets, self.elements))

    def spread(self, v: Value) -> Value:
        """Return each element's value, given each group's. Any other value stays as it is."""
        if getattr(v, "ndim", 0) == 0 or v.shape[self.group_axis] == 1:
            return v
        return self._taken(self._swapped(v), self.codes)

    def count(self, shape: Shape, axes: Shape) -> Value:
        """Return how many elements `total` combines for each group."""
        others = self.m.count(shape, tuple(axis for axis in axes if axis != self.element_axis))
        return self.m.value(self._along(self.sizes, self.group_axis, len(shape))) * others

    def total(self, how: Combining, v: Value, axes: Shape) -> Value:
        """Return each group's sum or maximum over these axes, of which one is the elements'."""
        v = self.m.total(how, v, tuple(axis for axis in axes if axis != self.element_axis))
        return self._swapped(self._totals(how, v))

    def _totals(self, how: Combining, v: Value) -> Value:
        m, axis, (levels, roots) = self.m, self.element_axis, self._tree
        shape = (*v.shape[:axis], 1, *v.shape[axis + 1 :])
        found = [m.spread(m.value(START[how]), shape)]
        for first, second, has_second in levels:
            other = m.where(self._along(has_second, axis, v.ndim), self._taken(v, second), found[0])
            found.append(v := combined(m, how, self._taken(v, first), (other,)))
        return self._taken(m.xp.concat(found, axis=axis), roots)

    @functools.cached_property
    def _tree(self) -> tuple[list[_Pairs], Array]:
        """The levels, and the place of each group's total among all theirs. 0 is for none."""
        xp, starts, sizes = self.m.xp, self.offsets[:-1], self.sizes
        levels, roots, start, below = list[_Pairs](), xp.zeros_like(sizes), 1, self.elements
        for length in self._lengths():
            halves = (sizes + 1) // 2
            above = xp.concat([xp.zeros_like(sizes[:1]), xp.cumulative_sum(halves)])
            owners = self._owners(above, length)
            first = 2 * self._range(length) + xp.take(starts - 2 * above[:-1], owners)
            places = [xp.clip(place, 0, below - 1) for place in (first, first + 1)]
            if self.order is not None and not levels:
                places = [xp.astype(xp.take(self.order, one), first.dtype) for one in places]
            levels.append(_Pairs(places[0], places[1], first + 1 < xp.take(starts + sizes, owners)))
            # A group that is down to one value leaves, or many small ones would fill every level.
            roots = xp.where(halves == 1, start + above[:-1], roots)
            sizes = xp.where(halves == 1, xp.zeros_like(halves), halves)
            starts, start, below = above[:-1], start + length, length
        return levels, roots

    def _lengths(self) -> Iterator[int]:
        """Yield the most values that each level can have."""
        length = longest = most = self.elements
        while longest:
            yield (length := min((length + self.sizes.shape[0]) // 2, most))
            longest, most = (longest + 1) // 2 * (longest > 2), most // 2

    def _owners(self, offsets: Array, length: int) -> Array:
        """Return the group of each place. Any beyond the last offset go to the last group."""
        return self.m.xp.searchsorted(offsets[1:-1], self._range(length), side="right")

    def _by_element(self, by_place: Array) -> Array:
        xp = self.m.xp
        return by_place if self.order is None else xp.take(by_place, xp.argsort(self.order))

    def _range(self, length: int) -> Array:
        return self.m.xp.arange(length, dtype=self.offsets.dtype, device=self.m.device)

    def _taken(self, v: Value, places: Array) -> Value:
        return self.m.xp.take(v, places, axis=self.element_axis)

    def _along(self, v: Array, axis: int, ndim: int) -> Array:
        return self.m.xp.reshape(v, tuple(v.shape[0] if i == axis else 1 for i in range(ndim)))

    def _swapped(self, v: Value) -> Value:
        other = {self.group_axis: self.element_axis, self.element_axis: self.group_axis}
        return self.m.xp.permute_dims(v, tuple(other.get(i, i) for i in range(v.ndim)))


def adopted_integers(array: Array, like: Array) -> Array:
    """Return an array that describes the groups, in another's library and on its device."""
    xp = compat.array_namespace(like)
    if compat.is_jax_namespace(xp) or compat.is_numpy_namespace(xp):
        return array
    if isinstance(array, np.ndarray):
        array = np.array(array)  # PyTorch warns of a read-only one.
    return xp.asarray(array, device=compat.device(like))
