// The moments of one piece of each unit. A residual add stores its total here.

struct Source : Pack<decltype(Arguments::SOURCE)::Layout> {
    DEVICE void load(const Arguments& a, const Geometry& g, Place place) {
        Pack::load(a.SOURCE, g, place);
    }
};

DEVICE void measure_steps(
    const Arguments& a, const Geometry& g, Place first, int steps, Moments<real> (&moments)[UNITS]) {
    const Index left = Index(g.positions) - first.piece * piece_length(g);
    const real count = real(min(left, Index(steps) * lanes() * SPAN));
    const auto each_pack = [&](auto visit) {
        stream<Source>(a, g, first, steps, [&](Place place, const Source& source) {
            real x[PACK];
            UNROLL for (int e = 0; e < PACK; ++e) x[e] = source[e];
            visit(place, x);
        });
    };
    measure<PACK>(g, first, count, each_pack, moments);
}

KERNEL {
    const Arguments a = ARGUMENTS;
    const Place first = first_place(g, blockIdx.x);
    Fixed fixed;
    fixed.load(a, g, head_of(first));
    if (!must_measure(a, g, first, fixed)) return;

    if (ADDS) {
        stream(a, g, first, g.steps, [&](Place place, const Early& early) {
            real x[PACK];
            read_source(a, g, place, early, x);
        });
    }

    // A single channel often lies far from 0. The mean of the piece's start is then a pivot that
    // spares a second reading of the whole.
    Moments<real> moments[UNITS] = {};
    ROLLED for (int steps = CENTERED && ACROSS ? PACKS : g.steps;; steps = g.steps) {
        measure_steps(a, g, first, steps, moments);
        if (steps == g.steps) break;
        UNROLL for (int u = 0; u < UNITS; ++u) moments[u].pivot = mean_of(moments[u]);
    }
    store_by_unit(a.moments, g, first, [&](int u) { return moments[u]; });
}
