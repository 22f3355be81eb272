// Runs a grid one cluster at a time, with each CUDA thread as a fiber.
//
// A thread runs until it must wait, and a warp until all of its lanes wait at a block barrier.
// That is as far apart as a GPU may let them drift, so a missing barrier has its worst effect.
// Likewise a block runs until it must wait for its cluster. Its shared memory is then set aside.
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

constexpr int max_threads = 1024, max_cluster = 8, poison = 0xff;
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
    int arrivals, waits;  // at the cluster's barrier
    bool in_cluster_wait;
};

struct Warp {
    unsigned lanes, runnable, waiting;
};

const size_t page = sysconf(_SC_PAGESIZE);
constexpr size_t static_capacity = 64 << 10;

struct Block {
    Fiber fibers[max_threads];
    Warp warps[max_threads / 32];
    char* stacks[max_threads];
    int fibers_started;
    struct {
        int arrived, count, result, line;
    } barrier;
    dim3 index;
    bool exited;
    int needed_until;  // the phase of the cluster's barrier that shows others are done with it
    alignas(16) char shared[static_capacity + dynamic_capacity];  // while another block runs
};

Block blocks[max_cluster], *block;
Fiber* fibers;  // these two are the running block's
Warp* warps;
Context host;
int threads, current;
int arrivals, phase;  // of the cluster's barrier: the threads so far, and how often it has opened
size_t static_bytes, dynamic_bytes;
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
    transfer(fibers[block->fibers_started].context, host);
    for (;;) {
        kernel->call(arguments);
        stop_at(0);
        run_next(fibers[current].context, current / 32);
    }
}

[[gnu::noipa]] void start_fiber() {
    static ucontext_t start;
    char*& stack = block->stacks[block->fibers_started];
    if (!stack) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        stack = (char*)mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        mprotect(stack, page, PROT_NONE);
    }
    getcontext(&start);
    // Staggered, or the tops of all stacks would compete for one cache set.
    start.uc_stack = {stack, 0, stack_bytes - block->fibers_started % 64 * 576};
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

void select(Block& next) {
    block = &next, fibers = next.fibers, warps = next.warps, blockIdx = next.index;
}

// Makes runnable the threads whose cluster barrier has opened, and says whether any can run.
bool wake() {
    bool any = false;
    for (int t = 0; t < threads; ++t) {
        if (fibers[t].in_cluster_wait && fibers[t].arrivals <= phase) {
            fibers[t].in_cluster_wait = false;
            warps[t / 32].runnable |= 1u << t % 32;
        }
        any |= warps[t / 32].runnable != 0;
    }
    return any;
}

// Runs the selected block as far as it can go, with its shared memory in the kernel's variables.
void advance() {
    const bool alone = kernel->cluster == 1;
    char* const dynamic = block->shared + static_capacity;
    memcpy(kernel->static_shared, block->shared, static_bytes);
    memcpy(emulator_dynamic_shared, dynamic, dynamic_bytes);
    run_next(host, backwards ? (threads - 1) / 32 : 0);
    if (alone || *message) return;
    memcpy(block->shared, kernel->static_shared, static_bytes);
    memcpy(dynamic, emulator_dynamic_shared, dynamic_bytes);
    int waits = 0;
    block->exited = true;
    for (int t = 0; t < threads; ++t) {
        block->exited &= !fibers[t].line;
        if (fibers[t].waits > waits) waits = fibers[t].waits;
    }
    if (block->exited && waits < block->needed_until)
        report("a block exits while another may still use its shared memory");
}

