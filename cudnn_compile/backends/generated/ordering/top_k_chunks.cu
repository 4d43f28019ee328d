// The K greatest keys of each chunk of a long row; a block takes a chunk. The threads' own greatest keys give a
// threshold that at least K keys reach, and usually few more. Those alone are ranked.
#include "keys.cuh"
typedef $keys Keys;
typedef Keys::Key Key;
constexpr u32 THREADS = $threads, HELD = $held, K = $k;
// A group is 32 threads, GROUPS apart, so that each sees all parts of a chunk whose values rise or fall.
constexpr u32 GROUPS = THREADS / 32, QUOTA = (K + GROUPS - 1) / GROUPS;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  __shared__ Key maxima[THREADS], thresholds[GROUPS], candidates[THREADS * HELD];
  __shared__ u32 found;
  const u32 row = blockIdx.x / $chunks, chunk = blockIdx.x % $chunks, lane = threadIdx.x, group = lane % GROUPS;
  launch_dependents();
  grid_dependency_wait();

  Key keys[HELD] = {}, greatest = 0;
  $load
  FOR(i, HELD) greatest = max(greatest, keys[i]);
  maxima[lane] = greatest;
  if (lane < GROUPS) thresholds[lane] = 0;
  if (lane == 0) found = 0;
  __syncthreads();

  u32 above = 0;
  FOR(member, 32) above += maxima[member * GROUPS + group] > greatest;
  if (above == QUOTA - 1 && greatest) thresholds[group] = greatest;
  __syncthreads();

  Key threshold = thresholds[0];
  FOR(other, GROUPS) threshold = min(threshold, thresholds[other]);
  threshold = max(threshold, (Key)1);
  if (greatest >= threshold) FOR(i, HELD) if (keys[i] >= threshold) candidates[atomicAdd(&found, 1u)] = keys[i];
  __syncthreads();

  // A chunk with fewer than K keys fills its last places with 0. That is never a whole row.
  const u32 count = found;
  for (u32 own = lane; own < max(count, K); own += THREADS) {
    const Key key = own < count ? candidates[own] : 0;
    u32 rank = own;
    if (own < count) {
      rank = 0;
      _Pragma("unroll 8") for (u32 other = 0; other < count; ++other) rank += candidates[other] > key;
    }
    if (rank < K) {
      $emit
    }
  }
}
