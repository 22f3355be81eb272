"""A tiling, written out as the tables of its launches. No batch size has a part in them."""

import math
from collections.abc import Mapping, Sequence

from xnorm._core.geometry import Dim
from xnorm._host.kernel import scratch
from xnorm._host.kernel.table import ENDLESS, Level, TableLayout
from xnorm._host.planning import caching
from xnorm._host.planning.cuts import Cut, Tiling


class Tables:
    def __init__(
        self,
        tiling: Tiling,
        layout: TableLayout,
        slots: Mapping[str, int],
        split: bool,
    ) -> None:
        self._tiling, self._layout, self._slots = tiling, layout, slots
        self._split = split
        self._accumulators = tiling.accumulators(by_piece=split)
        pieces = max(one.pieces for one in tiling.partitions.values())
        accumulators, line = self._accumulators.number, tiling.partitions["all"].inner.most
        values = tiling.tile_room if tiling.variant.kept else line
        buffers = [(name, size) for name, (size, _) in tiling.buffers().items()]
        self.scratch = scratch.sizes(
            tiling.variant, accumulators, pieces, tiling.slices.most, values, split, buffers
        )

    def packed(self, by_piece: str | None, sums: bool) -> bytes:
        """For a launch over the tiles, or else over the pieces of the partition of this name."""
        tiling, entries = self._tiling, self._entries()
        cuts, levels = tiling.cuts, self._tile_levels()
        if by_piece:
            cuts += tiling.partitions[by_piece].cuts
            levels += self._piece_levels(by_piece)
        nests: dict[str, list[Level]] = {"segment": [], "iteration": []}
        for cut, level in zip(cuts, levels, strict=True):
            nests["segment" if sums and tiling.varies(cut.dim) else "iteration"].append(level)
        for name, partition in tiling.partitions.items():
            *sections, outer, inner = partition.cuts
            nests[name] = [*map(self._level, sections)]
            nests[name] += [self._level(outer, "outer"), self._level(inner, "inner")]
            entries[f"{name}.span"] = 1 if by_piece else partition.pieces
        return self._layout.packed(entries, nests)

    def _entries(self) -> dict[str, int]:
        tiling = self._tiling
        entries = {
            **self.scratch.entries,
            **{f"slot.{name}": slot for name, slot in self._slots.items()},
            "shares_states": int(self._split),
            "tile_size": tiling.slices.most,
            "group": tiling.columns.size,
            "slice_length": tiling.slice_length,
        }
        axes = {"slice": self._steps(tiling.slices.dim), "column": self._steps(tiling.columns)}
        for name, partition in tiling.partitions.items():
            entries[f"{name}.pieces"] = partition.pieces
            for axis, cut in (("outer", partition.outer), ("inner", partition.inner)):
                entries[f"{name}.{axis}_size"] = cut.dim.size
                entries[f"{name}.{axis}_most"] = cut.most
                axes[f"{name}.{axis}"] = self._steps(cut.dim)
            ahead = caching.distances(tiling, partition)
            axes[f"{name}.ahead"] = dict.fromkeys(self._slots, 0) | ahead
        for axis, steps in axes.items():
            entries |= {f"{axis}.{name}": step for name, step in steps.items()}
        for name, (_, steps) in tiling.buffers().items():
            for axis, step in steps.items():
                within = [f"{partition}.{axis}" for partition in tiling.partitions]
                entries[f"array.{axis}.{name}"] = axes.get(axis, axes.get(f"all.{axis}", {}))[name]
                entries |= {f"{loop}.{name}": step for loop in (axis, f"buffer.{axis}", *within)}
        return entries

    def _tile_levels(self) -> list[Level]:
        cuts, slices = self._tiling.cuts, self._tiling.slices
        levels = [self._level(cut, "first_slice" if cut is slices else None) for cut in cuts]
        # Every tile of a task has the same accumulators.
        levels = [
            Level(turns, {**steps, "state": number * self.scratch.tile, "accumulator": 0})
            for (turns, steps), number in zip(levels, _numbering(cuts), strict=True)
        ]
        return [levels[0]._replace(turns=ENDLESS), *levels[1:]]

    def _piece_levels(self, by_piece: str) -> list[Level]:
        """They number the pieces. A piece of "all" also lies in a piece of "summed"."""
        partitions = self._tiling.partitions
        steps = [{f"first.{by_piece}": number} for number in _numbering(partitions[by_piece].cuts)]
        if by_piece == "all" and "summed" in partitions:
            summed = partitions["summed"].cuts
            for step, cut, number in zip(steps, summed, _numbering(summed), strict=True):
                step["first.summed"] = number if cut.parts > 1 else 0
        return [Level(c.parts, s) for c, s in zip(partitions[by_piece].cuts, steps, strict=True)]

    def _level(self, cut: Cut, index: str | None = None) -> Level:
        """The loop over a cut's parts. `index` names the index of a part's first element."""
        steps = {name: step * cut.most for name, step in self._steps(cut.dim).items()}
        if (form := self._tiling.variant.recipe.format) and cut.dim.reduced:
            steps["out"] //= 1 + form.packed
            # Tiled scales are found by an element's index.
            blocks = 0 if form.tiled else form.blocks(cut.most)
            steps["scale_out"] = cut.dim.strides.get("scale_out", 0) * blocks
        if self._split:
            steps["accumulator"] = 0
        return Level(cut.parts, steps | ({index: cut.most} if index else {}))

    def _steps(self, dim: Dim) -> dict[str, int]:
        accumulator = self._accumulators.steps.get(self._tiling.summed_stride(dim), 0)
        return {**dict.fromkeys(self._slots, 0), **dim.strides, "accumulator": accumulator}


def _numbering(cuts: Sequence[Cut]) -> list[int]:
    """The step along each cut that counts all their parts, in C order."""
    return [math.prod(inner.parts for inner in cuts[i + 1 :]) for i in range(len(cuts))]
