"""Groups whose elements lie in chunks.

The chunks cut the elements into *parts*. A part knows only the groups that it holds, numbered from
0, and its tasks take and give a value for each of those. Between kernels, an array with a value for
each group lies in *bands* of consecutive groups. A group's values travel only between its band and
its parts.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import array_api_compat as compat
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from xnorm._core.call import Array, Shape
from xnorm._core.graph_function import GraphFunction
from xnorm._core.grouping import BOUNDARY
from xnorm._distributed.dask.chunking import Chunking, Index, Placing
from xnorm._distributed.dask.merging import merged
from xnorm._distributed.dask.task_graph import FAN_IN, Source, TaskGraph
from xnorm._distributed.dask.tasks import Reading
from xnorm._distributed.stages import Merging, Stage
from xnorm._graph.nodes import OFFSETS, ORDER

Places: TypeAlias = NDArray[np.intp]


class _Link(NamedTuple):
    """The groups that a block gives to another, by their rising places in each."""

    source: int
    taken: Places
    target: int
    placed: Places


class Parts:
    """A function's groups, as its chunks cut them."""

    def __init__(
        self, function: GraphFunction, whole: Chunking, arrays: Mapping[str, Array]
    ) -> None:
        assert function.graph.grouped
        self.by = by = function.graph.grouped
        self.tied = tuple(map(sorted(function.sizes).index, (BOUNDARY, by.group, by.element)))
        """The places of the offsets', the groups' and the elements' labels."""
        offsets, order = (_on_host(arrays.get(name)) for name in (OFFSETS, ORDER))
        lengths = whole.sizes[self.tied[2]]
        self.token = tokenize(lengths, offsets, order, by)
        sizes, starts = np.diff(offsets), np.cumsum((0, *lengths))
        codes = np.repeat(np.arange(count := len(sizes)), sizes)
        parts = np.repeat(np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths))), lengths)
        if order is not None:
            by_part = np.argsort(parts[order], kind="stable")
            codes, order = codes[by_part], (order[by_part] - starts[parts]).astype(order.dtype)

        # An empty group has statistics too, so some part must hold it.
        empty = np.flatnonzero(sizes == 0)
        empty_in = np.split(empty, np.searchsorted(offsets[empty], starts[1:-1]))
        self._held, own_offsets = list[Places](), []
        for own, more in zip(np.split(codes, starts[1:-1]), empty_in, strict=True):
            held = np.concatenate([own[np.flatnonzero(np.diff(own, prepend=-1))], more])
            self._held.append(np.sort(held, kind="stable"))
            own_offsets.append(np.searchsorted(own, np.append(self._held[-1], np.int64(count))))
        self.counts, ends = tuple(map(len, self._held)), tuple(map(len, own_offsets))
        self.offsets = da.from_array(np.concatenate(own_offsets, dtype=np.int64), (ends,))
        self.order = None if order is None else da.from_array(order, (lengths,))

        first, last = np.zeros((2, count), np.intp)
        for part, (held, mirrored) in enumerate(zip(self._held, self._held[::-1], strict=True)):
            last[held], first[mirrored] = part, len(lengths) - 1 - part
        labelled = count - by.has_rest
        self.uncut = {by.element} if (first == last)[:labelled].all() else set()
        """The elements' label, if each group lies in one part."""
        self._starts = _band_starts(first, last, max(*lengths, 1), labelled)
        bands = tuple(np.diff(self._starts, append=count).tolist())
        self.whole = Chunking(_with(whole.sizes, {self.tied[1]: bands}))

    @functools.cached_property
    def to_bands(self) -> list[_Link]:
        links = []
        for part, held in enumerate(self._held):
            bands = np.searchsorted(self._starts, held, "right") - 1
            starts = np.flatnonzero(np.diff(bands, prepend=-1)).tolist() or [0]
            for a, b in itertools.pairwise([*starts, len(held)]):
                band = int(bands[a:b].max(initial=0))
                links.append(_Link(part, np.arange(a, b), band, held[a:b] - self._starts[band]))
        return links

    @functools.cached_property
    def once_to_bands(self) -> list[_Link]:
        """The links that suffice, where all parts that have a group agree on it."""
        is_known, links = np.zeros(sum(self.whole.sizes[self.tied[1]]), bool), list[_Link]()
        for link in self.to_bands:
            groups = link.placed + self._starts[link.target]
            if not (links and is_known[groups].all()):
                is_known[groups] = True
                links.append(link)
        return links

    @functools.cached_property
    def to_merge(self) -> list[_Link]:
        """Each part keeps its unlabelled elements apart, or all parts would wait for each other."""
        rest = len(self._starts) - self.by.has_rest
        return [
            link._replace(target=rest + link.source) if link.target == rest else link
            for link in self.to_bands
        ]