void run_cluster(dim3 first, size_t accessible_bytes) {
    // The bytes past the end differ from the poison, so that storing a poisoned value there shows.
    constexpr int canary = 0x7f;
    memset(emulator_dynamic_shared + dynamic_bytes, canary, accessible_bytes - dynamic_bytes);
    const int size = kernel->cluster;
    arrivals = phase = 0;
    for (int rank = 0; rank < size; ++rank) {
        Block& each = blocks[rank];
        each.index = {first.x * size + rank, first.y, first.z};
        each.barrier = {}, each.exited = false, each.needed_until = 0;
        memset(each.shared, poison, static_bytes);
        memset(each.shared + static_capacity, poison, dynamic_bytes);
        for (int w = 0; w * 32 < threads; ++w) each.warps[w].runnable = each.warps[w].lanes;
        for (int t = 0; t < threads; ++t) {
            Fiber& fiber = each.fibers[t];
            fiber.arrivals = fiber.waits = 0, fiber.in_cluster_wait = false;
        }
    }
    // The first block that can run does, so that it gets as far ahead as it may.
    for (int i = 0; i < size && !*message; ++i) {
        select(blocks[backwards ? size - 1 - i : i]);
        if (wake()) advance(), i = -1;
    }
    for (int rank = 0; rank < size && !*message; ++rank) {
        select(blocks[rank]);
        report_stranded_threads();
    }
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

void emulator_cluster_arrive(int line) {
    Fiber& self = fibers[current];
    if (self.arrivals++ > self.waits) emulator_fault("line %d: arrives twice without waiting", line);
    if (++arrivals == threads * kernel->cluster) arrivals = 0, ++phase;
}

void emulator_cluster_wait(int line) {
    Fiber& self = fibers[current];
    if (self.arrivals == self.waits) emulator_fault("line %d: waits without arriving", line);
    if (phase < self.arrivals) {
        self.in_cluster_wait = true;
        stop_at(line);
        run_next(self.context, current / 32);
    }
    ++self.waits;
}

unsigned emulator_block_rank() { return block - blocks; }

void* emulator_map_shared(const void* address, unsigned rank, int line) {
    if (rank >= kernel->cluster) emulator_fault("line %d: no block has rank %u", line, rank);
    Block& other = blocks[rank];
    if (&other == block) return const_cast<void*>(address);
    const Fiber& self = fibers[current];
    if (!self.waits) emulator_fault("line %d: block %u may not have started", line, rank);
    if (other.exited) emulator_fault("line %d: block %u has exited", line, rank);
    if (other.needed_until <= self.arrivals) other.needed_until = self.arrivals + 1;
    size_t offset = static_cast<const char*>(address) - kernel->static_shared;
    if (offset < static_bytes) return other.shared + offset;
    offset = static_cast<const unsigned char*>(address) - emulator_dynamic_shared;
    if (offset >= dynamic_bytes) emulator_fault("line %d: not an address in shared memory", line);
    return other.shared + static_capacity + offset;
}

int emulator_barrier(bool predicate, int line) {
    auto& barrier = block->barrier;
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

float emulator_from_float8(unsigned char bits, int mantissa_bits) {
    if (mantissa_bits == 2) return emulator_widen_half(bits << 8);
    int exponent = bits >> 3 & 15, mantissa = bits & 7;
    float magnitude = (bits & 127) == 127 ? NAN
                      : exponent          ? (8 + mantissa) * 0x1p-10f * (1 << exponent)
                                          : mantissa * 0x1p-9f;
    return bits >> 7 ? -magnitude : magnitude;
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
    const Kernel* to_run, void** values, dim3 grid, dim3 shape, size_t shared_bytes, Order order) {
    kernel = to_run, arguments = values, gridDim = grid, blockDim = shape;
    threads = shape.x * shape.y * shape.z;
    static_bytes = kernel->static_shared_end - kernel->static_shared, dynamic_bytes = shared_bytes;
    for (int rank = 0; rank < kernel->cluster; ++rank) {
        select(blocks[rank]);
        for (; block->fibers_started < threads; ++block->fibers_started) start_fiber();
        for (int t = 0; t < threads; ++t) fibers[t].index = unravel(t, shape);
        for (int t = 0; t < threads; t += 32)
            warps[t / 32] = {threads - t < 32 ? (1u << (threads - t)) - 1 : ~0u, 0, 0};
    }

    size_t accessible = (dynamic_bytes + page - 1) / page * page;
    mprotect(emulator_dynamic_shared, accessible, PROT_READ | PROT_WRITE);
    mprotect(emulator_dynamic_shared + accessible, dynamic_capacity - accessible, PROT_NONE);
    SignalTrap trap;
    std::fenv_t environment;
    std::fegetenv(&environment);

    *message = 0;
    grid.x /= kernel->cluster;
    unsigned long long clusters = 1ull * grid.x * grid.y * grid.z;
    for (unsigned long long i = 0; i < clusters && !*message; ++i) {
        backwards = order == alternating ? i % 2 : order == backward;
        run_cluster(unravel(order == forward ? i : clusters - 1 - i, grid), accessible);
    }

    std::fesetenv(&environment);
    if (*message) {
        report(" (block %u, %u, %u)", blockIdx.x, blockIdx.y, blockIdx.z);
        for (Block& each : blocks) each.fibers_started = 0;  // some are stranded inside the kernel
    }
    return message;
}
}
