"""The launches of a problem whose slices are groups. `kernel/segments.py` says how they work."""

import functools
import math
from collections.abc import Sequence

from xnorm._core import roles, threads
from xnorm._core.call import Scalars
from xnorm._core.geometry import Dim, Problem
from xnorm._core.interfaces import Program, Stream
from xnorm._host import launcher, pool, profiling
from xnorm._host.kernel import scratch, segments
from xnorm._host.kernel.lines import Access
from xnorm._host.kernel.table import ENDLESS, Counts, Level
from xnorm._host.kernel.variant import ArrayKind, CachePolicy, Family, Variant
from xnorm._host.llvm import cache, compiler
from xnorm._host.planning import tasks, tiling
from xnorm._host.planning.schedule import Launch, Schedule

RANGE_ELEMENTS = 1 << 16
"""A task's share of a tile. A group of no more stays in the cache from one round to the next."""
TILE_COLUMNS = 256
FEWEST_COLUMNS = 3
"""A vector across fewer would do less than one along the group."""


def program(problem: Problem) -> Program:
    layout = _Layout(problem)
    launch, schedules = launcher.compiled(), functools.cache(layout.schedule)

    def run(addresses: Sequence[int], scalars: Scalars, _: Stream) -> None:
        schedule = schedules(threads.own_or(problem.num_threads))
        workers = pool.workers(schedule.most_threads, problem.num_threads)
        launch((layout.kernel, schedule, workers, tuple(scalars), tuple(addresses)))

    return profiling.in_range(Program(run), problem.name)


class _Layout:
    """Which loop the vectors run along, and the table that follows from that."""

    def __init__(self, problem: Problem) -> None:
        assert problem.grouping is not None
        self._problem, self._grouping = problem, problem.grouping
        single = Dim(1, True, dict.fromkeys(problem.arguments, 0))
        *self._batches, self._slices = [d for d in problem.dims if not d.reduced] or [single]
        self._sections = [dim for dim in problem.dims if dim.reduced]
        self._others = math.prod(dim.size for dim in self._sections)

        elements, last = self._grouping.elements, problem.dims[-1] if problem.dims else single
        inside = 0 < abs(last.strides["x"]) < abs(elements.strides["x"])
        inside &= last.size >= FEWEST_COLUMNS
        family = Family.COLUMNS if inside and not last.reduced else Family.ROWS
        self._line = self._sections.pop() if inside and last.reduced else elements
        self._along = self._slices if family is Family.COLUMNS else self._line
        self._tile_size = (
            tiling.even_part(last.size, TILE_COLUMNS, 16) if self._along is self._slices else 1
        )
        self._range = max(1, RANGE_ELEMENTS // (self._tile_size * self._others))
        self._ranges = elements.size // self._range + 1  # The last has the empty groups at the end.

        arrays = tuple(
            ArrayKind(name, dtype, self._access(name, dtype.itemsize))
            for name, (_, dtype, _) in problem.arguments.items()
        )
        self._variant, order = Variant(problem.recipe, family, arrays, ()), self._grouping.order
        axis = "inner" if self._line is elements else "outer"
        lanes = next((n for n in (8, 16, 32) if last.size <= n and family is Family.COLUMNS), 0)
        grouped = segments.GroupVariant(self._variant, axis, order and order.dtype, lanes)
        self.kernel, table = cache.load(segments.generate, grouped, target=compiler.host())
        self._scratch = scratch.sizes(self._variant, 0, 1, self._tile_size, 0, shared=False)
        self._state_bytes = scratch.sizes(self._variant, 0, 1, self._tile_size, 0, shared=True).tile
        self._table = table.packed(self._entries(), self._nests())

    def schedule(self, most_threads: int) -> Schedule:
        tiles = math.prod(dim.size for dim in self._batches) * -(
            -self._slices.size // self._tile_size
        )
        count, itemsize = tiles * self._ranges, self._problem.arguments["x"].dtype.itemsize
        elements = max(self._grouping.elements.size, self._grouping.groups.size)
        x_bytes = self._problem.slice_count * self._others * elements * itemsize
        used = min(count, tasks.worth(most_threads, x_bytes, self._scratch.thread))
        *starts, size = self._scratch._replace(tile=self._state_bytes).starts(used, 2 * count, 0)
        stages = [*self._variant.stages][: None if self._ranges > 1 else 1]
        counts = Counts(0, used, 1, count, count, 0, self._slices.size, CachePolicy.PLAIN, *starts)
        launches = (Launch(self._table, counts._replace(stages=one).packed()) for one in stages)
        return Schedule(tuple(launches), used, size)

    def _access(self, name: str, itemsize: int) -> Access:
        found = tiling.access(self._along, name, itemsize, bool(roles.by_slice([name])))
        is_gathered = self._along is self._grouping.elements and self._grouping.order
        return Access.STRIDED if is_gathered and found is Access.DENSE else found

    def _entries(self) -> dict[str, int]:
        groups, elements, offsets, order = self._grouping
        arguments = {**self._problem.arguments, "offsets": offsets, "order": order or offsets}
        entries = {
            **self._scratch.entries,
            **{f"slot.{name}": argument.slot for name, argument in arguments.items()},
            "groups": groups.size,
            "elements": elements.size,
            "range": self._range,
            "ranges": self._ranges,
            "state_bytes": self._state_bytes,
            "tile_size": self._tile_size,
            "others": self._others,
            "sections": math.prod(dim.size for dim in self._sections),
            "line": self._line.size,
            "fetched": min(
                self._along.size, self._tile_size if self._along is self._slices else TILE_COLUMNS
            ),
            "all.outer_most": 0,
        }
        axes = {"group": groups, "element": elements, "slice": self._slices, "column": self._slices}
        for axis, dim in {**axes, "all.inner": self._line}.items():
            entries |= {f"{axis}.{name}": stride for name, stride in dim.strides.items()}
        return entries | {f"all.ahead.{name}": 0 for name in self._problem.arguments}

    def _nests(self) -> dict[str, list[Level]]:
        steps = {name: step * self._tile_size for name, step in self._slices.strides.items()}
        tiles = Level(
            -(-self._slices.size // self._tile_size), steps | {"first_slice": self._tile_size}
        )
        batches = [Level(dim.size, dim.strides) for dim in self._batches]
        sections = [Level(dim.size, dim.strides) for dim in self._sections]
        return {"batch": [Level(ENDLESS, {}), *batches, tiles], "section": sections}
