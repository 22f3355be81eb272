// The loop of a block that has one piece of its units' positions.

DEVICE Index piece_length(const Table& t) { return Index(t.steps) * lanes() * SPAN; }

// This lane's first pack, in the given piece of the given tile of units.
DEVICE Place first_place(const Table& t, Index tile, Index piece) {
    return {piece, 0, unit_in(tile), piece * piece_length(t) + lane() * SPAN};
}

// Calls visit(place, inputs) for each pack of `steps` steps, with PACKS loads in flight. If
// IN_STEP it does so past the end too, for lanes that exchange what they find.
template <class Inputs = Early, bool IN_STEP = false, class Visit>
DEVICE void sweep(const Arguments& a, const Table& t, Place first, int steps, Visit visit) {
    ROLLED for (int step = 0; step < steps; step += PACKS, first = after(t, first, PACKS)) {
        Inputs inputs[PACKS];
        UNROLL for (int k = 0; k < PACKS; ++k) inputs[k].load(a, t, after(t, first, k));
        UNROLL for (int k = 0; k < PACKS; ++k)
            if (IN_STEP || exists(t, after(t, first, k))) visit(after(t, first, k), inputs[k]);
    }
}
