// SCATTER's ADD, over indices that are sorted by slot and then by position, so that its sums have a fixed order.
// A thread takes WIDTH elements of a slice, and the first index of a run sums the whole run. To keep that short, a
// launch with SEGMENTS has first summed each aligned SEGMENT of indices that lies within one run.
#include "keys.cuh"
typedef LongKeys Keys;
typedef $sum_type Sum;
constexpr u32 THREADS = $threads, WIDTH = $width, SEGMENT = $segment;
constexpr bool SEGMENTS = $segments;
#define LENGTH ((u32)$length)
#define COUNT ((u32)$count)
#define VECTORS ((Index)$vectors)
#define STARTS ((u32)$starts)

INLINE void add(Sum& sum, Sum term) {
  if constexpr (is_real<Sum>) sum += term;
  else sum = (u64)sum + (u64)term;
}

// Where the run of `slot` that starts at `start` ends. Most runs are short, so the search begins with short steps.
INLINE u32 end_of_run(const u64* keys, u32 start, u32 slot) {
  const auto is_in_run = [&](u32 at) { return at < LENGTH && Keys::value(keys[at]) == slot; };
  u32 last = start, step = 1;
  for (; is_in_run(last + step); step *= 2) last += step;
  for (step /= 2; step; step /= 2) last += is_in_run(last + step) ? step : 0;
  return last + 1;
}

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, vector = thread % VECTORS, batch = thread / VECTORS / STARTS;
  const u32 start = thread / VECTORS % STARTS * (SEGMENTS ? SEGMENT : 1);
  launch_dependents();
  grid_dependency_wait();
  if (batch >= $batches || (SEGMENTS && start + SEGMENT > LENGTH)) return;

  const u64* const keys = (const u64*)$sorted + batch * LENGTH;
  const u32 slot = Keys::value(keys[start]);
  if (slot >= COUNT) return;
  if (SEGMENTS ? Keys::value(keys[start + SEGMENT - 1]) != slot : start && Keys::value(keys[start - 1]) == slot) return;

  $load_old
  Sum sums[WIDTH] = {};
  const auto add_updates = [&](u32 from, u32 to) {
    _Pragma("unroll 4") for (u32 at = from; at < to; ++at) {
      const u32 position = Keys::position(keys[at]);
      $add_update
    }
  };
  if constexpr (SEGMENTS) {
    add_updates(start, start + SEGMENT);
  } else {
    const u32 end = end_of_run(keys, start, slot);
    const u32 head_end = min(end, (start + SEGMENT - 1) / SEGMENT * SEGMENT), tail = max(head_end, end / SEGMENT * SEGMENT);
    add_updates(start, head_end);
    if (head_end < tail) _Pragma("unroll 4") for (u32 segment = head_end / SEGMENT; segment < tail / SEGMENT; ++segment) {
      $add_segment
    }
    add_updates(tail, end);
  }
  $finish
}
