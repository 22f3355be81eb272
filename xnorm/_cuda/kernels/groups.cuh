// What the kernels share whose slices are groups. xnorm/_cuda/groups.py says how the work is cut.
//
// The segment is the group. The positions run through all elements, and within each through any
// other reduced loops. Sizes count packs of positions.

// What follows the table, as groups.py packs it.
struct Grouping {
    long long least, beyond;  // the sizes of the groups that the launch takes
    long long piece;          // the size of all pieces of a long group but its last
    long long fan;            // the summaries that one merge joins
    long long order_bytes;    // of an index, or 0 if the elements lie in order
    long long elements_inside;  // whether neighbouring lanes take neighbouring elements
    Divisor element;          // the size of one
    Divisor teams;            // of one group
};

struct GroupParameter {
    Parameter common;
    Grouping grouping;
};

// A team's group, and the part of it that the team has. Without one, all its units are absent.
struct Share {
    Grouping all;
    const char* order;
    Place head;
    Index first_element, elements;
    Index part;      // which stretch of `least` packs holds the team's probe
    Index from, to;  // counted from the group's start

    // A group of at least `least` packs holds a multiple of that, a probe, in each such stretch.
    DEVICE Share(const GroupParameter& p, const Table& t) : all(p.grouping), order(p.common.addresses[ADDRESSES - 1]) {
        const auto* const offsets = reinterpret_cast<const long long*>(p.common.addresses[ADDRESSES - 2]);
        const Index number = Index(blockIdx.x) * teams() + team(), item = quotient(number, all.teams);
        const Index probe = min(item * all.least, t.positions), groups = t.segments;
        Index group = all.least ? 0 : min(item, groups - 1);
        if (all.least) {
            const Index element = quotient(probe, all.element);
            for (Index beyond = groups; beyond - group > 1;) {
                const Index middle = (group + beyond) / 2;
                if (offsets[middle] <= element) group = middle;
                else beyond = middle;
            }
        }
        head = {0, group, modulo(number, all.teams) * UNITS, 0};
        first_element = offsets[group], elements = offsets[group + 1] - first_element;
        part = all.least ? (probe - start()) / Index(all.least) : 0;
        from = 0, to = size();
        const bool is_there = all.least ? probe < start() + size() : item < groups;
        if (!is_there || size() < all.least || size() >= all.beyond) drop(t);
    }

    DEVICE Index start() const { return first_element * Index(all.element); }
    DEVICE Index size() const { return elements * Index(all.element); }
    DEVICE Index pieces() const { return size() / Index(all.piece); }
    DEVICE void drop(const Table& t) { head.unit = t.units, from = to = 0; }

    // The last piece takes the remainder too, so each has a probe of its own.
    DEVICE void keep_piece(const Table& t) {
        if (!exists(t, head) || part >= pieces()) return drop(t);
        from = part * Index(all.piece);
        if (part + 1 < pieces()) to = from + Index(all.piece);
    }

    // Those of a long group's pieces, for one unit. Each lies at the number of its probe.
    template <class Of>
    DEVICE Summary<Of>* summaries(const Arguments& a, const Table& t, int u) const {
        const Index probe = (start() + Index(all.piece) - 1) / Index(all.piece);
        return summaries_of<Of>(a, t) + (head.unit + u) * t.summaries + probe;
    }

