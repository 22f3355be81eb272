"""Where each array's elements lie for one kernel, printed as the layouts of kernels/pack.cuh.

The form of an address is compiled. Its sizes and strides are run-time numbers, so that a new shape
seldom needs a new kernel. None of them is the size of an outermost loop, and so of the batch.
"""

import math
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


class Layouts:
    """Prints the layouts of one kernel, and collects the numbers that they refer to."""

    def __init__(self, walk: Walk, row: Row | None, rotates: bool) -> None:
        self._walk, self._row, self._rotates = walk, row, rotates
        first = enumerate(row.numbers if row else ())
        self._slots: dict[tuple[Hashable, int], int] = {(i, number): i for i, number in first}

    @property
    def numbers(self) -> list[int]:
        return [number for _, number in self._slots]

    def printed(self, name: str, array: DeviceArray) -> str:
        terms = [f"at.piece * {array.piece_stride}"] if array.piece_stride else []
        along = self._row and self._row.along(name, array.strides[-1], self._walk, self._rotates)
        if along:
            run, sharing, aligned = _access_along(array, along)
            terms += self._terms_along(array, along)
        else:
            run, repeats, aligned = self._access(array)
            sharing = run if repeats else 1
            terms += self._terms(array)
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
                # From the left, so that a lane's packs share all but the last addition.
                f"        return {' + '.join(('start', *terms))};",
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

    def _terms(self, array: DeviceArray) -> list[str]:
        return [term for axis in AXES for term in self._axis_terms(axis, array)]

    def _terms_along(self, array: DeviceArray, along: Along) -> list[str]:
        """The row's start, and the item within it."""
        *outer, stride = array.strides
        entry = along.entry
        if array.row_strides:
            assert self._row
            row = " + ".join(self._terms(array._replace(strides=array.row_strides))) or "0"
            blocks = self._number("blocks", self._row.blocks)
            place = f"tiled_place<unsigned long long>({row}, {entry}, {blocks})"
            return [f"(long long){place} * {self._number(('entry',), stride)}"]
        step = f"{stride}ll" if stride == array.itemsize else self._number(("entry",), stride)
        return [*self._terms(array._replace(strides=(*outer, 0))), f"{entry} * {step}"]

    def _axis_terms(self, axis: str, array: DeviceArray) -> Iterable[str]:
        loops, inner = self._walk.loops(axis, array.strides), 1
        for depth, (size, stride) in enumerate(loops):
            if stride:
                index = f"at.{axis}"
                if depth > 0:
                    index = f"quotient({index}, {self._number(axis, inner)})"
                if depth + 1 < len(loops):
                    index = f"modulo({index}, {self._number(axis, size)})"
                dense = axis == self._walk.pack_axis and depth == 0 and stride == array.itemsize
                if dense:
                    yield f"{index} * {stride}ll"
                elif axis == "position":
                    yield f"offset({index}, {self._number((axis,), stride)})"
                else:
                    yield f"{index} * {self._number((axis,), stride)}"
            inner *= size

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
