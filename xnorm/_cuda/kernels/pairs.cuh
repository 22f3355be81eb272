// An element as the formulas see it. A rotation reads its partner too, which lies in the same slice.

#if PARTNER
struct Paired : Element {
    Element partner;
    bool is_second, passes;
};
#else
using Paired = Element;
#endif

template <class... Inputs>
DEVICE Paired paired(const Arguments& a, const Table& t, Place place, int e, const Inputs&... inputs) {
#if PARTNER
    const bool passes = in_row(t, element_of(place, e)).passes;
    return {element(a, e, inputs...), element(a, e ^ PARTNER, inputs...), (e & PARTNER) != 0, passes};
#else
    return element(a, e, inputs...);
#endif
}
