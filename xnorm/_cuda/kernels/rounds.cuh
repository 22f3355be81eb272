// What all kernels do in a round. xnorm/_cuda/functions.py prints each `Round`, called `Of` here,
// and xnorm/_math/reductions.py describes its steps.

// Calls visit(Round<R>()) for each R below END.
template <int END, int R = 0, class Visit>
DEVICE void each_round(Visit visit) {
    if constexpr (R < END) {
        visit(Round<R>());
        each_round<END, R + 1>(visit);
    }
}

template <class Of, class T = real> using Summary = Values<T, Of::width>;
template <class Of> using Trial = Values<real, Of::trials>;

// Sums and maxima.
template <class Of>
struct Combining {
    template <class T> static DEVICE T none(int m) { return Of::template start<T>().of[m]; }
    static DEVICE void join(int m, real& a, real b) { a = Of::is_max(m) ? max_or_nan(a, b) : a + b; }
};

#if __CUDA_ARCH__ >= 1000
constexpr bool FROM_SM_100 = true;
#else
constexpr bool FROM_SM_100 = false;
#endif

// One try's totals, over the team. each_pack(visit) calls visit(place, kept, inputs...) for each of
// this lane's packs.
template <class Of, int CHAINS, class EachPack>
DEVICE auto totals_of(
    const Arguments& a, const Table& t, EachPack each_pack, const Fields (&by)[UNITS],
    const Trial<Of> (&trial)[UNITS]) {
    // A pack that does not exist is all zeros, which add nothing to a plain sum of squares. Before
    // sm_100 the test is free, and without it the compiler would keep x * scale beside x.
    constexpr bool TESTS = !(FROM_SM_100 && Of::ignores_zeros && GRAIN == PACK && Of::tries > 1);
    // From sm_100 on, each element's sum would otherwise be followed by a choice.
    constexpr bool SKIPS = TESTS && (FROM_SM_100 || Of::tries == 1 || Of::number > 0 || RECOMPUTES);
    Sums<Of::totals, CHAINS, real, Combining<Of>> sums;
    Sums<Of::totals, CHAINS, int> counts;  // integers spare the few units for float64
    each_pack([&](Place place, Kept (&kept)[PACK], const auto&... inputs) {
        if (SKIPS && !exists(t, place)) return;
        UNROLL for (int e = 0; e < PACK; ++e) {
            const bool is_there = !TESTS || exists(t, place, e);
            if (Of::tries > 1 && !is_there) continue;
            auto own = sums[e];
            auto counted = counts[e];
            Of::add(paired(a, t, place, e, inputs...), by[e % UNITS], trial[e % UNITS], own, counted, kept[e]);
            if (is_there) sums.set(e, own), counts.set(e, counted);
        }
    });
    UNROLL for (int m = 0; m < Of::totals; ++m)
        if (Of::is_count(m)) UNROLL for (int c = 0; c < CHAINS; ++c) sums.of[m][c] = counts.of[m][c];
    sums.sum_over_lanes();
    return sums;
}

// The summary of each unit of a team. `trial` comes in with the first values, and most data takes
// one try. Another repeats the sums of all units in step, but gives the same bits for those that
// did not ask for it.
template <class Of, int CHAINS, class EachPack>
DEVICE void summarize(
    const Arguments& a, const Table& t, Place first, real length, EachPack each_pack,
    const Fields (&by)[UNITS], Trial<Of> (&trial)[UNITS], Summary<Of> (&summary)[UNITS]) {
    ROLLED for (int tried = 0;; ++tried) {
        const auto sums = totals_of<Of, CHAINS>(a, t, each_pack, by, trial);
        // Or what follows from the length would wait in registers, for a pass that is rarely needed.
        if (Of::restores && CLUSTER > 1) forget(length);
        bool again = false;
        UNROLL for (int u = 0; u < UNITS; ++u) {
            summary[u] = Of::summary(sums[u], length, trial[u]);
            if constexpr (Of::tries > 1) {
                if (!exists(t, head_of(first), u) || !Of::tries_again(summary[u], sums[u], tried == 0)) continue;
                trial[u] = Of::next_trial(summary[u], sums[u], tried == 0);
                again = true;
            }
        }
        if (Of::tries == 1 || tried >= Of::tries - 1 || !any_team(again)) break;
    }
    // Or the compiler would keep the last try's x * scale beside x, for the next pass.
    if (FROM_SM_100) UNROLL for (int u = 0; u < UNITS; ++u)
        UNROLL for (int i = 0; i < Of::width; ++i)
            if (Of::is_tried(i)) forget(summary[u].of[i]);
}
