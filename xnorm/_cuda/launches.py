"""A file of kernels/ bound to a walk and to arrays, and its launch at any size of batch."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xnorm._core import roles
from xnorm._core.roles import ROLES, Span
from xnorm._cuda import functions, runtime, source
from xnorm._cuda.grids import WARP, Grid, ceil_div
from xnorm._cuda.job import Job
from xnorm._cuda.layouts import WIDEST_ACCESS, DeviceArray, Layouts, divisor
from xnorm._cuda.settings import Bounds
from xnorm._cuda.variant import Variant
from xnorm._cuda.walks import Walk

# Short of 2**31, because a thread's index may overshoot the end a few times over.
_MOST_32_BIT = 2**29

REGISTER = 4
"""Bytes."""

SLICES = "slices"
"""The scratch array with each slice's fields."""


class ScratchLayout(NamedTuple):
    """The offsets of what launches hand to each other. The pieces' summaries come first."""

    all_summaries: int = 0
    """How many each round has."""
    slices: int = 0
    partials: int = 0
    partial_bytes: int = 0
    """Of one piece's partial sums of one gradient."""
    size: int = 0


def padded(size: int) -> int:
    return size + -size % WIDEST_ACCESS


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int]
    block: tuple[int, int]
    shared_bytes: int
    table: bytes
    """The end of the kernel's parameter, which is the same at every call."""


Planner: TypeAlias = Callable[[int], tuple[Sequence[Launch], ScratchLayout]]
"""Takes the size of the outermost loop."""

_TABLE = struct.Struct("6q 64s 7q")
"""`Table` of kernels/tile.cuh, up to its numbers."""


