"""The arrays that are read as integers of 64 bits: an element's index, and a seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xnorm._host.kernel.lines import Access, Elements, View
from xnorm._host.llvm.math import VectorWords
from xnorm._host.llvm.vector import Vector, VectorLike, gathered, interleaved, matched, select
from xnorm._math.values import Draw


@dataclass(frozen=True, eq=False)
class IndexView(View):
    """It starts at address 0 and has elements of one byte, so each one's address is its value."""

    walk: View | None = field(default=None, kw_only=True)
    """A view that finds the addresses, if they do not rise evenly."""

    def value(self, at: Elements) -> "_Index":
        return _Index(at, self)

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        if self.walk is not None:
            addresses = replace(self.walk, address=self.address).addresses(i, lanes, count)
            return gathered([address.cast("ptrtoint", "i64") for address in addresses])
        first = self.at(i).cast("ptrtoint", "i64")
        return _counting(first, lanes, 1 if self.access is Access.DENSE else self.stride)


@dataclass(frozen=True)
class _Index:
    """A step's indices, which stay a view so that neighbours can be known as such."""

    at: Elements
    view: View

    def __add__(self, first: Vector) -> "_Index":
        return _Index(self.at, replace(self.view, address=self.view.address + first.part(0, 1)))

    def dealt(self, seed: Sequence[Vector], draw: Draw) -> Vector:
        name = f"words of {[v.name for v in seed]}"
        if name not in self.at:
            self.at[name] = self.at.load(_RandomView(**vars(self.view), seed=seed, draw=draw))
        return self.at[name]


@dataclass(frozen=True, eq=False)
class _RandomView(IndexView):
    """The words that `Words.dealt` gives to the indices."""

    seed: Sequence[Vector] = field(kw_only=True)
    draw: Draw = field(kw_only=True)

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        if self.access is Access.DENSE and lanes > 1:
            return self._from_stock(super().load(i, 1, kind), lanes)
        low, high = VectorWords.halves(super().load(i, lanes, kind, count))
        a, b, c, d = self._drawn(low, high)
        odd = low << 31 < 0  # AVX2 chooses by signs
        return select(low << 30 < 0, select(odd, d, c), select(odd, b, a))

    def _from_stock(self, first: Vector, lanes: int) -> Vector:
        """A vector of draws serves four steps, so its words wait on the stack.

        Fewer lanes would be no quicker, since the generator's rounds wait for each other.
        """
        code = first.code
        stock, start = code.stack(f"[{4 * lanes} x i32]"), code.lasting(-4 * lanes)
        used = first - code.load(start, "i64")
        with code.when((used < 0) | (used > 3 * lanes)):
            a, b, c, d = self._drawn(*VectorWords.halves(_counting(first, lanes, 4)))
            code.store(stock, interleaved(interleaved(a, c), interleaved(b, d)))
            code.store(start, first & -4)
        return code.load(stock + 4 * (first - code.load(start, "i64")), "i32", lanes)

    def _drawn(self, low: Vector, high: Vector) -> Sequence[Vector]:
        """The four words that go with the indices of these halves."""
        counter = high.intrinsic("fshr", *matched(low, 2)), high.shifted_down(2)
        return self.draw([v.part(0, low.lanes) for v in self.seed], counter)


def _counting(first: Vector, lanes: int, step: VectorLike = 1) -> Vector:
    numbers = ", ".join(f"i64 {lane}" for lane in range(lanes))
    return first if lanes == 1 else first + Vector(first.code, "i64", lanes, f"<{numbers}>") * step


class IntegerView(View):
    """It has one element."""

    def load(self, i: VectorLike, lanes: int, kind: str, count: Vector | None = None) -> Vector:
        bits = self.address.code.load(self.address, f"i{8 * self.dtype.itemsize}")
        bits = bits if self.dtype.isnative else bits.intrinsic("bswap")
        if self.dtype.itemsize < 8:
            bits = bits.cast("zext" if self.dtype.kind == "u" else "sext", "i64")
        return bits.splat(lanes)
