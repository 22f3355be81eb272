// What a kernel's library and the scheduler know of each other.
#pragma once

struct dim3 {
    unsigned x, y, z;
};

extern "C" {

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char emulator_dynamic_shared[];

enum class Collective { sync, vote, shuffle_index, shuffle_up, shuffle_down, shuffle_xor };

// Waits for the whole block, and returns how many threads gave a true predicate.
int emulator_barrier(bool predicate, int line);

// Waits for the lanes in `mask`. A shuffle returns another lane's value, and a vote the ballot.
unsigned long long emulator_collective(
    Collective, unsigned mask, unsigned long long value, int operand, int width, int line);

// The halves of a cluster's barrier, and the address of a shared variable in another of its blocks.
void emulator_cluster_arrive(int line);
void emulator_cluster_wait(int line);
void* emulator_map_shared(const void* address, unsigned rank, int line);
unsigned emulator_block_rank();

[[noreturn]] void emulator_fault(const char* format, ...);

unsigned short emulator_narrow(double value, int mantissa_bits);
float emulator_from_float8(unsigned char bits, int mantissa_bits);
float emulator_widen_half(unsigned short bits);
}

struct Kernel {
    void (*call)(void** arguments);
    char *static_shared, *static_shared_end;
    long cluster;  // its blocks, along x
};
