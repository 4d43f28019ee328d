// Merges each WAYS sorted runs of a row into one, and keeps its first KEPT keys. A run stands for SPAN of the row's
// elements, of which the greatest STORED are at hand. A key's rank is the number of greater keys in those runs.
#include "keys.cuh"
typedef $keys Keys;
typedef Keys::Key Key;
constexpr u32 THREADS = $threads, WAYS = $ways, STORED = $stored, FIRST_STEP = $first_step, KEPT = $kept;
constexpr u64 SPAN = $span;
#define RUNS ((u32)$runs)
#define LENGTH ((u64)$length)

INLINE u32 keys_in(u32 run) { return run + 1 < RUNS ? STORED : run + 1 > RUNS ? 0 : min((u64)STORED, LENGTH - (RUNS - 1) * SPAN); }

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, row = thread / STORED / RUNS;
  const u32 own_run = thread / STORED % RUNS, run = own_run / WAYS;
  launch_dependents();
  grid_dependency_wait();
  if (row >= $rows || thread % STORED >= keys_in(own_run)) return;

  const Key* const merged = (const Key*)$sorted + (row * RUNS + run * WAYS) * STORED;
  const Key key = ((const Key*)$sorted)[thread];
  u32 greater[WAYS] = {};  // binary searches in step, so that their loads are in flight together
  _Pragma("unroll 1") for (u32 step = FIRST_STEP; step; step /= 2) {
    FOR(way, WAYS) {
      const u32 probe = greater[way] + step - 1;
      const bool exists = probe < keys_in(run * WAYS + way);
      const Key other = merged[exists ? (Index)way * STORED + probe : 0];
      if (exists && other > key) greater[way] += step;
    }
  }
  u32 rank = 0;
  FOR(way, WAYS) rank += greater[way];
  if (rank < KEPT) {
    $emit
  }
}
