// The loop of a block that has one piece of its units' positions.

DEVICE Index piece_length(const Geometry& g) { return Index(g.steps) * lanes() * SPAN; }

// This lane's first pack, for the given one of the launch's blocks.
DEVICE Place first_place(const Geometry& g, Index block) {
    const Index piece = modulo(block, g.pieces);
    return {piece, 0, unit_in(quotient(block, g.pieces)), piece * piece_length(g) + lane() * SPAN};
}

// Calls visit(place, stage) for each pack of `steps` steps, with PACKS loads in flight.
template <class Stage = Early, class Visit>
DEVICE void stream(const Arguments& a, const Geometry& g, Place first, int steps, Visit visit) {
    ROLLED for (int step = 0; step < steps; step += PACKS, first = after(first, PACKS)) {
        Stage stages[PACKS];
        UNROLL for (int k = 0; k < PACKS; ++k) stages[k].load(a, g, after(first, k));
        UNROLL for (int k = 0; k < PACKS; ++k)
            if (exists(g, after(first, k))) visit(after(first, k), stages[k]);
    }
}

// Has a team's first lane write value_of(u) for each of its units.
template <class Table, class ValueOf>
DEVICE void store_by_unit(const Table& table, const Geometry& g, Place first, ValueOf value_of) {
    UNROLL for (int u = 0; u < UNITS; ++u)
        if (lane() == 0 && exists(g, first, u)) table(g, element_of(first, u)) = value_of(u);
}
