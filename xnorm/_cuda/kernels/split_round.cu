// The round after the SETTLED ones, over one piece of each unit. A residual add stores its total here.

#define LOAD_FIELDS(name) UNROLL for (int u = 0; u < UNITS; ++u) by[u] = fixed.name[u];

#if CATCHES_UP
// Takes every piece of a tile's slices through the first round. Where a slice reaches into another
// tile, both blocks read all of it and write the very same summaries, since neither may wait.
DEVICE void catch_up(const Arguments& a, const Table& t, Index tile) {
    const TileSlices own(t, tile);
    const Index tile_units = teams() * UNITS, end = (own.first + own.count) * Index(t.slice_units);
    const Fields none[UNITS] = {};
    ROLLED for (tile = own.first * Index(t.slice_units) / tile_units; tile * tile_units < end; ++tile)
        ROLLED for (Index piece = 0; piece < Index(t.pieces); ++piece) {
            const Place first = first_place(t, tile, piece);
            Fixed fixed;
            fixed.load(a, t, head_of(first));
            summarize_piece<Round<0>>(a, t, first, fixed, none);
        }
    __syncthreads();  // all summaries are written
}
#endif

KERNEL {
    const Index tile = quotient(blockIdx.x, t.pieces);
    Index piece = modulo(blockIdx.x, t.pieces), end = piece + 1;
    const Place first = first_place(t, tile, piece);
    if (MOST_SLICES) prefetch_early(a, t, first);
#if SETTLED == 0
    if (!must_summarize(a, t, first)) return;
#elif CATCHES_UP
    // No launch has read the rare slice that cannot be restored. One block does the whole tile.
    if (must_summarize(a, t, first)) {
        if (piece > 0) return;
        catch_up(a, t, tile);
        end = t.pieces;
    }
#endif
    Fixed fixed;
    fixed.load(a, t, head_of(first));
#if ADDS
    sweep(a, t, first, t.steps, [&](Place place, const Early& early) {
        real unused[PACK];
        store_total(a, t, place, fixed, early, unused);
    });
#endif
    Fields by[UNITS] = {};
#if MOST_SLICES
    merge_tile(a, t, tile, piece, by);
#else
    FIELDS(LOAD_FIELDS)
#endif
#if CATCHES_UP
    ROLLED for (; piece < end; ++piece) summarize_piece<Round<SETTLED>>(a, t, first_place(t, tile, piece), fixed, by);
#else
    summarize_piece<Round<SETTLED>>(a, t, first, fixed, by);
#endif
}
