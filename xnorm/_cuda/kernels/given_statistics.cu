// The statistics that a call returns when it was given its own. A thread has one slice.

KERNEL {
    const Place place = {0, 0, unit_in(blockIdx.x), 0};
    if (!exists(t, place)) return;
    const Single at = single(a, t, place);
    using T = decltype(at.var);
    store_statistics<T>(a, t, place, {}, {given_normalizer<T>(at), {}});
}