def _band_starts(first: Places, last: Places, width: int, labelled: int) -> Places:
    """Return each band's first group, given each group's first and last part.

    A band also ends where sorted labels reach a new part, so that only neighbours wait for it.
    """
    first, last = np.maximum.accumulate(first), np.maximum.accumulate(last)
    moved_on = np.flatnonzero((first[1:] > first[:-1]) & (first[1:] >= last[:-1])) + 1
    starts = {0, *range(0, labelled, width), *moved_on.tolist(), *range(labelled, len(first))}
    return np.array(sorted(starts))


def _back(links: Sequence[_Link]) -> list[_Link]:
    return [_Link(target, placed, source, taken) for source, taken, target, placed in links]


@dataclass(frozen=True)
class _PartChunking(Chunking):
    """The pieces of a kernel over groups. Each has its part's groups, and their offsets."""

    tied: Index

    def pieces(self) -> Iterator[Index]:
        *following, element = self.tied
        for piece in Chunking(_with(self.sizes, dict.fromkeys(following, (1,)))).pieces():
            yield _with(piece, dict.fromkeys(following, piece[element]))


class PartTaskGraph(TaskGraph):
    """The tasks of a kernel over groups. Its inputs and outputs lie in bands."""

    def __init__(
        self, parts: Parts, chunking: Chunking, name: str, inputs: Sequence[Array]
    ) -> None:
        boundary, self._group, element = parts.tied
        own = {OFFSETS: (parts.offsets, boundary), ORDER: (parts.order, element)}
        own = {n: pair for n, pair in own.items() if pair[0] is not None}
        sizes = _with(
            chunking.sizes, {boundary: parts.offsets.chunks[0], self._group: parts.counts}
        )
        arrays = [*inputs, *[array for array, _ in own.values()]]
        super().__init__(_PartChunking(sizes, parts.tied), f"{name}-{parts.token}", arrays)
        self._parts, self._banded, single = parts, chunking, (1,) * len(sizes)
        self._own = {
            n: Source(array.name, Placing(_with(single, {label: array.size}), ((label,),)))
            for n, (array, label) in own.items()
        }

    def staged(
        self,
        stages: Sequence[Stage],
        inputs: Mapping[str, Source],
        over: Collection[int],
        reading: Reading,
    ) -> dict[str, Source]:
        own = {name: self._in_parts(source) for name, source in inputs.items()}
        return super().staged(stages, own | self._own, [*over, self._parts.tied[0]], reading)

    def array(self, parts: Source, placing: Placing, meta: Array, is_summed: bool) -> Array:
        if (self._group,) not in placing.axes:
            return super().array(parts, placing, meta, is_summed)
        own = self._local(placing)
        found = Source(super().array(parts, own, meta, is_summed).name, own)
        layer = self._moved(found, "bands", self._parts.once_to_bands).name
        return da.Array(
            self._graph.cull_layers([layer]), layer, self._banded.chunks(placing), meta=meta
        )

    def _merged(self, merging: Merging, parts: Source, slices: Placing) -> Source:
        found = super()._merged(merging, parts, slices)
        if self._parts.uncut:
            return found
        found = self._moved(found, "bands", self._parts.to_merge, merging)
        return self._moved(found, "parts", _back(self._parts.to_merge), merging)

    def _in_parts(self, source: Source) -> Source:
        if (self._group,) not in source.placing.axes:
            return source
        own = source._replace(placing=self._local(source.placing))
        return self._moved(own, "parts", _back(self._parts.to_bands))

    def _local(self, placing: Placing) -> Placing:
        return placing._replace(
            aligned=_with(placing.aligned, {self._group: self._shape[self._group]})
        )

    def _moved(
        self, source: Source, kind: str, links: Sequence[_Link], merging: Merging | None = None
    ) -> Source:
        layer = f"{kind}_of_{source.name}-{self._parts.token}"
        grid = tuple(map(len, self._chunking.chunks(source.placing)))
        found = _exchange(
            source.name, grid, source.placing.axes.index((self._group,)), links, layer, merging
        )
        return source._replace(name=self._add(layer, found, [source.name]))


