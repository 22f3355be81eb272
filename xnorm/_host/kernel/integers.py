"""The arrays that are read as integers of 64 bits: an element's index, and a seed."""

from xnorm._host.kernel.lines import Access, View
from xnorm._host.llvm.vector import Vector, VectorLike


class IndexView(View):
    """It starts at address 0 and has elements of one byte, so each one's address is its value."""

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        first = self.at(i).cast("ptrtoint", "i64")
        if lanes == 1:
            return first
        numbers = ", ".join(f"i64 {lane}" for lane in range(lanes))
        steps = Vector(first.code, "i64", lanes, f"<{numbers}>")
        return first + (steps if self.access is Access.DENSE else steps * self.stride)


class IntegerView(View):
    """It has one element."""

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        bits = self.address.code.load(self.address, f"i{8 * self.dtype.itemsize}")
        bits = bits if self.dtype.isnative else bits.intrinsic("bswap")
        if self.dtype.itemsize < 8:
            bits = bits.cast("zext" if self.dtype.kind == "u" else "sext", "i64")
        return bits.splat(lanes)
