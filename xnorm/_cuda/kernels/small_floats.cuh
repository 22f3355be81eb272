// Rounding to floats of 8 bits or fewer, and the items that CUDA's headers lack before 12.8.

// In the low byte, the bits of the magnitude nearest to |v|, or of the largest. NaN gives that too.
// The format has so many bits of mantissa, and its least normal number is 2 ** -LEAST.
template <int MANTISSA, int LEAST, class T>
DEVICE unsigned nearest_magnitude(T v, T largest) {
    constexpr int DIGITS = sizeof(T) == 4 ? 23 : 52, BIAS = sizeof(T) == 4 ? 127 : 1023;
    const T size = fmin(fabs(v), largest), power = power_below(fmax(size, T(1) / (1 << LEAST)));
    // A sum with this many times `power` rounds the size to whole steps, and has their count in its
    // lowest bits. There `rebias` is added too, which turns T's exponent into the format's.
    constexpr int rebias = ((LEAST - BIAS) * (1 << MANTISSA)) & 255;
    constexpr T times = T((1ll << DIGITS) + rebias) / (1 << MANTISSA);
    return (high_word(power) >> (DIGITS % 32 - MANTISSA)) + low_word(fma(power, times, size));
}

// It saturates. Before sm_89, which has an instruction, CUDA's own goes by way of float64.
template <class Item, class T>
DEVICE Item nearest_float8(T v) {
    const unsigned size = same<Item, __nv_fp8_e4m3> ? nearest_magnitude<3, 6>(v, T(448))
                                                    : nearest_magnitude<2, 14>(v, T(57344));
    const unsigned char bits = v == v ? size | (high_word(v) >> 24 & 128) : 127;
    Item item;
    memcpy(&item, &bits, 1);
    return item;
}

// float4_e2m1fn, in a byte's low bits. Its magnitudes go by halves up to 2, by ones to 4, then to 6.
struct Float4 {
    unsigned char bits;

    Float4() = default;

    template <class T> static DEVICE unsigned size_of(T v) { return nearest_magnitude<1, 0>(v, T(6)); }

    template <class T> explicit DEVICE Float4(T v) : bits(size_of(v) | (high_word(v) >> 28 & 8)) {}

    explicit DEVICE operator float() const {
        const unsigned code = bits & 7;
        const float size = code < 2 ? 0.5f * code : __uint_as_float((code + 252) << 22);
        return bits & 8 ? -size : size;
    }
    explicit DEVICE operator double() const { return float(*this); }
};

// Two neighbours, the even one in the low bits. It is only written.
struct Float4Pair {
    unsigned char bits;

    Float4Pair() = default;

    template <class T>
    DEVICE Float4Pair(T even, T odd) {
        const unsigned sizes = Float4::size_of(even) + 16 * Float4::size_of(odd);
        bits = sizes | (high_word(even) >> 28 & 8) | (high_word(odd) >> 24 & 128);
    }
};

// float8_e8m0fnu, a float's exponent. It is made of a scale, as `Format.scale_of` gives that.
struct PowerOfTwo {
    unsigned char bits;

    PowerOfTwo() = default;

    explicit DEVICE PowerOfTwo(float scale) : bits(__float_as_uint(scale) >> 23) {}

    explicit DEVICE operator float() const {
        return __uint_as_float(unsigned(bits) << 23 | (bits == 0 || bits == 255) << 22);
    }
    explicit DEVICE operator double() const { return bits ? double(float(*this)) : 0x1p-127; }
};
