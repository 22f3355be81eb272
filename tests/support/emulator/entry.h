// Describes a kernel's signature to Python, and calls it with an array of pointers to arguments.
#pragma once
#include "cuda.h"

// The bounds of the zero-initialized data, which here is the __shared__ variables alone.
// One byte comes first, because the linker would drop an empty section.
asm(".pushsection .bss; .zero 1; .balign 128; emulator_static_shared: .popsection");
extern "C" __attribute__((visibility("hidden"))) char emulator_static_shared[], _end[];

namespace emulator {

// Kinds are NumPy's, with E for bfloat16, V for a struct, and P for a pointer.
template <class T> constexpr char kind = __is_class(T) || __is_union(T) ? 'V' : 'i';
template <class T> constexpr char kind<T*> = 'P';
template <> constexpr char kind<bool> = 'b';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';
template <> constexpr char kind<__half> = 'f';
template <> constexpr char kind<__nv_bfloat16> = 'E';

struct Type {
    int kind, bytes;
};

template <class T> constexpr Type pointee = {};
template <class T> constexpr Type pointee<T*> = {kind<T>, sizeof(T)};
template <class T> constexpr Type pointee<const T*> = pointee<T*>;
template <> constexpr Type pointee<void*> = {};

struct Parameter {
    Type type, pointee;
};

struct Description {
    Kernel kernel;
    int max_threads, parameter_count;
    Parameter parameters[256];
};

template <int... i> struct Indices {};

template <class... P, int... i>
void call(void (*function)(P...), void** arguments, Indices<i...>) {
    function(*static_cast<P*>(arguments[i])...);
}

template <auto function, class... P>
constexpr Description describe(void (*)(P...), int cluster, int max_threads = 1024, int = 0) {
    auto entry = [](void** arguments) {
#ifdef __x86_64__
        asm volatile("ldmxcsr usual_mode(%rip)");  // see subnormals.py
#endif
        call(function, arguments, Indices<__integer_pack(int(sizeof...(P)))...>{});
    };
    return {{entry, emulator_static_shared, _end, cluster},
            max_threads,
            sizeof...(P),
            {{{kind<P>, sizeof(P)}, pointee<P>}...}};
}

}  // namespace emulator
