// Dynamic scales. The elements that share one are divided by it once their biggest is known.

#if SCALED
// Of magnitudes. NaN comes out on top.
struct Biggest : Adding {
    static DEVICE void join(int, real& a, real b) { a = max_or_nan(a, b); }
};

// A pack that has a run of each half of its row lies in two blocks.
constexpr int SIDES = SCALES_BLOCKS && HALVES ? 2 : 1, SIDE = PACK / SIDES;
using PackBiggest = real[SIDES];

DEVICE void add_pack(PackBiggest& biggest, const Table& t, Place place, const real (&y)[PACK]) {
    UNROLL for (int e = 0; e < PACK; ++e)
        if (exists(t, place, e)) Biggest::join(0, biggest[e / SIDE], fabs(y[e]));
}

// Among the lanes that share a scale: a few if SCALES_BLOCKS, and otherwise the team.
template <int N>
DEVICE void share_biggest(PackBiggest (&biggest)[N], const Table& t) {
    if (SCALES_BLOCKS) warp_sum<Biggest, SIDES>(biggest, 1, int(t.scale_lanes));
    else sum_over_x<Biggest, SIDES>(biggest);
}

// What a pack's elements are scaled by, once `biggest` is shared.
struct Scales {
    real of[SIDES], ready[SIDES];

    DEVICE Scales(const PackBiggest& biggest) {
        UNROLL for (int side = 0; side < SIDES; ++side)
            of[side] = scale_of(biggest[side]), ready[side] = prepared(of[side]);
    }

    DEVICE void store(const Arguments& a, const Table& t, Place place) const {
        if ((SCALES_BLOCKS ? lane() & (int(t.scale_lanes) - 1) : lane()) != 0) return;
        UNROLL for (int side = 0; side < SIDES; ++side)
            a.scale_out.store_one(t, element_of(place, side * SIDE), of[side]);
    }

    DEVICE void store_scaled(const Arguments& a, const Table& t, Place place, const real (&y)[PACK]) const {
        real quotients[PACK];
        UNROLL for (int e = 0; e < PACK; ++e) quotients[e] = scaled(y[e], ready[e / SIDE]);
        a.out.store(t, place, quotients);
    }
};
#endif
