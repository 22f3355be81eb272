"""The summed gradients, such as dweight. Each task sums them in its thread's own memory."""

from xnorm._host.kernel.bands import BAND
from xnorm._host.kernel.lines import (
    CACHE_LINE,
    TERMS,
    Access,
    Alignment,
    Line,
    Terms,
    plain_steps,
)
from xnorm._host.kernel.scratch import Scratch
from xnorm._host.kernel.tiles import Site, Tile
from xnorm._host.kernel.variant import Variant
from xnorm._host.llvm.vector import Vector, select


class Accumulators:
    """A sum for each element of the gradients that the task's tiles meet.

    A position's "accumulator" is its index here. The tasks of one segment meet the same elements.
    """

    def __init__(self, variant: Variant, scratch: Scratch) -> None:
        self.scratch, self.recipe = scratch, variant.recipe
        self.code = scratch.accumulator_count.code
        access = next(access for name, _, access in variant.arrays if name in self.recipe.summed)
        self.one_per_line = access is Access.FIXED
        self.suit_bands = not self.one_per_line and self.recipe.summed[0] not in variant.descending
        """Whether all lines of a band meet the same accumulators, column by column."""

    def clear(self) -> None:
        code, scratch = self.code, self.scratch
        scratch.accumulators(0).clear(scratch.accumulator_count)
        with code.loop(0, scratch.accumulator_count, CACHE_LINE) as accumulator:
            code.store(scratch.counter(accumulator), code.constant("i8", 0, CACHE_LINE))

    def add(self, site: Site, line: Line, terms: Terms, alignment: Alignment | None) -> None:
        """Walk a line, and add its elements' terms to their accumulators."""
        code, sums = self.code, self.scratch.accumulators(site.position["accumulator"])
        if self.one_per_line:
            for total, v in zip(sums.totals, line.totals(sums.ways, terms), strict=True):
                total.store(0, total.load(0, 1, "double") + v)
            return
        sums.add(line, terms, alignment)
        counter = self.scratch.counter(site.position["accumulator"])
        lines = code.load(counter, "i8") + site.lines.cast("trunc", "i8")
        full = lines > TERMS - (1 if site.depth is None else BAND)
        code.store(counter, select(full, 0, lines))
        with code.when(full):
            sums.flush(site.length)

    def set_aside(self, task: Vector) -> None:
        """Leave the sums for `merge`."""
        sums, partials = self.scratch.accumulators(0), self.scratch.partials(task)
        for at in plain_steps(self.scratch.accumulator_count, (8,)):
            for partial, v in zip(partials, sums.values(at), strict=True):
                at.store(partial, v)

    def merge(self, first: Vector, stop: Vector) -> None:
        """Add up, in their order, what these tasks have set aside."""
        totals = self.scratch.accumulators(0).totals
        with self.code.loop(first, stop) as task:
            partials = self.scratch.partials(task)
            for at in plain_steps(self.scratch.accumulator_count, (8,)):
                for total, partial in zip(totals, partials, strict=True):
                    at.store(total, at.load(total) + at.load(partial))

    def store(self, tile: Tile, site: Site) -> None:
        """Write a line's sums to the gradients."""
        sums = self.scratch.accumulators(site.position["accumulator"])
        if self.one_per_line:
            site = site._replace(length=self.code.integer(1))
        for at in tile.line(site, "double").steps((1,) if self.one_per_line else (8, 1)):
            for name, v in zip(self.recipe.summed, sums.values(at), strict=True):
                at.store(name, at[name] + v if name in self.recipe.accumulated else v)
