// What -fsanitize=kernel-address calls at each access. Here it only counts, for traffic.py.

struct Watched {
    unsigned long begin, end, loaded, stored;
};

extern "C" {

Watched* emulator_watched;  // ends with an empty range

static void count(unsigned long address, unsigned long bytes, unsigned long Watched::*counter) {
    for (Watched* range = emulator_watched; range && range->end; ++range)
        if (range->begin <= address && address < range->end) range->*counter += bytes;
}

#define SIZE(n)                                                                   \
    void __asan_load##n(unsigned long at) { count(at, n, &Watched::loaded); }     \
    void __asan_store##n(unsigned long at) { count(at, n, &Watched::stored); }
SIZE(1) SIZE(2) SIZE(4) SIZE(8) SIZE(16)

void __asan_loadN(unsigned long at, unsigned long n) { count(at, n, &Watched::loaded); }
void __asan_storeN(unsigned long at, unsigned long n) { count(at, n, &Watched::stored); }
void __asan_handle_no_return() {}
}
