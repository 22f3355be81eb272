// A split slice, from the entries that its pieces left in the scratch.

// The lanes that merge one slice. They are a team, or, in a block that merges for itself, a part of
// a warp. For as many lanes, both sum in the same order.
struct Mergers {
    int lane, lanes;

    template <int M, class T>
    DEVICE void sum(Sums<M, 1, T>& sums) const {
        if constexpr (MOST_SLICES > 0) warp_sum<M, 1>(sums.of, 1, lanes);
        else sum_over_x<M, 1>(sums.of);
    }

    DEVICE bool any(bool condition) const {
        return MOST_SLICES > 0 ? __any_sync(WHOLE_WARP, condition) : any_team(condition);
    }

    // Calls visit(entry) for this lane's share of a slice's entries, if it `wants` them.
    template <class Entry, class Visit>
    DEVICE void each(char* entries, const Table& t, Index slice, bool wants, Visit visit) const {
        const Entry* const own = reinterpret_cast<const Entry*>(entries) + slice * t.entries;
        for (Index i = lane; wants && i < Index(t.entries); i += lanes) visit(own[i]);
    }
};

// An entry stands for `count` elements at its mean, and adds its own spread to their squares. So
// entries are measured as elements are, in rounds, and their merge is a plain sum.
template <class T>
DEVICE Moments<T> merge_moments(
    const Arguments& a, const Table& t, Mergers mergers, Index slice, bool wants) {
    T scale = 1, pivot = 0;
    ROLLED for (int round = 0;; ++round) {
        Sums<MEASURED_TERMS, 1, T> sums;
        mergers.each<Moments<real>>(a.scratch, t, slice, wants, [&](const Moments<real>& entry) {
            const Moments<T> piece = entry.as<T>();
            if (MASKED && piece.count == 0) return;
            sums.add(COUNTS, 0, piece.count);
            const T ratio = scale / piece.scale;
            sums.add(SQUARES, 0, piece.m2 * ratio * ratio);
            if (!CENTERED) return;
            const T d = fma(piece.offset, ratio, deviation(piece.pivot, ratio, pivot));
            sums.add_product(SQUARES, 0, piece.count * d, d);
            sums.add_product(DEVIATIONS, 0, piece.count, d);
        });
        mergers.sum(sums);
        const T sum_d = sums.of[DEVIATIONS][0], sum_dd = sums.of[SQUARES][0];
        const T count = MASKED ? sums.of[COUNTS][0] : T(t.count);
        const Moments<T> moments = moments_of(count, scale, pivot, sum_d, sum_dd);
        const bool again = wants && adjust(round, moments, sum_dd, scale, pivot);
        if (round == LAST_ROUND || !mergers.any(again)) return moments;
    }
}

// All lanes call it, even for a slice that is not `present`. One that `reports` stores statistics.
template <class T>
DEVICE Slice<real> merge_slice(
    const Arguments& a, const Table& t, Mergers mergers, Index slice, bool present, bool reports) {
    const Place place = {0, 0, present ? slice * Index(t.slice_units) : Index(t.units), 0};
    Slice<T> found = {};
    bool measures = present;
    const Single at = single(a, t, place);
#if SAVED
    found.by = restored_normalizer(at, T(t.count));
    measures = present && !is_restorable(at);
#endif
    if (!SAVED || mergers.any(measures)) {
        const Moments<T> moments = merge_moments<T>(a, t, mergers, slice, measures);
        if (measures) found.by = normalizer(at, moments);
        if (present && reports && mergers.lane == 0) store_statistics(a, t, place, moments, found.by);
    }
#if MERGES_PROJECTIONS
    Sums<3, 1, T> sums;
    mergers.each<Projected<real>>(a.scratch + t.projected, t, slice, present, [&](const auto& entry) {
        sums.add(0, 0, entry.sum_g);
        sums.add(1, 0, entry.sum_gx);
        sums.add(2, 0, entry.sum_xhat);
    });
    mergers.sum(sums);
    found = slice_of(found.by, T(t.count), Projected<T>{sums.of[0][0], sums.of[1][0], sums.of[2][0]});
#endif
    return found.template as<real>();
}

#if MOST_SLICES
// The slices that a tile's units lie in, which are neighbours.
struct TileSlices {
    Index first_unit, first, count;

    DEVICE TileSlices(const Table& t, Index tile) : first_unit(tile * teams() * UNITS) {
        const Index last_unit = min(first_unit + teams() * UNITS, Index(t.units)) - 1;
        first = quotient(first_unit, t.slice_units);
        count = quotient(last_unit, t.slice_units) - first + 1;
    }
};

// The block merges its tile's slices, each once, and a thread takes those of its units. A slice's
// statistics are stored by the first piece of the tile that has its first unit.
DEVICE void merge_tile(
    const Arguments& a, const Table& t, Index tile, Index piece, Slice<real> (&slices)[UNITS]) {
    __shared__ Slice<real> of_tile[MOST_SLICES];
    const TileSlices own(t, tile);
    const int shift = 32 - __clz(min(int(t.entries), WARP) - 1), thread = thread_number();
    const Mergers mergers = {thread & ((1 << shift) - 1), 1 << shift};
    ROLLED for (int start = thread / WARP * WARP; start >> shift < own.count; start += MAX_THREADS) {
        const int i = (start + thread % WARP) >> shift;
        const Index slice = own.first + i;
        const bool reports = piece == 0 && slice * Index(t.slice_units) >= own.first_unit;
        const Slice<real> found = merge_slice<real>(a, t, mergers, slice, i < own.count, reports);
        if (i < own.count && mergers.lane == 0) of_tile[i] = found;
    }
    __syncthreads();  // all slices are merged
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Index unit = min(unit_in(tile) + u, Index(t.units) - 1);
        slices[u] = of_tile[quotient(unit, t.slice_units) - own.first];
    }
}
#endif
