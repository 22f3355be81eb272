// The round after the SETTLED ones, over one piece of a long group.

GROUP_KERNEL {
    using Of = Round<SETTLED>;
    own.keep_piece(t);
    if (!any_team(exists(t, own.head))) return;
    Passes passes(a, t, own);
    passes.settle_merged();
    Summary<Of> summary[UNITS];
    passes.read<Of>(summary);
    UNROLL for (int u = 0; u < UNITS; ++u)
        if (lane() == 0 && exists(t, own.head, u)) own.summaries<Of>(a, t, u)[own.part] = summary[u];
}
