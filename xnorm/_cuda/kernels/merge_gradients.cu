// dweight and dbias, from their partial sums, in a fixed order and in float64.

#define ADD_PARTIAL(name) sums.add(Terms::name, 0, early.partial_##name[0]);
#define STORE_TOTAL(name) a.name.store(g, first, sums.of[Terms::name]);

KERNEL {
    using Terms = ParameterSums<1>;
    const Arguments a = ARGUMENTS;
    const Place first = first_place(g, blockIdx.x);

    Sums<HAS_DWEIGHT + HAS_DBIAS, 1, double> sums;
    stream(a, g, first, g.steps, [&](Place, const Early& early) { GRADIENTS(ADD_PARTIAL) });
    sums.sum_over_lanes();
    if (lane() == 0) { GRADIENTS(STORE_TOTAL) }
}
