// Loads and stores of one pack.
//
// An array's Layout says where its elements lie. A pack is made of runs of Layout::run elements,
// which are either neighbours, moved by one aligned instruction of up to 16 bytes, or, if
// Layout::repeats, one and the same element. So the layout changes the instructions, but never which
// lane gets which element, nor any bit of a result.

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

    DEVICE Item operator[](int i) const {
        if constexpr (packed) return item_of<Item>(words[i / per_word], i % per_word);
        else return words[i];
    }
};

template <class ItsLayout>
struct Array {
    using Layout = ItsLayout;

    char* data;

    DEVICE char* address(const Geometry& g, Place place) const {
        return data + Layout::offset(g, place);
    }

    // One item of a table that the kernels keep for themselves.
    DEVICE typename Layout::Item& operator()(const Geometry& g, Place place) const {
        return *reinterpret_cast<typename Layout::Item*>(address(g, place));
    }

    // Starts a pack on its way to the L2 cache, which unlike a load takes no register.
    DEVICE void prefetch(const Geometry& g, Place place) const {
#ifdef __CUDA_ARCH__
        if (exists(g, place)) asm volatile("prefetch.L2 [%0];" : : "l"(address(g, place)));
#endif
    }

    template <class T>
    DEVICE void store(const Geometry& g, Place place, const T (&values)[PACK]) const {
        using Item = typename Layout::Item;
        constexpr int items = Layout::repeats ? 1 : Layout::run;
        UNROLL for (int e = 0; e < PACK; e += Layout::run) {
            struct alignas(items * sizeof(Item)) Items { Item of[items]; } run;
            UNROLL for (int i = 0; i < items; ++i) run.of[i] = rounded<Item>(values[e + i]);
            if (!exists(g, place, e)) continue;
            char* const to = address(g, element_of(place, e));
            if constexpr (Layout::aligned) *reinterpret_cast<Items*>(to) = run;
            else memcpy(to, &run, sizeof run);
        }
    }
};

template <class Layout>
struct Pack {
    using Item = typename Layout::Item;
    using Stored = Run<Item, Layout::repeats ? 1 : Layout::run>;

    Stored runs[PACK / Layout::run];

    // Elements that do not exist are 0.
    DEVICE void load(const Array<Layout>& array, const Geometry& g, Place place) {
        UNROLL for (int e = 0; e < PACK; e += Layout::run) {
            Stored run = {};
            if (exists(g, place, e)) {
                const char* const from = array.address(g, element_of(place, e));
                if constexpr (Layout::aligned) run = *reinterpret_cast<const Stored*>(from);
                else memcpy(&run, from, sizeof run);
            }
            runs[e / Layout::run] = run;
        }
    }

    DEVICE typename Layout::Value operator[](int e) const {
        const int i = Layout::repeats ? 0 : e % Layout::run;
        return widened<typename Layout::Value>(runs[e / Layout::run][i]);
    }
};
