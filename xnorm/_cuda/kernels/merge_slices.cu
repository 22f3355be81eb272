// Each slice, from its summaries, for a pass whose blocks cannot merge them for themselves.

KERNEL {
    using T = Choice<MERGES_WIDE, double, real>::Type;
    const Place place = {0, 0, unit_in(blockIdx.x), 0};
    const Slice<real> found = merge_slice<T>(a, t, {lane(), lanes()}, place.unit, exists(t, place), true);
    if (lane() == 0 && exists(t, place)) a.slices.store_one(t, place, found);
}
