// Dynamic scales. The elements that share one are divided by it once their biggest is known.

#if SCALED
// It joins with +=, so that the sums of reduce.cuh serve. As integers, NaNs come out on top.
struct Biggest {
    Choice<sizeof(real) == 4, unsigned, unsigned long long>::Type bits;

    DEVICE void operator+=(Biggest other) { bits = max(bits, other.bits); }

    DEVICE void add_pack(const Table& t, Place place, const real (&y)[PACK]) {
        UNROLL for (int e = 0; e < PACK; ++e) {
            const real magnitude = fabs(y[e]);
            Biggest one;
            memcpy(&one, &magnitude, sizeof one);
            if (exists(t, place, e)) *this += one;
        }
    }

    DEVICE real scale() const {
        real magnitude;
        memcpy(&magnitude, this, sizeof magnitude);
        return scale_of(magnitude);
    }
};

DEVICE Biggest shuffled(Biggest v, int distance) { return {shuffled(v.bits, distance)}; }

DEVICE void store_scaled(
    const Arguments& a, const Table& t, Place place, const real (&y)[PACK], real scale) {
    real quotients[PACK];
    UNROLL for (int e = 0; e < PACK; ++e) quotients[e] = scaled(y[e], scale);
    a.out.store(t, place, quotients);
}
#endif
