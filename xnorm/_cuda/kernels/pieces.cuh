// What one piece of each unit leaves in the scratch: a summary, beside those of its slice.

// Whether a unit of this block lies in a slice that the first round must read.
template <class Of = Round<0>>
DEVICE bool must_summarize(const Arguments& a, const Table& t, Place first) {
    if (!Of::restores) return true;
    bool must = false;
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Place place = element_of(head_of(first), u);
        must |= exists(t, place) && !Of::is_restorable(single(a, t, place), {});
    }
    return __syncthreads_or(must);
}

// A residual add reads the total that it has stored.
#if ADDS
struct Swept : Pack<total_layout> {
    DEVICE void load(const Arguments& a, const Table& t, Place place) { Pack::load(a.total, t, place); }
    DEVICE void fill(Element& at, int e) const { at.source = (*this)[e]; }
};
#else
using Swept = Early;
#endif

template <class Of>
DEVICE void summarize_piece(
    const Arguments& a, const Table& t, Place first, const Fixed& fixed, const Fields (&by)[UNITS]) {
    const Index left = Index(t.positions) - first.piece * piece_length(t);
    Summary<Of> summary[UNITS];
    Trial<Of> trial[UNITS];
    UNROLL for (auto& one : trial) one = Of::template first_trial<real>();

    // A single channel often lies far from 0. A guess from the piece's start then spares a second
    // reading of the whole.
    ROLLED for (int steps = Of::guesses && ACROSS ? PACKS : t.steps;; steps = t.steps) {
        const auto each_pack = [&](auto visit) {
            sweep<Swept>(a, t, first, steps, [&](Place place, const Swept& inputs) {
                Late late;
                late.load(a, t, place);
                Kept unused[PACK];
                visit(place, unused, fixed, inputs, late);
            });
        };
        const real length = real(min(left, Index(steps) * lanes() * SPAN));
        summarize<Of, PACK>(a, t, first, length, each_pack, by, trial, summary);
        if (steps == t.steps) break;
        if constexpr (Of::guesses) UNROLL for (int u = 0; u < UNITS; ++u) trial[u] = Of::guess(summary[u]);
    }

    Summary<Of>* const own = summaries_of<Of>(a, t) + first.piece;
    UNROLL for (int u = 0; u < UNITS; ++u)
        if (lane() == 0 && exists(t, first, u)) own[(first.unit + u) * t.pieces] = summary[u];
}
