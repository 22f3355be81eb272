// The outputs of one pack. None is stored before all are known, as one may replace an input.

#define STORED_MEMBER(name) real name[PACK];
#define GET_SUM(name) so_far.name = sums.name.of[0][e % CHAINS];
#define PUT_SUM(name) sums.name.of[0][e % CHAINS] = found.name;
#define PUT_STORED(name) name[e] = found.name;
#define STORE_STORED(name) a.name.store(t, place, name);
struct PackOutputs {
    STORED(STORED_MEMBER)

    template <int CHAINS>
    DEVICE void add_element(int e, bool counts, const Paired& at, const Fields& by, GradientSums<CHAINS>& sums) {
        Outputs so_far;
        SUMMED(GET_SUM)
        const Outputs found = last_pass(at, by, so_far);
        STORED(PUT_STORED)
        if (counts) { SUMMED(PUT_SUM) }
    }

    DEVICE void store(const Arguments& a, const Table& t, Place place) const { STORED(STORE_STORED) }
};
