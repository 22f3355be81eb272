// Loads and stores of one pack.
//
// An array's Layout says where its elements lie. A pack is made of runs of Layout::run elements, of
// which every Layout::sharing have one item. A run's items are neighbours, moved by one aligned
// instruction of up to 16 bytes. So the layout changes the instructions, but never which lane gets
// which element, nor any bit of a result.

struct Float4Pair;

template <bool condition, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };

// Item i of a word. Shifts, unlike an array, let narrow items share a register until they are used.
template <class Item>
DEVICE Item item_of(unsigned word, int i) {
    const unsigned bits = word >> 8 * sizeof(Item) * i;
    Item item;
    memcpy(&item, &bits, sizeof item);
    return item;
}

template <class Item, int N>
struct alignas(N > 1 ? N * sizeof(Item) : alignof(Item)) Run {
    static constexpr bool packed = sizeof(Item) < 4 && N * sizeof(Item) >= 4;
    using Word = typename Choice<packed, unsigned, Item>::Type;
    static constexpr int per_word = sizeof(Word) / sizeof(Item);

    Word words[N / per_word];

    template <class T>
    DEVICE T value(int i) const {
        const Word word = words[i / per_word];
        // A bfloat16 is the upper half of a float, so either half takes one instruction.
        if constexpr (packed && same<Item, __nv_bfloat16>)
            return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
        else if constexpr (packed) return widened<T>(item_of<Item>(word, i % per_word));
        else return widened<T>(word);
    }
};

// Rounds N values. One instruction rounds two floats to 16 bits each, or from sm_89 on to 8.
template <class Item, int N, class T>
DEVICE void round_all(Item (&items)[N], const T* values) {
    constexpr bool in_pairs = N % 2 == 0 && same<T, float>;
    UNROLL for (int i = 0; i < N; ++i) {
        if constexpr (in_pairs && same<Item, __nv_bfloat16>) {
            const auto pair = __floats2bfloat162_rn(values[i & ~1], values[i | 1]);
            if (i % 2 == 0) memcpy(items + i, &pair, sizeof pair);
        } else if constexpr (in_pairs && same<Item, __half>) {
            const auto pair = __floats2half2_rn(values[i & ~1], values[i | 1]);
            if (i % 2 == 0) memcpy(items + i, &pair, sizeof pair);
        } else if constexpr (in_pairs && is_float8<Item> && has_float8_instruction<T>) {
            using Pair = typename Choice<same<Item, __nv_fp8_e4m3>, __nv_fp8x2_e4m3, __nv_fp8x2_e5m2>::Type;
            const Pair pair(float2{values[i & ~1], values[i | 1]});
            if (i % 2 == 0) memcpy(items + i, &pair, sizeof pair);
        } else if constexpr (same<Item, Float4Pair>) {
            items[i] = Item(values[2 * i], values[2 * i + 1]);
        } else {
            items[i] = rounded<Item>(values[i]);
        }
    }
}

template <class ItsLayout>
struct DeviceArray {
    using Layout = ItsLayout;

    char* data;

    DEVICE char* address(const Table& t, Place place) const {
        return Layout::address(data, t, place);
    }

    // One element, at any place.
    DEVICE typename Layout::Value load_one(const Table& t, Place place) const {
        typename Layout::Item item;
        if constexpr (Layout::aligned) item = *reinterpret_cast<decltype(item)*>(address(t, place));
        else memcpy(&item, address(t, place), sizeof item);
        return widened<typename Layout::Value>(item);
    }

    template <class T>
    DEVICE void store_one(const Table& t, Place place, T value) const {
        const auto item = rounded<typename Layout::Item>(value);
        if constexpr (Layout::aligned) *reinterpret_cast<typename Layout::Item*>(address(t, place)) = item;
        else memcpy(address(t, place), &item, sizeof item);
    }

    // Starts a pack on its way to the L2 cache, which unlike a load takes no register.
    DEVICE void prefetch(const Table& t, Place place) const {
#ifdef __CUDA_ARCH__
        // Behind an `if`, each pack's address would be worked out from the start.
        asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p prefetch.L2 [%0]; }"
                     : : "l"(address(t, place)), "r"(int(exists(t, place))));
#endif
    }

    template <class T>
    DEVICE void store(const Table& t, Place place, const T (&values)[PACK]) const {
        using Item = typename Layout::Item;
        constexpr int items = Layout::run / Layout::sharing;
        UNROLL for (int e = 0; e < PACK; e += Layout::run) {
            Item run[items];
            round_all(run, values + e);
            if (!exists(t, place, e)) continue;
            if constexpr (Layout::accumulates) {  // in float64, so that there is one rounding
                UNROLL for (int i = 0; i < items; ++i)
                    run[i] = rounded<Item>(load_one(t, element_of(place, e + i)) + values[e + i]);
            }
            char* const to = address(t, element_of(place, e));
            Run<Item, items> words;  // or a later compiler would take them apart into bytes
            memcpy(&words, run, sizeof run);
            if constexpr (Layout::aligned) *reinterpret_cast<decltype(words)*>(to) = words;
            else memcpy(to, &run, sizeof run);
        }
    }
};

template <class Layout, class Item = typename Layout::Item>
struct Pack {
    using Stored = Run<Item, Layout::run / Layout::sharing>;

    Stored runs[PACK / Layout::run];

    // Elements that do not exist are 0.
    DEVICE void load(const DeviceArray<Layout>& array, const Table& t, Place place) {
        UNROLL for (int e = 0; e < PACK; e += Layout::run) {
            Stored run = {};
            if (Layout::mirrors && e & PARTNER) {  // a table's entries for the pairs' first elements
                run = runs[(e ^ PARTNER) / Layout::run];
            } else if (exists(t, place, e)) {
                const char* const from = array.address(t, element_of(place, e));
                if constexpr (Layout::aligned) run = *reinterpret_cast<const Stored*>(from);
                else memcpy(&run, from, sizeof run);
            }
            runs[e / Layout::run] = run;
        }
    }

    // Makes the compiler forget what it has widened, which would take twice the registers, or if
    // it RECOMPUTES, all that it has found.
    DEVICE void repack() {
        if constexpr (RECOMPUTES) UNROLL for (auto& run : runs) forget<false>(run);
        else if constexpr (sizeof(Item) < sizeof(real)) UNROLL for (auto& run : runs) forget(run);
    }

    template <class T>
    DEVICE T as(int e) const {
        return runs[e / Layout::run].template value<T>(e % Layout::run / Layout::sharing);
    }

    DEVICE typename Layout::Value operator[](int e) const { return as<typename Layout::Value>(e); }

    // For the sums. A formula's comparisons are better off with a conversion that the compiler knows.
    DEVICE real summed(int e) const {
        if constexpr (same<real, double> && is_narrower_float<Item>) return as_double(as<float>(e));
        else return (*this)[e];
    }
};

// `index` has no memory. Its value is how far from the start a byte of it would lie.
template <class Layout>
struct Pack<Layout, NoItem> {
    long long runs[PACK / Layout::run];

    DEVICE void load(const DeviceArray<Layout>& array, const Table& t, Place place) {
        UNROLL for (int e = 0; e < PACK; e += Layout::run)
            runs[e / Layout::run] = array.address(t, element_of(place, e)) - array.data;
    }

    DEVICE void repack() {}

    DEVICE ElementIndex operator[](int e) const {
        // Where the compiler can see that a run starts with a draw, it makes no further one.
        constexpr int multiple = Layout::aligned ? Layout::run / Layout::sharing : 1;
        return {runs[e / Layout::run] & -multiple, e % Layout::run / Layout::sharing};
    }
};
