// Dynamic scales. The elements that share one are divided by it once their biggest is known.

#if SCALED
// It joins with +=, so that the sums of reduce.cuh serve. As integers, NaNs come out on top.
struct Biggest {
    Choice<sizeof(real) == 4, unsigned, unsigned long long>::Type bits;

    DEVICE void operator+=(Biggest other) { bits = max(bits, other.bits); }

    DEVICE real scale() const {
        real magnitude;
        memcpy(&magnitude, this, sizeof magnitude);
        return scale_of(magnitude);
    }
};

DEVICE Biggest shuffled(Biggest v, int distance) { return {shuffled(v.bits, distance)}; }

// A pack that has a run of each half of its row lies in two blocks.
constexpr int SIDES = SCALES_BLOCKS && HALVES ? 2 : 1, SIDE = PACK / SIDES;
using PackBiggest = Biggest[SIDES];

DEVICE void add_pack(PackBiggest& biggest, const Table& t, Place place, const real (&y)[PACK]) {
    UNROLL for (int e = 0; e < PACK; ++e) {
        const real magnitude = fabs(y[e]);
        Biggest one;
        memcpy(&one, &magnitude, sizeof one);
        if (exists(t, place, e)) biggest[e / SIDE] += one;
    }
}

// Among the lanes that share a scale: a few if SCALES_BLOCKS, and otherwise the team.
template <int N>
DEVICE void share_biggest(PackBiggest (&biggest)[N], const Table& t) {
    if (SCALES_BLOCKS) warp_sum<N, SIDES>(biggest, 1, int(t.scale_lanes));
    else sum_over_x<N, SIDES>(biggest);
}

// What a pack's elements are scaled by, once `biggest` is shared.
struct Scales {
    real of[SIDES], ready[SIDES];

    DEVICE Scales(const PackBiggest& biggest) {
        UNROLL for (int side = 0; side < SIDES; ++side)
            of[side] = biggest[side].scale(), ready[side] = prepared(of[side]);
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
