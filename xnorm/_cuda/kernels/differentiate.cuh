// The gradients of the slices that a team holds.

DEVICE void find_normalizers(
    const Arguments& a, const Table& t, Place first, Held& held, Normalizer<real> (&by)[UNITS]) {
#if SAVED
    bool must_measure = false;
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Element at = element(a, u, held.fixed);
        by[u] = restored_normalizer(at, slice_length(t));
        must_measure |= exists(t, head_of(first), u) && !is_restorable(at);
    }
    if (!any_team(must_measure)) return;
#endif
    Moments<real> moments[UNITS];
    held.find_moments(a, t, first, moments);
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Element at = element(a, u, held.fixed);
        if (!is_restorable(at)) by[u] = normalizer(at, moments[u]);
    }
}

// with_sums(k, add) calls add(sums) on the GradientSums that the lane's pack k is to go to.
template <class WithSums>
DEVICE void differentiate(
    const Arguments& a, const Table& t, Place first, Held& held, WithSums with_sums) {
    Normalizer<real> by[UNITS];
    find_normalizers(a, t, first, held, by);

    // Without steps, the upstream gradient is dy, which the lane holds anyway.
    constexpr bool KEEPS_UPSTREAM = POST && PROJECTS;
    real upstreams[PACKS][PACK];
    Sums<PROJECTION_SUMS> sums;
    if constexpr (PROJECTS) {  // NVRTC refuses the empty arrays of a sum of no terms
        held.repack();
        UNROLL for (int k = 0; k < PACKS; ++k) {
            const Place place = after(t, first, k);
            Late late;
            late.load(a, t, place);
            if (!exists(t, place)) continue;
            UNROLL for (int e = 0; e < PACK; ++e) {
                const Paired at = held.at(a, t, place, k, e, late, by[e % UNITS]);
                const real xhat = normalized(at, held.x(k, e), by[e % UNITS]);
                upstreams[k][e] = upstream(at, xhat);
                if (exists(t, place, e)) sums.set(e, with_projection_terms(sums[e], at, xhat, upstreams[k][e]));
            }
        }
        sums.sum_over_lanes();
    }
    Slice<real> slices[UNITS];
    UNROLL for (int u = 0; u < UNITS; ++u) slices[u] = slice_of(a, by[u], slice_length(t), sums[u]);

    held.repack();
    // The late inputs are loaded again, from the cache, to spare the registers.
    each_with_late(a, t, first, [&](int k, Place place, const Late& late) {
        PackGradients pack;
        with_sums(k, [&](auto& gradient_sums) {
            UNROLL for (int e = 0; e < PACK; ++e) {
                const Slice<real>& slice = slices[e % UNITS];
                const Paired at = held.at(a, t, place, k, e, late, slice.by);
                const real xhat = normalized(at, held.x(k, e), slice.by);
                const real arriving = KEEPS_UPSTREAM ? upstreams[k][e] : upstream(at, xhat);
                pack.add_element(e, exists(t, place, e), at, arriving, xhat, slice, gradient_sums);
            }
        });
        pack.store(a, t, place);
    });
}
