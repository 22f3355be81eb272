// What one piece of each unit leaves in the scratch: a summary, beside those of its slice.

// Has a team's first lane write summary_of(u) for each of its units.
template <class SummaryOf>
DEVICE void store_summaries(char* summaries, const Table& t, Place first, SummaryOf summary_of) {
    const auto own = reinterpret_cast<decltype(summary_of(0))*>(summaries) + first.piece;
    UNROLL for (int u = 0; u < UNITS; ++u)
        if (lane() == 0 && exists(t, first, u)) own[(first.unit + u) * t.pieces] = summary_of(u);
}

// Whether a unit of this block lies in a slice that must be measured.
DEVICE bool must_measure(const Arguments& a, const Table& t, Place first) {
    if (!SAVED) return true;
    bool must = false;
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Place place = element_of(head_of(first), u);
        must |= exists(t, place) && !is_restorable(single(a, t, place));
    }
    return __syncthreads_or(must);
}

// A residual add measures the total that it has stored.
#if ADDS
struct Measured : Pack<total_layout> {
    DEVICE void load(const Arguments& a, const Table& t, Place place) { Pack::load(a.total, t, place); }
};

DEVICE void read_source(
    const Arguments&, const Table&, Place, const Fixed&, const Measured& stored, real (&x)[PACK]) {
    UNROLL for (int e = 0; e < PACK; ++e) x[e] = stored[e];
}
#else
using Measured = Early;
#endif

DEVICE void measure_piece(const Arguments& a, const Table& t, Place first) {
    Fixed fixed;
    fixed.load(a, t, head_of(first));
    const Index left = Index(t.positions) - first.piece * piece_length(t);

    // A single channel often lies far from 0. The mean of the piece's start is then a pivot that
    // spares a second reading of the whole.
    Moments<real> moments[UNITS] = {};
    ROLLED for (int steps = CENTERED && ACROSS ? PACKS : t.steps;; steps = t.steps) {
        const auto each_pack = [&](auto visit) {
            sweep<Measured>(a, t, first, steps, [&](Place place, const Measured& inputs) {
                real x[PACK];
                read_source(a, t, place, fixed, inputs, x);
                visit(place, x, Counted(a, t, place, fixed, inputs));
            });
        };
        measure<PACK>(t, first, real(min(left, Index(steps) * lanes() * SPAN)), each_pack, moments);
        if (steps == t.steps) break;
        UNROLL for (int u = 0; u < UNITS; ++u) moments[u].pivot = mean_of(moments[u]);
    }
    store_summaries(a.scratch, t, first, [&](int u) { return moments[u]; });
}
