// Each slice's normalizer, from the moments of its pieces, which are the positions here.
//
// The merges are the second level of a long sum, and few, so they are in float64.

// The number of lanes is a power of two, and each has a piece or more.
DEVICE Moments<double> merge_pieces(const Arguments& a, const Geometry& g, Place place) {
    Moments<double> moments = {};
    if (exists(g, place)) moments = a.moments(g, place).as<double>();
    for (place = after(place, 1); exists(g, place); place = after(place, 1))
        moments = merge(moments, a.moments(g, place).as<double>());

    __shared__ Moments<double> of_thread[MAX_THREADS];
    const int thread = team() * lanes() + lane();
    for (int gap = lanes() / 2; gap > 0; gap /= 2) {
        if (lane() >= gap && lane() < 2 * gap) of_thread[thread] = moments;
        __syncthreads();
        if (lane() < gap) moments = merge(moments, of_thread[thread + gap]);
    }
    return moments;
}

KERNEL {
    const Arguments a = ARGUMENTS;
    const Place first = {0, 0, unit_in(blockIdx.x), lane()};
    Fixed fixed;
    fixed.load(a, g, head_of(first));
    const Element at = element(a, 0, fixed);

    Moments<double> moments[1] = {};
    if (__syncthreads_or(exists(g, first) && !is_restorable(at)))
        moments[0] = merge_pieces(a, g, first);
    if (lane() > 0 || !exists(g, first)) return;

    Normalizer<double> by[1] = {normalizer(moments[0], double(a.eps))};
#if SAVED
    if (is_restorable(at)) by[0] = restored_normalizer(at, double(g.count));
#endif
    a.slices(g, first) = {by[0].as<real>(), {}};
    store_statistics(a, g, first, moments, by);
}