    // Calls visit(place, early, late) for each of this lane's packs, with PACKS loads in flight.
    template <class Visit>
    DEVICE void sweep(const Arguments& a, const Table& t, Visit visit) const {
        ROLLED for (Index first = from + lane(); first < to; first += PACKS * lanes()) {
            Index element[PACKS], within[PACKS];
            UNROLL for (int k = 0; k < PACKS; ++k) {
                const Index i = min(first + k * lanes(), to - 1);
                if (all.elements_inside) element[k] = Unsigned(i) % elements, within[k] = Unsigned(i) / elements;
                else element[k] = quotient(i, all.element), within[k] = modulo(i, all.element);
                element[k] += first_element;
            }
            if (all.order_bytes == 4) gather<int>(element);
            else if (all.order_bytes == 8) gather<long long>(element);
            Place place[PACKS];
            Early early[PACKS];
            UNROLL for (int k = 0; k < PACKS; ++k) {
                const Index position = (element[k] * Index(all.element) + within[k]) * SPAN;
                place[k] = head;
                place[k].position = first + k * lanes() < to ? position : Index(t.positions);
                early[k].load(a, t, place[k]);
            }
            UNROLL for (int k = 0; k < PACKS; ++k) {
                if (!exists(t, place[k])) continue;
                Late late;
                late.load(a, t, place[k]);
                visit(place[k], early[k], late);
            }
        }
    }

    template <class Item>
    DEVICE void gather(Index (&element)[PACKS]) const {
        UNROLL for (Index& one : element) one = reinterpret_cast<const Item*>(order)[one];
    }
};

// Takes a team's share through the rounds and the last pass.
struct Passes {
    const Arguments& a;
    const Table& t;
    const Share& own;
    Fixed fixed;
    Fields by[UNITS] = {};

    DEVICE Passes(const Arguments& a, const Table& t, const Share& own) : a(a), t(t), own(own) {
        fixed.load(a, t, own.head);
    }

    template <class Of>
    DEVICE void read(Summary<Of> (&summary)[UNITS]) const {
        Trial<Of> trial[UNITS];
        UNROLL for (auto& one : trial) one = Of::template first_trial<real>();
        const auto each_pack = [&](auto visit) {
            own.sweep(a, t, [&](Place place, const Early& early, const Late& late) {
                Kept unused[PACK];
                visit(place, unused, fixed, early, late);
            });
        };
        summarize<Of, PACK>(a, t, own.head, real((own.to - own.from) * SPAN), each_pack, by, trial, summary);
        if (own.elements == 0) UNROLL for (auto& one : summary) one = Of::template empty<real>();
    }

    // From the whole group's summaries. The team with its start stores the statistics.
    template <class Of>
    DEVICE void settle(const Summary<Of> (&summary)[UNITS]) {
        UNROLL for (int u = 0; u < UNITS; ++u) {
            if (!exists(t, own.head, u)) continue;
            const Place place = element_of(own.head, u);
            const Single at = single(a, t, place);
            const Fields before = by[u];
            const auto whole = summary[u].template as<Settling>();
            const Settling length = own.size() * SPAN;
            Of::settle(at, before, length, whole, by[u]);
            if constexpr (REPORTS) {
                if (lane() == 0 && own.from == 0) Of::report(at, before, length, whole, a, t, place);
            }
        }
    }

    // The SETTLED rounds of a long group, whose summaries have been merged into its first piece's.
    DEVICE void settle_merged() {
        each_round<SETTLED>([&](auto round) {
            using Of = decltype(round);
            Summary<Of> summary[UNITS] = {};
            if constexpr (Of::totals > 0) UNROLL for (int u = 0; u < UNITS; ++u)
                if (exists(t, own.head, u)) summary[u] = *own.template summaries<Of>(a, t, u);
            this->template settle<Of>(summary);
        });
    }

    DEVICE void store() const {
        if (STORES) own.sweep(a, t, [&](Place place, const Early& early, const Late& late) {
            PackOutputs outputs;
            GradientSums<1> none;
            UNROLL for (int e = 0; e < PACK; ++e)
                outputs.add_element(e, false, element(a, e, fixed, early, late), by[e % UNITS], none);
            outputs.store(a, t, place);
        });
    }
};

// As `KERNEL`, whose body also knows its team's share as `own`.
#define GROUP_KERNEL                                                                                            \
    DEVICE void body(const Arguments& a, const Table& t, Share own);                                            \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS) KERNEL_NAME(const GroupParameter p) { \
        body(arguments_of(p.common), Table(p.common.table), Share(p, p.common.table));                          \
    }                                                                                                           \
    DEVICE void body(const Arguments& a, const Table& t, Share own)
