// The sums that dx needs, over one piece of each unit.

DEVICE void project_piece(
    const Arguments& a, const Table& t, Place first, const Fixed& fixed,
    const Slice<real> (&slices)[UNITS]) {
    Sums<PROJECTION_SUMS, PACK> sums;
    sweep(a, t, first, t.steps, [&](Place place, const Early& early) {
        Late late;
        late.load(a, t, place);
        UNROLL for (int e = 0; e < PACK; ++e) {
            const Paired at = swept(a, t, place, e, slices[e % UNITS].by, fixed, early, late);
            const real xhat = normalized(at, measured<real>(at), slices[e % UNITS].by);
            if (exists(t, place, e)) sums.set(e, with_projection_terms(sums[e], at, xhat, upstream(at, xhat)));
        }
    });
    sums.sum_over_lanes();
    store_summaries(a.scratch + t.projected, t, first, [&](int u) { return sums[u]; });
}

#if MOST_SLICES && SAVED
// Measures every piece of a tile's slices. Where a slice reaches into another tile, both blocks
// measure all of it and write the very same summaries, since neither may wait for the other.
DEVICE void measure_slices(const Arguments& a, const Table& t, Index tile) {
    const TileSlices own(t, tile);
    const Index tile_units = teams() * UNITS, end = (own.first + own.count) * Index(t.slice_units);
    ROLLED for (tile = own.first * Index(t.slice_units) / tile_units; tile * tile_units < end; ++tile)
        ROLLED for (Index piece = 0; piece < Index(t.pieces); ++piece)
            measure_piece(a, t, first_place(t, tile, piece));
    __syncthreads();  // all summaries are written
}
#endif

KERNEL {
    const Index tile = quotient(blockIdx.x, t.pieces);
    Index piece = modulo(blockIdx.x, t.pieces), end = piece + 1;
    const Place first = first_place(t, tile, piece);
    if (MOST_SLICES) prefetch_early(a, t, first);
#if MOST_SLICES && SAVED
    // No launch has measured the rare slice that cannot be restored. One block does the whole tile.
    if (must_measure(a, t, first)) {
        if (piece > 0) return;
        measure_slices(a, t, tile);
        end = t.pieces;
    }
#endif
    Fixed fixed;
    fixed.load(a, t, head_of(first));
    Slice<real> slices[UNITS];
#if MOST_SLICES
    merge_tile(a, t, tile, piece, slices);
#else
    UNROLL for (int u = 0; u < UNITS; ++u) slices[u] = fixed.slices[u];
#endif
    ROLLED for (; piece < end; ++piece) project_piece(a, t, first_place(t, tile, piece), fixed, slices);
}
