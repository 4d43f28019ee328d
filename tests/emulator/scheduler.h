// What the scheduler offers to kernels.
#pragma GCC visibility push(default)
extern "C" {
struct Coordinates { unsigned x, y, z; };
extern Coordinates threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* emulator_dynamic_shared;

// What one lane shows to its warp.
struct alignas(8) Offer { unsigned char bytes[32]; };

void emulator_sync_block();
void emulator_sync_named(unsigned barrier, unsigned threads);
void emulator_sync_cluster();
// Lets other blocks start or go on, once no other thread of this one can. So many `tries` have failed so far.
void emulator_yield_block(int tries);
// The dynamic shared memory of a block of this cluster. The blocks all share one copy of their static shared memory.
unsigned char* emulator_shared_of_block(unsigned rank);
// Lets the other warps run, while this thread waits for them. So many `tries` have failed so far.
void emulator_poll(int tries);
// Waits for the lanes in `mask`, and returns all 32 offers. They last until this lane's next exchange.
const Offer* emulator_exchange(unsigned mask, const void* mine, unsigned size);
// The copy happens at `emulator_finish_copies`, the latest that it may, so that a missing wait shows.
void emulator_start_copy(void* to, const void* from, unsigned bytes);
void emulator_finish_copies();
// The arithmetic of the tensor cores, which a kernel's own build would make slow. `values` has that of each bit pattern.
void emulator_mma(float* sum, const Offer* lanes, const float* values);
// Adds two `rows` of A, times this lane's `count` columns of B, to `sums`. B lies `start` bytes past `origin`.
void emulator_wgmma(float* sums, int count, const float (*rows)[32], const unsigned char* origin, unsigned start,
                    bool transposed, unsigned element_bytes, const float* values);
float emulator_from_half(unsigned short bits);
unsigned short emulator_to_half(float value);
}
#pragma GCC visibility pop

// Where term `k` of a line of WGMMA's operand lies in shared memory, whose rows of 128 bytes are swizzled.
inline unsigned emulator_operand_address(unsigned start, bool transposed, unsigned line, unsigned k, unsigned element_bytes) {
  const unsigned address = start + (transposed ? line / 64 * 8192 + k * 128 + line % 64 * 2 : line * 128 + k * element_bytes);
  return address ^ (address >> 7) % 8 * 16;
}
