"""The work on one tile, stage by stage, for any family and any recipe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xnorm._core import dtypes
from xnorm._graph.recipe import Round
from xnorm._host.kernel.gradients import Accumulators
from xnorm._host.kernel.lines import Elements, View
from xnorm._host.kernel.scales import Scales
from xnorm._host.kernel.scratch import TileState
from xnorm._host.kernel.tiles import Piece, Tile, Totals
from xnorm._host.kernel.transposing import Buffers
from xnorm._host.kernel.variant import Stage
from xnorm._host.llvm.math import VectorMath
from xnorm._host.llvm.vector import Vector, select
from xnorm._math.measuring import Term, product
from xnorm._math.reductions import Values


class TileStages:
    def __init__(self, tile: Tile, first_pieces: Mapping[str, Vector], state: TileState) -> None:
        self.tile, self.code, self.table = tile, tile.code, tile.table
        self.recipe = tile.variant.recipe
        self.m = VectorMath(self.recipe.arithmetic)
        self.first_pieces, self.state, self.settled = first_pieces, state, state.settled
        self.element_names = [name for name in tile.position if name not in tile.variant.by_slice]
        self.kept: list[str] = []
        """The values that the rounds so far have left in the scratch."""
        self.buffers = Buffers(tile)

    def run(self, accumulators: Accumulators | None) -> None:
        when, runs, stages = self.code.when, self.tile.runs, self.tile.variant.stages
        if Stage.ADD in stages:
            with when(runs(Stage.ADD)):
                self.add()
        for number, one in enumerate(self.recipe.rounds):
            if Stage.summarize(number) in stages:
                with when(runs(Stage.summarize(number))):
                    self.summarize(one)
            with when(runs(Stage.settle(number))):
                self.settle(one)
        if Stage.APPLY in stages:
            with when(runs(Stage.APPLY)):
                self.apply(accumulators)

    def add(self) -> None:
        """Store pre(x) + residual."""
        arrays = [a for a in self.tile.variant.arrays if a.name in ("x", "residual", "total")]
        names = [self.recipe.arithmetic, *(a.dtype.name for a in arrays)]
        m = VectorMath(dtypes.widest_arithmetic(names))
        with (
            self._pieces("all", [*self.recipe.added_arrays, "total"], ["total"]) as (_, piece),
            self.tile.sites(piece, {}) as site,
        ):
            for at in self.tile.line(site, m.kind, "all.ahead").steps():
                at.store("total", self.recipe.added(m, at))

    def summarize(self, one: Round) -> None:
        """Leave each piece's summary of a round."""
        arrays = [name for name in one.reads if name in self.element_names]
        keeps = [name for name in one.keeps if name in self.tile.variant.kept]
        with (
            self._unless_restored(one),
            self._pieces(self.tile.variant.partition(one), arrays) as (index, piece),
        ):
            self._summarize_piece(one, piece, self.state.summary(index), keeps)
        self.kept += keeps

    def settle(self, one: Round) -> None:
        """Merge the pieces' summaries, and store each slice's fields and outputs."""
        code, usual = self.code, one.reduction.usual
        with self._unless_restored(one):
            for at in self.tile.slices(self.settled):
                summary = self._merged(one, at)
                unusual = [v != c for v, c in zip(summary, usual, strict=True) if c is not None]
                if not unusual:
                    self._settle(one, at, summary)
                    continue
                with code.when(differs := _any(unusual)):
                    self._settle(one, at, summary)
                # The same bits, with most of the divisions folded away.
                with code.when(~differs):
                    known = [
                        c if c is None else code.constant("double", c, at.lanes) for c in usual
                    ]
                    pairs = zip(summary, known, strict=True)
                    self._settle(one, at, [v if c is None else c for v, c in pairs])
        if one.restored:
            for at in self.tile.slices(self.settled):
                restorable, fields = one.restored(self.m, at)
                for name, v in fields.items():
                    at.store(name, select(restorable, v, at[name]))

    def apply(self, accumulators: Accumulators | None) -> None:
        """Store each element's outputs, and add to the summed ones."""
        m, recipe, tile = self.m, self.recipe, self.tile

        def out(at: Elements) -> Vector:
            y: Vector = product(recipe.last_pass(m, self._recalled(at))["out"])
            return y

        def outputs(at: Elements) -> list[Term]:
            terms = recipe.last_pass(m, self._recalled(at))
            for name, v in {name: product(terms[name]) for name in recipe.stored}.items():
                at.store(name, v)
            return [terms[name] for name in recipe.summed]

        # What has been added to total is not read again, so it is not worth a copy.
        added = {"x", "residual"} if recipe.source == "total" else set()
        spent = added.intersection(dict(tile.variant.transposed))
        names = [name for name in self.element_names if name not in spent]
        with self._pieces("all", names, recipe.stored) as (_, piece):
            if recipe.format:
                Scales(tile, out).store(piece, self.settled)
                return
            if recipe.stored == ("out",) and not (recipe.summed or recipe.backward):
                tile.fill(piece, self.settled, out)
                return
            banded = accumulators is None or accumulators.suit_bands
            with tile.sites(piece, self.settled, banded) as site:
                line = tile.line(site, ahead="all.ahead")
                if accumulators is None:
                    for at in line.steps(alignment=tile.alignment(site)):
                        outputs(at)
                else:
                    accumulators.add(site, line, outputs, tile.alignment(site))

    def store_gradients(self, accumulators: Accumulators) -> None:
        """Write out the accumulators that this tile meets, which are all its task's, each once."""
        shared = self.table["slice.accumulator"] == 0
        tile = replace(self.tile, size=select(shared, 1, self.tile.size))
        with (
            self._pieces("summed", [*self.recipe.summed, "accumulator"]) as (_, piece),
            tile.sites(piece, {}) as site,
        ):
            accumulators.store(tile, site)

    def _summarize_piece(
        self, one: Round, piece: Piece, summary: Sequence[View], keeps: Sequence[str]
    ) -> None:
        code, tile, m, reduction = self.code, self.tile, self.m, one.reduction
        fields = {name: view for name, view in self.settled.items() if name in one.reads}
        totals = Totals(reduction.totals, summary[: len(reduction.totals)])
        trial = dict([*tile.scratch.working("trial").items()][: len(reduction.trial)])
        first = dict(zip(trial, reduction.trial, strict=True))

        def terms(at: Elements) -> list[Term]:
            element = one.element(m, self._recalled(at))
            for name in keeps:
                at.store(name, at[name])
            tried = [at[name] if name in at.line.views else v for name, v in first.items()]
            return reduction.terms(m, element, tried)

        if not trial:
            tile.reduce(piece, fields, terms, totals)
            return
        for at in tile.slices(trial):
            for name, v in first.items():
                at.store(name, v)
        length = tile.count(piece).to("double")
        tries, again = code.variable(0), code.variable(code.constant("i1", 1))
        with code.repeat(lambda: again.get() & (tries.get() < reduction.tries)):
            # Nearly every forward call ends with the first try, which so gets a leaner copy.
            lean = (tries.get() == 0) & (not self.recipe.backward)
            if not self.recipe.backward:
                with code.when(lean):
                    tile.reduce(piece, fields, terms, totals)
            with code.when(~lean):
                tile.reduce(piece, fields | trial, terms, totals)
            again.set(0)
            for at in tile.slices(trial):
                sums = [*map(at.load, totals.views)]
                found = reduction.summary(m, sums, length, [at[name] for name in trial])
                for view, v in zip(summary, found, strict=False):
                    at.store(view, v)
                # A slice that needs no change repeats its sums exactly, whatever its neighbours do.
                with code.when(reduction.is_doubtful(m, found, sums).any()):
                    changes, values = reduction.next_try(m, found, sums, tries.get() == 0)
                    for name, v in zip(trial, values, strict=True):
                        at.store(name, v)
                    again.set(again.get() | changes.any())
            tries.add(1)

    def _settle(self, one: Round, at: Elements, summary: Values) -> None:
        # What one branch loads, another lacks.
        at = Elements(at.line, at.index, at.lanes, at.count)
        for name, v in one.settle(self.m, at, summary).items():
            at.store(name, v)

    def _merged(self, one: Round, at: Elements) -> Values:
        reduction, width = one.reduction, len(one.reduction.empty)
        if not width:
            return []
        merged = [self.code.variable(at.load(view)) for view in self.state.summary(0)[:width]]
        with self.code.loop(1, self.tile.pieces(self.tile.variant.partition(one))) as index:
            so_far = [variable.get() for variable in merged]
            piece = [*map(at.load, self.state.summary(index)[:width])]
            both = reduction.merged(self.m, so_far, piece, may_be_empty=False)
            for variable, v in zip(merged, both, strict=True):
                variable.set(v)
        # With one count for every slice, what depends on it alone is found once.
        return reduction.of_length([variable.get() for variable in merged], at["length"])

    def _recalled(self, at: Elements) -> Elements:
        for name in self.kept:
            at[name] = at.load(at.line.views[name])
        return at

    @contextmanager
    def _pieces(
        self, partition: str, names: Sequence[str], written: Collection[str] = ()
    ) -> Iterator[tuple[Vector, Piece]]:
        """A loop over this launch's pieces of the tile: all of them, or just one."""
        first = self.first_pieces[partition]
        with (
            self.code.loop(first, first + self.tile.span(partition)) as index,
            self.buffers.holding(self.tile.piece(partition, index, names), written) as piece,
        ):
            yield index, piece

    @contextmanager
    def _unless_restored(self, one: Round) -> Iterator[None]:
        """Skips its body if saved statistics serve every slice of the tile."""
        needed = self.code.variable(self.code.constant("i1", not one.restored))
        if one.restored:
            for at in self.tile.slices({}):
                needed.set(needed.get() | (~one.restored(self.m, at)[0]).any())
        with self.code.when(needed.get()):
            yield


def _any(conditions: Sequence[Vector]) -> Vector:
    first, *others = conditions
    for other in others:
        first |= other
    return first.any()
