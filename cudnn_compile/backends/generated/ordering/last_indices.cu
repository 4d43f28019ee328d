// Settles repeated indices: the last one to name a slot owns it. Only the slots that are named are touched.
// The three phases need barriers between them: one block takes a short batch, and a long one takes three launches.
#include "lookups.cuh"
constexpr u32 THREADS = $threads;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const u32 BLOCKS = $blocks, LENGTH = $length, COUNT = $count;
  const u32 batch = blockIdx.x / BLOCKS;
  int* const owners = $owners + (Index)batch * COUNT;
  launch_dependents();
  grid_dependency_wait();

  UNROLL for (int phase = $first_phase; phase <= $last_phase; ++phase) {
    for (u32 position = blockIdx.x % BLOCKS * THREADS + threadIdx.x; position < LENGTH; position += BLOCKS * THREADS) {
      const u32 slot = slot_of<u32>($index_at, COUNT);
      if (phase == 0 && slot < COUNT) owners[slot] = 0;
      if (phase == 1 && slot < COUNT) atomicMax(owners + slot, (int)position);
      if (phase == 2) *($result_at) = slot < COUNT && ((volatile int*)owners)[slot] == (int)position ? slot : COUNT;
    }
    if (phase < $last_phase) __syncthreads();
  }
}
