// The body of an ElementwiseKernel: y, or the returned statistics, from the caller's statistics.

#define MEMBER(name) real name;
struct Element {
    INPUTS(MEMBER)
};

template <class Item>
DEVICE void assign(Item& to, real v) {
    to = rounded<Item>(v);
}

#define INPUT_TYPE(name) class name##_type,
#define INPUT_PARAMETER(name) const name##_type& name,
#define OUTPUT_PARAMETER(name) , Output& name##_item
#define WIDENED(name) widened<real>(name),
#define ASSIGN(name) assign(name##_item, name(at, by));

template <INPUTS(INPUT_TYPE) class Output>
DEVICE void KERNEL_NAME(INPUTS(INPUT_PARAMETER) Output& first OUTPUTS(OUTPUT_PARAMETER)) {
    const Element at = {INPUTS(WIDENED)};
    const Normalizer<real> by = given_normalizer<real>(at);
#if ELEMENTS
    assign(first, output(at, normalized(at.x, by)));
#else
    assign(first, FIRST_OUTPUT(at, by));
    OUTPUTS(ASSIGN)
#endif
}
