"""Where each array's elements lie for one kernel, printed as the layouts of kernels/pack.cuh.

The form of an address is compiled. Its sizes and strides are run-time numbers, so that a new shape
seldom needs a new kernel. None of them is the size of an outermost loop, and so of the batch.
"""

import math
import struct
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from xnorm._core.call import Shape
from xnorm._cuda.rows import Along, Row
from xnorm._cuda.walks import AXES, Walk

WIDEST_ACCESS = 16


class DeviceArray(NamedTuple):
    """An argument of the problem, or a part of the scratch."""

    c_type: str
    itemsize: int
    alignment: int
    """Of the array's address, up to `WIDEST_ACCESS`."""
    value: str
    """The C type that it is read as."""
    strides: Shape
    """In bytes, along each of the problem's loops."""
    start: str
    """Its address, in terms of the kernel's parameter p."""
    piece_stride: str = ""
    """If each piece has a copy, the bytes between two, in terms of the table t."""
    accumulates: bool = False
    row_strides: Shape | None = None
    """If it holds tiled scales, those of their row's number."""


def divisor(size: int) -> bytes:
    """A `Divisor` of kernels/tile.cuh, by the method of Granlund and Montgomery (1994)."""
    shift = 31 + (size - 1).bit_length()
    return struct.pack("qII", size, -(-(2**shift) // max(size, 1)) % 2**32, shift)


class Layouts:
    """Prints the layouts of one kernel, and collects the numbers that they refer to."""

    def __init__(self, walk: Walk, row: Row | None, rotates: bool) -> None:
        self._walk, self._row, self._rotates = walk, row, rotates
        first = enumerate(row.numbers if row else ())
        self._slots: dict[tuple[Hashable, int], int] = {(i, number): i for i, number in first}
        self._divisors: dict[tuple[Hashable, int], int] = {("row", row.length): 0} if row else {}

    @property
    def numbers(self) -> list[int]:
        """The table's, of which C needs at least one."""
        return [number for _, number in self._slots] or [0]

    @property
    def divisors(self) -> list[int]:
        return [size for _, size in self._divisors] or [1]

    def printed(self, name: str, array: DeviceArray) -> str:
        along = self._row and self._row.along(name, array.strides[-1], self._walk, self._rotates)
        if along:
            run, sharing, aligned = _access_along(array, along)
            in_row = self._terms_along(array, along)
            array = array._replace(strides=(*array.strides[:-1], 0))
        else:
            run, repeats, aligned = self._access(array)
            sharing, in_row = run if repeats else 1, []
        piece = [f"at.piece * {array.piece_stride}"] if array.piece_stride else []
        unit = " + ".join(["start", *piece, *self._terms(array, "segment", "unit")])
        terms = [f"unit_start({unit})", *self._terms(array, "position"), *in_row]
        mirrors = bool(along and along.mirrors)
        return "\n".join(
            (
                f"struct {name}_layout {{",
                f"    using Item = {array.c_type};",
                f"    using Value = {array.value};",
                f"    static constexpr int run = {run}, sharing = {sharing};",
                f"    static constexpr bool aligned = {aligned:d}, mirrors = {mirrors:d};",
                f"    static constexpr bool accumulates = {array.accumulates:d};",
                f"    static DEVICE char* start(const Parameter& p) {{ return {array.start}; }}",
                "    static DEVICE char* address(char* start, const Table& t, Place at) {",
                f"        return {' + '.join(terms)};",
                "    }",
                "};",
            )
        )

    def _access(self, array: DeviceArray) -> tuple[int, bool, bool]:
        """The longest run, whether it repeats one element, and whether elements are aligned."""
        walk, itemsize, strides = self._walk, array.itemsize, array.strides
        loops = walk.loops(walk.pack_axis, strides)
        (size, stride), *outer = loops or [(1, 0)]
        outer += [one for a in AXES if a != walk.pack_axis for one in walk.loops(a, strides)]
        alignment = math.gcd(array.alignment, *(step for _, step in outer))
        if itemsize > 8:  # a struct, in scratch that is laid out for it
            alignment = itemsize
        aligned = math.gcd(alignment, stride) % itemsize == 0
        if not walk.moves(walk.pack_axis, strides):
            return walk.pack, True, aligned
        if stride == 0:
            return math.gcd(walk.pack, size), True, aligned
        if stride == itemsize and array.c_type == "NoItem":  # whose runs may start anywhere
            run = math.gcd(walk.pack, size) if len(loops) > 1 else walk.pack
            return run, False, alignment % run == 0
        if stride == itemsize and aligned:
            return math.gcd(walk.pack, size, alignment // itemsize), False, True
        return 1, False, aligned

    def _terms(self, array: DeviceArray, *axes: str) -> list[str]:
        return [term for axis in axes for term in self._axis_terms(axis, array)]

    def _terms_along(self, array: DeviceArray, along: Along) -> list[str]:
        """The offset of an item within its row."""
        stride, entry = array.strides[-1], along.entry
        step = f"{stride}ll" if stride == array.itemsize else self._number(("entry",), stride)
        if not array.row_strides:
            return [f"{entry} * {step}"]
        # A place is the sum of the row's part and the block's, which needs fewer bits.
        row = " + ".join(self._terms(array._replace(strides=array.row_strides), *AXES)) or "0"
        of_row = f"tiled_place<unsigned long long>({row}, 0, row_blocks(t))"
        return [
            f"(long long){of_row} * {step}",
            f"offset(tiled_place<Unsigned>(0, {entry}, 0), {step})",
        ]

    def _axis_terms(self, axis: str, array: DeviceArray) -> Iterable[str]:
        """Each outer loop adds its stride, less the way that the loop inside it has gone."""
        inner, gone = 1, 0
        for size, stride in self._walk.loops(axis, array.strides):
            index, step = f"at.{axis}", stride - gone
            if step and inner > 1:
                slot = self._divisors.setdefault((axis, inner), len(self._divisors))
                index = f"quotient({index}, t.divisors[{slot}])"
            if axis == self._walk.pack_axis and inner == 1 and step == array.itemsize:
                yield f"{index} * {step}ll"
            elif step:
                yield f"offset({index}, {self._number((axis,), step)})"
            inner, gone = inner * size, size * stride

    def _number(self, role: Hashable, number: int) -> str:
        """Arrays that lie alike share their numbers, so the compiler finds one offset for all."""
        return f"t.numbers[{self._slots.setdefault((role, number), len(self._slots))}]"


def _access_along(array: DeviceArray, along: Along) -> tuple[int, int, bool]:
    """The longest run, how many of its elements share an item, and whether items are aligned."""
    *outer, stride = array.strides
    alignment = math.gcd(array.alignment, *outer)
    aligned = math.gcd(alignment, stride) % array.itemsize == 0
    items = alignment // array.itemsize if aligned and stride == array.itemsize else 1
    run = math.gcd(along.longest, items * along.sharing)
    return run, math.gcd(run, along.sharing), aligned
