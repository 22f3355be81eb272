// Each slice's fields, for a pass whose blocks cannot merge its summaries, and its statistics.

#define STORE_FIELDS(name) a.name.store_one(t, place, by);

KERNEL {
    const Place place = {0, 0, unit_in(blockIdx.x), 0};
    const Fields by = merge_slice(a, t, {lane(), lanes()}, place.unit, exists(t, place), true);
    if (lane() == 0 && exists(t, place)) { FIELDS(STORE_FIELDS) }
}
