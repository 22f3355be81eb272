// The body of an ElementwiseKernel: y, or the returned statistics, from the caller's statistics.

#define MEMBER(name) real name;
struct Element {
    INPUTS(MEMBER)
};

// Each output has a function of its name.
template <class At>
DEVICE real out(const At& at, const Normalizer<real>& by) {
    return output(at, normalized(at.x, by));
}

#define INPUT_TYPE(name) class name##_type,
#define INPUT_PARAMETER(name) const name##_type& name,
#define WIDENED(name) widened<real>(name),
#define RESULT(name) name(at, by),

template <INPUTS(INPUT_TYPE) class... Items>
DEVICE void KERNEL_NAME(INPUTS(INPUT_PARAMETER) Items&... outputs) {
    const Element at = {INPUTS(WIDENED)};
    const Normalizer<real> by = given_normalizer<real>(at);
    const real results[] = {OUTPUTS(RESULT)};
    const real* result = results;
    ((outputs = rounded<Items>(*result++)), ...);
}
