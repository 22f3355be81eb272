// The part of CUDA C++ that kernels may use. Like NVRTC, it brings no standard library.
#pragma once
#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)
#define __builtin_assume(condition) ((condition) ? (void)0 : emulator_fault("false assumption"))

using size_t = decltype(sizeof 0);
using ptrdiff_t = long;
constexpr int warpSize = 32;
extern "C" void* memcpy(void*, const void*, size_t);
extern "C" int printf(const char*, ...);
inline void __trap() { emulator_fault("__trap"); }

// Vectors and memory

#define VECTORS(T, name)                                          \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };            \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }    \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(unsigned char, uchar)
VECTORS(short, short)
VECTORS(unsigned short, ushort)
VECTORS(int, int)
VECTORS(unsigned, uint)
VECTORS(long long, longlong)
VECTORS(unsigned long long, ulonglong)
VECTORS(float, float)
VECTORS(double, double)
#undef VECTORS

#define LOAD(name) template <class T> T name(const T* address) { return *address; }
#define STORE(name) template <class T> void name(T* address, T value) { *address = value; }
LOAD(__ldg) LOAD(__ldca) LOAD(__ldcg) LOAD(__ldcs) LOAD(__ldlu) LOAD(__ldcv)
STORE(__stwb) STORE(__stcg) STORE(__stcs) STORE(__stwt)
#undef LOAD
#undef STORE

inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T, class U>
T atomicAdd(T* address, U value) {
    T old = *address;
    *address += value;
    return old;
}

// Barriers, votes and shuffles

#define LINE int line = __builtin_LINE()
inline void __syncthreads(LINE) { emulator_barrier(false, line); }
inline int __syncthreads_count(int predicate, LINE) { return emulator_barrier(predicate, line); }
inline int __syncthreads_or(int predicate, LINE) { return emulator_barrier(predicate, line) > 0; }
inline int __syncthreads_and(int predicate, LINE) { return !emulator_barrier(!predicate, line); }

inline void __cluster_barrier_arrive(LINE) { emulator_cluster_arrive(line); }
inline void __cluster_barrier_arrive_relaxed(LINE) { emulator_cluster_arrive(line); }
inline void __cluster_barrier_wait(LINE) { emulator_cluster_wait(line); }
inline unsigned __clusterRelativeBlockRank() { return emulator_block_rank(); }
inline void* __cluster_map_shared_rank(const void* address, unsigned rank, LINE) {
    return emulator_map_shared(address, rank, line);
}

inline void __syncwarp(unsigned mask = ~0u, LINE) {
    emulator_collective(Collective::sync, mask, 0, 0, 32, line);
}
inline unsigned __ballot_sync(unsigned mask, int predicate, LINE) {
    return emulator_collective(Collective::vote, mask, predicate != 0, 0, 32, line);
}
inline int __any_sync(unsigned mask, int predicate, LINE) {
    return __ballot_sync(mask, predicate, line) != 0;
}
inline int __all_sync(unsigned mask, int predicate, LINE) {
    return __ballot_sync(mask, !predicate, line) == 0;
}

#define SHUFFLE(name, collective)                                                         \
    template <class T>                                                                    \
    T name(unsigned mask, T value, int operand, int width = 32, LINE) {                   \
        static_assert(sizeof(T) <= 8);                                                    \
        unsigned long long bits = 0;                                                      \
        __builtin_memcpy(&bits, &value, sizeof value);                                    \
        bits = emulator_collective(Collective::collective, mask, bits, operand, width, line); \
        __builtin_memcpy(&value, &bits, sizeof value);                                    \
        return value;                                                                     \
    }
SHUFFLE(__shfl_sync, shuffle_index)
SHUFFLE(__shfl_up_sync, shuffle_up)
SHUFFLE(__shfl_down_sync, shuffle_down)
SHUFFLE(__shfl_xor_sync, shuffle_xor)
#undef SHUFFLE
#undef LINE

// Bits

#define CAST(name, From, To) inline To name(From value) { return __builtin_bit_cast(To, value); }
CAST(__float_as_int, float, int)
CAST(__float_as_uint, float, unsigned)
CAST(__int_as_float, int, float)
CAST(__uint_as_float, unsigned, float)
CAST(__double_as_longlong, double, long long)
CAST(__longlong_as_double, long long, double)
#undef CAST

inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// Mathematics. These are the host's functions, which may differ from CUDA's in the last places.

