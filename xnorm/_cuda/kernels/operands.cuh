// A kernel's arguments, and the values of one element by the names that the formulas use.

#define ARRAY_MEMBER(name) DeviceArray<name##_layout> name;
struct Arguments : Scalars {
    char* scratch;
    ARRAYS(ARRAY_MEMBER)
};

#define ARRAY_ARGUMENT(name) {name##_layout::start(p)},
DEVICE Arguments arguments_of(const Parameter& p) {
    return {p.scalars, p.scratch, ARRAYS(ARRAY_ARGUMENT)};
}

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif

#if PADS
DEVICE void pad_scales(const Arguments& a, const Table& t);
#define LEAVE_TO_PAD if (blockIdx.x >= p.table.blocks) return pad_scales(arguments_of(p), p.table)
#else
#define LEAVE_TO_PAD
#endif

// `KERNEL { ... }` is the kernel's body, which knows the arguments as a and the table as t.
// The table is copied, or the compiler would load its fields again after each barrier.
#define KERNEL                                                                         \
    DEVICE void body(const Arguments& a, const Table& t);                              \
    extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(MAX_THREADS, MIN_BLOCKS) \
        KERNEL_NAME(const Parameter p) {                                               \
        LEAVE_TO_PAD;                                                                  \
        enter_cluster();                                                               \
        body(arguments_of(p), Table(p.table));                                         \
    }                                                                                  \
    DEVICE void body(const Arguments& a, const Table& t)

#define VALUE_MEMBER(name) name##_layout::Value name;
struct Element : Scalars, Kept {
    real source;  // x, or a residual's total
    FIXED(VALUE_MEMBER)
    EARLY(VALUE_MEMBER)
    LATE(VALUE_MEMBER)
};

// The inputs are of three kinds, each a struct with one pack of each of its arrays.
#define PACK_MEMBER(name) Pack<name##_layout> name;
#define LOAD(name) name.load(a.name, t, place);
#define FILL(name) at.name = name[e];
#define REPACK(name) name.repack();
#define INPUTS(Kind, LIST)                                                               \
    struct Kind {                                                                        \
        LIST(PACK_MEMBER)                                                                \
        DEVICE void load(const Arguments& a, const Table& t, Place place) { LIST(LOAD) } \
        DEVICE void fill(Element& at, int e) const { LIST(FILL) }                        \
        DEVICE void repack() { LIST(REPACK) }                                            \
    };
INPUTS(Fixed, FIXED)     // the same at every position, so loaded once
INPUTS(Streamed, EARLY)  // from device memory, so PACKS of them are in flight before the first is used
INPUTS(Late, LATE)       // from the cache, so loaded when needed

#define FILL_SOURCE(name) at.source = name.summed(e);
struct Early : Streamed {
    DEVICE void fill(Element& at, int e) const {
        Streamed::fill(at, e);
        SOURCE(FILL_SOURCE)
    }
};

// Calls visit(k, place, late) for each of a lane's packs that exists. The compiler moves no load
// ahead of a store, so this does, by up to LATE_AHEAD packs as those that are done free registers.
template <class Visit>
DEVICE void each_with_late(const Arguments& a, const Table& t, Place first, Visit visit) {
    Late late[PACKS];
    int loaded = 0;
    UNROLL for (int k = 0; k < PACKS; ++k) {
        if (!exists(t, after(t, first, k))) break;
        UNROLL for (int next = 0; next < PACKS; ++next)
            if (next == loaded && next <= k + min(k, LATE_AHEAD)) late[loaded++].load(a, t, after(t, first, next));
        visit(k, after(t, first, k), late[k]);
    }
}

#define PREFETCH(name) a.name.prefetch(t, after(t, first, k));
DEVICE void prefetch_early(const Arguments& a, const Table& t, Place first) {
    UNROLL for (int k = 0; k < PACKS; ++k) { EARLY(PREFETCH) }
}

// It works its addresses out apart from the loads', which would otherwise be kept until then.
#define PREFETCH_APART(name) forget(first.unit); UNROLL for (int k = 0; k < PACKS; ++k) PREFETCH(name)
DEVICE void prefetch_late(const Arguments& a, const Table& t, Place first) { UNCACHED(PREFETCH_APART) }

template <class... Inputs>
DEVICE Element element(const Arguments& a, int e, const Inputs&... inputs) {
    Element at;
    static_cast<Scalars&>(at) = a;
    (inputs.fill(at, e), ...);
    return at;
}

// The inputs that have one value for each slice, and that a thread loads for a single slice.
struct Single : Scalars {
    SINGLE(VALUE_MEMBER)
};

#define LOAD_SINGLE(name) at.name = a.name.load_one(t, place);
DEVICE Single single(const Arguments& a, const Table& t, Place place) {
    Single at = {a};
    if (exists(t, place)) { SINGLE(LOAD_SINGLE) }
    return at;
}

#if ADDS
// Stores a residual's total, and gives what it has stored.
DEVICE void store_total(
    const Arguments& a, const Table& t, Place place, const Fixed& fixed, const Early& early,
    real (&source)[PACK]) {
    x_layout::Value totals[PACK];
    Late late;
    late.load(a, t, place);
    UNROLL for (int e = 0; e < PACK; ++e)
        totals[e] = added<x_layout::Value>(element(a, e, fixed, early, late));
    a.total.store(t, place, totals);
    total_layout::Item items[PACK];
    round_all(items, totals);
    Run<total_layout::Item, PACK> stored;
    memcpy(&stored, items, sizeof items);
    UNROLL for (int e = 0; e < PACK; ++e) source[e] = stored.value<real>(e);
}
#endif
