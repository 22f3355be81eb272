"""From an array's own axes to an axis for each label, in the order of `sizes`, and back."""

import math
from collections.abc import Mapping
from typing import Any

from xnorm._core.call import Array
from xnorm._core.graph_function import Axes


def along_labels(xp: Any, v: Array, axes: Axes, sizes: Mapping[int, int]) -> Array:
    own = sum(axes, ())
    if own != tuple(ordered := [label for label in sizes if label in own]):
        v = xp.reshape(v, tuple(sizes[label] for label in own))
        v = xp.permute_dims(v, tuple(map(own.index, ordered)))
    return xp.reshape(v, tuple(size if label in own else 1 for label, size in sizes.items()))


def along_axes(xp: Any, v: Array, axes: Axes, sizes: Mapping[int, int]) -> Array:
    own = sum(axes, ())
    if own != tuple(ordered := [label for label in sizes if label in own]):
        v = xp.reshape(v, tuple(sizes[label] for label in ordered))
        v = xp.permute_dims(v, tuple(map(ordered.index, own)))
    return xp.reshape(v, tuple(math.prod([sizes[label] for label in axis]) for axis in axes))