#define MATH(name, parameters, ...)                                  \
    namespace libm_float { using T = float; extern "C" T name##f parameters; \
        inline T name parameters { return name##f(__VA_ARGS__); } }  \
    namespace libm_double { using T = double; extern "C" T name parameters; } \
    using libm_float::name##f, libm_float::name, libm_double::name;
#define UNARY(name) MATH(name, (T x), x)
#define BINARY(name) MATH(name, (T x, T y), x, y)
UNARY(sqrt) UNARY(fabs) UNARY(rint) UNARY(nearbyint) UNARY(round) UNARY(floor) UNARY(ceil)
UNARY(trunc) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(logb)
UNARY(tanh) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(atan) UNARY(log10)
BINARY(fmin) BINARY(fmax) BINARY(copysign) BINARY(pow) BINARY(hypot) BINARY(fmod) BINARY(atan2)
MATH(fma, (T x, T y, T z), x, y, z)
MATH(ldexp, (T x, int n), x, n)
MATH(scalbn, (T x, int n), x, n)
MATH(frexp, (T x, int* n), x, n)
#undef MATH
#undef UNARY
#undef BINARY

extern "C" int ilogb(double);
extern "C" int ilogbf(float);
inline int ilogb(float x) { return ilogbf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
// As fmin and fmax do, these pass over a NaN.
template <class T, class U> auto min(T a, U b) { return a < b || b != b ? a : b; }
template <class T, class U> auto max(T a, U b) { return a > b || b != b ? a : b; }

#define ROUNDED(T, prefix)                                    \
    inline T prefix##add_rn(T a, T b) { return a + b; }       \
    inline T prefix##sub_rn(T a, T b) { return a - b; }       \
    inline T prefix##mul_rn(T a, T b) { return a * b; }       \
    inline T prefix##div_rn(T a, T b) { return a / b; }       \
    inline T prefix##rcp_rn(T x) { return 1 / x; }            \
    inline T prefix##sqrt_rn(T x) { return sqrt(x); }         \
    inline int __##T##2int_rn(T x) {                          \
        return x != x ? 0 : fmin(fmax(double(rint(x)), -0x1p31), 0x1p31 - 1); \
    }
ROUNDED(float, __f)
ROUNDED(double, __d)
#undef ROUNDED

inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __frsqrt_rn(float x) { return rsqrt(double(x)); }
inline float __fmul_rd(float a, float b) {
    const float nearest = a * b;
    const bool above = double(nearest) > double(a) * b;
    return above ? __int_as_float(__float_as_int(nearest) + (nearest > 0 ? -1 : 1)) : nearest;
}

// The approximate instructions err here by all that CUDA documents for them: each result is the
// farthest float within 2 ulp of the exact one, on a side that its bits choose.
inline float emulator_approximate(double exact) {
    const float nearest = exact;
    const int bits = __float_as_int(nearest), exponent = bits >> 23 & 255;
    if (exponent < 2 || exponent > 253) return nearest;
    const int side = (bits * 0x9e3779b1u) >> 31 ? 1 : -1;
    const bool is_ahead = (fabs(double(nearest)) - fabs(exact)) * side > 0;
    return __int_as_float(bits + side * (is_ahead ? 1 : 2));
}
extern "C" double exp2(double);
inline float exp2f(float x) { return x == 0 ? 1 : emulator_approximate(exp2(double(x))); }
inline float __fdividef(float a, float b) {
    if (fabsf(b) > 0x1p126f) return a * 0;
    const bool is_power_of_two = !(__float_as_uint(b) << 9);
    return is_power_of_two ? a / b : emulator_approximate(double(a) / b);
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __double2float_rn(double x) { return x; }
inline float __int2float_rn(int x) { return x; }

// What cuda_fp16.h and cuda_bf16.h declare, and the classes that CuPy wraps around it

#define NARROW(T, name, Wrapper, mantissa_bits, widened)                              \
    struct T {                                                                        \
        unsigned short emulator_bits;                                                 \
        T() = default;                                                                \
        template <class U, class = decltype(double(U()))>                             \
        T(U value) : emulator_bits(emulator_narrow(value, mantissa_bits)) {}          \
        operator float() const { return widened; }                                    \
    };                                                                                \
    struct alignas(4) T##2 { T x, y; };                                               \
    struct Wrapper : T { using T::T; };                                               \
    inline float __##name##2float(T value) { return value; }                          \
    inline T __float2##name(float value) { return value; }                            \
    inline T __float2##name##_rn(float value) { return value; }                       \
    inline T __double2##name(double value) { return value; }                          \
    inline unsigned short __##name##_as_ushort(T value) { return value.emulator_bits; } \
    inline short __##name##_as_short(T value) { return value.emulator_bits; }         \
    inline T __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(T, bits); } \
    inline T __short_as_##name(short bits) { return __builtin_bit_cast(T, bits); }    \
    inline float2 __##name##22float2(T##2 pair) { return {pair.x, pair.y}; }          \
    inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }            \
    inline T##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }       \
    inline T##2 __halves2##name##2(T x, T y) { return {x, y}; }                       \
    inline T __low2##name(T##2 pair) { return pair.x; }                               \
    inline T __high2##name(T##2 pair) { return pair.y; }                              \
    inline float __low2float(T##2 pair) { return pair.x; }                            \
    inline float __high2float(T##2 pair) { return pair.y; }
NARROW(__half, half, float16, 10, emulator_widen_half(emulator_bits))
NARROW(__nv_bfloat16, bfloat16, bfloat16, 7, __uint_as_float(unsigned(emulator_bits) << 16))
#undef NARROW

using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

// What cuda_fp8.h declares, as far as a GPU without its instructions needs it

#define FLOAT8(format, mantissa_bits)                                                        \
    struct __nv_fp8_##format {                                                               \
        unsigned char emulator_bits;                                                         \
        explicit operator float() const { return emulator_from_float8(emulator_bits, mantissa_bits); } \
        explicit operator double() const { return float(*this); }                            \
    };
FLOAT8(e4m3, 3)
FLOAT8(e5m2, 2)
#undef FLOAT8
