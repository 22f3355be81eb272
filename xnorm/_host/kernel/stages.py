"""The work on one tile, stage by stage, for any family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xnorm._core import dtypes
from xnorm._host.kernel.gradients import Accumulators
from xnorm._host.kernel.lines import Elements, View
from xnorm._host.kernel.scales import Scales
from xnorm._host.kernel.scratch import TileState
from xnorm._host.kernel.tiles import Piece, Tile
from xnorm._host.kernel.variant import Stage
from xnorm._host.llvm.math import VectorMath
from xnorm._host.llvm.vector import Vector, select
from xnorm._math import formulas
from xnorm._math.formulas import Moments, Normalizer, Projection
from xnorm._math.measuring import Term, product

_XHAT_FIELDS = ("scale", "pivot", "gain", "shift")
_FIRST = {"scale": 1.0, "pivot": 0.0}
"""What a slice is first measured with."""


class TileStages:
    def __init__(self, tile: Tile, first_pieces: Mapping[str, Vector], state: TileState) -> None:
        self.tile, self.code, self.table = tile, tile.code, tile.table
        self.recipe = tile.variant.recipe
        self.m = VectorMath(self.recipe.arithmetic)
        self.first_pieces, self.state, self.settled = first_pieces, state, state.settled
        self.parameters = tile.variant.slice_parameters
        self.y_fields = {name: self.settled[name] for name in (*_XHAT_FIELDS, *self.parameters)}
        if not self.recipe.backward:
            self.settled = self.y_fields
        self.element_names = [name for name in tile.position if name not in tile.variant.by_slice]

    def run(self, accumulators: Accumulators | None) -> None:
        work: dict[Stage, Callable[[], None]] = {
            Stage.ADD: self.add,
            Stage.MEASURE: self.measure,
            Stage.MERGE_MOMENTS: self.merge_moments,
            Stage.PROJECT: self.project,
            Stage.MERGE_PROJECTIONS: self.merge_projections,
            Stage.APPLY: lambda: self.apply(accumulators),
        }
        for stage in self.tile.variant.stages:
            with self.code.when(self.table.runs(stage)):
                work[stage]()

    def add(self) -> None:
        """Store pre(x) + residual."""
        arrays = [a for a in self.tile.variant.arrays if a.name in ("x", "residual", "total")]
        names = [self.recipe.arithmetic, *(a.dtype.name for a in arrays)]
        m = VectorMath(dtypes.widest_arithmetic(names))
        with (
            self._pieces("all", [*self.recipe.added_arrays, "total"]) as (_, piece),
            self.tile.sites(piece, {}) as site,
        ):
            for at in self.tile.line(site, m.kind, "all.ahead").steps():
                at.store("total", self.recipe.added(m, at))

    def measure(self) -> None:
        """Summarize each piece by its moments."""
        with (
            self._unless_restored(),
            self._pieces("measured", self.recipe.measured_arrays) as (index, piece),
        ):
            self._measure_piece(piece, self.state.summary(index))

    def merge_moments(self) -> None:
        """Find each slice's normalizer, and store the statistics that the call returns."""
        m, recipe, count = self.m, self.recipe, self._slice_length()
        if self.parameters:
            for at in self.tile.slices({}):
                for name in self.parameters:
                    at.store(self.settled[name], at[name])
        with self._unless_restored():
            for at in self.tile.slices(self.settled):
                if recipe.given:
                    self._settle(at, None)
                    continue
                slice_ = self._merged(at, count) if recipe.measures else recipe.whole_moments(at)
                scaled = (slice_.scale != 1.0).any()
                with self.code.when(scaled):
                    self._settle(at, slice_)
                # The same bits, with most of the divisions folded away.
                with self.code.when(~scaled):
                    one = self.code.constant("double", 1.0, at.lanes)
                    self._settle(at, slice_._replace(scale=one))
        if recipe.saved:
            for at in self.tile.slices(self.settled):
                restorable = formulas.can_restore(m, at["saved_rstd"])
                restored = recipe.restored_normalizer(m, at, count)
                for name, v in restored._asdict().items():
                    at.store(name, select(restorable, v, at[name]))

    def project(self) -> None:
        """Summarize each piece by its sums of g * xhat, and as needed of g and xhat.

        A weight that is constant within a slice is left out, and multiplies the finished sums.
        """
        unweighted = replace(self.recipe, arrays=self.recipe.arrays - {*self.parameters})

        def terms(at: Elements) -> list[Term]:
            xhat, upstream = self._backward_values(at)
            if self.tile.variant.keeps_upstream:
                at.store("upstream", upstream)
            return unweighted.projection_terms(self.m, at, xhat, upstream)

        names = [name for name in self.element_names if name not in self.recipe.stored]
        with self._pieces("all", names) as (index, piece):
            totals = self.state.summary(index)[: self.recipe.projection_sums]
            self.tile.sum(piece, self.y_fields, terms, totals)

    def merge_projections(self) -> None:
        """Find each slice's projection."""
        code, m, recipe = self.code, self.m, self.recipe
        for at in self.tile.slices(self.settled):
            zero = code.constant("double", 0.0, at.lanes)
            totals = [code.variable(zero) for _ in range(recipe.projection_sums)]
            with code.loop(0, self.table["all.pieces"]) as index:
                for total, view in zip(totals, self.state.summary(index), strict=False):
                    total.add(at.load(view))
            sums = [total.get() for total in totals]
            self._store_slice_gradients(at, sums)
            if "weight" in self.parameters:
                weight = m.narrow(at["weight"] + m.narrow(at["weight_offset"]))
                of_g = 1 + recipe.norm.centered
                # Where all is masked, the weight may be NaN.
                sums[:of_g] = [select(v == 0.0, v, v * weight) for v in sums[:of_g]]
            by, along = recipe.projection(at, _normalizer(at), self._slice_length(), sums)
            if recipe.corrects_mean:
                at.store("shift", by.shift)
            for name, v in (along._asdict() | recipe.of_piece(along)).items():
                if v is not None:
                    at.store(name, v)

    def _store_slice_gradients(self, at: Elements, sums: Sequence[Vector]) -> None:
        """Where a slice has its own dweight and dbias, they are its unweighted sums."""
        found = dict(zip(("dweight", "dbias"), sums, strict=False))
        if self.recipe.corrects_mean and sums:
            _, totals = formulas.corrected(_normalizer(at), Projection(sums[1], sums[0]), sums[2])
            found["dweight"] = totals.mean_g_xhat
        for name, v in found.items():
            if name in self.tile.variant.by_slice:
                at.store(name, at[name] + v if name in self.recipe.accumulated else v)

    def apply(self, accumulators: Accumulators | None) -> None:
        """Store y or dx, and the operands' gradients, and add to the summed ones."""
        m, recipe, tile = self.m, self.recipe, self.tile

        def forward(at: Elements) -> Vector:
            y: Vector = recipe.output(m, at, recipe.normalized(m, at, _normalizer(at)))
            return y

        def backward(at: Elements) -> list[Term]:
            xhat, upstream = self._backward_values(at)
            upstream = at["upstream"] if tile.variant.keeps_upstream else upstream
            along = Projection(at["mean_g"], at["mean_g_xhat"]) if recipe.projects else None
            terms = recipe.gradients(m, at, xhat, upstream, along, _normalizer(at))
            for name in recipe.stored:
                at.store(name, product(terms[name]))
            return [terms[name] for name in recipe.summed]

        with self._pieces("all", self.element_names) as (_, piece):
            if recipe.format:
                Scales(tile, forward).store(piece, self.settled)
                return
            if not recipe.backward:
                tile.fill(piece, self.settled, forward)
                return
            banded = accumulators is None or accumulators.suit_bands
            with tile.sites(piece, self.settled, banded) as site:
                line = tile.line(site, ahead="all.ahead")
                if accumulators is None:
                    for at in line.steps(alignment=tile.alignment(site)):
                        backward(at)
                else:
                    accumulators.add(site, line, backward, tile.alignment(site))

    def store_gradients(self, accumulators: Accumulators) -> None:
        """Write out the accumulators that this tile meets, which are all its task's, each once."""
        shared = self.table["slice.accumulator"] == 0
        tile = replace(self.tile, size=select(shared, 1, self.tile.size))
        with (
            self._pieces("summed", [*self.recipe.summed, "accumulator"]) as (_, piece),
            tile.sites(piece, {}) as site,
        ):
            accumulators.store(tile, site)

    def _measure_piece(self, piece: Piece, summary: Sequence[View]) -> None:
        code, tile, m, norm = self.code, self.tile, self.m, self.recipe.norm
        recipe, how = self.recipe, self.recipe.measuring
        length, trial = tile.count(piece).to("double"), tile.scratch.working("trial")
        totals = summary[: 1 + norm.centered + recipe.masked]

        def terms(at: Elements) -> list[Term]:
            scale, pivot = (at[name] if name in at.line.views else v for name, v in _FIRST.items())
            return recipe.moment_terms(m, at, scale, pivot)

        for at in tile.slices(trial):
            for name, v in _FIRST.items():
                at.store(name, v)
        tries, again = code.variable(0), code.variable(code.constant("i1", 1))
        with code.repeat(lambda: again.get() & (tries.get() < 2 + formulas.PIVOT_MOVES)):
            # Nearly every forward call ends with the first round, which so gets a leaner copy.
            lean = (tries.get() == 0) & (not recipe.backward)
            if not recipe.backward:
                with code.when(lean):
                    tile.sum(piece, {}, terms, totals)
            with code.when(~lean):
                tile.sum(piece, trial, terms, totals)
            again.set(0)
            for at in tile.slices(trial):
                count, sum_d, sum_dd = how.of_sums([*map(at.load, totals)], length)
                found = how.moments(m, count, at["scale"], at["pivot"], sum_d, sum_dd)
                for view, v in zip(summary, found, strict=True):
                    at.store(view, v)
                # A slice that needs no change repeats its sums exactly, whatever its neighbours do.
                doubtful = formulas.may_need_scale(m, count, sum_dd)
                far = formulas.pivot_is_far(found) if norm.centered else doubtful
                with code.when((doubtful | far).any()):
                    changes, scale, pivot = how.next_round(m, found, sum_dd, tries.get() == 0)
                    at.store("scale", scale)
                    at.store("pivot", pivot)
                    again.set(again.get() | changes.any())
            tries.add(1)

    def _settle(self, at: Elements, slice_: Moments | None) -> None:
        m, recipe = self.m, self.recipe
        # What one branch loads, another lacks.
        at = Elements(at.line, at.index, at.lanes, at.count)
        by = recipe.given_normalizer(m, at) if slice_ is None else recipe.normalizer(m, at, slice_)
        settled = {name: v for name, v in by._asdict().items() if name in self.settled}
        for name, v in {**settled, **recipe.statistics(m, at, slice_, by)}.items():
            at.store(name, v)

    def _merged(self, at: Elements, count: Vector) -> Moments:
        merged = [self.code.variable(at.load(view)) for view in self.state.summary(0)]
        with self.code.loop(1, self.table["measured.pieces"]) as index:
            so_far = Moments(*(variable.get() for variable in merged))
            piece = Moments(*map(at.load, self.state.summary(index)))
            both = self.recipe.measuring.merge(self.m, so_far, piece)
            for variable, v in zip(merged, both, strict=True):
                variable.set(v)
        found = Moments(*(variable.get() for variable in merged))
        # With one count for every slice, what depends on it alone is found once.
        return found if self.recipe.masked else found._replace(count=count.splat(at.lanes))

    def _backward_values(self, at: Elements) -> tuple[Vector, Vector]:
        xhat = self.recipe.normalized(self.m, at, _normalizer(at))
        return xhat, self.recipe.upstream(self.m, at, xhat)

    def _slice_length(self) -> Vector:
        return self.table["slice_length"].to("double")

    @contextmanager
    def _pieces(self, partition: str, names: Sequence[str]) -> Iterator[tuple[Vector, Piece]]:
        """A loop over this launch's pieces of the tile: all of them, or just one."""
        first = self.first_pieces[partition]
        with self.code.loop(first, first + self.table[f"{partition}.span"]) as index:
            yield index, self.tile.piece(partition, index, names)

    @contextmanager
    def _unless_restored(self) -> Iterator[None]:
        """Skips its body if saved statistics serve every slice of the tile."""
        needed = self.code.variable(self.code.constant("i1", not self.recipe.saved))
        if self.recipe.saved:
            for at in self.tile.slices({}):
                needed.set(needed.get() | (~formulas.can_restore(self.m, at["saved_rstd"])).any())
        with self.code.when(needed.get()):
            yield


def _normalizer(at: Elements) -> Normalizer:
    return Normalizer(*(at[name] if name in at.line.views else None for name in Normalizer._fields))
