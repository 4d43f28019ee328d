// A ring of stages in shared memory, which one producer thread fills by TMA and the consumer warps drain.
#include "hopper.cuh"

// Each stage has a `full` and an `empty` mbarrier. The blocks of a cluster write to each other's stages, so one is empty
// only when the consumers of all those blocks have released it. Each thread keeps its own place in the ring.
template <int STAGES, int STAGE_BYTES, int CLUSTER> struct TmaPipeline {
  static constexpr int BARRIERS = 2 * STAGES;
  u32 first_stage, barriers;
  u32 stage = 0, parity = 0;

  INLINE u32 address() const { return first_stage + stage * STAGE_BYTES; }
  INLINE u32 full(u32 number) const { return barriers + 8 * number; }
  INLINE u32 empty(u32 number) const { return barriers + 8 * (STAGES + number); }
  // One thread for each stage calls this. `warps` consumer warps of each block read every stage.
  INLINE void initialize(u32 number, u32 warps) const {
    mbarrier_init(full(number), 1);
    mbarrier_init(empty(number), warps * CLUSTER);
  }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  INLINE void skip(u32 steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }

  // Waits for the stage to be empty, and returns the barrier that its loads must name.
  INLINE u32 producer_acquire() const {
    mbarrier_wait(empty(stage), parity ^ 1);
    mbarrier_expect_tx(full(stage), STAGE_BYTES);
    return full(stage);
  }
  // The other blocks' consumers signal this one's barriers, so it must outlive their last signal.
  INLINE void producer_tail() {
    if constexpr (CLUSTER > 1)
      for (int step = 0; step < STAGES; ++step, advance()) mbarrier_wait(empty(stage), parity ^ 1);
  }

  INLINE void consumer_wait() const { mbarrier_wait(full(stage), parity); }
  INLINE void consumer_release(u32 number) const {
    const int lane = threadIdx.x % 32;
    if constexpr (CLUSTER == 1) {
      if (lane == 0) mbarrier_arrive(empty(number));
    } else if (lane < CLUSTER) mbarrier_arrive_remote(empty(number), lane);
  }
};
