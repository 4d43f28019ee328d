// A product with few rows, which is bound by reading B. A block takes LINES lines of B, and its warps share out K.
#include "fragments.cuh"

typedef $a_type A;
typedef $b_type B;
typedef $sum_type Sum;
constexpr int WARPS = $warps, THREADS = 32 * WARPS, LINES = $lines, DEEP = $deep, RUN = 16 / sizeof(B);
constexpr int WIDE = $wide, SIDES = LINES / WIDE;  // sibling products that meet in the epilogue share the lines out
constexpr Index MOST_M = $most_m, SLICES = $slices;  // where M varies, the rows past it repeat the last
constexpr Index STEP = $step, STRIDE = WARPS * STEP;  // the terms that a warp and the block take at a time
typedef Sum Gathered[WARPS][$gathered_rows][LINES + 1];
$declarations

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Gathered& gathered = *(Gathered*)memory;
  A* const held = (A*)(memory + (sizeof(Gathered) + 15) / 16 * 16);  // where a prologue makes A
  const Index M = $m, K = $k, BLOCKS = $column_blocks, SLICE = (K + SLICES * STRIDE - 1) / (SLICES * STRIDE) * STRIDE;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Index column_block = blockIdx.x % BLOCKS, slice = blockIdx.x / BLOCKS % SLICES, batch = blockIdx.x / BLOCKS / SLICES;
  const Index begin = slice * SLICE, end = begin + SLICE < K ? begin + SLICE : K;
  const auto a_line = [&](Index wanted) { const Index m = wanted < M ? wanted : M - 1; return $a_line; };
  const auto b_line = [&](u32 line) {
    $b_line
  };
  // This declares the Terms that a thread holds, and how to `prefetch_first`, `fetch`, `add` and `gather` them.
  $main_loop

  // L2 is coherent, so the first terms of B can start on their way there while the kernel before this one ends.
  if (blockIdx.x < $first_wave && begin < end) prefetch_first(end - begin < STRIDE ? end - begin : STRIDE);
  grid_dependency_wait();
  Terms next;
  if ($always_fetches || begin + warp * STEP < end) fetch(next, begin + warp * STEP);
  if ($always_fetches) __syncwarp();  // or the compiler would put those loads off until the prologue's have arrived
  $early_loads
  $prologue
  _Pragma("unroll 1") for (Index start = begin + warp * STEP; start < end; start += STRIDE) {
    const Terms terms = next;
    if (start + STRIDE < end) fetch(next, start + STRIDE);
    add(terms, start);
  }
  // Launched only now, the next kernel's blocks spread evenly, and its prefetches fill the time that this one's end takes.
  launch_dependents();

  gather();
  __syncthreads();
  Sum results[SIDES][$count] = {};
  FOR(side, SIDES) FOR(u, $count) {
    const int place = threadIdx.x + u * THREADS;
    if (place < M * WIDE) FOR(w, WARPS) results[side][u] += gathered[w][place / WIDE][side * WIDE + place % WIDE];
  }
  $epilogue
}
