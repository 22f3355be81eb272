"""The task graph of one call, built a layer at a time."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import array_api_compat as compat
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef

from xnorm._core.call import Array, Shape
from xnorm._distributed.dask.chunking import Chunking, Index

Source: TypeAlias = tuple[str, Shape]
"""The name of a layer or of a Dask array, and the aligned shape by which pieces find its blocks."""

FAN_IN = 8
"""How many partial results one task of a reduction takes."""


class Graph:
    """Each layer of tasks is known by its name."""

    def __init__(self, chunking: Chunking, name: str, inputs: Iterable[Array]) -> None:
        self._chunking, self._name = chunking, name
        self._graph = HighLevelGraph.merge(*(array.dask for array in inputs))

    def each_piece(
        self,
        label: str,
        task: Callable[..., Any],
        arrays: Mapping[str, Source],
        others: Sequence[Source],
    ) -> str:
        """A layer of `task(blocks, shapes by name, first index, *others)` for each piece."""
        sources = [*arrays.values(), *others]
        blocks = {shape: self._chunking.blocks(shape) for _, shape in sources}

        def arguments(piece: Index) -> tuple[Any, ...]:
            extent = self._chunking.extent(piece)
            refs = [TaskRef((name, *blocks[shape][piece])) for name, shape in sources]
            shapes = {key: tuple(map(min, shape, extent)) for key, (_, shape) in arrays.items()}
            first_index = self._chunking.first_index(piece)
            return List(*refs[: len(arrays)]), shapes, first_index, *refs[len(arrays) :]

        layer = self._layer(label)
        tasks = (
            Task((layer, *piece), task, *arguments(piece)) for piece in self._chunking.pieces()
        )
        return self._add(layer, tasks, [name for name, _ in sources])

    def field(self, source: str, name: str) -> str:
        """A layer that takes one result from each piece's dictionary, and lets the rest go."""
        layer = self._layer(f"{name}_part")
        tasks = (
            Task((layer, *piece), operator.getitem, TaskRef((source, *piece)), name)
            for piece in self._chunking.pieces()
        )
        return self._add(layer, tasks, [source])

    def reduced(
        self, label: str, combine: Callable[..., Any], source: str, aligned: Shape
    ) -> Source:
        """A layer that combines the pieces of each block, in a tree set by the chunks alone."""
        layer = self._layer(label)
        tasks: list[Task] = []
        for block, pieces in self._pieces_by_block(aligned).items():
            refs = [TaskRef((source, *piece)) for piece in pieces]
            while len(refs) > FAN_IN:
                groups = [refs[start : start + FAN_IN] for start in range(0, len(refs), FAN_IN)]
                refs = []
                for group in groups:
                    tasks.append(Task((f"tree_{layer}", len(tasks)), combine, *group))
                    refs.append(TaskRef(tasks[-1].key))
            tasks.append(Task((layer, *block), combine, *refs))
        return self._add(layer, tasks, [source]), aligned

    def picked(self, source: str, name: str, aligned: Shape, meta: Array) -> Array:
        """The output of this name. Pieces that share a block agree on it, so the first serves."""
        first = {block: pieces[0] for block, pieces in self._pieces_by_block(aligned).items()}
        return self._array(name, self.field(source, name), first, aligned, meta)

    def summed(self, source: str, name: str, aligned: Shape, meta: Array) -> Array:
        """The output of this name, summed over the pieces that share a block."""
        sums, _ = self.reduced(f"{name}_sum", added, self.field(source, name), aligned)
        blocks = {block: block for block in self._pieces_by_block(aligned)}
        return self._array(name, sums, blocks, aligned, meta)

    def _array(
        self, label: str, source: str, origins: Mapping[Index, Index], aligned: Shape, meta: Array
    ) -> Array:
        layer, chunks = self._layer(label), self._chunking.chunks(aligned)
        tasks = []
        for block, origin in origins.items():
            shape = tuple(map(operator.getitem, chunks, block))
            ref = TaskRef((source, *origin))
            tasks.append(Task((layer, *block), _finished, ref, shape, meta.dtype))
        self._add(layer, tasks, [source])
        return da.Array(self._graph.cull_layers([layer]), layer, chunks, meta=meta)

    def _pieces_by_block(self, aligned: Shape) -> dict[Index, list[Index]]:
        pieces = defaultdict(list)
        for piece, block in self._chunking.blocks(aligned).items():
            pieces[block].append(piece)
        return pieces

    def _layer(self, label: str) -> str:
        return f"{label}_of_{self._name}"

    def _add(self, layer: str, tasks: Iterable[Task], sources: Iterable[str]) -> str:
        added = MaterializedLayer({task.key: task for task in tasks})
        self._graph = HighLevelGraph(
            {**self._graph.layers, layer: added}, {**self._graph.dependencies, layer: set(sources)}
        )
        return layer


@np.errstate(all="ignore")
def added(*parts: Array) -> Array:
    xp = compat.array_namespace(*parts)
    return xp.sum(xp.stack(parts), axis=0, dtype=xp.float64)


@np.errstate(all="ignore")
def _finished(block: Array, shape: Shape, dtype: Any) -> Array:
    return block.reshape(shape).astype(dtype, copy=False)
