// A whole recipe, for groups that one team reads. Its later passes find them in the cache.

GROUP_KERNEL {
    if (own.part > 0) own.drop(t);
    if (!any_team(exists(t, own.head))) return;
    Passes passes(a, t, own);
    each_round<SETTLED>([&](auto round) {
        using Of = decltype(round);
        Summary<Of> summary[UNITS] = {};
        if constexpr (Of::totals > 0) passes.template read<Of>(summary);
        passes.template settle<Of>(summary);
    });
    passes.store();
}
