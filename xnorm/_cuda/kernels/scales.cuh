// Dynamic scales. The elements that share one are divided by it once their biggest is known.

#if SCALED
template <class T>
DEVICE T max_or_nan(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<T, float>) asm("max.ftz.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (same<T, float>) return a;
#endif
    return a > b || a != a ? a : b;
}

// It joins with +=, so that the sums of reduce.cuh serve. NaN comes out on top.
struct Biggest {
    real magnitude;

    DEVICE void operator+=(Biggest other) { magnitude = max_or_nan(magnitude, other.magnitude); }
};

DEVICE Biggest shuffled(Biggest v, int distance) { return {shuffled(v.magnitude, distance)}; }

// A pack that has a run of each half of its row lies in two blocks.
constexpr int SIDES = SCALES_BLOCKS && HALVES ? 2 : 1, SIDE = PACK / SIDES;
using PackBiggest = Biggest[SIDES];

DEVICE void add_pack(PackBiggest& biggest, const Table& t, Place place, const real (&y)[PACK]) {
    UNROLL for (int e = 0; e < PACK; ++e)
        if (exists(t, place, e)) biggest[e / SIDE] += {fabs(y[e])};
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
            of[side] = scale_of(biggest[side].magnitude), ready[side] = prepared(of[side]);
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
