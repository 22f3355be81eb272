// A split slice, from the summaries that its pieces left in the scratch.

// Each round has `all_summaries` of them.
template <class Of>
DEVICE Summary<Of>* summaries_of(const Arguments& a, const Table& t) {
    return reinterpret_cast<Summary<Of>*>(a.scratch + t.all_summaries * (Of::widths_before * sizeof(real)));
}

// Only the first lane's result is used.
template <class Of, class T>
struct Merging {
    template <class> static DEVICE Summary<Of, T> none(int) { return Of::template empty<T>(); }
    static DEVICE void join(int, Summary<Of, T>& a, const Summary<Of, T>& b) { a = Of::merged(a, b); }
};

// The lanes that merge one slice. They are a team, or, in a block that merges for itself, a part of
// a warp. For as many lanes, both sum in the same order.
struct Mergers {
    int lane, lanes;

    DEVICE bool any(bool condition) const {
        return MOST_SLICES > 0 ? __any_sync(WHOLE_WARP, condition) : any_team(condition);
    }

    // Joins a slice's summaries to `summary`, if it `wants` them.
    template <class Of, class T>
    DEVICE void join(const Arguments& a, const Table& t, Index slice, bool wants, Summary<Of, T>& summary) const {
        using How = Merging<Of, T>;
        const Summary<Of>* const own = summaries_of<Of>(a, t) + slice * t.summaries;
        Summary<Of, T> all[1][1] = {{summary}};
        for (Index i = lane; wants && i < Index(t.summaries); i += lanes)
            How::join(0, all[0][0], own[i].template as<T>());
        if constexpr (MOST_SLICES > 0) warp_sum<How, 1>(all, 1, lanes);
        else sum_over_x<How, 1>(all);
        summary = all[0][0];
    }
};

using Settling = Choice<MERGES_WIDE, double, real>::Type;

// The fields of the SETTLED rounds. All lanes call it, even for a slice that is not `present`. One
// that `reports` stores the statistics.
template <class T = Settling>
DEVICE Fields merge_slice(
    const Arguments& a, const Table& t, Mergers mergers, Index slice, bool present, bool reports) {
    const Place place = {0, 0, present ? slice * Index(t.slice_units) : Index(t.units), 0};
    const Single at = single(a, t, place);
    Fields by = {};
    each_round<SETTLED>([&](auto round) {
        using Of = decltype(round);
        const Fields before = by;
        if constexpr (Of::restores) Of::restore(at, before, T(t.count), by);
        const bool wants = present && !Of::is_restorable(at, before);
        Summary<Of, T> summary = {};
        if constexpr (Of::totals > 0) {
            summary = Of::template empty<T>();
            if (!Of::restores || mergers.any(wants)) mergers.join<Of, T>(a, t, slice, wants, summary);
        }
        if (!wants) return;
        Of::settle(at, before, T(t.count), summary, by);
        if constexpr (REPORTS) {
            if (reports && mergers.lane == 0) Of::report(at, before, T(t.count), summary, a, t, place);
        }
    });
    return by;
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
    const Arguments& a, const Table& t, Index tile, Index piece, Fields (&by)[UNITS]) {
    __shared__ Fields of_tile[MOST_SLICES];
    const TileSlices own(t, tile);
    const int shift = 32 - __clz(min(int(t.summaries), WARP) - 1), thread = thread_number();
    const Mergers mergers = {thread & ((1 << shift) - 1), 1 << shift};
    ROLLED for (int start = thread / WARP * WARP; start >> shift < own.count; start += MAX_THREADS) {
        const int i = (start + thread % WARP) >> shift;
        const Index slice = own.first + i;
        const bool reports = piece == 0 && slice * Index(t.slice_units) >= own.first_unit;
        const Fields found = merge_slice(a, t, mergers, slice, i < own.count, reports);
        if (i < own.count && mergers.lane == 0) of_tile[i] = found;
    }
    __syncthreads();  // all slices are merged
    UNROLL for (int u = 0; u < UNITS; ++u) {
        const Index unit = min(unit_in(tile) + u, Index(t.units) - 1);
        by[u] = of_tile[quotient(unit, t.slice_units) - own.first];
    }
}
#endif
