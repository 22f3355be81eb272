// Runs a grid one block at a time, with each CUDA thread as a fiber.
//
// A thread runs until it must wait, and a warp until all of its lanes wait at a block barrier.
// That is as far apart as a GPU may let them drift, so a missing barrier has its worst effect.
#include "scheduler.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cfenv>
#include <cmath>

constexpr int max_threads = 1024, poison = 0xff;
constexpr size_t stack_bytes = 256 << 10, dynamic_capacity = 512 << 10;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(65536) unsigned char emulator_dynamic_shared[dynamic_capacity];

namespace {

using Context = void* [5];

struct Fiber {
    Context context;
    dim3 index;
    int line;  // where it waits, or 0 once it has returned
    Collective collective;
    unsigned mask;
    int source;
    unsigned long long value, result;
};

struct Warp {
    unsigned lanes, runnable, waiting;
};

const size_t page = sysconf(_SC_PAGESIZE);
Fiber fibers[max_threads];
Warp warps[max_threads / 32];
Context host;
int fibers_started, threads, current;
struct {
    int arrived, count, result, line;
} barrier;
bool backwards;
const Kernel* kernel;
void** arguments;
char message[512];

// swapcontext would make a system call at every switch.
[[gnu::noipa, noreturn]] void resume(Context context) { __builtin_longjmp(context, 1); }

// Opaque to the optimizer, which would otherwise see that it changes no variable.
[[gnu::noipa]] void transfer(Context from, Context to) {
    if (!__builtin_setjmp(from)) resume(to);
}

// Hands over to the first thread that can run, or to the host if there is none.
void run_next(Context from, int first_warp) {
    for (int w = first_warp; w >= 0 && w * 32 < threads; w += backwards ? -1 : 1) {
        unsigned runnable = warps[w].runnable;
        if (!runnable) continue;
        current = w * 32 + (backwards ? 31 - __builtin_clz(runnable) : __builtin_ctz(runnable));
        threadIdx = fibers[current].index;
        return transfer(from, fibers[current].context);
    }
    transfer(from, host);
}

void release_block(Context from) {
    for (int w = 0; w * 32 < threads; ++w) warps[w].runnable = warps[w].lanes;
    run_next(from, backwards ? (threads - 1) / 32 : 0);
}

void stop_at(int line) {
    fibers[current].line = line;
    warps[current / 32].runnable &= ~(1u << current % 32);
}

void fiber_main() {
    transfer(fibers[fibers_started].context, host);
    for (;;) {
        kernel->call(arguments);
        stop_at(0);
        run_next(fibers[current].context, current / 32);
    }
}

[[gnu::noipa]] void start_fiber() {
    static char* stacks[max_threads];
    static ucontext_t start;
    char*& stack = stacks[fibers_started];
    if (!stack) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        stack = (char*)mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        mprotect(stack, page, PROT_NONE);
    }
    getcontext(&start);
    // Staggered, or the tops of all stacks would compete for one cache set.
    start.uc_stack = {stack, 0, stack_bytes - fibers_started % 64 * 576};
    makecontext(&start, fiber_main, 0);
    if (!__builtin_setjmp(host)) setcontext(&start);
}

// Appends to the message.
[[gnu::format(printf, 1, 2)]] void report(const char* format, ...) {
    va_list values;
    va_start(values, format);
    size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
}

void report_stranded_threads() {
    for (int t = 0, reported_line = 0; t < threads; ++t) {
        int line = fibers[t].line;
        if (!line || line == reported_line) continue;
        report("%sline %d: thread %d waits at a %s that some thread never reaches",
               reported_line ? "; " : "", line, t,
               warps[t / 32].waiting >> t % 32 & 1 ? "warp operation" : "barrier");
        reported_line = line;
    }
}

