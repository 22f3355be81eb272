"""The tasks of one call, built a layer at a time."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef

from xnorm._core.call import Array
from xnorm._distributed.dask import tasks
from xnorm._distributed.dask.chunking import Chunking, Index, Placing
from xnorm._distributed.dask.merging import merged
from xnorm._distributed.stages import Merging, Stage, in_turn

FAN_IN = 8
"""How many partial results one task of a reduction takes."""


class Source(NamedTuple):
    """A layer of tasks or a Dask array, by its name."""

    name: str
    placing: Placing


def source_of(chunking: Chunking, array: Array, placing: Placing) -> tuple[Array, Source]:
    """Return any input as a Dask array that has a block for each piece."""
    chunks = chunking.chunks(placing)
    array = array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks)
    return array, Source(array.name, placing)


class TaskGraph:
    """The tasks of one kernel, on the pieces of its chunking."""

    def __init__(self, chunking: Chunking, name: str, inputs: Iterable[Array]) -> None:
        self._chunking, self._name = chunking, name
        self._graph = HighLevelGraph.merge(*(array.dask for array in inputs))
        self._shape = tuple(map(sum, chunking.sizes))

    def staged(
        self,
        stages: Sequence[Stage],
        inputs: Mapping[str, Source],
        over: Collection[int],
        reading: tasks.Reading,
    ) -> dict[str, Source]:
        """Return the layer that has each piece's part of each output."""
        slices = tuple(1 if label in over else size for label, size in enumerate(self._shape))

        def on_pieces(
            stage: Stage, own: dict[str, Source], merged: list[Source]
        ) -> dict[str, Source]:
            layer = self._each_piece(stage, own, merged, reading)
            names = [*stage.gives, *["summary"] * bool(stage.merging)]
            return {name: self._field(layer, name) for name in names}

        merge = functools.partial(self._merged, slices=Placing.by_labels(slices))
        return in_turn(stages, inputs, on_pieces, merge, [])

    def array(self, parts: Source, placing: Placing, meta: Array, is_summed: bool) -> Array:
        """Return an output. The pieces that share a block agree on it, unless it is their sum."""
        chunking, layer, found = self._chunking, f"all_{parts.name}", []
        if is_summed:
            parts = self._reduced(tasks.added, parts, Placing.by_labels(placing.aligned))
        chunks = chunking.chunks(placing)
        for block, (piece, *_) in self._pieces_by_block(placing).items():
            extent, ref = chunking.extent(piece, placing.aligned), self._ref(parts, piece)
            found.append(Task((layer, *block), tasks.finished, ref, extent, placing, meta.dtype))
        self._add(layer, found, [parts.name])
        return da.Array(self._graph.cull_layers([layer]), layer, chunks, meta=meta)

    def _each_piece(
        self,
        stage: Stage,
        arrays: Mapping[str, Source],
        merged: list[Source],
        reading: tasks.Reading,
    ) -> str:
        chunking, layer = self._chunking, f"{stage.name}_of_{self._name}"
        axes = {name: source.placing.axes for name, source in arrays.items()}
        run = functools.partial(tasks.on_blocks, stage, reading, axes)

        def task(piece: Index) -> Task:
            blocks = List(*[self._ref(source, piece) for source in arrays.values()])
            shapes = tuple(chunking.extent(piece, one.placing.aligned) for one in arrays.values())
            box = chunking.start(piece), chunking.extent(piece)
            summaries = [self._ref(source, piece) for source in merged]
            return Task((layer, *piece), run, blocks, shapes, *box, *summaries)

        sources = [source.name for source in (*arrays.values(), *merged)]
        return self._add(layer, map(task, chunking.pieces()), sources)

    def _field(self, source: str, name: str) -> Source:
        """Return a layer that takes one result from each piece's, and lets the rest go."""
        layer = f"{name}_of_{source}"
        found = (
            Task((layer, *piece), operator.getitem, TaskRef((source, *piece)), name)
            for piece in self._chunking.pieces()
        )
        return Source(self._add(layer, found, [source]), Placing.by_labels(self._shape))

    def _merged(self, merging: Merging, parts: Source, slices: Placing) -> Source:
        return self._reduced(functools.partial(merged, merging), parts, slices)

    def _reduced(self, combine: Callable[..., Any], parts: Source, placing: Placing) -> Source:
        """Return a layer that combines each block's pieces, in a tree set by the chunks alone."""
        layer, found = f"merged_{parts.name}", list[Task]()
        for block, pieces in self._pieces_by_block(placing).items():
            refs = [self._ref(parts, piece) for piece in pieces]
            while len(refs) > FAN_IN:
                groups = [refs[start : start + FAN_IN] for start in range(0, len(refs), FAN_IN)]
                refs = []
                for group in groups:
                    found.append(Task((f"tree_{layer}", len(found)), combine, *group))
                    refs.append(TaskRef(found[-1].key))
            found.append(Task((layer, *block), combine, *refs))
        return Source(self._add(layer, found, [parts.name]), placing)

    def _ref(self, source: Source, piece: Index) -> TaskRef:
        return TaskRef((source.name, *self._chunking.block(piece, source.placing)))

    def _pieces_by_block(self, placing: Placing) -> dict[Index, list[Index]]:
        pieces = defaultdict(list)
        for piece in self._chunking.pieces():
            pieces[self._chunking.block(piece, placing)].append(piece)
        return pieces

    def _add(self, layer: str, found: Iterable[Task], sources: Iterable[str]) -> str:
        added = MaterializedLayer({task.key: task for task in found})
        self._graph = HighLevelGraph(
            {**self._graph.layers, layer: added}, {**self._graph.dependencies, layer: set(sources)}
        )
        return layer