class Kernel:
    """Its source is printed when a launch first needs it, and a new size seldom needs another."""

    appended = struct.Struct("")
    """What its planner adds to the parameter, after the table."""

    def __init__(
        self,
        job: Job,
        file: str,
        strategy: str,
        walk: Walk,
        bounds: Bounds,
        arrays: Mapping[str, DeviceArray],
        *,
        held: Iterable[str] = (),
        single: Iterable[str] = (),
        kept: tuple[str, ...] = (),
        shared_bytes: int = 0,
        **macros: Any,
    ) -> None:
        """`held` are inputs to load early at any cost, and `macros` further fields of `Variant`."""
        self.job, self.file, self.walk, self.bounds = job, file, walk, bounds
        self.name = f"{job.problem.name}_{strategy}_{job.problem.arguments['x'].dtype.name}"
        self.arrays, self.held, self.single = dict(sorted(arrays.items())), {*held}, sorted(single)
        self.shared_bytes, self.macros = shared_bytes, macros
        is_wide = macros.get("merges_wide", False)
        self.printing = functions.Printing(job.recipe, job.adding, kept, settles_wide=is_wide)
        self.is_resident = file in ("resident", "persistent")
        rotation = job.recipe.rotation
        self.rotates = rotation is not None and rotation.tables[0] in arrays
        if job.row and self.rotates:
            self.macros |= job.row.macros(walk)
        self.padding_threads = job.row.padding_threads if job.row and "scale_out" in arrays else 0
        self._built: dict[tuple[int, bool], tuple[Any, bytes, bytes]] = {}
        self._at_once: dict[tuple[int, bool], int] = {}

    def at_once(self, size: int, grid: Grid) -> int:
        """How many tiles the device runs together, going by the compiled kernel."""
        key = self._key(size, grid)
        if key not in self._at_once:
            kernel, block = self._built_for(size, grid)[0], self._block(grid)
            found = runtime.occupancy(
                kernel, block, self.shared_bytes, grid.cluster, self.job.device
            )
            self._at_once[key] = max(1, found)
        return self._at_once[key]

    def launch(self, size: int, grid: Grid, scratch: ScratchLayout) -> Launch:
        kernel, padding, numbers = self._built_for(size, grid)
        extent = self.walk.extent(size)
        divided_by = grid.pieces, grid.steps, grid.segment_lanes, grid.slice_units
        lanes = grid.segment_lanes if self.macros.get("shares_lanes") else grid.lanes * grid.cluster
        distance = lanes * (1 if self.walk.across else self.walk.pack)
        blocks, block = grid.tiles * grid.pieces * grid.cluster, self._block(grid)
        table = _TABLE.pack(
            *(*extent, blocks, self.job.slice_length, distance),
            b"".join(map(divisor, divided_by)),
            *(grid.ahead, grid.scale_lanes, grid.summaries, *scratch[:-1]),
        )
        blocks += ceil_div(self.padding_threads, math.prod(block) * grid.cluster) * grid.cluster
        return Launch(kernel, (blocks,), block, self.shared_bytes, padding + table + numbers)

    def _block(self, grid: Grid) -> tuple[int, int]:
        return (grid.teams, grid.lanes) if self.walk.across else (grid.lanes, grid.teams)

    def _key(self, size: int, grid: Grid) -> tuple[int, bool]:
        """All that the source takes from the size: the grain, and whether indices are wide."""
        walk, extent = self.walk, self.walk.extent(size)
        grain = math.gcd(walk.pack, extent.units if walk.across else extent.positions)
        return grain, max(*extent, grid.summaries) > _MOST_32_BIT

    def _built_for(self, size: int, grid: Grid) -> tuple[Any, bytes, bytes]:
        key = self._key(size, grid)
        if key not in self._built:
            self._built[key] = self._build(size, *key)
        return self._built[key]

    def _build(self, size: int, grain: int, wide: bool) -> tuple[Any, bytes, bytes]:
        """The kernel, and what comes before and after the table in its parameter."""
        job, layouts = self.job, Layouts(self.walk.resized(size), self.job.row, self.rotates)
        printed = "\n".join(layouts.printed(*item) for item in self.arrays.items())
        numbers, divisors = layouts.numbers, layouts.divisors
        variant = self._variant(grain, wide, len(numbers), len(divisors))
        c_types = [array.c_type for array in self.arrays.values()]
        constant = (n for n in variant.fixed if not self._differs_in_a_pack(self.arrays[n]))
        printing = self.printing._replace(shared=frozenset((*job.recipe.scalars, *constant)))
        text = source.kernel(self.file, printing, variant, c_types, printed)
        call_bytes = job.call.size
        padding = bytes(-call_bytes % 8)
        ending = struct.pack(f"{len(numbers)}q", *numbers) + b"".join(map(divisor, divisors))
        needed, most = (
            call_bytes + len(padding + ending) + _TABLE.size + self.appended.size,
            runtime.MOST_PARAMETER_BYTES,
        )
        if needed > most:
            raise ValueError(
                f"{job.problem.name}: the steps have too many operands for a CUDA kernel: with "
                f"their gradients and strides they take {needed} bytes of its {most}"
            )
        return runtime.kernel(text, self.name), padding, ending

    def _differs_in_a_pack(self, array: DeviceArray) -> bool:
        return self.walk.moves(self.walk.pack_axis, array.strides)

    def _variant(self, grain: int, wide: bool, numbers: int, divisors: int) -> Variant:
        job, recipe, arrays = self.job, self.job.recipe, self.arrays
        loads, adds = self._loads(grain), {"x", "total"} <= arrays.keys()
        first = (*recipe.added_arrays, *(name for one in recipe.rounds[:1] for name in one.reads))
        before_last = self._settling().union(first, *(one.reads for one in recipe.rounds))
        is_fixed_first = recipe.backward or not before_last.isdisjoint(loads["fixed"])
        return Variant(
            kernel_name=self.name,
            real_type=source.C_TYPES[recipe.arithmetic],
            max_threads=self.bounds.max_threads,
            min_blocks=self.bounds.min_blocks,
            packs=self.bounds.packs,
            across=self.walk.across,
            pack=self.walk.pack,
            grain=grain,
            wide_index=wide,
            addresses=len(job.slots),
            scalars=recipe.scalars,
            scalar_type=source.C_TYPES[job.adding],
            numbers=numbers,
            divisors=divisors,
            arrays=list(arrays),
            single=self.single,
            stored=[name for name in recipe.stored if name in arrays],
            summed=[name for name in recipe.summed if name in arrays],
            source=[recipe.source] if recipe.source in arrays and not adds else [],
            fields=[SLICES] if SLICES in arrays else [],
            reports=any(name in arrays for name in job.statistics),
            stores=bool(job.element_outputs),
            scaled="scale_out" in arrays,
            pads=self.padding_threads > 0,
            backward=recipe.backward,
            fixed_first=is_fixed_first or self.bounds.eager,
            drops_first="index" in first,
            scales_blocks="scale_out" in arrays and 0 < job.scale_lanes <= WARP,
            adds=adds,
            **loads,
            **self.macros,
        )

    def _settling(self) -> frozenset[str]:
        """The inputs that all lanes of a resident kernel need, to settle their slice."""
        return functions.reads(self.printing).settling if self.is_resident else frozenset()

    def _loads(self, grain: int) -> dict[str, Any]:
        """When each input is loaded: see kernels/operands.cuh."""
        walk, arrays, job = self.walk, self.arrays, self.job
        single = {*self.single} - self._settling()
        read = {SLICES, "total", *roles.inputs(job.arrays), *self.held} - {*single, "index"}
        if {"x", "total"} <= arrays.keys():
            read.remove("total")
        inputs = [name for name in arrays if name in read]
        early = [name for name in inputs if name in self.held or _is_streamed(name)]
        fixed = [
            n for n in inputs if n not in early and not walk.moves("position", arrays[n].strides)
        ]
        rest = [name for name in inputs if name not in early + fixed]
        # An array that every unit shares stays in the cache. Few kernels have registers for it.
        large = [n for n in rest if n != SLICES and walk.moves("unit", arrays[n].strides)]
        small = [n for n in rest if n not in large and self.bounds.eager]
        if SLICES in small and walk.moves(walk.pack_axis, arrays[SLICES].strides):
            small.remove(SLICES)
        early += (large + small)[: self.bounds.extra_arrays]
        late = [name for name in rest if name not in early]
        uncached = [n for n in late if n in small or (n in large and all(arrays[n].strides))]
        return {
            "fixed": fixed,
            "early": early,
            "late": late + ["index"] * ("index" in arrays),  # which takes no load
            "uncached": uncached,
            # The compiler drops unused loads by itself, and then needs fewer registers.
            "late_rounds": self._rounds_that_read({*late, "index"}) if uncached else -1,
            "late_ahead": self._late_ahead([arrays[name] for name in late], grain),
        }

    def _rounds_that_read(self, names: set[str]) -> int:
        passes = functions.reads(self.printing).passes[:-1] if self.is_resident else ()
        return sum(bool(read & names) << number for number, read in enumerate(passes))

    def _late_ahead(self, late: Sequence[DeviceArray], grain: int) -> int:
        """Ragged packs, a divided index or a second gradient's sums take the spare registers."""
        walk, late_bytes = self.walk, self.walk.pack * sum(array.itemsize for array in late)
        divides = any(len(walk.loops("position", array.strides)) > 1 for array in late)
        if not late or grain < walk.pack or divides or len(self.job.recipe.summed) > 1:
            return 0
        return self.bounds.late_registers * REGISTER // late_bytes


def _is_streamed(name: str) -> bool:
    """Whether the sums over a slice need it. dresidual is only added to dx at the end."""
    return name not in (SLICES, "dresidual") and ROLES[name].span is Span.ELEMENTS
