// The items of the block formats that CUDA's headers lack before 12.8.

// float4_e2m1fn, in a byte's low bits. Its magnitudes go by halves up to 2, by ones to 4, then to 6.
struct Float4 {
    unsigned char bits;

    Float4() = default;

    // The code is the least of four lines. A sum with `whole` rounds each into its lowest bits.
    template <class T>
    static DEVICE unsigned code_of(T v) {
        constexpr T whole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
        const T size = fabs(v), small = fmin(fma(size, T(2), whole), size + (whole + 2));
        const T code = fmin(small, fmin(fma(size, T(0.5), whole + 4), whole + 7));
        return (low_word(code) & 7) | (high_word(v) >> 28 & 8);
    }

    template <class T> explicit DEVICE Float4(T v) : bits(code_of(v)) {}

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
    DEVICE Float4Pair(T even, T odd) : bits(Float4::code_of(even) | Float4::code_of(odd) << 4) {}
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
