// The body of an ElementwiseKernel: y, or the returned statistics, from the caller's statistics.

#define MEMBER(name) T name;
template <class T>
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
#define AS_GIVEN(name) widened<GIVEN_TYPE>(name),
#define RESULT(name) name(at, by),

template <INPUTS(INPUT_TYPE) class... Items>
DEVICE void KERNEL_NAME(INPUTS(INPUT_PARAMETER) Items&... outputs) {
    const Element<real> at = {INPUTS(WIDENED)};
    const Element<GIVEN_TYPE> given = {INPUTS(AS_GIVEN)};
    const Normalizer<real> by = given_normalizer<GIVEN_TYPE>(given).template as<real>();
    const real results[] = {OUTPUTS(RESULT)};
    const real* result = results;
    ((outputs = rounded<Items>(*result++)), ...);
}
