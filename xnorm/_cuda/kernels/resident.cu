// A whole recipe, for slices that fit in a team's registers. Each element is read once.
//
// A team has one slice, and sums any summed output over the positions. If SHARES_LANES, the slice
// is made of segments, as a group is of channels. Each has lanes of its own, and each of their
// warps is a piece.

DEVICE Place first_place(const Table& t) {
    const Index unit = unit_in(block_number());
    if (!SHARES_LANES) return {0, 0, unit, lane() * SPAN};
    const Index segment = quotient(lane(), t.segment_lanes), own = modulo(lane(), t.segment_lanes);
    // A spare lane has no positions, but must see the slice's statistics to stay in step.
    if (segment >= Index(t.segments)) return {0, 0, unit, Index(t.positions)};
    return {own / WARP, segment, unit, own * SPAN};
}

#if SCALED
// A scale belongs to the whole team or, if SCALES_BLOCKS, to one pack each of a few lanes.
template <class WithSums>
DEVICE void store_with_scales(const Arguments& a, const Table& t, Place first, Held& held, WithSums with_sums) {
    constexpr int SCALES = SCALES_BLOCKS ? PACKS : 1;
    real y[PACKS][PACK];
    PackBiggest biggest[SCALES] = {};
    held.each_output(a, t, first, with_sums, [&](int k, Place place, const PackOutputs& of) {
        UNROLL for (int e = 0; e < PACK; ++e) y[k][e] = of.out[e];
        add_pack(biggest[k % SCALES], t, place, of.out);
    });
    share_biggest(biggest, t);

    UNROLL for (int k = 0; k < PACKS; ++k) {
        const Place place = after(t, first, k);
        if (!exists(t, place)) break;
        const Scales scales(biggest[k % SCALES]);
        if (k < SCALES) scales.store(a, t, place);
        scales.store_scaled(a, t, place, y[k]);
    }
}
#endif

KERNEL {
    const Place first = first_place(t);
    Held held;
    held.load(a, t, first);
    prefetch_next_tile(a, t, first);
    held.run_rounds(a, t, first);

    GradientSums<UNITS> sums;
    const auto with_sums = [&](int, auto add) { add(sums); };
#if SCALED
    store_with_scales(a, t, first, held, with_sums);
#elif STORES
    held.store_outputs(a, t, first, with_sums);
#endif

    if constexpr (SHARES_LANES) {
        sums.each(a, [&](auto& one, auto&) { warp_sum<Adding, 1>(one.of, 1, min(int(t.segment_lanes), WARP)); });
        const bool leads = modulo(lane(), t.segment_lanes) % WARP == 0;
        if (leads && exists(t, first)) sums.store(a, t, head_of(first));
    } else {
        sums.each(a, [](auto& one, auto&) { one.sum_over_lanes(); });
        if (lane() == 0) sums.store(a, t, first);
    }
}
