// A split slice, from the summaries that its pieces left in the scratch.

// Summaries join with +=, so that the sums of reduce.cuh serve. Only the first lane's result is used.
template <class T>
DEVICE void operator+=(Moments<T>& a, const Moments<T>& b) { a = merged(a, b); }

template <class T>
DEVICE void operator+=(Totals<T>& a, const Totals<T>& b) {
    a = {a.first + b.first, a.second + b.second, a.third + b.third};
}

template <template <class> class Summary, class T>
DEVICE Summary<T> shuffled(Summary<T> summary, int distance) {
    T fields[sizeof summary / sizeof(T)];
    memcpy(fields, &summary, sizeof summary);
    UNROLL for (T& field : fields) field = shuffled(field, distance);
    memcpy(&summary, fields, sizeof summary);
    return summary;
}

// The lanes that merge one slice. They are a team, or, in a block that merges for itself, a part of
// a warp. For as many lanes, both sum in the same order.
struct Mergers {
    int lane, lanes;

    DEVICE bool any(bool condition) const {
        return MOST_SLICES > 0 ? __any_sync(WHOLE_WARP, condition) : any_team(condition);
    }

    // A slice's summaries, if it `wants` them, joined to `none`.
    template <template <class> class Summary, class T>
    DEVICE Summary<T> join(char* summaries, const Table& t, Index slice, bool wants, Summary<T> none) const {
        const auto own = reinterpret_cast<const Summary<real>*>(summaries) + slice * t.summaries;
        Summary<T> all[1][1] = {{none}};
        for (Index i = lane; wants && i < Index(t.summaries); i += lanes) all[0][0] += own[i].template as<T>();
        if constexpr (MOST_SLICES > 0) warp_sum<1, 1>(all, 1, lanes);
        else sum_over_x<1, 1>(all);
        return all[0][0];
    }
};

// All lanes call it, even for a slice that is not `present`. One that `reports` stores statistics.
template <class T>
DEVICE Slice<real> merge_slice(
    const Arguments& a, const Table& t, Mergers mergers, Index slice, bool present, bool reports) {
    const Place place = {0, 0, present ? slice * Index(t.slice_units) : Index(t.units), 0};
    Moments<T> moments = {0, 1, 0, 0, 0};
    Slice<T> found = {};
    bool measures = present;
    const Single at = single(a, t, place);
#if SAVED
    found.by = restored_normalizer(at, T(t.count));
    measures = present && !is_restorable(at);
#endif
#if MEASURES
    if (!SAVED || mergers.any(measures)) moments = mergers.join(a.scratch, t, slice, measures, moments);
#elif !GIVEN
    moments = whole_moments<T>(at);
#endif
    if (measures) found.by = normalizer(at, moments);
#if MERGES_PROJECTIONS
    Totals<T> sums = {};
    if (PROJECTION_SUMS) sums = mergers.join(a.scratch + t.projected, t, slice, present, sums);
    found = slice_of(at, found.by, T(t.count), sums);
#endif
    if (present && reports && mergers.lane == 0) store_statistics(a, t, place, moments, found);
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
    const int shift = 32 - __clz(min(int(t.summaries), WARP) - 1), thread = thread_number();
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
