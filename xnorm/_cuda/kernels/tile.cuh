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

// A kernel that shares its positions or units among blocks gives each block a piece. The segments
// are a third loop, for the kernels that sum gradients.
struct Place {
    Index piece, segment, unit, position;
    int element;  // of its pack
};

struct NoItem;  // of an array that has no memory

// An element's index in x, as that of its run's first and a constant. Four neighbours share a draw
// of random words: see `Words.dealt`. An element's is the one at `counter` or the next.
struct ElementIndex {
    long long first;
    int ahead;

    DEVICE ElementIndex operator+(long long more) const { return {first + more, ahead}; }

    DEVICE long long counter() const { return (first >> 2) + ahead / 4; }

    DEVICE unsigned dealt(const unsigned (&words)[7]) const {
        const unsigned a = words[ahead % 4], b = words[ahead % 4 + 1];
        const unsigned c = words[ahead % 4 + 2], d = words[ahead % 4 + 3];
        return first & 1 ? first & 2 ? d : b : first & 2 ? c : a;
    }
};

// A size that indices are divided by. A GPU has no instruction for that, so `layouts.divisor`
// supplies a multiplier and a shift, which serve any index below 2 ** 31.
struct Divisor {
    long long size;
    unsigned multiplier, shift;

    DEVICE operator long long() const { return size; }
};

// The sizes and strides of a launch, as xnorm/_cuda/launches.py packs them.
struct Table {
    long long segments, units, positions;
    long long blocks;  // of the grid, but for those of padding.cuh
    long long count;  // the elements of a slice
    long long pack_distance;  // the positions from one of a lane's packs to the next
    Divisor pieces, steps, segment_lanes, slice_units;  // see `Grid`
    long long ahead, scale_lanes, summaries;
    long long all_summaries, slices, partials, partial_bytes;  // see `ScratchLayout`
    long long numbers[NUMBERS];  // those that the layouts refer to
    Divisor divisors[DIVISORS];
};

#define SCALAR_MEMBER(name) SCALAR_TYPE name;
struct Scalars {
    SCALARS(SCALAR_MEMBER)
};

// A kernel's one parameter.
struct Parameter {
    char *addresses[ADDRESSES], *scratch;
    Scalars scalars;
    Table table;
};

// A team may span the blocks of a cluster, which then act as one block and have one tile of units.
#if CLUSTER > 1
DEVICE int block_rank() { return __clusterRelativeBlockRank(); }
#else
DEVICE int block_rank() { return 0; }
#endif
DEVICE Index block_number() { return blockIdx.x / CLUSTER; }

DEVICE int lane() { return ACROSS ? threadIdx.y : block_rank() * blockDim.x + threadIdx.x; }
DEVICE int lanes() { return ACROSS ? blockDim.y : CLUSTER * blockDim.x; }
DEVICE int team() { return ACROSS ? threadIdx.x : threadIdx.y; }
DEVICE int teams() { return ACROSS ? blockDim.x : blockDim.y; }
DEVICE int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }

// The first unit of this thread's team, in the block that has the given tile of units.
DEVICE Index unit_in(Index tile) { return (tile * teams() + team()) * UNITS; }

// The place of a lane's pack, `steps` after the one at `place`.
DEVICE Place after(const Table& t, Place place, int steps) {
    place.position += steps * int(t.pack_distance);
    if (GRAIN < SPAN) forget(place.position);  // or each element's test is kept from pass to pass
    return place;
}

// The place of element e of a pack.
DEVICE Place element_of(Place place, int e) {
    (ACROSS ? place.unit : place.position) += e;
    place.element += e;
    return place;
}

// Where the values lie that a unit has only one of.
DEVICE Place head_of(Place place) {
    place.position = 0;
    return place;
}

// Whether element e of a pack exists. An array ends on a multiple of GRAIN, so few tests remain.
DEVICE bool exists(const Table& t, Place pack, int e = 0) {
    // The ends move, which all lanes share. A lane would keep a register for each element's place.
    const Place beyond = element_of({}, e / GRAIN * GRAIN);
    return pack.unit < Index(t.units) - beyond.unit && pack.position < Index(t.positions) - beyond.position &&
           (!STEPS_SEGMENTS || pack.segment < Index(t.segments));
}

DEVICE Index quotient(Index i, Divisor by) {
    if (WIDE_INDEX) return Unsigned(i) / Unsigned(by.size);
    return (unsigned long long)unsigned(i) * by.multiplier >> by.shift;
}
DEVICE Index modulo(Index i, Divisor by) { return i - quotient(i, by) * Index(by.size); }

// Where a unit starts, which the compiler must then keep. It would otherwise add the array's start
// last, in three more instructions for each access.
DEVICE char* unit_start(char* address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
#endif
    return address;
}

// No index is negative, which spares half of a product's instructions.
DEVICE long long offset(Index i, long long stride) { return (long long)Unsigned(i) * stride; }
