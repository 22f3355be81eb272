// IEEE arithmetic on arrays, in each rounding mode. NumPy has neither the modes nor a fused product.
#include <cfenv>
#include <cmath>
#include <limits>

template <class T>
T flushed(T v) {
    return std::abs(v) < std::numeric_limits<T>::min() ? std::copysign(T(0), v) : v;
}

// `rows` holds the operands, each n long, and takes the results in place of the first.
template <class T, int OPERANDS, class Function>
void apply(T* rows, long n, char mode, bool ftz, Function function) {
    std::fesetround(mode == 'z'   ? FE_TOWARDZERO
                    : mode == 'm' ? FE_DOWNWARD
                    : mode == 'p' ? FE_UPWARD
                                  : FE_TONEAREST);
    if (ftz) for (long i = 0; i < OPERANDS * n; ++i) rows[i] = flushed(rows[i]);
    for (long i = 0; i < n; ++i) {
        const T v = function(rows[i], rows[i + n * (OPERANDS > 1)], rows[i + n * (OPERANDS - 1)]);
        // A GPU's float32 arithmetic has one NaN. Its float64 keeps payloads, as a CPU does.
        rows[i] = v != v && sizeof(T) == 4 ? __builtin_nanf("0x3fffff") : ftz ? flushed(v) : v;
    }
    std::fesetround(FE_TONEAREST);
}

#define DEFINE_FOR(T, name, OPERANDS, formula)                                      \
    extern "C" void name(T* rows, long n, char mode, bool ftz) {                    \
        apply<T, OPERANDS>(rows, n, mode, ftz, [](T a, T b, T c) { return formula; }); \
    }
#define DEFINE(name, ...) \
    DEFINE_FOR(float, name##_f32, __VA_ARGS__) DEFINE_FOR(double, name##_f64, __VA_ARGS__)

DEFINE(add, 2, a + b)
DEFINE(sub, 2, a - b)
DEFINE(mul, 2, a * b)
DEFINE(div, 2, a / b)
DEFINE(fma, 3, std::fma(a, b, c))
DEFINE(rcp, 1, 1 / a)
DEFINE(sqrt, 1, std::sqrt(a))
