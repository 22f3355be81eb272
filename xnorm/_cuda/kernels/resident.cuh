// A lane's share of the slices that its team holds in registers.

DEVICE real slice_length(const Table& t) { return Index(SHARES_LANES ? t.count : t.positions); }

constexpr bool FIXED_FIRST = BACKWARD || MEASURES_OPERANDS || EAGER;

struct Held {
    Fixed fixed;
    Early early[PACKS];
    real widened_x[PACKS][PACK];

    DEVICE real x(int k, int e) const { return PACKED ? early[k].x.summed(e) : widened_x[k][e]; }

    DEVICE Paired at(
        const Arguments& a, const Table& t, Place place, int k, int e, const Late& late,
        const Normalizer<real>& by) const {
        return paired(a, t, place, e, by, [&](int i, const Element&) { return x(k, i); }, fixed, early[k], late);
    }

    // Comes before each pass over the packs.
    DEVICE void repack() {
        if (PACKED) UNROLL for (int k = 0; k < PACKS; ++k) early[k].repack();
    }

    DEVICE void load(const Arguments& a, const Table& t, Place first) {
        // With two arrays to make x of, there is no room for more than four packs of each.
        constexpr int BATCH = !BACKWARD && (ADDS || PRE) && PACKS % 4 == 0 ? 4 : PACKS;
        UNROLL for (int start = 0; start < PACKS; start += BATCH) {
            UNROLL for (int k = start; k < start + BATCH; ++k) early[k].load(a, t, after(t, first, k));
            if (start == 0 && FIXED_FIRST) fixed.load(a, t, head_of(first));
            if (PACKED) continue;
            UNROLL for (int k = start; k < start + BATCH; ++k) {
                // Random numbers cost too much to be drawn past the slice's end.
                if (DROPS_FIRST && !exists(t, after(t, first, k))) UNROLL for (real& v : widened_x[k]) v = 0;
                else read_source(a, t, after(t, first, k), fixed, early[k], widened_x[k]);
            }
        }
        prefetch_late(a, t, first);
    }

    DEVICE void find_moments(
        const Arguments& a, const Table& t, Place first, Moments<real> (&moments)[UNITS]) {
        UNROLL for (int u = 0; u < UNITS; ++u) moments[u].pivot = 0;
        const auto each_pack = [&](auto visit) {
            repack();
            UNROLL for (int k = 0; k < PACKS; ++k) {
                real values[PACK];
                UNROLL for (int e = 0; e < PACK; ++e) values[e] = x(k, e);
                const Place place = after(t, first, k);
                visit(place, values, Counted(a, t, place, fixed, early[k]));
            }
        };
        measure<UNITS>(t, first, slice_length(t), each_pack, moments);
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
