// A whole recipe, for slices that fit in a team's registers and share their summed outputs.
//
// A block is persistent: a lane keeps its positions from slice to slice, and sums their gradients.
// It steps through the units, which share the parameters of their segment, and pools its teams'
// sums at the end. Or, if STEPS_SEGMENTS, each unit has parameters of its own.

constexpr int CHAINS = STEPS_SEGMENTS ? PACK : SPAN;
using PackSums = GradientSums<CHAINS>;

// The sums of a lane's first REGISTER_PACKS packs lie in registers, and the rest in shared memory.
// No other thread touches those. Neighbouring threads have neighbouring words, for the banks' sake.
struct LaneSums {
    static constexpr int WIDTH = CHAINS * sizeof(real) < 16 ? CHAINS : 16 / sizeof(real);
    struct alignas(WIDTH * sizeof(real)) Word { real of[WIDTH]; };

    PackSums in_registers[PACKS];

    template <bool WRITES>
    static DEVICE void exchange(const Arguments& a, int k, PackSums& sums) {
        extern __shared__ __align__(16) char dynamic_shared[];
        int gradients = 0;
        sums.each(a, [&](auto&, auto&) { ++gradients; });
        const int words = (k - REGISTER_PACKS) * gradients * CHAINS / WIDTH;
        Word* at = reinterpret_cast<Word*>(dynamic_shared) + words * MAX_THREADS + thread_number();
        sums.each(a, [&](auto& one, auto&) {
            UNROLL for (int e = 0; e < CHAINS; e += WIDTH, at += MAX_THREADS) {
                Word word;
                if (!WRITES) word = *at;
                UNROLL for (int i = 0; i < WIDTH; ++i) {
                    if (WRITES) word.of[i] = one.of[0][e + i];
                    else one.of[0][e + i] = word.of[i];
                }
                if (WRITES) *at = word;
            }
        });
    }

    DEVICE LaneSums(const Arguments& a) {
        UNROLL for (int k = REGISTER_PACKS; k < PACKS; ++k) exchange<true>(a, k, in_registers[k]);
    }

    template <class Change>
    DEVICE void change(const Arguments& a, int k, Change how) {
        if (k < REGISTER_PACKS) return how(in_registers[k]);
        PackSums sums;
        exchange<false>(a, k, sums);
        how(sums);
        exchange<true>(a, k, sums);
    }
};

// A lane's first pack in a tile of units or, if STEPS_SEGMENTS, in a segment.
DEVICE Place place_in(const Table& t, Index turn) {
    const Index other = quotient(block_number(), t.pieces);
    if (STEPS_SEGMENTS) return {0, turn, unit_in(other), lane() * SPAN};
    return {0, other, unit_in(turn), lane() * SPAN};
}

KERNEL {
    LaneSums lane_sums(a);

    // The pieces interleave, so blocks that run together touch neighbouring memory.
    const Index pieces = t.pieces, end = Index(t.steps) * pieces;
    Index turn = modulo(block_number(), t.pieces);
    ROLLED for (; turn < end; turn += pieces) {
        Place place = place_in(t, turn);
        // What follows from the position is worked out anew: kept between steps, it would spill.
        int position = place.position;
        forget(position);
        place.position = position;
        Place next = place_in(t, turn + pieces);
        next.position = position;
        Held held;
        held.load(a, t, place);
        if (PREFETCHES) prefetch_early(a, t, next);
        held.run_rounds(a, t, place);
        held.store_outputs(a, t, place, [&](int k, auto add) { lane_sums.change(a, k, add); });
    }

    Place first = place_in(t, turn - end);
    first.piece = turn - end;
    UNROLL for (int k = 0; k < PACKS; ++k) {
        lane_sums.change(a, k, [&](PackSums& sums) {
            if constexpr (POOLS_TEAMS) sums.each(a, [](auto& one, auto&) { one.sum_over_teams(); });
            if (!POOLS_TEAMS || team() == 0) sums.store(a, t, after(t, first, k));
        });
    }
}
