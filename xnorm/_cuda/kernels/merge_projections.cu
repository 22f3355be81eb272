// Completes each slice for dx, from the sums of its pieces, which are the positions here.

KERNEL {
    const Arguments a = ARGUMENTS;
    const Place first = {0, 0, unit_in(blockIdx.x), lane()};

    Sums<3, 1, double> sums;
    for (Place place = first; exists(g, place); place = after(place, 1)) {
        const Projected<real> piece = a.projected(g, place);
        sums.add(0, 0, piece.sum_g);
        sums.add(1, 0, piece.sum_gx);
        sums.add(2, 0, piece.sum_xhat);
    }
    sums.sum_over_lanes();
    if (lane() > 0 || !exists(g, first)) return;

    const Projected<double> whole = {sums.of[0][0], sums.of[1][0], sums.of[2][0]};
    Slice<real>& slice = a.slices(g, first);
    slice = slice_of(slice.by.as<double>(), double(g.count), whole).as<real>();
}
