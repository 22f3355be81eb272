// The moments of each unit of a team, at any magnitude and any mean. The sums are taken in
// the rounds that xnorm/_math/formulas.py describes.

constexpr int LAST_ROUND = 1 + (CENTERED ? PIVOT_MOVES : 0);

// Whether x alone is not enough to measure a slice by.
constexpr bool MEASURES_OPERANDS = PRE || BEFORE_ADD || MASKED;

// A pack that does not exist is all zeros, which add nothing to a plain sum of squares. Before
// sm_100 the test is free, and without it the compiler would keep x * scale beside x.
#if __CUDA_ARCH__ >= 1000
constexpr bool TESTS_PLACES = CENTERED || MEASURES_OPERANDS || GRAIN < PACK;
#else
constexpr bool TESTS_PLACES = true;
#endif

// The values to normalize. A residual add stores their sum, and goes on with what it has stored.
DEVICE void read_source(
    const Arguments& a, const Table& t, Place place, const Fixed& fixed, const Early& early,
    real (&x)[PACK]) {
#if ADDS
    x_layout::Value totals[PACK];
    Late late;
    late.load(a, t, place);
    UNROLL for (int e = 0; e < PACK; ++e)
        totals[e] = added<x_layout::Value>(element(a, e, fixed, early, late));
    a.total.store(t, place, totals);
    total_layout::Item items[PACK];
    round_all(items, totals);
    Run<total_layout::Item, PACK> stored;
    memcpy(&stored, items, sizeof items);
    UNROLL for (int e = 0; e < PACK; ++e) x[e] = stored.value<real>(e);
#elif PRE
    Late late;
    late.load(a, t, place);
    UNROLL for (int e = 0; e < PACK; ++e) x[e] = measured<real>(element(a, e, fixed, early, late));
#else
    UNROLL for (int e = 0; e < PACK; ++e) x[e] = early.SOURCE.summed(e);
#endif
}

// Which elements of a pack a mask leaves in the statistics, and how many times each counts.
struct Counted {
    bool of[PACK];
    real times[PACK];

    template <class Inputs>
    DEVICE Counted(
        const Arguments& a, const Table& t, Place place, const Fixed& fixed, const Inputs& early) {
#if MASKED
        Late late;
        late.load(a, t, place);
        UNROLL for (int e = 0; e < PACK; ++e) of[e] = counted<real>(element(a, e, fixed, early, late));
#endif
#if WEIGHTED
        UNROLL for (int e = 0; e < PACK; ++e) times[e] = frequency<real>(element(a, e, fixed, early, late));
#endif
    }

    DEVICE bool operator[](int e) const { return !MASKED || of[e]; }
    DEVICE real weight(int e) const { return WEIGHTED ? times[e] : 1; }
};

// each_pack(visit) calls visit(place, x, counted) for each of this lane's packs. `moments` comes in
// with the first pivots. Most data takes one round. Another repeats the sums of all units in step,
// but gives the same bits for those that did not ask for it.
template <int CHAINS, class EachPack>
DEVICE void measure(
    const Table& t, Place first, real length, EachPack each_pack, Moments<real> (&moments)[UNITS]) {
    real scale[UNITS], pivot[UNITS];
    UNROLL for (int u = 0; u < UNITS; ++u) scale[u] = 1, pivot[u] = moments[u].pivot;

    ROLLED for (int round = 0;; ++round) {
        Sums<1 + CENTERED + MASKED, CHAINS> sums;
        int counts[CHAINS] = {};
        each_pack([&](Place place, const real (&x)[PACK], const Counted& counted) {
#if __CUDA_ARCH__ >= 1000
            if (TESTS_PLACES && !exists(t, place)) return;  // or each element's sum is followed by a choice
#endif
            UNROLL for (int e = 0; e < PACK; ++e) {
                if ((TESTS_PLACES && !exists(t, place, e)) || !counted[e]) continue;
                const int u = e % UNITS;
                sums.set(e, with_moment_terms(sums[e], x[e], counted.weight(e), scale[u], pivot[u]));
                ++counts[e % CHAINS];
            }
        });
        // Counting in integers spares the few units for float64.
        if (MASKED && !WEIGHTED) UNROLL for (int c = 0; c < CHAINS; ++c) sums.of[1 + CENTERED][c] = counts[c];
        sums.sum_over_lanes();

        // Or what follows from the length would wait in registers, for a pass that is rarely needed.
        if (SAVED && CLUSTER > 1) forget(length);
        bool again = false;
        UNROLL for (int u = 0; u < UNITS; ++u) {
            moments[u] = moments_of(sums[u], length, scale[u], pivot[u]);
            if (!exists(t, head_of(first), u)) continue;
            if (!needs_round(moments[u], sums[u].first, round == 0)) continue;
            scale[u] = next_scale(moments[u], sums[u].first, round == 0);
            pivot[u] = next_pivot(moments[u], sums[u].first, round == 0);
            again = true;
        }
        if (round >= LAST_ROUND || !any_team(again)) break;
    }
#if __CUDA_ARCH__ >= 1000
    // Or the compiler would keep the last round's x * scale beside x, for the next pass.
    UNROLL for (int u = 0; u < UNITS; ++u) forget(moments[u].scale);
#endif
}
