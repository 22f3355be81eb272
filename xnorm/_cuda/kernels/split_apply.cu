// The last pass, from what is known of each slice.
//
// Nothing is summed over a slice here. So the positions are the elements that share a summed
// output, if there is any, and the same loop sums it, whatever its shape.

// From the scratch, or else from the caller's values for each slice, which no round need read x for.
#define RETURN_FIELDS(name) return at.name;
template <class At>
DEVICE Fields fields_at(const Table& t, const At& at) {
    FIELDS(RETURN_FIELDS)
    Fields by = {};
    if constexpr (GIVEN) each_round<SETTLED>([&](auto round) {
        decltype(round)::settle(at, Fields(by), Settling(t.count), Values<Settling, 0>{}, by);
    });
    return by;
}

// each_output(visit) calls visit(place, outputs) for each pack.
template <class EachOutput>
DEVICE void store_outputs(const Arguments& a, const Table& t, Place first, EachOutput each_output) {
#if SCALES_BLOCKS
    each_output([&](Place place, const PackOutputs& of) {
        PackBiggest biggest[1] = {};
        add_pack(biggest[0], t, place, of.out);
        share_biggest(biggest, t);
        if (!exists(t, place)) return;
        const Scales scales(biggest[0]);
        scales.store(a, t, place);
        scales.store_scaled(a, t, place, of.out);
    });
#elif SCALED
    // A piece is all that shares a scale. Its values are computed twice.
    PackBiggest biggest[1] = {};
    each_output([&](Place place, const PackOutputs& of) { add_pack(biggest[0], t, place, of.out); });
    share_biggest(biggest, t);
    const Scales scales(biggest[0]);
    if (exists(t, first)) scales.store(a, t, first);
    each_output([&](Place place, const PackOutputs& of) { scales.store_scaled(a, t, place, of.out); });
#else
    each_output([&](Place place, const PackOutputs& of) { of.store(a, t, place); });
#endif
}

KERNEL {
    // Last block first: what the pass before read last is still in the L2 cache.
    const Index block = Index(t.blocks) - 1 - blockIdx.x, tile = quotient(block, t.pieces);
    const Place first = first_place(t, tile, modulo(block, t.pieces));
    Fixed fixed;
    fixed.load(a, t, head_of(first));

    // Memory has work to do while the slices are found.
    if (MOST_SLICES || (GIVEN && STEADY)) prefetch_early(a, t, first);
    Fields by[UNITS];
#if MOST_SLICES
    merge_tile(a, t, tile, first.piece, by);
#else
    if (STEADY) UNROLL for (int u = 0; u < UNITS; ++u) by[u] = fields_at(t, element(a, u, fixed));
#endif

    GradientSums<PACK> sums;
    store_outputs(a, t, first, [&](auto visit) {
        sweep<Early, SCALES_BLOCKS>(a, t, first, t.steps, [&](Place place, const Early& early) {
            Late late;
            late.load(a, t, place);
            PackOutputs outputs;
            UNROLL for (int e = 0; e < PACK; ++e) {
                const Paired at = paired(a, t, place, e, fixed, early, late);
                outputs.add_element(e, exists(t, place, e), at, STEADY ? by[e % UNITS] : fields_at(t, at), sums);
            }
            visit(place, outputs);
        });
    });
    sums.each(a, [](auto& one, auto&) { one.sum_over_lanes(); });
    if (lane() == 0) sums.store(a, t, first);
}
