// y, for slices that fit in a team's registers. Each element is read once and written once.

#if SCALED
// A scale belongs to the whole team or, if SCALES_BLOCKS, to one pack each of a few lanes.
template <class EachOutput>
DEVICE void store_with_scales(const Arguments& a, const Table& t, Place first, EachOutput each_output) {
    constexpr int SCALES = SCALES_BLOCKS ? PACKS : 1;
    real y[PACKS][PACK];
    PackBiggest biggest[SCALES] = {};
    each_output([&](int k, Place place, const real (&values)[PACK]) {
        UNROLL for (int e = 0; e < PACK; ++e) y[k][e] = values[e];
        add_pack(biggest[k % SCALES], t, place, values);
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
    const Place first = {0, 0, unit_in(block_number()), lane() * SPAN};
    Held held;
    held.load(a, t, first);
    prefetch_next_tile(a, t, first);

    Moments<real> moments[UNITS];
    Normalizer<real> by[UNITS];
    held.find_moments(a, t, first, moments);
    UNROLL for (int u = 0; u < UNITS; ++u) by[u] = normalizer(a, moments[u]);
    UNROLL for (int u = 0; u < UNITS; ++u)
        if (lane() == 0 && exists(t, head_of(first), u))
            store_statistics(a, t, element_of(head_of(first), u), moments[u], {by[u], {}});

    if (!FIXED_FIRST) held.fixed.load(a, t, head_of(first));
    held.repack();
    const auto each_output = [&](auto visit) {
        each_with_late(a, t, first, [&](int k, Place place, const Late& late) {
            real y[PACK];
            UNROLL for (int e = 0; e < PACK; ++e) {
                const Paired at = held.at(a, t, place, k, e, late, by[e % UNITS]);
                y[e] = output(at, normalized(at, held.x(k, e), by[e % UNITS]));
            }
            visit(k, place, y);
        });
    };
#if SCALED
    store_with_scales(a, t, first, each_output);
#elif STORES
    each_output([&](int, Place place, const real (&y)[PACK]) { a.out.store(t, place, y); });
#endif
}
