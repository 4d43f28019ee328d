// Sorts each run of RUN keys of each row, greatest first, and keeps the first KEPT. A key's rank is the number of
// greater keys in its run.
#include "keys.cuh"
typedef $keys Keys;
typedef Keys::Key Key;
constexpr u32 THREADS = $threads, RUN = $run, KEPT = $kept;

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  __shared__ Key held[THREADS];
  const u32 RUNS = $runs, LENGTH = $length;
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, row = thread / RUN / RUNS;
  const u32 run = thread / RUN % RUNS, position = run * RUN + threadIdx.x % RUN;
  const bool is_real = row < $rows && position < LENGTH;
  launch_dependents();
  grid_dependency_wait();

  Key key = {};
  if (is_real) key = $key_at;
  held[threadIdx.x] = key;
  __syncthreads();
  u32 rank = 0;
  _Pragma("unroll 16") for (u32 other = 0; other < RUN; ++other) rank += held[threadIdx.x / RUN * RUN + other] > key;
  if (is_real && rank < KEPT) {
    $emit
  }
}
