// An element as the steps after the norm see it. A rotation reads its partner too.

#if PARTNER
struct Paired : Element {
    Element partner;
    real partner_xhat;
    bool is_second, passes;
};
#else
using Paired = Element;
#endif

// x_of(i, at) is the value to normalize, of the pack's element i. A pair lies in one slice.
template <class XOf, class... Inputs>
DEVICE Paired paired(
    const Arguments& a, const Table& t, Place place, int e, const Normalizer<real>& by, XOf x_of,
    const Inputs&... inputs) {
#if PARTNER
    const Element partner = element(a, e ^ PARTNER, inputs...);
    const real xhat = normalized(partner, x_of(e ^ PARTNER, partner), by);
    const bool passes = in_row(t, element_of(place, e)).passes;
    return {element(a, e, inputs...), partner, xhat, (e & PARTNER) != 0, passes};
#else
    return element(a, e, inputs...);
#endif
}

// In a sweep, which holds nothing.
template <class... Inputs>
DEVICE Paired swept(
    const Arguments& a, const Table& t, Place place, int e, const Normalizer<real>& by, const Inputs&... inputs) {
    return paired(a, t, place, e, by, [](int, const auto& at) { return measured<real>(at); }, inputs...);
}
