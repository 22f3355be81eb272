// Where an element lies in its row, which is x's last axis.
//
// A rotation needs both elements of a pair in one pack: element e has its partner at e ^ PARTNER.
// Interleaved pairs lie so in memory. Of HALVES, the walk takes PARTNER neighbours from the first
// half, then their partners, and so on. The elements that pass follow in their own order.

// See `Layouts`, which puts these first.
DEVICE Divisor row_length(const Table& t) { return t.divisors[0]; }
DEVICE Index rotated_length(const Table& t) { return t.numbers[0]; }
DEVICE int block_shift(const Table& t) { return t.numbers[1]; }
DEVICE Index row_blocks(const Table& t) { return t.numbers[2]; }

struct InRow {
    Index column, pair;
    bool passes;
};

DEVICE InRow in_row(const Table& t, Place at) {
    // From the start of a run and its partners, which leaves only constants to tell them apart.
    constexpr int APART = PARTNER ? PARTNER : 1;
    const int ahead = ODD_ROWS ? 0 : at.element % (2 * APART);
    const Index index = (ACROSS ? at.unit : at.position) - ahead;
    Index start = JOINS_ROWS ? modulo(index, row_length(t)) : index;
    // A row that starts in the second place of a pair takes its last element first, which passes.
    if (ODD_ROWS && (index - start) % 2) start = (start ? start : Index(row_length(t))) - 1;

    const bool passes = PASSES_SOME && start >= rotated_length(t);
    const Index pair = (start >> 1) + ahead % APART;
    const Index second = at.element & APART ? rotated_length(t) >> 1 : 0;
    return {HALVES && !passes ? pair + second : start + ahead, pair, passes};
}

// An element that passes has no entry. It loads the first, and does not use it.
DEVICE Index table_entry(const Table& t, Place at, bool by_pair) {
    const InRow found = in_row(t, at);
    return found.passes ? 0 : by_pair ? found.pair : found.column;
}
