"""Groups, by JAX's segment operations."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from xnorm._core.call import Array
from xnorm._generic.math import ArrayMath
from xnorm._generic.segments import Segments
from xnorm._math.reductions import Combining
from xnorm._math.values import Value

_RUN = 32
"""A segment's terms are added one after another, so a longer group is summed in runs of so many."""


class ScatteredSegments(Segments):
    @classmethod
    def of(cls, m: ArrayMath, *arguments: Any) -> Self:
        # Under jit the groups are constants, which XLA would take seconds to fold.
        opaque = jax.lax.optimization_barrier(arguments[-2:])  # type: ignore[no-untyped-call]
        found = cls(m, *arguments[:-2], *opaque)
        _ = found.sizes, found.codes, found._runs  # If first found in a loop, they would leak.
        return found

    def _totals(self, how: Combining, v: Value) -> Value:
        v, count = jnp.moveaxis(v, self.element_axis, 0), len(self.sizes)
        if how == "max":
            v = jax.ops.segment_max(v, self.codes, count)
        else:
            for segments, length in self._runs:
                v = jax.ops.segment_sum(v, segments, length)
        return jnp.moveaxis(v, 0, self.element_axis)

    @functools.cached_property
    def _runs(self) -> list[tuple[Array, int]]:
        """For each step of a sum, the segment of each term, and how many segments there are."""
        offsets, count, found = self.offsets, len(self.sizes), []
        length = longest = self.elements
        while longest > _RUN:
            # A run ends with its group, and at each multiple of _RUN.
            segments = self._owners(offsets, length) + self._range(length) // _RUN
            offsets = offsets // _RUN + self._range(count + 1)
            length, longest = length // _RUN + count, longest // _RUN + 2
            found.append((segments, length))
        (first, length), *later = *found, (self._owners(offsets, length), count)
        return [(self._by_element(first), length), *later]

    def _owners(self, offsets: Array, length: int) -> Array:
        starts = jnp.zeros(length, offsets.dtype).at[offsets[1:-1]].add(1, mode="drop")
        return jnp.cumsum(starts)

    def _by_element(self, by_place: Array) -> Array:
        if self.order is None:
            return by_place
        return jnp.zeros_like(by_place).at[self.order].set(by_place, unique_indices=True)
