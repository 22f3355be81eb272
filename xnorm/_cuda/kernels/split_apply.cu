// y or the gradients, from what is known of each slice.
//
// Nothing is summed over a slice here. So in the backward pass the positions are the elements that
// share a parameter, and the same loop sums its gradients, whatever its shape.

DEVICE Slice<real> slice_at(const Element& at) {
#if ELEMENTWISE
    return {};
#elif GIVEN
    return {given_normalizer<decltype(at.var)>(at).as<real>(), {}};
#elif !MOST_SLICES
    return at.slices;
#else
    return {};
#endif
}

#if BACKWARD
template <class EachElement>
DEVICE void store_gradients(const Arguments& a, const Table& t, Place first, EachElement each_element) {
    GradientSums<PACK> sums;
    sweep(a, t, first, t.steps, [&](Place place, const Early& early) {
        PackGradients pack;
        each_element(place, early, [&](int e, const Paired& at, real xhat, const Slice<real>& slice) {
            pack.add_element(e, exists(t, place, e), at, upstream(at, xhat), xhat, slice, sums);
        });
        pack.store(a, t, place);
    });
    sums.each(a, [](auto& one, auto&) { one.sum_over_lanes(); });
    if (lane() == 0) sums.store(a, t, first);
}
#else
template <class EachElement>
DEVICE void store_outputs(const Arguments& a, const Table& t, Place first, EachElement each_element) {
    const auto each_output = [&](auto visit) {
        sweep<Early, SCALES_BLOCKS>(a, t, first, t.steps, [&](Place place, const Early& early) {
            real y[PACK];
            each_element(place, early, [&](int e, const Paired& at, real xhat, const Slice<real>&) {
                y[e] = output(at, xhat);
            });
            visit(place, y);
        });
    };
#if SCALES_BLOCKS
    each_output([&](Place place, const real (&y)[PACK]) {
        PackBiggest biggest[1] = {};
        add_pack(biggest[0], t, place, y);
        share_biggest(biggest, t);
        if (!exists(t, place)) return;
        const Scales scales(biggest[0]);
        scales.store(a, t, place);
        scales.store_scaled(a, t, place, y);
    });
#elif SCALED
    // A piece is all that shares a scale. Its values are computed twice.
    PackBiggest biggest[1] = {};
    each_output([&](Place place, const real (&y)[PACK]) { add_pack(biggest[0], t, place, y); });
    share_biggest(biggest, t);
    const Scales scales(biggest[0]);
    if (exists(t, first)) scales.store(a, t, first);
    each_output([&](Place place, const real (&y)[PACK]) { scales.store_scaled(a, t, place, y); });
#else
    each_output([&](Place place, const real (&y)[PACK]) { a.out.store(t, place, y); });
#endif
}
#endif

KERNEL {
    // Last block first: what the pass before read last is still in the L2 cache.
    const Index block = Index(t.blocks) - 1 - blockIdx.x, tile = quotient(block, t.pieces);
    const Place first = first_place(t, tile, modulo(block, t.pieces));
    Fixed fixed;
    fixed.load(a, t, head_of(first));

    // Memory has work to do while the slices are found.
    if (MOST_SLICES || (GIVEN && STEADY)) prefetch_early(a, t, first);
    Slice<real> slices[UNITS];
#if MOST_SLICES
    merge_tile(a, t, tile, first.piece, slices);
#else
    if (STEADY) UNROLL for (int u = 0; u < UNITS; ++u) slices[u] = slice_at(element(a, u, fixed));
#endif

    // Calls visit(e, at, xhat, slice) for each element of a pack.
    const auto each_element = [&](Place place, const Early& early, auto visit) {
        Late late;
        late.load(a, t, place);
        UNROLL for (int e = 0; e < PACK; ++e) {
            const Slice<real> slice = STEADY ? slices[e % UNITS] : slice_at(element(a, e, fixed, early, late));
            const Paired at = swept(a, t, place, e, slice.by, fixed, early, late);
            visit(e, at, normalized(at, measured<real>(at), slice.by), slice);
        }
    };
#if BACKWARD
    store_gradients(a, t, first, each_element);
#else
    store_outputs(a, t, first, each_element);
#endif
}