void run_block(size_t dynamic_bytes, size_t accessible_bytes) {
    // The bytes past the end differ from the poison, so that storing a poisoned value there shows.
    constexpr int canary = 0x7f;
    memset(kernel->static_shared, poison, kernel->static_shared_end - kernel->static_shared);
    memset(emulator_dynamic_shared, poison, dynamic_bytes);
    memset(emulator_dynamic_shared + dynamic_bytes, canary, accessible_bytes - dynamic_bytes);
    barrier = {};
    release_block(host);
    if (!*message) report_stranded_threads();
    for (size_t i = dynamic_bytes; i < accessible_bytes && !*message; ++i)
        if (emulator_dynamic_shared[i] != canary)
            report("out-of-bounds store at byte %zu of dynamic shared memory", i);
}

dim3 unravel(unsigned long long i, dim3 size) {
    return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

int source_lane(Collective collective, int lane, int operand, int width) {
    int first = lane & -width, end = first + width;
    operand &= 31;
    switch (collective) {
        case Collective::shuffle_index: return first + operand % width;
        case Collective::shuffle_up: return lane - operand >= first ? lane - operand : lane;
        case Collective::shuffle_down: return lane + operand < end ? lane + operand : lane;
        // A lane can read from an earlier group, but not from a later one.
        case Collective::shuffle_xor: return (lane ^ operand) < end ? lane ^ operand : lane;
        default: return lane;
    }
}

void complete_collective(Warp& warp, Fiber* lanes, const Fiber& last) {
    unsigned ballot = 0;
    for (unsigned rest = last.mask; rest; rest &= rest - 1) {
        Fiber& lane = lanes[__builtin_ctz(rest)];
        if (lane.mask != last.mask || lane.collective != last.collective) return;
        if (lane.value) ballot |= rest & -rest;
    }
    for (unsigned rest = last.mask; rest; rest &= rest - 1) {
        Fiber& lane = lanes[__builtin_ctz(rest)];
        // The value of a lane that takes no part is undefined.
        auto shuffled = last.mask >> lane.source & 1 ? lanes[lane.source].value : ~0ull;
        lane.result = last.collective == Collective::vote ? ballot : shuffled;
    }
    warp.waiting &= ~last.mask;
    warp.runnable |= last.mask;
}

void on_signal(int signal, siginfo_t* info, void*) {
    if (signal == SIGFPE) emulator_fault("integer division by zero");
    emulator_fault("out-of-bounds access at address %p", info->si_addr);
}

// While one lives, a kernel's bad access is a fault of the launch and not the end of the process.
class SignalTrap {
    static constexpr int signals[] = {SIGSEGV, SIGBUS, SIGFPE};
    struct sigaction previous[3];
    stack_t previous_stack;

public:
    SignalTrap() {
        static char memory[128 << 10];
        stack_t stack = {memory, 0, sizeof memory};
        sigaltstack(&stack, &previous_stack);
        struct sigaction action = {};
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        for (int i = 0; i < 3; ++i) sigaction(signals[i], &action, &previous[i]);
    }
    ~SignalTrap() {
        for (int i = 0; i < 3; ++i) sigaction(signals[i], &previous[i], nullptr);
        sigaltstack(&previous_stack, nullptr);
    }
};

}  // namespace

