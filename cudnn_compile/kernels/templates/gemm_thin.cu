// A 16-bit product with few rows, which is bound by reading B. Both operands run along K.
//
// A block takes 16 * GROUPS lines of B and its warps share out K, so that it reads long runs of each line, straight
// into the fragments of the tensor cores. That permutes K within each 32 terms, but in A and B alike.
typedef $type T;
typedef Pack<T, 8> Run;
constexpr int WARPS = $warps, THREADS = 32 * WARPS, GROUPS = $groups, LINES = 16 * GROUPS, DEEP = $deep;
constexpr int WIDE = $wide, SIDES = LINES / WIDE;  // of twin products, half the lines are each one's
constexpr Index M = $m, N = $n, K = $k, SLICES = $slices, BLOCKS = (N + WIDE - 1) / WIDE;
constexpr Index STRIDE = WARPS * DEEP * 32, SLICE = (K + SLICES * STRIDE - 1) / (SLICES * STRIDE) * STRIDE;
constexpr int OCTETS = (M + 7) / 8;
typedef float Gathered[WARPS][8 * OCTETS][LINES + 1];
$declarations

extern "C" __global__ void __launch_bounds__(THREADS, $resident) $entry($parameters) {
  DYNAMIC_SHARED(memory);
  Gathered& gathered = *(Gathered*)memory;
  T* const held = (T*)(memory + sizeof(Gathered));  // A, where a prologue makes it
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Index first_n = blockIdx.x % BLOCKS * WIDE, slice = blockIdx.x / BLOCKS % SLICES, batch = blockIdx.x / BLOCKS / SLICES;
  const Index begin = slice * SLICE, end = begin + SLICE < K ? begin + SLICE : K;
  const auto a_line = [&](Index wanted) { const Index m = wanted < M ? wanted : M - 1; return $a_line; };
  const auto b_line = [&](u32 line) {
    const Index n = first_n + line % WIDE < N ? first_n + line % WIDE : N - 1;
    return line < WIDE ? $b_line : $twin_line;
  };
  // L2 is coherent, so the first terms of B can start on their way there while the kernel before this one ends.
  if (blockIdx.x < $first_wave && threadIdx.x < LINES && begin < end)
    prefetch_run(b_line(threadIdx.x) + begin, 2 * (end - begin < STRIDE ? end - begin : STRIDE));
  await_inputs();
  Run next[DEEP][2 * GROUPS];
  const auto fetch = [&](Index start) {
    FOR(line, 2 * GROUPS) {
      const T* from = b_line(line * 8 + lane / 4) + start + lane % 4 * 8;
      FOR(d, DEEP) {
        if (K % (DEEP * 32) == 0 || start + d * 32 + lane % 4 * 8 < K) load_once(next[d][line].words, from + d * 32);
        else next[d][line] = {};
      }
    }
  };
  if (begin + warp * DEEP * 32 < end) fetch(begin + warp * DEEP * 32);
  $fetch
  $prologue

  float sums[GROUPS][OCTETS][4] = {};
  _Pragma("unroll 1") for (Index start = begin + warp * DEEP * 32; start < end; start += STRIDE) {
    Run b[DEEP][2 * GROUPS];
    FOR(line, 2 * GROUPS) FOR(d, DEEP) b[d][line] = next[d][line];
    if (start + STRIDE < end) fetch(start + STRIDE);
    FOR(d, DEEP) FOR(octet, OCTETS) {
      const T* from = a_line(octet * 8 + lane / 4) + start + lane % 4 * 8;
      Run a = {};
      if (K % (DEEP * 32) == 0 || start + d * 32 + lane % 4 * 8 < K) a = load<8>(from + d * 32);
      FOR(g, GROUPS) FOR(half, 2) {
        const u32 *upper = b[d][2 * g].words + 2 * half, *lower = b[d][2 * g + 1].words + 2 * half;
        mma_$type(sums[g][octet], {upper[0], lower[0], upper[1], lower[1]}, {a.words[2 * half], a.words[2 * half + 1]});
      }
    }
  }
  // Admitted only now, the next kernel's blocks spread evenly, and its prefetches fill the time that this one's end takes.
  admit_next_kernel();

  FOR(g, GROUPS) FOR(octet, OCTETS) FOR(i, 4)
    gathered[warp][octet * 8 + lane % 4 * 2 + i % 2][g * 16 + i / 2 * 8 + lane / 4] = sums[g][octet][i];
  __syncthreads();
  float results[SIDES][$count] = {};
  FOR(side, SIDES) FOR(u, $count) {
    const int place = threadIdx.x + u * THREADS;
    if (place < M * WIDE) FOR(w, WARPS) results[side][u] += gathered[w][place / WIDE][side * WIDE + place % WIDE];
  }
  $epilogue
}
