// y, for slices that fit in a team's registers. Each element is read once and written once.

KERNEL {
    const Arguments a = ARGUMENTS;
    const Place first = {0, 0, unit_in(blockIdx.x), lane() * SPAN};

    // A residual add has two arrays in flight, and no room for more than four packs of each.
    constexpr int BATCH = ADDS && PACKS % 4 == 0 ? 4 : PACKS;
    Early early[PACKS];
    real x[PACKS][PACK];
    UNROLL for (int start = 0; start < PACKS; start += BATCH) {
        UNROLL for (int k = start; k < start + BATCH; ++k) early[k].load(a, g, after(first, k));
        UNROLL for (int k = start; k < start + BATCH; ++k)
            read_source(a, g, after(first, k), early[k], x[k]);
    }
    // A block that fills a multiprocessor would leave memory idle while it sums.
    if (PREFETCHES && 2 * blockDim.x * blockDim.y > MAX_THREADS * MIN_BLOCKS)
        prefetch_early(a, g, {0, 0, unit_in(blockIdx.x + Index(g.ahead)), first.position});

    Moments<real> moments[UNITS];
    Normalizer<real> by[UNITS];
    measure_resident(g, first, x, moments);
    UNROLL for (int u = 0; u < UNITS; ++u) by[u] = normalizer(moments[u], a.eps);
    if (lane() == 0) store_statistics(a, g, first, moments, by);

    Fixed fixed;
    fixed.load(a, g, head_of(first));
    UNROLL for (int k = 0; k < PACKS; ++k) {
        const Place place = after(first, k);
        if (!exists(g, place)) break;
        Late late;
        late.load(a, g, place);
        real y[PACK];
        UNROLL for (int e = 0; e < PACK; ++e)
            y[e] = output(element(a, e, fixed, early[k], late), normalized(x[k][e], by[e % UNITS]));
        a.out.store(g, place, y);
    }
}
