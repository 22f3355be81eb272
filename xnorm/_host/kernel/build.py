"""A whole kernel: it claims tasks, and runs the stages on each of their tiles."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xnorm._host.kernel.gradients import Accumulators
from xnorm._host.kernel.lines import CACHE_LINE
from xnorm._host.kernel.scratch import Scratch
from xnorm._host.kernel.stages import TileStages
from xnorm._host.kernel.table import Position, Table, TableLayout
from xnorm._host.kernel.tiles import TILES
from xnorm._host.kernel.variant import Stage, Variant
from xnorm._host.llvm import cache
from xnorm._host.llvm.code import Code
from xnorm._host.llvm.compiler import Target
from xnorm._host.llvm.vector import Vector, minimum, select


class Arguments(NamedTuple):
    """The addresses that a kernel is given, beside the number of its thread."""

    table: Vector
    counts: Vector
    numbers: Vector
    """The scalars, as doubles, and then the arrays' addresses, by slot."""
    scratch: Vector
    claims: Vector
    """Zeros, which are read only if several threads take part."""

    def stored(self) -> Vector:
        """Its own address, on the caller's stack."""
        code = self.table.code
        start = code.stack(f"[{len(self)} x ptr]")
        for i, address in enumerate(self):
            code.store(start + 8 * i, address)
        return start


@functools.cache
def compiled(variant: Variant, target: Target) -> tuple[int, TableLayout]:
    """The kernel's address, and the layout of its table."""
    address, layout = cache.load(generate, variant, target=target)
    return address, layout


def generate(variant: Variant, target: Target) -> tuple[str, TableLayout]:
    """The kernel's LLVM text, and the layout of its table."""
    return kernel_code(name_of(variant), target, functools.partial(_run_task, variant))


def name_of(variant: Variant) -> str:
    direction = "backward" if variant.recipe.backward else "forward"
    return f"xnorm_{variant.recipe.name}_{direction}_{variant.family.value}"


def kernel_code(
    name: str, target: Target, run_task: Callable[..., None]
) -> tuple[str, TableLayout]:
    """Return the same, for a kernel that calls `run_task(table, arguments, thread, task)`."""
    code = Code(name, target, "ptr", "i64")
    items, thread = code.parameters
    count = len(Arguments._fields)
    arguments = Arguments(*(code.load_invariant(items + 8 * i, "ptr") for i in range(count)))
    table = Table(arguments.table, arguments.counts)
    with _claimed_tasks(table, arguments.claims, thread) as task:
        run_task(table, arguments, thread, task)
    code.fence()
    return code.returning(code.integer(0)), table.layout


def call_values(
    variant: Variant, table: Table, arguments: Arguments
) -> tuple[dict[str, Vector], Position, Callable[[str], Vector]]:
    """Return the call's numbers, its arrays' starts, and what gives any slot's start by name."""
    numbers, code, names = arguments.numbers, arguments.numbers.code, variant.recipe.scalars
    scalars = {name: code.load_invariant(numbers + 8 * i, "double") for i, name in enumerate(names)}

    def address_of(name: str) -> Vector:
        if name == "index":
            return Vector(code, "ptr", 1, "null")
        return code.load_invariant(numbers + 8 * len(names) + table[f"slot.{name}"] * 8, "ptr")

    return scalars, {name: address_of(name) for name, _, _ in variant.arrays}, address_of


@contextmanager
def _claimed_tasks(table: Table, claims: Vector, thread: Vector) -> Iterator[Vector]:
    """A loop over the tasks that this thread wins.

    Each thread has a share of adjacent tasks, so that threads meet in no page or cache line. When
    its own share is done it helps with the next, so one that is late or absent holds no one up.
    The counters of the claims on each share are a cache line apart.
    """
    code, threads = thread.code, table.counts.threads
    tasks = table.counts.segments * table.counts.blocks
    with code.loop(thread, thread + threads) as turn:
        share = turn % threads
        first, stop = share * tasks // threads, (share + 1) * tasks // threads
        task = code.variable(first - 1)

        def claim() -> Vector:
            task.add(1)
            with code.when(threads > 1):
                task.set(first + code.fetch_add(claims + share * CACHE_LINE, 1))
            more: Vector = task.get() < stop
            return more

        with code.repeat(claim):
            # A last pass of its own starts with what the pass before it has left in the cache.
            backwards = table.counts.stages == Stage.APPLY
            yield select(backwards, first + stop - 1 - task.get(), task.get())


def _run_task(
    variant: Variant, table: Table, arguments: Arguments, thread: Vector, task: Vector
) -> None:
    """A task is a block of one segment's iterations."""
    code, recipe, counts = task.code, variant.recipe, table.counts
    scratch = Scratch(variant, table, arguments.scratch, thread)
    scalars, origin, _ = call_values(variant, table, arguments)
    partitions = ("measured", "all", *["summed"] * bool(recipe.summed))
    indices = ("first_slice", "state", *(f"first.{name}" for name in partitions))
    origin |= dict.fromkeys(indices, code.integer(0))

    segment, block = task // counts.blocks, task % counts.blocks
    first, stop = (i * counts.iterations // counts.blocks for i in (block, block + 1))
    accumulators = Accumulators(variant, scratch) if recipe.summed else None
    if accumulators is not None:
        origin = table.reached(origin, "segment", segment) | {"accumulator": code.integer(0)}
        sums, alone = table.runs(Stage.APPLY | Stage.MERGE_GRADIENTS), counts.blocks == 1
        with code.when(sums):
            accumulators.clear()
            accumulators.merge(segment * counts.merged, (segment + 1) * counts.merged)

    with code.loop(first, stop) as iteration:
        position = table.reached(origin, "iteration", iteration)
        size = minimum(counts.slices - position.pop("first_slice"), table["tile_size"])
        first_pieces = {name: position.pop(f"first.{name}") for name in partitions}
        state = scratch.state(position.pop("state"), table["shares_states"] != 0)
        tile = TILES[variant.family](variant, table, position, size, scratch, scalars)
        stages = TileStages(tile, first_pieces, state)
        stages.run(accumulators)
        if accumulators is not None:
            with code.when(sums & alone & (iteration == stop - 1)):
                stages.store_gradients(accumulators)

    if accumulators is not None:
        with code.when(sums & ~alone):
            accumulators.set_aside(task)
