// The last pass over one piece of a long group, and the group's statistics.

GROUP_KERNEL {
    own.keep_piece(t);
    if (!exists(t, own.head) || (!STORES && own.part > 0)) return;
    Passes passes(a, t, own);
    passes.settle_merged();
    passes.store();
}
