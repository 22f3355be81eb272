// The sums over all that shares a parameter or an operand, for each gradient of SUMMED.

#define SUM_MEMBER(name) Sums<1, CHAINS, T> name;
#define VISIT_SUM(name) visit(name, a.name);
template <int CHAINS, class T = real>
struct GradientSums {
    SUMMED(SUM_MEMBER)

    // Calls visit(sums, array) for each gradient.
    template <class Visit>
    DEVICE void each(const Arguments& a, Visit visit) { SUMMED(VISIT_SUM) }

    DEVICE void store(const Arguments& a, const Table& t, Place place) {
        each(a, [&](auto& sums, auto& array) {
            T values[PACK];
            UNROLL for (int e = 0; e < PACK; ++e) values[e] = sums.of[0][e % CHAINS];
            array.store(t, place, values);
        });
    }
};
