"""How a problem is cut: into tiles of slices, and each slice into pieces.

The pieces depend on a slice's own shape alone, so its bits depend on no batch or thread count.
"""

import math
from collections.abc import Sequence

from xnorm._core import roles
from xnorm._core.geometry import Dim, Problem, continues, merged
from xnorm._graph.recipe import Recipe
from xnorm._host.kernel.lines import Access
from xnorm._host.kernel.variant import ArrayKind, Family, Variant
from xnorm._host.planning import strides
from xnorm._host.planning.cuts import Cut, Partition, Tiling

SHORT_SLICE = 16
"""Below this length, a slice's own vectors would be mostly tail."""
FEW_COLUMNS = 8
WIDEST_GROUP = 256
COLUMNS_PER_LINE = 4
"""To spread fields over so many columns costs what it does to start a row's line."""

ROW_PIECE = 16384
"""Elements. A piece may be measured again, and should then still be in the cache."""
COLUMN_PIECE = 512
"""Lines."""

ROW_TILE_BYTES = 16 << 10
COLUMN_TILE_BYTES = 128 << 10
BUFFER_BYTES = 640 << 10
"""For a tile's transposed arrays, if that leaves it `FEWEST_TRANSPOSED` slices."""
FEWEST_TRANSPOSED = 16
MOST_BUFFER_BYTES = 8 << 20
"""A call that would need more transposes nothing."""

MOST_ACCUMULATORS = 1 << 17
"""Gradients with more elements to a tile are summed piece by piece."""
MOST_KEPT = 2
"""How many costly values an element keeps. More would push a tile out of the cache."""
ENOUGH_TASKS = 8
"""Gradients that make fewer tasks of whole tiles are also summed piece by piece."""


def tile(problem: Problem) -> Tiling:
    tiling = _tiled(problem)
    tiling = _with_buffers(problem, tiling) or tiling
    return tiling._replace(variant=tiling.variant._replace(kept=_kept(tiling)))


