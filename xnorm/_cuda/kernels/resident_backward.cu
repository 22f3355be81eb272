// The gradients in one pass, for slices that fit in a team's registers. A team has one slice.
//
// Any summed gradient is summed over the positions. If SHARES_LANES, the slice is made of segments,
// as a group is of channels. Each has lanes of its own, and each of their warps is a piece.

DEVICE Place first_place(const Table& t) {
    const Index unit = unit_in(block_number());
    if (!SHARES_LANES) return {0, 0, unit, lane() * SPAN};
    const Index segment = quotient(lane(), t.segment_lanes), own = modulo(lane(), t.segment_lanes);
    // A spare lane has no positions, but must see the slice's statistics to stay in step.
    if (segment >= Index(t.segments)) return {0, 0, unit, Index(t.positions)};
    return {own / WARP, segment, unit, own * SPAN};
}

KERNEL {
    const Place first = first_place(t);
    Held held;
    held.load(a, t, first);
    prefetch_next_tile(a, t, first);

    GradientSums<UNITS> sums;
    differentiate(a, t, first, held, [&](int, auto add) { add(sums); });

    if constexpr (SHARES_LANES) {
        sums.each(a, [&](auto& one, auto&) { warp_sum<1, 1>(one.of, 1, min(int(t.segment_lanes), WARP)); });
        const bool leads = modulo(lane(), t.segment_lanes) % WARP == 0;
        if (leads && exists(t, first)) sums.store(a, t, head_of(first));
    } else {
        sums.each(a, [](auto& one, auto&) { one.sum_over_lanes(); });
        if (lane() == 0) sums.store(a, t, first);
    }
}
