// A lane's share of the slices that its team holds in registers, through all rounds and the last pass.

DEVICE real slice_length(const Table& t) { return Index(SHARES_LANES ? t.count : t.positions); }

// What a lane has worked out of a pack.
struct Found {
    real source[PACK];
    Kept kept[PACK];

    DEVICE void fill(Element& at, int e) const {
        if (!PACKED) at.source = source[e];
        static_cast<Kept&>(at) = kept[e];
    }
};

struct Held {
    Fixed fixed;
    Early early[PACKS];
    Found found[PACKS];
    Fields by[UNITS] = {};

    DEVICE void load(const Arguments& a, const Table& t, Place first) {
        constexpr bool FINDS = Round<0>::finds_first;
        // With two arrays to make a value of, there is no room for more than four packs of each.
        constexpr int BATCH = !BACKWARD && (ADDS || FINDS) && PACKS % 4 == 0 ? 4 : PACKS;
        UNROLL for (int start = 0; start < PACKS; start += BATCH) {
            UNROLL for (int k = start; k < start + BATCH; ++k) early[k].load(a, t, after(t, first, k));
            if (start == 0 && FIXED_FIRST) fixed.load(a, t, head_of(first));
            if (PACKED && !FINDS) continue;
            UNROLL for (int k = start; k < start + BATCH; ++k) {
                const Place place = after(t, first, k);
#if ADDS
                if (is_spared(t, place)) found[k] = {};
                else store_total(a, t, place, fixed, early[k], found[k].source);
#else
                UNROLL for (int e = 0; e < PACK; ++e) found[k].source[e] = early[k].x.summed(e);
#endif
                find<Round<0>>(a, t, place, k);
            }
        }
        prefetch_late(a, t, first);
    }

    DEVICE void run_rounds(const Arguments& a, const Table& t, Place first) {
        each_round<SETTLED>([&](auto round) { run<decltype(round)>(a, t, first); });
        if (!FIXED_FIRST) fixed.load(a, t, head_of(first));
    }

    // Calls visit(k, place, outputs) for each pack. with_sums(k, add) calls add(sums) on the
    // GradientSums that the pack is to go to.
    template <class WithSums, class Visit>
    DEVICE void each_output(const Arguments& a, const Table& t, Place first, WithSums with_sums, Visit visit) {
        repack();
        // The late inputs are loaded again, from the cache, to spare the registers.
        each_with_late(a, t, first, [&](int k, Place place, const Late& late) {
            PackOutputs outputs;
            with_sums(k, [&](auto& sums) {
                UNROLL for (int e = 0; e < PACK; ++e) {
                    const Paired at = paired(a, t, place, e, fixed, early[k], late, found[k]);
                    outputs.add_element(e, exists(t, place, e), at, by[e % UNITS], sums);
                }
            });
            visit(k, place, outputs);
        });
    }

    template <class WithSums>
    DEVICE void store_outputs(const Arguments& a, const Table& t, Place first, WithSums with_sums) {
        each_output(a, t, first, with_sums, [&](int, Place place, const PackOutputs& of) { of.store(a, t, place); });
    }

private:
    // Random numbers cost too much to be drawn past the slice's end.
    static DEVICE bool is_spared(const Table& t, Place place) { return DROPS_FIRST && !exists(t, place); }

    template <class Of>
    static DEVICE Late late_for(const Arguments& a, const Table& t, Place place) {
        Late late = {};
        if constexpr (LATE_ROUNDS >> Of::number & 1) late.load(a, t, place);
        return late;
    }

    // Comes before each pass over the packs.
    DEVICE void repack() {
        UNROLL for (int k = 0; k < PACKS; ++k) {
            if (PACKED || RECOMPUTES) early[k].repack();
            if (!PACKED && RECOMPUTES) UNROLL for (real& v : found[k].source) forget<false>(v);
        }
    }

    // What a round keeps is found ahead of it, if the round may be repeated or spared.
    template <class Of>
    DEVICE void find(const Arguments& a, const Table& t, Place place, int k) {
        if constexpr (Of::finds_first) {
            if (is_spared(t, place)) {
                UNROLL for (Kept& kept : found[k].kept) kept = {};
                return;
            }
            const Late late = late_for<Of>(a, t, place);
            UNROLL for (int e = 0; e < PACK; ++e)
                Of::find(element(a, e, fixed, early[k], late, found[k]), by[e % UNITS], found[k].kept[e]);
        }
    }

    template <class Of>
    DEVICE void run(const Arguments& a, const Table& t, Place first) {
        if constexpr (Of::number > 0 && Of::finds_first) {
            repack();
            UNROLL for (int k = 0; k < PACKS; ++k)
                if (exists(t, after(t, first, k))) find<Of>(a, t, after(t, first, k), k);
        }
        real length = slice_length(t);
        if (Of::restores && CLUSTER > 1) forget(length);  // or its reciprocal is kept from step to step
        Fields before[UNITS];
        UNROLL for (int u = 0; u < UNITS; ++u) before[u] = by[u];
        const auto is_restored = [&](int u) { return Of::is_restorable(element(a, u, fixed), before[u]); };
        if constexpr (Of::restores) {
            bool is_needed = false;
            UNROLL for (int u = 0; u < UNITS; ++u) {
                Of::restore(element(a, u, fixed), before[u], length, by[u]);
                is_needed |= exists(t, head_of(first), u) && !is_restored(u);
            }
            if (!any_team(is_needed)) return;
        }

        Summary<Of> summary[UNITS] = {};
        if constexpr (Of::totals > 0) {
            const auto each_pack = [&](auto visit) {
                repack();
                UNROLL for (int k = 0; k < PACKS; ++k) {
                    const Place place = after(t, first, k);
                    visit(place, found[k].kept, fixed, early[k], late_for<Of>(a, t, place), found[k]);
                }
            };
            Trial<Of> trial[UNITS];
            UNROLL for (auto& one : trial) one = Of::template first_trial<real>();
            summarize<Of, UNITS>(a, t, first, length, each_pack, before, trial, summary);
        }
        UNROLL for (int u = 0; u < UNITS; ++u)
            if (!is_restored(u)) Of::settle(element(a, u, fixed), before[u], length, summary[u], by[u]);
        if constexpr (REPORTS) UNROLL for (int u = 0; u < UNITS; ++u) {
            const Place place = element_of(head_of(first), u);
            if (lane() == 0 && exists(t, head_of(first), u) && !is_restored(u))
                Of::report(single(a, t, place), before[u], length, summary[u], a, t, place);
        }
    }
};

// A block that fills a multiprocessor would leave memory idle while it sums. So it asks for the
// tile of the block that will follow it.
DEVICE void prefetch_next_tile(const Arguments& a, const Table& t, Place first) {
    first.unit = unit_in(block_number() + Index(t.ahead));
    if (!PREFETCHES || 2 * blockDim.x * blockDim.y <= MAX_THREADS * MIN_BLOCKS) return;
    first.position ^= SPAN;  // a neighbour's, or the loads' own would wait in registers until here
    prefetch_early(a, t, first);
}