def _tiled(problem: Problem) -> Tiling:
    (recipe, by_slice), arguments = _by_slice(problem), problem.arguments
    by_element = [name for name in roles.by_element(arguments) if name not in by_slice]
    single = Dim(1, True, dict.fromkeys(arguments, 0))
    *batches, slices = [dim for dim in problem.dims if not dim.reduced] or [single]
    reduced = [dim for dim in problem.dims if dim.reduced]

    family = _family(problem, by_element)
    columns = reduced.pop() if family is Family.GROUPS else slices._replace(size=1)
    most = ROW_PIECE if family is Family.ROWS else COLUMN_PIECE
    partitions = {
        "measured": _partition([single, single, *merged(reduced, recipe.measured_arrays)], most),
        "all": _partition([single, single, *reduced], most),
    }
    if recipe.by_rows:
        *others, rows, row = single, *reduced
        part = _part_of_row(recipe, row.size, most if family is Family.ROWS else 1)
        lines = Cut(rows, even_part(rows.size, max(1, most // part), 1))
        partitions["all"] = Partition(others, lines, Cut(row, part))
    if recipe.summed:
        *sections, outer, inner = (
            cut if cut.dim.strides[recipe.summed[0]] else Cut(single, 1)
            for cut in partitions["all"].cuts
        )
        partitions["summed"] = Partition([cut.dim for cut in sections], outer, inner)
    along = partitions["all"].inner.dim if family is Family.ROWS else columns
    arrays = tuple(
        ArrayKind(name, dtype, access(along, name, dtype.itemsize, name in by_slice))
        for name, (_, dtype, _) in arguments.items()
    )
    length, itemsize = problem.slice_length, arguments[recipe.source].dtype.itemsize
    cut = Cut(slices, _tile_size(problem, family, slices, columns.size, length * itemsize))
    x_bytes = problem.slice_count * length * itemsize
    # Wide elements that are also written wait for memory, which only unrolled bands keep busy.
    banded = family is not Family.ROWS and (recipe.is_light or itemsize <= 2 or not recipe.stored)
    # Along one line, four steps share a draw of random numbers.
    banded &= ("index", Access.DENSE) not in [(name, way) for name, _, way in arrays]
    spaced = strides.spaced(problem, along)
    banded &= bool(recipe.rounds or recipe.summed or not spaced)  # Else its lines share nothing.
    descending = tuple(name for name in by_element if partitions["all"].inner.dim.strides[name])
    variant = Variant(recipe, family, arrays, descending if banded else (), spaced=spaced)
    if family is Family.COLUMNS and length < SHORT_SLICE and recipe.rounds:
        dense = [n for n in variant.by_slice if slices.strides[n] == arguments[n].dtype.itemsize]
        variant = variant._replace(dense_by_slice=tuple(dense))
    return Tiling(variant, batches, cut, columns, partitions, length, x_bytes, itemsize)


def _with_buffers(problem: Problem, tiling: Tiling) -> Tiling | None:
    """Return the tiling in which the arrays that cross the lines are transposed, if any can be.

    Each slice keeps its lines and pieces, and so its bits.
    """
    variant, slices, (_, outer, inner) = tiling.variant, tiling.slices, tiling.partitions["all"]
    rows, kept = variant.family is Family.ROWS, [*tiling.batches, slices.dim]
    if not rows:
        across = {"inner": inner.dim, "outer": outer.dim}
        crossing = strides.crossing(problem, tiling.columns, across)
    else:
        if problem.dims and problem.dims[-1].reduced:
            slices = slices._replace(dim=strides.tile_axis(problem, inner.dim, kept))
        crossing = strides.crossing(problem, inner.dim, {"slice": slices.dim, "outer": outer.dim})
    walks = [
        [(cut.dim.size, cut.most) for cut in (one.outer, one.inner)]
        + [dim.size for dim in one.sections if dim.size > 1]
        for one in (tiling.partitions["measured"], tiling.partitions["all"])
    ]
    if walks[0] != walks[1] and variant.recipe.rounds:  # A buffer has one layout for all passes.
        crossing = {n: a for n, a in crossing.items() if n not in variant.recipe.measured_arrays}
    if not crossing:
        return None

    arrays = [a._replace(access=Access.DENSE) if a.name in crossing else a for a in variant.arrays]
    tiling = tiling._replace(
        variant=variant._replace(arrays=tuple(arrays), transposed=(*crossing.items(),)),
        batches=[dim for dim in kept if dim is not slices.dim],
        slices_lead=slices.dim is problem.dims[0],
    )

    def buffered(most: int) -> int:
        buffers = tiling._replace(slices=Cut(slices.dim, most)).buffers()
        return sum(size for size, _ in buffers.values())

    def is_large(most: int) -> bool:
        accumulators = tiling._replace(slices=Cut(slices.dim, most)).accumulators(by_piece=True)
        return buffered(most) > BUFFER_BYTES or accumulators.number > MOST_ACCUMULATORS

    # A tile shrinks to stay in the cache, but still fills the arrays' cache lines.
    fewest = -(-FEWEST_TRANSPOSED // tiling.columns.size)
    if rows and "slice" not in crossing.values():
        fewest = -(-fewest // outer.most)
    most = variant.family.capacity if rows else slices.most
    while most >= 2 * fewest and is_large(most):
        most //= 2
    if not tiling.slices_lead:
        most = even_part(slices.dim.size, most, fewest)
    fits = buffered(most) <= MOST_BUFFER_BYTES
    return tiling._replace(slices=Cut(slices.dim, most)) if fits else None


def _by_slice(problem: Problem) -> tuple[Recipe, set[str]]:
    """Return the recipe that does the least for each element, and the arrays that no line walks."""
    recipe, dims = problem.recipe, problem.dims
    constant = [n for n in recipe.arrays if not any(d.strides[n] for d in dims if d.reduced)]
    own = [n for n in recipe.summed if all(d.reduced == (d.strides[n] == 0) for d in dims)]
    recipe, folded = recipe.by_slices(constant, own)
    return recipe, folded.union(roles.by_slice(problem.arguments))


def _kept(tiling: Tiling) -> tuple[str, ...]:
    """Return the values to keep. One thread must take a tile through all passes, in one order."""
    recipe, family, *_ = tiling.variant
    whole = tiling.partitions["all"]
    if family is not Family.ROWS or tiling.tile_room > MOST_ACCUMULATORS:
        return ()
    segments = math.prod(cut.parts for cut in tiling.cuts if tiling.varies(cut.dim))
    if whole.pieces > 1 and segments < ENOUGH_TASKS:
        return ()
    walks = {
        name: [(cut.dim.size, cut.most) for cut in partition.cuts if cut.dim.size > 1]
        for name, partition in tiling.partitions.items()
    }
    alike = [walks[tiling.variant.partition(one)] == walks["all"] for one in recipe.rounds]
    # A round reads back what an earlier one has kept, so none may walk in another order after it.
    rounds = [one for i, one in enumerate(recipe.rounds) if all(alike[i:])]
    return tuple(name for one in rounds for name in one.keeps)[:MOST_KEPT]


def _family(problem: Problem, by_element: Sequence[str]) -> Family:
    dims = problem.dims
    if (recipe := problem.recipe).by_rows:
        # Pairs, packed bytes and tiles of scales all lie along a row.
        form = None if recipe.rotation else recipe.format
        if form is None or form.packed or form.tiled or len(dims) < 2:
            return Family.ROWS
        across, along = (abs(dim.strides[recipe.source]) for dim in dims[-2:])
        wide = dims[-2].size >= FEW_COLUMNS
        return Family.COLUMNS if wide and 0 < across < along else Family.ROWS
    one_vector = problem.slice_length == 8 and dims[-1].reduced and dims[-1].size == 8
    if problem.slice_length < SHORT_SLICE and not one_vector:
        return Family.COLUMNS
    if not dims[-1].reduced:
        # Going by the source alone, so that no other array's layout changes the bits.
        columns = merged(dims, [problem.recipe.source])[-1].size
        return Family.COLUMNS if columns >= FEW_COLUMNS else Family.ROWS
    if len(dims) > 2 and not dims[-2].reduced and any(dim.reduced for dim in dims[:-2]):
        size, _, strides = dims[-1]
        lines = problem.slice_length // size
        widest = min(WIDEST_GROUP, max(SHORT_SLICE, COLUMNS_PER_LINE * lines))
        if size <= widest and continues(dims[-2], size, strides, by_element):
            return Family.GROUPS
    return Family.ROWS


def _partition(dims: Sequence[Dim], most: int) -> Partition:
    *sections, outer, inner = dims
    inner_most = even_part(inner.size, most, 32)
    outer_most = even_part(outer.size, max(1, most // inner_most), 1)
    return Partition(sections, Cut(outer, outer_most), Cut(inner, inner_most))


def _part_of_row(recipe: Recipe, width: int, most: int) -> int:
    """How many of a row's elements make a piece: all of its pairs, or else whole blocks."""
    block = recipe.format.block if recipe.format and not recipe.rotation else 0
    return even_part(width, max(most, block), block) if block else width


def even_part(size: int, most: int, multiple: int) -> int:
    """The size of the fewest, nearly equal parts; a multiple of `multiple` if `most` allows."""
    unit = multiple if most >= multiple else 1
    units = -(-size // unit)
    parts = -(-units // (most // unit))
    return min(size, -(-units // parts) * unit)


def access(along: Dim, name: str, itemsize: int, by_slice: bool) -> Access:
    stride = along.strides[name]
    if by_slice:
        return Access.BY_SLICE
    if stride == itemsize:
        return Access.DENSE
    return Access.STRIDED if stride else Access.FIXED


def _tile_size(problem: Problem, family: Family, slices: Dim, group: int, slice_bytes: int) -> int:
    if family is Family.ROWS:
        interleaved = bool(problem.dims) and slices is problem.dims[-1]
        most = family.capacity if interleaved else ROW_TILE_BYTES // slice_bytes
        most, multiple = min(max(most, 1), family.capacity), 4
    else:
        # A tile that stays in the cache is read from memory once. Else long lines are best.
        most, widest = COLUMN_TILE_BYTES // slice_bytes, family.capacity // group
        most = widest if most * group < 64 else max(1, min(most, widest))
        multiple = 16 // math.gcd(16, group)
    if problem.dims and slices is problem.dims[0]:
        # This may be the batch, whose size must decide nothing.
        return most - most % multiple or most
    return even_part(slices.size, most, multiple)
