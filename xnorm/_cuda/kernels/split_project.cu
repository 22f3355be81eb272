// The sums that dx needs, over one piece of each unit.

KERNEL {
    const Arguments a = ARGUMENTS;
    const Place first = first_place(g, blockIdx.x);
    Fixed fixed;
    fixed.load(a, g, head_of(first));

    ProjectionSums<PACK> sums;
    stream(a, g, first, g.steps, [&](Place place, const Early& early) {
        Late late;
        late.load(a, g, place);
        UNROLL for (int e = 0; e < PACK; ++e) {
            const Element at = element(a, e, fixed, early, late);
            const real xhat = normalized(at.SOURCE, at.slices.by);
            if (exists(g, place, e)) sums.add_element(e, weighted(at, upstream(at, xhat)), xhat);
        }
    });
    sums.sum_over_lanes();
    store_by_unit(a.projected, g, first, [&](int u) { return sums[u]; });
}
