// Runs the kernels of many launches in one.
//
// A tile is what one block of such a kernel does. A ticket is a few tiles of one launch, each for a team of this block's
// warps. A phase is launches that do not depend on each other, and it waits for the phase before it.
//
// Blocks claim tickets in order, from a counter. So the earliest unfinished ticket belongs to a block that is running,
// and waits for nothing: the kernel ends however few of its blocks the GPU has room for.
#include "intrinsics.cuh"
#include "grid_sync.cuh"
$control

constexpr u32 BLOCK_THREADS = $threads, LAUNCHES = $launch_count, ARGUMENTS = $argument_count, TICKETS = $tickets;
constexpr u32 CLAIMING_THREAD = 32;  // in another warp than the one that publishes, so that the two overlap

struct alignas(16) Launch {
  u32 first_ticket, end_ticket;
  u32 awaited;  // the tickets of the phase before
  u16 first_argument;
  u8 phase, kernel;
};
struct Argument { u32 parameter; u64 offset; };
__device__ const Launch LAUNCH_TABLE[LAUNCHES] = {$launch_table};
__device__ const Argument ARGUMENT_TABLE[ARGUMENTS] = {$argument_table};

// Both tables are read between any two tickets, where a miss in a cache would hold the block up.
__shared__ Launch launches[LAUNCHES];
__shared__ u64 arguments[ARGUMENTS];

#include "teams.cuh"

// From here on, what a kernel knows of its block is true of its team.
#undef DYNAMIC_SHARED
#define DYNAMIC_SHARED(name) u8* const name = Team::shared_memory()
#define threadIdx (Coordinate{Team::thread()})
#define blockDim (Coordinate{Team::THREADS})
#define gridDim (Coordinate{Team::BLOCKS})
#define blockIdx (Coordinate{team.tile})
#define __syncthreads() Team::sync()
#define grid_dependency_wait() team.wait()
#define launch_dependents()
$kernels
#undef threadIdx
#undef blockDim
#undef gridDim
#undef blockIdx
#undef __syncthreads
#undef grid_dependency_wait

// Moves `position` on to the launch that has this ticket.
INLINE Launch launch_of(u32 ticket, u32& position) {
  while (ticket >= launches[position].end_ticket) ++position;
  return launches[position];
}

INLINE void prefetch_weights(const Launch& launch, u32 ticket) {
  switch (launch.kernel) {
    $prefetch_cases
  }
}

INLINE void run_ticket(const Launch& launch, u32 ticket, Dependency dependency) {
  switch (launch.kernel) {
    $run_cases
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, $resident) $entry(Control* control, $parameters) {
  __shared__ u64 parameters[$parameter_count];  // a kernel cannot index its own
  if (threadIdx.x == 0) {
    parameters[0] = (u64)control;
    $copy_parameters
  }
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < LAUNCHES; i += BLOCK_THREADS) launches[i] = LAUNCH_TABLE[i];
  __syncthreads();
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < ARGUMENTS; i += BLOCK_THREADS)
    arguments[i] = parameters[ARGUMENT_TABLE[i].parameter] + ARGUMENT_TABLE[i].offset;
  __syncthreads();
  grid_dependency_wait();

  const u32 lead = control->lead;
  u32 position = 0, position_ahead = 0, open_phase = 0;
  for (;;) {
    if (threadIdx.x == CLAIMING_THREAD) {
      const u32 ahead = (claimed_ticket() = fetch_and_increment(&control->claimed.count)) + lead;
      if (ahead < TICKETS) {
        const Launch launch = launch_of(ahead, position_ahead);
        prefetch_weights(launch, ahead - launch.first_ticket);
      }
    }
    __syncthreads();
    const u32 ticket = claimed_ticket();
    if (ticket >= TICKETS) return;

    const Launch launch = launch_of(ticket, position);
    const u32 awaited = launch.phase == open_phase ? 0 : launch.awaited;  // a block waits once for each phase
    run_ticket(launch, ticket - launch.first_ticket, {&control->finished[max(launch.phase - 1, 0)].count, awaited});
    open_phase = launch.phase;
    __syncthreads();
    if (threadIdx.x == 0) increment_with_release(&control->finished[open_phase].count);
  }
}
