// What every kernel needs. The macros of xnorm/_cuda/variant.py are printed ahead of it.

using real = REAL_TYPE;  // the arithmetic dtype

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Only a kernel with narrow floats has their header.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8x2_e4m3;
struct __nv_fp8x2_e5m2;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class A> constexpr bool is_integer_byte = same<A, signed char> || same<A, unsigned char>;
template <class A> constexpr bool is_float8 = same<A, __nv_fp8_e4m3> || same<A, __nv_fp8_e5m2>;
template <class A>
constexpr bool is_narrower_float = same<A, float> || same<A, __half> || same<A, __nv_bfloat16>;

// A round's totals, trial values or summary.
template <class T, int N>
struct Values {
    T of[N ? N : 1];

    template <class U>
    DEVICE Values<U, N> as() const {
        Values<U, N> found = {};
        UNROLL for (int i = 0; i < N; ++i) found.of[i] = U(of[i]);
        return found;
    }
};

// A long expression calls its costly operations, which keeps the time to compile it in proportion.
template <class F, class... T>
__device__ __noinline__ auto out_of_line(F function, T... arguments) {
    return function(arguments...);
}

// Makes the compiler forget how a value came about, and so all that it has worked out from it.
// Unless IN_PLACE, it may do so later, and drops a value that nothing uses.
template <bool IN_PLACE = true, class T>
DEVICE void forget(T& value) {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    UNROLL for (unsigned& word : words) {
        if constexpr (IN_PLACE) asm volatile("" : "+r"(word));
        else asm("" : "+r"(word));
    }
    memcpy(&value, words, sizeof value);
}

#if __CUDA_ARCH__ >= 890
template <class T> constexpr bool has_float8_instruction = same<T, float>;
#else
template <class T> constexpr bool has_float8_instruction = false;
#endif
template <class Item, class T> DEVICE Item nearest_float8(T v);  // in small_floats.cuh

// To the nearest value of Item. All 8-bit types saturate, and in an integer NaN gives 0.
template <class Item, class T>
DEVICE Item rounded(T v) {
    if constexpr (is_integer_byte<Item>) {
        constexpr int least = Item(-1) < 0 ? -128 : 0;
        return Item(int(v == v ? fmin(fmax(rint(v), T(least)), T(least + 255)) : T(0)));
    } else if constexpr (is_float8<Item> && !has_float8_instruction<T>) {
        return nearest_float8<Item>(v);
    } else if constexpr (sizeof(Item) == 2 && sizeof(T) == 8) {
        // CuPy's classes go by way of float. Rounding that to odd makes the two roundings one.
        const float nearest = float(v);
        const unsigned truncated = __float_as_uint(nearest) - (fabs(T(nearest)) > fabs(v));
        return Item(__uint_as_float(truncated | (T(nearest) != v)));
    } else {
        return Item(v);
    }
}

// The class that holds a 16-bit float converts only to float.
template <class T, class Item>
DEVICE T widened(Item item) {
    if constexpr (sizeof(Item) == 2) return T(float(item));
    else return T(item);
}

template <class Item, class T>
DEVICE T rounded_to(T v) { return widened<T>(rounded<Item>(v)); }

template <class T>
DEVICE T max_or_nan(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<T, float>) asm("max.ftz.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (same<T, float>) return a;
#endif
    return a > b || a != a ? a : b;
}

DEVICE unsigned low_word(float v) { return __float_as_uint(v); }
DEVICE unsigned high_word(float v) { return __float_as_uint(v); }
DEVICE unsigned low_word(double v) { return __double2loint(v); }
DEVICE unsigned high_word(double v) { return __double2hiint(v); }

// Most GPUs have a 64th of the units for float64, which a conversion would take its turn on too.
DEVICE double as_double(float v) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    return v;
#else
    const unsigned sign = high_word(v) & 0x80000000, size = high_word(v) & 0x7fffffff;
    const unsigned high = (size >> 3) + (size < 0x7f800000 ? 0x38000000 : 0x70000000);
    const bool is_flushed = size < 0x00800000;
    return __hiloint2double(sign | (is_flushed ? 0 : high), is_flushed ? 0 : size << 29);
#endif
}

DEVICE float power_below(float v) { return __uint_as_float(high_word(v) & 0x7f800000); }
DEVICE double power_below(double v) { return __hiloint2double(high_word(v) & 0x7ff00000, 0); }

// From sm_100 on, NVRTC turns a float's `/` by a constant into a product with the rounded reciprocal.
DEVICE float divided(float a, float b) { return __fdiv_rn(a, b); }
DEVICE double divided(double a, double b) { return a / b; }

// The same bits as `divided`, in half the instructions where many elements share b. All that
// depends on b alone is then done once, which leaves a product with a reciprocal and one correction.
// That rounds correctly (Brisebarre, Muller and Raina, 2004) if nothing overflows or underflows.
DEVICE float divided_by_shared(float a, float b) {
    // b is mantissa / unit. Where it is 0, infinite or NaN, the unit alone gives the result.
    const float mantissa = __uint_as_float((high_word(b) & 0x7fffff) | 0x40000000), reciprocal = 1 / mantissa;
    const unsigned inverse = (high_word(b) & 0xff800000) ^ 0x7f800000;
    const float unit = b == b ? __uint_as_float(inverse) : b;

    const bool is_tiny = fabs(a) < 0x1p-66f;
    if (is_tiny) a *= 0x1p64f;
    // An infinite a would make the excess NaN, which fmin passes over.
    const float first = a * reciprocal, excess = fmin(fma(first, mantissa, -a), 0x1p127f);
    float quotient = fma(-excess, reciprocal, first) * unit;
    if (is_tiny) quotient *= 0x1p-64f;
    return quotient;
}
DEVICE double divided_by_shared(double a, double b) { return a / b; }

// The steps' approximations, as xnorm/_math/values.py bounds them. Only float has instructions.
DEVICE double quick_divide(double a, double b) { return a / b; }
DEVICE double quick_exp(double v) { return exp(v); }
DEVICE float quick_divide(float a, float b) { return __fdividef(a, b); }

// __expf loses an ulp for each unit of |v|, which breaks the bound of silu at a small beta. So what
// the exponent's rounding lost is put back. Saturating is free, and turns the NaN of -inf into 0.
DEVICE float quick_exp(float v) {
    const float exponent = __fmul_rd(v, 1.44269504f), power = exp2f(exponent);
    return fma(power, __saturatef(fma(exponent, -0.693147181f, v)), power);
}

// What xnorm/_math/trigonometry.py builds on. Only a huge angle reaches CUDA's own sin and cos,
// which reduce it exactly, in local memory. A float's atan2 alone would nearly fill the bound.
template <class T>
__device__ __noinline__ T without_turns(T angle) {
    return T(atan2(sin(double(angle)), cos(double(angle))));
}

DEVICE float negated_if_odd(float v, float by) {
    return __uint_as_float(__float_as_uint(v) ^ __float_as_uint(by) << 31);
}
DEVICE double negated_if_odd(double v, double by) { return __double2loint(by) & 1 ? -v : v; }