extern "C" {

void emulator_fault(const char* format, ...) {
    char cause[400];
    va_list values;
    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    report("%s, in thread %d", cause, current);
    resume(host);
}

int emulator_barrier(bool predicate, int line) {
    if (barrier.arrived && barrier.line != line)
        emulator_fault("lines %d and %d: threads wait at different barriers", barrier.line, line);
    barrier.line = line;
    barrier.count += predicate;
    stop_at(line);
    if (++barrier.arrived < threads) {
        run_next(fibers[current].context, current / 32);
    } else {
        barrier = {0, 0, barrier.count, 0};
        release_block(fibers[current].context);
    }
    return barrier.result;
}

unsigned long long emulator_collective(
    Collective collective, unsigned mask, unsigned long long value, int operand, int width,
    int line) {
    int lane = current % 32;
    Fiber& self = fibers[current];
    Warp& warp = warps[current / 32];
    if (!(mask >> lane & 1)) emulator_fault("line %d: mask %#x leaves out its caller", line, mask);
    if (width < 1 || width > 32 || width & (width - 1))
        emulator_fault("line %d: shuffle width %d is not a power of two up to 32", line, width);
    self.collective = collective;
    self.mask = mask & warp.lanes;
    self.value = value;
    self.source = source_lane(collective, lane, operand, width);
    stop_at(line);
    warp.waiting |= 1u << lane;
    if ((warp.waiting & self.mask) == self.mask) complete_collective(warp, &self - lane, self);
    run_next(self.context, current / 32);
    return self.result;
}

// Rounds to nearest even in the 16-bit format that has this many mantissa bits.
unsigned short emulator_narrow(double value, int mantissa_bits) {
    unsigned long long bits;
    memcpy(&bits, &value, sizeof bits);
    if (value != value) return 0x7fff;
    unsigned sign = bits >> 63 << 15, infinity = 0x7fff >> mantissa_bits << mantissa_bits;
    int exponent = int(bits >> 52 & 0x7ff) - 1023 + (0x3fff >> mantissa_bits);
    int dropped = 52 - mantissa_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 53) return sign;
    unsigned long long significand = (bits << 12 >> 12) | 1ull << 52;
    significand += (1ull << (dropped - 1)) - 1 + (significand >> dropped & 1);
    // The leading bit, and any carry, add to the exponent.
    unsigned magnitude = significand >> dropped;
    if (exponent > 1) magnitude += (exponent - 1) << mantissa_bits;
    return sign | (magnitude < infinity ? magnitude : infinity);
}

float emulator_widen_half(unsigned short bits) {
    int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                      : exponent     ? (1024 + mantissa) * 0x1p-25f * (1 << exponent)
                                     : mantissa * 0x1p-24f;
    return bits >> 15 ? -magnitude : magnitude;
}

// What -fsanitize=alignment,bounds calls.
struct SourceLocation {
    const char* file;
    unsigned line;
};

void __ubsan_handle_type_mismatch_v1_abort(SourceLocation* at, void* address) {
    emulator_fault("%s:%u: misaligned access at address %p", at->file, at->line, address);
}

void __ubsan_handle_out_of_bounds_abort(SourceLocation* at, long index) {
    emulator_fault("%s:%u: out-of-bounds array index %d", at->file, at->line, int(index));
}

enum Order { forward, backward, alternating };

// Returns what went wrong, or an empty string.
const char* emulator_run(
    const Kernel* to_run, void** values, dim3 grid, dim3 block, size_t dynamic_bytes, Order order) {
    kernel = to_run, arguments = values, gridDim = grid, blockDim = block;
    threads = block.x * block.y * block.z;
    for (; fibers_started < threads; ++fibers_started) start_fiber();
    for (int t = 0; t < threads; ++t) fibers[t].index = unravel(t, block);
    for (int t = 0; t < threads; t += 32)
        warps[t / 32] = {threads - t < 32 ? (1u << (threads - t)) - 1 : ~0u, 0, 0};

    size_t accessible = (dynamic_bytes + page - 1) / page * page;
    mprotect(emulator_dynamic_shared, accessible, PROT_READ | PROT_WRITE);
    mprotect(emulator_dynamic_shared + accessible, dynamic_capacity - accessible, PROT_NONE);
    SignalTrap trap;
    std::fenv_t environment;
    std::fegetenv(&environment);

    *message = 0;
    unsigned long long blocks = 1ull * grid.x * grid.y * grid.z;
    for (unsigned long long i = 0; i < blocks && !*message; ++i) {
        backwards = order == alternating ? i % 2 : order == backward;
        blockIdx = unravel(order == forward ? i : blocks - 1 - i, grid);
        run_block(dynamic_bytes, accessible);
    }

    std::fesetenv(&environment);
    if (*message) {
        report(" (block %u, %u, %u)", blockIdx.x, blockIdx.y, blockIdx.z);
        fibers_started = 0;  // some are stranded inside the kernel
    }
    return message;
}
}
