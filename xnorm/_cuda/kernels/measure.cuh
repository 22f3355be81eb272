// The moments of each unit of a team, at any magnitude and any mean.

// The values to normalize. A residual add stores their sum, and goes on with what it has stored.
DEVICE void read_source(
    const Arguments& a, const Geometry& g, Place place, const Early& early, real (&x)[PACK]) {
#if ADDS
    x_layout::Value totals[PACK];
    UNROLL for (int e = 0; e < PACK; ++e) {
        totals[e] = total<x_layout::Value>(element(a, e, early));
        x[e] = widened<real>(rounded<total_layout::Item>(totals[e]));
    }
    a.total.store(g, place, totals);
#else
    UNROLL for (int e = 0; e < PACK; ++e) x[e] = early.SOURCE[e];
#endif
}

// each_pack(visit) calls visit(place, x) for each of this lane's packs. `moments` comes in with
// the first pivots. Most data takes one round. Another repeats the sums of all units in step, but
// gives the same bits for those that did not ask for it.
template <int CHAINS, class EachPack>
DEVICE void measure(
    const Geometry& g, Place first, real count, EachPack each_pack,
    Moments<real> (&moments)[UNITS]) {
    enum { SQUARES, DEVIATIONS };
    real scale[UNITS], pivot[UNITS];
    UNROLL for (int u = 0; u < UNITS; ++u) scale[u] = 1, pivot[u] = moments[u].pivot;

    ROLLED for (int round = 0;; ++round) {
        Sums<1 + CENTERED, CHAINS> sums;
        each_pack([&](Place place, const real (&x)[PACK]) {
            UNROLL for (int e = 0; e < PACK; ++e) {
                if (!exists(g, place, e)) continue;
                const real d = deviation(x[e], scale[e % UNITS], pivot[e % UNITS]);
                sums.add_product(SQUARES, e, d, d);
                sums.add(DEVIATIONS, e, d);
            }
        });
        sums.sum_over_lanes();

        bool again = false;
        UNROLL for (int u = 0; u < UNITS; ++u) {
            const real sum_d = sums.of[DEVIATIONS][u], sum_dd = sums.of[SQUARES][u];
            moments[u] = moments_of(count, scale[u], pivot[u], sum_d, sum_dd);
            if (!exists(g, head_of(first), u)) continue;
            const real wanted = scale_for(fma(pivot[u], pivot[u], sum_dd * (1 / count)));
            if (round == 0 && wanted != 1) {
                scale[u] = wanted, pivot[u] = 0, again = true;
            } else if (CENTERED && pivot_is_far(moments[u])) {
                pivot[u] = recentered(moments[u]).pivot, again = true;
            }
        }
        if (round > (CENTERED ? PIVOT_MOVES : 0) || !any_team(again)) return;
    }
}

// The same, for a slice that lies in the team's registers.
DEVICE void measure_resident(
    const Geometry& g, Place first, const real (&x)[PACKS][PACK], Moments<real> (&moments)[UNITS]) {
    UNROLL for (int u = 0; u < UNITS; ++u) moments[u].pivot = 0;
    const auto each_pack = [&](auto visit) {
        UNROLL for (int k = 0; k < PACKS; ++k) visit(after(first, k), x[k]);
    };
    measure<UNITS>(g, first, real(Index(g.positions)), each_pack, moments);
}

// Whether this team, or one in step with it, has a unit to measure.
DEVICE bool must_measure(const Arguments& a, const Geometry& g, Place first, const Fixed& fixed) {
    if (!SAVED) return true;
    bool must = false;
    UNROLL for (int u = 0; u < UNITS; ++u)
        must |= exists(g, head_of(first), u) && !is_restorable(element(a, u, fixed));
    return any_team(must);
}
