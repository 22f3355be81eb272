// The summed gradients, from their partial sums, in a fixed order and in float64.
//
// A unit has a summary for each position and for each of the writer's pieces, which number t.steps.

#define ADD_PARTIAL(name) sums.name.of[0][0] += early[k].partial_##name[0];

KERNEL {
    const Index unit = unit_in(blockIdx.x);
    GradientSums<1, double> sums;
    ROLLED for (Index first = lane(); first < Index(t.summaries); first += PACKS * lanes()) {
        Early early[PACKS];
        UNROLL for (int k = 0; k < PACKS; ++k) {
            const Index summary = first + k * lanes();
            early[k].load(a, t, {modulo(summary, t.steps), 0, unit, quotient(summary, t.steps)});
        }
        UNROLL for (int k = 0; k < PACKS; ++k) { SUMMED(ADD_PARTIAL) }
    }
    sums.each(a, [](auto& one, auto&) { one.sum_over_lanes(); });
    if (lane() == 0) sums.store(a, t, {0, 0, unit, 0});
}
