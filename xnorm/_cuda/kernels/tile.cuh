// How the threads of a block are laid over the arrays.
//
// A kernel sees its arrays as units by positions, and sums over the positions of each unit. The
// unit is usually a slice. A team of lanes shares the positions of one unit, and each access of a
// lane is a pack of PACK neighbours in memory. These are positions of one unit, or, if ACROSS, one
// position of PACK units. threadIdx.x always follows memory, so that accesses coalesce.

// Offsets have 64 bits. Indices, which are divided, have 32 where that is enough.
#if WIDE_INDEX
using Index = long long;
using Unsigned = unsigned long long;
#else
using Index = int;
using Unsigned = unsigned;
#endif

constexpr int UNITS = ACROSS ? PACK : 1;  // in a pack
constexpr int SPAN = ACROSS ? 1 : PACK;   // the positions in a pack

// A kernel that shares its positions or units among blocks gives each block a piece. The groups
// are a third loop, for the kernel that needs one.
struct Place {
    Index piece, group, unit, position;
};

struct Geometry {
    long long pieces, groups, units, positions;
    long long steps;  // of a thread's loop
    long long count;  // the elements of a slice
    long long ahead;  // the blocks that the device runs at once
    long long numbers[NUMBERS];  // the sizes and strides that the layouts refer to
};

DEVICE int lane() { return ACROSS ? threadIdx.y : threadIdx.x; }
DEVICE int lanes() { return ACROSS ? blockDim.y : blockDim.x; }
DEVICE int team() { return ACROSS ? threadIdx.x : threadIdx.y; }
DEVICE int teams() { return ACROSS ? blockDim.x : blockDim.y; }

// The first unit of this thread's team, in the block that has the given tile of units.
DEVICE Index unit_in(Index tile) { return (tile * teams() + team()) * UNITS; }

// The place of a lane's pack, `steps` after the one at `place`.
DEVICE Place after(Place place, int steps) {
    place.position += steps * lanes() * SPAN;
    return place;
}

// The place of element e of a pack.
DEVICE Place element_of(Place place, int e) {
    (ACROSS ? place.unit : place.position) += e;
    return place;
}

// Where the values lie that a unit has only one of.
DEVICE Place head_of(Place place) {
    place.position = 0;
    return place;
}

// Whether element e of a pack exists. An array ends on a multiple of GRAIN, so few tests remain.
DEVICE bool exists(const Geometry& g, Place pack, int e = 0) {
    const Place place = element_of(pack, e / GRAIN * GRAIN);
    return place.unit < Index(g.units) && place.position < Index(g.positions) &&
           (!GROUPED || place.group < Index(g.groups));
}

DEVICE Index quotient(Index i, long long divisor) { return Unsigned(i) / Unsigned(divisor); }
DEVICE Index modulo(Index i, long long divisor) { return Unsigned(i) % Unsigned(divisor); }