def _exchange(
    source: str,
    grid: Shape,
    place: int,
    links: Sequence[_Link],
    name: str,
    merging: Merging | None,
) -> Iterator[Task]:
    """Yield the tasks that make new blocks along one `place` of a grid."""
    axis = place + bool(merging)  # A summary's fields lie along a further, first axis.
    by_target, numbers = defaultdict(list), itertools.count()
    for link in links:
        by_target[link.target].append(link)
    take, join = functools.partial(_taken, axis), functools.partial(_joined, axis, merging)
    for block in np.ndindex(*grid[:place], *grid[place + 1 :]):
        before, after = block[:place], block[place:]
        for target, own in by_target.items():
            level = [
                Task(
                    (f"share_{name}", next(numbers)),
                    take,
                    TaskRef((source, *before, i, *after)),
                    taken,
                    placed,
                )
                for i, taken, _, placed in own
            ]
            while level[1:]:
                yield from level
                refs = [TaskRef(task.key) for task in level]
                level = [
                    Task((f"join_{name}", next(numbers)), join, *refs[i : i + FAN_IN])
                    for i in range(0, len(refs), FAN_IN)
                ]
            yield Task((name, *before, target, *after), _values, level[0])


class _Share(NamedTuple):
    """The values of some of a block's groups."""

    places: Places
    values: Array


def _taken(axis: int, block: Array, taken: Places, placed: Places) -> _Share:
    is_all = len(taken) == block.shape[axis]
    return _Share(placed, block if is_all else block.take(taken, axis))


def _joined(axis: int, merging: Merging | None, *shares: _Share) -> _Share:
    """Return the shares together. The values of a group that several have are merged, or alike."""
    every, values = np.concatenate([one.places for one in shares]), [one.values for one in shares]
    xp = compat.array_namespace(*values)
    if (np.diff(every) > 0).all():
        return _Share(every, xp.concat(values, axis=axis))
    if merging and all(np.array_equal(one.places, shares[0].places) for one in shares):
        return _Share(shares[0].places, merged(merging, *values))
    order = np.argsort(every, kind="stable")
    firsts = np.flatnonzero(np.diff(every[order], prepend=-1))
    together = xp.concat(values, axis=axis)
    found, holders = together.take(order[firsts], axis), np.diff(firsts, append=len(every))
    if not merging:
        return _Share(every[order[firsts]], found)
    for later in range(1, holders.max()):
        own = np.flatnonzero(holders > later)
        pair = found.take(own, axis), together.take(order[firsts[own] + later], axis)
        found[(*[slice(None)] * axis, own)] = merged(merging, *pair)
    return _Share(every[order[firsts]], found)


def _values(share: _Share) -> Array:
    return share.values


def _with(values: tuple[Any, ...], changed: Mapping[int, Any]) -> tuple[Any, ...]:
    return tuple(changed.get(i, v) for i, v in enumerate(values))


def _on_host(array: Array) -> Any:
    return array.get() if compat.is_cupy_array(array) else array
