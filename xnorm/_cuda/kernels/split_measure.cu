// The moments of one piece of each unit. A residual add stores its total here.

KERNEL {
    const Place first = first_place(t, quotient(blockIdx.x, t.pieces), modulo(blockIdx.x, t.pieces));
    if (!must_measure(a, t, first)) return;
    if (ADDS) {
        Fixed fixed;
        fixed.load(a, t, head_of(first));
        sweep(a, t, first, t.steps, [&](Place place, const Early& early) {
            real x[PACK];
            read_source(a, t, place, fixed, early, x);
        });
    }
    measure_piece(a, t, first);
}
