"""A rotation and block formats, on whole arrays."""

import math

from xnorm._generic.derivatives import constant, quantized
from xnorm._generic.math import ArrayMath
from xnorm._math import formats
from xnorm._math.formats import Format
from xnorm._math.rotation import PASSING, Rotation
from xnorm._math.values import Value


class Pairs:
    """The rotated pairs of rows of `length` elements."""

    def __init__(self, m: ArrayMath, rotation: Rotation, length: int) -> None:
        self.m, self.rotation, self.length = m, rotation, length
        self.width = rotation.width or length

    def turn(self, v: Value) -> Value:
        a, b = self._parted(self.m.xp.broadcast_to(v, (*v.shape[:-1], self.length)))
        return _padded(self.m, self._joined(-b, a), self.length, -0.0)

    def spread(self, name: str, table: Value) -> Value:
        """A table with an entry for each element of a row."""
        table = self._joined(table, table) if name in self.rotation.by_pair else table
        return _padded(self.m, table, self.length, PASSING[self.rotation.tables.index(name)])

    def folded(self, name: str, sums: Value) -> Value:
        """A table's gradient, from that of its `spread`."""
        a, b = self._parted(sums)
        return a + b if name in self.rotation.by_pair else sums[..., : self.width]

    def _parted(self, v: Value) -> tuple[Value, Value]:
        if self.rotation.interleaved:
            return v[..., 0 : self.width : 2], v[..., 1 : self.width : 2]
        return v[..., : self.width // 2], v[..., self.width // 2 : self.width]

    def _joined(self, a: Value, b: Value) -> Value:
        both = self.m.xp.stack([a, b], axis=-1 if self.rotation.interleaved else -2)
        return self.m.xp.reshape(both, (*a.shape[:-1], self.width))


def scaled(m: ArrayMath, form: Format, y: Value) -> dict[str, Value]:
    """The elements and the scales, as floats."""
    xp, (*rows, width) = m.xp, y.shape
    blocks, block = form.blocks(width), min(form.block, width) if form.block else width
    y = xp.reshape(_padded(m, y, blocks * block, 0.0), (*rows, blocks, block))
    biggest = xp.max(xp.abs(y), axis=-1, keepdims=True)
    # The scales' bits have no derivative to follow, but a backward pass must still be refused.
    scales = form.scale_of(m, constant(m, biggest))
    out = xp.reshape(form.scaled(m, y, form.prepared(m, scales)), (*rows, blocks * block))
    scales = m.where(biggest < 0.0, biggest, scales)[..., 0]
    found = {"out": out[..., :width], "scale_out": _tiled(m, scales) if form.tiled else scales}
    return {name: quantized(m, v) for name, v in found.items()}


def _tiled(m: ArrayMath, scales: Value) -> Value:
    """The order of `formats.tiled_place`, as a transposition."""
    xp, rows, blocks = m.xp, math.prod(scales.shape[:-1]), scales.shape[-1]
    down, across = formats.tiled_shape(rows, blocks)
    scales = _padded(m, _padded(m, xp.reshape(scales, (rows, blocks)), across, 0.0).T, down, 0.0).T
    parts = down // formats.TILE_ROWS, 4, 32, across // formats.TILE_BLOCKS, formats.TILE_BLOCKS
    return xp.reshape(xp.permute_dims(xp.reshape(scales, parts), (0, 3, 2, 1, 4)), (-1,))


def _padded(m: ArrayMath, v: Value, length: int, filling: float) -> Value:
    if v.shape[-1] == length:
        return v
    rest = m.xp.broadcast_to(m.value(filling), (*v.shape[:-1], length - v.shape[-1]))
    return m.xp.concat([v, rest], axis=-1)
