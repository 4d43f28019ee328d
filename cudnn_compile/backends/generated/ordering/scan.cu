// A running sum, product, minimum or maximum along rows. LANES threads take one segment of a row, a chunk at a time:
// each scans HELD neighbours, and the threads' totals are then scanned across the warp and the block.
// Where a row has several segments, a first launch finds only each one's total.
typedef $sum_type Sum;
constexpr u32 THREADS = $threads, LANES = $lanes, HELD = $held, WARP_LANES = LANES < 32 ? LANES : 32;
constexpr Index SEGMENT = $segment_length;
constexpr bool FINDS_TOTALS = $finds_totals;

INLINE Sum combined(Sum a, Sum b) { return $combined; }

extern "C" __global__ void __launch_bounds__(THREADS) $entry($parameters) {
  __shared__ Sum warp_totals[THREADS / 32];
  const Index ROWS = $rows, LENGTH = $length, SEGMENTS = $segments;
  const Index group = (Index)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const Index row = group % ROWS, segment = group / ROWS;
  const u32 lane = threadIdx.x % LANES;
  const Sum nothing = $nothing;
  Sum* const totals = $totals;
  launch_dependents();
  grid_dependency_wait();
  if (segment >= SEGMENTS) return;  // whole groups, which share no shuffle and no barrier with the others

  Sum carry = nothing;
  if (!FINDS_TOTALS && SEGMENTS > 1)
    for (Index earlier = 0; earlier < segment; ++earlier) carry = combined(carry, totals[earlier * ROWS + row]);

  const Index end = segment + 1 < SEGMENTS ? (segment + 1) * SEGMENT : LENGTH;
  for (Index chunk = segment * SEGMENT; chunk < end; chunk += LANES * HELD) {
    Sum own[HELD];
    FOR(i, HELD) {
      const Index position = chunk + lane * HELD + i;
      own[i] = position < end ? (Sum)$element : nothing;
    }
    FOR(i, HELD - 1) own[i + 1] = combined(own[i], own[i + 1]);

    Sum before = carry, total = own[HELD - 1];  // of the terms before this thread's; of the chunk
    if constexpr (LANES > 1) {
      const u32 warp_lane = lane % 32;
      UNROLL for (u32 apart = 1; apart < WARP_LANES; apart *= 2) {
        const Sum earlier = __shfl_sync(~0u, total, (warp_lane - apart) % 32);
        if (warp_lane >= apart) total = combined(earlier, total);
      }
      const Sum earlier_lanes = __shfl_sync(~0u, total, (warp_lane - 1) % 32);
      total = __shfl_sync(~0u, total, 31);
      if constexpr (LANES > 32) {
        if (warp_lane == 0) warp_totals[lane / 32] = total;
        __syncthreads();
        total = nothing;
        FOR(warp, THREADS / 32) {
          if (warp == lane / 32) before = combined(carry, total);
          total = combined(total, warp_totals[warp]);
        }
        __syncthreads();
      }
      if (warp_lane > 0) before = combined(before, earlier_lanes);
    }
    carry = combined(carry, total);

    FOR(i, HELD) {
      const Index position = chunk + lane * HELD + i;
      if (position < end) { $store }
    }
  }
  if constexpr (FINDS_TOTALS)
    if (lane == 0) totals[group] = carry;
}
