// One level of the tree that merges a long group's summaries, in the round after the SETTLED ones.
// A team joins up to `fan` of them, `least` packs apart, and leaves the result in place of the first.

GROUP_KERNEL {
    using Of = Round<SETTLED>;
    using How = Merging<Of, real>;
    const Index stride = Index(own.all.least) / Index(own.all.piece), fan = own.all.fan;
    const Index count = min((own.pieces() + stride - 1) / stride - own.part, fan);
    const bool merges = exists(t, own.head) && own.part % fan == 0 && count > 1;
    if (!any_team(merges)) return;
    Summary<Of>* const first = own.summaries<Of>(a, t, 0) + own.part * stride;
    Summary<Of> all[1][1] = {{Of::empty<real>()}};
    for (Index i = lane(); merges && i < count; i += lanes()) How::join(0, all[0][0], first[i * stride]);
    warp_sum<How, 1>(all, 1, lanes());
    if (merges && lane() == 0) *first = all[0][0];
}
